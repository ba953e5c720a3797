"""Gradients of the interior-point method where one column is a thousand times the others."""

import numpy as np
import pytest
import torch
from problems import assert_slope
from scipy.linalg import null_space

import torchgeo_inv as gi


def check(layer, share, n, *shape, seed):
    """The whole gradient in y is within 1% of central differences."""
    rng = np.random.default_rng(seed)
    X, y = torch.tensor(rng.normal(size=(n, *shape))), torch.tensor(rng.normal(size=n))
    X.flatten(1)[:, 1] *= 1e3
    lam, weights = share * layer.lam_max(X, y), torch.tensor(rng.normal(size=shape)).flatten()
    steps = 1e-4 * torch.eye(n, dtype=y.dtype)
    expected = (layer(X, y + steps, lam) - layer(X, y - steps, lam)).flatten(1) @ weights / 2e-4
    (grad,) = torch.autograd.grad(layer(X, y.requires_grad_(), lam).flatten() @ weights, y)
    assert (grad - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("norm", "shape", "seed"), [(gi.LInf(), (64,), 8), (gi.Birkhoff(), (8, 8), 4)]
)
def test_the_curvature_of_the_small_columns_is_not_taken_for_none(norm, shape, seed):
    check(gi.Penalized(norm), 1e-3, 25, *shape, seed=seed)


def test_a_barely_binding_constraint_counts_whole():
    rng = np.random.default_rng(1)
    X, y, weights = rng.normal(size=(25, 64)), rng.normal(size=25), rng.normal(size=64)
    X[:, 1] *= 1e3
    layer, design, response = gi.Penalized(gi.Birkhoff()), X.reshape(25, 8, 8), torch.tensor(y)
    lam = 1e-3 * float(layer.lam_max(design, response))
    theta = layer(design, response.requires_grad_(), lam).flatten()
    (grad,) = torch.autograd.grad(theta @ torch.tensor(weights), response)
    # Each face has a minimiser in closed form, and the best feasible one is the optimum.
    order, eye, faces = theta.argsort().numpy(), np.eye(64), []
    sums = np.r_[np.kron(np.eye(8), np.ones(8)), np.kron(np.ones(8), np.eye(8))]
    for k in range(25, 32):
        basis = null_space(np.r_[sums, eye[order[1:k]] - eye[order[0]]])
        inverse, centred = np.linalg.pinv(X @ basis), y - X.sum(1) / 8
        move = basis @ inverse @ (centred + 25 * 8 * lam * inverse.T @ basis[order[0]])
        if move.min() > move[order[0]] - 1e-11:
            value = np.mean((centred - X @ move) ** 2) / 2 - 8 * lam * move.min()
            faces.append((value, inverse.T @ basis.T @ weights))
    exact = min(faces, key=lambda face: face[0])[1]
    assert np.linalg.norm(grad.numpy() - exact) < 0.005 * np.linalg.norm(exact)


def test_a_spoilt_factor_is_not_taken_for_a_free_direction():
    rng = np.random.default_rng(26)
    X, y = torch.tensor(rng.normal(size=(20, 10, 10))), torch.tensor(rng.normal(size=20))
    X[:, 0, 1] *= 1e3
    layer = gi.Dantzig(gi.Birkhoff())
    lam = 1e-5 * layer.lam_max(X, y)
    assert_slope(lambda y: layer(X, y, lam), y, step=1e-4, rtol=1e-2)
