"""Robust PCA from observed entries, with the sparse part eliminated.

With G = diag(d) on S + L, the best S for a given L leaves the residual r = clip(b − dL, ±λγ). What
remains is Huber's loss in L, whose prox is elementwise, plus λ‖L‖_*. Douglas–Rachford steps between
those two can be long, where a gradient step moves an entry from S to L by at most λγ/d.
"""

import torch
from torch import Tensor

from torchgeo_inv.norms import Nuclear, Parts
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Composed
from torchgeo_inv.programs import PenalizedProgram, Point, Program
from torchgeo_inv.solvers.splitting.leading import Leading
from torchgeo_inv.solvers.splitting.run import imbalance

_NUCLEAR = Nuclear()
_CHECK_EVERY, _SPACING = 4, 0.3
_FIRST, _LONGEST, _OVERSHOOT = 3.0, 1e8, 1.6
"""The first and the longest step are in units of a gradient step."""
_LOOSEST = 1e-4
"""With S at its best, a stale L meets a looser tolerance, and would flatten a validation curve."""


def entrywise(program: Program) -> bool:
    """Whether `program` is the penalised fit of a sparse plus low-rank matrix to its entries."""
    design = program.gram.design
    parts = isinstance(program.norm, Parts) and isinstance(program, PenalizedProgram)
    return parts and isinstance(design, Composed) and design.base.diagonal


def separate(
    program: Program, start: Point | None, tol: float, limit: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """In the terms of an `Inclusion`: its root, z and x stacked, the steps, and who met `tol`."""
    assert isinstance(program, PenalizedProgram) and isinstance(program.norm, Parts)
    lam, gamma, live = program.lam, program.norm.gamma.to(program.b), program.live
    b, bound, shape = program.b.chunk(2, 1)[0], (gamma * lam)[:, None], program.shape[1:]
    d = program.gram(torch.ones_like(program.b)).chunk(2, 1)[0] / 2
    inverse, unit = d.reciprocal().where(d > 0, 0.0), or_one(d.sign().sum(1) / d.sum(1))[:, None]
    step, goal = _FIRST * unit, min(tol / 2, _LOOSEST)
    low = torch.zeros_like(b) if start is None else start.theta.chunk(2, 1)[1]
    z = low + step * b.addcmul(d, low, value=-1).clamp_(-bound, bound)
    leading = Leading(shape, z[None]) if Leading.gains(shape, b) else None

    def prox(z: Tensor, radius: Tensor) -> Tensor:
        nonlocal leading
        if leading is not None and (low := leading(z[None], radius[None])) is not None:
            return low[0]
        leading = None
        return _NUCLEAR.prox(z.unflatten(1, shape), radius).flatten(1)

    low, marked, taken, rebalance_at = prox(z, step[:, 0] * lam), None, 0, 0.0
    while True:
        ease, reach = step / (1 + step * d), step * bound
        for _ in range(stride := min(_CHECK_EVERY, limit - taken)):
            move = low - z
            push = b.addcmul(d, low + move, value=-1).mul_(ease).clamp_(-reach, reach)
            z = z.add(move.add_(push), alpha=_OVERSHOOT)
            low = prox(z, step[:, 0] * lam)
        taken += stride
        pull, slope = b.addcmul(d, low, value=-1), (z - low) / step
        residual = pull.clamp(-bound, bound)
        sparse = pull.sub_(residual).mul_(inverse)
        theta, dual = torch.cat([sparse, low], 1), residual.repeat(1, 2)
        # `slope` is λ times a subgradient, so it gives the norm without a decomposition.
        size = gamma * sparse.abs().sum(1) + torch.linalg.vecdot(low, slope) / or_one(lam)
        error = program.gap(theta, dual, size) * live
        if (error <= goal).all() or taken == limit:
            error = error.maximum(program.violation(dual) * live)
        if (error <= goal).all() or taken == limit:
            root = step.sqrt()
            z = theta / root + root * torch.cat([residual, slope], 1)
            return root[None], torch.stack([z, theta / root])[:, None], taken * live, error <= tol
        if taken >= rebalance_at:
            if marked is not None:
                moves = torch.stack([low - marked[0], step * (slope - marked[1])])
                factor = imbalance(*moves.norm(dim=2, keepdim=True)[:, None])[0]
                step = (step * factor.square()).clamp(unit, _LONGEST * unit)
                z = low.addcmul(step, slope)
            marked, rebalance_at = (low, slope), (1 + _SPACING) * taken
