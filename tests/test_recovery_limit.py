"""Defaults with little noise, and barely more measurements than recovery needs."""

import numpy as np
import pytest
import torch
from problems import sparse_problem

import torchgeo_inv as gi
from torchgeo_inv.calibration import estimate_sigma
from torchgeo_inv.programs import Problem

SIGMA = 1e-3


def draw(n, p, s, seed):
    rng = np.random.default_rng(seed)
    X, theta = rng.normal(size=(n, p)), np.r_[rng.choice([-1.0, 1.0], s), np.zeros(p - s)]
    return X, X @ theta + SIGMA * rng.normal(size=n), theta


@pytest.mark.parametrize("refit", [False, True])
def test_fit_recovers_what_all_rows_determine_and_no_fold_does(refit):
    X, y, theta = draw(62, 120, 20, 0)
    fit = gi.fit(X, y, refit=refit)
    assert fit.cv.errors.min() > 0.1
    assert np.linalg.norm(fit.coef - theta) < 10 * SIGMA


def test_one_row_to_spare_is_enough_to_go_below_the_folds_lam():
    rng = np.random.default_rng(11)
    X, theta = rng.normal(size=(12, 10)), np.r_[rng.choice([-1.0, 1.0], 7), np.zeros(3)]
    fit = gi.fit(X, X @ theta + 0.02 * rng.normal(size=12))
    assert np.linalg.norm(fit.coef - theta) < 0.1


def test_sigma_is_found_where_the_fit_takes_up_over_four_fifths_of_the_rows():
    X, y, theta = draw(145, 150, 90, 0)
    found = gi.Penalized(gi.L1())(X, y)
    assert np.linalg.norm(found.numpy() - theta) < 100 * SIGMA


def test_coefficients_that_hide_one_another_do_not_pass_for_noise():
    X, y, theta = draw(140, 150, 75, 4)
    assert np.linalg.norm(gi.Penalized(gi.L1())(X, y).numpy() - theta) < 100 * SIGMA


def test_fit_finds_the_hidden_coefficients_that_every_fold_misses():
    X, y, theta = draw(62, 120, 20, 4)
    assert np.linalg.norm(gi.fit(X, y).coef - theta) < 10 * SIGMA


@pytest.mark.parametrize("norm", [gi.L1(), gi.KSupport(2)])
def test_intervals_are_short_though_the_coefficients_hide_one_another(norm):
    X, y, theta = draw(62, 120, 20, 19)
    low, high = gi.infer(X, y, norm).conf_int()
    assert np.median(high - low) < 10 * SIGMA
    assert ((low < theta) & (theta < high)).mean() > 0.88


def test_the_noise_of_several_responses_is_found_on_one_design():
    X, _, theta = draw(53, 60, 18, 0)
    rng = np.random.default_rng(1)
    truth = np.stack([rng.permutation(theta) for _ in range(4)], 1)
    found = gi.AltEst(gi.L1(ndim=2), rounds=2).solve(
        gi.SharedDesign(X), X @ truth + SIGMA * rng.normal(size=(53, 4))
    )
    assert (found.covariance.diagonal().sqrt() / SIGMA).log().abs().max() < np.log(2)


def test_the_noise_of_several_responses_is_found_on_their_own_designs():
    rng = np.random.default_rng(1)
    X, theta = rng.normal(size=(46, 2, 60)), np.r_[rng.choice([-1.0, 1.0], 18), np.zeros(42)]
    Y = X @ theta + SIGMA * rng.normal(size=(46, 2))
    found = gi.AltEst(gi.L1(), rounds=1).solve(gi.BlockDesign([X[:, 0], X[:, 1]]), Y)
    assert (found.covariance.diagonal().sqrt() / SIGMA).log().abs().max() < np.log(3)


def test_intervals_are_nearly_as_short_as_with_the_support_known():
    X, y, theta = draw(62, 120, 20, 0)
    low, high = gi.infer(X, y).conf_int()
    known = 2 * 1.96 * SIGMA * np.linalg.inv(X[:, :20].T @ X[:, :20]).diagonal() ** 0.5
    assert np.median((high - low)[:20] / known) < 1.6
    assert ((low < theta) & (theta < high)).mean() > 0.88


def test_a_batch_item_is_uncovered_as_it_is_alone_and_keeps_its_gradient():
    X, y, _ = map(torch.tensor, draw(62, 120, 20, 0))
    noise = torch.randn(62, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    Y, layer = torch.stack([noise, y]).requires_grad_(), gi.Debias(gi.L1())
    both = layer(X, Y)
    torch.testing.assert_close(both.stderr[1], layer(X, y).stderr, rtol=1e-3, atol=0)
    both.estimate[1, 0].backward()
    # An unbiased estimate of θ₀ answers one for one to a change along its column.
    assert float(Y.grad[1] @ X[:, 0]) == pytest.approx(1, abs=0.05)


def test_intervals_are_short_beyond_the_limit_of_the_lasso():
    X, y, theta = draw(200, 500, 72, 3)
    assert np.linalg.norm(gi.Dantzig(gi.L1(), 0)(X, X @ theta).numpy() - theta) > 1
    low, high = gi.infer(X, y).conf_int()
    assert np.median(high - low) < 2 * SIGMA
    assert ((low < theta) & (theta < high)).mean() > 0.88


@pytest.mark.parametrize(("kind", "s"), [("equicorrelated", 25), ("twins", 40)])
def test_hidden_coefficients_are_found_among_correlated_columns(kind, s):
    X, y, _ = sparse_problem(100, 200, s, kind, sigma=0.1)
    assert gi.Debias(gi.L1())(X, y, coords=[0]).sigma < 0.2


def test_hidden_coefficients_are_found_with_five_rows_to_spare():
    X, _, theta = draw(20, 15, 12, 0)
    rng = np.random.default_rng(0)
    Y = (theta * rng.choice([-1, 1], (12, 15))) @ X.T + 0.05 * rng.normal(size=(12, 20))
    assert gi.Debias(gi.L1())(X, Y).sigma.median() < 0.2


def test_each_design_of_a_batch_is_uncovered_as_it_is_alone():
    X, y, _ = (
        torch.tensor(np.stack(v))
        for v in zip(*(draw(62, 120, s, 0) for s in (3, 20, 120, 22)), strict=True)
    )
    layer = gi.Debias(gi.L1())
    alone = torch.stack([layer(*own).stderr for own in zip(X, y, strict=True)])
    torch.testing.assert_close(layer(X, y).stderr, alone, rtol=1e-3, atol=0)
    assert (alone.amax(1) < SIGMA).tolist() == [True, True, False, True]


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(4)])
def test_items_whose_searches_end_apart_get_the_lam_of_each_alone(norm):
    X, y, _ = map(torch.tensor, draw(40, 80, 12, 1))
    noise = torch.tensor(np.random.default_rng(0).normal(size=40))
    Y, layer = torch.stack([y, noise, 0 * y, X[:, 0] + noise]), gi.Penalized(norm)
    alone = torch.stack([layer.solve(X, own).lam for own in Y])
    torch.testing.assert_close(layer.solve(X, Y).lam, alone, rtol=1e-3, atol=0)


def test_a_dense_theta_with_seven_rows_to_spare_gets_least_squares():
    X, y, _ = draw(37, 30, 30, 0)
    np.testing.assert_allclose(
        *(gi.infer(X, y, method=m).stderr for m in ("auto", "least_squares"))
    )


def test_a_few_rows_are_not_taken_for_exact_by_chance():
    rng = np.random.default_rng(1)
    X, theta = rng.normal(size=(12, 20)), np.full(20, 3.0)
    inf = gi.Debias(gi.L1())(X, X @ theta + rng.normal(size=(60, 12)))
    assert inf.stderr.amin() > 1


@pytest.mark.parametrize("offset", [0, 3])
def test_a_thinly_observed_matrix_is_not_taken_for_a_table_with_units(offset):
    rng = np.random.default_rng(2)
    truth = offset + rng.normal(size=(40, 2)) @ rng.normal(size=(2, 40))
    seen = rng.random(truth.shape) < 0.36
    Y = np.where(seen, truth + 0.01 * rng.normal(size=truth.shape), np.nan)
    fit = gi.fit(Y, norm=gi.Nuclear(), lam=3e-5)
    assert np.mean((fit.coef + fit.intercept - truth) ** 2) ** 0.5 < 0.04


def test_the_search_for_the_noise_follows_a_falling_residual_into_full_fits():
    rng = np.random.default_rng(7)
    X = rng.normal(size=(14, 20)) @ np.exp(-(np.subtract.outer(range(20), range(20)) ** 2) / 8)
    y = X @ rng.choice([-1, 1], 20) + SIGMA * rng.normal(size=14)
    # Stopping short gives 17 times the noise.
    assert estimate_sigma(Problem.checked(gi.LInf(), X, y)) < 3 * SIGMA
