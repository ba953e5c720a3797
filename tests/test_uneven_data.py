"""Gross outliers, responses of unequal noise and identity designs, against the known truth."""

import numpy as np
import pytest
import torch

import torchgeo_inv as gi
from torchgeo_inv.inference.factors import coded, find_levels


@pytest.mark.parametrize(("holes", "count", "refit"), [(0.0, 1, False), (0.1, 40, True)])
def test_robust_pca_sees_past_gross_outliers(holes, count, refit):
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((30, 1)) * rng.standard_normal(30)
    Y = truth + 0.1 * rng.standard_normal(truth.shape)
    Y[rng.random(Y.shape) < holes] = np.nan
    Y.flat[rng.choice(Y.size, count, replace=False)] = 1000 * rng.choice([-1, 1], count)
    fit = gi.fit(Y, norm=gi.SparsePlusLowRank(), refit=refit, cv=3)
    assert np.linalg.norm(fit.latent[1] + fit.intercept - truth) < 0.2 * np.linalg.norm(truth)
    np.testing.assert_array_equal(abs(fit.latent[0]) > 10, abs(Y) > 10)
    assert 0.07 < fit.sigma < 0.15
    assert 0.1**2 < fit.cv.errors.min() < 5 * 0.1**2


def test_a_quiet_response_leaves_the_others_their_intervals():
    rng = np.random.default_rng(0)
    X, B = rng.standard_normal((30, 45)), np.zeros((45, 2))
    B[:3] = rng.standard_normal((3, 1)) * [1, 0.3]
    Y = X @ B + rng.standard_normal((30, 2)) * [1e-3, 1]
    low, high = gi.infer(X, Y, gi.Nuclear()).conf_int()
    assert ((low < B) & (high > B)).mean() > 0.88
    # Least squares on the true support would give this length.
    assert np.median((high - low)[:, 1]) < 2 * 3.92 / 30**0.5


@pytest.mark.parametrize("intercept", [False, True])
def test_an_identity_design_gives_the_intervals_of_normal_means(intercept):
    theta = np.r_[np.full(5, 8.0), np.zeros(195)]
    y = theta + np.random.default_rng(0).standard_normal(200)
    low, high = gi.infer(np.eye(200), y, intercept=intercept).conf_int()
    assert ((low < theta) & (theta < high)).mean() > 0.88
    np.testing.assert_allclose(high - low, 3.92, rtol=0.2)


def test_an_identity_matrix_is_no_factor_but_dummies_beside_it_are():
    dummies = torch.eye(4).repeat(1, 10)
    columns = torch.cat([torch.eye(40), dummies]).double()
    others = find_levels(coded(columns), torch.arange(44)).others
    assert (others[:40] < 0).all()
    assert others[40].tolist() == [41, 42, 43]


def test_a_very_quiet_response_does_not_mislead_the_search_for_shared_rows():
    rng = np.random.default_rng(1)
    X, B = rng.standard_normal((80, 120)), np.zeros((120, 4))
    B[:5], noise = rng.standard_normal((5, 4)), np.array([1e-3, 1, 10, 1])
    inf = gi.infer(X, X @ B + rng.standard_normal((80, 4)) * noise, gi.GroupL2(4, ndim=2))
    # Least squares on the true support would give these errors.
    ratio = np.median(inf.stderr, 0) / (noise / 80**0.5)
    np.testing.assert_allclose(ratio[1:], 1, rtol=0.2)
    assert ratio[0] < 3


def test_robust_pca_is_indifferent_to_the_size_of_an_outlier():
    rng = np.random.default_rng(0)
    truth = np.outer(*rng.standard_normal((2, 20)))
    Y = truth + 0.1 * rng.standard_normal(truth.shape) + 1e12 * (rng.random(truth.shape) < 0.03)
    fit = gi.fit(Y, norm=gi.SparsePlusLowRank(), refit=True, cv=3)
    assert np.sqrt(np.mean((fit.latent[1] + fit.intercept - truth) ** 2)) < 0.07


@pytest.mark.parametrize(("large", "size"), [(40, 100), (5, 1000), (40, 1e5)])
def test_large_rows_do_not_hide_the_support_from_the_pilot(large, size):
    rng, theta = np.random.default_rng(0), np.r_[np.ones(10), np.zeros(230)]
    X = rng.standard_normal((120, 240))
    X[:large] *= size
    inf = gi.infer(X, X @ theta + rng.standard_normal(120))
    assert np.mean(abs(inf.estimate - theta) < 1.96 * inf.stderr) > 0.88
    # A pilot with no support gives three times the errors of least squares on the other rows.
    assert np.median(inf.stderr) < 1.7 / (120 - large) ** 0.5


@pytest.mark.parametrize(("support", "most"), [(3, 0.003), (14, 0.09)])
def test_a_quiet_response_shortens_the_intervals_of_a_shared_theta(support, most):
    rng, theta = np.random.default_rng(0), 1.0 * (np.arange(200) < support)
    X = rng.standard_normal((50, 4, 200))
    noise = (rng.standard_normal((50, 4)) + rng.standard_normal((50, 1))) / 2**0.5
    inf = gi.infer(X, X @ theta + noise * [0.01, 1, 1, 1])
    assert np.mean(abs(inf.estimate - theta) < 1.96 * inf.stderr) > 0.88
    # On the true support, equal weights give 0.06. The quiet response alone gives 0.0014, but it
    # has too few rows for the larger support.
    assert np.median(inf.stderr) < most


def test_a_pilot_that_fills_the_quiet_response_falls_back_on_the_others():
    rng, sd = np.random.default_rng(0), np.array([0.01, 0.5, 0.5, 0.5])
    X, theta = rng.standard_normal((40, 4, 150)), 0.03 * rng.standard_normal(150)
    theta[:15] = 1
    inf = gi.infer(X, X @ theta + sd * rng.standard_normal((40, 4)), noise=np.diag(sd**2))
    assert np.mean(abs(inf.estimate - theta) < 2 * inf.stderr) > 0.88


def test_robust_pca_keeps_spikes_on_a_constant_background_whole():
    spikes = 10.0 * (np.random.default_rng(0).random((12, 10)) < 0.05)
    fit = gi.fit(3 + spikes, norm=gi.SparsePlusLowRank())
    assert np.allclose(fit.latent[0], spikes, atol=0.05)


def test_sigma_sees_past_columns_that_no_fold_can_validate():
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(80)[:, :4], rng.standard_normal((80, 100))])
    y = X[:, :5] @ [20, -30, 25, 15, 1] + 0.1 * rng.standard_normal(80)
    assert gi.fit(X, y).sigma == pytest.approx(0.1, rel=0.35)


def test_rounding_does_not_choose_among_columns_that_are_alike_in_a_fold():
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((60, 1)) > np.linspace(0, 1, 120))
    y = X[:, 15::30] @ [1, -2, 2, 1] + 0.1 * rng.standard_normal(60)
    fit, rounded = gi.fit(X, y), gi.fit(X, y.astype(np.float32))
    assert np.allclose(fit.cv.errors, rounded.cv.errors, rtol=1e-3)
    assert np.allclose(fit.coef, rounded.coef, atol=1e-4)
    first = np.unique(X, axis=1, return_index=True)[1]
    assert not np.delete(fit.coef, first).any()
    assert np.allclose(fit.coef[first], gi.fit(X[:, first], y, lam=fit.lam).coef, atol=1e-6)
