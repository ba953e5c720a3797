"""At a given λ, `gi.fit` finds σ when it is read."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import torchgeo_inv as gi
from torchgeo_inv.front import postponed
from torchgeo_inv.sklearn import AtomicRegressor


@pytest.fixture
def searches(monkeypatch):
    """A list that grows with each postponed search."""
    seen, search = [], postponed.estimate_sigma
    monkeypatch.setattr(postponed, "_held", postponed.WeakKeyDictionary())
    monkeypatch.setattr(postponed, "estimate_sigma", lambda p: seen.append(1) or search(p))
    return seen


def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 16))
    return X, 3 * X[:, 2] + 0.5 * rng.standard_normal(60)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("form", ["array", "sparse", "network", "holes"])
def test_later_changes_to_the_data_do_not_reach_sigma(form, intercept, searches):
    X, y = data()
    weights = torch.ones(16, dtype=torch.float64, requires_grad=True) * 1
    norm, shared = gi.L1(weights), X
    if form == "sparse":
        X = scipy.sparse.csc_array(X)
        shared = X.data
    elif form == "network":
        shared = X = torch.tensor(X, requires_grad=True) * 1
    elif form == "holes":
        shared = X = np.where(X[:12] > 1, np.nan, np.outer(y[:12], y[:16]) + X[12:24])
        y, norm = None, gi.Nuclear()
    rows = None if y is None else np.arange(60) % 5 > 0
    options = {"intercept": intercept, "sample_weight": rows}
    fit = gi.fit(X, y, norm, 0.1, **options)
    expected = gi.fit(X, y, norm, "noise", **options).sigma
    with torch.no_grad():
        shared[:] = 0
        weights[2] = 1e3
    if y is not None:
        y[:] = 0
    assert not searches
    assert fit.sigma == fit.sigma == pytest.approx(expected, rel=1e-4)
    assert len(searches) == 1


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, dataclasses.replace, lambda fit: pickle.loads(pickle.dumps(fit))]
)
def test_a_copy_holds_the_number_and_no_data(copied):
    fit = gi.fit(*data(), lam=0.1)
    assert vars(copied(fit))["sigma"] == fit.sigma == pytest.approx(0.5, rel=0.2)
    assert f"sigma={fit.sigma}" in repr(fit)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.sigma = 1.0


def test_the_data_that_fits_hold_are_bounded(searches, monkeypatch):
    monkeypatch.setattr(postponed, "MOST_HELD", 4000)
    fits = [gi.fit(*data(), lam=0.1) for _ in range(3)]
    assert [type(vars(fit)["sigma"]) is float for fit in fits] == [False, False, True]
    assert fits[0].sigma == pytest.approx(fits[2].sigma, rel=1e-4)
    del fits[1]
    assert not postponed._held


def test_a_function_that_may_change_is_searched_at_once(monkeypatch):
    monkeypatch.setattr("torchgeo_inv.front.data.WORKSPACE", 0)
    X, y = map(torch.tensor, data())
    fit = gi.fit(gi.LinearMap(lambda v: v @ X.T, lambda r: r @ X, 60, (16,)), y, lam=0.1)
    X.zero_()
    assert vars(fit)["sigma"] == pytest.approx(0.5, rel=0.2)


def test_the_regressor_does_not_search(searches):
    X, y = data()
    model = AtomicRegressor(lam=0.1).fit(X, y)
    assert model.score(X, y) > 0.9
    assert not searches
    assert model.result_.sigma == pytest.approx(0.5, rel=0.2)


def test_a_users_norm_is_not_copied():
    class Own(gi.L1):
        def __init__(self):
            super().__init__()
            self.library = np

    assert gi.fit(*data(), Own(), 0.1).sigma == pytest.approx(0.5, rel=0.2)
