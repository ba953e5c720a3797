"""How unequal the scales of a design's columns are."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgeo_inv.norms import L1, Blocks
from torchgeo_inv.operators import WORKSPACE
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

_ROWS, _COLUMNS = 64, 2048
_ROUNDING, _DEPENDENT = 1e-10, 1e-5
_CHANCE = 2.0
"""About how far the top singular value of independent columns lies above their median."""


def spread(problem: Problem) -> float:
    """The log of the largest scale that a fit meets over the least, at most over the batch.

    A column's scale is the length of what larger columns leave of it, so a common mean or factor
    counts like a large unit. Random sums of the rows keep those lengths, for any operator.
    """
    design, parts = problem.reduced, []
    for seed, rows in enumerate(torch.arange(_ROWS).split(max(1, WORKSPACE // design.n))):
        mix = gaussian((len(rows), *[1] * len(design.batch_shape), design.n), problem.y, seed)
        parts.append(design.rmatvec(mix).reshape(len(rows), -1, design.p))
    sketches = (torch.cat(parts) / _weights(problem)).transpose(0, 1).cpu().numpy()
    # What rounding leaves of a dependent column is no scale.
    eps = torch.finfo(torch.promote_types(problem.dtype, torch.float32)).eps
    return max(_spread(sketch, design.n, max(_ROUNDING, 10 * eps)) for sketch in sketches)


def _weights(problem: Problem) -> Tensor | float:
    """Each column's weight in the norm, which acts as if it divided the column."""
    norm = problem.lift.norm
    if isinstance(norm, Blocks):
        return norm.weights.to(problem.y)[norm.labels.to(problem.y.device)]
    return norm.weights_like(problem.y).flatten() if isinstance(norm, L1) else 1.0


def _spread(sketch: NDArray[np.float64], n: int, rounding: float) -> float:
    from scipy.linalg import qr

    # A fit has room for no more than n columns, and the largest come first.
    largest = np.einsum("ij,ij->j", sketch, sketch).argsort()[-max(n, _COLUMNS) :]
    factor = qr(sketch[:, largest], mode="r", pivoting=True, check_finite=False)[0]
    # Later pivots would be small only for want of rows.
    pivots = min(n, _ROWS) // 2
    scales = np.hypot.reduce(factor[pivots:], 0)
    scales[:pivots] = np.abs(factor.diagonal()[:pivots])
    # A sum of other columns, stored to a few decimals, leaves a residue that is no scale.
    distinct = scales > _DEPENDENT * np.hypot.reduce(factor, 0)
    # Each pivot takes a dimension from the rest, in the design and in the sketch.
    taken = np.arange(len(scales)).clip(max=pivots)
    scales /= np.sqrt((1 - taken / _ROWS) * (1 - taken / n))
    scales = np.sort(scales[distinct & (scales > rounding * scales[0])])[-n:]
    if not len(scales):
        return 0.0
    # A common direction may act with all its columns at once.
    singular = np.linalg.svdvals(factor)
    common = singular[0] / np.median(singular[singular > rounding * singular[0]])
    return math.log(max(scales[-1] / scales[0], common / _CHANCE))
