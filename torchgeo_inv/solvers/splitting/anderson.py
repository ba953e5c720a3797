"""Acceleration of a fixed-point iteration."""

import torch
from torch import Tensor

_HISTORY_ENTRIES = 2**18
_RIDGE = 1e-8
_TOLERATED_GROWTH = 1.5


class Anderson:
    """Safeguarded Anderson acceleration of z ← z − step(z), for `(b, size)`.

    It remembers 10 to 40 steps: more where they are cheap to hold, since that helps on hard cases.

    With a `period` above 1 it extrapolates only that often, and takes Halpern steps in between.
    These damp the slow rotations that stall a nearly polyhedral problem.
    """

    def __init__(self, like: Tensor, period: int) -> None:
        self.period, self.phase, self.anchor = period, 0, like
        count, size = like.shape
        memory = min(40, max(10, _HISTORY_ENTRIES // size))
        self.steps, self.images = like.new_empty((2, count, memory, size))
        self.system = like.new_zeros((count, memory, memory))
        self.last: tuple[Tensor, Tensor, Tensor] | None = None
        self.count = 0

    def __call__(self, z: Tensor, step: Tensor) -> Tensor:
        """The next point, given the plain step at `z`."""
        if self.period == 1:
            return self._extrapolate(z, step)
        if self.phase == 0:
            self.anchor = z
        self.phase = (self.phase + 1) % self.period
        if self.phase:
            return self.anchor.lerp(z - 2 * step, self.phase / (self.phase + 1))
        return self._extrapolate(self.anchor, self.anchor - z + step)

    def _extrapolate(self, z: Tensor, step: Tensor) -> Tensor:
        image, size = z - step, step.norm(dim=1, keepdim=True)
        if self.last is None:
            self.last = image, step, size
            return image
        last_image, last_step, last_size = self.last
        slot = self.count % self.system.shape[1]
        self.count += 1
        steps, images = self.steps[:, : self.count], self.images[:, : self.count]
        system = self.system[:, : self.count, : self.count]
        change, shift = step - last_step, image - last_image
        scale = change.norm(dim=1, keepdim=True).clamp_(min=1e-150).reciprocal_()
        steps[:, slot], images[:, slot] = change.mul_(scale), shift.mul_(scale)
        overlap = torch.stack([change, step], 1) @ steps.mT
        system[:, slot] = system[:, :, slot] = overlap[:, 0]
        # The ridge grows with the leap that a column would cause, which tames steady drift.
        system[:, slot, slot] = torch.linalg.vecdot(shift, shift).add_(1).mul_(_RIDGE).add_(1)
        mix = torch.linalg.solve_ex(system, overlap[:, 1]).result
        proposal = image[:, None].baddbmm(mix[:, None], images, alpha=-1)[:, 0]
        # A plain step never grows the residual. Where the last extrapolation did, undo it.
        sound = size <= _TOLERATED_GROWTH * last_size
        if not sound.all():
            lost = ~sound[:, :, None]
            for history in (steps, images, system):
                history.masked_fill_(lost, 0.0)
            system.diagonal(dim1=1, dim2=2).clamp_(min=1)
            proposal, image = proposal.where(sound, last_image), image.where(sound, last_image)
            step, size = step.where(sound, last_step), size.where(sound, torch.inf)
        self.last = image, step, size
        return proposal
