"""What is known in closed form about the face of a built-in norm's ball on which θ lies.

Norms are matched by their exact class, since a subclass may be another norm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.geometry.forms import as_blocks, tally
from torchgeo_inv.geometry.quantity import Quantity
from torchgeo_inv.norms import L1, Blocks, KSupport, LInf, Norm, Nuclear, Parts, Spectral

_TIE = 1e-5
"""Singular values and ties are read to this share of the largest, past float32's rounding."""


@dataclass(frozen=True)
class Face:
    """A point of the face, and the closed forms of its tangent cone that are known.

    Attributes:
        anchor: A point with θ's tangent cone, as far from the face's edges as is known.
        dimension: Computes the statistical dimension.
        gamma: The asphericity ratio, or an upper bound on it.
        log_share: The logarithm of the share of all directions that lie in the cone.
    """

    anchor: Tensor
    dimension: Callable[[], Quantity] | None = None
    gamma: Quantity | None = None
    log_share: float | None = None


def face_of(norm: Norm, theta: Tensor, kept: Tensor, zero: float) -> Face:
    """The face of `theta`, which is not zero, among the penalised coordinates `kept`.

    Entries and groups under the share `zero` of the largest count as zero.
    """
    known = _KNOWN.get(type(norm))
    return Face(theta) if known is None else known(norm, theta, kept, zero)


def _separable(norm: L1 | Blocks, theta: Tensor, kept: Tensor, zero: float) -> Face:
    flat, counts = as_blocks(norm, kept.flatten())
    lengths = flat.lengths(theta.flatten())
    active = lengths > zero * lengths.max()
    anchor = theta / lengths.where(active, torch.inf)[flat.labels].view_as(theta)
    rest = ~active & (counts > 0)
    inside, outside = (float(flat.weights[part].square().sum()) for part in (active, rest))
    p, gamma = int(counts.sum()), _asphericity(inside, outside)
    if not outside:
        return _half_space(anchor, p, gamma)

    def dimension() -> Quantity:
        from scipy.special import gammaincc, poch

        w, k, times = tally(flat.weights[rest], counts[rest])

        def distance(t: float) -> float:
            # E(χ − a)₊² from the upper partial moments of the χ distribution.
            a = t * w
            m0, m1, m2 = (
                2 ** (j / 2) * poch(k / 2, j / 2) * gammaincc((k + j) / 2, a * a / 2)
                for j in range(3)
            )
            return float(p + t * t * inside + (m2 - 2 * a * m1 + a * a * m0 - k) @ times)

        least = _minimum(distance, math.sqrt(p / inside))
        return Quantity(least, "upper bound", "least mean distance to a scaled subdifferential")

    return Face(anchor, dimension, gamma)


def _nuclear(norm: Nuclear, theta: Tensor, kept: Tensor, zero: float) -> Face:
    left, values, right = torch.linalg.svd(theta, full_matrices=False)
    r, (m, k) = int((values > _TIE * values[0]).sum()), sorted(theta.shape)
    anchor, gamma = left[:, :r] @ right[:r], _asphericity(r, m - r)
    if r == m:
        return _half_space(anchor, m * k, gamma)

    def dimension() -> Quantity:
        # The singular values of the block outside θ's spaces follow the Marchenko–Pastur law.
        ratio, angles = math.sqrt((m - r) / (k - r)), (np.arange(2000) + 0.5) * np.pi / 2000
        squares = 1 + ratio**2 + 2 * ratio * np.cos(angles)
        density, singular = np.sin(angles) ** 2 / squares, np.sqrt((k - r) * squares)

        def distance(t: float) -> float:
            excess = np.average((singular - t).clip(min=0) ** 2, weights=density)
            return float(r * (m + k - r + t * t) + (m - r) * excess)

        return Quantity(_minimum(distance, singular[0]), "estimate", "limit for large matrices")

    return Face(anchor, dimension, gamma)


def _signs(norm: LInf, theta: Tensor, kept: Tensor, zero: float) -> Face:
    tied = theta.abs() >= (1 - _TIE) * theta.abs().max()
    k = int(tied.sum())
    dimension = Quantity(theta.numel() - k / 2, "exact", "closed form of an orthant")
    return Face(theta.sign() * tied, lambda: dimension, _exact(1.0), -k * math.log(2))


def _orthogonal(norm: Spectral, theta: Tensor, kept: Tensor, zero: float) -> Face:
    left, values, right = torch.linalg.svd(theta, full_matrices=False)
    k = int((values >= (1 - _TIE) * values[0]).sum())
    # The polar cone is that of the semidefinite k × k matrices, which is its own polar.
    size = theta.numel() - k * (k + 1) / 4
    dimension = Quantity(size, "exact", "closed form of a semidefinite cone")
    share = -math.log(2) if k == 1 else None
    return Face(left[:, :k] @ right[:k], lambda: dimension, _exact(1.0), share)


def _k_support(norm: KSupport, theta: Tensor, kept: Tensor, zero: float) -> Face:
    support = theta.abs() > zero * theta.abs().max()
    s, p, k = int(support.sum()), theta.numel(), norm.k
    sizes = (theta.abs() * support).flatten().sort(descending=True).values
    places = torch.arange(k, 0, -1, device=sizes.device)
    level = (sizes.flip(0).cumsum(0).flip(0)[:k] / places).min()
    # Entries under the level count only by their signs and their sum, so even them out.
    pooled = support & (theta.abs() < level)
    anchor = (theta.sign() * theta[pooled].abs().mean()).where(pooled, theta * support)
    if s < k or s == p:
        return _half_space(anchor, p, _exact(math.sqrt(p / k)))
    # The least subgradient z is max(|θ|, level)/R on the support, and the others fill the rest of
    # the entries up to level/R. γ is at most the distance from any point of the dual ball to those
    # subgradients, scaled so that they reach 1/√k, which only k entries of such a point can pass.
    local = math.sqrt(1 + s / k) + float(sizes[:s].maximum(level).norm() / level) / math.sqrt(k)
    gamma = Quantity(min(local, math.sqrt(p / k)), "upper bound", "distance to the subdifferential")
    return Face(anchor, gamma=gamma)


def _parts(norm: Parts, theta: Tensor, kept: Tensor, zero: float) -> Face:
    # Both parts come from a solver, so its error is measured against the two together.
    floor = zero * theta.norm()
    left, values, right = torch.linalg.svd(theta[1], full_matrices=False)
    sparse = theta[0].sign() * (theta[0].abs() > floor / theta[0].numel() ** 0.5)
    return Face(torch.stack([sparse, left * (values > floor) @ right]))


def _half_space(anchor: Tensor, p: int, gamma: Quantity) -> Face:
    dimension = Quantity(p - 0.5, "exact", "closed form of a half-space")
    return Face(anchor, lambda: dimension, gamma, -math.log(2))


def _asphericity(inside: float, outside: float) -> Quantity:
    """γ from the squared weights of the active atoms and of the others.

    The worst direction shrinks all active atoms in step and spreads what that saves over the rest.
    """
    total = inside + outside
    return _exact(math.sqrt(total if inside >= outside else 4 * inside * outside / total))


def _exact(value: float) -> Quantity:
    return Quantity(value, "exact", "closed form")


def _minimum(convex: Callable[[float], float], end: float) -> float:
    from scipy.optimize import minimize_scalar

    return float(minimize_scalar(convex, bounds=(0, end), options={"xatol": 1e-9 * end}).fun)


_KNOWN: dict[type[Norm], Callable[[Any, Tensor, Tensor, float], Face]] = {
    L1: _separable,
    Blocks: _separable,
    Nuclear: _nuclear,
    LInf: _signs,
    Spectral: _orthogonal,
    KSupport: _k_support,
    Parts: _parts,
}
