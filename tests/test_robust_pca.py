"""The penalised fit of a sparse plus low-rank matrix to its own entries."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from problems import assert_slope
from test_devices import follows, solved

import torchgeo_inv as gi


def table(shape, n, seed=0):
    """Entries that repeat or are missing, a tenth of them gross."""
    rng = np.random.default_rng(seed)
    rows, cols = (rng.integers(0, side, n) for side in shape)
    y = rng.normal(size=shape[0])[rows] * rng.normal(size=shape[1])[cols]
    y += 0.05 * rng.normal(size=n) + 10 * (rng.random(n) < 0.1)
    return gi.Entries(rows, cols, shape), torch.tensor(y)


@torch.no_grad()
def test_a_batch_of_lambdas_reaches_the_optimal_values_in_few_steps():
    X, y = table((12, 4), 60)
    layer = gi.Penalized(gi.SparsePlusLowRank(0.4), solver=gi.Splitting(200))
    lams = layer.lam_max(X, y) * torch.tensor([1.5, 0.05, 1e-3, 0.0])
    solution = layer.solve(X, y, lams)
    sparse, low, lam = cp.Variable((12, 4)), cp.Variable((12, 4)), cp.Parameter(nonneg=True)
    misfit = cp.sum_squares(y.numpy() - (sparse + low)[X.rows.numpy(), X.cols.numpy()]) / 120
    program = cp.Problem(cp.Minimize(misfit + lam * (0.4 * cp.abs(sparse).sum() + cp.normNuc(low))))
    for lam.value, parts in zip(lams.tolist(), solution.latent.numpy(), strict=True):
        best = program.solve(cp.CLARABEL)
        sparse.value, low.value = parts
        assert program.objective.value == pytest.approx(best, rel=1e-5)
    assert not solution.latent[0].any()


def test_the_gradient_equals_finite_differences(device):
    X, y = table((12, 4), 90)
    layer = gi.Penalized(gi.SparsePlusLowRank(0.4), 0.01, tol=1e-11)
    assert_slope(lambda y, lam: X(layer(X, y, lam)).square().sum(), y, y.new_tensor(0.01))
    follows(device, layer, lambda layer, y: solved(layer, X, y), y)


@torch.no_grad()
def test_a_large_answer_is_a_fixed_point_of_a_proximal_step():
    X, y = table((96, 100), 9000)
    layer = gi.Penalized(gi.SparsePlusLowRank(0.1))
    lam = float(layer.lam_max(X, y)) / 50
    sparse, low = layer.solve(X, y, lam).latent
    pull, level = X.adjoint(y - X(sparse + low)), lam * X.n
    left, values, right = np.linalg.svd((low + pull).numpy(), full_matrices=False)
    assert low.any()
    np.testing.assert_allclose(left * (values - level).clip(0) @ right, low, atol=1e-4)
    torch.testing.assert_close(torch.nn.functional.softshrink(sparse + pull, level / 10), sparse)
