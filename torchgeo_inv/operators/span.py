"""Least squares on a few columns, which may be zero or depend on one another."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.operators.base import inner_products

_RANK_TOL, _INFLATION = 1e-10, 100


@dataclass(frozen=True)
class Span:
    """The span of k columns. Its products are differentiable wherever the rank is constant.

    Attributes:
        basis: `(*batch, r, n)`, with orthonormal or zero rows.
        inverse: `(*batch, k, r)`, from loadings on the basis to coefficients on the columns.
        rank: `(*batch,)`.
    """

    basis: Tensor
    inverse: Tensor
    rank: Tensor

    @classmethod
    def of(cls, columns: Tensor) -> Span:
        """The span of `columns`, `(*batch, k, n)`. Dependent columns share their coefficient."""
        if columns.shape[-2] <= columns.shape[-1] and (span := cls._of_distinct(columns)):
            return span
        # The SVD only picks directions. Its own derivative is not finite at repeated values.
        with torch.no_grad():
            length = torch.linalg.vector_norm(columns, dim=-1, keepdim=True)
            scale = length.reciprocal().where(length > 0, 0.0)
            triangle = torch.linalg.qr((columns * scale).mT, mode="r").R
            left, values, _ = torch.linalg.svd(triangle.mT, full_matrices=False)
            kept = values > _RANK_TOL * values[..., :1]
            mix = scale * left * values.reciprocal().where(kept, 0.0)[..., None, :]
        # These rows are orthonormal in value; orthonormalising them again carries the gradient.
        rows = mix.mT @ columns
        factor = torch.linalg.cholesky(rows @ rows.mT + torch.diag_embed((~kept).to(rows.dtype)))
        basis = torch.linalg.solve_triangular(factor, rows, upper=False)
        inverse = torch.linalg.solve_triangular(factor, mix.mT, upper=False).mT
        return cls(basis, inverse, kept.sum(-1))

    @classmethod
    def _of_distinct(cls, columns: Tensor) -> Span | None:
        """By the normal equations, if no column is so near the others that they lose digits."""
        if torch.compiler.is_compiling():
            return None
        gram = inner_products(columns)
        squares = gram.diagonal(dim1=-2, dim2=-1)
        kept = squares > 0
        factor, failed = torch.linalg.cholesky_ex(gram + torch.diag_embed(~kept))
        inverse = torch.linalg.solve_triangular(
            factor, torch.diag_embed(kept).to(gram), upper=False
        )
        if failed.any() or not (inverse.square().sum(-2) * squares <= _INFLATION).all():
            return None
        return cls(inverse @ columns, inverse.mT, kept.sum(-1))

    def coefficients(self, y: Tensor) -> Tensor:
        """The least-squares coefficients `(..., k)` of `y`, `(..., n)`."""
        loadings = torch.einsum("...n,...rn->...r", y, self.basis)
        return torch.einsum("...r,...kr->...k", loadings, self.inverse)
