"""Weighting, centring and scaling, as an operator, and the way back to the user's scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.norms import L1
from torchgeo_inv.operators import (
    BlockDesign,
    Kronecker,
    Operator,
    Residualized,
    Scaled,
    Selected,
    identity,
    originals,
)
from torchgeo_inv.programs import Problem

_READ = 256


@dataclass(frozen=True)
class Standardized:
    """A problem made ready for the layers, once for each row of sample weights.

    Attributes:
        problem: Rows are times √weight, columns and y are centred, and columns times `units`.
        units: `(*batch, p)`: the user's θ over the problem's. 1/sd for a standardised column.
        raw: The problem on the user's scale.
        average: `(*batch, samples, m)`, the weights of each response's mean; zero if no intercept.
        variances: The least and the largest among the problem's columns that vary, `(2,)`.
    """

    problem: Problem
    units: Tensor
    raw: Problem
    average: Tensor
    variances: Tensor

    @classmethod
    def of(
        cls,
        raw: Problem,
        weights: Tensor,
        intercept: bool,
        standardize: bool,
        distinct: bool = False,
    ) -> Standardized:
        """`raw` under `weights`, `(*batch, n)`. All batch items share one copy of X.

        If `distinct`, a plain ℓ1 norm keeps only the first of columns that are copies.
        """
        design, m = raw.design, raw.design.responses
        share = m * weights / weights.sum(-1, keepdim=True)
        standardize = standardize and raw.norm.rescalable
        distinct = distinct and type(raw.norm) is L1 and raw.norm.weights is None
        ready: Operator
        if isinstance(design, Kronecker):
            left, units, variances = _prepare(
                design.left, share[..., ::m], 1, intercept, standardize, distinct
            )
            ready, units = Kronecker(left, m), units.repeat_interleave(m, -1)
        else:
            ready, units, variances = _prepare(design, share, m, intercept, standardize, distinct)
        average, Y = (share * intercept).unflatten(-1, (-1, m)), raw.y.reshape(-1, m)
        offset = (average * Y).sum(-2, keepdim=True)
        # What centring leaves of a constant response is rounding error, not something to fit.
        varies = ((Y - offset).abs() > 1e-14 * offset.abs()).any(-2, keepdim=True)
        y = (share * (design.n / m)).sqrt() * ((Y - offset) * varies).flatten(-2)
        spent = m * intercept + int((weights == 0).sum(-1).amax())
        return cls(Problem(raw.norm, ready, y, raw.dtype, spent), units, raw, average, variances)

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients `(*batch, *shape)` and intercept on the user's scale.

        The intercept is `(*batch,)`, or `(*batch, m)` with several responses.
        """
        design = self.raw.design
        coef = theta.flatten(-len(design.shape)) * self.units
        left = self.raw.y if design.diagonal else self.raw.y - design.matvec(coef)
        means = (self.average * left.unflatten(-1, self.average.shape[-2:])).sum(-2)
        return coef.view_as(theta), means.squeeze(-1)


def _prepare(
    design: Operator, share: Tensor, m: int, intercept: bool, standardize: bool, distinct: bool
) -> tuple[Operator, Tensor, Tensor]:
    """The design made ready, its units and `variances`. `share` sums to 1 in each response."""
    design, shift = design.centred(m) if intercept else (design, 0.0)
    # Observed entries keep their diagonal Gram matrix: their intercept is the mean of y.
    centred = intercept and not design.diagonal
    member = identity(m, share).repeat(1, design.n // m)
    average = share[..., None, :] * member
    power = design.squares(share)
    variance = power - design.rmatvec(average * centred).square().sum(-2)
    varies = (variance > 1e3 * design.eps * power) & (variance > (1e-15 * shift) ** 2)
    if design.dtype == torch.float32 and share.ndim == 1 and centred:
        _require_digits(design, share, average, ~varies & (power > 0))
    units = torch.ones_like(variance)
    if standardize:
        # A column serves all responses, unless each has its own design.
        own = isinstance(design.base if isinstance(design, Selected) else design, BlockDesign)
        units = (variance / (1 if own else m)).where(varies, 1.0).rsqrt()

    def ready(kept: Tensor) -> Operator:
        scaled = Scaled(design, (share * (design.n / m)).sqrt(), units * kept)
        return Residualized(scaled, average.sqrt()) if centred else scaled

    # A constant column is left out. The structure may still give it an entry, as in completion.
    # Rare binary columns are often alike within a fold, and rounding would choose among them.
    kept = varies & originals(ready(varies), share) if distinct and m == 1 else varies
    sizes = variance * units.square() * varies
    variances = torch.stack([sizes.where(varies, torch.inf).amin(), sizes.amax()])
    return ready(kept), units, variances


def _require_digits(design: Operator, share: Tensor, average: Tensor, flat: Tensor) -> None:
    """Raise if a column that seems `flat` varies, but too little for float32 products to show."""
    if not len(index := flat.nonzero()[:_READ, 0]):
        return
    columns = design.columns(index[None], ())[0]
    power = columns.square() @ share
    lost = power - (columns @ average.mT).square().sum(1) > (100 * design.eps) ** 2 * power
    if lost.any():
        raise ValueError(
            f"column {int(index[lost][0])} of X has a mean of over 90 times its deviation, which "
            "products in float32 cannot centre: subtract its mean, or work in float64"
        )
