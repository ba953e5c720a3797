"""The routes that large matrices take under the nuclear norm, beside NumPy's SVD."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchgeo_inv as gi
from torchgeo_inv.solvers.splitting import leading, solver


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
