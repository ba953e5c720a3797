"""Designs whose columns' lengths mislead: groups of rows, large means and uneven scales."""

import pytest
import torch
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv.inference.factors import coded, find_levels

LAYER = gi.Debias(gi.L1(), progress=False)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def grouped(main, groups=3, rows=40, columns=50):
    """Each group's slopes side by side, or main effects and the other groups' departures."""
    Z = normal(0, groups, rows, columns)
    X = torch.block_diag(*Z)
    if main:
        X[:, :columns] = Z.flatten(0, 1)
    # Neighbouring columns of different groups spare the search for shuffled factors.
    return X.view(-1, groups, columns).mT.flatten(1)


def level(X, theta, draws=40):
    """Whether each interval covers, and the lengths, under unit noise."""
    low, high = LAYER(X, X @ theta + normal(1, draws, len(X))).conf_int()
    return ((low <= theta) & (theta <= high)).double(), high - low


@pytest.mark.parametrize("main", [False, True])
def test_a_group_of_rows_gets_the_intervals_of_its_own_sample(main):
    theta = torch.zeros(150, dtype=torch.float64)
    theta[[0, 31, 62, 93, 124]] = 1
    covered, length = level(grouped(main), theta)
    # A slope on 40 rows has the error 1/√40, and a difference of two has √2 times that.
    oracle = 2 * 1.96 * ((1 + main) / 40) ** 0.5
    assert length.mean(0).max() < 1.8 * oracle and length.mean() < 1.15 * oracle
    assert 0.93 < covered.mean() < 0.975


def test_a_group_with_all_the_signal_pays_for_it_alone():
    theta = torch.zeros(150, dtype=torch.float64)
    theta[:21:3] = 0.6
    covered, length = level(grouped(False), theta)
    # The false-alarm rate is about 0.002.
    assert covered[:, :21:3].mean() > 0.91
    assert length[:, ::3].mean() > 1.15 * length[:, 1::3].mean()


@pytest.mark.parametrize("means", [torch.tensor(100.0), 1e4 * normal(2, 90)], ids=["one", "many"])
def test_large_means_cost_the_layer_no_length(means):
    X, theta = normal(0, 60, 90), torch.zeros(90, dtype=torch.float64)
    theta[:4] = 1
    covered, length = level(X + means, theta)
    assert length.mean() < 1.05 * level(X, theta)[1].mean()
    assert 0.93 < covered.mean() < 0.975 and covered[:, :4].mean() > 0.88


def test_a_dense_theta_along_the_means_is_covered():
    covered, length = level(normal(0, 60, 90) + 30, torch.full((90,), 0.5, dtype=torch.float64))
    assert covered.mean() > 0.93 and length.mean() < 1.6 * 2 * 1.96 / 60**0.5


def test_designs_with_groups_means_or_neither_share_a_batch_and_have_gradients():
    X = torch.stack([grouped(True, 2, 12, 14), normal(3, 24, 28) + 20, normal(4, 24, 28)])
    y = 2 * X[..., 3] + normal(5, 3, 24)
    ends = torch.stack(LAYER(X, y).conf_int(), 1)
    for item in range(3):
        assert_close(ends[item], torch.stack(LAYER(X[item], y[item]).conf_int()))
    assert (ends[:, 1] - ends[:, 0]).amax() < 4

    # Entries at rest stay so, since the groups are read from them.
    dX, dy = normal(6, *X.shape) * (X != 0), normal(7, *y.shape)

    def moved(step):
        return LAYER(X + step * dX, y + step * dy, coords=[3, 4]).conf_int()[1].sum()

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(moved(step), step)
    assert_close(slope, (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-5, atol=0)


@pytest.mark.parametrize("covariate", [-torch.ones(60, 3, 1), normal(0, 60, 3, 1)])
def test_effect_codes_are_a_factor_times_any_covariate(covariate):
    dummies = torch.eye(6)[normal(1, 60, 3).argsort(0) % 6].double()
    X = ((dummies[..., 1:] - dummies[..., :1]) * covariate).flatten(1)
    others = find_levels(coded(X.T), torch.arange(15)).others
    for j, found in enumerate(others.tolist()):
        assert {j, *found} - {-1} == set(range(j // 5 * 5, j // 5 * 5 + 5))


@pytest.mark.parametrize(
    ("norm", "resample"), [(gi.L1(), True), (gi.Dictionary(torch.eye(40)), False)], ids=str
)
def test_signal_on_small_columns_does_not_pass_for_noise(norm, resample):
    X, scales = normal(0, 160, 2, 40), torch.logspace(-1, 1, 40, dtype=torch.float64)
    Y = 2 * X[..., :3].sum(-1) + normal(1, 160, 2)
    rows = 160 if resample else 18
    layer = gi.AltEst(norm, rounds=2, resample=resample)
    deviations = layer.solve(X[:rows] * scales, Y[:rows]).covariance.diagonal().sqrt()
    assert ((deviations > 0.6) & (deviations < 1.5)).all()
