"""The Lasso and the group Lasso by Newton's method, at sizes that need several working sets."""

import numpy as np
import pytest
import scipy.sparse
import torch
from problems import DESIGNS, assert_slope, lam_max, sparse_problem
from sklearn.linear_model import lasso_path
from structures import relative_error

import torchgeo_inv as gi


def assert_optimal(X, y, lam, theta, size=1, tol=1e-8):
    """The optimality conditions, written out for consecutive groups of `size`."""
    pull = ((y - X @ theta) @ X / (len(y) * lam)).view(-1, size)
    parts = theta.view(-1, size)
    active = parts.any(1)
    assert pull.norm(dim=1).max() <= 1 + tol
    assert ((pull - torch.nn.functional.normalize(parts))[active].abs() <= tol).all()


@pytest.mark.parametrize("kind", DESIGNS)
@pytest.mark.parametrize("share", [0.3, 0.03, 0.002])
def test_lasso_is_exact_on_an_independent_support(kind, share):
    X, y, _ = sparse_problem(70, 300, 8, kind)
    lam = share * lam_max(X, y)
    theta = gi.Penalized(gi.L1(), lam)(X, y)
    assert_optimal(X, y, lam, theta)
    assert torch.linalg.matrix_rank(X[:, theta != 0]) == theta.count_nonzero()


@pytest.mark.parametrize("kind", DESIGNS)
@pytest.mark.parametrize("share", [0.3, 0.02])
def test_group_lasso_meets_its_optimality_conditions(kind, share):
    X, y, _ = sparse_problem(70, 300, 8, kind)
    layer = gi.Penalized(gi.GroupL2(5), tol=1e-9)
    lam = share * layer.lam_max(X, y)
    assert_optimal(X, y, lam, layer(X, y, lam), 5, 1e-5)


def test_a_grid_on_a_batch_of_designs_is_scikit_learns_path():
    problems = [sparse_problem(60, 200, 5, "ar", seed=seed) for seed in range(3)]
    X, y, _ = map(torch.stack, zip(*problems, strict=True))
    lams = np.geomspace(2, 0.02, 7)
    thetas = gi.Penalized(gi.L1())(X, y, lams[:, None])
    for i in range(3):
        path = lasso_path(X[i].numpy(), y[i].numpy(), alphas=lams, tol=1e-13, max_iter=10**5)[1]
        np.testing.assert_allclose(thetas[:, i], path.T, atol=1e-7)


@pytest.mark.parametrize("size", [1, 4])
def test_items_of_mixed_difficulty_get_their_own_answers_and_gradients(size):
    X, y, _ = sparse_problem(50, 400, 4)
    X[:, 4:8] = X[:, :4]
    y = torch.stack([y, y.flip(0), X[:, :4].sum(1), 0 * y, -y]).requires_grad_()
    lams = torch.tensor([0.5, 0.005, 0.1, 0.1, 20.0], dtype=torch.float64)
    layer = gi.Penalized(gi.L1() if size == 1 else gi.GroupL2(size), tol=1e-9)
    together = layer(X, y, lams) @ X.T
    apart = torch.stack([X @ layer(X, y[i], lams[i]) for i in range(5)])
    assert relative_error(together, apart) < 1e-6
    grads = [torch.autograd.grad(fitted.sin().sum(), y)[0] for fitted in (together, apart)]
    assert relative_error(*grads) < 1e-4


@pytest.mark.parametrize("size", [1, 4])
def test_gradient_in_the_data_lam_and_weights(size):
    X, y, _ = sparse_problem(60, 200, 6, "ar")

    def fit(X, y, lam, weights):
        norm = gi.L1(weights) if size == 1 else gi.GroupL2(size, weights)
        return gi.Penalized(norm, tol=1e-10)(X, y, lam)

    weights = torch.linspace(0.5, 2, 200 // size, dtype=torch.float64)
    assert_slope(fit, X, y, torch.tensor(0.1, dtype=torch.float64), weights)


@pytest.mark.parametrize("size", [1, 4])
def test_a_large_matrix_free_support_needs_fewer_products_than_it_has_entries(size):
    X, y, _ = sparse_problem(1200, 2000, 250)
    calls = []

    def forward(theta):
        calls.append(len(theta))
        return theta @ X.T

    layer = gi.Penalized(gi.L1() if size == 1 else gi.GroupL2(size), 0.1 * size**0.5)
    free = layer(gi.LinearMap(forward, lambda r: r @ X, 1200, 2000), y.requires_grad_())
    stored = layer(X, y)
    grads = [torch.autograd.grad(theta.square().sum(), y)[0] for theta in (free, stored)]
    assert relative_error(free, stored) < 1e-5 and relative_error(*grads) < 1e-4
    assert sum(calls) < free.count_nonzero()


def test_more_grouped_columns_than_rows_are_solved_by_products():
    X, y, _ = sparse_problem(500, 2000, 25)
    layer = gi.Penalized(gi.GroupL2(4))
    lam = 0.01 * layer.lam_max(X, y)
    theta = layer(X, y, lam)
    assert theta.count_nonzero() > 500
    assert_optimal(X, y, lam, theta, 4, 1e-4)


def test_sparse_design_with_repeated_and_unsorted_entries_is_left_as_it_was():
    rng = np.random.default_rng(0)
    values, rows = rng.normal(size=3000), rng.integers(80, size=3000)
    X = scipy.sparse.csc_array((values.copy(), rows.copy(), np.arange(0, 3001, 10)), (80, 300))
    y, layer = rng.normal(size=80), gi.Penalized(gi.L1(), 0.02)
    theta = layer(X, y)
    edited = X.copy()
    edited.sum_duplicates()
    edited.indices = np.append(edited.indices, 0).astype(np.int64)
    edited.data, edited.indptr = np.append(edited.data, 9.0), edited.indptr.astype(np.int32)
    assert torch.equal(layer(edited, y), theta)
    assert (X.data == values).all() and (X.indices == rows).all()
    assert_optimal(torch.tensor(X.toarray()), torch.tensor(y), 0.02, theta)


@pytest.mark.parametrize(
    ("layer", "norm"),
    [(gi.Dantzig, gi.GroupL2(4)), (gi.Dantzig, gi.KSupport(3)), (gi.Penalized, gi.KSupport(3))],
)
@pytest.mark.parametrize("kind", ["gaussian", "ar"])
def test_splitting_on_screened_columns_solves_the_whole_program(layer, norm, kind):
    problems = [sparse_problem(60, 1200, 3, kind, seed=seed) for seed in range(2)]
    X, y, _ = map(torch.stack, zip(*problems, strict=True))
    model = layer(norm, tol=1e-9)
    lam = 0.5 * model.lam_max(X, y)
    solution = model.solve(X, y, lam)
    pull = torch.einsum("bnp,bn->bp", X, y - torch.einsum("bnp,bp->bn", X, solution.theta)) / 60
    lengths = pull.view(2, -1, 4).norm(dim=2).amax(1), pull.abs().topk(3).values.norm(dim=1)
    torch.testing.assert_close(lengths[isinstance(norm, gi.KSupport)], lam)
    assert_slope(model, X, y, lam, step=1e-5, rtol=1e-3)


def test_other_programs_are_refused():
    X, y, _ = sparse_problem(10, 6)
    for layer in (gi.Dantzig(gi.L1(), 0.1), gi.Penalized(gi.LInf(), 0.1)):
        layer.solver = gi.ActiveSet()
        with pytest.raises(TypeError, match="ActiveSet needs"):
            layer(X, y)


@pytest.mark.parametrize("kind", ["gaussian", "ar"])
@pytest.mark.parametrize("size", [1, 4])
def test_a_loose_tolerance_is_met_on_a_large_support(kind, size):
    X, y, _ = sparse_problem(500, 400, 200, kind)
    layer = gi.Penalized(gi.L1() if size == 1 else gi.GroupL2(size), tol=1e-3)
    lams = layer.lam_max(X, y) * torch.tensor([0.03, 0.01, 0.003], dtype=X.dtype)
    thetas = layer(X, y, lams)
    assert thetas[-1].count_nonzero() > 128
    for lam, theta in zip(lams, thetas, strict=True):
        pull = ((y - X @ theta) @ X / (500 * lam)).view(-1, size)
        assert pull.norm(dim=1).max() < 1.005
        assert pull.flatten() @ theta > 0.995 * theta.view(-1, size).norm(dim=1).sum()


@pytest.mark.parametrize("kind", ["gaussian", "duplicates"])
def test_a_support_that_fills_the_rows_from_a_cold_and_a_warm_start(kind):
    X, y, _ = sparse_problem(180, 700, 60, kind)
    layer, top = gi.Penalized(gi.L1()), lam_max(X, y)
    start = layer.solve(X, y, 1e-3 * top)
    assert start.theta.count_nonzero() > 162
    slopes = []
    for begin in (None, start):
        own = y.clone().requires_grad_()
        theta = layer(X, own, 1e-5 * top, start=begin)
        assert_optimal(X, y, 1e-5 * top, theta.detach(), tol=1e-5)
        slopes += torch.autograd.grad((X @ theta).sin().sum(), own)
    assert relative_error(*slopes) < 1e-6


def test_a_loose_tolerance_keeps_the_exact_gradient():
    X, y, _ = sparse_problem(160, 600, 60)
    lam = torch.tensor(0.02 * float(lam_max(X, y)), dtype=X.dtype, requires_grad=True)
    loose, exact = (gi.Penalized(gi.L1(), tol=tol)(X, y, lam) for tol in (1e-2, None))
    assert exact.count_nonzero() > 128
    assert relative_error(*(torch.autograd.grad(v.sum(), lam)[0] for v in (loose, exact))) < 1e-8


@pytest.mark.parametrize("solver", [None, gi.Homotopy()], ids=repr)
def test_a_smooth_basis_is_solved_far_below_lam_max_in_few_steps(solver):
    rng = np.random.default_rng(0)
    X = np.exp(-((rng.random((80, 1)) - np.linspace(0, 1, 200)) ** 2) / 0.005)
    y = X[:, ::45].sum(1) + 0.01 * rng.standard_normal(80)
    lams = np.abs(X.T @ y).max() / 80 * np.logspace(-3, -7, 12)
    solution = gi.Penalized(gi.L1(), solver=solver).solve(X, y, lams)
    theta = solution.theta.numpy()
    pull = (y - theta @ X.T) @ X / 80 / lams[:, None]
    assert np.abs(pull).max() < 1 + 1e-3 and np.abs(pull - np.sign(theta))[theta != 0].max() < 1e-3
    assert solution.iterations.max() < 1000


def test_a_large_support_beside_a_strong_factor_takes_few_steps():
    rng = np.random.default_rng(0)
    X = 100 * rng.standard_normal((400, 1)) + rng.standard_normal((400, 100))
    solution = gi.Penalized(gi.L1(), 0.02).solve(X, X @ rng.standard_normal(100))
    assert solution.theta.count_nonzero() > 90 and solution.iterations < 15
