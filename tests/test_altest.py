"""`gi.AltEst` against its equations in cvxpy, published values and finite differences."""

import copy
import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch
from problems import DATA, assert_slope, grunfeld, needs_data, pooled_problem, shared_problem
from structures import STRUCTURES, relative_error
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv.operators import Kronecker

X, Y, THETA, SIGMA = pooled_problem()


def theta_step(X, Y, sigma, gamma, program="dantzig", size=cp.norm1, dual=cp.norm_inf):
    X, Y, inverse = np.asarray(X), np.asarray(Y), np.linalg.inv(sigma)
    G = np.einsum("ikp,kl,ilq->pq", X, inverse, X) / len(X)
    b = np.einsum("ikp,kl,il->p", X, inverse, Y) / len(X)
    theta = cp.Variable(len(b))
    if program == "dantzig":
        problem = cp.Problem(cp.Minimize(size(theta)), [dual(b - G @ theta) <= gamma])
    else:
        loss = cp.quad_form(theta, cp.psd_wrap(G)) / 2 - b @ theta
        problem = cp.Problem(cp.Minimize(loss + gamma * size(theta)))
    problem.solve("CLARABEL")
    return torch.tensor(theta.value)


def stacked(blocks):
    """The `(n, m, p)` design that a design for each response stands for."""
    return torch.stack([torch.block_diag(*(A[i] for A in blocks)) for i in range(len(blocks[0]))])


@pytest.mark.parametrize("program", ["dantzig", "penalized"])
@pytest.mark.parametrize("resample", [False, True])
def test_the_plain_rounds_are_the_paper_s(program, resample):
    A, B, _, _ = pooled_problem(n=120)
    options = {"covariance": "plain", "rounds": 3, "program": program, "resample": resample}
    history, sigma = gi.AltEst(gi.L1(), 0.8, **options).solve(A, B).history, torch.eye(4)
    for t in range(3):
        own, later = (slice(2 * t + i, None, 6) if resample else slice(None) for i in (0, 1))
        theta = theta_step(A[own], B[own], sigma, 0.8, program)
        residuals = B[later] - A[later] @ theta
        sigma = residuals.T @ residuals / len(residuals)
        assert_close(history.theta[t], theta, atol=1e-4, rtol=0)
        assert_close(history.covariance[t], sigma, atol=1e-4, rtol=0)
    assert history.gamma.tolist() == pytest.approx([0.8] * 3)


@pytest.mark.parametrize("solver", [None, gi.Conic(), gi.Splitting(), gi.Unrolled(3000)], ids=repr)
def test_a_known_covariance_takes_one_round_on_every_solver(solver):
    solution = gi.AltEst(gi.L1(), 1.0, covariance=SIGMA, solver=solver).solve(X, Y)
    assert relative_error(solution.theta, theta_step(X, Y, SIGMA, 1.0)) < 1e-3
    assert len(solution.history) == 1 and torch.equal(solution.covariance, SIGMA)


def test_the_identity_is_the_dantzig_layer_on_stacked_data():
    for gamma, lam in ((1.0, 0.25), (None, None)):
        expected = gi.Dantzig(gi.L1(), lam)(X.flatten(0, 1), Y.flatten())
        assert_close(gi.AltEst(gi.L1(), gamma, covariance="identity")(X, Y), expected)


def test_gamma_is_the_size_of_the_whitened_noise():
    noise = np.random.default_rng(1).multivariate_normal(np.zeros(4), SIGMA.numpy(), (4000, len(X)))
    scores = np.einsum("ikp,kl,dil->dp", X, np.linalg.inv(SIGMA), noise, optimize=True) / len(X)
    layer = gi.AltEst(gi.L1(), gi.Calibrated(draws=2000), covariance=SIGMA, learn_gamma=True)
    layer.regularisation.log_factor.data.fill_(np.log(2))
    assert layer.solve(X, Y).gamma.item() == pytest.approx(2 * np.abs(scores).max(1).mean(), 0.04)


@pytest.mark.parametrize("program", ["dantzig", "penalized"])
@pytest.mark.parametrize(
    ("norm", "size", "dual"),
    [
        (gi.L1(ndim=2), cp.norm1, cp.norm_inf),
        (gi.Nuclear(), cp.normNuc, cp.sigma_max),
        (
            gi.GroupL2(3, ndim=2),
            lambda x: cp.sum(cp.norm(x, 2, axis=1)),
            lambda x: cp.max(cp.norm(x, 2, axis=1)),
        ),
    ],
    ids=["sparse", "low-rank", "rows"],
)
def test_a_shared_design_solves_the_stated_program(program, norm, size, dual):
    A, B, _, sigma = shared_problem(10, 3, 12)
    product = torch.kron(A, torch.eye(3, dtype=A.dtype)).view(10, 3, 36)
    shaped = [
        (
            lambda x, f=f: f(
                x if norm.rescalable and f in (cp.norm1, cp.norm_inf) else x.reshape((12, 3), "C")
            )
        )
        for f in (size, dual)
    ]
    found = gi.AltEst(norm, 0.9, covariance=sigma, program=program)(gi.SharedDesign(A), B)
    assert (
        relative_error(found.flatten(), theta_step(product, B, sigma, 0.9, program, *shaped)) < 1e-3
    )


def test_a_block_design_and_operators_equal_their_arrays():
    blocks = [X[:, k, : 3 + 4 * k] for k in range(4)]
    layer = gi.AltEst(gi.L1(), 0.5, covariance="plain")
    assert_close(layer(gi.BlockDesign(blocks), Y), layer(stacked(blocks), Y))
    flat, layer = X.flatten(0, 1), gi.AltEst(gi.L1())
    for design in (flat.to_sparse(), gi.LinearMap(lambda t: t @ flat.T, None, 120, 20), X.tolist()):
        assert_close(layer(design, Y), layer(X, Y))


@pytest.mark.parametrize("norm", [gi.L1(ndim=2), gi.GroupL2(3, ndim=2), gi.Nuclear()], ids=repr)
def test_the_kronecker_product_is_never_formed(norm, monkeypatch):
    monkeypatch.setattr(Kronecker, "dense", None)
    monkeypatch.setattr(Kronecker, "columns", None)
    A, B, theta, _ = shared_problem(100, 3, 120)
    layer = gi.AltEst(norm, rounds=2)
    assert relative_error(layer(gi.SharedDesign(A), B), theta) < 1
    assert layer.infer(gi.SharedDesign(A.to_sparse()), B, coords=[0]).stderr < 0.5


@needs_data
@pytest.mark.parametrize("covariance", ["plain", gi.Empirical()], ids=repr)
def test_grunfeld_two_step_and_iterated(covariance):
    blocks, invest = grunfeld()
    published = np.loadtxt(DATA / "ref/grunfeld_fgls.csv", delimiter=",", skiprows=1, usecols=1)
    design = gi.BlockDesign(blocks)
    two_step = gi.AltEst(gi.L1(), 0, covariance=covariance, rounds=2)(design, invest)
    np.testing.assert_allclose(two_step, published, atol=6e-5)
    theta = gi.AltEst(gi.L1(), 0, covariance=covariance, rtol=1e-9)(design, invest).view(5, 3)
    np.testing.assert_allclose(theta[2], [-173.0376, 0.1220, 0.3895], atol=1e-4)
    residuals = invest - np.einsum("kij,kj->ik", blocks, theta.numpy())
    likelihood = -10 * (
        5 * np.log(2 * np.pi * np.e) + np.linalg.slogdet(residuals.T @ residuals / 20)[1]
    )
    assert likelihood == pytest.approx(-459.0922, abs=1e-4)


def test_the_default_nears_the_oracle_where_the_plain_step_fails():
    A, B, theta, sigma = zip(
        *(pooled_problem(30, 6, 150, 10, seed=s) for s in range(8)), strict=True
    )
    errors = {
        name: (gi.AltEst(gi.L1(), covariance=given)(torch.stack(A), torch.stack(B)) - theta[0])
        .norm(dim=1)
        .mean()
        for name, given in {
            "default": None,
            "oracle": sigma[0],
            "identity": "identity",
            "plain": "plain",
        }.items()
    }
    assert errors["default"] < min(1.25 * errors["oracle"], 0.75 * errors["identity"])
    assert errors["plain"] > 1.5 * errors["default"]


@pytest.mark.parametrize("name", STRUCTURES)
def test_every_norm_gains_from_the_correlation(name):
    structure, rng = STRUCTURES[name], np.random.default_rng(0)
    design, y, lam = structure.problem()
    truth = gi.Dantzig(structure.make(), lam)(design, y)
    A = torch.tensor(rng.standard_normal((max(30, truth.numel()), 3, *truth.shape)))
    noise = rng.standard_normal((len(A), 1)) + 0.1 * rng.standard_normal((len(A), 3))
    B = A.flatten(2) @ truth.flatten() + 0.1 * truth.norm() * torch.tensor(noise)
    ours, blind = (
        gi.AltEst(structure.make(), covariance=c, rounds=3)(A, B) for c in (None, "identity")
    )
    assert (ours - truth).norm() < 0.7 * (blind - truth).norm()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance": gi.CLIME(), "program": "penalized"},
        {"covariance": "plain", "refit": True},
        {"resample": True},
    ],
    ids=str,
)
def test_gradients_through_all_rounds(options):
    layer = gi.AltEst(gi.L1(), rounds=2, learn_gamma=True, **options)

    def estimate(A, B, factor):
        return torch.func.functional_call(layer, {"regularisation.log_factor": factor}, (A, B))

    assert_slope(estimate, X, Y, torch.tensor(-0.2).double())


@pytest.mark.parametrize("norm", [gi.L1(ndim=2), gi.GroupL2(3, ndim=2), gi.Nuclear()], ids=repr)
def test_gradients_on_a_shared_design(norm):
    layer = gi.AltEst(norm, rounds=2, tol=1e-11)
    assert_slope(
        lambda A, B: layer(gi.SharedDesign(A), B), *shared_problem(p=6)[:2], step=1e-4, rtol=1e-2
    )


def test_the_gradient_in_a_covariance_at_the_identity():
    def estimate(root):
        return gi.AltEst(gi.L1(), covariance=root @ root.T)(X, Y)

    assert_slope(estimate, torch.eye(4).double())


@pytest.mark.parametrize(
    "options", [{}, {"rtol": 1e-3}, {"refit": True, "resample": True}], ids=str
)
def test_a_batch_equals_its_items(options):
    A, B = (
        torch.stack(v)
        for v in zip(*(pooled_problem(60, seed=s)[:2] for s in range(3)), strict=True)
    )
    layer = gi.AltEst(gi.L1(), **options)
    together = layer.solve(A, torch.stack([B, 3 * B.flip(0)]))
    assert together.history.covariance.shape == (2, 3, len(together.history), 4, 4)
    for i in range(3):
        alone = layer.solve(A[i], B[i])
        assert_close(together.theta[0, i], alone.theta)
        assert_close(together.covariance[0, i], alone.covariance)


def test_a_tolerance_stops_the_rounds_or_fails_loudly():
    history = gi.AltEst(gi.L1(), rtol=1e-6).solve(X, Y).history
    assert 3 < len(history) < 60 and relative_error(*history.theta[-2:]) <= 1e-6
    layer = gi.AltEst(gi.L1(), rtol=1e-6, rounds=2)
    assert not layer.solve(X, Y, strict=False).converged
    with pytest.raises(gi.ConvergenceError, match="after 2 rounds"):
        layer(X, Y)


def test_responses_on_very_different_scales():
    scale = torch.tensor([1e-6, 1.0, 1e3, 1e6]).double()
    layer = gi.AltEst(gi.L1())
    assert_close(layer(X * scale[:, None], Y * scale), layer(X, Y))
    noisy = X @ THETA + (Y - X @ THETA) * torch.tensor([1e-2, 1, 1e2, 1e4])
    assert (layer(X, noisy) - THETA).norm() < 0.05
    A, B, _, _ = shared_problem(m=4)
    for norm in (gi.L1(ndim=2), gi.Nuclear()):
        layer = gi.AltEst(norm)
        assert (
            relative_error(
                layer(gi.SharedDesign(A), B * scale) / scale, layer(gi.SharedDesign(A), B)
            )
            < 1e-4
        )


def test_degenerate_responses_give_a_sound_result():
    layer = gi.AltEst(gi.L1())
    wide, many, theta, _ = pooled_problem(n=8, m=30)
    cases = [
        (wide, many, theta, 0.4),
        (X[:, [0, 0, 1]], Y[:, [0, 0, 1]], THETA, 1.0),
        (X, X @ THETA, THETA, 1e-6),
        (X, 0 * Y, 0 * THETA, 1e-12),
        (X[:, :1], Y[:, :1], THETA, 1.5),
    ]
    for A, B, truth, bound in cases:
        B = B.clone().requires_grad_()
        solution = layer.solve(A, B)
        assert (solution.theta - truth).norm() < bound
        assert torch.linalg.eigvalsh(solution.covariance)[0] > 0
        assert torch.autograd.grad(solution.theta.sum(), B)[0].isfinite().all()


def test_a_repeated_response_keeps_its_signal():
    A, B, theta, _ = shared_problem(n=100)
    found = gi.AltEst(gi.L1(ndim=2))(gi.SharedDesign(A), B[:, [0, 0]])
    assert relative_error(found, theta[:, [0, 0]]) < 0.25


def test_dtypes_copies_and_the_stored_format():
    layer = gi.AltEst(gi.L1(), 1.0, learn_gamma=True, covariance=SIGMA)
    solution = layer.solve(X.float(), Y.float())
    assert solution.covariance.dtype == solution.history.theta.dtype == torch.float32
    assert list(layer.state_dict()) == ["known", "regularisation.log_factor", "regularisation.base"]
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(X.float(), Y.float()), solution.theta)


def test_the_history_draws_itself():
    figure = gi.AltEst(gi.L1()).solve(X, torch.stack([Y, Y])).history.plot(item=1)
    assert len(figure.axes[1].lines) == 4 and len(figure.axes[1].lines[0].get_xdata()) == 5


@pytest.mark.parametrize(
    ("options", "A", "B", "message"),
    [
        ({}, X[:, 0], Y, "SharedDesign"),
        ({}, X, Y[:, 0], "Y must have shape"),
        ({}, X, Y * np.nan, "Y must be finite"),
        ({}, X * np.inf, Y, "X must be finite"),
        ({}, X[:0], Y[:0], "no rows"),
        ({}, gi.BlockDesign([X[:, 0]] * 3), Y, "m = 4 responses, but X has 30 of 3"),
        ({"gamma": -1}, X, Y, "gamma must be at least 0"),
        ({"covariance": torch.eye(3)}, X, Y, "m = 4"),
        ({"covariance": torch.ones(4, 4)}, X, Y, "positive definite"),
        ({"covariance": "shrunk"}, X, Y, "covariance must be"),
        ({"rounds": 0}, X, Y, "rounds"),
        ({"resample": True}, X[:9], Y[:9], "10 steps"),
        ({"resample": True, "rtol": 0.1}, X, Y, "without rtol"),
        ({"rescale": True}, X, Y, "rescale needs"),
    ],
)
def test_bad_input_is_named(options, A, B, message):
    with pytest.raises(ValueError, match=message):
        gi.AltEst(gi.L1(), **options)(A, B)


def test_a_tolerance_ends_where_a_column_comes_and_goes():
    A, B = (
        torch.stack(v)
        for v in zip(*(pooled_problem(40, 4, 100, seed=s)[:2] for s in range(15)), strict=True)
    )
    assert len(gi.AltEst(gi.L1(), rtol=1e-4).solve(A, B).history) < 40
