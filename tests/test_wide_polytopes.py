"""The interior-point method on designs with far more columns than rows, beside HiGHS."""

import numpy as np
import pytest
import torch
from problems import assert_slope
from scipy.optimize import linprog
from structures import LAYERS
from test_devices import follows, solved

import torchgeo_inv as gi

OWN_STEPS = gi.InteriorPoint(40)
"""Too few for any item to be handed to another form or solver."""


def problem(n, *shape):
    rng = np.random.default_rng(0)
    return torch.tensor(rng.normal(size=(n, *shape))), torch.tensor(rng.normal(size=n))


@pytest.mark.parametrize(("n", "p", "copies"), [(6, 4200, 1), (30, 150, 2)])
def test_the_flattest_exact_fit(n, p, copies):
    X, y = problem(n, p)
    # With θ = u/t, this is the largest t for which Xu = ty within the unit cube.
    rules = {"A_eq": np.c_[X, -y], "b_eq": np.zeros(n), "bounds": [(-1, 1)] * p + [(0, None)]}
    best = -1 / linprog(np.r_[np.zeros(p), -1], **rules).fun / copies
    theta = gi.Dantzig(gi.LInf(), 0.0, solver=OWN_STEPS, tol=1e-8)(X.repeat(1, copies), y)
    assert float(theta.abs().max()) == pytest.approx(best, rel=1e-7)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("norm", "shape"), [(gi.LInf(), (225,)), (gi.Birkhoff(), (15, 15))])
def test_certified_fits_have_the_gradient_of_their_differences(layer, norm, shape):
    X, y = problem(10, *shape)
    model = layer(norm, solver=OWN_STEPS, tol=1e-9)
    lam = model.lam_max(X, y) / 5
    assert_slope(lambda y: model(X, y, lam), y, step=1e-5, rtol=1e-3)


def test_a_batch_of_designs_follows_the_device(device):
    X, y = problem(10, 15, 15)
    layer = gi.Dantzig(gi.Birkhoff(), 1.0, solver=OWN_STEPS)
    follows(device, layer, solved, torch.stack([X, X.flip(0)]), y)
