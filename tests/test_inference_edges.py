"""Designs and arguments on which a plausible answer would be a wrong one."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchgeo_inv as gi


def low_rank(size, rank, sigma, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.standard_normal((size, rank)) @ rng.standard_normal((rank, size))
    return truth, truth + sigma * rng.standard_normal(truth.shape), rng


def regression(n=60, p=8, sigma=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X, theta = rng.standard_normal((n, p)), np.r_[1.0, -2.0, 3.0, np.zeros(p - 3)]
    return X, X @ theta + sigma * rng.standard_normal(n), theta


def covered(inf, truth):
    low, high = inf.conf_int()
    return np.asarray((low <= truth) & (truth <= high))


@pytest.mark.parametrize(("shared", "determined"), [(1, False), (2, False), (15, True)])
def test_two_blocks_must_share_as_many_columns_as_the_rank(shared, determined):
    Y = low_rank(60, 3, 0.5)[1]
    Y[:30, 25 + shared :] = Y[30:, :25] = np.nan
    inf = gi.infer(Y, norm=gi.Nuclear())
    assert inf.rank == 3 and np.array_equal(inf.identified, ~np.isnan(Y) | determined)


def test_lam_only_limits_the_rank_of_a_completion():
    truth, Y, rng = low_rank(60, 3, 0.5)
    Y[rng.random(Y.shape) > 0.5] = np.nan
    inf = gi.infer(Y, norm=gi.Nuclear(), lam=gi.Calibrated())
    assert inf.rank == 3 and covered(inf, truth).mean() > 0.9
    assert gi.infer(Y, norm=gi.Nuclear(), lam=100.0).rank == 0


@pytest.mark.parametrize("names", [list("abcdefgh"), [7, 6, 5, 4, 3, 2, 1, 0]])
def test_a_series_is_matched_by_its_index(names):
    X, y, _ = regression()
    frame = pd.DataFrame(X, columns=names)
    inf, v = gi.infer(frame, y), pd.Series(np.arange(8.0), names)
    assert_allclose(inf.contrast(v[::-1]).estimate, inf.estimate @ np.arange(8))
    assert_allclose(inf.contrast(v.iloc[[2]]).estimate, 2 * inf.estimate[2])
    assert gi.infer(frame, y, coords=v[::-1] > 5).names == names[6:]
    with pytest.raises(ValueError, match="'z'"):
        inf.contrast(pd.Series({"z": 1.0}))


def test_wald_keeps_the_null_of_a_contrast():
    found = gi.infer(*regression()[:2]).contrast(np.eye(8)[:2], [1.0, -2.0])
    assert_allclose(found.wald([1]).pvalue, found.pvalues[1])
    assert found.wald().pvalue > 0.01 > found.wald(null=0).pvalue


def test_positions_refer_to_theta_after_coords():
    X, y, _ = regression()
    whole, part = gi.infer(X, y), gi.infer(X, y, coords=[7, 0])
    assert_allclose(part.contrast({0: 1}).estimate, whole.estimate[0])
    assert_allclose(part.wald([7, 0]).statistic, whole.wald([7, 0]).statistic)
    assert_allclose(part.wald([True, False]).pvalue, whole.pvalues[7])
    with pytest.raises(ValueError, match="not among the coords"):
        part.contrast({1: 1})


def test_a_robust_mean_of_few_rows_is_students():
    X, y = np.repeat(np.eye(2), [4, 36], 0), np.random.default_rng(0).standard_normal(40)
    inf = gi.infer(X, y, robust=True, intercept=False)
    tests = [stats.ttest_1samp(part, 0) for part in (y[:4], y[4:])]
    assert_allclose(inf.pvalues, [test.pvalue for test in tests])
    assert_allclose(np.transpose(inf.conf_int()), [test.confidence_interval() for test in tests])
    assert_allclose(inf.wald([0]).pvalue, tests[0].pvalue)
    half = inf.conf_int(simultaneous=True, draws=20_000)[1] - inf.estimate
    assert_allclose(half / inf.stderr, stats.t.isf((1 - 0.95**0.5) / 2, [3, 35]), rtol=0.04)


def test_the_papers_method_names_empty_and_duplicate_columns():
    X, y, _ = regression()
    with pytest.raises(ValueError, match=r"θ\[0\]: its column is constant"):
        gi.infer(np.c_[np.ones(60), X], y, method="geometric")
    for X, y, _ in (regression(), regression(20, 30)):
        method = gi.Geometric(eta="least", sigma=1.0)
        inf = gi.infer(np.c_[X[:, 0], X], y, method=method, coords=[0, 1, 2])
        assert inf.identified.tolist() == [False, False, True]


def test_the_intercept_goes_with_the_estimates():
    y, count = 10 + np.random.default_rng(0).standard_normal(40), np.arange(40)
    inf = gi.infer(gi.Entries(count % 4, count % 5, (4, 5)), y, gi.L1(ndim=2))
    fitted = inf.intercept + inf.estimate[count % 4, count % 5]
    assert_allclose(fitted[:20], (y[:20] + y[20:]) / 2)
    dummies = gi.infer(np.eye(4)[count % 4], y)
    assert_allclose(dummies.intercept + dummies.estimate, y.reshape(10, 4).mean(0))


@pytest.mark.parametrize("robust", [False, True])
def test_intervals_cover_without_noise(robust):
    for p in (8, 100):
        X, y, theta = regression(p=p, sigma=0)
        inf = gi.infer(X, y, robust=robust)
        assert covered(inf, theta).all() and inf.stderr.max() < 1e-7
    truth, Y, rng = low_rank(30, 2, 0)
    Y[rng.random(Y.shape) > 0.6] = np.nan
    assert covered(gi.infer(Y, norm=gi.Nuclear(), robust=robust), truth).all()


def test_errors_give_advice_that_applies():
    X, y, _ = regression()
    with pytest.raises(ValueError, match="tunes itself"):
        gi.infer(X, y, lam="cv")
    with pytest.raises(TypeError, match="norm="):
        gi.infer(X, gi.Nuclear())
    with pytest.raises(ValueError, match=r"noise\. Use more samples"):
        gi.infer(X[:1], y[:1])


def test_barely_linked_blocks_get_the_variance_of_the_whole_regression():
    Y = low_rank(24, 2, 0.05)[1]
    Y[:12, 15:] = Y[12:, :10] = np.nan
    inf = gi.infer(Y, norm=gi.Nuclear())
    U, _, Vt = np.linalg.svd(inf.estimate)
    tangent = np.c_[np.kron(np.eye(24), Vt[:2].T), np.kron(U[:, :2], np.eye(24))]
    influence = tangent @ np.linalg.pinv(tangent[~np.isnan(Y).ravel()], rtol=1e-10)
    assert inf.rank == 2 and inf.identified.all()
    assert_allclose(inf.stderr.ravel(), inf.sigma * np.linalg.norm(influence, axis=1), rtol=1e-5)


def test_a_completed_frame_keeps_its_labels():
    Y = low_rank(12, 1, 0.1)[1]
    Y[1, 2] = np.nan
    frame = pd.DataFrame(Y, range(2000, 2012), list("abcdefghijkl"))
    inf = gi.infer(frame, norm=gi.Nuclear())
    assert inf.names[14] == (2001, "c") and "(2001, 'c')" in inf.summary(rows=None)
    for key in ((2001, "c"), (1, 2)):
        part = gi.infer(frame, norm=gi.Nuclear(), coords=[key])
        assert_allclose(part.estimate, inf.estimate[1, 2])
    with pytest.raises(ValueError, match="'z'"):
        inf.contrast({(2001, "z"): 1})


def test_a_dense_signal_gets_least_squares_where_there_is_room():
    X, y, _ = regression(70, 58)
    y = y + X.sum(1)
    coef, rss = np.linalg.lstsq(np.c_[X, np.ones(70)], y)[:2]
    inf = gi.infer(X, y)
    assert inf.method == "least_squares" and gi.infer(X, y, method="adjusted").method == "adjusted"
    assert_allclose(np.r_[inf.estimate, inf.intercept, inf.sigma], np.r_[coef, np.sqrt(rss / 11)])


@pytest.mark.parametrize("robust", [False, True])
def test_each_item_of_a_batch_takes_its_own_method(robust):
    def results(inf):
        ends = inf.conf_int()[0], inf.conf_int(simultaneous=True)[0]
        return *ends, inf.contrast({0: 1, 5: -1}).pvalues, inf.wald([3, 4]).pvalue, inf.sigma

    X, y, _ = regression(70, 58)
    Y, layer = np.stack([y, y + X.sum(1)]), gi.Debias(gi.L1(), robust=robust)
    singles = [layer(X, response) for response in Y]
    assert [inf.method for inf in singles] == ["adjusted", "least_squares"]
    for whole, *parts in zip(results(layer(X, Y)), *map(results, singles), strict=True):
        assert_allclose(whole, np.stack(parts), atol=1e-9)


def test_least_squares_knows_an_estimable_sum_beside_an_adjusted_item():
    X, y, _ = regression(70, 58)
    X[:, 1] = X[:, 0]
    Y, layer = np.stack([y, y + X.sum(1)]), gi.Debias(gi.L1())
    sums = [{0: 1, 1: 1}, {0: 1, 1: -1}, {2: 1, 3: 1}]
    alone = torch.stack([layer(X, response).contrast(sums).stderr for response in Y])
    assert alone.isfinite().tolist() == [[False, False, True], [True, False, True]]
    assert_allclose(layer(X, Y).contrast(sums).stderr, alone)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("norm", [gi.GroupL2(3), gi.Nuclear(), gi.KSupport(3)], ids=repr)
def test_a_constant_response_and_two_rows_under_a_curved_norm(norm, robust):
    X, y, _ = regression(20, 36)
    X = X.reshape(20, 6, 6) if norm.ndim == 2 else X
    flat = gi.infer(X, np.full(20, 3.0), norm, robust=robust)
    assert not flat.estimate.any() and (flat.pvalues == 1).all()
    assert flat.intercept == pytest.approx(3)
    silent = torch.zeros(20, dtype=torch.float64, requires_grad=True)
    inf = gi.Debias(norm, robust=robust)(X, silent)
    assert (
        inf.dof == 20 and torch.autograd.grad(inf.conf_int()[1].sum(), silent)[0].isfinite().all()
    )
    # Two centred rows make all columns multiples of one another.
    assert not gi.infer(X[:2], y[:2], norm, robust=robust).identified.any()
    assert (gi.Debias(norm, robust=robust)(X[:2], y[:2]).pvalues > 0.05).all()


@pytest.mark.parametrize("p", [10, 90])
def test_redundant_contrasts_count_once_however_they_reach_a_wald_test(p):
    rng = np.random.default_rng(0)
    X, V = rng.standard_normal((60, p)), np.eye(p)[[0, 1, 0]] - np.eye(p)[[1, 2, 2]]
    y = X[:, 0] + rng.standard_normal(60)
    inf = gi.infer(X, y)
    for test in (inf.contrast(V).wald(), gi.infer(X, y, coords=V).wald()):
        assert test.constraints == 2
        assert_allclose(test.statistic, inf.wald(V).statistic)


@pytest.mark.parametrize("gap", [1, 0.2, 1e-2, 1e-6])
@pytest.mark.parametrize("coords", [None, [3, 0]])
def test_least_squares_keeps_its_digits_on_close_columns_with_large_means(gap, coords):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((80, 1)) + gap * rng.standard_normal((80, 5)) + 100
    y, ones = X[:, 0] + rng.standard_normal(80), np.c_[X, np.ones(80)]
    q, r = np.linalg.qr(ones)
    coef, inverse = np.linalg.solve(r, q.T @ y), np.linalg.inv(r)
    stderr = np.linalg.norm(inverse, axis=1) * np.linalg.norm(y - ones @ coef) / 74**0.5
    inf, index = gi.infer(X, y, coords=coords), [*(coords or range(5)), 5]
    assert_allclose(np.r_[inf.estimate, inf.intercept], coef[index], rtol=1e-11 / gap)
    assert_allclose(np.r_[inf.stderr, inf.intercept_stderr], stderr[index], rtol=1e-11 / gap)


def test_dependent_columns_spoil_the_intercept_only_through_their_means():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((50, 3)), rng.standard_normal(50)
    X = np.c_[X, X[:, 0] + X[:, 1]]
    for A, known in (
        (X, True),
        (X - X.mean(0), True),
        (X + 1, False),
        (np.c_[X, 0 * y + 2], False),
    ):
        assert np.isfinite(gi.infer(A, y).intercept_stderr) == known


def test_two_clocks_a_minute_apart_leave_the_intercept_unknown():
    rng = np.random.default_rng(0)
    t = 1.7e9 + rng.integers(0, 1000, 60)
    assert gi.infer(np.c_[t, t + 60], rng.standard_normal(60)).intercept_stderr == np.inf


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(3)])
def test_a_dense_theta_that_passes_for_noise_gets_least_squares(norm):
    rng = np.random.default_rng(0)
    X, theta = rng.standard_normal((100, 84)), rng.choice([-1.0, 1.0], (2, 84))
    theta[1, 3:] = 0
    y = theta @ X.T + 0.1 * rng.standard_normal((2, 100))
    both, sparse = gi.Debias(norm)(X, y), gi.Debias(norm, method="adjusted")(X, y[1])
    exact, squares = np.linalg.lstsq(X, y[0])[:2]
    stderr = np.sqrt(squares / 16 * np.linalg.inv(X.T @ X).diagonal())
    np.testing.assert_allclose(both.estimate[0], exact, atol=1e-8)
    np.testing.assert_allclose(both.stderr, np.stack([stderr, sparse.stderr]), rtol=1e-3)


def test_several_dense_responses_that_pass_for_noise_get_least_squares():
    rng = np.random.default_rng(0)
    X, theta = rng.standard_normal((100, 84)), rng.choice([-1.0, 1.0], (2, 84, 2))
    theta[1, 3:] = 0
    Y = X @ theta + 0.1 * rng.standard_normal((2, 100, 2))
    layer, design = gi.AltEst(gi.L1(ndim=2)), gi.SharedDesign(X)
    both, alone = layer.infer(design, Y), [layer.infer(design, each) for each in Y]
    assert [each.method for each in alone] == ["least_squares", "adjusted"]
    np.testing.assert_allclose(both.estimate[0], np.linalg.lstsq(X, Y[0])[0], atol=1e-8)
    for read in (lambda v: v.stderr, lambda v: v.sigma, lambda v: v.wald([0, 5]).statistic):
        np.testing.assert_allclose(read(both), np.stack([read(v) for v in alone]), rtol=1e-3)
