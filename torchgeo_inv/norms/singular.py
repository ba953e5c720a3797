"""Soft-thresholding of singular values, with a derivative that is finite at ties and zeros."""

import torch
from torch import Tensor

from torchgeo_inv.devices import semidefinite_eigh, sharpened, tiny
from torchgeo_inv.implicit import Map, Pullback, attach, tracked, transforming
from torchgeo_inv.norms.base import or_one

_TRIM_FROM = 64
_WIDEST_EXPONENT = 460
"""Within this power of two, the squares of all values in reach are normal floats."""
_SHARP, _STRIDE, _REACH = 300, 30, 1e7
"""How far below its top value a pass is accurate, how far it is kept, and how far τ may lie."""


def shrink(matrix: Tensor, threshold: Map) -> Tensor:
    """U (Σ − τ)₊ Vᵀ for `matrix` = U Σ Vᵀ, where `threshold` maps the singular values to τ."""
    if matrix.shape[-2] < matrix.shape[-1]:
        return shrink(matrix.mT, threshold).mT
    squared = None if tiny(matrix) else _by_squares(matrix.detach(), threshold)
    if squared is None:
        left, values, right = torch.linalg.svd(matrix.detach(), full_matrices=False)
    elif torch.is_grad_enabled():
        # A left vector is inexact where its value is tiny, and then has as little weight below.
        right = squared[1].flip(-1).mT
        left = matrix.detach() @ right.mT
        values = left.norm(dim=-2)
        left /= or_one(values)[..., None, :]
    else:
        values, vectors, level = squared
        factor = (1 - level / values).nan_to_num_(1.0).clamp_(min=0)
        if factor.shape[-1] >= _TRIM_FROM and factor.numel():
            rank = max(1, int(factor.count_nonzero(-1).amax()))
            vectors, factor = vectors[..., -rank:], factor[..., -rank:]
        return (matrix @ vectors).mul_(factor[..., None, :]) @ vectors.mT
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

    thin = squared is not None and values.shape[-1] >= _TRIM_FROM and values.numel() > 0
    pullback = _derivative(left, values, right, level.detach()[..., None], thin)
    return attach(shrunk, [matrix, level], pullback, vectorised=True)


def _derivative(left: Tensor, values: Tensor, right: Tensor, level: Tensor, thin: bool) -> Pullback:
    """That of `shrink`, in the matrix and in τ. If `thin`, it may look at the rank to save work."""
    kept = (values - level).clamp(min=0)
    # Divided differences of σ ↦ (σ − τ)₊. Between two values on one side of τ it has a slope.
    active = (values > level) | (level == 0)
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

    side = values.shape[-1]
    r = int((active * torch.arange(1, side + 1, device=values.device)).amax()) if thin else side
    if 2 * r > side:
        return pullback
    r = max(r, 1)  # A slice from 0 is an alias, which a stack of gradients cannot pass.

    def thinly(grad: Tensor) -> list[Tensor]:
        # Between two values below τ all factors are zero, which leaves r rows and r columns.
        rotated = grad @ right[..., :r, :].mT
        rows, cols = left[..., :r].mT @ grad @ right.mT, left.mT @ rotated
        above = direct[..., :r, :] * rows + crossed[..., :r, :] * cols.mT
        below = (direct[..., :r] * cols + crossed[..., :r] * rows.mT)[..., r:, :]
        beside = left[..., r:] @ below + rotated * outside[..., :r]
        back = left[..., :r] @ (above @ right) + beside @ right[..., :r, :]
        return [back, -(rows.diagonal(dim1=-2, dim2=-1) * slope[..., :r]).sum(-1)]

    return thinly


def _by_squares(matrix: Tensor, threshold: Map) -> tuple[Tensor, Tensor, Tensor] | None:
    """The singular values in rising order, their right vectors, and τ with an axis added.

    MᵀM is twice as quick to decompose as M, and on a GPU far quicker. It blurs the values that are
    far below the top one, so those are decomposed again until they are sharp down to τ. There is
    None if τ is out of reach, or the squares leave the range of floats.
    """
    if matrix.dtype != torch.float64 or torch.compiler.is_compiling() or transforming():
        return None
    if (matrix.abs().amax((-2, -1)).frexp().exponent.abs() > _WIDEST_EXPONENT).any():
        return None
    squares, vectors = semidefinite_eigh(matrix.mT @ matrix)
    values = squares.clamp_(min=0).sqrt_()
    top = values[..., -1:]
    while True:
        level = threshold(values.flip(-1))[..., None]
        # At τ = 0 the value needs no vector, but its derivative in τ needs them all.
        reach = level if tracked(level) else level.where(level != 0, torch.inf)
        if (top <= _SHARP * reach).all():
            return values, vectors, level
        if not (top <= _REACH * reach).all():
            return None
        small = values.cummax(-1).values < top / _STRIDE
        values, vectors = sharpened(matrix, values, vectors, small)
        top = (values * small).amax(-1, keepdim=True).minimum(top / _STRIDE)


def cone_entries(shape: torch.Size) -> int:
    """The dense entries of the two semidefinite cones that a matrix norm and its dual need."""
    side = shape[-2] + shape[-1]
    return 2 * (side * (side + 1) // 2) ** 2
