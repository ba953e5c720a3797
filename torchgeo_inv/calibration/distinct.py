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

_SAME = 1e-12
_FEWEST = 10
"""So few distinct rows are likelier to be the cells of an experiment without noise."""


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
    """The rows that repeat an earlier one, in each design whose repeats all have the same y.

    If any has another y they are replicates, which a discrete y can make agree by chance.
    """
    return _firsts(_marks(design, y), y) != torch.arange(design.n, device=y.device)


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
    return among[_firsts(marks, mixed(y))]


def _marks(design: Operator, like: Tensor) -> Tensor:
    return design.matvec(gaussian((2, *[1] * len(design.batch_shape), design.p), like))


def _firsts(marks: Tensor, y: Tensor) -> Tensor:
    """The row that each row copies, or itself, from the rows' `marks`, `(2, *designs, n)`."""
    first, own = first_copies(marks), torch.arange(y.shape[-1], device=y.device)
    # Rows of zero weight are among those `spent` already.
    repeats = (first != own) & (marks[0] != 0)
    if repeats.any():
        signed = y * marks[0].sign()
        same = signed.isclose(signed.gather(-1, first.expand_as(signed)), _SAME, 0)
        fresh = (repeats & ~same).sum(-1).sum_to_size(marks.shape[1:-1])
        repeats &= ((fresh == 0) & ((~repeats).sum(-1) >= _FEWEST))[..., None]
    return first.where(repeats, own)
