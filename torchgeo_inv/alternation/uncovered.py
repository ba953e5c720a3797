"""Inference's ℓ1 pilot on several responses, for a θ that the path has taken for noise."""

import torch
from torch import Tensor

from torchgeo_inv.alternation.responses import Responses
from torchgeo_inv.calibration import Hidden
from torchgeo_inv.inference.fits import relaxed_fit
from torchgeo_inv.norms import L1
from torchgeo_inv.operators import WORKSPACE, Dense, Kronecker, left_factor
from torchgeo_inv.programs import Problem


def uncovered(
    model: Responses, sizes: Tensor, score: Tensor, df: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Its residuals, `(*batch, n, m)`, and their df, or None if the design is too large to read.

    Each response has its root mean square in `sizes`, and its ‖r‖/(n − df) and df so far in `score`
    and `df`, all `(*batch, m)`. Unless they share one design, a fit is made only where θ may be
    `Hidden`. Elsewhere the residuals are the responses.
    """
    design, m = model.problem.design, model.m
    read, spent = left_factor(design), model.problem.spent // m
    if read.n * read.p > WORKSPACE:
        return None
    Y = model.Y.expand(*model.problem.batch_shape, -1, -1)
    if isinstance(design, Kronecker):
        left, used = _fitted(Problem(L1(), read, Y.movedim(-1, 0), spent=spent))
        return left.movedim(0, -1), used.movedim(0, -1)
    if model.owner is None:
        whole = model.whitened(sizes.square().diag_embed(), False).problem
        left, used = _if_hidden(whole, (score / sizes).norm(dim=-1) / m, df.sum(-1))
        return left.unflatten(-1, (-1, m)) * sizes[..., None, :], used[..., None] / m
    X = design.dense(Y)
    blocks = (Dense(X[..., k::m, model.owner == k], 1) for k in range(m))
    each = [
        _if_hidden(Problem(L1(), block, Y[..., k], spent=spent), score[..., k], df[..., k])
        for k, block in enumerate(blocks)
    ]
    left, used = (torch.stack(field, -1) for field in zip(*each, strict=True))
    return left, used


def _if_hidden(problem: Problem, score: Tensor, df: Tensor) -> tuple[Tensor, Tensor]:
    hidden, y = Hidden(problem)(score, df), problem.y.expand(*score.shape, -1)
    left, used = _fitted(problem) if hidden.any() else (y, df)
    return left.where(hidden[..., None], y), used * hidden


def _fitted(problem: Problem) -> tuple[Tensor, Tensor]:
    theta, df = relaxed_fit(problem, L1())
    return problem.y - problem.design.matvec(theta), df
