"""Every norm and entry point, from tiny to large and from easy to hard, beside a floor.

The floor is one thin SVD of X: what a single least-squares fit costs by a stable method.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchgeo_inv as gi
from benchmarks.cases import SIGMA, Case, low_rank, orthogonal, sparse
from benchmarks.measure import duration, header, row, seconds_of

_SEED = 7001
_SIDES = 6, 20, 64


@cache
def _families(side: int) -> dict[str, tuple[gi.Norm, Any, int]]:
    """Each norm with a signal of side² entries, and the rows that recover it."""
    p, few = side**2, max(1, side // 2)
    rng = np.random.default_rng(_SEED)
    atoms = np.linalg.qr(rng.normal(size=(p, p)))[0]
    windows = [list(range(j, min(p, j + 6))) for j in range(0, p - 2, 4)]
    spikes = sparse(p, few)
    return {
        "sparse": (gi.L1(), spikes, p // 2),
        "groups": (gi.GroupL2(4), sparse(p, 1 + few // 4, 4), p // 2),
        "overlapping groups": (gi.GroupL2(windows), sparse(p, 1 + few // 4, 4), p // 2),
        "k-support": (gi.KSupport(min(5, few)), spikes, p // 2),
        "dictionary": (gi.Dictionary(atoms), lambda rng: spikes(rng) @ atoms, p // 2),
        "low rank": (gi.Nuclear(), low_rank(side, 1 + side // 20), 2 * p // 3),
        "sparse plus low rank": (
            gi.SparsePlusLowRank(),
            lambda rng: low_rank(side, 1)(rng) + 5 * spikes(rng).reshape(side, side),
            2 * p // 3,
        ),
        "signs": (gi.LInf(), sparse(p, p), 4 * p // 5),
        "orthogonal": (gi.Spectral(), orthogonal(side), 9 * p // 10),
        "permutation": (gi.Birkhoff(), lambda rng: rng.permutation(np.eye(side)), p // 2),
    }


def _data(truth: Any, n: int, correlation: float = 0.0) -> tuple[Tensor, Tensor]:
    drawn = Case("l1", n, truth, correlation).draw(_SEED)
    return drawn.X, drawn.y


def _step(layer: Callable[..., Tensor], X: Tensor, y: Tensor, lam: Tensor) -> None:
    layer(X, y.detach().requires_grad_(), lam).square().sum().backward()


@cache
def _floor(n: int, p: int) -> float:
    return seconds_of(partial(torch.linalg.svd, torch.randn(n, p, dtype=torch.float64), False))


def _cell(call: Callable[[], Any], X: Tensor) -> str:
    floor = _floor(*X.flatten(1).shape)
    try:
        seconds = seconds_of(call)
    except gi.ConvergenceError:
        return "not solved"
    ratio = seconds / floor
    return (
        f"{duration(seconds)} ({ratio:.2g})"
        if ratio < 99
        else f"{duration(seconds)} ({ratio:,.0f})"
    )


def _conditions(name: str, folder: Path) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """X, y and a factor on the calibrated λ, in the order of `_COLUMNS`."""
    for side in _SIDES:
        _, truth, n = _families(side)[name]
        yield *_data(truth, n), 1.0
    _, truth, n = _families(20)[name]
    X, y = _data(truth, n)
    yield X.float(), y.float(), 1.0
    yield X, y, 0.05
    yield *_data(truth, 20 * n), 1.0
    yield *_data(truth, n, 0.95), 1.0
    yield X, y, torch.logspace(-1, 1, 16, dtype=torch.float64)
    if folder.is_dir():
        genes = torch.tensor(np.load(folder / "riboflavin.npz")["X"][:, :400])
        genes = ((genes - genes.mean(0)) / genes.std(0)).view(-1, *X.shape[1:])
        yield genes, _measure(genes, truth, np.random.default_rng(_SEED)), 1.0


_COLUMNS = (
    "p = 36",
    "p = 400",
    "p = 4,096",
    "float32",
    "λ/20",
    "20 times n",
    "AR(0.95)",
    "16 λ in a batch",
    "riboflavin",
)


def _operators(side: int) -> Iterator[tuple[str, gi.Norm, Any, Tensor, Tensor]]:
    """A name, a norm, an operator with side² columns, y, and a dense matrix of its size."""
    rng, p = np.random.default_rng(_SEED), side**2
    for name in ("sparse", "groups", "low rank"):
        norm, truth, n = _families(side)[name]
        X, y = _data(truth, n)
        rows = X.flatten(1)
        free = gi.LinearMap(
            lambda theta, rows=rows: theta.flatten(1) @ rows.T,
            lambda r, X=X: torch.tensordot(r, X, 1),
            n,
            X.shape[1:],
        )
        yield f"`LinearMap`, {name}", norm, free, y, X
        density = min(0.5, 40 / n)
        thin = X * torch.tensor(rng.random(X.shape) < density) / density**0.5
        yield f"40 entries a column, {name}", norm, thin.to_sparse(), _measure(thin, truth, rng), X
    norm, truth, _ = _families(side)["low rank"]
    seen = gi.Entries(*np.divmod(rng.choice(p, p // 2, replace=False), side), (side, side))
    theta = torch.tensor(truth(rng))
    yield "`Entries`, low rank", norm, seen, seen(theta) + _noise(rng, p // 2), theta
    # Four responses, each with a quarter of the columns.
    X, width = torch.tensor(rng.normal(size=(4, p // 8 + 4, p // 4))), p // 4
    theta = torch.tensor(sparse(width, 1 + side // 8)(rng))
    shared, blocks = (torch.stack([own @ theta for own in parts], 1) for parts in (X[[0] * 4], X))
    shared, blocks = (signal + _noise(rng, signal.shape) for signal in (shared, blocks))
    for name, norm in [
        ("sparse", gi.L1(ndim=2)),
        ("rows", gi.GroupL2(4, ndim=2)),
        ("low rank", gi.Nuclear()),
    ]:
        yield f"`SharedDesign`, {name}", norm, gi.SharedDesign(X[0]), shared, X[0]
    yield "`BlockDesign`, sparse", gi.L1(), gi.BlockDesign(list(X)), blocks, X.flatten(0, 1)


def _noise(rng: np.random.Generator, shape: Any) -> Tensor:
    return SIGMA * torch.tensor(rng.normal(size=shape))


def _measure(X: Tensor, truth: Any, rng: np.random.Generator) -> Tensor:
    return X.flatten(1) @ torch.tensor(truth(rng)).flatten() + _noise(rng, len(X))


def _calibrated(norm: gi.Norm, X: Any, y: Tensor) -> Tensor:
    return gi.Penalized(norm, gi.Calibrated(SIGMA, draws=16)).solve(X, 0 * y).lam


def operator_rows() -> None:
    """Each operator at three sizes, under both layers."""
    kinds = gi.Dantzig, gi.Penalized
    columns = (f"`{kind.__name__}`, {size}" for kind in kinds for size in _COLUMNS[:3])
    header("Operators, forward + backward", "design and norm", *columns)
    for sizes in zip(*map(_operators, _SIDES), strict=True):
        cells = [
            _cell(partial(_step, kind(norm), X, y, _calibrated(norm, X, y)), like)
            for kind in kinds
            for _, norm, X, y, like in sizes
        ]
        row(sizes[0][0], *cells)


def solver_rows() -> None:
    """Each solver that is not a default, on each norm that it takes."""
    solvers = {
        "`Homotopy`": gi.Homotopy(),
        "`Splitting`": gi.Splitting(),
        "`Unrolled(100)`": gi.Unrolled(100),
        "`Conic`": gi.Conic(),
    }
    columns = (f"{name}, {size}" for name in solvers for size in _COLUMNS[:2])
    header("Solvers of `Penalized`, forward + backward", "norm", *columns)
    for name in _families(6):
        cells = []
        for solver, side in product(solvers.values(), _SIDES[:2]):
            norm, truth, n = _families(side)[name]
            X, y = _data(truth, n)
            call = partial(_step, gi.Penalized(norm, solver=solver), X, y, _calibrated(norm, X, y))
            takes = name != "permutation" or isinstance(solver, gi.Conic)
            takes &= not isinstance(solver, gi.Homotopy) or name in ("sparse", "dictionary")
            if takes:
                call()  # `Conic` compiles.
            cells.append(_cell(call, X) if takes else "")
        row(name, *cells)


def rows(folder: Path) -> None:
    """Cells are a time, and its ratio to the floor. From the fourth column on, p = 400."""
    names = list(_families(6))
    for kind in (gi.Dantzig, gi.Penalized):
        header(f"`{kind.__name__}`, forward + backward", "norm", *_COLUMNS)
        for name in names:
            cells = []
            for X, y, factor in _conditions(name, folder):
                norm = _families(round(X[0].numel() ** 0.5))[name][0]
                lam = _calibrated(norm, X, y) * factor
                cells.append(_cell(partial(_step, kind(norm), X, y, lam), X))
            row(name, *cells)
    doors = {"`gi.fit`": gi.fit, "`gi.infer`": partial(gi.infer, progress=False)}
    header("Front doors", "norm", *(f"{door}, {size}" for door in doors for size in _COLUMNS[:2]))
    for name in names:
        cases = [
            (norm, *_data(truth, n)) for norm, truth, n in (_families(s)[name] for s in (6, 20))
        ]
        row(
            name,
            *(
                _cell(partial(door, X, y, norm), X)
                for door in doors.values()
                for norm, X, y in cases
            ),
        )
