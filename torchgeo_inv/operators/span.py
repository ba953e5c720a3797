"""Least squares on a few columns, which may be zero or depend on one another."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.operators.base import apply, inner_products

_RANK_TOL = 1e-10
_DISTINCT, _REGULAR = 100, 1e10
"""The variance inflation up to which one pass of the normal equations is exact, and two are."""


@dataclass(frozen=True)
class Span:
    """The span of k columns. Its products are differentiable wherever the rank is constant.

    Attributes:
        rows: `(*batch, r, n)`, which span it and are well conditioned.
        mix: `(*batch, r, r)`, from those to the `basis`.
        inverse: `(*batch, k, r)`, from loadings on the basis to coefficients on the columns.
    """

    rows: Tensor
    mix: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, columns: Tensor) -> Span:
        """The span of `columns`, `(*batch, k, n)`. Dependent columns share their coefficient."""
        inflation = torch.inf
        if columns.shape[-2] <= columns.shape[-1] and not torch.compiler.is_compiling():
            mix, inflations = _whitening(columns)
            if (inflations <= _DISTINCT).all():
                return cls(columns, mix, mix.mT)
            inflation = float(inflations.amax())
        # These rows are nearly orthonormal; orthonormalising them again carries the gradient.
        first = mix.detach().mT if inflation <= _REGULAR else _directions(columns)
        rows = first.mT @ columns
        mix = _whitening(rows)[0]
        return cls(rows, mix, first @ mix.mT)

    @property
    def rank(self) -> Tensor:
        """`(*batch,)`."""
        return self.mix.diagonal(dim1=-2, dim2=-1).count_nonzero(-1)

    def basis(self) -> Tensor:
        """`(*batch, r, n)`, with orthonormal or zero rows. It costs twice what the span did."""
        return self.mix @ self.rows

    def coefficients(self, y: Tensor) -> Tensor:
        """The least-squares coefficients `(..., k)` of `y`, `(..., n)`."""
        return apply(self.inverse, self._loadings(y))

    def residual(self, y: Tensor) -> Tensor:
        """What least squares leaves of `y`, `(..., n)`."""
        return y - apply(self.rows.mT, apply(self.mix.mT, self._loadings(y)))

    def weights(self, loadings: Tensor) -> Tensor:
        """The vectors `(*batch, m, n)` that have these `loadings` on the basis."""
        return loadings @ self.mix @ self.rows

    def _loadings(self, y: Tensor) -> Tensor:
        return apply(self.mix, apply(self.rows, y))


def _whitening(rows: Tensor) -> tuple[Tensor, Tensor]:
    """What makes `rows` orthonormal or zero, and each one's variance inflation."""
    gram = inner_products(rows)
    squares = gram.diagonal(dim1=-2, dim2=-1)
    kept = squares > 0
    factor, failed = torch.linalg.cholesky_ex(gram + torch.diag_embed(~kept))
    mix = torch.linalg.solve_triangular(factor, torch.diag_embed(kept).to(gram), upper=False)
    inflations = mix.detach().square().sum(-2) * squares.detach()
    return mix, inflations.masked_fill(failed[..., None] > 0, torch.inf)


@torch.no_grad()
def _directions(columns: Tensor) -> Tensor:
    """From the SVD, whose own derivative is not finite at repeated values, `(*batch, k, r)`."""
    length = torch.linalg.vector_norm(columns, dim=-1, keepdim=True)
    scale = length.reciprocal().where(length > 0, 0.0)
    triangle = torch.linalg.qr((columns * scale).mT, mode="r").R
    left, values, _ = torch.linalg.svd(triangle.mT, full_matrices=False)
    kept = values > _RANK_TOL * values[..., :1]
    return scale * left * values.reciprocal().where(kept, 0.0)[..., None, :]
