"""The routes that large matrices take under the nuclear norm, beside NumPy's SVD."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchgeo_inv as gi
from torchgeo_inv.solvers.splitting import factored, leading, solver


def completion(shape, rank=3, seed=0):
    rng = np.random.default_rng(seed)
    theta = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    rows, cols = np.nonzero(rng.random(shape) < 0.3)
    y = theta[rows, cols] + 0.5 * rng.normal(size=len(rows))
    return gi.Entries(rows, cols, shape), torch.tensor(y)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize(("rank", "tail"), [(0, 0), (2, 0), (30, 0), (2, 1e-9), (100, 0)])
def test_both_norms_equal_those_of_the_svd(rank, tail, scale):
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(2, 100, rank)) @ rng.normal(size=(rank, 130))
    matrices += tail * rng.normal(size=matrices.shape)
    values, given = np.linalg.svdvals(matrices) * scale, torch.tensor(matrices * scale)
    with torch.no_grad():
        assert_allclose(gi.Nuclear()(given), values.sum(1), rtol=1e-11)
        assert_allclose(gi.Nuclear().dual(given), values[:, 0], rtol=1e-12)


@torch.no_grad()
def test_an_empty_batch_has_no_norms():
    assert gi.Nuclear()(torch.zeros(0, 100, 100, dtype=torch.float64)).shape == (0,)


@pytest.mark.parametrize("shape", [(96, 120), (120, 96)])
def test_the_answer_is_a_fixed_point_of_soft_impute(shape, monkeypatch):
    monkeypatch.setattr(solver, "_ALONE_FROM", 0)
    X, y = completion(shape)
    layer = gi.Penalized(gi.Nuclear(), tol=1e-8)
    lams = layer.lam_max(X, y) * torch.tensor([2, 0.3, 0.03])
    for theta, lam in zip(layer(X, y, lams), lams.numpy(), strict=True):
        filled = (theta + X.adjoint(y - X(theta))).numpy()
        left, values, right = np.linalg.svd(filled, full_matrices=False)
        assert_allclose(theta, left * (values - len(y) * lam).clip(0) @ right, atol=1e-6)


@pytest.mark.parametrize("kind", [gi.Penalized, gi.Dantzig])
def test_values_and_gradients_equal_those_by_whole_decompositions(kind, monkeypatch):
    X, y = completion((96, 100))
    layer = kind(gi.Nuclear(), gi.Calibrated(0.5), learn_lam=True)

    def results():
        theta = layer(X, y.requires_grad_())
        return theta, *torch.autograd.grad(theta.square().sum(), [y, *layer.parameters()])

    quick = results()
    monkeypatch.setattr(leading, "LARGE", 1000)
    for ours, plain in zip(quick, results(), strict=True):
        assert (ours - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize("rank", [0, 5, 60])
def test_the_derivative_of_the_prox_equals_its_differences(rank):
    rng = np.random.default_rng(0)
    matrices, move, weights = torch.tensor(rng.normal(size=(3, 2, 70, 80)))
    values = torch.linalg.svdvals(matrices[0])
    level = values[rank - 1 : rank + 1].mean() if rank else 2 * values[0]

    def loss(t):
        return (gi.Nuclear().prox(matrices + t * move, level + t) * weights).sum()

    slope = torch.autograd.functional.jacobian(loss, level.new_zeros(()))
    assert float(slope) == pytest.approx(float(loss(1e-6) - loss(-1e-6)) / 2e-6, abs=1e-5)


@pytest.fixture
def outcomes(monkeypatch):
    """Small completions go by factors too. It lists whether each met its tolerance, or gave up."""
    monkeypatch.setattr(factored, "_FEWEST", 0)
    monkeypatch.setattr(factored, "_DENSEST", 1)
    found = []

    def complete(*args):
        result = factored.complete(*args)
        found.append(result and result[1])
        return result

    monkeypatch.setattr(solver, "complete", complete)
    return found


def uneven_completion(shape):
    """With entries that repeat, and a row and a column that are never seen."""
    X, y = completion(shape, rank=2)
    kept = torch.cat([((X.rows > 0) & (X.cols > 0)).nonzero()[:, 0], torch.arange(900, 1200)])
    return gi.Entries(X.rows[kept], X.cols[kept], shape), y[kept]


@pytest.mark.parametrize("shape", [(110, 130), (130, 110)])
def test_factors_reach_the_fixed_point_of_a_proximal_step(shape, outcomes):
    (X, y), layer, start = uneven_completion(shape), gi.Penalized(gi.Nuclear(), tol=1e-9), None
    for share in (0.5, 0.2, 1.0, 0.99):
        start = layer.solve(X, y, share * layer.lam_max(X, y), start=start)
        moved = (start.theta + X.adjoint(y - X(start.theta))).numpy()
        left, values, right = np.linalg.svd(moved, full_matrices=False)
        shrunk = left * (values - len(y) * float(start.lam)).clip(0) @ right
        assert_allclose(start.theta, shrunk, atol=1e-7)
    assert outcomes == [True] * 4


@pytest.mark.parametrize("kind", [gi.Penalized, gi.Dantzig])
def test_factors_give_the_values_and_gradients_of_whole_matrices(kind, outcomes, device):
    X, y = uneven_completion((110, 130))
    lam = 0.4 * kind(gi.Nuclear()).lam_max(X, y)

    def results(device):
        inputs = [value.to(device, copy=True).requires_grad_() for value in (y, lam)]
        theta = kind(gi.Nuclear(), tol=1e-7)(X, *inputs)
        return theta, *torch.autograd.grad(theta.square().sum(), inputs)

    quick = results(device)
    factored._DENSEST = 0
    for ours, plain in zip(quick, results("cpu"), strict=True):
        assert (ours.cpu() - plain).norm() < 1e-4 * plain.norm()
    assert outcomes == [True]


@pytest.mark.parametrize(("share", "limit", "outcome"), [(0.003, 400, None), (0.3, 6, False)])
def test_whole_matrices_finish_what_factors_cannot(share, limit, outcome, outcomes, monkeypatch):
    monkeypatch.setattr(factored, "_LIMIT", limit)
    (X, y), layer = completion((96, 100)), gi.Penalized(gi.Nuclear(), tol=1e-3)
    lam = share * layer.lam_max(X, y)
    solution = layer.solve(X, y, lam)
    slope = X.adjoint(y - X(solution.theta)) / len(y)
    assert np.linalg.norm(slope, 2) == pytest.approx(float(lam), rel=5e-3)
    assert outcomes == [outcome]


def test_a_prox_of_rank_zero_passes_a_stack_of_gradients():
    matrix = torch.eye(64, dtype=torch.float64).requires_grad_()
    shrunk = gi.Nuclear().prox(matrix, matrix.new_tensor(2.0))
    stack = matrix.new_ones(2, 64, 64)
    assert not torch.autograd.grad(shrunk, matrix, stack, is_grads_batched=True)[0].any()


@pytest.mark.parametrize("kind", [gi.Penalized, gi.Dantzig])
def test_a_lenient_solve_reports_the_proved_bound_without_a_decomposition(
    kind, outcomes, monkeypatch
):
    monkeypatch.setattr(solver, "_ALONE_FROM", 0)
    (X, y), layer = uneven_completion((110, 130)), kind(gi.Nuclear(), tol=1e-3, strict=False)
    top = layer.lam_max(X, y)
    monkeypatch.delattr(gi.norms.nuclear, "total")
    with torch.no_grad():
        fit = layer.solve(X, y, top * torch.tensor([0.6, 0.4]))
    reach = np.linalg.norm(X.adjoint(y - X(fit.theta)) / len(y), 2, axis=(1, 2))
    assert fit.converged.all() and outcomes == [True] * 2
    assert ((torch.tensor(reach) - fit.lam) / (fit.lam + 0.01 * top) <= fit.violation).all()


def test_a_small_completion_decomposes_only_its_leading_subspace(monkeypatch):
    monkeypatch.delattr(gi.norms.nuclear, "shrink")
    X, y = completion((40, 48), rank=2)
    layer = gi.Penalized(gi.Nuclear(), tol=1e-9)
    lam = 0.3 * layer.lam_max(X, y)
    theta = layer(X, y, lam)
    moved = (theta + X.adjoint(y - X(theta))).numpy()
    left, values, right = np.linalg.svd(moved, full_matrices=False)
    assert_allclose(theta, left * (values - len(y) * float(lam)).clip(0) @ right, atol=1e-7)
