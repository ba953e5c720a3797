"""What no generic layer can take: large completions, matrix-free imaging, large inference."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.fft
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

import torchgeo_inv as gi
from benchmarks.cases import SIGMA, Case, for_spgl1, low_rank, sparse
from benchmarks.measure import SEEDS, duration, header, in_child, megabytes, row, timed

SIDE, MEASUREMENTS, IMAGES = 128, 6000, 8


def _completion() -> Iterator[Any]:
    instance = Case("completion", 100_000, low_rank(1000, 10)).draw(SEEDS[0])
    observed = instance.X.adjoint(instance.y)
    svd, _ = timed(lambda: torch.linalg.svd(observed), budget=2)
    yield None
    start = time.perf_counter()
    solution = gi.Dantzig(gi.Nuclear(), instance.lam, tol=1e-3).solve(instance.X, instance.y)
    yield time.perf_counter() - start, svd, int(solution.iterations), megabytes("VmHWM")


def _imaging() -> Iterator[Any]:
    rng, p = np.random.default_rng(SEEDS[0]), SIDE**2
    truth = torch.from_numpy(np.array([sparse(p, 1000)(rng) for _ in range(IMAGES)]))
    kept = torch.from_numpy(np.sort(rng.choice(p, MEASUREMENTS, replace=False)))
    # Scaled so that the columns have unit mean square, like the Gaussian designs.
    cosines = torch.from_numpy(scipy.fft.dct(np.eye(SIDE), axis=0, norm="ortho")) * SIDE**0.5
    products = [0]

    def forward(images: Tensor) -> Tensor:
        products[0] += len(images)
        return (cosines @ images @ cosines.T).flatten(1).index_select(1, kept)

    def adjoint(values: Tensor) -> Tensor:
        products[0] += len(values)
        full = values.new_zeros(len(values), p).index_copy(1, kept, values)
        return cosines.T @ full.view(-1, SIDE, SIDE) @ cosines

    X, truth = (
        gi.LinearMap(forward, adjoint, MEASUREMENTS, (SIDE, SIDE)),
        truth.view(-1, SIDE, SIDE),
    )
    y = X(truth) + SIGMA * torch.from_numpy(rng.standard_normal((IMAGES, MEASUREMENTS)))
    lam = gi.Dantzig(gi.L1(ndim=2), gi.Calibrated(SIGMA)).solve(X, 0 * y[0]).lam
    yield None
    for kind in (gi.Penalized, gi.Dantzig):
        layer = kind(gi.L1(ndim=2), lam, learn_lam=True, tol=1e-4)
        products[0], start = 0, time.perf_counter()
        theta = layer(X, y.detach().requires_grad_())
        (theta - truth).square().sum().backward()
        seconds, error = time.perf_counter() - start, _error(theta.detach(), truth)
        memory = f"{megabytes('VmHWM'):.0f} MB"
        yield f"`{kind.__name__}`, forward + backward", seconds, products[0], error, memory
    yield _spgl1(kept.numpy(), y.numpy(), truth)


def _spgl1(kept: Any, y: Any, truth: Tensor) -> tuple[Any, ...]:
    from spgl1 import spg_bpdn

    products = [0]

    def forward(image: Any) -> Any:
        products[0] += 1
        return SIDE * scipy.fft.dctn(image.reshape(SIDE, SIDE), norm="ortho").ravel()[kept]

    def adjoint(values: Any) -> Any:
        products[0] += 1
        full = np.zeros(SIDE**2)
        full[kept] = values
        return SIDE * scipy.fft.idctn(full.reshape(SIDE, SIDE), norm="ortho").ravel()

    X = for_spgl1(LinearOperator((MEASUREMENTS, SIDE**2), forward, adjoint, dtype=float))
    start = time.perf_counter()
    found = [spg_bpdn(X, values, SIGMA * MEASUREMENTS**0.5, opt_tol=1e-4)[0] for values in y]
    seconds, theta = time.perf_counter() - start, torch.from_numpy(np.array(found)).view_as(truth)
    return (
        "spgl1's basis pursuit denoising, forward",
        seconds,
        products[0],
        _error(theta, truth),
        "",
    )


def _error(theta: Tensor, truth: Tensor) -> float:
    return float((theta - truth).norm() / truth.norm())


def completion_rows() -> None:
    """Print the table."""
    title = "Completion of 1000 × 1000, rank 10, from 10% of the entries, to 1e-3"
    header(title, "time", "iterations", "in full SVDs", "peak memory", "target")
    ((seconds, svd, iterations, memory),) = in_child(_completion, limit=900)
    cells = (
        duration(seconds),
        str(iterations),
        f"{seconds / svd:.0f}, of {duration(svd)} each",
        f"{memory:.0f} MB",
    )
    row(*cells, "300 SVDs, 2 GB")


def imaging_rows() -> None:
    """Print the table."""
    title = "8 images of 128 × 128 with 1,000 non-zeros, from 6,000 cosine measurements, to 1e-4"
    header(title, "solver", "time", "products per image", "error in θ", "peak memory (target 1 GB)")
    for name, seconds, products, error, memory in in_child(_imaging, limit=900):
        row(name, duration(seconds), f"{products / IMAGES:,.0f}", f"{error:.3f}", memory)


def _regression(n: int, p: int, factors: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(SEEDS[0])
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, factors)) @ rng.normal(size=(factors, p)) / 2
    return X, X @ sparse(p, 10)(rng) + SIGMA * rng.normal(size=n)


def _equations(n: int, m: int, p: int) -> tuple[Any, Any]:
    """X, `(n, m, p)`, and responses whose noise has a correlation of 1/2."""
    rng = np.random.default_rng(SEEDS[0])
    X, noise = rng.normal(size=(n, m, p)), rng.normal(size=(n, m)) + rng.normal(size=(n, 1))
    return X, X @ sparse(p, 10)(rng) + SIGMA * noise / 2**0.5


def _ratings(users: int, items: int, count: int) -> Any:
    """Whole numbers from 1 to 5 about a matrix of rank 10, with some lines seen far more often."""
    rng = np.random.default_rng(SEEDS[0])
    left, right = (
        rng.normal(size=(side, 10)) * 0.6 * 0.9 ** np.arange(10) for side in (users, items)
    )
    values = (3.5 + left @ right.T + 0.8 * rng.normal(size=(users, items))).round().clip(1, 5)
    rates = np.outer(rng.lognormal(size=users), rng.lognormal(size=items))
    return np.where(rng.random(rates.shape) < rates * count / rates.sum(), values, np.nan)


def _spoiled(height: int, width: int) -> Any:
    """A noisy matrix of rank 2, with gross errors in one entry of twenty."""
    rng = np.random.default_rng(SEEDS[0])
    clean = rng.normal(rng.normal(size=(height, 2)) @ rng.normal(size=(2, width)), 0.1)
    return clean + 10 * rng.normal(size=clean.shape) * (rng.random(clean.shape) < 0.05)


def door_rows() -> None:
    """Print the table. The floor is one Gram matrix, on the shorter side, with its eigenvalues."""
    header("The front doors on large inputs", "call", "time", "over the floor")
    cases = [
        (f"`gi.infer`, 3 of {p:,} coordinates, n = {n:,}, {k} factors", _regression(n, p, k))
        for n, p, k in [(2000, 4000, 0), (2000, 4000, 8), (300, 20_000, 8), (20_000, 1000, 8)]
    ]
    calls = [(name, X, partial(gi.infer, X, y, coords=[0, 1, 2])) for name, (X, y) in cases]
    X, Y = _equations(1000, 10, 60)
    blocks, flat = gi.BlockDesign(list(X.transpose(1, 0, 2))), X.reshape(len(X), -1)
    for door in (gi.fit, gi.infer):
        name = f"`gi.{door.__name__}`, 10 responses on 60 columns each, n = 1,000"
        calls.append((f"{name}, one θ", flat, partial(door, X, Y)))
        calls.append((f"{name}, `BlockDesign`", flat, partial(door, blocks, Y)))
    for shape in ((250, 250), (2000, 16)):
        spoiled = _spoiled(*shape)
        call = partial(gi.fit, spoiled, norm=gi.SparsePlusLowRank())
        calls.append((f"`gi.fit`, robust PCA of {shape[0]:,} × {shape[1]}", spoiled, call))
    table = _ratings(943, 1682, 110_000)
    name = f"{np.isfinite(table).sum():,} ratings in 943 × 1682"
    calls.append((f"`gi.fit`, {name}", table, partial(gi.fit, table, norm=gi.Nuclear())))
    infer = partial(gi.infer, table, norm=gi.Nuclear(), progress=False)
    for name, X, call in [*calls, ("`gi.infer`, the same", table, infer)]:
        wide = torch.from_numpy(np.nan_to_num(X if X.shape[0] < X.shape[1] else X.T))
        floor = timed(lambda wide=wide: torch.linalg.eigvalsh(wide @ wide.T))[0]
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        row(name, duration(seconds), f"{seconds / floor:.1f}")
