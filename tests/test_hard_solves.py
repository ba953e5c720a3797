"""Hard problems, put to every norm and back end."""

import signal
import time

import numpy as np
import pytest
import torch
from problems import dantzig_optimum, lam_max, pooled_problem, sparse_problem
from structures import LAYERS, STRUCTURES, gradients, relative_error, slopes
from torch.testing import assert_close

import torchgeo_inv as gi

X, Y, _ = sparse_problem(15, 24)


def degenerate(name, case):
    """X, y and λ."""
    kind = {"ties": "signs", "correlated": "ar"}.get(case, "gaussian")
    A, b, _ = STRUCTURES[name].problem(kind, n=1 if case == "one row" else 12)
    if case == "ties":
        # Tied correlations, among duplicate, zero and constant columns.
        flat, b = A.view(12, -1), b.sign()
        flat[:, 1], flat[:, 2:5], flat[:, 5:7] = flat[:, 0], 0, 1
    top = gi.Dantzig(STRUCTURES[name].make()).lam_max(A, b).detach()
    return A, b, top * (0.01 if case == "correlated" else 0.5)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("case", ["ties", "one row", "correlated"])
@torch.no_grad()
def test_degenerate_designs_reach_the_optimal_value(name, layer, case):
    A, b, lam = degenerate(name, case)
    model = layer(STRUCTURES[name].make())

    def value(theta):
        loss = (b - A.flatten(1) @ theta.flatten()).square().mean() / 2
        return float(lam * model.norm(theta) + loss * (layer is gi.Penalized))

    best = value(STRUCTURES[name].oracle(layer, A, b, lam))
    assert value(model(A, b, lam)) == pytest.approx(best, rel=1e-4)


def assert_moderate_gradients(layer, *inputs):
    leaves = [value.clone().requires_grad_() for value in inputs]
    theta = layer(*leaves).flatten()
    grads = torch.autograd.grad(theta @ torch.arange(len(theta)).double(), leaves)
    assert all(grad.abs().max() < 1e6 for grad in grads)


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("layer", LAYERS)
def test_gradients_are_finite_where_the_solution_is_not_unique(name, layer):
    model, (A, b, lam) = layer(STRUCTURES[name].make()), degenerate(name, "ties")
    assert_moderate_gradients(model, A, b, lam)
    A = STRUCTURES[name].problem()[0]
    assert_moderate_gradients(model, A, A.flatten(1)[:, 0], 0 * lam)


@pytest.mark.parametrize(("norm", "shape"), [(gi.LInf(), (16,)), (gi.Birkhoff(), (4, 4))], ids=repr)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_interior_point_holds_duplicate_columns_still_in_the_gradient_of_x(layer, norm, shape):
    for seed in range(4):
        A, b, _ = sparse_problem(32, 16, kind="duplicates", seed=seed)
        A = A.view(32, *shape)
        lam = 0.05 * layer(norm).lam_max(A, b)
        ours, conic = (gradients(layer(norm, solver=s), A, b, lam) for s in (None, gi.Conic()))
        assert relative_error(ours, conic) < 2


@pytest.mark.parametrize("solver", [None, gi.Splitting(), gi.Conic()], ids=repr)
@pytest.mark.parametrize("layer", LAYERS)
def test_lambda_exactly_at_the_breakpoints(layer, solver):
    A, b, _ = sparse_problem(15, 24, kind="signs")
    model, path = layer(gi.L1(), solver=solver), layer(gi.L1()).path(A, b.round())
    lams, sizes = path.lams[:6], path.thetas[:6].abs().sum(1)
    assert_close(model(A, b.round(), lams).abs().sum(1), sizes, rtol=1e-4, atol=1e-4)
    assert_moderate_gradients(model, A, b.round(), lams)


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(2), gi.KSupport(2)], ids=repr)
def test_the_penalised_gradient_at_100_by_1000_equals_finite_differences(norm):
    A, b, _ = sparse_problem(100, 1000, 4)
    ours, differences = slopes(gi.Penalized(norm, tol=1e-10), A, b, b.new_tensor(0.2), 1e-4)
    assert ours == pytest.approx(differences, rel=1e-3)


def test_newtons_method_finishes_a_nearly_polyhedral_batch():
    A, b, _ = sparse_problem(100, 200, 8, "ar", seed=2)
    lams = lam_max(A, b) * b.new_tensor([0.005, 0.01, 0.02, 0.5])
    solution = gi.Dantzig(gi.KSupport(1)).solve(A, b, lams)
    expected = [dantzig_optimum(A, b, lam) for lam in lams.tolist()]
    assert solution.theta.abs().sum(1).tolist() == pytest.approx(expected, rel=1e-5)
    assert solution.iterations.max() <= 160


@pytest.mark.parametrize("name", STRUCTURES)
def test_an_orthogonal_design_gives_the_prox_and_its_slope(name):
    structure = STRUCTURES[name]
    p, layer = int(np.prod(structure.shape)), gi.Penalized(structure.make(), tol=1e-8)
    A = p**0.5 * torch.eye(p, dtype=torch.float64).view(p, *structure.shape)
    b = torch.tensor(np.random.default_rng(0).standard_normal(p)) * p**0.5
    lam = 0.4 * layer.lam_max(A, b).detach()
    assert relative_error(layer(A, b, lam), structure.oracle(gi.Penalized, A, b, lam)) < 1e-3
    ours, differences = slopes(layer, A, b, lam, 1e-3)
    assert ours == pytest.approx(differences, rel=1e-2)


@pytest.mark.parametrize(
    ("layer", "norm"),
    [(gi.Dantzig, gi.GroupL2(2)), (gi.Penalized, gi.GroupL2(2)), (gi.Debias, gi.L1())],
)
def test_tuning_recovers_from_a_bad_start_on_twins(layer, norm):
    A, b, _ = sparse_problem(30, 24, 2, "twins")
    cv = None if layer is gi.Debias else gi.Holdout(A[20:], b[20:])
    A, b = A[:20], b[:20]
    usual, *others = (
        gi.tune(layer(norm, lam), A, b, cv)
        for lam in (None, 3 * lam_max(A, b), 1e-3 * lam_max(A, b))
    )
    assert all(0 < other.lam < np.inf and other.loss < 1.05 * usual.loss for other in others)


def test_the_layers_above_the_solvers_name_the_item_that_failed():
    A, B, _, _ = pooled_problem(10, 3, 12)
    lam, stunted = torch.tensor([1e3, 1e-3, 1e3]), gi.Splitting(3)
    with pytest.raises(gi.ConvergenceError, match=r"item \(1,\)"):
        gi.Debias(gi.L1(), lam, solver=stunted)(X, Y.expand(3, -1))
    with pytest.raises(ValueError, match=r"item \(1,\).*as large as n"):
        gi.Debias(gi.L1(), lam * (lam > 1))(X, Y.expand(3, -1))
    with pytest.raises(gi.ConvergenceError, match=r"item \(1,\)"):
        gi.AltEst(gi.L1(), lam, solver=stunted)(A, B)
    solution = gi.AltEst(gi.L1(), lam, solver=stunted, strict=False).solve(A, B)
    assert solution.converged.tolist() == [True, False, True] and not solution.theta[::2].any()


@pytest.mark.parametrize("layer", [gi.Dantzig, gi.Penalized, gi.Debias, gi.AltEst])
def test_an_unreachable_tolerance_is_refused(layer):
    A, b = (v.float() for v in (pooled_problem()[:2] if layer is gi.AltEst else (X, Y)))
    for call in (lambda model: model(A, b), lambda model: gi.tune(model, A, b)):
        with pytest.raises(ValueError, match=r"tol=1e-12 is finer than torch.float32"):
            call(layer(gi.L1(), 0.2, tol=1e-12))


def test_a_signal_ends_a_conic_solve_and_leaves_it_usable():
    A, b, _ = sparse_problem(100, 300)
    layer = gi.Dantzig(gi.L1(), 0.1, solver=gi.Conic())
    layer(A, b)
    began = time.perf_counter()
    expected, whole = layer(A, b), time.perf_counter() - began

    def interrupt(*_):
        raise InterruptedError

    previous, began = signal.signal(signal.SIGALRM, interrupt), time.perf_counter()
    try:
        with pytest.raises(InterruptedError):
            signal.setitimer(signal.ITIMER_REAL, whole / 10)
            layer(A, -b)
        assert time.perf_counter() - began < whole / 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_close(layer(A, b), expected)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
def test_a_compressed_design_under_torch_func(layout):
    layer, sparse = gi.Dantzig(gi.L1(), 0.1), X.to_sparse(layout=layout)
    expected = torch.autograd.functional.jacobian(lambda y: layer(X, y), Y)
    assert_close(torch.func.jacrev(lambda y: layer(sparse, y))(Y), expected)
    assert_close(torch.func.grad(lambda y: layer(sparse, y).sum())(Y), expected.sum(0))


@pytest.mark.parametrize("name", ["l1", "signs", "nuclear", "groups", "birkhoff"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_vectorised_jacobian_equals_the_looped_one(name, layer):
    A, b, lam = STRUCTURES[name].problem()
    model, jacobian = layer(STRUCTURES[name].make(), lam), torch.autograd.functional.jacobian
    rows, looped = (jacobian(lambda y: model(A, y)[:3], b, vectorize=v) for v in (True, False))
    assert_close(rows, looped)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e3), (torch.float64, 1e4)])
@pytest.mark.parametrize("norm", [gi.KSupport(5), gi.GroupL2(30)], ids=repr)
def test_one_large_column_hides_no_error_in_the_others(norm, dtype, scale):
    A = sparse_problem(500, 900)[0]
    A[:, 0] *= scale
    A, b = A.to(dtype), (A[:, :20].sum(1) + torch.arange(500).sin()).to(dtype)
    theta = gi.Penalized(norm, 0.3)(A, b).double()
    pull = (b.double() - A.double() @ theta) @ A.double() / 500
    pull[0] = 0  # It holds the rounding of θ.
    assert norm.dual(pull) < 1.02 * 0.3 and theta.count_nonzero() <= 60


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("layer", LAYERS)
def test_torchs_deterministic_mode_changes_nothing(name, layer):
    model, data = layer(STRUCTURES[name].make()), STRUCTURES[name].problem()
    expected = gradients(model, *data)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(gradients(model, *data), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_miss_at_a_tiny_lambda_points_to_the_exact_program():
    X, y, lam = STRUCTURES["nuclear"].problem(n=6)
    with pytest.raises(gi.ConvergenceError, match="Dantzig with lam=0"):
        gi.Penalized(gi.Nuclear(), 1e-9 * lam, solver=gi.Splitting(20))(X, y)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_tiny_lambda_gives_the_exact_fit_of_least_norm(layer):
    A, b, _ = sparse_problem(20, 36)
    A, lams = A.view(20, 6, 6), b.new_tensor([1e-8, 1e-10, 1e-12])
    model = layer(gi.Nuclear(), solver=gi.Splitting(1000))
    theta = model(A, b, lams * model.lam_max(A, b))
    assert relative_error(theta, gi.Dantzig(gi.Nuclear(), 0, solver=gi.Conic())(A, b)) < 1e-2


def test_long_steps_stay_stable_on_smooth_features():
    x, centres = torch.linspace(-5, 5, 26).double(), torch.linspace(-5, 5, 36).double()
    A = ((x[:, None] - centres) / 3).tanh().view(26, 6, 6)
    model, lams = (
        gi.Penalized(gi.Nuclear(), solver=gi.Splitting(300)),
        10.0 ** -x.new_tensor([9, 12]),
    )
    solution = model.solve(A, x.sin(), lams * model.lam_max(A, x.sin()), strict=False)
    assert solution.converged[0] and (A.flatten(1) @ solution.theta[1].flatten()).abs().max() < 1.1


def test_a_batch_of_wide_supports_is_not_factorised_item_by_item(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    A, b = (torch.randn(*size, generator=generator) for size in ((25, 120), (12, 25)))
    model = gi.Dantzig(gi.GroupL2(20), 0.05)
    monkeypatch.setattr("torchgeo_inv.solvers.splitting.jacobian.lu_factor", None)
    assert model.solve(A, b).converged.all()


@pytest.mark.parametrize("norm", [gi.Nuclear(), gi.GroupL2(6, ndim=2)], ids=repr)
def test_the_gradient_in_a_small_lambda_is_right_in_float32(norm):
    generator = torch.Generator().manual_seed(0)
    A, b = (torch.randn(4, 20, *size, generator=generator) for size in ((6, 6), ()))
    A, fine = A.add(1).relu(), gi.Penalized(norm, tol=1e-10)
    lam = (1e-5 * fine.lam_max(A, b)).requires_grad_()
    (slope,) = torch.autograd.grad(gi.Penalized(norm)(A, b, lam)[:, 0].sum(), lam)
    with torch.no_grad():
        low, high = fine(A.double(), b, lam * torch.tensor([[0.9], [1.1]]))[:, :, 0].sum(2)
    assert relative_error(slope.double(), (high - low) / (0.2 * lam.detach())) < 0.02


def test_float32_gradients_hold_on_ill_conditioned_features():
    generator = torch.Generator().manual_seed(0)
    inputs, mix = (torch.randn(*size, generator=generator) for size in ((3, 50, 6), (6, 36)))
    A = (inputs @ mix / 4 + 1).relu().unflatten(-1, (6, 6))
    b = inputs[..., 0].sin() + inputs[..., 1] * inputs[..., 2]
    lam, grads = 1e-3 * gi.Dantzig(gi.Nuclear()).lam_max(A, b), []
    for X, tol in ((A.clone(), None), (A.double(), 1e-9)):
        theta = gi.Dantzig(gi.Nuclear(), tol=tol)(X.requires_grad_(), b.to(X), lam)
        grads += torch.autograd.grad((theta * A[:, 0]).sum(), X)
    assert relative_error(grads[0].double(), grads[1]) < 2e-3
