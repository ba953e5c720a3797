"""The paper's bounds on the error of the Dantzig selector, and on the bias left by de-biasing."""

import math
from dataclasses import dataclass

import torch

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.designs import GaussianDesign, read_design
from torchgeo_inv.geometry.gamma import asphericity_of
from torchgeo_inv.geometry.isometry import gordon_margin, isometry_of
from torchgeo_inv.geometry.quantity import Kind, Quantity, deviation, number, product
from torchgeo_inv.geometry.sampling import RTOL
from torchgeo_inv.geometry.spectrum import column_lengths
from torchgeo_inv.geometry.structures import Structure
from torchgeo_inv.geometry.widths import width_of
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import Design
from torchgeo_inv.validation import Values


@dataclass(frozen=True)
class ErrorBounds:
    """Upper bounds on the error h = θ̂ − θ. `float()` gives the one on ‖h‖₂.

    Attributes:
        l2: On ‖h‖₂: 2γλ/φ².
        atomic: On R(h): 2γ²λ/φ².
        prediction: On ‖Xh‖₂/√n: 2γλ/φ.
        gamma: The γ that was used.
        phi: The φ that was used.
    """

    l2: Quantity
    atomic: Quantity
    prediction: Quantity
    gamma: Quantity
    phi: Quantity

    def __float__(self) -> float:
        return float(self.l2)

    def bias(self, eta: Quantity | Values) -> Quantity:
        """Theorem 5: a bound on each entry of the bias of θ̂ + ΩXᵀ(y − Xθ̂)/n.

        ‖Δ‖∞ ≤ 2γ²λη/φ², if each row of Ω has R°(XᵀXΩⱼ/n − eⱼ) ≤ `eta`; for a gauge such as
        `Birkhoff`, with either sign.
        """
        return product("Theorem 5", number(eta, "eta"), (self.atomic, 1))


@torch.no_grad()
def error_bounds(
    norm: Norm,
    theta: Structure,
    X: Design | GaussianDesign,
    lam: Quantity | Values,
    *,
    gamma: Quantity | float | None = None,
    phi: Quantity | float | None = None,
    probability: float = 0.99,
    seed: int = 0,
) -> ErrorBounds:
    """Theorem 4: bounds on the error of `gi.Dantzig`, whenever the noise has R°(Xᵀε/n) ≤ λ.

    ‖θ̂ − θ‖₂ ≤ 2γλ/φ². With a `GaussianDesign` and the λ of `tuning_rule` this is Theorem 1, and
    the bounds' probability counts the chance that the noise is larger.

    Args:
        norm: A norm that penalises every coordinate.
        theta: The true θ, or a `Sparse` or `LowRank` that stands for it.
        X: A `GaussianDesign`, or one design or operator with full column rank.
        lam: The layer's λ.
        gamma: An upper bound on γ, in place of `asphericity`. For a gauge such as `Birkhoff`, it
            must bound R(−h)/‖h‖₂ on the cone too.
        phi: A lower bound on φ, in place of `lower_isometry`.
        probability: For a `GaussianDesign`, the least chance that φ's bound holds.
        seed: Of the draws.

    Example:
        >>> geo, norm = gi.geometry, gi.L1()
        >>> X = geo.GaussianDesign(n=2000, shape=5000)
        >>> bounds = geo.error_bounds(norm, geo.Sparse(5, 5000), X, geo.tuning_rule(norm, X, 0.1))
        >>> round(float(bounds), 1), round(bounds.l2.probability, 2)
        (0.3, 0.98)
    """
    cone, delta = TangentCone(norm, theta), deviation(probability)
    problem = read_design(norm, X, cone.theta)
    if cone.free:
        raise ValueError(
            "norm leaves coordinates unpenalised, so R°(Xᵀε/n) is infinite and λ does not bound "
            "their error. Project their columns out of X, and pass the others"
        )
    level = Quantity(number(lam, "lam"), "upper bound", "given")
    if isinstance(lam, Quantity) and lam.kind == "upper bound":
        level = lam
    gamma = asphericity_of(cone) if gamma is None else _given(gamma, "gamma", "upper bound")
    if phi is None:
        phi = isometry_of(cone, X, -1, "lower", probability, seed)
        if not phi.value and isinstance(X, GaussianDesign):
            needed = math.ceil(gordon_margin(cone, delta, seed) ** 2 + 0.5)
            raise ValueError(f"X has n={X.n} rows, and Lemma 4 keeps φ above 0 from n={needed}")
        if not phi.value:
            raise ValueError(
                f"X is {problem.design.n} × {cone.p} with dependent columns, so no bound keeps its "
                "φ above 0. If its entries are independent standard normals, pass a GaussianDesign"
            )
    phi = _given(phi, "phi", "lower bound")
    name = "Theorem 1" if level.probability < 1 and isinstance(X, GaussianDesign) else "Theorem 4"
    l2, atomic, prediction = (
        product(name, 2.0, (level, 1), (gamma, a), (phi, -b)) for a, b in ((1, 2), (2, 2), (1, 1))
    )
    return ErrorBounds(l2, atomic, prediction, gamma, phi)


@torch.no_grad()
def validity(
    norm: Norm, theta: Structure, X: Design | GaussianDesign, *, seed: int = 0
) -> Quantity:
    """Theorem 2's measure of the bias of the paper's intervals, against their standard error.

    γ²w(XA)²/√n, with X scaled to entries of mean square 1, as the paper's is. The intervals are
    valid as it tends to zero. The arguments are those of `error_bounds`.

    Example:
        >>> X = gi.geometry.GaussianDesign(n=200, shape=500)
        >>> round(float(gi.geometry.validity(gi.L1(), gi.geometry.Sparse(5, 500), X)))
        15
    """
    cone = TangentCone(norm, theta)
    problem = read_design(norm, X, cone.theta)
    if isinstance(X, GaussianDesign):
        n, square = X.n, 1.0
    else:
        n = problem.design.n
        square = float(column_lengths(problem.design, problem.y).square().mean()) / n
    if not square:
        raise ValueError("X is zero, so it gives no intervals")
    width = width_of(problem, X, RTOL, seed)
    return product("Theorem 2", n**-0.5 / square, (asphericity_of(cone), 2), (width, 2))


def _given(value: Quantity | float, name: str, kind: Kind) -> Quantity:
    if not number(value, name):
        raise ValueError(f"{name} must be positive, but is 0")
    if not isinstance(value, Quantity):
        return Quantity(float(value), kind, "given")
    if value.kind not in (kind, "exact"):
        raise ValueError(f"{name} must be exact or its {kind}, but is {value}")
    return value
