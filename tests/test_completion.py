"""Completions from so few entries that least squares alone goes astray."""

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.datasets import load_wine
from torch.autograd import gradcheck

import torchgeo_inv as gi


def sample(rng, rate, sigma, shape=(100, 100), rank=3, repeats=1):
    left, right = (rng.standard_normal((size, rank)) for size in shape)
    truth = torch.tensor(left @ right.T / rank**0.5)
    X = gi.Entries(*(np.tile(v, repeats) for v in (rng.random(shape) < rate).nonzero()), shape)
    return X, X(truth) + sigma * torch.tensor(rng.standard_normal(X.n)), truth


@pytest.mark.simulation
def test_every_factor_is_found_and_the_largest_entries_are_covered():
    # Long runs give 0.95. Least squares finds the rank in two draws of five, and covers 0.74.
    rng, shares = np.random.default_rng(0), []
    for _ in range(10):
        X, y, truth = sample(rng, 0.1, 0.5)
        inf = gi.Debias(gi.Nuclear())(X, y)
        low, high = inf.conf_int()
        largest = truth.abs()[inf.identified].topk(100).indices
        shares.append(((low < truth) & (truth < high))[inf.identified][largest].double().mean())
        assert inf.rank == 3 and 0.4 < inf.sigma < 0.6
        assert (high - low)[inf.identified].median() < 5
    assert np.mean(shares) > 0.89


def test_a_thin_sample_without_noise_is_completed_exactly():
    rng = np.random.default_rng(0)
    for _ in range(3):
        X, y, truth = sample(rng, 0.1, 0)
        inf = gi.Debias(gi.Nuclear())(X, y)
        assert inf.identified.double().mean() > 0.9
        assert (inf.estimate - truth)[inf.identified].abs().max() < 1e-6


def test_four_looks_at_each_entry_are_worth_one_at_half_the_noise():
    X, y, _ = sample(np.random.default_rng(0), 0.12, 1.0, repeats=4)
    cells = X.n // 4
    once = gi.Entries(X.rows[:cells], X.cols[:cells], X.shape)
    layer = gi.Debias(gi.Nuclear())
    many, one = layer(X, y), layer(once, y.view(4, -1).mean(0))
    known = many.identified & one.identified
    assert many.rank == 3 and 0.95 < many.sigma < 1.05
    assert ((many.estimate - one.estimate) / one.stderr)[known].abs().max() < 0.3
    assert 0.8 < (many.stderr / one.stderr)[known].median() < 1.1


def test_gradient_where_the_factors_are_weak():
    X, y, _ = sample(np.random.default_rng(1), 0.35, 0.5, (30, 24), 2)
    layer = gi.Debias(gi.Nuclear())

    def outputs(y):
        inf = layer(X, y)
        return inf.estimate, inf.stderr[inf.identified], inf.sigma

    assert gradcheck(outputs, y.requires_grad_(), eps=1e-4, atol=1e-4, fast_mode=True)
    alone = outputs(y.detach())
    assert all(torch.equal(a, b) for a, b in zip(outputs(y), alone, strict=True))


@pytest.mark.simulation
def test_large_observed_entries_are_no_worse_than_their_observations():
    rng, errors = np.random.default_rng(0), []
    for _ in range(3):
        X, _, truth = sample(rng, 0.1, 0.5)
        truth = truth * torch.tensor(np.outer(*np.exp(0.5 * rng.standard_normal((2, 100)))))
        y = X(truth) + 0.5 * torch.tensor(rng.standard_normal(X.n))
        errors.append(X(gi.Debias(gi.Nuclear())(X, y).estimate - truth)[X(truth).abs().topk(10)[1]])
    assert torch.cat(errors).square().mean().sqrt() < 0.7


def test_empty_lines_change_nothing_and_a_row_of_one_entry_keeps_gradients_finite():
    X, y, _ = sample(np.random.default_rng(0), 0.15, 0.5, (150, 30), 2)
    assert 1 in X.rows.bincount()
    layer, padded = gi.Debias(gi.Nuclear()), gi.Entries(X.rows + 5, X.cols, (300, 60))
    inf, wide = layer(X, y.requires_grad_()), layer(padded, y)
    assert torch.allclose(inf.estimate, wide.estimate[5:155, :30])
    assert torch.allclose(inf.stderr, wide.stderr[5:155, :30])
    assert torch.autograd.grad(inf.stderr[inf.identified].mean(), y)[0].isfinite().all()


def test_uneven_noise_does_not_raise_the_robust_rank_of_a_flat_matrix():
    rng, ranks = np.random.default_rng(0), []
    for _ in range(5):
        X, _, truth = sample(rng, 1, 0, (10, 117))
        y = X(truth) + (0.15 + 0.06 * X.rows) * torch.tensor(rng.standard_normal(X.n))
        ranks.append(gi.Debias(gi.Nuclear(), robust=True)(X, y).rank)
    assert np.median(ranks) == 3


@pytest.mark.simulation
def test_the_largest_entries_are_covered_where_a_missed_factor_rivals_the_fit():
    # Long runs give 0.93. An allowance for the mean entry alone gives 0.7.
    rng, shares = np.random.default_rng(0), []
    for _ in range(8):
        X, y, truth = sample(rng, 0.5, 0.5, (60, 60), 20)
        inf = gi.Debias(gi.Nuclear())(X, y)
        low, high = inf.conf_int()
        assert 0 < inf.rank < 10
        shares.append(((low < truth) & (truth < high)).flatten()[truth.abs().flatten().topk(36)[1]])
    assert torch.cat(shares).double().mean() > 0.88


def test_a_factor_that_fades_during_the_search_is_not_kept():
    rng = np.random.default_rng([13, 21])
    X = gi.Entries(*(rng.random((100, 100)) < 0.2).nonzero(), (100, 100))
    truth = torch.tensor(rng.standard_normal((100, 8)) @ rng.standard_normal((100, 8)).T / 8**0.5)
    inf = gi.Debias(gi.Nuclear())(X, X(truth) + 0.5 * torch.tensor(rng.standard_normal(X.n)))
    low, high = inf.conf_int()
    assert 5 <= inf.rank <= 8 and ((low < truth) & (truth < high)).double().mean() > 0.93


def table(rng, units, shape=(120, 16)):
    """A table of rank 2 whose columns have `units`, in their noise too."""
    X, y, truth = sample(rng, 0.75, 0.3, shape, 2)
    return X, y * units[X.cols], truth * units


@pytest.mark.simulation
@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("turned", [False, True])
def test_columns_in_their_own_units_are_covered(robust, turned):
    # Long runs give 0.95. One level for all columns gives a wrong rank, and about 0.8.
    rng, shares, units = np.random.default_rng(0), [], torch.logspace(0, 4, 16).double()
    for _ in range(4):
        X, y, truth = table(rng, units)
        if turned:
            X, truth = gi.Entries(X.cols, X.rows, truth.T.shape), truth.T
        inf = gi.Debias(gi.Nuclear(), robust=robust)(X, y)
        low, high = inf.conf_int()
        assert inf.rank == 2 and inf.identified.all()
        shares.append(((low < truth) & (truth < high)).double().mean())
    assert 0.92 < np.mean(shares) < 0.98


def test_units_carry_into_contrasts_joint_tests_and_gradients():
    units, layer = torch.logspace(0, 3, 16).double(), gi.Debias(gi.Nuclear())
    X, y, truth = table(np.random.default_rng(1), units)
    inf, plain = layer(X, y), layer(X, y / units[X.cols])
    assert ((inf.estimate - plain.estimate * units) / inf.stderr).square().mean() < 0.1
    assert 0.8 < (inf.stderr / (plain.stderr * units)).median() < 1.25
    total = torch.zeros_like(truth).index_fill(1, torch.tensor([3]), 1.0)
    assert 0.75 < inf.contrast(total).stderr / plain.contrast(total * units).stderr < 1.33
    entries = [0, 15, 40, 300]
    null = truth.flatten()[entries]
    tests = inf.wald(entries, null), plain.wald(entries, (truth / units).flatten()[entries])
    assert 0.5 < tests[0].statistic / tests[1].statistic < 2
    low, high = inf.conf_int(simultaneous=True)
    assert 3 < ((high - low) / (2 * inf.stderr)).median() < 5

    def outputs(y):
        inf = layer(X, y * units[X.cols], coords=entries)
        return inf.estimate, inf.stderr

    leaf = (y / units[X.cols]).requires_grad_()
    assert gradcheck(outputs, leaf, eps=1e-4, atol=1e-3, fast_mode=True)


def test_robust_intervals_count_the_few_residuals_of_a_short_row():
    X, y, _ = sample(np.random.default_rng(0), 1, 0.3, (2000, 6), 1)
    inf = gi.Debias(gi.Nuclear(), robust=True)(X, y)
    critical = (inf.conf_int()[1] - inf.estimate) / inf.stderr
    assert float(critical.median()) == pytest.approx(scipy.stats.t.ppf(0.975, 5))


@pytest.mark.parametrize("turned", [False, True])
def test_fit_completes_the_small_columns_of_a_table_as_well_as_the_large(turned):
    units = torch.logspace(0, 4, 16).double()
    X, y, truth = table(np.random.default_rng(2), units)
    holed = X.adjoint(y + 5 * units[X.cols]) / X.adjoint(torch.ones_like(y))
    given = holed.T if turned else holed
    fit = gi.fit(given, norm=gi.Nuclear())
    completed = (fit.coef.T if turned else fit.coef) + fit.intercept
    errors = ((completed - truth) / units - 5).where(holed.isnan(), torch.nan)
    # The entries have a deviation of 1 in their units. Unscaled, the smallest miss by over 10.
    assert errors.square().nanmean(0).sqrt().max() < 0.4
    assert fit.intercept == pytest.approx(float(holed.nanmean()))
    assert 0.7 < fit.sigma / (0.3 * units.square().mean().sqrt()) < 1.3
    again = gi.fit(given, norm=gi.Nuclear(), lam=fit.lam)
    assert torch.allclose(again.coef, fit.coef)


def test_a_table_is_rescaled_without_its_dropped_entries_and_not_unless_asked():
    X, y, _ = table(np.random.default_rng(2), torch.logspace(0, 4, 16).double())
    kept, options = torch.arange(X.n) % 9 > 0, {"norm": gi.Nuclear(), "lam": 1.0}
    fewer = gi.fit(gi.Entries(X.rows[kept], X.cols[kept], X.shape), y[kept], **options)
    dropped = gi.fit(X, y.where(kept, 1e9), sample_weight=kept, **options)
    assert torch.allclose(dropped.coef, fewer.coef, rtol=1e-3, atol=1e-2)
    plain = gi.fit(X, y, standardize=False, intercept=False, **options)
    assert torch.allclose(plain.coef, gi.Penalized(gi.Nuclear(), 1.0)(X, y), atol=1e-2)


@pytest.mark.parametrize("robust", [False, True])
def test_a_columns_own_mean_is_not_taken_for_its_noise(robust):
    for seed in range(3):
        X, y, truth = table(np.random.default_rng(seed), torch.ones(16).double())
        inf = gi.Debias(gi.Nuclear(), robust=robust)(X, y + 5 * (X.cols == 0))
        errors = X(inf.estimate - truth)[X.cols == 0] - 5
        assert inf.sigma < 0.45 and errors.square().mean().sqrt() < 0.35


def test_fit_centres_a_column_that_lies_far_from_the_others():
    X, y, truth = table(np.random.default_rng(0), torch.ones(16).double())
    fit = gi.fit(X, y.masked_fill(X.cols == 0, 2024), gi.Nuclear())
    errors = fit.coef + fit.intercept - truth.index_fill(1, torch.tensor([0]), 2024)
    assert errors.square().mean().sqrt() < 0.3 and fit.sigma < 0.4


def test_a_row_with_a_large_factor_has_no_origin_of_its_own():
    rng = np.random.default_rng(0)
    Y = np.outer(np.r_[30, rng.uniform(0.5, 1.5, 39)], rng.exponential(size=12))
    Y = np.where(rng.random(Y.shape) < 0.7, rng.normal(Y, 0.03), np.nan)
    fits = [gi.fit(Y, norm=gi.Nuclear(), lam=0.003, standardize=on) for on in (True, False)]
    np.testing.assert_array_equal(fits[0].coef, fits[1].coef)


@pytest.mark.parametrize("seed", range(3))
def test_an_outlier_gives_its_row_no_unit(seed):
    X, y, _ = sample(np.random.default_rng(seed), 0.75, 0.3, (40, 12), 2)
    y[7] = 100
    fits = [gi.fit(X, y, gi.Nuclear(), 0.003, standardize=on) for on in (True, False)]
    assert torch.equal(fits[0].coef, fits[1].coef)


def test_a_constant_added_to_a_table_moves_only_the_intercept():
    X, y, _ = table(np.random.default_rng(3), torch.logspace(0, 1.5, 16).double())
    one, other = (gi.fit(X, y + shift, gi.Nuclear(), 0.01) for shift in (0, 100))
    assert torch.allclose(one.coef, other.coef, atol=1e-3)


def test_beliefs_that_lose_a_factor_give_way_to_least_squares():
    wine = load_wine().data
    hidden = np.random.default_rng(1).random(wine.shape) < 0.2
    fit = gi.fit(np.where(hidden, np.nan, wine), norm=gi.Nuclear())
    errors = (fit.coef + fit.intercept - wine) / wine.std(0)
    # Each column's mean has an error of 1.
    assert np.sqrt(np.mean(errors[hidden] ** 2)) < 0.8


def test_cross_validation_ends_once_the_noise_is_fitted_and_misses_no_better_lambda():
    rng = np.random.default_rng(0)
    noisy = rng.normal(np.outer(*rng.standard_normal((2, 30))), 1.5)
    seen, folds = rng.random((30, 30)) < 0.6, np.arange(900) % 3
    X, y, folds = gi.Entries(*seen.nonzero(), (30, 30)), noisy[seen], folds[: seen.sum()]
    fit = gi.fit(X, y, gi.Nuclear(), cv=folds, intercept=False)
    assert fit.cv.lams[-1] > fit.cv.lams[0] / 8
    errors, lams = 0, fit.cv.lams[0] * 0.7 ** np.arange(12)
    for test in np.eye(3, dtype=bool)[:, folds]:
        train = gi.Entries(X.rows[~test], X.cols[~test], (30, 30))
        theta = gi.Penalized(gi.Nuclear(), tol=1e-3)(train, y[~test], lams)
        errors += ((X(theta).numpy() - y)[:, test] ** 2).sum(1)
    assert fit.lam == pytest.approx(lams[errors.argmin()])
