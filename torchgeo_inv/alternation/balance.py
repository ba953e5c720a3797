"""How unequally whitening weighs a sample's rows, and mixes that even them out."""

from dataclasses import replace

import torch
from torch import Tensor

from torchgeo_inv.alternation.responses import whitener
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Mixed, identity
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

_HEAVIEST = 5
"""The cap on a weight, in medians."""


def row_moments(problem: Problem, m: int) -> Tensor:
    """The second moments of a sample's m rows, up to a factor, `(*designs, m, m)`."""
    design = problem.design
    probes = gaussian((8, *[1] * len(design.batch_shape), design.p), problem.y)
    rows = design.matvec(probes).unflatten(-1, (-1, m))
    return (rows.mT @ rows).sum(0)


@torch.no_grad()
def levelled(problem: Problem, m: int) -> Problem:
    """`problem` with each sample's rows mixed so that they are uncorrelated and of one size."""
    moments = row_moments(problem, m)
    ridge = 1e-8 * torch.linalg.matrix_norm(moments, keepdim=True) * identity(m, moments)
    return replace(
        problem, design=Mixed(problem.design, whitener(moments + ridge)[..., None, :, :])
    )


def tempered(mix: Tensor, moments: Tensor, items: Tensor) -> Tensor:
    """The whiteners `mix` of rows with these `moments`, with the `items`' weights capped."""
    white = mix @ moments[..., None, :, :] @ mix.mT
    values, m = torch.linalg.eigvalsh(white), mix.shape[-1]
    cap = _HEAVIEST * values[..., (m - 1) // 2].maximum(1e-12 * values[..., -1])
    excess = white * (items[..., None] / or_one(cap))[..., None, None]
    return whitener(identity(m, mix) + excess) @ mix


@torch.no_grad()
def effective_rows(problem: Problem, m: int) -> Tensor:
    """How many rows of equal weight are worth the whitened ones, which lean on a few directions."""
    moments = row_moments(problem, m)
    spread = moments.diagonal(dim1=-2, dim2=-1).sum(-1) / or_one(torch.linalg.matrix_norm(moments))
    return problem.design.n / m * spread.square()
