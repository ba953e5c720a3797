"""A design stored as a torch or SciPy sparse matrix."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.implicit import tracked
from torchgeo_inv.operators.base import Items, Operator
from torchgeo_inv.operators.compressed import Compressed, compress, csr
from torchgeo_inv.validation import real_tensor, require_size

_THIN = 0.025


class Sparse(Operator):
    """The sparse design `X` of shape `(n, *shape)`, in float64. Gradients reach its values."""

    def __init__(self, X: Tensor) -> None:
        self.n, self.shape = X.shape[0], X.shape[1:]
        self.dtype, self.given_dtype, self.device = torch.float64, X.dtype, X.device
        if X.layout == torch.sparse_csc and X.ndim == 2 and not X.requires_grad:
            starts, rows, values = X.ccol_indices(), X.row_indices(), X.values()
            self._by_col = Compressed(starts, rows, values.double(), self.n)
        else:
            X = X.to_sparse_coo() if X.layout != torch.sparse_coo else X
            X = (X.to_dense().to_sparse() if X.dense_dim() else X).coalesce()
            rows, *coordinates = X.indices()
            cols = torch.zeros_like(rows)
            for index, size in zip(coordinates, self.shape, strict=True):
                cols = cols * size + index
            self._by_col = compress(cols, rows, X.values().double(), (self.p, self.n))
        self.values = self._by_col.values
        self.sparse = len(self.values) <= _THIN * self.n * self.p

    @cached_property
    def _by_row(self) -> Compressed:
        by_col = self._by_col
        return compress(by_col.cols, by_col.rows, self.values.detach(), (self.n, self.p))

    def matvec(self, theta: Tensor) -> Tensor:
        by_col = self._by_col
        if tracked(theta, self.values):
            return _accumulate(self.values, theta, by_col.rows, by_col.cols, self.n)
        used = theta.reshape(-1, self.p).any(0).nonzero()[:, 0]
        if 16 * len(used) * theta[..., 0].numel() > self.p:
            return self._by_row.multiply(theta)
        part = by_col.select(used)
        return _accumulate(part.values, theta[..., used], part.rows, part.cols, self.n)

    def rmatvec(self, residual: Tensor) -> Tensor:
        by_col = self._by_col
        # The compressed product is far quicker, but its backward makes a dense gradient.
        if tracked(residual, self.values):
            return _accumulate(self.values, residual, by_col.cols, by_col.rows, self.p)
        return by_col.multiply(residual)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        part = self._by_col.select(index.flatten())
        columns = self.values.new_zeros(index.numel(), self.n)
        return columns.index_put_((part.rows, part.cols), part.values).unflatten(0, index.shape)

    def block(self, index: Tensor, items: Items) -> Tensor:
        return torch.stack([self.scaled_block(own, None) for own in index])

    def scaled_block(self, index: Tensor, rows: Tensor | None) -> Tensor:
        """The inner products of the columns `index`, `(k,)`, with each row times that of `rows`."""
        part = self._by_col.select(index)
        values = part.values if rows is None else part.values * rows[part.cols]
        columns = csr(part.starts, part.cols, values.detach(), self.n)
        return (columns @ columns.mT).to_dense()

    def squares(self, weights: Tensor) -> Tensor:
        by_col = self._by_col
        return _accumulate(self.values.square(), weights, by_col.cols, by_col.rows, self.p)


def require_sides(shape: Sequence[int]) -> None:
    """Raise unless a vector of each side of a sparse design can be held."""
    require_size(max(shape[0], math.prod(shape[1:])), "a row or column of X")


def from_scipy(X: Any) -> Tensor:
    """A SciPy sparse matrix as a torch one."""
    require_sides(X.shape)
    if X.ndim != 2:
        X = X.tocoo()
        indices = torch.stack([torch.tensor(axis, device="cpu") for axis in X.coords])
        values = real_tensor(X.data, "X")
        return torch.sparse_coo_tensor(
            indices, values, X.shape, device="cpu", check_invariants=True
        )
    X = X.tocsc()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    parts = X.indptr, X.indices[: X.nnz], X.data[: X.nnz]
    starts, rows, values = (real_tensor(v, "X").contiguous() for v in parts)
    return csr(starts.to(rows.dtype), rows, values, X.shape[0], check=True).mT


def _accumulate(values: Tensor, vectors: Tensor, read: Tensor, write: Tensor, size: int) -> Tensor:
    """A product from entries, each with the place that it reads and the one that it adds to."""
    terms = values.to(vectors.dtype) * vectors.index_select(-1, read)
    return terms.new_zeros((*terms.shape[:-1], size)).index_add(-1, write, terms)
