"""Which of a fit's selected columns no other column could stand in for."""

import math

import torch
from torch import Tensor

from torchgeo_inv.operators import WORKSPACE


@torch.no_grad()
def decisive(unit: Tensor, y: Tensor, candidates: Tensor) -> Tensor:
    """The `candidates`, a mask `(b, p)`, that beat their best substitute by a wide margin.

    Each candidate in turn is swapped, in a least-squares fit on all of them, for the best other
    column. It is decisive if twice the log-likelihood then falls by more than 2 log p.

    Args:
        unit: The columns, `(p, n)`, of unit length or zero.
        y: The responses, `(b, n)`.
        candidates: The columns that a fit has selected for each.
    """
    p, n = unit.shape
    count = candidates.sum(1)
    if not count.any():
        return candidates
    result, coarse = torch.zeros_like(candidates), unit.T.float()
    # Items of like size share a block, so that little of it is padding.
    size = max(1, WORKSPACE // 16 // (max(p, n) * int(count.amax())))
    scratch = coarse.new_empty(2, min(size, len(y)) * int(count.amax()), p)
    for items in count.argsort()[int((count == 0).sum()) :].split(size):
        on, index = candidates[items].to(y).topk(int(count[items].amax()))
        chosen = unit[index] * on[..., None]
        factor = torch.linalg.cholesky(chosen @ chosen.mT + torch.diag_embed(1 - on + 1e-10))
        whiten = torch.linalg.solve_triangular(factor, torch.eye(on.shape[1]).to(y), upper=False)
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
        torch.mm(basis.flatten(0, 1).float(), coarse, out=overlap.flatten(0, 1))
        torch.bmm(lost.float(), overlap, out=share)
        left = (1 - overlap.square_().sum(1)).clamp(min=1e-5)
        left.masked_fill_(candidates[items], math.inf)
        # The gain of column k once j is gone.
        length = torch.addcmul(left[:, None], share, share, out=overlap)
        inner = share.mul_(stake).add_(((residual * scale).float() @ coarse)[:, None])
        best = inner.square_().div_(length).amax(2)
        margin = (stake[..., 0].square() - best) / (rss * scale.square())
        evidence = (n - count[items, None]) * margin.log1p()
        passed = (on > 0) & (evidence > 2 * math.log(max(p, 100)))
        result[items] = result[items].scatter(1, index, passed)
    return result
