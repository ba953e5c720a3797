"""The error of the penalised program on a large Gaussian design, by state evolution.

θ̂ is distributed as prox(θ + τg, κ), where nτ² = σ² + E‖θ̂ − θ‖² and λ = κ(1 − df/n), and df is the
mean divergence of that prox.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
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
    spread = math.hypot(sigma, error)
    if cone.free == cone.p:
        return Quantity(math.ceil(cone.p * (spread / error) ** 2), "estimate", "state evolution")
    half = normal((min(64, max(4, _ENTRIES // cone.p)), *cone.shape), truth, seed)
    # Pairs of opposite draws cancel the shrinkage out of the divergence.
    g = torch.stack([half, -half])
    point = truth - cone.center.view_as(truth)
    width = atom_width(cone.norm, cone.shape, seed=seed)

    def misses(spare: float, ratio: float) -> Tensor:
        """The two equations on each pair of draws, at n = free + `spare` and κ = `ratio`·λ."""
        n = cone.free + spare
        tau, lam = spread / math.sqrt(n), sigma * width.value * math.sqrt(spare) / n
        h = cone.norm.prox(point + tau * g, truth.new_tensor(ratio * lam)) - point
        risk, df = ((h * v).flatten(2).sum(2).mean(0) for v in (h, g / tau))
        return torch.stack([ratio * (1 - df / n) - 1, 1 - risk / error**2])

    @cache
    def balanced(spare: float) -> float:
        return _root(lambda ratio: float(misses(spare, ratio)[0].mean()), 1.0)

    spare = _root(lambda spare: -math.log(1 - misses(spare, balanced(spare))[1].mean()), start)
    # The delta method: the inverse Jacobian carries the equations' errors to n.
    ratio, step = balanced(spare), 1.02
    here = misses(spare, ratio)
    moved = torch.stack([misses(step * spare, ratio), misses(spare, step * ratio)], 1)
    pull = torch.linalg.pinv((moved - here[:, None]).mean(2))[0] * (step - 1) * spare
    drawn = (pull @ here).std() / math.sqrt(len(half))
    stderr = math.hypot(drawn, pull[0] * width.stderr / width.value)
    return Quantity(math.ceil(cone.free + spare), "estimate", "state evolution", stderr)


def _root(rising: Callable[[float], float], start: float) -> float:
    """The positive root of a function that rises through zero, found on a log scale."""
    from scipy.optimize import brentq

    logged = cache(lambda x: rising(start * 2**x))
    step = -1 if logged(0) > 0 else 1
    for near in range(0, 60 * step, step):
        if logged(near) * logged(near + step) <= 0:
            return float(start * 2 ** brentq(logged, near, near + step, xtol=1e-3))
    raise ValueError("no number of measurements gives this error: theta is too small beside it")
