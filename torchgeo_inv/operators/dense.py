"""A design stored as an array."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import tracked
from torchgeo_inv.operators.base import Items, Operator, locate

_WIDEN_UP_TO = 2**24
_SKIP_ZEROS_FROM = 2**19


class Dense(Operator):
    """The design `X` of shape `(*batch, n, *shape)`, where `shape` has `ndim` axes.

    Up to 2²⁴ entries it is held in float64. A larger float32 design is used as it is.
    """

    stored = True

    def __init__(self, X: Tensor, ndim: int) -> None:
        keep = X.dtype == torch.float32 and X.numel() > _WIDEN_UP_TO
        self.matrix = X.flatten(-ndim) if keep else X.flatten(-ndim).double()
        self.n = X.shape[-ndim - 1]
        self.shape = X.shape[-ndim:]
        self.batch_shape = X.shape[: -ndim - 1]
        self.dtype, self.given_dtype = self.matrix.dtype, X.dtype
        self.device = X.device

    def matvec(self, theta: Tensor) -> Tensor:
        matrix = self.matrix
        if matrix.numel() >= _SKIP_ZEROS_FROM and not tracked(theta, matrix):
            used = theta.reshape(-1, self.p).any(0).nonzero()[:, 0]
            if 32 * len(used) < self.p:
                matrix, theta = matrix.index_select(-1, used), theta.index_select(-1, used)
        return multiply(theta, matrix.mT)

    def rmatvec(self, residual: Tensor) -> Tensor:
        return multiply(residual, self.matrix)

    def centred(self, m: int) -> tuple[Operator, Tensor]:
        means = self.matrix.unflatten(0, (-1, m)).mean(0, dtype=torch.float64)
        return self.less(means), means.abs().amax(0)

    def less(self, means: Tensor) -> Operator:
        """The design with `means`, `(m, p)`, taken off each m rows in turn."""
        moved = self.matrix.unflatten(0, (-1, len(means))) - means
        return Dense(moved.reshape(-1, *self.shape), len(self.shape))

    def copied_rows(self, index: Tensor) -> Operator:
        return Dense(self.matrix[index].unflatten(-1, self.shape), len(self.shape))

    def dense(self, like: Tensor) -> Tensor:
        return self.matrix.to(like)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        if len(index) == 1 and self.matrix.ndim == 2 and 16 * index.numel() > self.p:
            return self.matrix.gather(1, index.expand(self.n, -1)).T[None].double()
        own = locate(items, self.batch_shape)
        return self.matrix.mT[*(i[:, None] for i in own), index].double()

    def squares(self, weights: Tensor) -> Tensor:
        return multiply(weights, self.matrix.square())


def multiply(vectors: Tensor, matrix: Tensor) -> Tensor:
    """Row vectors `(..., i)` times matrices `(..., i, j)`, in the precision of the matrices."""
    cast = vectors.to(matrix.dtype)
    if matrix.ndim == 2:
        return (cast @ matrix).to(vectors.dtype)
    # einsum folds broadcast axes into one product, where matmul would copy the matrix along them.
    return torch.einsum("...i,...ij->...j", cast, matrix).to(vectors.dtype)
