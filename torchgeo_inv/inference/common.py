"""Directions that drown many columns, as large means do where no intercept is fitted.

A column's length then says nothing of how well it can be told from the others. Yet it sets both
the column's penalty in the pilot, and its weight in the search for factors.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchgeo_inv.operators import apply
from torchgeo_inv.randomness import gaussian

_GAP, _MOST = 4, 1 / 8
"""The step down after the last of their eigenvalues, and their largest share of the spectrum."""
_SHARED = 8
"""Their least eigenvalue, which is the number of whole columns that each one is worth."""
_LEFT, _DROWNED = 0.1, 0.05
"""The most that they leave of a drowned column's square, and the least share of such columns."""
_KEPT = 0.3
"""Their length once trimmed. A score that leaned on them would take up error that is not noise."""
_POWERS, _REFITS = 24, 3
_ROUNDING = 1e-24


@dataclass(frozen=True)
class Common:
    """k such directions, and a map on the rows that trims them to less than a column.

    Removing them would make a cluster of close columns dependent.

    Attributes:
        basis: `(*designs, k, n)`, orthonormal.
        lost: What the map takes from each of those, `(*designs, k, n)`.
        inverse: A θ that fits each, `(*designs, k, p)`.
    """

    basis: Tensor
    lost: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, unit: Tensor, length: Tensor, gram: Tensor, spectrum: Tensor) -> Common | None:
        """Those of a design, if it has any. The arguments are as in `Columns`."""
        (p, n), top = unit.shape, spectrum.flip(0)[: 1 + int(_MOST * len(spectrum))]
        gaps = (top[:-1] > (_GAP * top[1:]).clamp(min=_SHARED)).nonzero()
        if not len(gaps):
            return None
        # Unlike a decomposition, power steps have derivatives whatever ties lie below the gap.
        vectors = gaussian((len(gram), 1 + int(gaps[-1])), gram)
        for _ in range(_POWERS):
            vectors = torch.linalg.qr(gram @ vectors).Q
        basis = vectors if n <= p else torch.linalg.qr(unit.T @ vectors).Q
        for step in range(_REFITS + 1):
            loadings = unit @ basis
            left = torch.addmm(unit, loadings, basis.T, alpha=-1).square().sum(1)
            left = left.where(unit.any(1), 1)
            bound = left.sort().values[math.ceil(_DROWNED * p) - 1]
            # Columns that lie in those directions are left with only their rounding error.
            if (bound > _LEFT) | (bound < _ROUNDING):
                return None
            if step < _REFITS:
                # The most drowned columns show the directions best, and magnify any error in them.
                basis = torch.linalg.qr(unit.T @ (loadings / left.maximum(bound)[:, None])).Q
        # A constant column among large means is far more drowned than the rest.
        factor = torch.linalg.cholesky(loadings.T @ (loadings / left.maximum(bound / p)[:, None]))
        kept = torch.linalg.solve_triangular(factor.T, _KEPT * basis.T, upper=True)
        weighted = loadings / left.maximum(bound)[:, None]
        inverse = torch.linalg.solve(loadings.T @ weighted, weighted.T) / length
        return cls(basis.T, basis.T - kept, inverse)

    @classmethod
    def stacked(cls, parts: list[Common | None], batch: torch.Size) -> Common:
        """Those of a `batch` of designs, some of which have any. The others' are zero."""
        none = [field[:0] for field in vars(next(filter(None, parts))).values()]
        fields = zip(*(vars(part).values() if part else none for part in parts), strict=True)
        padded = (pad_sequence(list(field), batch_first=True) for field in fields)
        return cls(*(field.view(*batch, *field.shape[1:]) for field in padded))

    def trimmed(self, rows: Tensor) -> Tensor:
        """The map on `(..., n)`."""
        return rows - apply(self.lost.mT, apply(self.basis, rows))

    def adjoint(self, weights: Tensor) -> Tensor:
        """The weights on the rows that act as these, `(..., n)`, do on the trimmed rows."""
        return weights - apply(self.basis.mT, apply(self.lost, weights))

    def fit(self, residual: Tensor) -> Tensor:
        """A small, dense θ, `(..., p)`, that fits these directions of `residual`, `(..., n)`."""
        return apply(self.inverse.mT, apply(self.basis, residual))
