"""Rounds of over-relaxed ADMM steps for a Lasso on unit columns U, for many responses at once.

They share one U, `(p, n)`, or each has its own, `(b, p, n)`.
"""

import copy
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.implicit import tracked
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.operators import identity
from torchgeo_inv.operators.dense import multiply

_STEPS = 4
_OVERSHOOT = 1.7
_WIDE, _LARGE = 8, 2**19
"""From this p/n and this np, a step on few columns is worth the search for them."""
_NEAR, _FEW = 0.7, 0.25


class Round(NamedTuple):
    """The Douglas–Rachford variable `before` the last step and after it, and that step's parts.

    Attributes:
        dual: `before`, clipped to the thresholds, `(b, p)`.
        residual: What the step's dense half leaves of y, `(b, n)`.
        image: U·point, `(b, n)`, or `(b, 0)` if it is not at hand.
    """

    before: Tensor
    point: Tensor
    dual: Tensor
    residual: Tensor
    image: Tensor

    @property
    def move(self) -> Tensor:
        """From the sparse half of the last step to its dense half."""
        return (self.point - self.before).div_(_OVERSHOOT)


class Steps:
    """The steps on one factorisation of `columns`.

    Attributes:
        unit: U.
        size: ρ, the weight of the proximal term, `(1,)` or `(b, 1)`.
    """

    def __init__(self, columns: Columns) -> None:
        p, n, unit = columns.p, columns.n, columns.unit
        self.size = columns.bulk[..., None] * min(1, n / p)
        self._screens = unit.ndim == 2 and p >= _WIDE * n and n * p >= room(_LARGE, unit)
        shift = self.size[..., None] * identity(min(n, p), unit)
        factor = torch.linalg.cholesky(columns.gram + shift)
        # The factors of (UᵀU + ρI)⁻¹Uᵀ, transposed, from the smaller of the two Gram matrices.
        if self._screens:
            self._ridge = [torch.cholesky_inverse(factor), unit.T.contiguous()]
        else:
            solved = torch.cholesky_solve(unit.mT if n <= p else unit, factor)
            self._ridge = [(solved if n <= p else solved.mT).contiguous()]
        self.unit = unit.contiguous() if self._screens else unit

    def take(self, items: Tensor) -> Steps:
        """Those of the responses `items`, which rise."""
        if self.unit.ndim == 2 or len(items) == len(self.unit):
            return self
        part, fields = copy.copy(self), (self.unit, self.size, *self._ridge)
        part.unit, part.size, *part._ridge = (v.index_select(0, items) for v in fields)
        return part

    def ridge(self, y: Tensor, center: Tensor | None = None) -> Tensor:
        """The θ that minimises ‖y − Uθ‖² + ρ‖θ − `center`‖², `(b, p)`."""
        if center is None:
            return reduce(multiply, self._ridge, y)
        return center + self.ridge(_added(y, center, self.unit, -1))

    def __call__(self, y: Tensor, point: Tensor, image: Tensor, high: Tensor) -> Round:
        """A round from `point`, with its `image` as in `Round`, under the thresholds `high`."""
        if self._screens and (found := self._screened(y, point, image, high)):
            return found
        low = -high.detach()
        for _ in range(_STEPS):
            dual = _clipped(point, low, high)
            misfit = _added(y, point.add(dual, alpha=-2), self.unit, -1)
            pull = reduce(multiply, self._ridge[:-1], misfit)
            before, point = point, point.add(dual, alpha=-_OVERSHOOT)
            point = _added(point, pull, self._ridge[-1], _OVERSHOOT)
        fit = (point - before).div_(_OVERSHOOT).add_(before - dual)
        return Round(before, point, dual, _added(y, fit, self.unit, -1), y[:, :0])

    def rescaled(self, last: Round, high: Tensor, growth: Tensor) -> tuple[Tensor, Tensor]:
        """The point and image that keep their θ when `high` grows by the share `growth`."""
        dual, image = _clipped(last.point, -high.detach(), high), last.image
        if image.numel():
            theta = last.point - dual
            index = theta.any(0).nonzero()[:, 0]
            image = image.addcmul(growth, image - theta[:, index] @ self.unit[index])
        return last.point.addcmul(growth, dual), image

    def _screened(self, y: Tensor, point: Tensor, image: Tensor, high: Tensor) -> Round | None:
        """The same round, if few columns pass their thresholds, by one product in place of nine.

        The others act through U·point alone. That product shows whether any has passed.
        """
        near = (point.abs() > _NEAR * high).any(0)
        while len(index := near.nonzero()[:, 0]) <= _FEW * len(near):
            image = image if image.numel() else point @ self.unit
            thetas, pulls, end = self._steps_on(index, y, point, image, high)
            points = [point]
            for fit in (pulls @ self._ridge[-1]).index_add_(2, index, thetas):
                points.append(points[-1].lerp(fit, _OVERSHOOT))
            reach = torch.stack(points[:-1]).detach().abs_().amax(0)
            if not ((reach > high).any(0) & ~near).any():
                dual = _clipped(points[-2], -high.detach(), high)
                return Round(points[-2], points[-1], dual, self.size * pulls[-1], end)
            near = near | (reach > _NEAR * high).any(0)
        return None

    def _steps_on(
        self, index: Tensor, y: Tensor, point: Tensor, image: Tensor, high: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each step's θ on `index`, and its residual over ρ; and the last point's image."""
        own, point, high = self.unit.index_select(0, index), point[:, index], high[:, index]
        low, thetas, pulls = -high.detach(), [], []
        for _ in range(_STEPS):
            thetas.append(point - _clipped(point, low, high))
            fitted = thetas[-1] @ own
            misfit = (y + image).sub(fitted, alpha=2)
            pulls.append(misfit @ self._ridge[0])
            point = point.lerp(torch.addmm(thetas[-1], pulls[-1], own.T), _OVERSHOOT)
            image = image.lerp(
                (fitted + misfit).addcmul(pulls[-1], self.size, value=-1), _OVERSHOOT
            )
        return torch.stack(thetas), torch.stack(pulls), image


def _clipped(point: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`point` within ±`high`, with a far quicker backward pass than that of `clamp`."""
    inside = point.detach().clamp(low, high.detach())
    if not tracked(point, high):
        return inside
    side = (point.detach() - inside).sign_()
    return (point * (1 - side.abs())).addcmul(side, high)


def _added(base: Tensor, vectors: Tensor, matrix: Tensor, alpha: float) -> Tensor:
    """`base` plus `alpha` times `vectors`, `(b, i)`, times one `matrix` or each its own."""
    if matrix.ndim == 2:
        return torch.addmm(base, vectors, matrix, alpha=alpha)
    return base.add(multiply(vectors, matrix), alpha=alpha)
