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


def on_face(basis, center, pull, X, y, lam):
    """The minimiser of ‖y − Xθ‖²/2n + λ⟨pull, θ⟩ over θ = center + basis·u."""
    inverse = torch.linalg.pinv(X @ basis)
    return center + basis @ inverse @ (y - X @ center - len(y) * lam * inverse.T @ basis.T @ pull)


@pytest.mark.parametrize(
    ("layer", "norm", "size", "share", "seed"),
    [
        (gi.Dantzig, gi.LInf(), 1e4, 0, 0),
        (gi.Dantzig, gi.Birkhoff(), 1e3, 0, 0),
        (gi.Dantzig, gi.Birkhoff(), 1e4, 0, 1),
        (gi.Dantzig, gi.Birkhoff(), None, 0, 0),
        (gi.Penalized, gi.Birkhoff(), 1e4, 1e-2, 0),
        (gi.Penalized, gi.LInf(), 1e-3, 1e-5, 0),
    ],
)
def test_all_gradients_match_the_closed_form_on_the_face(layer, norm, size, share, seed):
    """One column has the `size`. If there is none, all have large means."""
    rng, eye = np.random.default_rng(seed), np.eye(25)
    X, y, weights = (torch.tensor(rng.normal(size=shape)) for shape in [(50, 25), 50, 25])
    if size is None:
        X += 100 * torch.tensor(rng.normal(size=25))
    else:
        X[:, 1] *= size
    layer, square = layer(norm), norm.ndim == 2
    lam = share * layer.lam_max(X.view(50, 5, 5) if square else X, y)
    inputs = [v.requires_grad_() for v in (X, y, lam)]
    theta = layer(X.view(50, 5, 5) if square else X, y, lam).flatten()
    found = theta.detach().numpy()
    sides = -eye if square else np.sign(found) * eye
    top = sides[sides @ found >= (sides @ found).max() - 1e-5]
    sums = np.r_[np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))] * square
    face = null_space(np.r_[sums, top - top[0]]), np.full(25, square / 5), top[0] * 5**square
    exact = on_face(*map(torch.tensor, face), *inputs)
    assert (theta - exact).norm() < 1e-3 * exact.norm()
    wanted = inputs if share else inputs[:2]
    grads = (torch.autograd.grad(v @ weights, wanted) for v in (theta, exact))
    for grad, expected in zip(*grads, strict=True):
        assert (grad - expected).norm() < 1e-3 * expected.norm()
