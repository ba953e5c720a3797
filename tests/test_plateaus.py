"""Searches over λ on designs where one direction sets λ_max, far above the rest of the signal."""

import numpy as np
import pytest
import torch

import torchgeo_inv as gi
from torchgeo_inv.calibration import degrees_of_freedom, estimate_sigma
from torchgeo_inv.programs import Problem

SIGMA = 0.3


def draw(kind, theta, n):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, theta.size))
    if kind == "mean":
        X += 5
    else:
        X[:, -1] *= kind
    return X.reshape(n, *theta.shape), X @ theta.ravel() + SIGMA * rng.standard_normal(n)


SPARSE = np.r_[[1.0, -1.0] * 3, np.zeros(144)]
LOW_RANK = np.outer(*np.random.default_rng(1).standard_normal((2, 10)))


@pytest.mark.parametrize("kind", ["mean", 100])
@pytest.mark.parametrize(
    ("norm", "theta"), [(gi.L1(), SPARSE), (gi.GroupL2(3), SPARSE), (gi.Nuclear(), LOW_RANK)]
)
def test_the_noise_level_is_found_beyond_the_plateau(norm, theta, kind):
    # Stopping on the plateau gives 2 or more.
    sigma = estimate_sigma(Problem.checked(norm, *draw(kind, theta, 90)))
    assert float(sigma) == pytest.approx(SIGMA, rel=0.35)


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(3), gi.KSupport(2)])
def test_the_noise_level_does_not_depend_on_the_units_of_the_columns(norm):
    X, y = draw(1, SPARSE, 90)
    units = 1000 ** np.random.default_rng(1).random(150)
    both = estimate_sigma(Problem.checked(norm, np.stack([X, X * units]), y))
    assert both.numpy() == pytest.approx(SIGMA, rel=0.35)
    alone = float(estimate_sigma(Problem.checked(norm, X, y)))
    assert float(both[0]) == pytest.approx(alone, rel=1e-3)
    plain = gi.fit(X, y, norm, lam=0.1).sigma
    assert gi.fit(X * units, y, norm, standardize=False).sigma == pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("norm", [gi.L1(ndim=2), gi.GroupL2(2, ndim=2), gi.L1()], ids=repr)
def test_nor_does_that_of_several_responses(norm):
    # Without levelled columns it is 5 to 100 times too high.
    rng = np.random.default_rng(0)
    X = rng.standard_normal((70, 150)) * 1000 ** rng.random(150)
    Y = (X @ SPARSE)[:, None] * [1, -2] + SIGMA * rng.standard_normal((70, 2))
    design = gi.SharedDesign(X) if norm.ndim == 2 else gi.BlockDesign([X, X])
    assert float(estimate_sigma(Problem.checked(norm, design, Y))) == pytest.approx(SIGMA, rel=0.35)


def test_nor_on_those_of_a_dictionarys_images():
    X, y = draw(1, SPARSE, 70)
    X = X * 1000 ** np.random.default_rng(1).random(150)
    sigma = estimate_sigma(Problem.checked(gi.Dictionary(np.eye(150)), X, y))
    assert float(sigma) == pytest.approx(SIGMA, rel=0.35)


def test_the_noise_level_of_a_nearly_square_dense_model_is_that_of_least_squares():
    X, y = draw(1, np.random.default_rng(1).standard_normal(85), 100)
    squares = np.linalg.lstsq(np.c_[X, np.ones(100)], y)[1][0]
    assert gi.fit(X, y, lam=1.0).sigma == pytest.approx((squares / 14) ** 0.5, rel=0.2)


@pytest.mark.parametrize(("n", "p", "m"), [(20, 5, 1), (40, 30, 1), (100, 90, 1), (40, 30, 3)])
def test_a_dense_theta_does_not_pass_for_noise(n, p, m):
    rng = np.random.default_rng(0)
    X, theta = rng.standard_normal((16, n, p)), rng.choice([-1.0, 1.0], (p, m))
    Y = X @ theta + SIGMA * rng.standard_normal((16, n, m))
    given = (gi.L1(), X, Y) if m == 1 else (gi.L1(ndim=2), gi.SharedDesign(X), Y)
    exact = np.sqrt(np.square(Y - X @ np.linalg.pinv(X) @ Y).sum((1, 2)) / (m * (n - p)))
    ratio = estimate_sigma(Problem.checked(*given)).numpy() / exact
    assert (np.abs(np.log(ratio)) < 0.4).all()


def test_the_noise_level_that_least_squares_sets_has_its_gradient():
    rng = np.random.default_rng(3)
    X = torch.tensor(rng.standard_normal((46, 40)), requires_grad=True)
    y = (X.detach().sum(1) + 0.01 * torch.tensor(rng.standard_normal(46))).requires_grad_()
    found = estimate_sigma(Problem.checked(gi.L1(), X, y))
    exact = (y - X @ X.pinverse() @ y).norm() / 6**0.5
    torch.testing.assert_close(*(torch.autograd.grad(v, (X, y)) for v in (found, exact)))


@pytest.mark.parametrize("padding", ["copies", "zeros"])
def test_rows_that_add_nothing_are_no_evidence_of_little_noise(padding):
    X, y = draw(0, SPARSE[:50], 48)
    extra = float(padding == "copies")
    X, y = np.r_[X, extra * X[:8]], np.r_[y, extra * y[:8]]
    assert gi.fit(X, y, lam="noise").sigma == pytest.approx(SIGMA, rel=0.5)


def test_nearly_dependent_free_columns_leave_no_signal_in_the_noise_level():
    X, y = draw(0, SPARSE[:20], 200)
    seconds = np.linspace(0, 3600, 200)
    X, weights = np.c_[np.ones(200), 1.7e9 + seconds, X], np.r_[0, 0, np.ones(20)]
    problem = Problem.checked(gi.L1(weights), X, y + seconds / 100)
    assert float(estimate_sigma(problem)) == pytest.approx(SIGMA, rel=0.2)


def test_copies_of_columns_count_once_under_the_largest_entry():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 40)).repeat(2, 1)
    y = X @ rng.choice([-1.0, 1.0], 80) + SIGMA * rng.standard_normal(60)
    problem = Problem.checked(gi.LInf(), X, y)
    fit = gi.Penalized(gi.LInf(), 1e-3).solve(X, y)
    assert float(degrees_of_freedom(gi.Penalized.program, problem, fit)) < 43
    assert float(estimate_sigma(problem)) == pytest.approx(SIGMA, rel=0.4)


@pytest.mark.parametrize(
    ("norm", "theta", "n", "scale"),
    [
        (gi.L1(), SPARSE, 70, 300),
        (gi.L1(), np.r_[SPARSE[:29], 1], 200, 1e4),
        (gi.Nuclear(), LOW_RANK, 65, 300),
    ],
)
def test_cross_validation_crosses_the_plateau(norm, theta, n, scale):
    X, y = draw(scale, theta, n + 200)
    fit = gi.fit(X[:n], y[:n], norm, standardize=False)
    assert np.mean((fit.predict(X[n:]) - y[n:]) ** 2) < 6 * SIGMA**2


def test_a_rounded_sum_of_columns_starts_no_long_solve(monkeypatch):
    X, y = draw(1, SPARSE[:10], 100)
    X = np.c_[X, (X[:, 5] + X[:, 6]).round(6)]
    solves, forward = [], gi.Splitting.forward

    def counted(*arguments):
        solves.append(forward(*arguments))
        return solves[-1]

    monkeypatch.setattr(gi.Splitting, "forward", counted)
    tuned = gi.tune(gi.Penalized(gi.GroupL2(1), 0.1), X, y, progress=False)
    X[:, 9] *= 1e-3
    fit = gi.fit(X, y, standardize=False)
    assert min(fit.lam, float(tuned.layer.lam)) > 1e-4
    assert sum(int(point.iterations.amax()) for point in solves) < 3000


@pytest.mark.parametrize(("norm", "outlier"), [(gi.Nuclear(), np.nan), (gi.SparsePlusLowRank(), 9)])
def test_refits_reach_the_small_factor_that_centring_adds(norm, outlier):
    rng = np.random.default_rng(0)
    truth = np.outer(*rng.standard_normal((2, 24)))
    Y = np.where(rng.random(truth.shape) < 0.03, outlier, truth)
    fit = gi.fit(Y + 1e-4 * rng.standard_normal(Y.shape), norm=norm, refit=True, cv=3)
    low_rank = fit.coef if fit.latent is None else fit.latent[1]
    # The plateau above that factor leaves about the intercept, which is over ten times this.
    assert np.std(low_rank - truth) + abs(np.mean(low_rank + fit.intercept - truth)) < 2e-4


def test_refits_find_the_second_factor_of_a_narrow_matrix():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((300, 2)) @ rng.standard_normal((2, 10))
    outliers = (rng.random(truth.shape) < 0.05) * rng.choice([-10, 10], truth.shape)
    Y = truth + outliers + 0.1 * rng.standard_normal(truth.shape)
    fit = gi.fit(Y, norm=gi.SparsePlusLowRank(), refit=True, cv=3)
    # Too high a λ gives 0.9, and too low a one 0.3.
    assert np.std(fit.latent[1] - truth) < 0.15


def test_the_noise_level_is_found_where_long_columns_make_recovery_possible():
    # At one length, 30 non-zeros among 300 are beyond 100 rows, and σ comes out 10 times too high.
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100, 300)) * np.where(np.arange(300) < 60, 1, 0.1)
    y = 3 * X[:, :30].sum(1) + rng.standard_normal(100)
    assert float(estimate_sigma(Problem.checked(gi.L1(), X, y))) == pytest.approx(1, rel=0.35)


def test_a_fine_contrast_of_overlapping_peaks_is_reached():
    rng = np.random.default_rng(111)
    centres, amounts = rng.random((12, 1)), rng.random((540, 12))
    X = rng.normal(amounts @ np.exp(-(((np.linspace(0, 1, 200) - centres) / 0.1) ** 2)), 1e-4)
    y = rng.normal(amounts[:, 0], 0.02)
    fit = gi.fit(X[:40], y[:40])
    assert np.mean((fit.predict(X[40:]) - y[40:]) ** 2) < 0.05 * y.var()
