"""The ℓ1 layers beside solvers that do nothing else: celer, pyprimal and HiGHS."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import linprog

import torchgeo_inv as gi
from benchmarks.cases import Case, Instance, sparse
from benchmarks.measure import SEEDS, duration, header, in_child, megabytes, row, timed

MEDIUM = Case("l1", 500, sparse(2000, 25))
HUGE = Case("l1", 2000, sparse(100_000, 50))
_LIMIT = 60.0


def _celer(instance: Instance) -> float:
    """Through celer's function and not its estimator, on data already in the order it wants."""
    from celer import celer_path

    X, y = np.asfortranarray(instance.X.numpy()), instance.y.numpy()
    return timed(lambda: celer_path(X, y, "lasso", alphas=[float(instance.lam)], tol=1e-6))[0]


def _pyprimal(X: Any, y: Any, lam: float) -> Iterator[Any]:
    from pyprimal import dantzig_solver

    yield None
    start = time.perf_counter()
    dantzig_solver(X, y, max_it=200, lambda_threshold=lam * len(y))
    yield time.perf_counter() - start


def _highs(X: Any, y: Any, lam: float) -> Iterator[Any]:
    """With a residual variable, which keeps the matrix at n × p blocks."""
    n, p = X.shape
    eye = scipy.sparse.eye_array
    matrix = scipy.sparse.block_array([[X, -X, eye(n), None], [None, None, X.T / n, -eye(p)]])
    bounds = [(0, None)] * 2 * p + [(None, None)] * n + [(-lam, lam)] * p
    cost, right = np.r_[np.ones(2 * p), np.zeros(n + p)], np.r_[y, np.zeros(p)]
    yield None
    start = time.perf_counter()
    assert linprog(cost, A_eq=matrix.tocsc(), b_eq=right, bounds=bounds).success
    yield time.perf_counter() - start


def _huge() -> Iterator[Any]:
    instance = HUGE.draw(SEEDS[0])
    yield None
    before = megabytes("VmRSS")
    seconds, _ = timed(partial(instance.step, gi.Dantzig(gi.L1()), design=False), budget=3)
    extra = megabytes("VmHWM") - before
    yield seconds, extra, instance.X.nbytes / 1e6, _celer(instance)


def rows() -> None:
    """Print the table."""
    header("ℓ1 beside specialised solvers", "case", "ours", "peer", "ratio", "target")
    instances = [MEDIUM.draw(seed) for seed in SEEDS]

    def forward(layer: gi.Dantzig | gi.Penalized, instances: list[Instance]) -> float:
        return float(np.mean([timed(partial(layer, i.X, i.y, i.lam))[0] for i in instances]))

    def beside_celer(name: str, ours: float, theirs: float, target: str) -> None:
        ratio = f"{ours / theirs:.2f}× its time"
        row(name, duration(ours), f"celer's Lasso {duration(theirs)}", ratio, target)

    first, name = instances[0], "500 × 2000, `Dantzig`, forward"
    data = first.X.numpy(), first.y.numpy(), float(first.lam)
    ours = forward(gi.Dantzig(gi.L1()), [first])
    for peer, work in (("pyprimal", _pyprimal), ("HiGHS", _highs)):
        finished = in_child(work, *data, limit=_LIMIT)
        theirs, more = (finished[0], "") if finished else (_LIMIT, "over ")
        ratio = f"{more}{theirs / ours:,.0f}× faster"
        row(name, duration(ours), f"{peer} {more}{duration(theirs)}", ratio, "100×")
    celer = float(np.mean([_celer(instance) for instance in instances]))
    beside_celer(name, forward(gi.Dantzig(gi.L1()), instances), celer, "at most 4×")
    lasso = forward(gi.Penalized(gi.L1()), instances)
    beside_celer("500 × 2000, `Penalized`, forward", lasso, celer, "none")
    ((ours, extra, size, celer),) = in_child(_huge, limit=600)
    name = "2000 × 100,000, `Dantzig`, forward + backward in y and λ"
    beside_celer(name, ours, celer, "at most 2×")
    row(
        "its extra memory",
        f"{extra:.0f} MB",
        f"X is {size:.0f} MB",
        f"{extra / size:.2f}",
        "below 1",
    )
