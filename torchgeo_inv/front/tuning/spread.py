"""How unequal the scales of a design's columns are."""

import math

import torch
from torch import Tensor

from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import WORKSPACE
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers.active.penalty import Penalty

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
    # A column's weight in the norm acts as if it divided the column.
    norm = problem.lift.norm
    weights = Penalty.of_norm(norm, design.shape, problem.y).weights if Penalty.fits(norm) else 1
    sketches = (torch.cat(parts) / weights).detach().transpose(0, 1).cpu()
    # What rounding leaves of a dependent column is no scale.
    eps = torch.finfo(torch.promote_types(problem.dtype, torch.float32)).eps
    return max(_spread(sketch, design.n, max(_ROUNDING, 10 * eps)) for sketch in sketches)


def _spread(sketch: Tensor, n: int, rounding: float) -> float:
    # A fit has room for no more than n columns, and the largest come first.
    sketch = sketch[:, sketch.square().sum(0).argsort()[-max(n, _COLUMNS) :]]
    # Later pivots would be small only for want of rows.
    scales, taken = _pivoted(sketch, min(min(n, _ROWS) // 2, sketch.shape[1]))
    # A sum of other columns, stored to a few decimals, leaves a residue that is no scale.
    distinct = scales > _DEPENDENT * sketch.square().sum(0).sqrt()
    # Each pivot takes a dimension from the rest, in the design and in the sketch.
    scales /= ((1 - taken / _ROWS) * (1 - taken / n)).sqrt()
    scales = scales[distinct & (scales > rounding * sketch.norm(dim=0).amax())].sort().values[-n:]
    if not len(scales):
        return 0.0
    # A common direction may act with all its columns at once.
    singular = torch.linalg.svdvals(sketch)
    common = singular[0] / singular[singular > rounding * singular[0]].quantile(0.5)
    return math.log(max(scales[-1] / scales[0], common / _CHANCE))


def _pivoted(sketch: Tensor, pivots: int) -> tuple[Tensor, Tensor]:
    """Each column's length off the larger ones, and their number, which is at most `pivots`.

    SciPy's pivoted QR would leave its own threads spinning against those of torch.
    """
    rest, scales = sketch.clone(), torch.zeros_like(sketch[0])
    taken = torch.full_like(scales, pivots)
    for step in range(pivots):
        square, j = rest.square().sum(0).masked_fill_(taken < pivots, -1).max(0)
        scales[j], taken[j], unit = square.sqrt(), step, rest[:, j] / or_one(square).sqrt()
        rest.addr_(unit, unit @ rest, alpha=-1)
    return scales.where(taken < pivots, rest.square().sum(0).sqrt()), taken
