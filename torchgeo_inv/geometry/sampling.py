"""Monte Carlo means, taken in batches until they are precise enough."""

import math
from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from torchgeo_inv.geometry.quantity import share
from torchgeo_inv.implicit import Map
from torchgeo_inv.operators import WORKSPACE
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.validation import at_least

RTOL = 0.005
"""The default standard error, relative to the value: two of them make 1%."""

_FEWEST = 32
_MOST = 2**15
_STREAMS = 2**16


def normal(size: tuple[int, ...], like: Tensor, seed: int, batch: int = 0) -> Tensor:
    """Batch number `batch` of the standard normal draws that belong to `seed`."""
    return gaussian(size, like, (at_least(seed, 0, "seed") * _STREAMS + batch) % 2**32)


def simulate(
    statistic: Map, like: Tensor, enough: Callable[[Tensor], int], seed: int, entries: int = 0
) -> Tensor:
    """Rows of `statistic` on batches of normal draws shaped like `like`.

    It draws until it has as many rows as `enough` asks for, given those that it has. `entries` is
    the memory that one draw takes inside `statistic`, if that is more than its own.
    """
    widest, wanted = max(1, WORKSPACE // 8 // max(entries, like.numel())), _FEWEST
    parts: list[Tensor] = []
    for batch in count():
        size = min(widest, wanted - sum(map(len, parts)))
        parts.append(statistic(normal((size, *like.shape), like, seed, batch)))
        rows = torch.cat(parts)
        if len(rows) >= _FEWEST:
            wanted = enough(rows)
        if len(rows) >= wanted:
            break
    return rows


def mean(
    statistic: Map, like: Tensor, rtol: float, seed: int, entries: int = 0
) -> tuple[float, float]:
    """The mean of the first column of `statistic`, and its standard error.

    Further columns are control variates, with mean zero. It stops at a standard error of `rtol`
    times the mean, or at 32,768 draws.
    """
    share(rtol, "rtol")

    def enough(rows: Tensor) -> int:
        value, stderr = _regress(rows)
        if stderr <= rtol * value:
            return 0
        # A variance from few draws is rough, so approach the number that it implies in steps.
        growth = min(8.0, 1.05 * (stderr / (rtol * value)) ** 2) if value > 0 else 8.0
        return min(_MOST, math.ceil(growth * len(rows)))

    return _regress(simulate(statistic, like, enough, seed, entries))


def mean_length(dimension: int) -> float:
    """E‖g‖₂ for a standard normal g."""
    return math.sqrt(2) * math.exp(math.lgamma((dimension + 1) / 2) - math.lgamma(dimension / 2))


def _regress(rows: Tensor) -> tuple[float, float]:
    """The intercept of the first column on the others, and its standard error, by the jackknife.

    The controls have heavy tails, so the fit hides the residuals of the draws that matter most.
    """
    values, controls = rows[:, 0], torch.cat([torch.ones_like(rows[:, :1]), rows[:, 1:]], 1)
    solver = torch.linalg.pinv(controls, 1e-10)
    fit = solver @ values
    left_out = (values - controls @ fit) / (1 - (controls * solver.T).sum(1))
    return float(fit[0]), float((solver[0] * left_out).norm())
