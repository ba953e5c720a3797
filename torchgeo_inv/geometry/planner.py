"""How many Gaussian measurements an experiment needs."""

import math
from statistics import NormalDist
from typing import Literal

import torch

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.dimension import closed_dimension, dimension_of, transition_width
from torchgeo_inv.geometry.evolution import evolve
from torchgeo_inv.geometry.quantity import Quantity, number, require_choice, share
from torchgeo_inv.geometry.rehearsal import MOST_ENTRIES, fits, rehearse
from torchgeo_inv.geometry.sampling import RTOL
from torchgeo_inv.geometry.structures import LowRank, Sparse, Structure
from torchgeo_inv.norms import Norm
from torchgeo_inv.programs import program_named

_STRONG = 30
_LARGE = 2**17
"""From so many entries, draws take many seconds, and a formula is as good."""


@torch.no_grad()
def plan_recovery(
    norm: Norm, theta: Structure, *, probability: float = 0.95, seed: int = 0
) -> Quantity:
    """The number of Gaussian measurements, free of noise, from which λ = 0 recovers θ exactly.

    n = δ(T) + ω·Φ⁻¹(`probability`), rounded up. δ(T) is the statistical dimension, and ω² is the
    variance of the cone's intrinsic volumes, which sets the width of the transition.

    Args:
        norm: Any norm.
        theta: One θ, or a `Sparse` or `LowRank` that stands for it.
        probability: The wanted chance of recovery.
        seed: Of the draws.

    Example:
        >>> int(gi.geometry.plan_recovery(gi.LInf(), torch.ones(100), probability=0.5))
        50
    """
    score = NormalDist().inv_cdf(share(probability, "probability"))
    cone = TangentCone(norm, theta)
    p, width, stderr = cone.p, 0.0, 0.0
    known = closed_dimension(cone) if p >= _LARGE else None
    size = dimension_of(cone, "auto", RTOL, seed) if known is None else known
    if score and cone.face is not None and known is not None:
        # This bound on ω is close for a narrow cone, and slight beside δ for any other.
        width = math.sqrt(2 * max(0.0, min(size.value, p - size.value)))
    elif score and cone.face is not None:
        width, stderr = transition_width(cone, size.value, seed)
    n = min(p, max(1, math.ceil(size.value + score * width)))
    return Quantity(n, "estimate", "phase transition", math.hypot(size.stderr, score * stderr))


@torch.no_grad()
def plan_error(
    norm: Norm,
    theta: Structure,
    error: float,
    sigma: float,
    *,
    program: Literal["dantzig", "penalized"] = "dantzig",
    method: Literal["auto", "simulate", "formula"] = "auto",
    seed: int = 0,
) -> Quantity:
    """The number of Gaussian measurements at which the median of ‖θ̂ − θ‖₂ is `error`.

    It plans for standard normal entries in X, and for the layer with `lam=gi.Calibrated(sigma)`.

    Args:
        norm: Any norm.
        theta: One θ at its true size, or a `Sparse` or `LowRank` for one well above the noise.
        error: The wanted ℓ2 error.
        sigma: The standard deviation of one noise term.
        program: "dantzig" for `gi.Dantzig`, or "penalized" for `gi.Penalized`.
        method: "simulate" solves drawn problems, for min(n, p)·p up to 2²⁵. "formula" solves the
            state evolution of "penalized", which needs only the prox and is a limit for large p.
            "auto" simulates, except for "penalized" past 2²⁰.
        seed: Of the draws.

    Example:
        >>> n = gi.geometry.plan_error(gi.L1(), gi.geometry.Sparse(5, 100), error=0.2, sigma=1.0)
        >>> round(int(n), -3)
        1000
    """
    kind = program_named(program)
    require_choice(method, "method", "auto", "simulate", "formula")
    error, sigma = number(error, "error"), number(sigma, "sigma")
    if not error or not sigma:
        raise ValueError("error and sigma must be positive. Without noise, use plan_recovery")
    if method == "formula" and program == "dantzig":
        raise ValueError("method='formula' holds only for program='penalized'")
    cone = TangentCone(norm, theta)
    truth = cone.theta * (_STRONG * error if isinstance(theta, Sparse | LowRank) else 1.0)
    if not cone.free and (reach := float((truth.flatten() - cone.center).norm())) <= error:
        raise ValueError(
            f"error={error:g} needs no measurement: the estimate without data is {reach:.3g} from "
            "theta. Give theta at its true size"
        )
    size = max(1.0, dimension_of(cone, "auto", 10 * RTOL, seed).value)
    start = size * (1.5 + 2 * (sigma / error) ** 2)
    if method == "auto" and program == "penalized" and not fits(start, cone.p, MOST_ENTRIES // 32):
        method = "formula"
    if method == "formula":
        return evolve(cone, truth, error, sigma, start, seed)
    return rehearse(kind, norm, truth, error, sigma, size, start, seed)
