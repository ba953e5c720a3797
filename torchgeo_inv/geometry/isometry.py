"""The local isometry constants: how a design shrinks and stretches the tangent cone."""

import math

import torch
from torch import Tensor

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.designs import GaussianDesign, read_design
from torchgeo_inv.geometry.dimension import closed_dimension, projected_lengths
from torchgeo_inv.geometry.quantity import Kind, Quantity, Side, deviation, require_choice
from torchgeo_inv.geometry.sampling import mean_length
from torchgeo_inv.geometry.search import climb
from torchgeo_inv.geometry.spectrum import largest_singular_value, least_singular_value
from torchgeo_inv.geometry.structures import Structure
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import Design

_DRAWS = 64


def lower_isometry(
    norm: Norm,
    theta: Structure,
    X: Design | GaussianDesign,
    *,
    side: Side = "lower",
    probability: float = 0.99,
    seed: int = 0,
) -> Quantity:
    """The lower isometry constant φ: θ is recovered from exact data if it is positive.

    φ = inf ‖Xh‖/(√n‖h‖) over the tangent cone at θ. Its lower bound is Lemma 4 for a
    `GaussianDesign`. For a given X it is the least singular value, which is 0 if n < p.

    Args:
        norm: Any norm.
        theta: One θ, or a `Sparse` or `LowRank` that stands for it.
        X: One design `(n, *shape)`, an operator, or a `GaussianDesign`.
        side: "lower" for the bound that the theorems need, or, for a given X, "upper" for the best
            value that a search of the cone finds.
        probability: For a `GaussianDesign`, the least chance that the bound holds.
        seed: Of the draws.

    Example:
        >>> gi.geometry.lower_isometry(gi.L1(), [1.0, 0.0, 0.0, 0.0], 2 * torch.eye(4))
        1 (lower bound: least singular value)
    """
    return isometry_of(TangentCone(norm, theta), X, -1, side, probability, seed)


def upper_isometry(
    norm: Norm,
    theta: Structure,
    X: Design | GaussianDesign,
    *,
    side: Side = "upper",
    probability: float = 0.99,
    seed: int = 0,
) -> Quantity:
    """The upper isometry constant ψ, which limits what any estimator can learn from X.

    ψ = sup ‖Xh‖/(√n‖h‖) over the tangent cone at θ. The arguments are those of `lower_isometry`,
    with the sides exchanged. For a given X the upper bound is the largest singular value.

    Example:
        >>> gi.geometry.upper_isometry(gi.L1(), [1.0, 0.0, 0.0, 0.0], 2 * torch.eye(4))
        1 (upper bound: largest singular value)
    """
    return isometry_of(TangentCone(norm, theta), X, 1, side, probability, seed)


@torch.no_grad()
def isometry_of(
    cone: TangentCone,
    X: Design | GaussianDesign,
    sign: int,
    side: Side,
    probability: float,
    seed: int,
) -> Quantity:
    """ψ if `sign` is 1, and φ if it is −1."""
    require_choice(side, "side", "lower", "upper")
    delta, problem = deviation(probability), read_design(cone.norm, X, cone.theta)
    design, like, scale = problem.design, problem.y, problem.design.n**-0.5
    kind: Kind = "upper bound" if side == "upper" else "lower bound"
    proven = (side == "upper") == (sign > 0)
    if isinstance(X, GaussianDesign):
        if not proven:
            raise ValueError(f"side={side!r} searches a given X, and X is a GaussianDesign")
        value = max(0.0, mean_length(X.n) + sign * gordon_margin(cone, delta, seed))
        return Quantity(value / math.sqrt(X.n), kind, "Lemma 4", probability=probability)
    if proven and sign < 0:
        least = float(least_singular_value(design, like))
        return Quantity(scale * least, kind, "least singular value")
    top = float(largest_singular_value(design, like))
    if proven:
        return Quantity(scale * top, kind, "largest singular value")

    def move(h: Tensor) -> Tensor:
        pull = design.rmatvec(design.matvec(h.to(like))).to(h) / (top**2 or 1.0)
        return pull if sign > 0 else h - 0.99 * pull

    best = climb(cone, move, lambda h: sign * design.matvec(h.to(like)).norm(dim=1).to(h), seed)
    return Quantity(scale * abs(best), kind, "local search")


def gordon_margin(cone: TangentCone, delta: float, seed: int) -> float:
    """w + δ: how far ‖Xh‖ strays from its mean on the cone, but for a chance of exp(−δ²/2)."""
    known = closed_dimension(cone)
    if known is not None and known.kind != "estimate":
        return math.sqrt(known.value) + delta
    # A projection's length is 1-Lipschitz in g, so a slightly larger δ covers the mean's error too.
    width = float(projected_lengths(cone, _DRAWS, seed)[:, 0].mean())
    return width + delta * math.sqrt(1 + 1 / _DRAWS)
