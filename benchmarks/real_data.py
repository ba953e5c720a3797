"""Held-out error of `gi.fit` on public data sets, beside the usual tools."""

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchgeo_inv as gi
from benchmarks.measure import SEEDS, duration, header, row

_SPLITS = 30
_FITTERS = {
    "`gi.fit`": gi.fit,
    "`gi.fit`, Dantzig": lambda X, y: gi.fit(X, y, program="dantzig"),
    "`LassoCV`": lambda X, y: LassoCV().fit(X, y),
    "`LassoCV`, standardised": lambda X, y: make_pipeline(StandardScaler(), LassoCV()).fit(X, y),
}


def regression_rows(folder: Path) -> None:
    """Mean squared error over random splits that hold out a quarter of the rows."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    header(f"Held-out squared error and time of a fit, over {_SPLITS} splits", "data", *_FITTERS)
    ratios = []
    for name in ("riboflavin", "eyedata"):
        data = np.load(folder / f"{name}.npz")
        X, y, runs = data["X"], data["y"].ravel(), []
        for split in range(_SPLITS):
            order = np.random.default_rng(SEEDS[0] + split).permutation(len(y))
            test, train = np.split(order, [len(y) // 4])
            for fitter in _FITTERS.values():
                start = time.perf_counter()
                model = fitter(X[train], y[train])
                seconds = time.perf_counter() - start
                runs.append((np.mean((model.predict(X[test]) - y[test]) ** 2), seconds))
        means = np.reshape(runs, (_SPLITS, -1, 2)).mean(0)
        ratios.append(means[:2, :1] / means[2:, 0])
        row(name, *(f"{error:.4g} ({duration(seconds)})" for error, seconds in means))
    overall = np.exp(np.log(ratios).mean(0))
    for name, against in zip(_FITTERS, overall, strict=False):
        row(f"{name} over it, geometric mean (target 1.05)", "", "", *(f"{r:.3f}" for r in against))


def _soft_impute(Y: Any, thresholds: Any) -> list[Any]:
    """Mazumder, Hastie and Tibshirani's iteration, on centred data, at each threshold in turn."""
    mean, holes, fit, fits = np.nanmean(Y), np.isnan(Y), np.zeros_like(Y), []
    for threshold in thresholds:
        for _ in range(5000):
            U, values, Vt = np.linalg.svd(np.where(holes, fit, Y - mean), full_matrices=False)
            fit, previous = U * np.maximum(values - threshold, 0) @ Vt, fit
            if np.linalg.norm(fit - previous) <= 1e-6 * np.linalg.norm(fit):
                break
        fits.append(fit + mean)
    return fits


def _tuned_soft_impute(Y: Any, rng: np.random.Generator) -> Any:
    """With its threshold chosen on a fifth of the observed entries."""
    thresholds = np.linalg.norm(np.nan_to_num(Y - np.nanmean(Y)), 2) * np.geomspace(1, 1e-4, 25)
    held = ~np.isnan(Y) & (rng.random(Y.shape) < 0.2)
    fits = _soft_impute(np.where(held, np.nan, Y), thresholds)
    best = np.argmin([np.mean((fit - Y)[held] ** 2) for fit in fits])
    return _soft_impute(Y, thresholds[: best + 1])[-1]


def completion_rows(folder: Path) -> None:
    """Root mean squared error on the hidden half of the volcano's heights."""
    truth = np.loadtxt(folder / "volcano.csv", delimiter=",")

    def ours(Y: Any, rng: np.random.Generator) -> Any:
        fit = gi.fit(Y, norm=gi.Nuclear())
        return fit.coef + fit.intercept

    header("Volcano with half its entries hidden, over 3 masks", "method", "error (m)", "time")
    for name, method in (("`gi.fit`", ours), ("tuned soft-impute", _tuned_soft_impute)):
        start, errors = time.perf_counter(), []
        for rng in map(np.random.default_rng, SEEDS):
            hidden = rng.random(truth.shape) < 0.5
            completed = method(np.where(hidden, np.nan, truth), rng)
            errors.append(np.mean((completed - truth)[hidden] ** 2) ** 0.5)
        row(name, f"{np.mean(errors):.3f}", duration((time.perf_counter() - start) / len(SEEDS)))
