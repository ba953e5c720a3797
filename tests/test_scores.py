"""Intervals on designs whose dependence no single pair of columns shows.

Each coverage rests on several hundred intervals, with a standard error near 0.02. The bounds lie
three of those below its long-run value, for a false alarm about once in 500.
"""

import numpy as np
import pytest
import torch
from problems import design

import torchgeo_inv as gi
from benchmarks.inference_settings import confounded, dummies, in_blocks, splines
from torchgeo_inv.inference.factors import coded, find_levels
from torchgeo_inv.operators import Dense
from torchgeo_inv.solvers.greedy import forward_residuals


def coverage_and_length(X, theta, draws, rng):
    low, high = gi.Debias(gi.L1())(X, X @ theta + rng.standard_normal((draws, len(X)))).conf_int()
    truth = torch.tensor(theta)
    return float(((low <= truth) & (truth <= high))[:, theta != 0].double().mean()), high - low


def one_hot(rng, factors, levels=10):
    return np.eye(levels)[rng.permuted(np.tile(np.arange(150) % levels, (factors, 1)), axis=1)]


def test_confounders_that_drive_one_column():
    # Scores that are not freed of the other confounders cover them in 0.35.
    rng, theta = np.random.default_rng(0), 0.3 * (np.arange(500) < 10)
    designs = [confounded(10, 0.5)(rng) for _ in range(6)]
    assert np.mean([coverage_and_length(X, theta, 8, rng)[0] for X in designs]) > 0.85
    X, order = designs[0], rng.permutation(500)
    y = X @ theta + rng.standard_normal(200)
    whole = gi.infer(X, y).stderr
    assert np.allclose(gi.infer(X, y, coords=[3, 499]).stderr, whole[[3, 499]])
    assert np.allclose(gi.infer(X[:, order], y).stderr, whole[order])


@pytest.mark.simulation
def test_confounders_too_weak_to_be_found_in_the_design():
    # Ignored, their shrinkage puts the column that they drive 1.4 standard errors too high.
    rng, theta, z = np.random.default_rng(0), 0.3 * (np.arange(500) < 10), []
    for _ in range(12):
        X = confounded(10, 0.12)(rng)
        Y = X @ theta + rng.standard_normal((10, 200))
        z.append(gi.Debias(gi.L1())(X, Y, coords=[499]).statistic)
    assert abs(np.mean(z)) < 0.7 and (np.abs(z) < 1.97).mean() > 0.87
    both, alone = gi.infer(X, Y[:2].T, coords=[(499, 1)]), gi.infer(X, Y[1], coords=[499])
    assert np.allclose(both.estimate, alone.estimate, atol=0.01)


def test_two_columns_that_the_same_confounders_drive():
    # If each only explains the other, both are called significant and the confounders are not.
    rng, theta = np.random.default_rng(0), 0.5 * (np.arange(500) < 10)
    family, z = [*range(10), 498, 499], []
    for _ in range(5):
        X = confounded(10, 0.6, 2)(rng)
        inf = gi.infer(X, X @ theta + rng.standard_normal(200), coords=family)
        z.append((inf.estimate - theta[family]) / inf.stderr)
    assert np.abs(z).max() < 4 and (np.abs(z) < 2).mean() > 0.85


@pytest.mark.simulation
@pytest.mark.parametrize(
    "groups", [20, np.arange(200) % 10, [range(i, i + 20) for i in range(0, 181, 10)]]
)
def test_the_sum_over_a_correlated_group(groups):
    # Scores that overlap the rest of their group overshoot by 1.4 on average.
    rng, errors = np.random.default_rng(0), []
    order = (
        np.arange(200).reshape(10, 20).T.ravel()
        if isinstance(groups, np.ndarray)
        else np.arange(200)
    )
    theta = 1.0 * (order < 20)
    for _ in range(6):
        X = in_blocks(0.3, 20)(rng)[:, order]
        inf = gi.infer(X, X @ theta + rng.standard_normal(100), gi.GroupL2(groups), coords=theta)
        errors.append(inf.estimate - 20)
    assert abs(np.mean(errors)) < 0.6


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


@pytest.mark.parametrize(("factors", "levels"), [(6, 10), (15, 15)])
def test_the_order_of_dummy_columns_does_not_matter(factors, levels):
    rng = np.random.default_rng(0)
    X = np.c_[np.hstack(one_hot(rng, factors, levels)[..., 1:]), rng.standard_normal((150, 120))]
    y, order = X[:, :9].sum(1) + rng.standard_normal(150), rng.permutation(X.shape[1])
    inf, shuffled = gi.infer(X, y), gi.infer(X[:, order], y)
    assert np.allclose(shuffled.stderr, inf.stderr[order])
    assert np.allclose(shuffled.estimate, inf.estimate[order])


def test_dozens_of_common_factors():
    # Long runs give 0.95, and 0.92 if the factors are not damped. Here the error is about 0.005.
    rng, shares = np.random.default_rng(0), []
    for _ in range(10):
        X = rng.standard_normal((200, 40)) @ rng.standard_normal((40, 160)) / 40**0.5
        X += 0.3 * rng.standard_normal(X.shape)
        shares.append(coverage_and_length(X, 0.2 * rng.standard_normal(160), 4, rng)[0])
    assert np.mean(shares) > 0.933


def test_shuffled_dummies_of_five_rows_a_level_find_their_factors():
    rng = np.random.default_rng(2)
    codes = rng.permuted(np.tile(np.arange(200) % 40, (8, 1)), axis=1)
    X, order = np.hstack(np.eye(40)[codes][..., 1:]), rng.permutation(8 * 39)
    found = find_levels(coded(torch.tensor(X.T[order])), torch.arange(len(order))).others.numpy()
    factor = order // 39
    assert ((factor[found] == factor[:, None]) & (found >= 0)).sum(1).min() == 38


def test_a_score_does_not_depend_on_which_others_are_asked_for():
    rng = np.random.default_rng(3)
    X = (rng.random((100, 300)) < 0.05) * 1.0
    y = X[:, :3].sum(1) + rng.standard_normal(100)
    stderr = gi.infer(X, y).stderr
    for coords in ([0, 1, 2], [5], [17, 40], [77]):
        assert np.allclose(gi.infer(X, y, coords=coords).stderr, stderr[coords])


def test_shuffled_dummies_with_a_dominant_reference_level():
    # A score that is not free of its factor's other levels is biased by about half of its error.
    rng, levels = np.random.default_rng(0), np.repeat(np.arange(5), [120, 20, 20, 20, 20])
    X = np.hstack([np.eye(5)[rng.permutation(levels)][:, 1:] for _ in range(60)])
    order = rng.permutation(240)
    X, factor = torch.tensor((X - X.mean(0))[:, order]), order // 4
    leaks = gi.Debias(gi.L1()).scores(X).rows.weights @ X - torch.eye(240)
    assert leaks[factor[:, None] == factor].abs().max() < 1e-8


@pytest.mark.parametrize("shuffled", [False, True])
def test_scores_of_effect_codes_are_free_of_the_other_levels(shuffled):
    rng = np.random.default_rng(0)
    marks, order = one_hot(rng, 20), rng.permutation(180) if shuffled else np.arange(180)
    X = np.hstack(marks[..., 1:] - marks[..., :1])[:, order] * rng.uniform(1, 5, 180)
    X, factor = torch.tensor(X - X.mean(0)), order // 9
    leaks = gi.Debias(gi.L1()).scores(X).rows.weights @ X - torch.eye(180)
    assert leaks[factor[:, None] == factor].abs().max() < 1e-8


def test_a_level_that_never_occurs_leaves_its_effect_codes_unidentified():
    # Each effect is measured from the mean of all levels.
    rng = np.random.default_rng(0)
    codes = rng.permuted(np.tile(np.arange(150) % 25, (8, 1)), axis=1)
    codes[0, codes[0] == 12] = 13
    marks = np.eye(25)[codes]
    X = np.hstack(marks[..., 1:] - marks[..., :1])
    identified = gi.infer(X, 3 * X[:, :24].sum(1) + rng.standard_normal(150)).identified
    assert not identified[:24].any() and identified[24:].all()


def test_independent_columns_of_three_values_are_no_factors():
    X = np.random.default_rng(0).choice([-1.0, 0.0, 1.0], (300, 100), p=[0.05, 0.9, 0.05])
    with_signs = find_levels(coded(torch.tensor(X)), torch.arange(300))
    assert (with_signs.others < 0).all() and not with_signs.stray.any()


@pytest.mark.simulation
@pytest.mark.parametrize("make", [splines(200, 12, 20), lambda rng: -dummies(200, 12, 20)(rng)])
def test_neighbours_that_explain_one_another_only_together(make):
    # Long runs give 0.95 or more, and under 0.3 by forward selection alone.
    rng, theta = np.random.default_rng(0), 3.0 * (np.arange(228) < 19)
    assert np.mean([coverage_and_length(make(rng), theta, 20, rng)[0] for _ in range(4)]) > 0.88


def test_a_full_basis_of_splines_is_confounded_with_the_intercept():
    rng = np.random.default_rng(0)
    basis, rest = splines(200, 1, 16)(rng), rng.standard_normal((200, 250))
    X = np.c_[rest[:, :20], basis, -basis.sum(1), basis[:, 3], rest[:, 20:]]
    y = X[:, 0] + rng.standard_normal(200)
    inf = gi.infer(X, y)
    assert (~inf.identified).nonzero()[0].tolist() == list(range(20, 37))
    assert np.allclose(gi.infer(X, y, coords=[0, 25, 200]).stderr, inf.stderr[[0, 25, 200]])


def test_a_smooth_basis_makes_no_false_discoveries():
    rng = np.random.default_rng(0)
    offsets = rng.uniform(size=(200, 12, 1)) - np.linspace(0, 1, 20)
    inf = gi.infer(np.exp(-(offsets**2) / 0.02).reshape(200, -1), rng.standard_normal(200))
    assert (inf.adjusted_pvalues() > 0.01).all()


def test_a_duplicate_among_many_is_named_with_one_of_the_others():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 300))
    X[:, [10, 15, 30]] = X[:, [5]]
    assert "θ[5]" in gi.infer(X, rng.standard_normal(200)).reasons()["θ[30]"]


def test_forward_residuals_are_those_of_least_squares_with_their_derivatives():
    generator = torch.Generator().manual_seed(0)
    X = torch.randn(9, 7, generator=generator, dtype=torch.float64, requires_grad=True)
    given = torch.tensor([[-1, -1, -1, -1], [3, -1, -1, -1], [3, 7, 4, 5], [-1, 6, 5, -1]])

    def residuals(X):
        unit = torch.nn.functional.normalize(X[:, [*range(7), 3]], dim=0)
        return forward_residuals(Dense(unit, 1), torch.tensor([0, 1, 2, 4]), given, 0.999, 1)[0]

    A, b = X.detach()[:, 3:6], X.detach()[:, 2]
    assert torch.allclose(residuals(X)[2] * b.norm(), b - A @ torch.linalg.pinv(A) @ b)
    assert torch.autograd.gradcheck(residuals, X)
    assert torch.autograd.gradgradcheck(residuals, X, fast_mode=True)


def inseparable_dummies(rng, factors, levels, n):
    """Shuffled factors, and which columns are those of the first."""
    codes = rng.permuted(np.tile(np.arange(n) % levels, (factors, 1)), axis=1)
    order = rng.permutation(factors * (levels - 1))
    return np.hstack(np.eye(levels)[codes][..., 1:])[:, order], order < levels - 1


@pytest.mark.simulation
def test_shuffled_dummies_that_no_search_separates_allow_for_their_reference_level():
    # Long runs give at least 0.95, and without the allowance 0.58, 0.01 and 0.
    rng, layer = np.random.default_rng(1), gi.Debias(gi.L1())
    X, first = inseparable_dummies(rng, 11, 40, 200)
    X, levels = X - X.mean(0), np.flatnonzero(first)[:5]
    scores = layer.scores(X)
    for size in (1, 3, 8):
        inf = layer(X, X @ (size * first) + rng.standard_normal((40, 200)), scores=scores)
        assert ((inf.estimate - size).abs() < 1.97 * inf.stderr)[:, first].double().mean() > 0.85
        assert (inf.wald(levels, size).pvalue > 0.05).double().mean() > 0.8
        one = inf.contrast({int(levels[0]): 1.0}, size)
        assert torch.allclose(one.stderr, inf.stderr[:, levels[0]])
        assert torch.allclose(one.pvalues, one.wald().pvalue)


def test_that_allowance_follows_the_units_and_serves_several_responses():
    rng = np.random.default_rng(0)
    X, first = inseparable_dummies(rng, 10, 20, 80)
    assert find_levels(coded(torch.tensor(X.T)), torch.arange(5)).stray.all()
    Y, units = (X @ first)[:, None] * [4, 0] + rng.standard_normal((80, 2)), 1 + np.arange(190)
    single = np.stack([gi.infer(X, y).stderr for y in Y.T], 1)
    assert np.allclose(gi.infer(X * units + 5, Y[:, 0]).stderr * units, single[:, 0], rtol=1e-4)
    assert np.allclose(gi.infer(X, Y).stderr, single, rtol=0.05)


def test_ordered_dummies_and_independent_rare_columns_need_no_allowance():
    rng = np.random.default_rng(0)
    codes = rng.permuted(np.tile(np.arange(200) % 60, (5, 1)), axis=1)
    for X in (np.hstack(np.eye(60)[codes][..., 1:]), 1.0 * (rng.random((200, 300)) < 0.02)):
        assert not find_levels(coded(torch.tensor(X.T)), torch.arange(5)).stray.any()


def test_levels_that_never_occur_change_nothing():
    rng = np.random.default_rng(0)
    X = np.hstack(np.eye(50)[rng.integers(0, 50, (6, 200))][..., 1:])
    y, used = X[:, :3].sum(1) + rng.standard_normal(200), X.any(0)
    assert not used.all()
    ratio = gi.infer(X, y).stderr[used] / np.minimum(gi.infer(X[:, used], y).stderr, 1e9)
    assert abs(np.median(ratio) - 1) < 0.02


@pytest.mark.simulation
@pytest.mark.parametrize("own", [False, True])
def test_a_reference_level_that_differs_in_every_response(own):
    # Long runs give 0.95 or more, and 0.02 to 0.5 if the whitened columns hide the factors.
    rng, theta, shares = np.random.default_rng(0), 2.0 * (np.arange(180) < 9), []
    for _ in range(3):
        X = np.hstack(one_hot(rng, 20)[..., 1:])
        noise = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 150)
        if own:
            inf = gi.infer(gi.BlockDesign([X, X]), (X @ theta)[:, None] + noise, coords=range(9))
        else:
            X = X.reshape(75, 2, 180)
            inf = gi.infer(X, X @ theta + noise[:75], coords=range(9))
        shares.append(np.abs(inf.estimate - 2) < 2 * inf.stderr)
    assert np.mean(shares) > 0.7


@pytest.mark.simulation
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_covariate_whose_slope_differs_in_the_reference_level(shuffled):
    # Long runs give 0.95, and 0.16 if the interactions are not taken for a factor.
    rng, shares = np.random.default_rng(0), []
    for _ in range(4):
        covariates = rng.standard_normal((20, 150, 1))
        X = np.hstack(np.concatenate([one_hot(rng, 20)[..., 1:] * covariates, covariates], 2))
        order = rng.permutation(200) if shuffled else np.arange(200)
        shares.append(coverage_and_length((X - X.mean(0))[:, order], (order < 9) * 1.0, 25, rng)[0])
    assert np.mean(shares) > 0.85
