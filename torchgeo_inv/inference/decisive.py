"""Which of a fit's selected columns no other column could stand in for."""

import math

import torch
from torch import Tensor

from torchgeo_inv.operators import WORKSPACE

_MARGIN = 2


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
    result = torch.zeros_like(candidates)
    # Items of like size share a block, so that little of it is padding.
    size = max(1, WORKSPACE // 16 // (max(p, n) * max(1, int(count.amax()))))
    for items in count.argsort().split(size):
        on, index = candidates[items].to(y).topk(max(1, int(count[items].amax())))
        chosen = unit[index] * on[..., None]
        factor = torch.linalg.cholesky(chosen @ chosen.mT + torch.diag_embed(1 - on + 1e-10))
        whiten = torch.linalg.solve_triangular(factor, torch.eye(on.shape[1]).to(y), upper=False)
        basis = whiten @ chosen
        loadings = basis @ y[items, :, None]
        residual = y[items] - (loadings.mT @ basis)[:, 0]
        # Row j, in the basis, is the direction that the fit loses with candidate j.
        lost = torch.nn.functional.normalize(whiten.mT, dim=2)
        stake, overlap = lost @ loadings, basis @ unit.T
        left = (
            (1 - overlap.square().sum(1)).clamp(min=1e-8).masked_fill(candidates[items], math.inf)
        )
        share = lost @ overlap
        regained = torch.addcmul((residual @ unit.T)[:, None], stake, share).square_()
        best = regained.div_(share.square_().add_(left[:, None])).amax(2)
        margin = (stake[..., 0].square() - best) / residual.square().sum(1, keepdim=True)
        evidence = (n - count[items, None]) * margin.log1p()
        passed = (on > 0) & (evidence > _MARGIN * math.log(max(p, 100)))
        result[items] = result[items].scatter(1, index, passed)
    return result
