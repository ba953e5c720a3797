"""A design stored as an array."""

from functools import reduce

import torch
from torch import Tensor

from torchgeo_inv.implicit import tracked, transforming
from torchgeo_inv.operators import outer
from torchgeo_inv.operators.base import Items, Operator, locate

_WIDEN_UP_TO = 2**24
_LARGE = 2**19


class Dense(Operator):
    """The design `X` of shape `(*batch, n, *shape)`, where `shape` has `ndim` axes.

    Up to 2²⁴ entries it is held in float64. A larger float32 design is used as it is.
    """

    stored = True

    def __init__(self, X: Tensor, ndim: int) -> None:
        keep = X.dtype == torch.float32 and X.numel() > _WIDEN_UP_TO
        self.matrix = X.flatten(-ndim) if keep else X.flatten(-ndim).double()
        if not torch.compiler.is_compiling() and 1 not in self.matrix.stride()[-2:]:
            self.matrix = self.matrix.contiguous()  # Each product would make this copy.
        self.n = X.shape[-ndim - 1]
        self.shape = X.shape[-ndim:]
        self.batch_shape = X.shape[: -ndim - 1]
        self.dtype, self.given_dtype = self.matrix.dtype, X.dtype
        self.device = X.device
        self._tokens: list[Tensor] = []

    def matvec(self, theta: Tensor) -> Tensor:
        matrix = self.matrix
        if self._gathers(theta):
            return outer.product(theta, matrix, True, self._tokens)
        if _large_and_plain(matrix, theta):
            used = theta.reshape(-1, self.p).any(0).nonzero()[:, 0]
            if (8 if _by_columns(matrix) else 32) * len(used) < self.p:
                matrix, theta = take_columns(matrix, used), theta.index_select(-1, used)
        return multiply(theta, matrix.mT)

    def rmatvec(self, residual: Tensor) -> Tensor:
        if self._gathers(residual):
            return outer.product(residual, self.matrix, False, self._tokens)
        return multiply(residual, self.matrix)

    def _gathers(self, vectors: Tensor) -> bool:
        """Whether the product's share of X's gradient is worth gathering with the others."""
        matrix = self.matrix
        wanted = tracked(matrix) and _large(matrix) and not transforming()
        return wanted and outer.few(vectors, matrix)

    def centred(self, m: int) -> tuple[Operator, Tensor]:
        means = self.matrix.unflatten(0, (-1, m)).mean(0, dtype=torch.float64)
        return self.less(means), means.abs().amax(0)

    def less(self, means: Tensor) -> Operator:
        """The design with `means`, `(m, p)`, taken off each m rows in turn."""
        moved = self.matrix.unflatten(0, (-1, len(means))) - means
        return Dense(moved.reshape(-1, *self.shape), len(self.shape))

    def copied_rows(self, index: Tensor) -> Operator:
        return Dense(self.matrix[..., index, :].unflatten(-1, self.shape), len(self.shape))

    def dense(self, like: Tensor) -> Tensor:
        return self.matrix.to(like)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        if len(index) == 1 and self.matrix.ndim == 2:
            return take_columns(self.matrix, index[0]).T[None].double()
        own = locate(items, self.batch_shape)
        return self.matrix.mT[*(i[:, None] for i in own), index].double()

    def squares(self, weights: Tensor) -> Tensor:
        size = max(1, _LARGE * self.n // max(1, self.matrix.numel()))
        parts = zip(weights.split(size, -1), self.matrix.split(size, -2), strict=True)
        return reduce(torch.add, (multiply(own, rows.square()) for own, rows in parts))


def _large(matrix: Tensor) -> bool:
    """Whether a product is worth a shortcut. On a GPU, finding one costs more than it saves."""
    return matrix.numel() >= _LARGE and matrix.is_cpu and not torch.compiler.is_compiling()


def _large_and_plain(matrix: Tensor, vectors: Tensor) -> bool:
    return _large(matrix) and not tracked(vectors, matrix)


def _by_columns(matrix: Tensor) -> bool:
    """Whether columns lie together in memory, as a data frame's do."""
    return not torch.compiler.is_compiling() and matrix.stride(-2) < matrix.stride(-1)


def take_columns(matrix: Tensor, index: Tensor) -> Tensor:
    """`matrix[..., index]`, by the route that is quick for its layout."""
    if _by_columns(matrix):
        return matrix.mT.index_select(-2, index).mT
    return matrix.gather(-1, index.expand(*matrix.shape[:-1], -1))


def multiply(vectors: Tensor, matrix: Tensor) -> Tensor:
    """Row vectors `(..., i)` times matrices `(..., i, j)`, in the precision of the matrices."""
    cast = vectors.to(matrix.dtype)
    if matrix.ndim > 2:
        # einsum folds broadcast axes into one product, where matmul would copy the matrix.
        return torch.einsum("...i,...ij->...j", cast, matrix).to(vectors.dtype)
    if _large_and_plain(matrix, cast) and cast.numel() == len(matrix):
        return _in_strips(cast.flatten(), matrix).view(*cast.shape[:-1], -1).to(vectors.dtype)
    return (cast @ matrix).to(vectors.dtype)


def _in_strips(vector: Tensor, matrix: Tensor) -> Tensor:
    """`vector` times `matrix`, as a batch with a strip for each thread: MKL may use just one."""
    by_columns = _by_columns(matrix)
    lines = matrix.T if by_columns else matrix
    count = min(torch.get_num_threads(), len(lines))
    end = len(lines) // count * count
    strips = lines[:end].unflatten(0, (count, -1))
    if by_columns:
        images = torch.bmm(vector.expand(count, 1, -1), strips.mT)
        return torch.cat([images.flatten(), lines[end:] @ vector])
    images = torch.bmm(vector[:end].view(count, 1, -1), strips)
    return images.sum((0, 1)).addmv_(lines[end:].T, vector[end:])
