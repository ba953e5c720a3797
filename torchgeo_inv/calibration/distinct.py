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
    marks = design.matvec(gaussian((2, *[1] * len(design.batch_shape), design.p), y))
    first = first_copies(marks)
    # Rows of zero weight are among those `spent` already.
    repeats = (first != torch.arange(design.n, device=y.device)) & (marks[0] != 0)
    if not repeats.any():
        return repeats
    signed = y * marks[0].sign()
    same = signed.isclose(signed.gather(-1, first.expand_as(signed)), _SAME, 0)
    fresh = (repeats & ~same).sum(-1).sum_to_size(design.batch_shape)
    return repeats & ((fresh == 0) & ((~repeats).sum(-1) >= _FEWEST))[..., None]
