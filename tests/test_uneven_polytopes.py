"""Gradients of the interior-point method where one column is a thousand times the others."""

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize(("norm", "shape"), [(gi.LInf(), (64,)), (gi.Birkhoff(), (8, 8))])
def test_the_curvature_of_the_small_columns_is_not_taken_for_none(norm, shape):
    check(gi.Penalized(norm), 1e-3, 25, *shape, seed=4)
