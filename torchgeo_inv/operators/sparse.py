"""A design stored as a torch or SciPy sparse matrix."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.implicit import tracked
from torchgeo_inv.operators.base import Items, Operator
from torchgeo_inv.validation import real_tensor


class Sparse(Operator):
    """The sparse design `X` of shape `(n, *shape)`, in float64. Gradients reach its values."""

    def __init__(self, X: Tensor) -> None:
        X = X.to_sparse_coo() if X.layout != torch.sparse_coo else X
        X = (X.to_dense().to_sparse() if X.dense_dim() else X).coalesce()
        self.n, self.shape = X.shape[0], X.shape[1:]
        self.dtype, self.given_dtype, self.device = torch.float64, X.dtype, X.device
        rows, *coordinates = X.indices()
        cols = torch.zeros_like(rows)
        for index, size in zip(coordinates, self.shape, strict=True):
            cols = cols * size + index
        self.values = X.values().double()
        self._by_row = _Compressed(rows, cols, self.values, (self.n, self.p))
        order = cols.argsort(stable=True)
        self._by_col = _Compressed(cols[order], rows[order], self.values[order], (self.p, self.n))

    def matvec(self, theta: Tensor) -> Tensor:
        return self._by_row.multiply(theta)

    def rmatvec(self, residual: Tensor) -> Tensor:
        return self._by_col.multiply(residual)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        return self._by_col.dense_rows(index.flatten()).unflatten(0, index.shape)

    def squares(self, weights: Tensor) -> Tensor:
        return self._by_col.accumulate(self._by_col.values.square(), weights)


def from_scipy(X: Any) -> Tensor:
    """A SciPy sparse matrix as a torch one."""
    entries = X.tocoo()
    indices = torch.from_numpy(np.stack(entries.coords).astype(np.int64))
    values = real_tensor(entries.data, "X")
    return torch.sparse_coo_tensor(
        indices, values, entries.shape, device="cpu", check_invariants=True
    )


class _Compressed:
    """A matrix from its entries, which are sorted by row."""

    def __init__(self, rows: Tensor, cols: Tensor, values: Tensor, size: tuple[int, int]) -> None:
        self.rows, self.cols, self.values, self.size = rows, cols, values, size
        self.starts = torch.searchsorted(rows, torch.arange(size[0] + 1, device=rows.device))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            self.csr = torch.sparse_csr_tensor(
                self.starts, cols, values.detach(), size, device=cols.device, check_invariants=False
            )

    def multiply(self, vectors: Tensor) -> Tensor:
        # The compressed product is far quicker, but its backward makes a dense gradient.
        if tracked(vectors, self.values):
            return self.accumulate(self.values, vectors)
        flat = vectors.reshape(-1, self.size[1]).double()
        return (self.csr @ flat.T).T.reshape(*vectors.shape[:-1], self.size[0]).to(vectors.dtype)

    def accumulate(self, values: Tensor, vectors: Tensor) -> Tensor:
        terms = values.to(vectors.dtype) * vectors[..., self.cols]
        return terms.new_zeros((*terms.shape[:-1], self.size[0])).index_add(-1, self.rows, terms)

    def dense_rows(self, index: Tensor) -> Tensor:
        counts = self.starts[index + 1] - self.starts[index]
        owner = torch.repeat_interleave(counts)
        shift = self.starts[index] - counts.cumsum(0) + counts
        entry = torch.arange(len(owner), device=owner.device) + shift[owner]
        rows = self.values.new_zeros(len(index), self.size[1])
        return rows.index_put_((owner, self.cols[entry]), self.values[entry])
