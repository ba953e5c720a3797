"""The gradient of a large matrix from its products with a few vectors, in one pass.

Each product adds an outer product to the gradient, and autograd would write each into an array of
the matrix's size. Here a product takes a token for each of its vectors, and returns the two factors
as that token's gradient. The operation that issued the tokens multiplies all factors at once.
"""

from typing import Any

import torch
from torch import Tensor

_TOKENS, _MOST_VECTORS = 64, 8


def few(vectors: Tensor, matrix: Tensor) -> bool:
    """Whether each matrix of the batch has its own `vectors`, and at most a few."""
    batch, leading = matrix.shape[:-2], vectors.shape[:-1]
    own = leading[len(leading) - len(batch) :] == batch
    return own and 0 < leading.numel() <= _MOST_VECTORS * batch.numel()


def product(vectors: Tensor, matrix: Tensor, transposed: bool, spare: list[Tensor]) -> Tensor:
    """A `few` row vectors times `matrix` or its transpose. `spare` keeps its unused tokens."""
    rows = vectors.to(matrix.dtype).reshape(-1, *matrix.shape[:-2], vectors.shape[-1])
    if len(spare) < len(rows):
        spare[:] = _Issue.apply(matrix)
    images = _Product.apply(transposed, matrix, rows, *(spare.pop() for _ in range(len(rows))))
    return images.reshape(*vectors.shape[:-1], -1).to(vectors.dtype)


def _times(rows: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
    return (rows.movedim(0, -2) @ (matrix.mT if transposed else matrix)).movedim(-2, 0)


class _Issue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> tuple[Tensor, ...]:
        *batch, n, p = matrix.shape
        ctx.set_materialize_grads(False)
        ctx.n = n
        return matrix.new_zeros(()).expand(_TOKENS, *batch, n + p).unbind()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        if not (used := [grad for grad in grads if grad is not None]):
            return None
        left, right = torch.stack(used, -2).tensor_split([ctx.n], -1)
        return left.mT @ right


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transposed: bool, matrix: Tensor, rows: Tensor, *_: Tensor) -> Tensor:
        ctx.transposed = transposed
        ctx.save_for_backward(matrix, rows)
        # Autograd would forbid changing a view in place.
        return _times(rows, matrix, transposed).clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (matrix, rows), (grad,) = ctx.saved_tensors, grads
        back = _times(grad, matrix, not ctx.transposed) if ctx.needs_input_grad[2] else None
        factors = torch.cat([grad, rows] if ctx.transposed else [rows, grad], -1)
        return None, None, back, *factors.unbind()
