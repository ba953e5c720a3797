"""The volume ratio of the tangent cone."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.quantity import Quantity
from torchgeo_inv.geometry.sampling import normal
from torchgeo_inv.geometry.structures import Structure
from torchgeo_inv.norms import Norm
from torchgeo_inv.norms.permutations import centred
from torchgeo_inv.operators import identity

MOST_ENTRIES = 36
_RAYS, _LIFTED_RAYS = 2**15, 2**12
_ROUNDS = 7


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
    return volume_of(TangentCone(norm, theta), seed)


def volume_of(cone: TangentCone, seed: int) -> Quantity:
    """`volume_ratio` of a cone that is already built."""
    known, p = cone.require_face().log_share, cone.p
    if known is not None:
        return Quantity(math.sqrt(p) * math.exp(known / p), "exact", "closed form")
    if p > MOST_ENTRIES:
        raise ValueError(
            f"theta has {p} entries, and a cone's volume and packings can be sampled only up to "
            f"{MOST_ENTRIES}. In more dimensions, cone_width bounds the volume ratio from above"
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
