"""The asphericity ratio: how large the norm can be on the tangent cone's unit vectors."""

import math

import torch
from torch import Tensor

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.quantity import Quantity, Side, require_choice
from torchgeo_inv.geometry.sampling import normal
from torchgeo_inv.geometry.search import STEPS, climb
from torchgeo_inv.geometry.structures import Structure
from torchgeo_inv.norms import L1, Blocks, Norm, Parts
from torchgeo_inv.operators import WORKSPACE

_MOST_AXES = 2**15


@torch.no_grad()
def asphericity(norm: Norm, theta: Structure, *, side: Side = "upper", seed: int = 0) -> Quantity:
    """The local asphericity ratio γ, which turns the size of the noise into an error.

    γ = sup R(h)/‖h‖₂ over the tangent cone at θ. It is exact for ℓ1, disjoint groups, ℓ∞, and the
    nuclear and spectral norms. For s of p entries it is 2√(s(1 − s/p)) up to s = p/2.

    Args:
        norm: Any norm.
        theta: One θ, or a `Sparse` or `LowRank` that stands for it.
        side: Where γ is not known exactly: "upper" for the bound that the theorems need, or
            "lower" for the best value that a search of the cone finds.
        seed: Of the search's starts.

    Example:
        >>> gi.geometry.asphericity(gi.L1(), gi.geometry.Sparse(10, 100))
        6 (exact: closed form)
    """
    require_choice(side, "side", "upper", "lower")
    return asphericity_of(TangentCone(norm, theta), side, seed)


def asphericity_of(cone: TangentCone, side: Side = "upper", seed: int = 0) -> Quantity:
    """`asphericity` of a cone that is already built."""
    known = cone.require_face().gamma
    if known is not None and (known.kind == "exact" or side == "upper"):
        return known
    if side == "upper":
        return Quantity(_everywhere(cone), "upper bound", "over all directions")
    # At a kink of the norm, a nudge picks an extreme subgradient, which lets the search leave it.
    nudge = 1e-3 / math.sqrt(cone.p) * normal((cone.p,), cone.theta, seed, 1)
    z = 0 * nudge

    def move(h: Tensor) -> Tensor:
        nonlocal z
        return (z := cone.subgradient(h + nudge))

    # ⟨z, h⟩ is at most R(h), however roughly a solver found z. Each such step is a solve.
    steps = 12 if cone.lifted else STEPS
    best = climb(cone, move, lambda h: torch.linalg.vecdot(z, h), seed, steps)
    return Quantity(best, "lower bound", "local search")


def _everywhere(cone: TangentCone) -> float:
    """A bound on R(h)/‖h‖ for every h that the atoms span."""
    simple, p, like = cone.lift.norm, cone.p, cone.theta
    if cone.permutations:
        return cone.shape[0] - 1.0
    if type(simple) is Blocks:
        return float(simple.weights.norm())
    if type(simple) is Parts:
        return min(float(simple.gamma) * math.sqrt(p), math.sqrt(min(cone.shape)))
    if type(simple) is L1:
        # The least-squares weights of h are one way to write it.
        atoms = cone.atoms()
        return math.sqrt(len(atoms)) * float(torch.linalg.matrix_norm(torch.linalg.pinv(atoms), 2))
    if p > _MOST_AXES:
        raise ValueError(
            f"theta has {p} entries, and for a norm of your own γ is bounded only up to "
            f"{_MOST_AXES}. Take side='lower', or give the error bounds a gamma of your own"
        )
    # R(h) ≤ Σ|hⱼ|·R(±eⱼ), by the triangle inequality.
    places, total = torch.arange(p, device=like.device), 0.0
    for part in places.split(max(1, WORKSPACE // p)):
        axes = (part[:, None] == places).to(like)
        total += float(cone.value(axes).maximum(cone.value(-axes)).square().sum())
    return math.sqrt(total)
