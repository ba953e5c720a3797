"""A Lasso whose support fills the rows is found from the interior, without pivots."""

import numpy as np
import pytest
import torch
from problems import lam_max, sparse_problem
from sklearn.linear_model import lars_path
from torch.testing import assert_close

import torchgeo_inv as gi


def by_lars(X, y, lam, weights=1.0):
    X, y = np.asarray(X) / weights, np.asarray(y)
    # LARS stops within an absolute 1e-7 of λ.
    path = lars_path(X, 1e6 * y, method="lasso", alpha_min=1e6 * lam, max_iter=10**4)[2]
    return torch.from_numpy(path[:, -1] / weights / 1e6)


@pytest.fixture
def no_pivots(monkeypatch):
    monkeypatch.setattr(gi.Homotopy, "forward", lambda *_: pytest.fail("it was handed over"))


@pytest.mark.usefixtures("no_pivots")
@pytest.mark.parametrize("share", [3e-4, 1e-6])
@pytest.mark.parametrize(("n", "p"), [(8, 12), (40, 90), (30, 30), (20, 900)])
def test_it_equals_lars_under_weights_and_uneven_columns(n, p, share):
    (X, y, _), rng = sparse_problem(n, p, kind="ar"), np.random.default_rng(1)
    X, weights = X * torch.from_numpy(rng.uniform(0.3, 3, p)), rng.uniform(0.5, 2, p)
    lam = share * lam_max(X, y)
    theta, expected = gi.Penalized(gi.L1(weights))(X, y, lam), by_lars(X, y, lam, weights)
    assert_close(theta, expected, atol=1e-6, rtol=0)
    assert torch.equal(theta != 0, expected.abs() > 1e-12)


@pytest.mark.usefixtures("no_pivots")
def test_a_batch_of_designs_mixes_empty_easy_and_full_items():
    X, y, _ = map(
        torch.stack, zip(*(sparse_problem(12, 30, seed=s) for s in range(4)), strict=True)
    )
    lam = torch.tensor([2.0, 0.3, 1e-3, 1e-5]) * gi.Penalized(gi.L1()).lam_max(X, y)
    expected = torch.stack([by_lars(*item) for item in zip(X, y, lam.tolist(), strict=True)])
    assert_close(gi.Penalized(gi.L1())(X, y, lam), expected, atol=1e-6, rtol=0)


def test_an_item_at_zero_lambda_interpolates_beside_a_full_one():
    X, y, _ = sparse_problem(12, 30)
    lam = 1e-4 * lam_max(X, y)
    exact, full = gi.Penalized(gi.L1())(X, y, torch.tensor([0, lam], dtype=torch.float64))
    assert_close(X @ exact, y)
    assert_close(full, by_lars(X, y, lam), atol=1e-6, rtol=0)
