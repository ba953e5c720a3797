"""The noise level and intervals under norms other than ℓ1, where columns have their own units."""

import numpy as np
import pytest
import torch

import torchgeo_inv as gi
from torchgeo_inv.calibration import estimate_sigma
from torchgeo_inv.programs import Problem

SIGMA = 0.2
UNITS = np.outer(np.geomspace(1, 300, 7), np.geomspace(10, 1, 7))
RANK_ONE = np.outer([1, -1, 1, 2, 1, -1, 1], [1, 1, -1, 1, 1, 1, -1])
SPARSE = np.r_[np.ones(4), np.zeros(45)]


def draw(theta, n=45):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, 49))
    y = X @ theta.ravel() + SIGMA * rng.standard_normal(n)
    return X.reshape(n, *theta.shape), y, UNITS.reshape(theta.shape)


def test_the_noise_level_does_not_depend_on_the_units_of_a_matrixs_lines():
    X, y, units = draw(RANK_ONE)
    sigma = estimate_sigma(Problem.checked(gi.Nuclear(), X * units[:, -1:], y))
    assert float(sigma) == pytest.approx(SIGMA, rel=0.5)


@pytest.mark.parametrize(
    ("norm", "theta"),
    [(gi.Nuclear(), RANK_ONE), (gi.GroupL2(7), SPARSE), (gi.Dictionary(np.eye(49)), SPARSE)],
    ids=["nuclear", "groups", "dictionary"],
)
def test_nor_do_the_intervals(norm, theta):
    X, y, units = draw(theta)
    inf = gi.Debias(norm)(np.stack([X, X * units]), y)
    np.testing.assert_allclose(inf.sigma, SIGMA, rtol=0.5)
    assert (abs(inf.estimate[1].numpy() * units - theta) < 4 * inf.stderr[1].numpy() * units).all()
    np.testing.assert_allclose(inf.stderr[1].numpy() * units, inf.stderr[0], rtol=0.3)


def test_a_levelled_pilot_has_a_gradient_beside_an_empty_line():
    X, y, units = draw(RANK_ONE)
    X[:, 0] = 0
    X = torch.tensor(X * units, requires_grad=True)
    gi.Debias(gi.Nuclear())(X, y, coords=[20]).estimate.sum().backward()
    assert X.grad.isfinite().all()


def test_nor_does_the_noise_of_several_responses_under_a_low_rank():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((24, 26))
    Y = X @ rng.standard_normal((26, 1)) * np.ones(6) + SIGMA * rng.standard_normal((24, 6))
    fit = gi.fit(X * np.geomspace(1, 1000, 26), Y, gi.Nuclear(), lam=1e3)
    assert fit.sigma == pytest.approx(SIGMA, rel=0.5)
