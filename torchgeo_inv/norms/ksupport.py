"""The k-support norm: sparse parameters whose non-zeros are correlated."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.norms.base import ConicForm, Norm, may_branch, root
from torchgeo_inv.validation import at_least

_NEWTON_STEPS = 7


class KSupport(Norm):
    """The norm whose atoms are the unit vectors with at most k non-zeros.

    Its dual R°(v) is the ℓ2 norm of the k largest |vⱼ|. At k = 1 it is ℓ1, and at k = p it is ℓ2.

    Args:
        k: The size of an atom's support.
        ndim: The number of axes of θ.

    Example:
        >>> float(gi.KSupport(2).dual(torch.tensor([3.0, 1.0, -4.0])))
        5.0
    """

    rescalable = True

    def __init__(self, k: int, *, ndim: int = 1) -> None:
        super().__init__()
        self.k, self.ndim = at_least(k, 1, "k"), at_least(ndim, 1, "ndim")

    def check(self, shape: torch.Size) -> None:
        if self.k > shape.numel():
            raise ValueError(f"k={self.k} is more than the {shape.numel()} entries of θ")

    def forward(self, theta: Tensor) -> Tensor:
        # The large entries count in ℓ2, and the rest are pooled at a common level.
        sizes = theta.flatten(-self.ndim).abs().sort(descending=True).values
        tails = sizes.flip(-1).cumsum(-1).flip(-1)[..., : self.k]
        places = torch.arange(self.k, 0, -1, device=theta.device)
        level = (tails / places).amin(-1, keepdim=True)
        return root((sizes * sizes.maximum(level)).sum(-1))

    def dual(self, v: Tensor) -> Tensor:
        return root(v.flatten(-self.ndim).square().topk(self.k).values.sum(-1))

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        """Entries above a level u shrink by a factor ρ, and the others are capped at ρu.

        With z the sorted magnitudes, ρ = radius/√Σ_{j≤k} max(zⱼ, u)², and u solves
        Φ(u) = Φ(ρu) for Φ(t) = kt + Σ(zⱼ − t)₊, which is least between z_{k+1} and z_k.
        """
        flat, k = v.flatten(-self.ndim), self.k
        radius = radius[..., None]
        sizes = pad(flat.abs().sort(descending=True).values, (0, 1))
        sums = pad(sizes.cumsum(-1), (1, 0))
        squares = pad(sizes[..., :k].square().cumsum(-1), (1, 0))
        with torch.no_grad():
            large, capped, level = _bracket(sizes, sums, squares, radius, k)
        # In the bracket, (k − large)·u + (capped − k)·ρu is the sum of the capped entries.
        pool = sums.gather(-1, capped) - sums.gather(-1, large)
        energy, places = squares.gather(-1, large), (k - large).to(v.dtype)
        pull, tiny = (capped - k) * radius, torch.finfo(v.dtype).tiny ** 0.5

        def newton(level: Tensor) -> Tensor:
            total = energy.addcmul(places, level.square()).clamp(min=tiny)
            shrunk = pull * total.rsqrt()
            return level + (pool - (places + shrunk) * level) / (places + shrunk * energy / total)

        impatient = may_branch()
        with torch.no_grad():
            for _ in range(_NEWTON_STEPS):
                level, previous = newton(level), level
                if impatient and (level <= previous * (1 + 1e-4)).all():
                    break
        level = newton(level)  # One step from the root carries the root's gradient.
        total = energy.addcmul(places, level.square()).clamp(min=tiny)
        factor = (radius * total.rsqrt()).clamp(max=1)
        size = flat.abs()
        small = flat.where(size < factor * level, flat.sign() * factor * level)
        return (factor * flat).where(size >= level, small).reshape(v.shape)

    def face(self, theta: Tensor) -> Tensor:
        return theta != 0

    def prox_jacobian(self, v: Tensor, x: Tensor, index: Tensor) -> Tensor:
        # The projection v − x is ρv on the large entries and ±c on the capped ones. ρ and c follow
        # v through two equations: Φ(c/ρ) = Φ(c), and R°(v − x) = radius.
        moved, size = x != 0, (v - x).abs()
        count = moved.sum(-1, keepdim=True)
        cap = size.where(moved, torch.inf).amin(-1, keepdim=True).where(count >= self.k, 0.0)
        factor = (size / v.abs()).where(moved, 1.0).amin(-1, keepdim=True)
        large = moved & (size > cap + 1e-13 * v.abs().amax(-1, keepdim=True))
        values, signs = v * large, v.sign() * (moved & ~large)
        places, energy = self.k - large.sum(-1, True), values.square().sum(-1, True)
        by_factor, by_cap = -places * cap / factor.square(), places / factor + count - self.k
        determinant = by_factor * places * cap - by_cap * factor * energy
        pull = factor.square() * values
        d_factor = (places * cap * signs + by_cap * pull) / determinant
        d_cap = (by_factor * pull + factor * energy * signs) / -determinant
        coupled = torch.stack([values, signs], -1) @ torch.stack([d_factor, d_cap], -2)
        return (moved.to(v.dtype) - factor * large).diag_embed() - coupled.nan_to_num_(0, 0, 0)

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        p, k = shape.numel(), self.k

        def rotated(x: Any, a: Any, b: Any) -> Any:
            return cp.SOC(a + b, cp.vstack([2 * x, a - b]))  # xⱼ² ≤ aⱼbⱼ

        def value(x: Any, w: Any) -> tuple[Any, list[Any]]:
            # R(x) is the least ½(t + Σxⱼ²/sⱼ) with 0 ≤ sⱼ ≤ t and Σsⱼ ≤ kt.
            t, share, cost = cp.Variable(), cp.Variable(p), cp.Variable(p)
            rules = [rotated(x, share, cost), share <= t, cp.sum(share) <= k * t]
            return w[0] * (t + cp.sum(cost)) / 2, rules

        def ball(v: Any, w: Any) -> list[Any]:
            level, excess = cp.Variable(), cp.Variable(p, nonneg=True)
            return [rotated(v, level + excess, w[0]), k * level + cp.sum(excess) <= w[0]]

        return ConicForm(k, torch.ones(1, device="cpu"), value, ball)

    def extra_repr(self) -> str:
        return f"k={self.k}" + ("" if self.ndim == 1 else f", ndim={self.ndim}")


def _bracket(
    sizes: Tensor, sums: Tensor, squares: Tensor, radius: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """How many entries lie above u, how many above ρu, and a level just below u.

    Φ(u) − Φ(ρu) rises with u and is concave between the kinks of Φ, so Newton's method climbs to
    its root from the last kink below it. The kinks that u passes are tested first, and then, on
    the piece that this leaves, those that ρu passes.
    """
    spare = torch.arange(k - 1, k - 1 - sizes.shape[-1], -1, device=sizes.device)
    heights = sums[..., 1:].addcmul(spare, sizes)
    top, rest = sizes[..., :k], sizes[..., k:]
    rising, falling = (v.contiguous() for v in heights.tensor_split([k], -1))
    # For each of the k largest, the point at the same height on the falling side of Φ.
    beyond = torch.searchsorted(falling, rising)
    lower = (sums[..., k:].gather(-1, beyond) - rising) / beyond
    total = squares[..., 1:].addcmul(spare[:k], top.square())
    above = (radius * top > lower * total.sqrt()) & (beyond > 0) & (top > top[..., -1:])
    large = above.sum(-1, keepdim=True)
    places = k - large
    upper = (falling - sums.gather(-1, large)) / places
    inner = radius * upper < rest * (squares.gather(-1, large) + places * upper.square()).sqrt()
    level = (upper * inner).amax(-1, keepdim=True).maximum(sizes.gather(-1, large))
    return large, k + inner.sum(-1, keepdim=True), level
