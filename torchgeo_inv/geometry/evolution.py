"""The error of the penalised program on a large Gaussian design, by state evolution.

θ̂ is distributed as prox(θ + τg, κ), where nτ² = σ² + E‖θ̂ − θ‖² and λ = κ(1 − df/n), and df is the
mean divergence of that prox.
"""

import math
from collections.abc import Callable
from functools import cache

from torch import Tensor

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.quantity import Quantity
from torchgeo_inv.geometry.sampling import normal
from torchgeo_inv.geometry.widths import atom_width

_ENTRIES = 2**17


def evolve(
    cone: TangentCone, truth: Tensor, error: float, sigma: float, start: float, seed: int
) -> Quantity:
    """The n, near `start`, at which the root mean square error is `error`."""
    half = normal((min(64, max(4, _ENTRIES // cone.p)), *cone.shape), truth, seed)
    # Pairs of opposite draws cancel the shrinkage out of the divergence.
    g = half.new_tensor([1, -1]).view(2, 1, *[1] * truth.ndim) * half
    point = truth - cone.center.view_as(truth)
    width = float(atom_width(cone.norm, cone.shape, seed=seed))
    risks: list[Tensor] = []

    def surplus(spare: float) -> float:
        n = cone.free + spare
        tau, lam = math.hypot(sigma, error) / math.sqrt(n), sigma * width * math.sqrt(spare) / n

        def excess(kappa: float) -> float:
            h = cone.norm.prox(point + tau * g, truth.new_tensor(kappa)) - point
            risks[:] = [h.square().flatten(2).sum(2).mean(0)]
            return kappa / lam * (1 - float((g * h).flatten(2).sum(2).mean()) / (tau * n)) - 1

        if lam:
            excess(_root(excess, lam))
            return math.log(error**2 / float(risks[0].mean()))
        return math.log(error**2 / (cone.p * tau**2))

    n = cone.free + _root(surplus, start)
    spread = float(risks[0].std() / risks[0].mean()) / math.sqrt(len(half)) if risks else 0.0
    return Quantity(math.ceil(n), "estimate", "state evolution", n * spread)


def _root(rising: Callable[[float], float], start: float) -> float:
    """The positive root of a function that rises through zero, found on a log scale."""
    from scipy.optimize import brentq

    logged = cache(lambda x: rising(start * 2**x))
    step = -1 if logged(0) > 0 else 1
    for near in range(0, 60 * step, step):
        if logged(near) * logged(near + step) <= 0:
            return float(start * 2 ** brentq(logged, near, near + step, xtol=1e-3))
    raise ValueError("no number of measurements gives this error: theta is too small beside it")
