"""The Sudakov estimate of the tangent cone, and the minimax rate."""

import math

import torch
from torch.nn.functional import normalize

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.designs import GaussianDesign, read_design
from torchgeo_inv.geometry.dimension import dimension_of
from torchgeo_inv.geometry.isometry import isometry_of
from torchgeo_inv.geometry.quantity import Quantity, Side, number, product, require_choice
from torchgeo_inv.geometry.sampling import RTOL, normal
from torchgeo_inv.geometry.structures import Structure
from torchgeo_inv.geometry.volume import MOST_ENTRIES, volume_of
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import Design

_POINTS = 1024
_PACKINGS = 16


@torch.no_grad()
def sudakov(norm: Norm, theta: Structure, *, side: Side = "lower", seed: int = 0) -> Quantity:
    """The Sudakov estimate of the tangent cone T at θ, within the unit ball B.

    e = sup ε√log N(ε), where N(ε) balls of radius ε cover B ∩ T. The lower bound is the better of
    a packing and of v/√(2·2.718…) from the `volume_ratio` v, and has that function's size limit.
    The upper bound, at any size, is √(2π·log 2·δ(T)).

    Args:
        norm: Any norm.
        theta: One θ, or a `Sparse` or `LowRank` that stands for it.
        side: "lower" for the bound that Theorem 6 needs, or "upper".
        seed: Of the draws.

    Example:
        >>> gi.geometry.sudakov(gi.LInf(), [1.0, 1.0])
        0.5887 (lower bound: packing)
    """
    require_choice(side, "side", "lower", "upper")
    cone = TangentCone(norm, theta)
    if side == "lower":
        return _sudakov(cone, volume_of(cone, seed), seed)
    # N points that lie ε apart have a width of at least ε/√2 times the mean of the largest of N
    # normals, and that mean is at least √(log N/(π log 2)).
    factor = Quantity(math.sqrt(2 * math.pi * math.log(2)), "upper bound", "")
    size = dimension_of(cone, "auto", RTOL, seed)
    return product("Sudakov's minoration", 1.0, (factor, 1), (size, 0.5))


@torch.no_grad()
def minimax_rate(
    norm: Norm,
    theta: Structure,
    X: Design | GaussianDesign,
    sigma: float,
    *,
    probability: float = 0.99,
    seed: int = 0,
) -> Quantity:
    """Theorem 6: the rate below which no estimator's squared error falls, over θ's tangent cone.

    σ²·max(e, v)²/(nψ²), from `sudakov`, `volume_ratio` and `upper_isometry`. The theorem multiplies
    it by a constant that it does not state, so it compares designs and structures, and is no bound
    on an error.

    Args:
        norm: Any norm.
        theta: One θ within the size limit of `volume_ratio`.
        X: One design `(n, *shape)`, an operator, or a `GaussianDesign`.
        sigma: The standard deviation of one noise term.
        probability: For a `GaussianDesign`, the least chance that ψ's bound holds.
        seed: Of the draws.

    Example:
        >>> float(gi.geometry.minimax_rate(gi.LInf(), torch.ones(16), 4 * torch.eye(16), 2.0))
        1.0
    """
    cone, variance = TangentCone(norm, theta), number(sigma, "sigma") ** 2
    n = X.n if isinstance(X, GaussianDesign) else read_design(norm, X, cone.theta).design.n
    volume, psi = volume_of(cone, seed), isometry_of(cone, X, 1, "upper", probability, seed)
    if not psi.value:
        raise ValueError("X is zero, so no estimator has a rate")
    size = max(volume, _sudakov(cone, volume, seed), key=float)
    return product("Theorem 6's rate, without its constant", variance / n, (size, 2), (psi, -2))


def _sudakov(cone: TangentCone, volume: Quantity, seed: int) -> Quantity:
    # N(ε) balls hold the volume, and ε√(d·log(v/(ε√d))) is at most v/√(2·2.718…).
    factor = Quantity(1 / math.sqrt(2 * math.e), "lower bound", "")
    by_volume = product("volume", 1.0, (factor, 1), (volume, 1))
    if cone.p > MOST_ENTRIES:
        return by_volume
    # Projection favours the cone's edges, which lie far apart.
    h = cone.project(normal((_POINTS, cone.p), cone.theta, seed))
    points = torch.cat([0 * h[:1], normalize(h[h.norm(dim=1) > 0.1], dim=1)])
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    # Take the farthest point each time. No ball of radius under half their gap holds two of them.
    gaps, best = distances[:_PACKINGS], 0.0
    for count in range(2, len(points) // 4):
        gap, farthest = gaps.max(1)
        best = max(best, float(gap.max()) / 2 * math.sqrt(math.log(count)))
        gaps = gaps.minimum(distances[farthest])
    return max(by_volume, Quantity(best, "lower bound", "packing"), key=float)
