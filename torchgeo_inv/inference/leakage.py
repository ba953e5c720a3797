"""Weak confounders, which no selection on X finds, but whose shrinkage adds up in one estimate.

The pilot shows the direction of its own error. A score that overlaps it by far more than chance
lets that error through.
"""

import torch
from torch import Tensor

from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.norms import L1
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import apply
from torchgeo_inv.programs import Problem

_CHANCE, _GAIN = 5.0, 1.5
"""Set by simulation. The gain stands for the confounders that the pilot has missed altogether."""


def leakage(
    problem: Problem, rows: Rows, index: Tensor, theta: Tensor, left: Tensor
) -> Tensor | None:
    """The bias of the entries `index`, `(*batch, k)`, after an ℓ1 pilot; None after another.

    The pilot `theta`, `(*batch, p)`, has the effective residual `left`, `(*batch, n)`.
    """
    if rows.lengths is None or not isinstance(problem.norm, L1):
        return None
    # A coefficient that barely passed the threshold is likely to be noise, and not shrunken.
    pull = problem.design.rmatvec(left) / rows.lengths.square()
    missed = pull.clamp(theta.clamp(max=0), theta.relu())
    image = problem.design.matvec(missed)
    overlap = apply(rows.weights, image) - missed[..., index]
    chance = _CHANCE * rows.weights.square().sum(-1) * image.square().mean(-1, True)
    share = chance / or_one(torch.maximum(overlap.square(), chance))
    return _GAIN * overlap * (1 - share.square()) * (chance > 0)
