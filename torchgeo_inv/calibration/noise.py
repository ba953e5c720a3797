"""The size of pure noise in the dual norm, by simulation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.operators import WORKSPACE, Kronecker, Mixed, Operator, identity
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
    design = problem.reduced
    if isinstance(design, Kronecker) and design.p <= design.n:
        pulls = _mixed_pulls(design, colour, draws, seed, problem.y)
    else:
        design = design if colour is None else Mixed(design, colour.mT[..., None, :, :])
        pulls = _pulls(design, draws, seed, problem.y)
    sample = torch.cat([problem.lift.norm.dual(part) for part in pulls]) / design.n
    return sample.mean(0) if quantile is None else sample.quantile(quantile, dim=0)


def _pulls(design: Operator, draws: int, seed: int, like: Tensor) -> Iterator[Tensor]:
    """Xᵀg, a few draws at a time."""
    noise = gaussian((draws, *[1] * len(design.batch_shape), design.n), like, seed)
    each = max(1, design.batch_shape.numel()) * max(design.p, design.n)
    return map(design.adjoint, noise.split(max(1, room(WORKSPACE, like) // each)))


def _mixed_pulls(
    design: Kronecker, colour: Tensor | None, draws: int, seed: int, like: Tensor
) -> Iterator[Tensor]:
    """The same on one design, where the responses can be mixed after the product with X."""
    key, m = (draws, seed, torch.is_grad_enabled()), design.responses
    if key not in design.kept:
        design.kept[key] = torch.cat(list(_pulls(Kronecker(design.left, m), draws, seed, like)))
    mix = identity(m, like) if colour is None else colour.mT
    mix = mix if design.right is None else mix @ design.right
    pulls = design.kept[key]
    pulls, each = pulls[:, *[None] * (mix.ndim + 1 - pulls.ndim)], mix[..., 0, 0].numel() * design.p
    return (part @ mix for part in pulls.split(max(1, room(WORKSPACE, like) // max(1, each))))
