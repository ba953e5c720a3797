"""Sparse matrices that are stored by rows, without gradient."""

import warnings
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.operators.base import inner_products


class Compressed:
    """A matrix of `width` columns by rows, whose entries begin at `starts`."""

    def __init__(self, starts: Tensor, cols: Tensor, values: Tensor, width: int) -> None:
        self.starts, self.cols, self.values, self.width = starts, cols, values, width
        self.csr = csr(starts, cols, values.detach(), width)

    @cached_property
    def rows(self) -> Tensor:
        """Each entry's row."""
        return torch.repeat_interleave(self.starts.diff())

    def multiply(self, vectors: Tensor) -> Tensor:
        """From `(..., width)` to `(..., height)`."""
        flat = vectors.reshape(-1, self.width).double()
        product = self.csr @ flat[0] if len(flat) == 1 else (self.csr @ flat.T).T
        return product.reshape(*vectors.shape[:-1], len(self.csr)).to(vectors.dtype)

    def select(self, index: Tensor) -> Compressed:
        """The rows `index`."""
        first = self.starts[index]
        counts = self.starts[index + 1] - first
        starts = torch.nn.functional.pad(counts.cumsum(0, dtype=counts.dtype), (1, 0))
        shifts = (first - starts[:-1]).repeat_interleave(counts)
        entries = torch.arange(len(shifts), device=index.device) + shifts
        return Compressed(starts, self.cols[entries], self.values[entries], self.width)


def compress(rows: Tensor, cols: Tensor, values: Tensor, size: tuple[int, int]) -> Compressed:
    """The matrix with these entries."""
    rows, order = rows.sort(stable=True)
    bounds = torch.arange(size[0] + 1, dtype=rows.dtype, device=rows.device)
    starts = torch.searchsorted(rows, bounds).to(cols.dtype)
    return Compressed(starts, cols[order], values[order], size[1])


def csr(starts: Tensor, cols: Tensor, values: Tensor, width: int, check: bool = False) -> Tensor:
    """A compressed matrix as a torch tensor."""
    with warnings.catch_warnings():
        # torch 2.11 warns of the checks even when it is told whether to make them.
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in|invariant checks are)")
        size = len(starts) - 1, width
        return torch.sparse_csr_tensor(
            starts, cols, values, size, device=cols.device, check_invariants=check
        )


class Pattern:
    """The true entries of `mask`, `(rows, cols)`, as the places of matrices' values.

    Attributes:
        places: Their flat positions.
    """

    def __init__(self, mask: Tensor) -> None:
        rows, cols = mask.nonzero().T
        height, width = mask.shape
        self.shape, self.places = mask.shape, rows * width + cols
        numbers = torch.arange(len(rows), dtype=torch.float64, device=mask.device)
        self._by_row = compress(rows.int(), cols.int(), numbers, (height, width))
        self._by_col = compress(cols.int(), rows.int(), numbers, (width, height))
        self._order = self._by_col.values.int()

    def product(self, values: Tensor, factors: Tensor, transposed: bool) -> Tensor:
        """Each matrix of `values`, `(b, places)`, or its transpose, times its `factors`."""
        side = self._by_col if transposed else self._by_row
        rows = [v.index_select(0, self._order) if transposed else v for v in values]
        pairs = zip(rows, factors.contiguous(), strict=True)
        return torch.stack([csr(side.starts, side.cols, v, side.width) @ f for v, f in pairs])

    def sample(self, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        """The values of each left·rightᵀ, or of its transpose, `(b, places)`."""
        left, right = (right, left) if transposed else (left, right)
        pairs, mask = zip(left.contiguous(), right.contiguous(), strict=True), self._by_row.csr
        return torch.stack(
            [torch.sparse.sampled_addmm(mask, u, v.T, beta=0).values() for u, v in pairs]
        )

    def below(self, values: Tensor, bounds: Tensor) -> bool:
        """Whether each matrix's singular values are all under its one of `bounds`, `(b,)`."""
        whole = values.new_zeros(len(values), *self.shape)
        whole.flatten(1).index_copy_(1, self.places, values / bounds[:, None])
        margin = inner_products(whole.mT if self.shape[0] > self.shape[1] else whole).neg_()
        margin.diagonal(dim1=1, dim2=2).add_(1)
        return not torch.linalg.cholesky_ex(margin).info.any()
