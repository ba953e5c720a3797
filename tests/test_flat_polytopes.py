"""The interior-point method where rounding hides the solution from the normal equations."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import torchgeo_inv as gi


def twins(n, p, seed):
    """X, whose columns are near copies of a few, y, and the weights of a loss."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    X = X[:, rng.integers(p // 2, size=p)] + 0.01 * X
    return [torch.tensor(v) for v in (X, rng.normal(size=n), rng.normal(size=p))]


def vertex(cost, rows, sides, equalities):
    """The minimiser with rows·x ≤ sides, of which the first few hold exactly.

    The simplex method names the rows that bind, and autograd differentiates their solution.
    """
    A, h = rows.detach().numpy(), sides.detach().numpy()
    limits = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    k = equalities
    found = linprog(cost, A[k:], h[k:], A[:k], h[:k], (None, None), "highs-ds", options=limits)
    order = np.r_[:k, k + found.slack.argsort()][: len(cost)]
    return torch.linalg.solve(rows[order], sides[order])


def least_box(X, y, lam):
    """Over θ, its bound s and, if λ > 0, the bounds on the residual."""
    n, p = X.shape
    eye, one = torch.eye(p).to(X), X.new_ones(p, 1)
    box, zeros = torch.cat([torch.cat([eye, -eye]), -one.repeat(2, 1)], 1), X.new_zeros(2 * p)
    if lam == 0:
        rows = torch.cat([torch.block_diag(X, X.new_zeros(0, 1)), box])
        return vertex(np.eye(p + 1)[p], rows, torch.cat([y, zeros]), n)[:p]
    G, b = X.T @ X / n, X.T @ y / n
    fit = torch.cat([torch.cat([G, -G]), zeros[:, None], -eye.repeat(2, 1)], 1)
    rows = torch.cat([torch.block_diag(box, one.T), fit])
    return vertex(np.eye(2 * p + 1)[p], rows, torch.cat([zeros, lam[None], b, -b]), 0)[:p]


def assert_same(theta, exact, weights, inputs):
    assert (theta - exact).norm() < 1e-4 * exact.norm()
    grads = (torch.autograd.grad(v @ weights, inputs) for v in (theta, exact))
    for grad, expected in zip(*grads, strict=True):
        assert (grad - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(("n", "share", "seed"), [(10, 0, 1), (10, 0.01, 1), (32, 0.1, 25)])
def test_near_duplicate_columns_give_the_vertex(n, share, seed):
    X, y, weights = twins(n, 16, seed)
    layer = gi.Dantzig(gi.LInf())
    lam = share * layer.lam_max(X, y)
    inputs = [v.requires_grad_() for v in (X, y, lam)]
    assert_same(layer(*inputs), least_box(*inputs), weights, inputs if share else inputs[:2])


@pytest.mark.parametrize("seed", [0, 2])
def test_birkhoff_interpolates_with_one_very_large_column(seed):
    rng, eye = np.random.default_rng(seed), np.eye(5)
    X, y, weights = (torch.tensor(rng.normal(size=shape)) for shape in [(15, 25), 15, 25])
    X[:, 1] *= 1e4
    inputs = [X.requires_grad_(), y.requires_grad_()]
    sums = torch.tensor(np.r_[np.kron(eye, np.ones(5)), np.kron(np.ones(5), eye[1:])])
    floor = -torch.cat([torch.eye(25), torch.ones(25, 1)], 1)
    rows = torch.cat([torch.block_diag(torch.cat([X, sums]), X.new_zeros(0, 1)), floor])
    exact = vertex(np.eye(26)[25], rows, torch.cat([y, y.new_ones(9), y.new_zeros(25)]), 24)[:25]
    theta = gi.Dantzig(gi.Birkhoff())(X.view(15, 5, 5), y, 0.0).flatten()
    assert_same(theta, exact, weights, inputs)


def test_items_that_stall_keep_their_places_in_a_batch():
    X, y, weights = twins(10, 16, 1)
    easy = torch.tensor(np.random.default_rng(0).normal(size=(10, 16)))
    X, layer = torch.stack([easy, X, X]).requires_grad_(), gi.Dantzig(gi.LInf())
    lam = torch.tensor([0.1, 0, 0.01]) * layer.lam_max(X.detach(), y)
    exact = torch.stack([least_box(design, y, v) for design, v in zip(X, lam, strict=True)])
    assert_same(layer(X, y, lam).flatten(), exact.flatten(), weights.repeat(3), [X])


@pytest.mark.parametrize("seed", [2, 4])
def test_a_slight_curvature_is_not_taken_for_none(seed):
    X, y, weights = twins(32, 16, seed)
    layer = gi.Penalized(gi.LInf())
    lam = 1e-6 * layer.lam_max(X, y)
    inputs = [v.requires_grad_() for v in (X, y, lam)]
    theta = layer(*inputs)
    # On its face, θ is a least-squares fit in which the largest entries move as one.
    top = theta.detach().abs() > (1 - 1e-6) * theta.abs().max()
    basis = torch.cat([(theta.detach().sign() * top)[:, None], torch.eye(16)[:, ~top]], 1)
    inverse = torch.linalg.pinv(X @ basis)
    exact = basis @ inverse @ (y - 32 * lam * inverse[0])
    assert (X.T @ (y - X @ exact) * theta)[top].min() > 0
    assert_same(theta, exact, weights, inputs)


def test_a_free_direction_is_held_still_beside_an_item_at_zero_lam():
    draw = {"dtype": torch.float64, "generator": torch.Generator().manual_seed(2)}
    X = torch.randn(8, 16, **draw).sign()
    y = torch.randn(4, 16, **draw).sign() @ X.T + 0.3 * torch.randn(4, 8, **draw)
    weights, layer = torch.randn(4, 16, **draw), gi.Dantzig(gi.LInf())
    lam = layer.lam_max(X, y) * X.new_tensor([0.3, 0.1, 0.03, 0])
    (together,) = torch.autograd.grad(layer(X, y.requires_grad_(), lam), y, weights)
    (alone,) = torch.autograd.grad(layer(X, y[2], lam[2]), y, weights[2])
    torch.testing.assert_close(together[2], alone[2], rtol=0, atol=1e-3)
