"""Projection on a norm's descent cone, from its `project` alone."""

import torch
from torch import Tensor

from torchgeo_inv.norms import Norm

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
    """

    def __init__(self, norm: Norm, anchor: Tensor) -> None:
        self.norm, self.shape = norm, anchor.shape
        unit = anchor / anchor.norm()
        self.far = _FAR * anchor.numel() ** 0.5 * unit.flatten()
        # Every subgradient has this much of its length along the anchor.
        self.least = norm(unit)
        self.axis = self._nearest(0 * self.far[None], 1 / self.least[None])[0] * self.least
        self.last: tuple[Tensor, Tensor] | None = None

    def _nearest(self, v: Tensor, t: Tensor) -> Tensor:
        return self.norm.project((v + self.far).unflatten(-1, self.shape), t).flatten(1)

    def __call__(self, v: Tensor, tol: float, *, follow: bool = False) -> Tensor:
        """The projections of `(b, p)`, with squared lengths right to a relative `tol`.

        The search starts where the last call ended: for each item if `follow`, which suits an
        iteration, and otherwise at the median, which suits fresh draws.
        """
        size = v.norm(dim=1, keepdim=True) / v.shape[1] ** 0.5
        v = v / size.where(size > 0, 1.0)
        floor, flattest = _FLOOR / self.least, self.least.square()
        if self.last is None:
            t = self.norm.dual(v.unflatten(-1, self.shape)) / 2
            slope = self.axis.square().sum().expand_as(t).clone()
        else:
            t, slope = (x if follow else x.median().expand(len(v)).clone() for x in self.last)
        t = t.clamp(min=floor)
        low, high = torch.zeros_like(t), torch.full_like(t, torch.inf)
        before, residual, result = torch.zeros_like(t), torch.zeros_like(t), v.clone()
        items = (size[:, 0] > 0).nonzero()[:, 0]
        for step in range(_MOST_STEPS):
            if not len(items):
                break
            now = t[items]
            z = self._nearest(v[items], now)
            h = v[items] - z
            value = torch.linalg.vecdot(h, z) / now
            if step:
                slope[items] = ((residual[items] - value) / (now - before[items])).clamp(flattest)
            before[items], residual[items] = now, value
            below = low[items] = now.where(value > 0, low[items])
            above = high[items] = now.where(value <= 0, high[items])
            inside = (value <= 0) & (now <= floor)
            result[items] = v[items].where(inside[:, None], h)
            # The squared distance is strongly convex in t, which bounds what is left to gain.
            done = value.square() <= tol * flattest * (h.square().sum(1) + tol)
            done |= inside | (above - below <= 1e-12 * now)
            guess = (now + value / slope[items]).clamp(floor)
            trusted = (guess > below) & (guess < above) & (step < _SECANT_STEPS or step % 2 == 1)
            halved = ((below + above) / 2).where(above.isfinite(), 2 * now).clamp(floor)
            t[items] = now.where(done, guess.where(trusted, halved))
            items = items[~done]
        self.last = t, slope
        return result * size
