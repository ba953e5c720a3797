"""Observed entries of a matrix."""

from collections.abc import Sequence

from torch import Tensor

from torchgeo_inv.operators.base import Operator, broadcast
from torchgeo_inv.validation import Values, integers, sizes


class Entries(Operator):
    """Matrix completion: measurement i is θ[rows[i], cols[i]]. An entry may repeat.

    Args:
        rows: `(*batch, n)` row numbers.
        cols: `(*batch, n)` column numbers.
        shape: The matrix's shape.

    Example:
        >>> gi.Entries([0, 1, 1], [1, 0, 0], (2, 2))(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
        tensor([2., 3., 3.])
    """

    diagonal = True

    def __init__(self, rows: Values, cols: Values, shape: Sequence[int]) -> None:
        self.shape = sizes(shape, "shape")
        if len(self.shape) != 2:
            raise ValueError(f"shape must be that of a matrix, but is {tuple(shape)}")
        self.rows = integers(rows, "rows", self.shape[0])
        self.cols = integers(cols, "cols", self.shape[1]).to(self.rows.device)
        if not self.rows.ndim or self.rows.shape[-1:] != self.cols.shape[-1:]:
            raise ValueError(
                f"rows and cols must both have shape (*batch, n), but have shapes "
                f"{tuple(self.rows.shape)} and {tuple(self.cols.shape)}"
            )
        self.n = self.rows.shape[-1]
        self.batch_shape = broadcast(rows=self.rows.shape[:-1], cols=self.cols.shape[:-1])
        self._flat = self.rows * self.shape[1] + self.cols

    def prepared(self, like: Tensor) -> Operator:
        if like.device == self.rows.device:
            return self
        return Entries(self.rows.to(like.device), self.cols.to(like.device), self.shape)

    def matvec(self, theta: Tensor) -> Tensor:
        theta, flat = self._aligned(theta)
        return theta.gather(-1, flat)

    def rmatvec(self, residual: Tensor) -> Tensor:
        residual, flat = self._aligned(residual)
        return residual.new_zeros((*flat.shape[:-1], self.p)).scatter_add_(-1, flat, residual)

    def squares(self, weights: Tensor) -> Tensor:
        return self.rmatvec(weights)

    def _aligned(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        batch = vectors.shape[:-1]
        if self.batch_shape:
            batch = broadcast(X=self.batch_shape, vectors=batch)
        return vectors.expand(*batch, -1), self._flat.to(vectors.device).expand(*batch, -1)
