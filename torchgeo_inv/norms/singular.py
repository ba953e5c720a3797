"""Soft-thresholding of singular values, with a derivative that is finite at ties and zeros."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgeo_inv.implicit import attach, tracked
from torchgeo_inv.norms.base import may_branch

_TRIM_FROM = 64


def shrink(matrix: Tensor, threshold: Callable[[Tensor], Tensor]) -> Tensor:
    """U (Σ − τ)₊ Vᵀ for `matrix` = U Σ Vᵀ, where `threshold` maps the singular values to τ."""
    if matrix.shape[-2] < matrix.shape[-1]:
        return shrink(matrix.mT, threshold).mT
    if may_branch():
        # MᵀM is twice as quick to decompose, and as accurate unless τ is far below the top value.
        squares, vectors = torch.linalg.eigh(matrix.mT @ matrix)
        values = squares.clamp_(min=0).sqrt_()
        level = threshold(values.flip(-1))[..., None]
        if (
            matrix.dtype == torch.float64
            and ((values[..., -1:] <= 300 * level) | (level == 0)).all()
        ):
            factor = (1 - level / values).nan_to_num_(1.0).clamp_(min=0)
            if factor.shape[-1] >= _TRIM_FROM:
                rank = max(1, int(factor.count_nonzero(-1).amax()))
                vectors, factor = vectors[..., -rank:], factor[..., -rank:]
            return (matrix @ vectors).mul_(factor[..., None, :]) @ vectors.mT
    left, values, right = torch.linalg.svd(matrix.detach(), full_matrices=False)
    moving = values
    if tracked(matrix):
        moving = attach(
            values, [matrix], lambda grad: [(left * grad[..., None, :]) @ right], vectorised=True
        )
    level = threshold(moving).expand(values.shape[:-1])
    kept = (values - level.detach()[..., None]).clamp(min=0)
    shrunk = (left * kept[..., None, :]) @ right
    if not tracked(matrix, level):
        return shrunk

    # Divided differences of σ ↦ (σ − τ)₊. Between two values on one side of τ it has a slope.
    active = (values > level.detach()[..., None]) | (level.detach()[..., None] == 0)
    slope = active.to(values.dtype)
    across = active[..., :, None] != active[..., None, :]
    difference = (kept[..., :, None] - kept[..., None, :]) / (
        values[..., :, None] - values[..., None, :]
    )
    symmetric = difference.where(across, slope[..., :, None])
    total = values[..., :, None] + values[..., None, :]
    skew = ((kept[..., :, None] + kept[..., None, :]) / total).where(total > 0, slope[..., :, None])
    outside = (kept / values).where(values > 0, slope)[..., None, :]
    direct, crossed = (symmetric + skew) / 2 - outside, (symmetric - skew) / 2

    def pullback(grad: Tensor) -> list[Tensor]:
        rotated = grad @ right.mT
        core = left.mT @ rotated
        back = left @ (direct * core + crossed * core.mT) + rotated * outside
        return [back @ right, -(core.diagonal(dim1=-2, dim2=-1) * slope).sum(-1)]

    return attach(shrunk, [matrix, level], pullback, vectorised=True)


def cone_entries(shape: torch.Size) -> int:
    """The dense entries of the two semidefinite cones that a matrix norm and its dual need."""
    side = shape[-2] + shape[-1]
    return 2 * (side * (side + 1) // 2) ** 2
