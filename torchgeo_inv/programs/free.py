"""Unpenalised coordinates: projected out before a solve, and fitted by least squares after it."""

import torch
from torch import Tensor

from torchgeo_inv.operators import Gram, Operator, Residualized, Scaled, Span
from torchgeo_inv.randomness import gaussian


class FreeCoordinates:
    """The columns `index` of a design, which carry no penalty.

    Attributes:
        span: Their span, for each design of the batch.
        reduced: The design with that span projected out, and every column in it zero.
    """

    def __init__(self, design: Operator, index: Tensor) -> None:
        self.design, self.index = design, index
        batch = design.batch_shape
        columns = Gram(design, batch).columns(index.expand(batch.numel(), -1))
        self.span = Span.of(columns.reshape(*batch, len(index), design.n))
        self._projected = projected = Residualized(design, self.span.basis())
        # What projection leaves of a column in the span is rounding error, which a solver would
        # fit at λ = 0. Random probes find those columns without reading each one.
        with torch.no_grad():
            probes = gaussian((4, *[1] * len(batch), design.n), columns)
            before, after = (X.rmatvec(probes).abs().amax(0) for X in (design, projected))
            noise = max(1e-11, 8 * design.eps)
            kept = (after > noise * before).index_fill(-1, index, False)
        self.reduced = Scaled(projected, columns.new_ones(design.n), kept.to(columns.dtype))

    def remainder(self, y: Tensor) -> Tensor:
        """What the free columns leave of `y`."""
        return self._projected.residualize(y)

    def complete(self, theta: Tensor, y: Tensor) -> Tensor:
        """`theta`, `(..., p)`, with its free coordinates fitted to what it leaves of `y`."""
        theta = theta.index_fill(-1, self.index, 0.0)
        fitted = self.span.coefficients(y - self.design.matvec(theta))
        return torch.index_copy(theta, -1, self.index, fitted)
