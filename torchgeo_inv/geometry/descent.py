"""Projection on a norm's descent cone, from its `project` alone."""

import torch
from torch import Tensor

from torchgeo_inv.devices import median
from torchgeo_inv.norms import Norm
from torchgeo_inv.norms.base import or_one

_FAR = 1e5
_FLOOR = 1e-5
_SECANT_STEPS = 8
_MOST_STEPS = 100


class Descent:
    """The closed cone of directions in which `norm` does not rise from `anchor`.

    Its polar is the union of t·∂R over t ≥ 0. Far out along the anchor, the dual ball of radius t
    looks like its face t·∂R, so z = project(v + far·anchor, t) is that face's nearest point to v.
    The projection is v − z at the t where it is orthogonal to z: the root of a falling function.

    Attributes:
        axis: The subgradient of least length, flat.
        last: `(2, b)`: each item's t in the last call, and the function's slope there.
    """

    def __init__(self, norm: Norm, anchor: Tensor) -> None:
        self.norm, self.shape = norm, anchor.shape
        unit = anchor / anchor.norm()
        self.far = _FAR * anchor.numel() ** 0.5 * unit.flatten()
        # Every subgradient has this much of its length along the anchor.
        self.least = norm(unit)
        self.axis = self.nearest(self.far[None], 1 / self.least[None])[0] * self.least
        self.last: Tensor | None = None

    def nearest(self, v: Tensor, t: Tensor) -> Tensor:
        """The point of t·∂R nearest to `v` − `far`."""
        return self.norm.project(v.unflatten(-1, self.shape), t).flatten(1)

    def __call__(self, v: Tensor, tol: float, *, follow: Tensor | bool = False) -> Tensor:
        """The projections of `(b, p)`, with squared lengths right to a relative `tol`.

        The search starts where the last call ended: for each item if `follow`, which suits an
        iteration and may give their positions, and otherwise at the median, for fresh draws.
        """
        size = v.norm(dim=1) / v.shape[1] ** 0.5
        result = v / or_one(size)[:, None]
        floor, flattest = _FLOOR / self.least, self.least.square()
        if self.last is None:
            # No t past this one is best, and there `far` would no longer be far.
            most = v.shape[1] ** 0.5 / self.least
            t = (self.norm.dual(result.unflatten(-1, self.shape)) / 2).minimum(most)
            self.last = torch.stack([t, self.axis.square().sum().expand_as(t)])
        elif follow is False:
            self.last = median(self.last).repeat(1, len(v))
        items = size.nonzero()[:, 0]
        slots = follow if isinstance(follow, Tensor) else torch.arange(len(v), device=v.device)
        (t, slope), v = self.last[:, slots[items]], result[items]
        t, shifted = t.clamp(floor), v + self.far
        low, high = torch.zeros_like(t), torch.full_like(t, torch.inf)
        before = residual = t
        for step in range(_MOST_STEPS if len(items) else 0):
            z = self.nearest(shifted, t)
            h = v - z
            value = (h[:, None] @ z[:, :, None]).flatten() / t
            if step:
                slope = ((residual - value) / (t - before)).clamp(flattest)
            before, residual = t, value
            low, high = t.where(value > 0, low), t.where(value <= 0, high)
            inside = (value <= 0) & (t <= floor)
            # The squared distance is strongly convex in t, which bounds what is left to gain.
            done = value.square() <= tol * flattest * (h.norm(dim=1).square() + tol)
            done |= inside | (high - low <= 1e-12 * t) | (step == _MOST_STEPS - 1)
            guess = (t + value / slope).clamp(floor)
            trusted = (guess > low) & (guess < high) & (step < _SECANT_STEPS or step % 2 == 1)
            t = guess.where(trusted, ((low + high) / 2).where(high.isfinite(), 2 * t).clamp(floor))
            if done.any():
                # Large weights can make z long at the least t, and then v is not in the cone.
                inside &= z.norm(dim=1) <= 10 * _FLOOR * v.shape[1] ** 0.5
                result[items[done & ~inside]] = h[done & ~inside]
                self.last[:, slots[items[done]]] = torch.stack([before, slope])[:, done]
                if done.all():
                    break
                state = items, v, shifted, t, slope, low, high, before, residual
                items, v, shifted, t, slope, low, high, before, residual = (x[~done] for x in state)
        return result.mul_(size[:, None])
