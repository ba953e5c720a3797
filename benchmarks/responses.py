"""`gi.AltEst` beside the same loop on cvxpylayers, and response matrices from public data."""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchgeo_inv as gi
from benchmarks.generic_layer import ROUTES
from benchmarks.measure import SEEDS, duration, header, in_child, megabytes, row, timed
from benchmarks.reproduce_altest import P, draw
from torchgeo_inv.programs import Point, Program
from torchgeo_inv.solvers import Solver

N, M = 60, 10


class _Generic(Solver):
    """The θ step, forward and backward, in cvxpylayers."""

    exact = False

    def __init__(self, route: str) -> None:
        import cvxpy as cp
        from cvxpylayers.torch import CvxpyLayer

        super().__init__()
        X, b, lam = cp.Parameter((N * M, P)), cp.Parameter(P), cp.Parameter(nonneg=True)
        theta, fitted, left = cp.Variable(P), cp.Variable(N * M), cp.Variable(P)
        rules = [fitted == X @ theta, left == b - X.T @ fitted / (N * M), left <= lam, -left <= lam]
        problem = cp.Problem(cp.Minimize(cp.norm1(theta)), rules)
        self.layer = CvxpyLayer(
            problem, [X, b, lam], [theta], solver=route, solver_args=ROUTES[route]
        )

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        theta = self.layer(program.gram.design.dense(program.b), program.b[0], program.lam[0])[0]
        theta = (theta * (theta.abs() > 1e-4))[None]
        return Point(theta, theta.detach(), torch.zeros(1, dtype=torch.long))


def _step(seed: int, solver: Solver | None = None) -> Any:
    X, Y = (v.requires_grad_() for v in draw(N, M, seed))
    layer = gi.AltEst(gi.L1(), learn_gamma=True, solver=solver)

    def step(rounds: int = 5) -> torch.Tensor:
        layer.rounds = rounds
        theta = layer(X, Y)
        theta.square().sum().backward()
        return theta.detach()

    return step


def _peer(route: str) -> Iterator[Any]:
    step = _step(SEEDS[0], _Generic(route))
    yield None
    yield step(rounds=1).numpy()  # A first call also sets up the solver.
    start = time.perf_counter()
    theta = step()
    yield time.perf_counter() - start, theta.numpy()


def loop_rows() -> None:
    """Both sides run the same Σ steps and calibration; only the θ step differs."""
    runs = [timed(_step(seed)) for seed in SEEDS]
    ours, best = sum(seconds for seconds, _ in runs) / len(runs), (400.0, None, "both stopped")
    for route in ROUTES:
        results = in_child(_peer, route, limit=best[0])
        if len(results) == 2:
            best = (*results[1], route)
    title = f"Five rounds at m = {M}, n = {N}, p = {P}, forward + backward"
    header(title, "ours", "cvxpylayers", "θ differs by", "ratio", "target")
    difference = "" if best[1] is None else f"{np.abs(best[1] - runs[0][1].numpy()).max():.0e}"
    row(
        duration(ours),
        f"{duration(best[0])} ({best[2]})",
        difference,
        f"{best[0] / ours:.0f}×",
        "100×",
    )


class _EachResponse:
    def __init__(self, X: Any, Y: Any) -> None:
        from sklearn.linear_model import LassoCV

        self.models = [LassoCV().fit(X, y) for y in Y.T]

    def predict(self, X: Any) -> Any:
        return np.column_stack([model.predict(X) for model in self.models])


def _yeast_memory(folder: Path) -> Iterator[Any]:
    data = np.load(folder / "yeast.npz")
    X, Y = (torch.tensor(data[key] - data[key].mean(0), requires_grad=True) for key in "XY")
    yield None
    calls = {
        "`gi.AltEst`, forward + backward": lambda: (
            gi.AltEst(gi.L1(ndim=2))(gi.SharedDesign(X), Y).sum().backward()
        ),
        "`gi.fit`": partial(gi.fit, X, Y),
        "`gi.infer`": partial(gi.infer, X, Y),
    }
    for name, call in calls.items():
        yield name, duration(timed(call)[0]), f"{megabytes('VmHWM'):.0f} MB"


def real_rows(folder: Path) -> None:
    """Yeast over random splits that hold out a quarter; stock04 as a VAR(1), split in time."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import MultiTaskLassoCV

    warnings.simplefilter("ignore", ConvergenceWarning)
    yeast, stock = (
        np.load(folder / "yeast.npz"),
        np.loadtxt(folder / "stock04.csv", delimiter=",", skiprows=1),
    )
    splits = [
        np.split(np.random.default_rng(SEEDS[0] + k).permutation(542), [407]) for k in range(5)
    ]
    tasks = [
        (yeast["X"], yeast["Y"], splits),
        (stock[:-1], stock[1:], [(range(25), range(25, 51))]),
    ]
    fitters = {
        "`gi.fit`": gi.fit,
        '`gi.fit`, `noise="independent"`': partial(gi.fit, noise="independent"),
        "`gi.fit`, rows": lambda X, Y: gi.fit(X, Y, gi.GroupL2(Y.shape[1], ndim=2)),
        "`gi.fit`, low rank": partial(gi.fit, norm=gi.Nuclear()),
        "`LassoCV` for each response": _EachResponse,
        "`MultiTaskLassoCV`": lambda X, Y: MultiTaskLassoCV().fit(X, Y),
    }
    header("Held-out squared error and time of a fit", "method", "yeast", "stock04")
    for name, fitter in fitters.items():
        cells = []
        for X, Y, pairs in tasks:
            fitter(X[:20, :5], Y[:20])
            start = time.perf_counter()
            errors = [np.mean((fitter(X[a], Y[a]).predict(X[b]) - Y[b]) ** 2) for a, b in pairs]
            cells.append(
                f"{np.mean(errors):.4g} ({duration((time.perf_counter() - start) / len(pairs))})"
            )
        row(name, *cells)
    header("All of yeast: 1,908 coefficients", "call", "time", "peak memory of the process so far")
    for cells in in_child(_yeast_memory, folder, limit=300):
        row(*cells)
