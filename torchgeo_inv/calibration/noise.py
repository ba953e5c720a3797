"""The size of pure noise in the dual norm, by simulation."""

import torch
from torch import Tensor

from torchgeo_inv.operators import WORKSPACE, Mixed
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian


def noise_level(
    problem: Problem,
    quantile: float | None = None,
    draws: int = 128,
    seed: int = 0,
    colour: Tensor | None = None,
) -> Tensor:
    """The mean, or a quantile, of R°(Xᵀg/n) for standard normal g; one value for each design.

    With `colour`, `(*batch, m, m)`, each sample's m noise terms are that matrix times normal ones.
    """
    design = (
        problem.reduced if colour is None else Mixed(problem.reduced, colour.mT[..., None, :, :])
    )
    noise = gaussian((draws, *[1] * len(design.batch_shape), design.n), problem.y, seed)
    each = max(1, design.batch_shape.numel()) * max(design.p, design.n)
    sizes = [
        problem.lift.norm.dual(design.adjoint(part))
        for part in noise.split(max(1, WORKSPACE // each))
    ]
    sample = torch.cat(sizes) / design.n
    return sample.mean(0) if quantile is None else sample.quantile(quantile, dim=0)
