"""One design for several responses, held as two small factors."""

from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.operators.base import Items, Operator, broadcast, pick


class Kronecker(Operator):
    """Θ ↦ XΘRᵀ, for the design `left`, X, and a matrix `right`, R, of shape `(*batch, m, m)`.

    Θ is `(p, m)`. Without `right`, R is the identity. `kept` holds what has been computed from X
    alone, for all the whitenings that one call goes through.
    """

    def __init__(
        self,
        left: Operator,
        m: int,
        right: Tensor | None = None,
        kept: dict[Any, Any] | None = None,
    ) -> None:
        self.left, self.right, self.responses = left, right, m
        self.kept = {} if kept is None else kept
        self.n, self.shape = left.n * m, torch.Size([left.p, m])
        own = torch.Size() if right is None else right.shape[:-2]
        self.batch_shape = broadcast(X=left.batch_shape, covariance=own)
        self.dtype, self.given_dtype, self.device = left.dtype, left.given_dtype, left.device
        self.matrix_free = left.matrix_free

    def matvec(self, theta: Tensor) -> Tensor:
        mixed = self._mix(theta, self.right)
        return self.left.matvec(mixed).movedim(0, -1).flatten(-2)

    def rmatvec(self, residual: Tensor) -> Tensor:
        mixed = self._mix(residual, None if self.right is None else self.right.mT)
        return self.left.rmatvec(mixed).movedim(0, -1).flatten(-2)

    def squares(self, weights: Tensor) -> Tensor:
        mixed = self._mix(weights, None if self.right is None else self.right.mT.square())
        return self.left.squares(mixed).movedim(0, -1).flatten(-2)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        m = self.responses
        if self.right is None:
            shares = torch.nn.functional.one_hot(index % m, m)
        else:
            shares = pick(self.right.mT, items, 2).take_along_dim(index[:, :, None] % m, 1)
        return (self.left.columns(index // m, items)[..., None] * shares[:, :, None]).flatten(2)

    def _mix(self, flat: Tensor, matrix: Tensor | None) -> Tensor:
        """The rows of `flat` times `matrix`ᵀ, with the responses in front of all batch axes."""
        rows = flat.unflatten(-1, (-1, self.responses))
        if matrix is not None:
            rows = rows @ matrix.mT.to(rows.dtype)
        return rows[(None,) * max(0, len(self.batch_shape) + 2 - rows.ndim)].movedim(-1, 0)


def left_factor(design: Operator) -> Operator:
    """The X that several responses share, or else `design` itself."""
    return design.left if isinstance(design, Kronecker) else design
