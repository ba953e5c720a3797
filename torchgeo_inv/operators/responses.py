"""Designs for several responses. y is `(*batch, n, m)`, and counts as n·m measurements."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from torchgeo_inv.operators.base import Items, Operator, broadcast
from torchgeo_inv.operators.convert import Design, as_operator
from torchgeo_inv.operators.kronecker import Kronecker
from torchgeo_inv.validation import at_least


class SharedDesign(Operator):
    """One design for m responses, Y = XΘ + noise, without forming the Kronecker product.

    Θ is `(p, m)`, so the norm must take matrices: `L1(ndim=2)`, `GroupL2(m, ndim=2)` for rows, or
    `Nuclear()`. m is read from y.

    Args:
        X: `(*batch, n, p)`, sparse, or an operator.

    Example:
        >>> Y = torch.tensor([[3.0, 0.0], [0.0, -2.0]])
        >>> gi.Penalized(gi.L1(ndim=2), 0.25)(gi.SharedDesign(torch.eye(2)), Y)
        tensor([[ 2.,  0.],
                [ 0., -1.]])
    """

    def __init__(self, X: Design) -> None:
        self.X = X

    def prepared(self, like: Tensor) -> Kronecker:
        if like.ndim < 2:
            raise ValueError(f"y must have shape (*batch, n, m), but has shape {tuple(like.shape)}")
        return Kronecker(as_operator(self.X, 1, like), at_least(like.shape[-1], 1, "y's m"))

    def matvec(self, theta: Tensor) -> Tensor:
        raise TypeError("a SharedDesign learns m from y: pass it to a layer, or use X @ theta")

    rmatvec = matvec  # type: ignore[assignment]


class BlockDesign(Operator):
    """A design for each response, as in seemingly unrelated regressions: Y[:, k] = Xₖθₖ + noise.

    θ is the vector of all θₖ, one after another.

    Args:
        blocks: The Xₖ, each `(*batch, n, pₖ)`, sparse, or an operator.

    Example:
        >>> X = gi.BlockDesign([torch.ones(2, 1), torch.eye(2)])
        >>> gi.Dantzig(gi.L1(), 0.0)(X, torch.tensor([[5.0, 1.0], [5.0, 2.0]]))
        tensor([5., 1., 2.])
    """

    def __init__(self, blocks: Sequence[Design]) -> None:
        self.given, self.responses = list(blocks), len(blocks)
        self.blocks: list[Operator] = []
        if not self.given:
            raise ValueError("blocks must hold at least one design")

    def prepared(self, like: Tensor) -> Operator:
        bound = copy.copy(self)
        bound.blocks = blocks = [as_operator(X, 1, like) for X in self.given]
        rows = [block.n for block in blocks]
        if len(set(rows)) > 1:
            raise ValueError(f"blocks must all have the same number of rows, but have {rows}")
        bound.n, bound.shape = sum(rows), torch.Size([sum(block.p for block in blocks)])
        bound.batch_shape = broadcast(**{f"block {k}": X.batch_shape for k, X in enumerate(blocks)})
        bound.device = blocks[0].device
        bound.matrix_free = any(block.matrix_free for block in blocks)
        bound.dtype = torch.float32 if any(X.dtype == torch.float32 for X in blocks) else None
        dtypes = {block.given_dtype for block in blocks}
        bound.given_dtype = torch.float64 if torch.float64 in dtypes else blocks[0].given_dtype
        return bound

    def matvec(self, theta: Tensor) -> Tensor:
        parts = self._spread(theta).split([block.p for block in self.blocks], -1)
        fitted = [block.matvec(part) for block, part in zip(self.blocks, parts, strict=True)]
        return torch.stack(fitted, -1).flatten(-2)

    def rmatvec(self, residual: Tensor) -> Tensor:
        return torch.cat([block.rmatvec(part) for block, part in self._paired(residual)], -1)

    def centred(self, m: int) -> tuple[Operator, Tensor]:
        bound, parts = copy.copy(self), [block.centred(1) for block in self.blocks]
        bound.blocks = [block for block, _ in parts]
        zero = torch.zeros((), dtype=torch.float64, device=self.device or "cpu")
        return bound, torch.cat([(zero + shift).expand(block.p) for block, shift in parts])

    def columns(self, index: Tensor, items: Items) -> Tensor:
        parts, first = [], 0
        for block in self.blocks:
            inside = (index >= first) & (index < first + block.p)
            parts.append(block.columns((index - first) * inside, items) * inside[:, :, None])
            first += block.p
        return torch.stack(parts, -1).flatten(2)

    def squares(self, weights: Tensor) -> Tensor:
        return torch.cat([block.squares(part) for block, part in self._paired(weights)], -1)

    def _paired(self, values: Tensor) -> list[tuple[Operator, Tensor]]:
        parts = self._spread(values).unflatten(-1, (-1, self.responses)).unbind(-1)
        return list(zip(self.blocks, parts, strict=True))

    def _spread(self, vectors: Tensor) -> Tensor:
        return vectors.expand(*broadcast(X=self.batch_shape, vectors=vectors.shape[:-1]), -1)
