"""The Sudakov estimate and the volume ratio of the tangent cone, and the minimax rate."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.designs import GaussianDesign, read_design
from torchgeo_inv.geometry.dimension import dimension_of
from torchgeo_inv.geometry.isometry import isometry_of
from torchgeo_inv.geometry.quantity import Quantity, Side, number, product, require_choice
from torchgeo_inv.geometry.sampling import RTOL, normal
from torchgeo_inv.geometry.structures import Structure
from torchgeo_inv.norms import Norm
from torchgeo_inv.norms.permutations import centred
from torchgeo_inv.operators import Design, identity

_MOST_ENTRIES = 36
_RAYS = 2**15
_LIFTED_RAYS = 2**12
_ROUNDS = 7
_POINTS = 1024
_PACKINGS = 16


@torch.no_grad()
def volume_ratio(norm: Norm, theta: Structure, *, seed: int = 0) -> Quantity:
    """The volume ratio of the tangent cone T at θ, within the unit ball B.

    v = √d·(vol(B ∩ T)/vol(B))^(1/d), in the d dimensions that T spans. It is exact at any size for
    ℓ∞ and for half-spaces. Other cones are sampled, for θ of up to 36 entries: beyond that, the
    directions that carry their volume are too rare to be drawn.

    Args:
        norm: Any norm.
        theta: One θ, or a `Sparse` or `LowRank` that stands for it.
        seed: Of the draws.

    Example:
        >>> gi.geometry.volume_ratio(gi.LInf(), torch.ones(16))
        2 (exact: closed form)
    """
    return _volume_ratio(TangentCone(norm, theta), seed)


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
        return _sudakov(cone, _volume_ratio(cone, seed), seed)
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
    volume, psi = _volume_ratio(cone, seed), isometry_of(cone, X, 1, "upper", probability, seed)
    if not psi.value:
        raise ValueError("X is zero, so no estimator has a rate")
    size = max(volume, _sudakov(cone, volume, seed), key=float)
    return product("Theorem 6's rate, without its constant", variance / n, (size, 2), (psi, -2))


def _volume_ratio(cone: TangentCone, seed: int) -> Quantity:
    known, p = cone.require_face().log_share, cone.p
    if known is not None:
        return Quantity(math.sqrt(p) * math.exp(known / p), "exact", "closed form")
    if p > _MOST_ENTRIES:
        raise ValueError(
            f"theta has {p} entries, and a cone's volume and packings can be sampled only up to "
            f"{_MOST_ENTRIES}. In more dimensions, cone_width bounds the volume ratio from above"
        )
    # Unpenalised coordinates add to the dimension, and leave the share of directions as it is.
    basis = _across(cone)
    d = len(basis) + 1 + cone.free
    if not len(basis):
        return Quantity(math.sqrt(d) * 0.5 ** (1 / d), "exact", "closed form of a ray")
    shares = _shares(cone, basis, seed)
    value = math.sqrt(d) * float(shares.mean()) ** (1 / d)
    spread = float(shares.std() / shares.mean()) / math.sqrt(len(shares))
    return Quantity(value, "estimate", "Monte Carlo", value * spread / d)


def _across(cone: TangentCone) -> Tensor:
    """Orthonormal rows that span, with the anchor, what the atoms span. So does the cone."""
    units = torch.ones_like(cone.anchor).diag()
    if cone.permutations:
        units = centred(units.unflatten(1, cone.shape)).flatten(1)
    spanning = normalize(cone.adjoint(units).T, dim=1, eps=1e-300)
    across = spanning - (spanning @ cone.anchor)[:, None] * cone.anchor
    _, values, vectors = torch.linalg.svd(across, full_matrices=False)
    # Atoms in float32 stray from their span by less than this.
    return vectors[values > 1e-6 * math.sqrt(len(across))]


def _shares(cone: TangentCone, basis: Tensor, seed: int) -> Tensor:
    """Draws whose mean is the share of directions that lie in the cone; `basis` spans it across θ.

    The cone holds −θ. So given a direction across θ, the chance to lie in it is a tail of Student's
    t. If a few directions carry most of that, they are drawn more often and weighted less.
    """
    from scipy.special import stdtr

    m, count = len(basis), _LIFTED_RAYS if cone.lifted else _RAYS
    stretch = identity(m, basis)
    for batch in range(1, _ROUNDS + 1):
        g = normal((count, m), basis, seed, batch)
        rays = g @ stretch.T
        lengths = rays.norm(dim=1)
        rays = rays / lengths[:, None]
        tails = stdtr(m, -math.sqrt(m) * cone.depths(rays @ basis).cpu().numpy())
        shares = torch.from_numpy(tails).to(g) * stretch.det() * (g.norm(dim=1) / lengths) ** m
        if _effective(shares) >= count / (4 * 2**batch):
            return shares
        while _effective(shares) < count / 8:
            shares = shares.clamp(min=1e-300).sqrt()
        stretch = torch.linalg.cholesky(m * rays.T * (shares / shares.sum()) @ rays)
    raise ValueError(
        f"the cone at theta is too uneven for its volume to be sampled in {m + 1} dimensions. "
        "cone_width bounds the volume ratio from above"
    )


def _effective(weights: Tensor) -> float:
    """How many equal weights are worth as much."""
    return float((weights / weights.sum()).square().sum().reciprocal())


def _sudakov(cone: TangentCone, volume: Quantity, seed: int) -> Quantity:
    # N(ε) balls hold the volume, and ε√(d·log(v/(ε√d))) is at most v/√(2·2.718…).
    factor = Quantity(1 / math.sqrt(2 * math.e), "lower bound", "")
    by_volume = product("volume", 1.0, (factor, 1), (volume, 1))
    if cone.p > _MOST_ENTRIES:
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
