"""Responses with many coefficients, and samples that least squares fits exactly."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from problems import assert_slope, pooled_problem
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv.alternation import Debiasing, Responses, pilots
from torchgeo_inv.alternation.residuals import pilot
from torchgeo_inv.operators import Dense

close = np.testing.assert_allclose


def crowded(n, p, s, seed=100, signs=False):
    """Response 0 has s non-zeros and noise of 0.1, and two others have three and noise of 1."""
    rng = np.random.default_rng(seed)
    X, theta = rng.standard_normal((n, p)), np.zeros((p, 3))
    theta[:3], theta[:s, 0] = rng.standard_normal((3, 3)), rng.standard_normal(s)
    theta = np.sign(theta) if signs else theta
    return X, X @ theta + rng.standard_normal((n, 3)) * [0.1, 1, 1], theta


def assert_variances(covariance):
    ratios = np.diag(np.asarray(covariance)) / [0.01, 1, 1]
    assert ((ratios > 0.3) & (ratios < 3)).all(), ratios


@pytest.mark.parametrize(
    ("n", "p", "s", "norm"),
    [
        (50, 30, 30, gi.L1()),
        (70, 100, 18, gi.L1()),
        (50, 30, 30, gi.GroupL2(3, ndim=2)),
        (50, 30, 30, gi.Nuclear()),
    ],
)
def test_a_response_with_many_coefficients_keeps_its_own_noise(n, p, s, norm):
    X, Y, theta = crowded(n, p, s, signs=n > p)
    fit = gi.fit(X, Y, norm)
    assert_variances(fit.covariance)
    known = np.linalg.lstsq(np.c_[X[:, :s], np.ones(n)], Y[:, 0])[0][:s] - theta[:s, 0]
    assert np.square(fit.coef - theta)[:, 0].sum() < 10 * np.square(known).sum()


@pytest.mark.parametrize(("kind", "p"), [("uneven", 50), ("common mean", 50), ("twins", 6)])
def test_a_signal_beyond_a_plateau_does_not_pass_for_noise(kind, p):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, p))
    if kind == "twins":
        X[:, 1] = X[:, 0] + 0.02 * X[:, 1]
    X = {"uneven": X * np.geomspace(0.02, 50, p), "common mean": X + 10, "twins": X}[kind]
    Y = X[:, :2] @ [[30, 40], [-30, -35]] + 0.1 * rng.standard_normal((40, 2))
    solution = gi.AltEst(gi.L1(ndim=2), rounds=1).solve(gi.SharedDesign(X), Y)
    close(solution.covariance.diagonal(), 0.01, rtol=0.7)


def test_a_dense_response_in_the_other_layouts():
    X, Y, _ = crowded(40, 24, 24)
    assert_variances(gi.infer(gi.BlockDesign([X] * 3), Y, coords=[0]).covariance)
    rng = np.random.default_rng(100)
    A = rng.standard_normal((30, 3, 60))
    B = A @ rng.choice([-1.0, 1.0], 60) + 0.1 * rng.standard_normal((30, 3))
    assert (gi.AltEst(gi.L1()).solve(A, B).covariance.diagonal() < 0.03).all()


def test_a_dense_response_keeps_units_batches_and_gradients():
    X, Y, _ = map(torch.tensor, crowded(30, 20, 20, signs=True))
    design, layer = gi.SharedDesign(X), gi.AltEst(gi.L1(ndim=2), rounds=2)
    units, sparse = Y.new_tensor([1e-4, 1, 1e4]), Y[:, [1, 2, 1]] + X[:, 3:6]
    alone, both = layer.solve(design, Y), layer(design, torch.stack([Y * units, sparse]))
    assert_variances(alone.covariance)
    assert_close(both[0] / units, alone.theta, atol=1e-3, rtol=0)
    assert_close(both[1], layer(design, sparse), atol=1e-3, rtol=0)
    assert_slope(lambda v: layer(design, v), Y)


def with_dummy(n=30, m=3, seed=100):
    """Each equation has two columns of its own, and a dummy for sample 7."""
    rng = np.random.default_rng(seed)
    blocks = [np.c_[rng.standard_normal((n, 2)), np.eye(n)[7]] for _ in range(m)]
    noise = rng.standard_normal((n, 1)) + 0.5 * rng.standard_normal((n, m))
    return blocks, np.stack([X[:, 0] for X in blocks], 1) + noise


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("dummies", [1, 3])
def test_least_squares_is_generalised_with_its_intercepts(dummies, robust):
    """The oracle takes each sample's whitener as given."""
    (blocks, Y), (n, m), seen = with_dummy(), (30, 3), []
    blocks = [X if k < dummies else X[:, :2] for k, X in enumerate(blocks)]
    whiten = Debiasing._whitened

    def spy(self, doubting):
        seen.append(whiten(self, doubting))
        return seen[-1]

    with patch.object(Debiasing, "_whitened", spy):
        found = gi.infer(gi.BlockDesign(blocks), Y, robust=robust)
    mix, eye = seen[0][1].numpy(), np.eye(m)
    columns = [X[:, None] * eye[k][:, None] for k, X in enumerate(blocks)]
    Z = (mix @ np.concatenate([*columns, np.tile(eye, (n, 1, 1))], -1)).reshape(n * m, -1)
    y, weights = (mix @ Y[..., None]).ravel(), np.linalg.pinv(Z)
    close(found.estimate, (weights @ y)[:-m])

    residuals = (y - Z @ weights @ y).reshape(n, m, 1)
    left = eye - np.einsum("ikil->ikl", (Z @ weights).reshape(n, m, n, m))
    values, vectors = np.linalg.eigh(left)
    exact = (vectors * (values < 1e-9)[:, None]) @ vectors.mT
    own = (vectors / np.where(values < 1e-9, np.inf, values)[:, None] ** 0.5) @ vectors.mT
    own = own @ residuals
    values, vectors = np.linalg.eigh(left.sum(0))
    pooled = (vectors / values**0.5) @ vectors.T @ residuals
    each = own @ own.mT + exact @ (pooled @ pooled.mT).sum(0) @ exact
    if not robust:
        each = np.tile(each.reshape(-1, 5, m, m).mean(0), (n // 5, 1, 1))
    weights = weights[:-m].reshape(-1, n, m)
    close(found.stderr**2, np.einsum("jik,ikl,jil->j", weights, each, weights), rtol=0.01)


def test_a_row_that_one_design_fits_exactly_takes_the_pooled_noise():
    (X, *_), Y = with_dummy()
    found, plain = gi.infer(X, Y, robust=True), gi.infer(X, Y)
    close(found.stderr, np.stack([gi.infer(X, y, robust=True).stderr for y in Y.T], 1), rtol=1e-6)
    across = {(2, 0): 1, (2, 1): -1}
    close(found.contrast(across).stderr, plain.contrast(across).stderr, rtol=0.05)


def test_an_exactly_fitted_sample_leaves_gradients_and_batches():
    blocks, Y = with_dummy(15)
    design, layer, Y = gi.BlockDesign(blocks), gi.AltEst(gi.L1(), rounds=1), torch.tensor(Y)

    def stderr(v):
        return layer.infer(design, v, robust=True, method="least_squares").stderr

    assert_close(stderr(torch.stack([Y, 2 * Y]))[1], 2 * stderr(Y))
    assert_slope(stderr, Y)


def test_a_variance_that_is_not_a_number_is_no_standard_error():
    (X, *_), Y = with_dummy()
    broken = patch.object(pilots, "_inverse_root", lambda matrix: matrix * torch.nan)
    with broken, pytest.raises(FloatingPointError, match="not finite"):
        gi.infer(X, Y, robust=True)


def assert_items_alone(A, B, **options):
    def results(inf):
        sums = inf.contrast({0: 1, 5: -1}).conf_int()[0]
        return inf.conf_int()[0], sums, inf.wald([3, 4]).pvalue, inf.dof

    layer, B = gi.AltEst(gi.L1(), 0.5, covariance=[[1, 0.5], [0.5, 1]]), B.requires_grad_()
    singles = [layer.infer(*item, **options) for item in zip(A, B, strict=True)]
    together = results(layer.infer(A, B, **options))
    alone = tuple(map(torch.stack, zip(*map(results, singles), strict=True)))
    assert_close(together, alone)
    assert_close(*(torch.autograd.grad(v[0].sum(), B) for v in (together, alone)))
    return [inf.method for inf in singles]


def test_the_factors_of_one_design_do_not_reach_another():
    A, B = pooled_problem(20, 2, 40)[:2]
    coded = A.clone()
    coded[..., :4] = torch.eye(5)[torch.arange(40).view(20, 2) % 5, 1:]
    assert_items_alone(torch.stack([A, coded]), torch.stack([B, B]))


@pytest.mark.parametrize("robust", [False, True])
def test_each_item_takes_the_method_that_its_effective_rows_allow(robust):
    A, B = pooled_problem(30, 2, 30)[:2]
    loud = A * torch.tensor([[100.0], [1.0]])
    methods = assert_items_alone(torch.stack([A, loud]), torch.stack([B, B]), robust=robust)
    assert methods == ["least_squares", "adjusted"]


def test_a_low_rank_fit_of_several_responses_on_correlated_columns():
    rng = np.random.default_rng(100)
    X = 0.5 * rng.standard_normal((40, 24)) + rng.standard_normal((40, 1))
    signal = X[:, :3] @ rng.standard_normal((3, 3))
    fit = gi.fit(X, signal + rng.standard_normal((40, 3)), gi.Nuclear())
    assert np.mean((fit.predict(X) - signal) ** 2) < 0.5


def test_the_pilot_of_a_tall_design_takes_few_products_with_it():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 40)).cumsum(1) + 10 * rng.standard_normal((400, 1))
    Y = X[:, :2] + rng.standard_normal((400, 2))
    with patch.object(Dense, "rmatvec", autospec=True, side_effect=Dense.rmatvec) as product:
        gi.AltEst(gi.L1(ndim=2), rounds=1)(gi.SharedDesign(X), Y)
    assert product.call_count < 15


@pytest.mark.parametrize("batch", [(), (2,)])
def test_whitened_blocks_have_the_gram_matrix_of_their_array(batch):
    rng = np.random.default_rng(0)
    blocks = [rng.standard_normal((*batch, 20, width)) for width in (3, 1, 5)]
    Y = rng.standard_normal((20, 3))
    roots = torch.tensor(rng.standard_normal((4, 1, 3, 3)))
    model = Responses.checked(gi.L1(), gi.BlockDesign(blocks), Y)
    design = model.whitened(roots @ roots.mT, True).problem.design
    X = design.dense(roots)
    torch.testing.assert_close(design.normal(roots), X.mT @ X)


@pytest.mark.parametrize("shared", [True, False])
def test_a_tall_pilot_leaves_the_residuals_of_least_squares(shared):
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal((40, 6)), rng.standard_normal((40, 2)) * [1, 1e3]
    X[:, 5] = 0
    blocks = [X, X if shared else X[:, :2]]
    given = (gi.Nuclear(), gi.SharedDesign(X)) if shared else (gi.L1(), gi.BlockDesign(blocks))
    left = pilot(Responses.checked(*given, Y), torch.tensor([2.0, 500.0]).double())
    for k, block in enumerate(blocks):
        theta, _, rank, _ = np.linalg.lstsq(block, Y[:, k])
        expected = (Y[:, k] - block @ theta) * (40 / (40 - rank)) ** 0.5
        np.testing.assert_allclose(left.residuals[:, k], expected, rtol=1e-6)


def low_rank_responses():
    rng = np.random.default_rng(0)
    A, theta = rng.normal(size=(18, 28)), np.outer(rng.normal(size=28), rng.normal(size=3))
    return gi.SharedDesign(A), A @ theta + 0.3 * rng.normal(size=(18, 3)), torch.tensor(theta)


def test_debias_covers_a_low_rank_response_matrix():
    X, Y, theta = low_rank_responses()
    low, high = gi.Debias(gi.Nuclear())(X, Y).conf_int()
    assert ((low < theta) & (theta < high)).double().mean() > 0.85


@pytest.mark.parametrize("options", [{"lam": 0.1}, {"program": "dantzig"}])
def test_debias_refuses_to_fix_the_pilot_of_a_low_rank_response_matrix(options):
    X, Y, _ = low_rank_responses()
    with pytest.raises(ValueError, match="the pilot must tune itself"):
        gi.Debias(gi.Nuclear(), **options)(X, Y)


def test_scores_refuse_a_shared_design():
    with pytest.raises(TypeError, match="call the layer itself"):
        gi.Debias(gi.L1(ndim=2)).scores(low_rank_responses()[0])
