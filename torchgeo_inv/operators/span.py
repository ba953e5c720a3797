"""Least squares on a few columns, which may be zero or depend on one another."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_RANK_TOL = 1e-10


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
        # The SVD only picks directions. Its own derivative is not finite at repeated values.
        with torch.no_grad():
            length = torch.linalg.vector_norm(columns, dim=-1, keepdim=True)
            scale = length.reciprocal().where(length > 0, 0.0)
            left, values, _ = torch.linalg.svd(columns * scale, full_matrices=False)
            kept = values > _RANK_TOL * values[..., :1]
            mix = scale * left * values.reciprocal().where(kept, 0.0)[..., None, :]
        # These rows are orthonormal in value; orthonormalising them again carries the gradient.
        rows = mix.mT @ columns
        factor = torch.linalg.cholesky(rows @ rows.mT + torch.diag_embed((~kept).to(rows.dtype)))
        basis = torch.linalg.solve_triangular(factor, rows, upper=False)
        inverse = torch.linalg.solve_triangular(factor, mix.mT, upper=False).mT
        return cls(basis, inverse, kept.sum(-1))

    def coefficients(self, y: Tensor) -> Tensor:
        """The least-squares coefficients `(..., k)` of `y`, `(..., n)`."""
        loadings = torch.einsum("...n,...rn->...r", y, self.basis)
        return torch.einsum("...r,...kr->...k", loadings, self.inverse)
