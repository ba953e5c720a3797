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
        raw: The problem on the user's scale.
        average: `(*batch, m, n)`, the map to each response's weighted mean; zero if no intercept.
    """

    problem: Problem
    scale: Tensor
    raw: Problem
    average: Tensor

    @classmethod
    def of(cls, raw: Problem, weights: Tensor, intercept: bool, standardize: bool) -> Standardized:
        """`raw` under `weights`, `(*batch, n)`. All batch items share one copy of X."""
        design, n, m = raw.design, raw.design.n, raw.design.responses
        # A column belongs to one response, so weights that sum to 1 in each give its moments.
        share = m * weights / weights.sum(-1, keepdim=True)
        shift = share.new_zeros(design.p)
        if intercept and isinstance(design, Dense):
            # Centring in the products alone would lose the digits of a column with a large mean.
            shift = design.matrix.mean(0, dtype=share.dtype)
            design = Dense((design.matrix - shift).unflatten(-1, design.shape), len(design.shape))
        # Observed entries keep their diagonal Gram matrix: their intercept is the mean of y.
        centred = intercept and not design.diagonal
        power = design.squares(share)
        variance = power - design.rmatvec(share * centred).square()
        rounding = 1e3 * design.eps
        varies = (variance > rounding * power) & (variance > (1e-15 * shift).square())
        scale = varies.to(share.dtype)
        if standardize and raw.norm.rescalable:
            scale = scale * variance.where(varies, 1.0).rsqrt()
        rows = (share * (n / m)).sqrt()
        ready: Operator = Scaled(design, rows, scale)
        member = torch.eye(m, dtype=share.dtype, device=share.device).repeat(1, n // m)
        average = share[..., None, :] * member * intercept
        if centred:
            ready = Residualized(ready, average.sqrt())
        offset = average @ raw.y @ member
        y = raw.y - offset
        # What centring leaves of a constant response is rounding error, not something to fit.
        y = rows * y * (y.abs() > 1e-14 * offset.abs()).any(-1, keepdim=True)
        spent = m * intercept + int((weights == 0).sum(-1).amax())
        return cls(Problem(raw.norm, ready, y, raw.dtype, spent), scale, raw, average)

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients `(*batch, *shape)` and intercept on the user's scale.

        The intercept is `(*batch,)`, or `(*batch, m)` with several responses.
        """
        design = self.raw.design
        # A column that was left out may still get its entry from the structure, as in completion.
        coef = theta.flatten(-len(design.shape)) * self.scale.where(self.scale > 0, 1.0)
        left = self.raw.y if design.diagonal else self.raw.y - design.matvec(coef)
        return coef.view_as(theta), (self.average @ left[..., None])[..., 0].squeeze(-1)
