"""The two convex programs and their certificates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchgeo_inv.implicit import tracked
from torchgeo_inv.norms import Norm, Nuclear, Spectral
from torchgeo_inv.operators import Gram

_SHARE = 1e-2
"""The part of R°(b) that joins λ as the unit of the certificate, so that λ = 0 has one."""

_MOST_LAMS, _LEAST_SHARE = 100, 5e8
"""For λ > 0 that part is at most so many λ, and at least so many roundings of R°(b)."""

_IF_ROUGH = 0.03
"""A factor on both bounds, without which a loose tolerance would blur fits far below λ_max."""

FAINT = 1e-7
"""Below this share of λ_max, λ keeps nothing sparse, and its certificate asks for 12 digits."""


def below_top(lam: Tensor, lam_max: Tensor) -> Tensor:
    """Whether λ leaves a solution other than zero. Two roundings of λ_max count as equal."""
    return lam < (1 - 1e-12) * lam_max


class Point(NamedTuple):
    """A primal and a dual point, each `(b, p)`, and the `(b,)` iterations that found them."""

    theta: Tensor
    dual: Tensor
    iterations: Tensor

    def updated(self, items: Tensor, new: Point) -> Point:
        """With `new` in place of the points of `items`."""
        return Point(*(a.index_copy(0, items, b) for a, b in zip(self, new, strict=True)))


class Certificate(NamedTuple):
    """The relative gap and violation of a point, each `(b,)`."""

    gap: Tensor
    violation: Tensor

    @property
    def error(self) -> Tensor:
        """The larger of the two, and infinity where either is NaN."""
        return torch.maximum(self.gap, self.violation).nan_to_num(torch.inf, torch.inf)


class Proved(Point):
    """A point with bounds on its certificate, which would be dear to find again.

    Any point that is derived from it has none.
    """

    bounds: Certificate | None = None

    @classmethod
    def of(cls, point: Point, bounds: Certificate | None) -> Self:
        """`point`, with these `bounds`."""
        proved = cls(*point)
        proved.bounds = bounds
        return proved


def proof(point: Point) -> Certificate | None:
    """The bounds that `point` carries, if any."""
    return point.bounds if isinstance(point, Proved) else None


def joined(points: Sequence[Point]) -> Point:
    """One batch of all their items."""
    whole, proofs = Point(*map(torch.cat, zip(*points, strict=True))), [*map(proof, points)]
    if None in proofs:
        return whole
    return Proved.of(whole, Certificate(*map(torch.cat, zip(*proofs, strict=True))))


@dataclass(frozen=True)
class Program(ABC):
    """A batch of programs in G = XᵀX/n and b = Xᵀy/n, with one batch axis and flat vectors.

    Attributes:
        norm: The norm R.
        gram: The matrices G.
        b: `(b, p)`.
        lam: `(b,)`.
        rough: Whether it is solved loosely, only to be compared with its fits at other λ.
    """

    norm: Norm
    gram: Gram
    b: Tensor
    lam: Tensor
    rough: bool = False

    @property
    def shape(self) -> torch.Size:
        """The shape in which the norm takes θ."""
        return self.gram.design.shape

    @property
    def tracked(self) -> bool:
        """Whether autograd is recording, and X, y, λ or the norm asks for a gradient.

        X shows through b. A b that is not made from X must itself ask, for X to get a gradient.
        """
        # These two hold no tensor, and asking them would take a decomposition.
        asked = torch.is_grad_enabled() and type(self.norm) not in (Nuclear, Spectral)
        return tracked(self.b, self.lam) or (asked and tracked(self.dual_norm(self.b[:1])))

    @cached_property
    @torch.no_grad()
    def lam_max(self) -> Tensor:
        """R°(b), `(b,)`, without gradient."""
        return self.dual_norm(self.b)

    @property
    def live(self) -> Tensor:
        """Which items have a solution other than zero, `(b,)`."""
        return below_top(self.lam, self.lam_max)

    def select(self, items: Tensor) -> Self:
        """The programs of `items`."""
        part = replace(self, gram=self.gram.select(items), b=self.b[items], lam=self.lam[items])
        return part.knowing(self.lam_max[items])

    def knowing(self, lam_max: Tensor) -> Self:
        """Itself, spared the work of finding `lam_max`, which for a matrix is a decomposition."""
        vars(self)["lam_max"] = lam_max
        return self

    def residual(self, theta: Tensor) -> Tensor:
        """b − Gθ."""
        return self.b - self.gram(theta)

    def value(self, theta: Tensor) -> Tensor:
        """R(θ) for `(..., p)`."""
        return self.norm.forward(theta.unflatten(-1, self.shape))

    def dual_norm(self, v: Tensor) -> Tensor:
        """R°(v) for `(..., p)`."""
        return self.norm.dual(v.unflatten(-1, self.shape))

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        """The projection of `(..., p)` on the dual ball."""
        return self.norm.project(v.unflatten(-1, self.shape), radius).flatten(-len(self.shape))

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        """The prox of step·R at `(..., p)`."""
        return self.norm.prox(v.unflatten(-1, self.shape), step).flatten(-len(self.shape))

    @cached_property
    @torch.no_grad()
    def unit(self) -> Tensor:
        """What the certificate measures a violation against.

        One large column can put R°(b) so far above λ that a share of it would hide any error.
        """
        most = _SHARE * self.lam_max
        least = min(_SHARE, _LEAST_SHARE * self.gram.eps) * self.lam_max
        extra = (_MOST_LAMS * self.lam).maximum(least) * (_IF_ROUGH if self.rough else 1)
        return self.lam + extra.minimum(most).where(self.lam > 0, most)

    @property
    def faint(self) -> Tensor:
        """Which items have so small a positive λ that the certificate is near rounding, `(b,)`."""
        return (self.lam < FAINT * self.lam_max) & (self.unit < _SHARE * self.lam_max)

    def missed_slope(self, theta: Tensor, slope: Tensor, error: Tensor) -> Tensor:
        """What a penalised fit's gradient in λ lacks, if r − λs = `error` for θ's subgradient s.

        That gradient is −⟨u, s⟩, for the gradient u in b, `slope`. Where X cannot see, u is of size
        1/λ and magnifies the error in s, which r/λ has not. So s gives way to r/λ by the share that
        the norm has in the curvature along u.
        """
        dot = torch.linalg.vecdot
        bend = self.value(theta) / dot(theta, theta) * dot(slope, slope)
        whole = self.lam * bend + dot(slope, self.gram(slope)).clamp(min=0)
        return (-dot(slope, error) * bend / whole).nan_to_num(0, 0, 0) * (self.lam > 0)

    @abstractmethod
    def certify(self, theta: Tensor, dual: Tensor) -> Certificate:
        """How far the pair is from optimal, in units that ignore the scales of X and y."""


class DantzigProgram(Program):
    """min R(θ) subject to R°(b − Gθ) ≤ λ, whose dual is max ⟨μ, b⟩ − λR(μ) with R°(Gμ) ≤ 1."""

    def certify(self, theta: Tensor, dual: Tensor) -> Certificate:
        pair = torch.stack([theta, dual])
        fitted, slope = self.gram(pair)
        reach, steepness = self.dual_norm(torch.stack([self.b - fitted, slope]))
        primal, size = self.value(pair)
        shrink = steepness.clamp(min=1)
        gain = torch.linalg.vecdot(dual, self.b) / shrink
        gap = (primal - gain + self.lam * size / shrink).abs()
        return Certificate(
            _ratio(gap, primal + _SHARE * gain.abs()),
            _ratio((reach - self.lam).clamp(min=0), self.unit),
        )


class PenalizedProgram(Program):
    """min ½θᵀGθ − bᵀθ + λR(θ), optimal where r = b − Gθ has R°(r) ≤ λ and ⟨θ, r⟩ = λR(θ).

    Its dual point is r, which the certificate takes from θ.
    """

    def certify(self, theta: Tensor, dual: Tensor) -> Certificate:
        return self.judge(theta, self.residual(theta))

    def judge(self, theta: Tensor, residual: Tensor) -> Certificate:
        """The certificate of θ, for a solver that has just computed its `residual`."""
        return Certificate(self.gap(theta, residual, self.value(theta)), self.violation(residual))

    def gap(self, theta: Tensor, residual: Tensor, size: Tensor) -> Tensor:
        """How far ⟨θ, r⟩ is from λR(θ), `(b,)`, given R(θ) as `size`."""
        gap = (self.lam * size - torch.linalg.vecdot(theta, residual)).abs()
        return _ratio(gap, self.unit * size)

    def violation(self, residual: Tensor) -> Tensor:
        """How far R°(r) is above λ, `(b,)`."""
        return _ratio((self.dual_norm(residual) - self.lam).clamp(min=0), self.unit)


def program_named(name: str) -> type[Program]:
    """The program that a user's `program=` option names."""
    if name not in ("penalized", "dantzig"):
        raise ValueError(f"program must be 'penalized' or 'dantzig', but is {name!r}")
    return DantzigProgram if name == "dantzig" else PenalizedProgram


def _ratio(error: Tensor, unit: Tensor) -> Tensor:
    return error / unit.clamp(min=torch.finfo(unit.dtype).tiny)
