"""`Penalized` and `gi.fit` beside compiled solvers of the same programs, at the same accuracy."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from celer import celer_path
from sklearn.linear_model import Lasso, LassoCV, lars_path, lasso_path
from spgl1 import spg_bp
from statsmodels.api import OLS, add_constant

import torchgeo_inv as gi
from benchmarks.cases import SIGMA, Case, for_spgl1, sparse
from benchmarks.measure import duration, header, row, seconds_of, timed
from torchgeo_inv.programs import PenalizedProgram, Problem

_SEED = 8101
_GROUP = 4
_TOLS = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12)

type Peer = Callable[[Any, Any, float, float], Any]
"""From X, y, λ and a tolerance to θ."""


def _celer(X: Any, y: Any, lam: float, tol: float) -> Any:
    return celer_path(X, y, "lasso", alphas=[lam], tol=tol, max_iter=100)[1][:, 0]


def _celer_groups(X: Any, y: Any, lam: float, tol: float) -> Any:
    options = {"alphas": [lam], "tol": tol, "max_iter": 100, "groups": _GROUP}
    return celer_path(X, y, "grouplasso", **options)[1][:, 0]


def _scikit(X: Any, y: Any, lam: float, tol: float) -> Any:
    return lasso_path(X, y, alphas=[lam], tol=tol, max_iter=100_000, copy_X=False)[1][:, 0]


def designs(folder: Path, block: int, seed: int) -> Iterator[tuple[str, Any, Any, float]]:
    """A name, X, y and a factor on the calibrated λ."""
    for name, n, p, correlation, factor in [
        ("20 × 36", 20, 36, 0.0, 1.0),
        ("200 × 400", 200, 400, 0.0, 1.0),
        ("200 × 400, λ/20", 200, 400, 0.0, 0.05),
        ("200 × 400, AR(0.95)", 200, 400, 0.95, 1.0),
        ("200 × 400, AR(0.95), λ/20", 200, 400, 0.95, 0.05),
        ("500 × 2000", 500, 2000, 0.0, 1.0),
        ("2000 × 4000", 2000, 4000, 0.0, 1.0),
        ("2000 × 4000, λ/5", 2000, 4000, 0.0, 0.2),
        ("20,000 × 100", 20_000, 100, 0.0, 1.0),
    ]:
        count = max(1, min(n, 2 * p) // 20 // block)
        drawn = Case("l1", n, sparse(p, count, block), correlation).draw(seed)
        yield name, drawn.X.numpy(), drawn.y.numpy(), factor
    rng = np.random.default_rng(seed)
    X = scipy.sparse.random_array((5000, 20_000), density=0.004, rng=rng, data_sampler=rng.normal)
    X = scipy.sparse.csc_matrix(X * 250**0.5)
    signal = X @ sparse(20_000, 100 // block, block)(rng)
    yield "5000 × 20,000, 0.4% stored", X, signal + SIGMA * rng.normal(size=5000), 1.0
    for name in ("eyedata", "riboflavin") if folder.is_dir() else ():
        data = np.load(folder / f"{name}.npz")
        X, y = data["X"].astype(float), data["y"].astype(float).ravel()
        X, y = (X - X.mean(0)) / X.std(0), (y - y.mean()) / y.std()
        yield name, X, y, 0.3


def _tall() -> Iterator[tuple[str, Any, Any, float]]:
    """As `designs`, with more rows than columns."""
    sizes = [(100, 10, 0), (1000, 300, 0), (1000, 300, 0.9), (2000, 1000, 0), (200_000, 20, 0)]
    for n, p, correlation in sizes:
        drawn = Case("l1", n, sparse(p, 2 + p // 20), correlation).draw(_SEED)
        name = f"{n:{',' * (n > 9999)}} × {p}" + f", AR({correlation})" * bool(correlation)
        yield name, drawn.X.numpy(), drawn.y.numpy(), 1.0


def _tall_sparse() -> tuple[str, Any, Any, float]:
    rng = np.random.default_rng(_SEED)
    X = scipy.sparse.random_array((50_000, 500), density=0.01, rng=rng, data_sampler=rng.normal)
    y = X @ sparse(500, 25)(rng) + SIGMA * rng.normal(size=50_000)
    return "50,000 × 500, 1% stored", scipy.sparse.csc_matrix(X), y, 1.0


def _spectra() -> Iterator[tuple[str, Any, Any, float]]:
    """Mixtures of 12 broad peaks, with a little noise, and the amount of one of them."""
    rng = np.random.default_rng(_SEED)
    for n, p in ((60, 400), (300, 700)):
        centres, amounts = rng.random((12, 1)), rng.random((n, 12))
        X = amounts @ np.exp(-(((np.linspace(0, 1, p) - centres) / 0.1) ** 2))
        X, y = rng.normal(X, 1e-3), rng.normal(amounts[:, 0], 0.02)
        yield f"{n} × {p}, spectra", X, y, 1.0


def _calls(n: int, p: int) -> Iterator[tuple[str, Callable[[], Any], str, Callable[[], Any]]]:
    """The name of a call of ours and the call, and then a peer's."""
    drawn = Case("l1", n, sparse(p, n // 8)).draw(_SEED)
    X, y, lam = drawn.X.numpy(), drawn.y.numpy(), float(drawn.lam)
    clean = X @ sparse(p, n // 8)(np.random.default_rng(_SEED))
    layer, low = gi.Penalized(gi.L1()), lam / 100
    lars = partial(lars_path, X, y, method="lasso", max_iter=10**5)
    pursuit = partial(spg_bp, for_spgl1(X), clean, opt_tol=1e-6, bp_tol=1e-8)
    yield (
        "`Dantzig` at λ = 0, no noise",
        partial(gi.Dantzig(gi.L1(), 0), X, clean),
        "spgl1",
        pursuit,
    )
    yield "`Penalized` at λ/100", partial(layer, X, y, low), "LARS", partial(lars, alpha_min=low)
    yield "`Penalized.path`", partial(layer.path, X, y, lam), "LARS", partial(lars, alpha_min=lam)
    fixed = partial(Lasso(lam, tol=1e-6).fit, X, y)
    yield "`gi.fit` at one λ", partial(gi.fit, X, y, lam=lam), "`Lasso`", fixed
    yield "the same, and its σ", lambda: gi.fit(X, y, lam=lam).sigma, "`Lasso`", fixed
    tuned = partial(gi.tune, layer, X, y, progress=False)
    yield "`gi.tune`", tuned, "`LassoCV`", partial(LassoCV(fit_intercept=False).fit, X, y)


def _rested(function: Callable[..., Any], *data: Any) -> float:
    """The other library's threads spin for a while after its last call."""
    time.sleep(0.25)
    return seconds_of(partial(function, *data), 0.3)


def _fastest(
    peers: dict[str, Peer], norm: gi.Norm, X: Any, y: Any, lam: float
) -> tuple[float, str]:
    """The quickest peer, each at the loosest of its tolerances that meets our certificate."""
    program = Problem.checked(norm, X, y).program(PenalizedProgram, torch.tensor(lam).double())
    X = X if scipy.sparse.issparse(X) else np.asfortranarray(X)
    times = []
    for name, peer in peers.items():
        for tol in _TOLS:
            theta = torch.from_numpy(peer(X, y, lam, tol))[None]
            if program.certify(theta, program.b - program.gram(theta)).error <= 1e-6:
                break
        times.append((timed(partial(peer, X, y, lam, tol), 0.3)[0], name))
    return min(times)


def _row(name: str, ours: float, theirs: float, peer: str) -> None:
    row(name, duration(ours), f"{duration(theirs)} ({peer})", f"{ours / theirs:.2g}")


def rows(folder: Path) -> None:
    """Print the tables."""
    warnings.simplefilter("ignore")
    families: list[tuple[str, gi.Norm, int, dict[str, Peer]]] = [
        ("Lasso", gi.L1(), 1, {"celer": _celer, "scikit-learn": _scikit}),
        ("Group Lasso", gi.GroupL2(_GROUP), _GROUP, {"celer": _celer_groups}),
    ]
    for title, norm, block, peers in families:
        header(f"{title}, forward", "design", "`Penalized`", "fastest peer", "ours over it")
        for name, X, y, factor in designs(folder, block, _SEED):
            calibrated = gi.Penalized(norm, gi.Calibrated(SIGMA)).solve(X, 0 * y).lam
            lam = factor * float(calibrated)
            ours = timed(partial(gi.Penalized(norm, lam), X, y), 0.3)[0]
            _row(name, ours, *_fastest(peers, norm, X, y, lam))
    header("Five-fold cross-validation", "design", "`gi.fit`", "peer", "ours over it")
    for name, X, y, _ in chain(designs(folder, 1, _SEED), _spectra(), _tall(), [_tall_sparse()]):
        if "λ" not in name:
            _row(name, _rested(gi.fit, X, y), _rested(LassoCV().fit, X, y), "`LassoCV`")
    header("Intervals by least squares", "design", "`gi.infer`", "peer", "ours over it")
    for name, X, y, _ in _tall():
        ours = _rested(lambda X, y: gi.infer(X, y).conf_int(), X, y)
        theirs = _rested(lambda X, y: OLS(y, add_constant(X)).fit().conf_int(), X, y)
        _row(name, ours, theirs, "statsmodels")
    header("Other calls", "call", "ours", "peer", "ours over it")
    for n, p in ((200, 400), (500, 2000)):
        for name, call, peer, rival in _calls(n, p):
            _row(f"{name}, {n} × {p}", _rested(call), _rested(rival), peer)
    for n, p in ((8, 12), (50, 110), (200, 400)):
        drawn = Case("l1", n, sparse(p, n // 8)).draw(_SEED)
        X, y, lam = drawn.X.numpy(), drawn.y.numpy(), float(drawn.lam) / 1000
        lars = partial(lars_path, X, y, method="lasso", alpha_min=lam, max_iter=10**5)
        ours = _rested(gi.Penalized(gi.L1(), lam), X, y)
        _row(f"`Penalized` at λ/1000, {n} × {p}", ours, _rested(lars), "LARS")
