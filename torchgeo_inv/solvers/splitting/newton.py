"""Damped semismooth Newton steps, which finish a sparse problem far sooner than splitting."""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.solvers.splitting.jacobian import Restricted
from torchgeo_inv.solvers.splitting.resolvent import Resolvent

_STEPS, _PATIENCE = 60, 8
_DAMPING = 8.0
_WORK = 200**3
_LENGTHS, _SHORTER = 8, 0.3


def polish(resolvent: Resolvent, z: Tensor, x: Tensor, aim: Tensor, effort: int) -> Tensor:
    """The state with the shortest splitting step that Newton's method finds from `z`.

    That is `z` itself if the norm or the supports do not allow it.

    A step that changes the support often looks worse before the next one gains, so the search goes
    on through a few such steps. Damping, which fades with the residual, keeps the steps finite
    where the supports of θ and μ do not yet fit together.
    """
    if not _affordable(x, effort):
        return z
    unit = z.norm(dim=(0, 2)).clamp(min=1e-150)
    size = resolvent.step(z, x).norm(dim=(0, 2)) / unit
    best, record, idle = z, size, torch.zeros_like(size)
    items = torch.arange(len(size), device=z.device)
    for _ in range(_STEPS):
        going = (record > aim[items] / 20) & (idle <= _PATIENCE) & Restricted.takes(x, effort)
        going = going.nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(items):
            resolvent = Resolvent(resolvent.inclusion.select(going))
            items, unit, size, record, idle = (v[going] for v in (items, unit, size, record, idle))
            z, x = z[:, going], x[:, going]
        restricted = Restricted.of(resolvent.inclusion, z, x, _DAMPING * size[:, None, None])
        if restricted is None:
            break
        move = (restricted.newton_step(x) - z).nan_to_num_(0, 0, 0)
        move *= (unit / move.norm(dim=(0, 2))).clamp_(max=1)[:, None]
        z, length = _along(resolvent, z, move)
        x, size = resolvent.inclusion.prox(z), length / unit
        best = best.index_copy(1, items, z.where((size < record)[:, None], best[:, items]))
        gained = size < 0.9 * record
        record, idle = size.where(gained, record), (idle + 1) * ~gained
    return best


def _affordable(x: Tensor, effort: int) -> bool:
    """Whether the supports are small enough, after `effort` iterations.

    A batch shares the overhead of a splitting step, but each item needs its own factorisation.
    """
    sizes = x.any(0).sum(1)[Restricted.takes(x, effort)]
    return bool(len(sizes) and (sizes.amax() <= effort or sizes.pow(3).sum() <= room(_WORK, x)))


def _along(resolvent: Resolvent, z: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
    """The state after a part of `move` and one splitting step, and that step's length.

    On a nearly polyhedral problem the residual stays level up to the next change of the support,
    which may be a tiny part of the way. So the parts reach far down, and a longer one wins a tie.
    """
    powers = torch.arange(_LENGTHS, device=z.device, dtype=z.dtype)
    trials = z + (_SHORTER**powers).view(-1, 1, 1, 1) * move
    steps = resolvent.step(trials, resolvent.inclusion.prox(trials))
    lengths = steps.norm(dim=(1, 3))
    chosen = (lengths * (1.1**powers).where(powers > 0, 0.3)[:, None]).argmin(0)
    item = torch.arange(len(chosen), device=z.device)
    return (trials - steps)[chosen, :, item].transpose(0, 1), lengths[chosen, item]
