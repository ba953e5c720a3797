"""The same problem without its copied rows, as in a bootstrap resample.

A copy brings no new noise. A fit that passes through the original leaves it no residual, so
counting it as a row to spare draws σ̂ towards zero.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchgeo_inv.operators import Operator, Scaled, first_copies
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

_SAME, _APART, _CHANCE = 1e-12, 1e-5, 1e-5
_MOSTLY = 0.98
"""With this share of the rows distinct, the copies cost an interval half a point of coverage."""
_MANY, _OFF_GRID = 20, 1e-3
_READ, _FEWEST = 8, 10
"""The columns that are read, and the values that one must take for X to be more than levels."""


def distinct(problem: Problem) -> Problem:
    """With zeros for the rows that copy an earlier one. It is `problem` itself if none does."""
    design, y = problem.design, problem.y
    copied = copies(design, y)
    if not copied.any():
        return problem
    kept = (~copied).to(y)
    design = Scaled(design, kept, y.new_ones(design.p))
    return replace(problem, design=design, y=y * kept, dropped=copied.sum(-1).to(y))


@torch.no_grad()
def copies(design: Operator, y: Tensor) -> Tensor:
    """The rows that repeat an earlier one, in each item whose repeats all have the same y.

    If any has another y they are replicates, as they are if y has so many ties that all could agree
    by chance. So are the rows in the cells of an experiment, whose y agree if they are rounded or
    have no noise.
    """
    return _firsts(_marks(design, y), y, design) != torch.arange(design.n, device=y.device)


@torch.no_grad()
def first_samples(problem: Problem, m: int, among: Tensor) -> Tensor:
    """For each of the samples `among`, the first of them that it `copies`, or itself.

    A sample is `m` rows in turn, in all the items of a batch.
    """
    y = problem.y.reshape(-1, problem.design.n // m, m)
    if len(y[0, among, 0].abs().unique()) == len(among):
        return among

    def mixed(values: Tensor) -> Tensor:
        samples = values.reshape(-1, *y.shape[1:])
        return (samples * gaussian((len(samples), 1, m), y)).sum((0, 2))[among]

    marks = torch.stack([*map(mixed, _marks(problem.design, y))])
    return among[_firsts(marks, mixed(y), problem.design)]


def distinct_samples(problem: Problem, m: int) -> Tensor | None:
    """The samples of `m` rows that copy no earlier one, or None if the copies hardly matter.

    A few do matter where a fit to them could leave no noise.
    """
    design, n = problem.design, problem.design.n // m
    if design.diagonal or design.sharded or not problem.batch_shape.numel():
        return None
    own = torch.arange(n, device=problem.y.device)
    if (firsts := first_samples(problem, m, own)) is own:
        return None
    kept = own[firsts == own]
    if len(kept) < min(n, 2 * design.p / m):
        return kept
    # Rows of opposite signs are what an odd function gives on a symmetric grid.
    Y = problem.y.detach().unflatten(-1, (n, m))
    if len(kept) >= _MOSTLY * n or (Y * Y[..., firsts, :] < 0).any():
        return None
    return kept if n - len(kept) >= _MANY or not _rounded(Y) else None


def _rounded(y: Tensor) -> bool:
    """Whether all of y lies on a coarse grid, so that a few replicates with little noise agree."""
    gaps = y.unique().diff()
    steps = gaps / gaps.amin()
    return bool((steps - steps.round()).abs().amax() < _OFF_GRID)


def _marks(design: Operator, like: Tensor) -> Tensor:
    return design.matvec(gaussian((2, *[1] * len(design.batch_shape), design.p), like))


def _graded(design: Operator, like: Tensor) -> Tensor:
    """Which designs have a column that takes many values, among a few that are spread over them."""
    index = torch.linspace(0, design.p - 1, _READ, dtype=like.dtype, device=like.device).long()
    probes = like.new_zeros(_READ, design.p).scatter_(1, index[:, None], 1.0)
    columns = design.matvec(probes[:, *[None] * len(design.batch_shape)])
    gaps = columns.unflatten(-1, (-1, design.responses)).sum(-1).sort().values.diff()
    return (1 + (gaps > _APART * gaps.sum(-1, keepdim=True)).sum(-1) >= _FEWEST).any(0)


def _tie_rate(y: Tensor, among: Tensor) -> Tensor:
    """The share of the pairs of rows `among` that have one y."""
    among = among.to(y).expand(torch.broadcast_shapes(among.shape, y.shape))
    counts = torch.zeros_like(among).scatter_add(-1, first_copies(y[None]).expand_as(among), among)
    return (counts * (counts - 1)).sum(-1) / among.sum(-1).square()


def _firsts(marks: Tensor, y: Tensor, design: Operator) -> Tensor:
    """The row that each row copies, or itself, from the rows' `marks`, `(2, *designs, n)`."""
    first, own = first_copies(marks), torch.arange(y.shape[-1], device=y.device)
    # Rows of zero weight are among those `spent` already.
    repeats = (first != own) & (marks[0] != 0)
    if not repeats.any():
        return own.expand_as(first)
    signed = y * marks[0].sign()
    same = signed.isclose(signed.gather(-1, first.expand_as(signed)), _SAME, 0)
    if not (agree := (same | ~repeats).all(-1)).any():
        return own.expand_as(first)
    agree = agree & (_tie_rate(y, (first == own) & (marks[0] != 0)) ** repeats.sum(-1) < _CHANCE)
    graded = _graded(design, y) if marks.ndim > 2 else _graded(design, y).all()
    # Items that are all alike go on sharing their design.
    copied = graded if agree.all() else graded & agree
    return first.where(repeats & copied[..., None], own)
