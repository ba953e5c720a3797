"""Weighting, centring and scaling, as an operator, and the way back to the user's scale."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.operators import Dense, Operator, Residualized, Scaled
from torchgeo_inv.programs import Problem


@dataclass(frozen=True)
class Standardized:
    """A problem made ready for the layers, once for each row of sample weights.

    Attributes:
        problem: Rows are times √weight, columns and y are centred, and columns are times `scale`.
        scale: `(*batch, p)`: 1/sd for a standardised column, else 1, and 0 for a constant one.
        center: The column means, `(*batch, p)`; zero without an intercept.
        offset: The mean of y, `(*batch,)`; zero without an intercept.
    """

    problem: Problem
    scale: Tensor
    center: Tensor
    offset: Tensor

    @classmethod
    def of(cls, raw: Problem, weights: Tensor, intercept: bool, standardize: bool) -> Standardized:
        """`raw` under `weights`, `(*batch, n)`. All batch items share one copy of X."""
        design, n = raw.design, raw.design.n
        share = weights / weights.sum(-1, keepdim=True)
        shift = share.new_zeros(design.p)
        if intercept and isinstance(design, Dense):
            # Centring in the products alone would lose the digits of a column with a large mean.
            shift = design.matrix.mean(0, dtype=share.dtype)
            design = Dense((design.matrix - shift).unflatten(-1, design.shape), len(design.shape))
        # Observed entries keep their diagonal Gram matrix: their intercept is the mean of y.
        centred = intercept and not design.diagonal
        center = design.rmatvec(share) * centred
        offset = share @ raw.y * intercept
        power = design.squares(share)
        variance = power - center.square()
        rounding = 1e3 * torch.finfo(design.dtype or share.dtype).eps
        varies = (variance > rounding * power) & (variance > (1e-15 * shift).square())
        scale = varies.to(share.dtype)
        if standardize and raw.norm.rescalable:
            scale = scale * variance.where(varies, 1.0).rsqrt()
        rows = (n * share).sqrt()
        ready: Operator = Scaled(design, rows, scale)
        if centred:
            ready = Residualized(ready, share.sqrt()[..., None, :])
        y = raw.y - offset[..., None]
        # What centring leaves of a constant response is rounding error, not something to fit.
        y = rows * y * (y.abs() > 1e-14 * offset.abs()[..., None]).any(-1, keepdim=True)
        spent = int(intercept) + int((weights == 0).sum(-1).amax())
        return cls(Problem(raw.norm, ready, y, raw.dtype, spent), scale, center + shift, offset)

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients `(*batch, *shape)` and intercept `(*batch,)` on the user's scale."""
        # A column that was left out may still get its entry from the structure, as in completion.
        coef = theta.flatten(-self.problem.norm.ndim) * self.scale.where(self.scale > 0, 1.0)
        return coef.view_as(theta), self.offset - (coef * self.center).sum(-1)
