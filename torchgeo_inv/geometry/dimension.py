"""The size of the tangent cone: its statistical dimension and its Gaussian width."""

import math
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.quantity import Quantity, require_choice, share
from torchgeo_inv.geometry.sampling import RTOL, mean, mean_length, simulate
from torchgeo_inv.geometry.structures import Structure
from torchgeo_inv.norms import Norm

_TOL = 1e-6
_WIDTH_RTOL, _PAIRS = 0.04, 512


@torch.no_grad()
def statistical_dimension(
    norm: Norm,
    theta: Structure,
    *,
    method: Literal["auto", "simulate", "formula"] = "auto",
    rtol: float = RTOL,
    seed: int = 0,
) -> Quantity:
    """The number of Gaussian measurements at which exact recovery of θ turns from rare to usual.

    δ(T) = E‖Π_T(g)‖², for the tangent cone T at θ and a standard normal g.

    Args:
        norm: Any norm.
        theta: One θ, or a `Sparse` or `LowRank` that stands for it.
        method: "auto" takes a closed form if it is exact, and simulates otherwise. "formula" also
            takes the upper bound for ℓ1 and disjoint groups, and the limit for the nuclear norm.
        rtol: The standard error to reach, relative to the value, within 32,768 draws.
        seed: Of the draws. The global generator is left alone.

    Example:
        >>> gi.geometry.statistical_dimension(gi.LInf(), torch.ones(100))
        50 (exact: closed form of an orthant)
        >>> size = gi.geometry.statistical_dimension(gi.L1(), gi.geometry.Sparse(100, 1000))
        >>> size.kind, round(float(size), -1)
        ('estimate', 330.0)
    """
    require_choice(method, "method", "auto", "simulate", "formula")
    share(rtol, "rtol")
    return dimension_of(TangentCone(norm, theta), method, rtol, seed)


@torch.no_grad()
def cone_width(norm: Norm, theta: Structure, *, rtol: float = RTOL, seed: int = 0) -> Quantity:
    """The Gaussian width of the tangent cone T at θ, within the unit ball B.

    w(B ∩ T) = E‖Π_T(g)‖, and w² ≤ δ(T) ≤ w² + 1. The arguments are those of
    `statistical_dimension`.

    Example:
        >>> round(float(gi.geometry.cone_width(gi.LInf(), torch.ones(100))))
        7
    """
    cone = TangentCone(norm, theta)
    value, stderr = _mean_power(cone, 1, rtol, seed)
    length = mean_length(cone.p)
    return Quantity(length * value, "estimate", "Monte Carlo", length * stderr)


def dimension_of(cone: TangentCone, method: str, rtol: float, seed: int) -> Quantity:
    """`statistical_dimension` of a cone that is already built."""
    known = None if method == "simulate" else closed_dimension(cone)
    if known is not None and (known.kind == "exact" or method == "formula"):
        return known
    if method == "formula":
        name = type(cone.norm).__name__
        raise ValueError(f"method='formula' knows none for {name} at this theta: leave it out")
    value, stderr = _mean_power(cone, 2, rtol, seed)
    return Quantity(cone.p * value, "estimate", "Monte Carlo", cone.p * stderr)


def closed_dimension(cone: TangentCone) -> Quantity | None:
    """The statistical dimension by formula, if there is one."""
    if cone.face is None:
        return Quantity(cone.free, "exact", "R(θ) = 0 leaves the unpenalised coordinates")
    if cone.face.dimension is None:
        return None
    known = cone.face.dimension()
    return replace(known, value=known.value + cone.free)


def projected_lengths(cone: TangentCone, draws: int, seed: int) -> Tensor:
    """‖Π_T(g)‖ and ‖g‖ for standard normal g, `(draws, 2)`."""

    def lengths(g: Tensor) -> Tensor:
        return torch.stack([cone.project(g, _TOL), g], 1).norm(dim=2)

    return simulate(lengths, cone.theta.flatten(), lambda _: draws, seed)


def transition_width(cone: TangentCone, size: float, seed: int) -> tuple[float, float]:
    """ω, the standard deviation of the intrinsic volumes, and its standard error. `size` is δ(T).

    ω² = Var‖Πg‖² − 2δ = E[‖Πg‖² + ‖Πh‖² − ‖Πg − Πh‖²/(1 − t)], where the correlation t of g and h
    has density 2(1 − t). Unlike a sample variance, this term concentrates as the cone grows.
    """
    p, most = cone.p, _PAIRS // 4 if cone.lifted else _PAIRS

    def statistic(draws: Tensor) -> Tensor:
        g, other, z = draws.split([p, p, 1], 1)
        t = 1 - torch.special.ndtr(z).sqrt()
        both = torch.cat([g, t * g + (1 - t**2).sqrt() * other])
        inside = cone.project(both, _TOL)
        # The polar cone has the same ω, and the smaller of the two has the less noise.
        a, b = (inside if 2 * size < p else both - inside).chunk(2)
        return (a**2 + b**2 - (a - b) ** 2 / (1 - t)).sum(1)

    def width(rows: Tensor) -> tuple[float, float]:
        value = math.sqrt(max(0.25, float(rows.mean())))
        return value, float(rows.std()) / math.sqrt(len(rows)) / (2 * value)

    def enough(rows: Tensor) -> int:
        value, stderr = width(rows)
        return min(most, math.ceil(len(rows) * (stderr / (_WIDTH_RTOL * value)) ** 2))

    return width(simulate(statistic, cone.theta.new_empty(2 * p + 1), enough, seed))


def _mean_power(cone: TangentCone, power: int, rtol: float, seed: int) -> tuple[float, float]:
    """E‖Π_T(u)‖ᵏ over unit vectors u: the length of g is independent of them, and is known."""
    axis = cone.theta.new_zeros(cone.p) if cone.face is None else cone.anchor
    support = ((axis != 0) | ~cone.kept).nonzero()[:, 0]

    def statistic(g: Tensor) -> Tensor:
        length = g.norm(dim=1)
        size = cone.project(g, min(rtol / 10, 1e-3)).norm(dim=1) / length
        # A narrow cone has most of its variance in the parts of g along θ and on its support.
        along = math.sqrt(cone.p) * (g @ axis) / length
        on = cone.p * (g[:, support].norm(dim=1) / length).square() - len(support)
        return torch.stack([size**power, along, along.square() - axis @ axis, on], 1)

    return mean(statistic, axis, rtol, seed)
