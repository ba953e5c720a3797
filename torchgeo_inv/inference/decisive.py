"""Which of a fit's selected columns no other column could stand in for."""

import math

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.operators import WORKSPACE, identity

_BANDWIDTH = 4.0
"""About the change in the evidence that half a standard error makes, near the threshold."""


@torch.no_grad()
def decisive(unit: Tensor, y: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The `candidates` that beat their best substitute by a wide margin, and what that costs.

    Each candidate in turn is swapped, in a least-squares fit on all of them, for the best other
    column. It is decisive if twice the log-likelihood then falls by more than 2 log p.

    A fit that stops shrinking a column jumps where the evidence crosses that threshold. Stein's
    formula counts a jump as degrees of freedom: its height, times the density of the data at it.

    Args:
        unit: The columns, `(p, n)` or each response's own, `(b, p, n)`, of unit length or zero.
        y: The responses, `(b, n)`.
        candidates: The columns that a fit has selected for each, a mask `(b, p)`.

    Returns:
        The mask of the decisive ones, and each column's degrees of freedom per unit of the
        penalty that it would be freed of, `(b, p)`.
    """
    p, n = unit.shape[-2:]
    count = candidates.sum(1)
    cost = y.new_zeros(candidates.shape)
    if not count.any():
        return candidates, cost
    threshold = 2 * math.log(max(p, 100))
    result, coarse = torch.zeros_like(candidates), unit.mT.float()
    # Items of like size share a block, so that little of it is padding.
    size = max(1, room(WORKSPACE // 16, y) // (max(p, n) * int(count.amax())))
    scratch = coarse.new_empty(2, min(size, len(y)) * int(count.amax()), p)
    for items in count.argsort()[int((count == 0).sum()) :].split(size):
        on, index = candidates[items].to(y).topk(int(count[items].amax()))
        every = coarse if unit.ndim == 2 else coarse[items]
        chosen = unit.expand(len(y), p, n)[items[:, None], index] * on[..., None]
        factor = torch.linalg.cholesky(chosen @ chosen.mT + torch.diag_embed(1 - on + 1e-10))
        whiten = torch.linalg.solve_triangular(factor, identity(on.shape[1], y), upper=False)
        basis = whiten @ chosen
        loadings = basis @ y[items, :, None]
        residual = y[items] - (loadings.mT @ basis)[:, 0]
        # Row j, in the basis, is the direction that the fit loses with candidate j.
        lost = torch.nn.functional.normalize(whiten.mT, dim=2)
        # The search over all columns only ranks them, so single precision serves.
        rss = residual.square().sum(1, keepdim=True).clamp(min=1e-300)
        scale = (rss + loadings.square().sum(1)).rsqrt()
        stake = (lost @ loadings * scale[..., None]).float()
        overlap, share = scratch[:, : on.numel()].unflatten(1, on.shape)
        torch.matmul(basis.float(), every, out=overlap)
        torch.bmm(lost.float(), overlap, out=share)
        left = (1 - overlap.square_().sum(1)).clamp(min=1e-5)
        left.masked_fill_(candidates[items], math.inf)
        # The gain of column k once j is gone.
        length = torch.addcmul(left[:, None], share, share, out=overlap)
        inner = share.mul_(stake).add_((residual * scale).float()[:, None] @ every)
        best, rival = inner.square_().div_(length).max(2)
        own, noise, spare = stake[..., 0].abs(), rss * scale.square(), n - count[items, None]
        margin = (own.square() - best) / noise
        excess = (spare * margin.log1p() - threshold).nan_to_num(-math.inf)
        result[items] = result[items].scatter(1, index, (on > 0) & (excess > 0))
        # The jump is along the lost direction, of which the substitute follows a part.
        followed = 1 - left.gather(1, rival) / length.gather(2, rival[..., None])[..., 0]
        slope = 2 * spare * scale * (own - (best * followed).sqrt()) / (noise * (1 + margin))
        density = (-0.5 * (excess / _BANDWIDTH).square()).exp() / (_BANDWIDTH * math.tau**0.5)
        each = (on * whiten.norm(dim=1) * slope * density).nan_to_num(0, 0, 0).clamp(min=0)
        cost[items] = cost[items].scatter(1, index, each)
    return result, cost
