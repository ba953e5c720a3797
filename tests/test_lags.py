"""Responses whose own past is among the columns."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import torchgeo_inv as gi
from benchmarks.inference_settings import Autoregression


def series(m, own, n=120, seed=0):
    return Autoregression("", m, own, n).sample(np.random.default_rng(seed))


@pytest.mark.simulation
@pytest.mark.parametrize("m", [40, 90, 150])
def test_own_lags_are_covered(m):
    X, Y, theta = series(m, (0.8,))
    inf = gi.infer(X, Y[:, :40], noise=np.eye(40))
    low, high = inf.conf_int()
    covered = (low <= theta[:, :40]) & (theta[:, :40] <= high)
    assert covered.diagonal().mean() > 0.85 and covered.mean() > 0.93
    order = np.random.default_rng(0).permutation(len(X))
    shuffled = gi.infer(X[order], Y[order, :40], noise=np.eye(40))
    ours, plain = (abs(v.estimate.diagonal().mean() - 0.8) for v in (inf, shuffled))
    assert ours < 0.6 * plain
    assert np.median(inf.statistic.diagonal()) > 1.5
    assert (
        np.mean([inf.wald([(j, j), (j + 1, j)], [0.8, 0]).pvalue > 0.05 for j in range(39)]) > 0.8
    )


def test_one_series_loses_most_of_kendalls_bias_and_its_intercept_follows():
    found = []
    for seed in range(150):
        X, Y, _ = series(1, (0.7,), 40, seed)
        inf = gi.infer(X + 10, Y[:, 0] + 10)
        found.append([inf.estimate[0], np.polyfit(X[:, 0], Y[:, 0], 1)[0]])
        assert inf.intercept == pytest.approx(np.mean(Y + 10 - inf.estimate * (X + 10)), abs=0.2)
    ours, plain = np.mean(found, 0) - 0.7
    assert plain == pytest.approx(-(1 + 3 * 0.7) / 40, abs=0.03)
    assert abs(ours) < abs(plain) / 2


@pytest.mark.parametrize("m", [20, 150])
def test_neither_the_direction_of_time_nor_units_nor_coords_matter(m):
    X, Y, _ = series(m, (0.6,))
    y, units = Y[:, 3], np.linspace(1, 9, m)
    inf = gi.infer(X, y)
    other = gi.infer(X * units + 4, y + 1, coords=[3, 5])
    assert_allclose(other.estimate * units[[3, 5]], inf.estimate[[3, 5]], rtol=1e-6)
    assert_allclose(other.stderr * units[[3, 5]], inf.stderr[[3, 5]], rtol=1e-6)
    # The pilot simulates its λ on the rows, so their order moves it a little.
    moved = (gi.infer(X[::-1], y[::-1]).estimate - inf.estimate) / inf.stderr
    assert abs(moved[3]) < (1e-9 if inf.method == "least_squares" else 0.5)
    assert inf.contrast({3: 2.0}).stderr == pytest.approx(2 * inf.stderr[3])


def test_several_responses_agree_with_each_alone():
    X, Y, _ = series(12, (0.5, 0.3))
    both, alone = gi.infer(X + 3, Y[:, :2]), gi.infer(X + 3, Y[:, 1])
    for name in ("estimate", "stderr", "intercept", "intercept_stderr"):
        assert_allclose(getattr(both, name)[..., 1], getattr(alone, name), rtol=1e-6)


@pytest.mark.parametrize("m", [20, 80, 150])
def test_the_layers_correct_as_the_front_door_does(m):
    X, Y, _ = series(m, (0.8,))
    door = gi.infer(X, Y[:, :2], intercept=False, standardize=False)
    X, Y = (torch.tensor(v, requires_grad=True) for v in (X, Y[:, :2]))
    layer = gi.Debias(gi.L1())
    batch = layer(X, Y.T, scores=layer.scores(X))
    joint = gi.AltEst(gi.L1(ndim=2), rounds=1).infer(gi.SharedDesign(X), Y)
    for estimate, stderr in ((batch.estimate.T, batch.stderr.T), (joint.estimate, joint.stderr)):
        assert_allclose(estimate.detach(), door.estimate, atol=1e-6)
        assert_allclose(stderr.detach(), door.stderr, rtol=1e-5)
        by_X, by_Y = torch.autograd.grad(estimate[0, 0], (X, Y))
        # An estimate is of degree 1 in y, and −1 in X.
        assert float((by_Y * Y.detach()).sum()) == pytest.approx(door.estimate[0, 0], rel=1e-4)
        assert float((by_X * X.detach()).sum()) == pytest.approx(-door.estimate[0, 0], rel=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lam", [None, 0.1])
def test_a_lagged_item_is_corrected_alike_beside_others(lam):
    X, Y, _ = series(70, (0.8,), 100)
    rng, layer = np.random.default_rng(1), gi.Debias(gi.L1(), lam, learn_lam=bool(lam))
    dense = X @ rng.normal(size=70) + 0.01 * rng.normal(size=100)
    X, ys = torch.tensor(X), torch.tensor(np.stack([Y[:, 0], rng.normal(size=100), dense]))
    alone, batch = layer(X, ys[0]), layer(X, ys)
    torch.testing.assert_close(batch.estimate[0], alone.estimate, atol=1e-3, rtol=0)
    mapped = torch.func.vmap(lambda y: layer(X, y).stderr)(ys)
    torch.testing.assert_close(batch.stderr[::2], mapped[::2], atol=0, rtol=0.01)


def test_layouts_whose_lags_are_not_sought_keep_plain_least_squares():
    X, Y, _ = series(5, (0.8,))
    exact, shared, columns = np.linalg.lstsq(X, Y)[0], gi.SharedDesign(X), Y.T[..., None]
    assert_allclose(gi.Debias(gi.L1(ndim=2))(shared, Y).estimate, exact, atol=1e-9)
    batch = gi.AltEst(gi.L1(ndim=2), rounds=1).infer(shared, columns)
    assert_allclose(batch.estimate[..., 0], exact.T, atol=1e-9)
    pooled = gi.AltEst(gi.L1(), covariance="identity").infer(X[:, None], columns)
    assert_allclose(pooled.estimate, exact.T, atol=1e-9)


def test_least_squares_stays_exact_by_name_and_without_a_lag():
    X, Y, _ = series(20, (0.8,))
    trend = np.arange(120.0)
    for design, y, method in [
        (X, Y[:, 0], "least_squares"),
        (X[:, 1:], Y[:, 0], "auto"),
        (np.c_[X, trend], 2 * trend, "auto"),
    ]:
        exact = np.linalg.lstsq(np.c_[design, np.ones(120)], y)[0][:-1]
        assert_allclose(gi.infer(design, y, method=method).estimate, exact, atol=1e-9)


def test_one_lag_among_many_active_columns_keeps_least_squares():
    rng = np.random.default_rng(0)
    Z = rng.standard_normal((151, 100))
    y = lfilter([1], [1, -0.5], Z @ rng.standard_normal(100) + rng.standard_normal(151))
    inf = gi.infer(np.c_[y[:-1], Z[1:]], y[1:])
    assert inf.method == "least_squares" and inf.estimate[0] == pytest.approx(0.5, abs=0.05)
