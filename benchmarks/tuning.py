"""`gi.tune` beside grids, and a training step of the digits example beside `gi.Conic`."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

import torchgeo_inv as gi
from benchmarks.cases import NORMS, SIGMA, Case
from benchmarks.layers import NUCLEAR, SPARSE
from benchmarks.measure import SEEDS, duration, header, in_child, megabytes, row, timed
from torchgeo_inv.solvers import Solver
from torchgeo_inv.solvers.dispatch import default_solver

PROBLEMS = range(SEEDS[0], SEEDS[0] + 20)
# Name, problem, and the decades below λ_max that the grid spans, so that it holds the minimum.
CASES = [
    ("ℓ1", SPARSE, 3),
    ("ℓ1, AR(0.9)", replace(SPARSE, correlation=0.9), 3),
    ("nuclear", NUCLEAR, 4),
]


class Counted(Solver):
    """The default solver, which counts the programs that it solves, batch items included."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def forward(self, program: Any, tol: float, start: Any) -> Any:
        self.count += len(program.b)
        return default_solver(program, tol)(program, tol, start)


def fits(layer: Any, X: Tensor, y: Tensor, least: float) -> Callable[[float], Tensor]:
    """θ at any λ from `least` up: from the exact path for ℓ1, and by warm solves otherwise."""
    if isinstance(layer.norm, gi.L1):
        return layer.path(X, y, least).at
    last = [None]

    def at(lam: float) -> Tensor:
        last[0] = layer.solve(X, y, lam, start=last[0])
        return last[0].theta

    return at


def grid(layer: Any, X: Tensor, y: Tensor, decades: int) -> list[float]:
    """100 values of λ, falling from λ_max."""
    return (float(layer.lam_max(X, y)) * np.logspace(0, -decades, 100)).tolist()


def held_out(case: Case, decades: int, seed: int, folds: int) -> tuple[float, float, float]:
    """The excess of the tuned loss and of Brent's over the grid's least, and the solves a fold."""
    n = case.n
    data = replace(case, n=n if folds > 1 else 2 * n).draw(seed)
    X, y, layer = data.X, data.y, gi.Dantzig(NORMS[case.kind])
    labels = torch.arange(n) % folds
    test = torch.arange(n).view(-1, folds).T if folds > 1 else torch.arange(n, 2 * n)[None]
    train = torch.stack([torch.arange(n)[~torch.isin(torch.arange(n), rows)] for rows in test])
    cv = labels if folds > 1 else gi.Holdout(X[n:], y[n:])
    tuned = gi.tune(gi.Dantzig(layer.norm, solver=Counted()), X[:n], y[:n], cv, progress=False)
    lams, found = grid(layer, X[:n], y[:n], decades), float(tuned.lam)
    theta, held = fits(layer, X[train], y[train], min(lams[-1], found)), X[test].flatten(2)

    def loss(lam: float) -> float:
        return float(((held @ theta(lam).flatten(1)[..., None])[..., 0] - y[test]).square().mean())

    least = min(map(loss, lams))
    ends = np.log([lams[-1], lams[0]])
    brent = minimize_scalar(lambda t: loss(np.exp(t)), bounds=ends, options={"maxiter": 12})
    return loss(found) / least - 1, brent.fun / least - 1, tuned.layer.solver.count / folds


def _within(excess: tuple[float, ...]) -> str:
    return f"{sum(e <= 0.02 for e in excess)} of {len(excess)}"


def grid_rows(folds: int, seeds: range = PROBLEMS) -> None:
    """On a validation set if `folds` is 1. The target is 18 of 20, with 12 solves a fold."""
    columns = "within 2%", "median excess", "worst", "most solves a fold", "Brent within 2%"
    loss = f"{folds} folds" if folds > 1 else "a validation set"
    header(f"λ for Dantzig by {loss}, against the best of a 100-point grid", "case", *columns)
    for name, case, decades in CASES:
        runs = (held_out(case, decades, seed, folds) for seed in seeds)
        ours, brent, solves = zip(*runs, strict=True)
        sizes = f"{statistics.median(ours):+.2%}", f"{max(ours):+.2%}", f"{max(solves):g}"
        row(name, _within(ours), *sizes, _within(brent))


def stein(case: Case, decades: int, seed: int) -> tuple[float, float]:
    """SURE's excess over its least on the grid, and ‖X(θ̂ − θ)‖² over that at the grid's choice."""
    data = case.draw(seed)
    X, y, layer = data.X, data.y, gi.Penalized(NORMS[case.kind])
    found = float(gi.tune(layer, X, y, gi.SURE(SIGMA), progress=False).lam)
    lams = grid(layer, X, y, decades)
    thetas = map(fits(layer, X, y, min(lams[-1], found)), [*lams, found])
    scores, design = [], X.flatten(1)
    for lam, theta in zip([*lams, found], thetas, strict=True):
        fitted = design @ theta.flatten()
        df = theta.count_nonzero() if case.kind == "l1" else _nuclear_df(X, y, theta, lam)
        error = (fitted - design @ data.truth.flatten()).square().sum()
        scores.append((float((y - fitted).square().sum() + 2 * SIGMA**2 * df), float(error)))
    (sure, error), (least, its_error) = scores[-1], min(scores[:-1])
    return sure / least - 1, error / its_error


def _nuclear_df(X: Tensor, y: Tensor, theta: Tensor, lam: float) -> Tensor:
    """The exact trace, from θ = prox(θ + Xᵀ(y − Xθ)/n) and the Jacobian J of that prox."""
    design, n, side = X.flatten(1), len(y), len(theta)
    U, s, Vh = torch.linalg.svd(
        theta + ((y - design @ theta.flatten()) @ design / n).view_as(theta)
    )
    kept = (s - lam).clamp(min=0)
    # J acts on the symmetric and skew parts of UᵀEV by divided differences.
    minus = ((kept[:, None] - kept) / (s[:, None] - s)).where(s[:, None] != s, (s > lam).double())
    plus = (kept[:, None] + kept) / (s[:, None] + s)
    units = torch.eye(side**2, dtype=X.dtype).view(-1, side, side)
    J = ((minus * (units + units.mT) + plus * (units - units.mT)) / 2).flatten(1)
    turned = (U.T @ X @ Vh.T).flatten(1)
    moved = J @ turned.T @ turned / n
    return torch.linalg.solve(units.flatten(1) - J + moved, moved).trace()


def sure_rows(seeds: range = PROBLEMS) -> None:
    """The grid's SURE has the exact df: the support's size, or the trace of the whole Jacobian."""
    columns = "within 2%", "median excess", "worst", "median ratio of true errors"
    header("λ for Penalized by SURE, against the least SURE on the grid", "case", *columns)
    for name, case, decades in CASES:
        excess, ratio = zip(*(stein(case, decades, seed) for seed in seeds), strict=True)
        sizes = f"{statistics.median(excess):+.2%}", f"{max(excess):+.2%}"
        row(name, _within(excess), *sizes, f"{statistics.median(ratio):.2f}")


def shared_tasks(seed: int, count: int) -> tuple[Tensor, Tensor]:
    """X, 200 × 500, and two sets of tasks. Nine in ten of their non-zeros lie in 50 features."""
    rng = np.random.default_rng(seed)
    chance = rng.permutation(np.repeat([0.9 / 50, 0.1 / 450], [50, 450]))

    def truth(rng: np.random.Generator) -> Any:
        theta = np.zeros(500)
        theta[rng.choice(500, 10, replace=False, p=chance)] = rng.choice([-1, 1], 10)
        return theta

    data = Case("l1", 200, truth, responses=2 * count).draw(seed)
    return data.X, data.y.view(2, count, -1)


def _weighted(X: Tensor, y: Tensor, steps: int, solver: Solver | None = None) -> Any:
    layer = gi.Penalized(gi.L1(torch.ones(500), learn_weights=True), solver=solver)
    held = gi.Holdout(X[100:], y[:, 100:])
    return gi.tune(layer, X[:100], y[:, :100], held, steps=steps, progress=False).layer


def weight_rows(seeds: tuple[int, ...] = SEEDS) -> None:
    """The single λ is the best on the new tasks themselves; the weights have not seen them."""
    header("500 weights from 64 tasks: error on 64 new tasks", "seed", "weights", "best single λ")
    for seed in seeds:
        X, (old, new) = shared_tasks(seed, 64)
        plain = gi.Penalized(gi.L1())
        thetas = [_weighted(X, old, 50)(X[:100], new[:, :100]).detach()]
        thetas += map(plain.path(X[:100], new[:, :100], 2e-3).at, np.geomspace(2e-3, 2, 100))
        ours, *others = ((theta @ X[100:].T - new[:, 100:]).square().mean() for theta in thetas)
        row(str(seed), f"{ours:.3f}", f"{min(others):.3f}")


def _memory() -> Iterator[Any]:
    sizes = []
    solver = Counted()
    solver.register_forward_hook(lambda *_: sizes.append(megabytes("VmRSS")))
    X, (y, _) = shared_tasks(SEEDS[0], 16)
    yield None
    _weighted(X, y, 200, solver)
    yield sizes[-200:]


def memory_row() -> None:
    """Resident memory, read in each step's solve, in a fresh process."""
    sizes = in_child(_memory, limit=600)[0]
    steps = [1, 20, 100, 200]
    header("Memory while learning 500 weights", *(f"step {step}" for step in steps))
    row(*(f"{sizes[step - 1]:.0f} MB" for step in steps))


def digits_rows() -> None:
    """One batch of the example, forward and backward. `gi.Conic` compiles before it is timed."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    import learned_measurements as example

    train, _ = example.digits()
    atoms, matrix = example.prototypes(train), example.principal(train)

    def step(camera: Any, size: int = example.BATCH) -> Tensor:
        camera.zero_grad()
        example.error(camera, train[:size]).backward()
        return camera.matrix.grad

    columns = "ours", "gi.Conic", "gradients differ by", "ratio", "target"
    header("A training step of the digits example", "step", *columns)
    for name, camera, target in [
        ("the first", example.Camera(matrix, atoms), "100×"),
        ("the last", example.trained(example.Camera(matrix, atoms), train), "100×"),
        ("the first, with 10 measurements", example.Camera(matrix[:10], atoms), ""),
    ]:
        ours, gradient = timed(partial(step, camera))
        camera.decoder.solver = gi.Conic()
        step(camera, 2)
        start = time.perf_counter()
        differ = f"{(step(camera) - gradient).norm() / gradient.norm():.0e}"
        theirs = time.perf_counter() - start
        row(name, duration(ours), duration(theirs), differ, f"{theirs / ours:.0f}×", target)


def fold_rows() -> None:
    """The table on five folds."""
    grid_rows(5)


def rows() -> None:
    """The tables of `gi.tune`, but for the slow one on folds."""
    grid_rows(1)
    sure_rows()
    weight_rows()
    memory_row()
