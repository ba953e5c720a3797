"""Damped semismooth Newton steps, which finish a sparse problem far sooner than splitting."""

import torch
from torch import Tensor

from torchgeo_inv.solvers.splitting.jacobian import Restricted
from torchgeo_inv.solvers.splitting.resolvent import Resolvent

_STEPS = 30
_PATIENCE = 4
_DAMPING = 3.0
_LENGTHS = (1.0, 0.5, 0.25, 0.1)


def polish(resolvent: Resolvent, z: Tensor, x: Tensor, tol: float, effort: int) -> Tensor:
    """The state with the shortest splitting step that Newton's method finds from `z`.

    That is `z` itself if the norm or the support does not allow it.

    A step that changes the support often looks worse before the next one gains, so the search goes
    on through a few such steps. Damping, which fades with the residual, keeps the steps finite
    where the supports of θ and μ do not yet fit together.
    """
    inclusion = resolvent.inclusion
    unit = z.norm(dim=(0, 2)).clamp(min=1e-150)
    size = resolvent.step(z, x, careful=False).norm(dim=(0, 2)) / unit
    best, record, idle = z, size, torch.zeros_like(size)
    lengths = z.new_tensor(_LENGTHS).view(-1, 1, 1, 1)
    item = torch.arange(len(size), device=z.device)
    for _ in range(_STEPS):
        restricted = Restricted.of(inclusion, z, x, _DAMPING * size[:, None, None], effort)
        if restricted is None:
            break
        move = (restricted.newton_step(x) - z).nan_to_num_(0, 0, 0)
        move *= (unit / move.norm(dim=(0, 2))).clamp_(max=1)[:, None]
        trials = z + lengths * move
        steps = resolvent.step(trials, inclusion.prox(trials), careful=False)
        sizes = steps.norm(dim=(1, 3)) / unit
        chosen = torch.cat([0.3 * sizes[:1], sizes[1:]]).argmin(0)  # The full step is favoured.
        z, size = (trials - steps)[chosen, :, item].transpose(0, 1), sizes[chosen, item]
        x = inclusion.prox(z)
        gained = size < 0.9 * record
        best, record = z.where(gained[:, None], best), size.where(gained, record)
        idle = (idle + 1) * ~gained
        if ((record <= tol / 20) | (idle > _PATIENCE)).all():
            break
    return best
