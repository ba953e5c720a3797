"""`gi.tune` against grids, explicit folds, closed forms and finite differences."""

import copy
import dataclasses
import gc
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from problems import lam_max, pooled_problem, shared_problem, sparse_problem
from sklearn.model_selection import KFold, TimeSeriesSplit
from structures import STRUCTURES

import torchgeo_inv as gi
from torchgeo_inv.solvers import Solver


class Watched(Solver):
    """The homotopy, which calls `watch` on each program first."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def forward(self, program, tol, start):
        self.watch(program)
        return gi.Homotopy()(program, tol, start)


def split(kind="gaussian", seed=0, n=60, p=90):
    X, y, _ = sparse_problem(2 * n, p, 4, kind, seed=seed)
    return X[:n], y[:n], gi.Holdout(X[n:], y[n:])


def error(theta, held):
    return (theta.flatten(1 - held.X.ndim) @ held.X.flatten(1).T - held.y).square().mean(-1)


def least_on_grid(layer, X, y, held):
    lams = lam_max(X, y) * np.logspace(0, -3, 100)
    return float(error(torch.stack(list(map(layer.path(X, y, lams[-1]).at, lams))), held).min())


def by_hand(layer, X, y, folds, lam=None):
    """The cross-validated error, one fold at a time on copied rows."""
    errors = [X[test] @ layer(X[train], y[train], lam) - y[test] for train, test in folds]
    return float(torch.cat(errors).detach().square().mean())


@pytest.mark.simulation
@pytest.mark.parametrize("kind", ["gaussian", "ar"])
def test_twelve_solves_match_a_grid(kind):
    near = 0
    for seed in range(5):
        (X, y, held), solves = split(kind, seed), []
        layer = gi.Dantzig(gi.L1(), solver=Watched(lambda p, s=solves: s.append(len(p.b))))
        tuned = gi.tune(layer, X, y, held)
        assert sum(solves) == len(tuned.history) <= 12
        assert tuned.loss == pytest.approx(float(error(tuned.layer(X, y), held)))
        near += tuned.loss <= 1.02 * least_on_grid(gi.Dantzig(gi.L1()), X, y, held)
    assert near >= 4


def test_nuclear_matches_a_grid():
    rng = np.random.default_rng(0)
    X = torch.tensor(rng.standard_normal((100, 6, 6)))
    y = X.sum((1, 2)) / 3 + 0.5 * torch.tensor(rng.standard_normal(100))
    layer, held = gi.Dantzig(gi.Nuclear()), gi.Holdout(X[40:], y[40:])
    grid = layer(X[:40], y[:40], layer.lam_max(X, y) * torch.logspace(0, -3, 100))
    assert gi.tune(layer, X[:40], y[:40], held).loss <= 1.02 * error(grid, held).min()


@pytest.mark.parametrize("layer", [gi.Dantzig, gi.Penalized])
@pytest.mark.parametrize(("kind", "share"), [("gaussian", 2), ("twins", 1e-3), ("ar", 0)])
def test_it_recovers_from_a_bad_start(layer, kind, share):
    X, y, held = split(kind)
    tuned = gi.tune(layer(gi.L1(), share * lam_max(X, y)), X, y, held)
    assert np.isfinite(tuned.history.lam).all() and (tuned.history.lam > 0).all()
    assert tuned.loss <= 1.02 * least_on_grid(layer(gi.L1()), X, y, held)


def raw(kind, n, p):
    """Twice n rows whose columns are far from one scale, with noise of variance 1/4."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2 * n, p))
    if kind == "factors":
        X += 30 * rng.standard_normal((2 * n, 3)) @ rng.standard_normal((3, p))
    X += 100 * (kind == "mean")
    y = X[:, :3].sum(1) + 0.5 * rng.standard_normal(2 * n)
    X[:, -1] *= {"large": 1e3, "huge": 1e7}.get(kind, 1)
    X[:, 0] *= 1e-3 if kind == "small" else 1
    X, y = torch.tensor(X), torch.tensor(y)
    return X[:n], y[:n], gi.Holdout(X[n:], y[n:])


@pytest.mark.parametrize("layer", [gi.Dantzig, gi.Penalized])
@pytest.mark.parametrize(
    ("kind", "p"), [("large", 90), ("huge", 20), ("small", 20), ("mean", 20), ("factors", 90)]
)
def test_it_crosses_the_plateau_of_unequal_columns(layer, kind, p):
    X, y, held = raw(kind, 60, p)
    lams = np.geomspace(1e-5 if kind == "small" else 1e-2, lam_max(X, y), 200)
    least = error(layer(gi.L1()).path(X, y, lams[0]).at(lams), held).min()
    assert gi.tune(layer(gi.L1()), X, y, held).loss <= 1.05 * least


@pytest.mark.parametrize(
    ("layer", "cv"),
    [
        (gi.Penalized(gi.L1()), 3),
        (gi.Penalized(gi.L1(), 1e-4), gi.SURE(0.5, probes=2)),
        (gi.Penalized(gi.GroupL2(2)), 3),
        (gi.Debias(gi.L1()), None),
    ],
    ids=["folds", "sure", "groups", "debias"],
)
def test_a_large_null_column_costs_no_criterion_much(layer, cv):
    plain, large = (gi.tune(layer, *raw(kind, 60, 20)[:2], cv).loss for kind in ("", "large"))
    assert large < 1.1 * plain


@pytest.mark.parametrize("norm", [gi.L1, lambda weights: gi.GroupL2(1, weights)])
def test_a_small_weight_acts_like_a_large_column(norm):
    X, y, held = raw("", 60, 20)
    plain, light = (gi.Penalized(norm([1.0] * 19 + [last])) for last in (1.0, 1e-4))
    assert gi.tune(light, X, y, held).loss < 1.1 * gi.tune(plain, X, y, held).loss


@pytest.mark.parametrize(("norm", "seed"), [(gi.LInf(), 3), (gi.Spectral(), 1)])
def test_it_passes_the_hump_of_a_norm_that_ties_sizes(norm, seed):
    rng = np.random.default_rng(100 + seed)
    X = rng.standard_normal((100, 60))
    y = X @ np.outer(rng.standard_normal(6), rng.standard_normal(10)).ravel()
    y += 0.3 * rng.standard_normal(100)
    least_squares = np.mean((X[70:] @ np.linalg.lstsq(X[:70], y[:70])[0] - y[70:]) ** 2)
    X = X.reshape(100, 6, 10) if norm.ndim == 2 else X
    tuned = gi.tune(gi.Penalized(norm), X[:70], y[:70], gi.Holdout(X[70:], y[70:]))
    assert tuned.loss < 1.1 * least_squares


def test_equal_or_dependent_columns_take_no_long_strides():
    X, y, _ = raw("", 60, 20)
    X = torch.cat([X, 0 * X[:, :1], X[:, 4:5] + X[:, 5:6]], 1)
    for dtype in (torch.float32, torch.float64):
        lams = gi.tune(gi.Penalized(gi.L1()), X.to(dtype), y.to(dtype)).history.lam
        assert lams.min() > 1e-3 * lam_max(X, y)


def test_slopes_are_derivatives_and_pin_a_smooth_minimum():
    X, y, _ = sparse_problem(40, 30)
    folds, layer = list(KFold(3).split(X)), gi.Penalized(gi.L1())
    history = gi.tune(layer, X, y, folds).history
    up, down = (by_hand(layer, X, y, folds, history.lam[0] * np.exp(h)) for h in (1e-6, -1e-6))
    assert history.slope[0] == pytest.approx((up - down) / 2e-6, rel=1e-4)
    # Soft-thresholding at 2λ leaves the error ((1 − 2λ)² + 1)/2.
    exact = gi.tune(layer, np.eye(2), [3.0, 0.1], gi.Holdout(np.eye(2), [2.0, -1.0]))
    assert float(exact.lam) == pytest.approx(0.5, rel=0.02) and len(exact.history) < 12


@pytest.mark.parametrize("splitter", [KFold(4), TimeSeriesSplit(3)])
def test_unequal_folds_are_one_batch(splitter):
    X, y, _ = sparse_problem(43, 60)
    folds, sizes = list(splitter.split(X)), []
    layer = gi.Dantzig(gi.L1(), solver=Watched(lambda program: sizes.append(len(program.b))))
    tuned = gi.tune(layer, X, y, splitter, trials=3)
    assert sizes == [len(folds)] * 3
    assert tuned.loss == pytest.approx(by_hand(tuned.layer, X, y, folds))


@pytest.mark.parametrize("name", STRUCTURES)
def test_every_norm(name):
    X, y, lam = STRUCTURES[name].problem(n=30)
    layer = gi.Penalized(STRUCTURES[name].make(), lam)
    y = 0.1 * y + X.flatten(1) @ layer(X, y).detach().flatten()
    tuned = gi.tune(layer, X, y, KFold(2), trials=3, steps=2)
    halves = zip(X.chunk(2), y.chunk(2), X.flip(0).chunk(2), y.flip(0).chunk(2), strict=True)
    errors = [error(tuned.layer(A, a).detach(), gi.Holdout(B, b)) for A, a, B, b in halves]
    assert tuned.loss == pytest.approx(float(sum(errors)) / 2, rel=1e-3)
    assert tuned.loss < tuned.history.loss.max() and tuned.history.slope.any()


@pytest.mark.parametrize("cv", [3, gi.SURE(0.5, probes=2)], ids=["folds", "sure"])
def test_operators_agree_with_their_matrices(cv):
    X, Y, *_ = shared_problem()
    rows, cols = np.random.default_rng(0).integers(4, size=(2, 40))
    entries = torch.eye(16).double()[4 * rows + cols].view(40, 4, 4)
    free = gi.LinearMap(lambda v: v @ X.T, lambda r: r @ X, 40, 12)
    for norm, operator, matrix, y in [
        (gi.L1(), scipy.sparse.csr_array(X.numpy()), X, Y[:, 0]),
        (gi.L1(), free, X, Y[:, 0]),
        (gi.Nuclear(), gi.Entries(rows, cols, (4, 4)), entries, Y[:, 0]),
    ]:
        ours, dense = (gi.tune(gi.Penalized(norm), A, y, cv, trials=2) for A in (operator, matrix))
        assert ours.history.loss == pytest.approx(dense.history.loss, rel=1e-4)


def test_several_responses_keep_their_rows_together():
    X, Y, *_ = shared_problem()
    folds = list(KFold(3).split(X))
    tasks = gi.tune(gi.Dantzig(gi.L1()), X, Y.T, folds, trials=1)
    for norm, design in (gi.L1(ndim=2), gi.SharedDesign(X)), (gi.L1(), gi.BlockDesign([X] * 3)):
        joint = gi.tune(gi.Dantzig(norm, tasks.lam / 3), design, Y, folds, trials=1)
        assert joint.loss == pytest.approx(tasks.loss)
    each = [by_hand(tasks.layer, X, y, folds) for y in Y.T]
    assert tasks.loss == pytest.approx(np.mean(each))


@pytest.mark.parametrize("sigma", [0.5, None])
def test_sure_reaches_the_minimum_on_a_grid(sigma):
    X, y, _ = sparse_problem(150, 100, 5)
    layer = gi.Penalized(gi.L1())
    tuned = gi.tune(layer, X, y, gi.SURE(sigma))
    thetas = layer(X, y, [*(lam_max(X, y) * np.logspace(0, -2, 100)), float(tuned.lam)])
    sure = ((thetas @ X.T - y).square().sum(1) + 0.5 * thetas.count_nonzero(1)) / 150
    assert sure[-1] <= 1.02 * sure.min()
    assert tuned.loss == pytest.approx(float(sure[-1]), rel=1e-9 if sigma else 0.1)
    # With the exact df every slope would be positive.
    assert (tuned.history.slope < 0).any()


def test_shared_weights_beat_the_best_single_lambda_in_flat_memory():
    rng = np.random.default_rng(0)
    chance = np.repeat([0.3, 0.002], [10, 70])
    X, theta = rng.standard_normal((60, 80)), rng.standard_normal((2, 32, 80))
    y = (theta * (rng.random(theta.shape) < chance)) @ X.T + 0.3 * rng.standard_normal((2, 32, 60))
    X, y, alive = torch.tensor(X), torch.tensor(y), []

    def watch(_):
        alive.append(0)
        if len(alive) in (20, 45):
            gc.collect()
            alive[-1] = sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    layer = gi.Penalized(gi.L1(torch.ones(80), learn_weights=True), solver=Watched(watch))
    tuned = gi.tune(layer, X[:25], y[0, :, :25], gi.Holdout(X[25:], y[0, :, 25:]), steps=40)
    assert 0 < alive[44] <= alive[19]
    held, path = gi.Holdout(X[25:], y[1, :, 25:]), layer.path(X[:25], y[1, :, :25], 1e-3)
    single = min(error(path.at(lam), held).mean() for lam in np.geomspace(1e-3, 1, 100))
    assert error(tuned.layer(X[:25], y[1, :, :25]), held).mean() < 0.8 * single
    assert not layer.norm.log_factor.any() and layer.norm.log_factor.grad is None


def test_raw_weights_stay_positive_and_zeros_stay_zero():
    X, y, held = split(n=30, p=12)
    weights = torch.nn.Parameter(torch.arange(12.0))
    tuned = gi.tune(gi.Penalized(gi.L1(weights)), X, y, held, steps=10, lr=1.0)
    assert tuned.loss < tuned.history.loss[: tuned.history.searched].min()
    assert tuned.layer.norm.weights.sign().tolist() == [0] + [1] * 11


@pytest.mark.parametrize("gamma", [None, 1e4])
def test_altest(gamma):
    X, Y, *_ = pooled_problem(30, 3, 20)
    folds, layer = list(KFold(3).split(X)), gi.AltEst(gi.L1(), gamma, rounds=2)
    tuned = gi.tune(layer, X, Y, folds, trials=6)
    assert tuned.loss == pytest.approx(by_hand(tuned.layer, X, Y, folds), rel=1e-6)
    assert tuned.loss < by_hand(layer, X, Y, folds) and tuned.loss < 1.5
    assert (tuned.layer.gamma is None) == (gamma is None)


def test_altest_by_sure_counts_the_correlation():
    X, Y, _, sigma = pooled_problem(30, 3, 4)
    layer = gi.AltEst(gi.L1(), 1e-3, covariance=sigma)
    tuned = gi.tune(layer, X, Y, gi.SURE(probes=200), trials=1)
    # Nearly generalised least squares, whose hat matrix H has tr(ΣH) = tr(XᵀX(XᵀΣ⁻¹X)⁻¹).
    fisher = (X.mT @ sigma.inverse() @ X).sum(0)
    optimism = (90 * tuned.loss - (X @ layer(X, Y) - Y).square().sum()) / 2
    assert 0.8 < optimism / ((X.mT @ X).sum(0) @ fisher.inverse()).trace() < 1.2


def test_debias_shortens_its_intervals_without_interpolating():
    X, y, theta = sparse_problem(60, 90)
    layer = gi.Debias(gi.L1(), 0.8 * lam_max(X, y))
    tuned = gi.tune(layer, X, y)
    (low, high), before = tuned.layer(X, y).conf_int(), layer(X, y).conf_int()
    assert tuned.loss == pytest.approx(float((high - low).mean()))
    assert tuned.loss < 0.7 * (before[1] - before[0]).mean()
    assert ((low < theta) & (theta < high)).double().mean() > 0.85


def test_the_tuned_layer_is_a_plain_copy():
    X, y, held = split()
    layer = gi.Dantzig(gi.L1(), 0.5, learn_lam=True)
    state, random = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    tuned = gi.tune(layer, X.requires_grad_(), y, held, trials=4)
    torch.testing.assert_close(layer.state_dict(), state)
    assert X.grad is None and torch.equal(random, torch.get_rng_state())
    layer.load_state_dict(pickle.loads(pickle.dumps(tuned)).layer.state_dict())
    assert layer.lam == tuned.lam != 0.5 and tuned.layer.lam.requires_grad
    with pytest.raises(dataclasses.FrozenInstanceError):
        tuned.loss = 0


def test_forms_of_input_and_of_context():
    X, y, _ = sparse_problem(30, 20)

    def loss(X, y):
        return gi.tune(gi.Dantzig(gi.L1()), X, y, trials=3).loss

    expected = pytest.approx(loss(X, y), rel=1e-4)
    assert loss(X.tolist(), y[:, None].numpy()) == expected == loss(X.float(), y.float())
    assert loss(X, 1e6 * y) / 1e12 == expected
    with torch.inference_mode():
        assert loss(X.clone(), y.clone()) == expected


def test_each_task_keeps_its_share_of_a_batched_lambda():
    X, y, _ = sparse_problem(30, 20)
    one = gi.tune(gi.Dantzig(gi.L1(), 0.1), X, y, trials=3)
    two = gi.tune(gi.Dantzig(gi.L1(), [0.1, 1.0]), X, torch.stack([y, 10 * y]), trials=3)
    torch.testing.assert_close(two.lam, one.lam * torch.tensor([1, 10]))


def test_no_signal_and_no_noise():
    X, y, theta = sparse_problem(40, 20, sigma=0)
    layer = gi.Dantzig(gi.L1())
    assert (gi.tune(layer, X, y).layer(X, y) - theta).abs().max() < 1e-4
    assert not gi.tune(layer, X, y, gi.Holdout(X, -y)).layer(X, y).any()
    assert 0 < gi.tune(layer, X, 0 * y).lam < np.inf


def test_failed_solves_are_recorded_drawn_and_avoided():
    def watch(program):
        if program.lam < limit:
            raise gi.ConvergenceError("stalled")

    (X, y, held), layer, limit = split(), gi.Penalized(gi.L1(), solver=Watched(watch)), 0.3
    tuned = gi.tune(layer, X, y, held)
    assert 0.3 <= tuned.lam < 0.45 and np.isinf(tuned.history.loss[0])
    legend = tuned.history.plot().axes[1].get_legend()
    assert "solve failed" in [text.get_text() for text in legend.get_texts()]
    limit = np.inf
    with pytest.raises(gi.ConvergenceError, match="stalled"):
        gi.tune(layer, X, y, held)


@pytest.mark.parametrize("progress", [True, False])
def test_progress(progress, capsys, monkeypatch):
    monkeypatch.setitem(gi.tune.__globals__, "DELAY", 0)
    gi.tune(gi.Penalized(gi.L1()), *split(), trials=1, progress=progress)
    assert ("tuning" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": gi.L1()}, "layer must be a Dantzig"),
        ({"layer": gi.Debias(gi.L1()), "cv": 3}, "leave cv out"),
        ({"layer": gi.Dantzig(gi.L1(), [0.0, 1.0])}, "lam holds a zero"),
        ({"y": [1, 2, np.nan, 4]}, "y must be finite"),
        ({"y": np.ones((0, 4))}, "empty batch"),
        ({"cv": 1}, "at least 2 folds"),
        ({"cv": "sure"}, "gi.SURE"),
        ({"cv": (np.eye(4), np.ones(4))}, "gi.Holdout"),
        ({"cv": gi.Holdout(np.eye(3), np.ones(3))}, r"Holdout, X gives θ the shape \(3,\)"),
        ({"cv": gi.Holdout(np.eye(4), np.ones(3))}, "Holdout, y must have shape"),
        ({"trials": 0}, "trials must be at least 1"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"lr": 0}, "lr must be positive"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gi.tune(**{"layer": gi.Dantzig(gi.L1()), "X": np.eye(4), "y": np.ones(4)} | change)
