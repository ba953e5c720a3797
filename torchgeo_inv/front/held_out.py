"""The folds' errors on the rows that they did not see."""

import torch
from torch import Tensor

from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.implicit import Map
from torchgeo_inv.operators import Kronecker, identity, rows_of


def held_out(folds: Standardized, test: Tensor, loss: Map = torch.square) -> Map:
    """From the folds' θ at k values of λ, `(k, folds, *shape)`, to their k errors.

    Each is the mean `loss` of the residuals under the weights `test`, `(folds, n)`.
    """
    design, y, m = folds.raw.design, folds.raw.y, folds.raw.design.responses
    weights, index = test.topk(int(test.count_nonzero(1).amax()))
    rows = rows_of(design, index)
    # Each response's intercept is its mean of y, less its means of the columns times θ.
    targets = y[index] - (folds.average * y.reshape(-1, m)).sum(1).gather(1, index % m)
    if isinstance(design, Kronecker):
        centres = design.left.rmatvec(folds.average[..., 0])
        layout, formula = (-1, m), "kfpm,fp->kfm"
    else:
        shares = (folds.average * identity(m, y)[:, None, None]).flatten(2)
        centres = design.rmatvec(shares) * (not design.diagonal)
        layout, formula = (-1, 1), "kfpi,mfp->kfm"

    def errors(theta: Tensor) -> Tensor:
        coef = theta.flatten(2) * folds.units
        shifts = torch.einsum(formula, coef.unflatten(2, layout), centres)
        shifts = shifts if m == 1 else shifts.take_along_dim(index[None] % m, 2)
        losses = loss(rows.matvec(coef).sub_(targets).sub_(shifts))
        return losses.mul_(weights).sum((1, 2)) / weights.sum()

    return errors
