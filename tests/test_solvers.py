"""Every norm through every solver."""

from functools import partial

import cvxpy as cp
import numpy as np
import pytest
import torch
from cvxpylayers.torch import CvxpyLayer
from problems import assert_slope
from structures import (
    LAYERS,
    STRUCTURES,
    WITH_CONIC,
    WITH_PROX,
    gradients,
    relative_error,
    slopes,
)
from torch.testing import assert_close

import torchgeo_inv as gi

# On a polytope the steps needed vary a hundredfold by draw. These seeds need a few hundred.
NEARLY_LINEAR = {"l1": 3, "weighted image": 4, "sparse plus low rank": 0, "dictionary": 4}
SLOW_DRAWS = {"l1": 2500, "weighted image": 1500, "sparse plus low rank": 4000, "dictionary": 1000}
each_layer = pytest.mark.parametrize("layer", LAYERS)


@each_layer
@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("kind", ["gaussian", "ar"])
def test_default_solver_agrees_with_cvxpy_and_finite_differences(name, layer, kind):
    structure = STRUCTURES[name]
    X, y, lam = structure.problem(kind)
    theta = layer(structure.make())(X, y, lam)
    assert relative_error(theta, structure.oracle(layer, X, y, lam)) < 5e-4
    tol = 1e-8 if name == "birkhoff" else 1e-11
    exact, numeric = slopes(layer(structure.make(), tol=tol, strict=False), X, y, lam, step=1e-4)
    assert exact == pytest.approx(numeric, rel=1e-3, abs=1e-5)


@each_layer
@pytest.mark.parametrize("name", WITH_CONIC)
def test_conic_agrees_with_the_default_in_value_support_and_gradient(name, layer):
    structure = STRUCTURES[name]
    X, y, lam = structure.problem("ar", seed=1)
    native, conic = (layer(structure.make(), solver=solver) for solver in (None, gi.Conic()))
    ours, theirs = native.solve(X, y, lam), conic.solve(X, y, lam)
    assert relative_error(theirs.theta, ours.theta) < 2e-4
    assert torch.equal(theirs.latent == 0, ours.latent == 0)
    assert relative_error(gradients(conic, X, y, lam), gradients(native, X, y, lam)) < 5e-3


@each_layer
@pytest.mark.parametrize("name", WITH_PROX)
def test_unrolled_values_and_gradients_approach_the_implicit_ones(name, layer):
    structure = STRUCTURES[name]
    X, y, lam = structure.problem(seed=NEARLY_LINEAR.get(name, 2), n=30)
    exact = layer(structure.make(), tol=1e-9)
    theta, gradient = exact(X, y, lam), gradients(exact, X, y, lam)
    errors = []
    for steps in (5, 200 if layer is gi.Dantzig else 150):
        model = layer(structure.make(), solver=gi.Unrolled(steps))
        errors.append(relative_error(gradients(model, X, y, lam), gradient))
    assert relative_error(model(X, y, lam), theta) < 2e-3
    assert errors[1] < min(0.1, errors[0] / 5)


@pytest.mark.parametrize(("name", "steps"), SLOW_DRAWS.items())
def test_unrolled_values_converge_on_slow_draws_too(name, steps):
    structure = STRUCTURES[name]
    X, y, lam = structure.problem(seed=2, n=30)
    with torch.no_grad():
        theta = gi.Dantzig(structure.make(), solver=gi.Unrolled(steps))(X, y, lam)
    assert relative_error(theta, structure.oracle(gi.Dantzig, X, y, lam)) < 2e-3


def test_the_unrolled_gradient_converges_on_a_slow_draw_too():
    X, y, lam = STRUCTURES["l1"].problem(seed=2, n=30)
    model = gi.Dantzig(gi.L1(), solver=gi.Unrolled(SLOW_DRAWS["l1"]))
    exact = gradients(gi.Dantzig(gi.L1()), X, y, lam)
    assert relative_error(gradients(model, X, y, lam), exact) < 0.1


@each_layer
@pytest.mark.parametrize("n", [8, 30])
def test_unrolled_gradient_is_that_of_its_own_steps(layer, n):
    X, y, lam = STRUCTURES["nuclear"].problem(n=n)
    model = layer(gi.Nuclear(), solver=gi.Unrolled(6, learn_steps=True)).double()
    exact, numeric = slopes(model, X, y, lam)
    assert exact == pytest.approx(numeric, rel=1e-5)
    solution = model.solve(X, y, lam)
    assert not solution.converged and max(solution.gap, solution.violation) > 1e-6


def test_learned_steps_beat_untrained_ones():
    X, _, lam = STRUCTURES["groups"].problem()
    y = torch.tensor(3 * np.random.default_rng(0).standard_normal((64, 12)))
    target = gi.Dantzig(gi.GroupL2(3), lam)(X, y)
    layer = gi.Dantzig(gi.GroupL2(3), lam, solver=gi.Unrolled(6, learn_steps=True))
    before = relative_error(layer(X, y[32:]), target[32:])
    optimiser = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(50):
        optimiser.zero_grad()
        (layer(X, y[:32]) - target[:32]).square().sum().backward()
        optimiser.step()
    assert relative_error(layer(X, y[32:]), target[32:]) < 0.8 * before


@each_layer
@pytest.mark.parametrize("name", ["l1", "signs"])
def test_splitting_also_solves_the_polyhedral_norms(name, layer):
    X, y, lam = STRUCTURES[name].problem()
    default, split = (layer(STRUCTURES[name].make(), solver=s) for s in (None, gi.Splitting()))
    assert relative_error(split(X, y, lam), default(X, y, lam)) < 1e-4
    assert relative_error(gradients(split, X, y, lam), gradients(default, X, y, lam)) < 1e-3


@each_layer
@pytest.mark.parametrize("name", STRUCTURES)
def test_batch_axes_broadcast(name, layer):
    structure = STRUCTURES[name]
    X, y, lam = (
        torch.stack(t) for t in zip(*(structure.problem(seed=s) for s in (0, 1)), strict=True)
    )
    y, lam = (
        torch.stack([y[0], y[1], -y[0]])[:, None].requires_grad_(),
        lam * torch.tensor([1, 0.5]),
    )
    model = layer(structure.make())
    together = model.solve(X, y, lam)
    assert together.gap.shape == together.iterations.shape == together.converged.shape == (3, 2)
    apart = torch.stack([model(X[j], y[i, 0], lam[j]) for i in range(3) for j in range(2)])
    assert relative_error(together.theta.flatten(0, 1), apart) < 1e-4
    grads = [torch.autograd.grad(t.square().sum(), y)[0] for t in (together.theta, apart)]
    assert relative_error(*grads) < 1e-3


@each_layer
@pytest.mark.parametrize("solver", [gi.Splitting(), gi.Unrolled(2)], ids=repr)
def test_warm_start_at_the_solution_stays_there(layer, solver):
    X, y, lam = STRUCTURES["nuclear"].problem()
    cold = layer(gi.Nuclear(), lam, tol=1e-9).solve(X, y)
    warm = layer(gi.Nuclear(), lam, solver=solver).solve(X, y, start=cold)
    assert warm.converged and warm.iterations <= 2
    with pytest.raises(ValueError, match="start has shape"):
        layer(gi.Nuclear(), lam, solver=solver)(X[:, :2], y, start=cold)


@each_layer
def test_a_start_in_other_units_costs_no_more_than_none(layer):
    X, y, lam = STRUCTURES["nuclear"].problem()
    model = layer(gi.Nuclear())
    cold = model.solve(X, y, lam)
    warm = model.solve(X, y, lam, start=model.solve(X, 1e4 * y, 1e4 * lam))
    assert warm.iterations <= cold.iterations
    assert relative_error(warm.theta, cold.theta) < 1e-4


def truths():
    rng = np.random.default_rng(0)
    normal = rng.standard_normal
    atoms, spike = normal((60, 40)), np.zeros((12, 12))
    spike[2, 5] = spike[7, 1] = 4
    return {
        "sparse": (gi.L1(), np.r_[normal(4), np.zeros(76)], 35),
        "low rank": (gi.Nuclear(), normal((10, 1)) @ normal((1, 10)), 65),
        "signs": (gi.LInf(), np.sign(normal(60)), 48),
        "orthogonal": (gi.Spectral(), np.linalg.qr(normal((8, 8)))[0], 57),
        "groups": (gi.GroupL2(4), np.r_[normal(8), np.zeros(72)], 40),
        "k-support": (gi.KSupport(4), np.r_[np.ones(4), np.zeros(76)], 40),
        "dictionary": (gi.Dictionary(atoms), atoms[3] - 2 * atoms[9], 25),
        "permutation": (gi.Birkhoff(), np.eye(7)[rng.permutation(7)], 28),
        "both": (gi.SparsePlusLowRank(), np.ones((12, 12)) + spike, 120),
    }


@pytest.mark.parametrize("name", truths())
def test_noiseless_recovery_is_exact_above_the_phase_transition(name):
    norm, theta, n = truths()[name]
    X = np.random.default_rng(1).standard_normal((n, *theta.shape))
    y = torch.tensor(X.reshape(n, -1) @ theta.ravel(), requires_grad=True)
    estimate = gi.Dantzig(norm, 0.0)(X, y)
    assert relative_error(estimate, torch.tensor(theta)) < 1e-5
    assert torch.autograd.grad(estimate.sum(), y)[0].isfinite().all()


@pytest.mark.parametrize("name", truths())
def test_refit_recovers_the_structure_from_a_shrunken_estimate(name):
    norm, theta, n = truths()[name]
    X = np.random.default_rng(1).standard_normal((4 * n, *theta.shape))
    y, theta = X.reshape(4 * n, -1) @ theta.ravel(), torch.tensor(theta)
    layer = gi.Penalized(norm)
    solution = layer.solve(X, y, 0.05 * layer.lam_max(X, y))
    bound = {"low rank": 0.1, "both": 0.1, "orthogonal": 0.6}.get(name, 1e-6)
    error = relative_error(layer.refit(X, y, solution), theta)
    assert error < bound * relative_error(solution.theta, theta)


@pytest.mark.parametrize("name", ["l1", "overlap", "nuclear", "sparse plus low rank"])
@pytest.mark.parametrize("n", [40, 7])
def test_refit_has_the_gradient_of_the_whole_procedure(name, n):
    class Refitted(gi.Penalized):
        def forward(self, X, y, lam):
            return self.refit(X, y, self.solve(X, y, lam))

    X, y, lam = STRUCTURES[name].problem(n=n)
    exact, numeric = slopes(Refitted(STRUCTURES[name].make(), tol=1e-11), X, y, 2 * lam, 1e-4)
    assert exact == pytest.approx(numeric, rel=1e-3)


def test_refit_on_a_support_is_least_squares():
    X, y, lam = STRUCTURES["groups"].problem(n=40)
    layer = gi.Dantzig(gi.GroupL2(3, [0, 1, 1, 1, 1, 1]), 2 * lam)
    solution = layer.solve(X, y)
    support, refitted = solution.theta != 0, layer.refit(X, y, solution)
    assert support[:3].all() and not support.all() and not refitted[~support].any()
    assert_close(refitted[support], torch.linalg.lstsq(X[:, support], y).solution)


def test_sparse_plus_low_rank_returns_both_parts():
    norm, theta, _ = truths()["both"]
    rows, cols = np.divmod(np.arange(144), 12)
    solution = gi.Dantzig(norm, 0.0).solve(gi.Entries(rows, cols, (12, 12)), theta.ravel())
    sparse, low_rank = solution.latent
    np.testing.assert_allclose(low_rank, 1, atol=1e-5)
    np.testing.assert_allclose(sparse, theta - 1, atol=1e-5)


def test_hierarchical_support_holds_its_ancestors():
    parents = [-1, 0, 0, 1, 1, 2, -1, 6]
    X = np.random.default_rng(0).standard_normal((200, 8))
    theta = gi.Penalized(gi.GroupL2.hierarchy(parents), 0.3)(X, 2 * X[:, 4])
    assert theta.nonzero()[:, 0].tolist() == [0, 1, 4]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("dictionary", lambda norm: gi.Dictionary(norm.atoms, learn_atoms=True)),
        (
            "overlap",
            lambda norm: gi.GroupL2(
                [range(i, i + 4) for i in range(0, 13, 2)], np.ones(7), learn_weights=True
            ),
        ),
        ("sparse plus low rank", lambda norm: gi.SparsePlusLowRank(torch.nn.Parameter(norm.gamma))),
    ],
)
@pytest.mark.parametrize("solver", [None, gi.Conic(), gi.Unrolled(10)], ids=repr)
def test_gradient_in_the_parameters_of_a_norm(name, make, solver):
    X, y, lam = STRUCTURES[name].problem()
    norm, conic = make(STRUCTURES[name].make()), isinstance(solver, gi.Conic)
    layer = gi.Dantzig(norm, solver=solver, tol=1e-8 if conic else 1e-11, strict=False)
    native = gi.Dantzig(norm, tol=1e-11, strict=False) if conic else None
    exact, numeric = slopes(layer, X, y, lam, step=1e-4, reference=native)
    assert exact == pytest.approx(numeric, rel=1e-3, abs=1e-5)
    assert gradients(layer, X, y, lam)[-1:].isfinite().all()


def test_implicit_graph_does_not_grow_with_the_iterations():
    X, y, lam = STRUCTURES["nuclear"].problem()

    def saved(tol):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            solution = gi.Dantzig(gi.Nuclear(), lam, tol=tol).solve(X.requires_grad_(), y)
        return int(solution.iterations), sum(sizes)

    (few, small), (many, large) = saved(1e-2), saved(1e-11)
    assert many > 2 * few and large == small


@pytest.mark.parametrize("name", ["nuclear", "groups", "k-support", "spectral"])
def test_an_interpolating_fit_has_the_gradient_of_the_pseudo_inverse(name):
    X, y, _ = STRUCTURES[name].problem(n=6)
    layer = gi.Penalized(STRUCTURES[name].make(), 0.0)
    jacobian = torch.autograd.functional.jacobian(lambda y: layer(X, y).flatten(), y)
    assert relative_error(jacobian, torch.linalg.pinv(X.flatten(1))) < 1e-4


@each_layer
@pytest.mark.parametrize("name", ["l1", "signs", "k-support", "groups", "sparse plus low rank"])
@pytest.mark.parametrize("flaw", ["duplicates", "zeros"])
def test_a_solution_that_is_not_unique_has_a_moderate_gradient_that_is_right_for_the_fit(
    name, layer, flaw
):
    X, y, lam = STRUCTURES[name].problem("duplicates" if flaw == "duplicates" else "gaussian")
    X.flatten(1)[:, :3] *= flaw != "zeros"
    model = layer(
        STRUCTURES[name].make(), solver=gi.Splitting() if name == "l1" else None, tol=1e-9
    )
    assert gradients(model, X, y, lam).abs().max() < 1e3
    assert_slope(lambda y: X.flatten(1) @ model(X, y, lam).flatten(), y, step=1e-4, rtol=1e-2)


@each_layer
@pytest.mark.parametrize("name", ["l1", "signs", "groups", "nuclear"])
def test_vectorised_jacobian_equals_the_looped_one(name, layer):
    X, y, lam = STRUCTURES[name].problem()
    fit = partial(layer(STRUCTURES[name].make(), lam), X)
    both = (torch.autograd.functional.jacobian(fit, y, vectorize=v) for v in (True, False))
    assert relative_error(*both) < 1e-6


@each_layer
@pytest.mark.parametrize("name", ["l1", "groups", "nuclear", "signs", "birkhoff"])
def test_conic_gradient_on_uncentred_columns_equals_finite_differences(name, layer):
    X, y, lam = STRUCTURES[name].problem(n=25)
    norm = STRUCTURES[name].make()
    conic, native = layer(norm, solver=gi.Conic()), layer(norm, tol=1e-10)
    exact, numeric = slopes(conic, X + 10, y, lam, step=1e-4, reference=native)
    assert exact == pytest.approx(numeric, rel=2e-3, abs=1e-6)


def test_native_gradient_equals_that_of_cvxpylayers_itself():
    X, y, lam = STRUCTURES["l1"].problem()
    A, b, bound = cp.Parameter((12, 20)), cp.Parameter(12), cp.Parameter(nonneg=True)
    theta, residual = cp.Variable(20), cp.Variable(12)
    rules = [residual == b - A @ theta, cp.abs(A.T @ residual) <= 12 * bound]
    peer = CvxpyLayer(
        cp.Problem(cp.Minimize(cp.norm1(theta)), rules),
        [A, b, bound],
        [theta],
        solver="MOREAU",
        solver_args={"solver": "ipm"},
    )
    peer.register_forward_hook(lambda module, inputs, outputs: outputs[0])
    assert (
        relative_error(gradients(gi.Dantzig(gi.L1()), X, y, lam), gradients(peer, X, y, lam)) < 1e-2
    )


@pytest.mark.parametrize("lam", [1.0, 0.0])
def test_signs_on_columns_of_mixed_scales(lam):
    rng, scale = np.random.default_rng(0), np.logspace(0, 3, 24)
    X = rng.normal(size=(60, 24)) * scale
    y = rng.normal(size=60) + X @ (1 / scale)
    found, other = (gi.Dantzig(gi.LInf(), lam, solver=s)(X, y) for s in (None, gi.Splitting()))
    assert float(found.abs().max()) == pytest.approx(float(other.abs().max()), rel=1e-3)


def test_refit_of_an_exact_solution_stays_put():
    norm, theta, n = truths()["low rank"]
    X = np.random.default_rng(1).standard_normal((n, *theta.shape))
    y, layer = np.tensordot(X, theta), gi.Dantzig(norm, 0.0)
    assert relative_error(layer.refit(X, y, layer.solve(X, y)), torch.tensor(theta)) < 1e-5


def test_refit_is_held_where_few_entries_determine_the_tangent_space():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        truth = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 30))
        X = gi.Entries(*np.nonzero(rng.random(truth.shape) < 0.3), truth.shape)
        y = X(torch.tensor(truth)) + 0.5 * torch.tensor(rng.normal(size=X.n))
        layer = gi.Dantzig(gi.Nuclear(), gi.Calibrated(0.4))
        assert relative_error(layer.refit(X, y, layer.solve(X, y)), torch.tensor(truth)) < 0.7


@pytest.mark.parametrize("name", ["l1", "signs", "nuclear", "groups"])
def test_a_nan_gradient_stays_in_its_own_item(name):
    X, y, lam = STRUCTURES[name].problem()
    y = torch.stack([y, y]).requires_grad_()
    theta = gi.Dantzig(STRUCTURES[name].make(), lam)(X, y).flatten(1)
    (theta.sum(1) @ y.new_tensor([torch.nan, 1])).backward()
    assert y.grad[0].isnan().any() and y.grad[1].isfinite().all()
