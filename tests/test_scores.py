"""Intervals on designs whose dependence no single pair of columns shows.

Each coverage rests on several hundred intervals, with a standard error near 0.02. The bounds lie
three of those below its long-run value, for a false alarm about once in 500.
"""

import numpy as np
import torch
from problems import design

import torchgeo_inv as gi


def coverage_and_length(X, theta, draws, rng):
    low, high = gi.Debias(gi.L1())(X, X @ theta + rng.standard_normal((draws, len(X)))).conf_int()
    truth = torch.tensor(theta)
    return float(((low <= truth) & (truth <= high))[:, theta != 0].double().mean()), high - low


def one_hot(rng, factors):
    return np.eye(10)[rng.permuted(np.tile(np.arange(150) % 10, (factors, 1)), axis=1)]


def test_a_factor_whose_reference_level_differs_from_the_rest():
    rng = np.random.default_rng(0)
    X = np.hstack(one_hot(rng, 20)[..., 1:])
    assert coverage_and_length(X - X.mean(0), (np.arange(180) < 9) * 1.0, 100, rng)[0] > 0.88


def test_a_full_set_of_dummies_is_confounded_with_the_intercept():
    rng = np.random.default_rng(0)
    X = np.c_[np.hstack(one_hot(rng, 5)), rng.standard_normal((150, 150))]
    identified = gi.infer(X, X[:, 60] + rng.standard_normal(150)).identified
    assert not identified[:50].any() and identified[50:].all()


def test_neighbouring_coefficients_of_one_sign():
    rng, theta = np.random.default_rng(0), (np.arange(300) < 6) * 1.0
    shares = [coverage_and_length(design("ar", 150, 300, rng), theta, 20, rng)[0] for _ in range(8)]
    assert np.mean(shares) > 0.87


def test_repeating_the_rows_shortens_the_intervals():
    rng, theta = np.random.default_rng(0), (np.arange(300) < 3) * 2.0
    X = rng.standard_normal((50, 300))
    _, once = coverage_and_length(X, theta, 20, rng)
    share, often = coverage_and_length(np.repeat(X, 4, 0), theta, 100, rng)
    assert share > 0.88 and often.median() < 0.7 * once.median()


def test_the_order_of_dummy_columns_does_not_matter():
    rng = np.random.default_rng(0)
    X = np.c_[np.hstack(one_hot(rng, 6)[..., 1:]), rng.standard_normal((150, 120))]
    y, order = X[:, :9].sum(1) + rng.standard_normal(150), rng.permutation(174)
    inf, shuffled = gi.infer(X, y), gi.infer(X[:, order], y)
    assert np.allclose(shuffled.stderr, inf.stderr[order])
    assert np.allclose(shuffled.estimate, inf.estimate[order])
