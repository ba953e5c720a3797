"""G = XᵀX/n as the solvers see it: one batch axis, flat vectors, never formed unless cheaper."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchgeo_inv.operators.base import WORKSPACE, Items, Operator


@dataclass
class GramCache:
    """What has been computed from one design, without gradient, for all solves on it."""

    matrix: Tensor | None = None


@dataclass(frozen=True)
class Gram:
    """The Gram matrices of `design` for a batch, flattened, or for the `chosen` items of it."""

    design: Operator
    batch_shape: torch.Size
    chosen: Tensor | None = None
    cache: GramCache = field(default_factory=GramCache)

    @property
    def shared(self) -> bool:
        """Whether one design serves the whole batch."""
        return self.design.batch_shape.numel() == 1

    @property
    def eps(self) -> float:
        """The rounding error of the design's products."""
        return torch.finfo(self.design.dtype or torch.float64).eps

    def select(self, items: Tensor) -> Gram:
        """The Gram matrices of `items`, which number this object's batch."""
        return replace(self, chosen=items if self.chosen is None else self.chosen[items])

    def __call__(self, vectors: Tensor) -> Tensor:
        """Gv for `(..., b, p)`."""
        design = self.design
        if self.shared:
            return (design.rmatvec(design.matvec(vectors)) / design.n).reshape(vectors.shape)
        if self.chosen is not None:
            size = (*vectors.shape[:-2], self.batch_shape.numel(), design.p)
            vectors = vectors.new_zeros(size).index_copy(-2, self.chosen, vectors)
        spread = vectors.unflatten(-2, self.batch_shape)
        product = (design.rmatvec(design.matvec(spread)) / design.n).reshape(vectors.shape)
        return product if self.chosen is None else product.index_select(-2, self.chosen)

    def columns(self, index: Tensor) -> Tensor:
        """Each item's columns `index`, `(b, k)`, of X, as `(b, k, n)`."""
        return self.design.columns(index, self._items(index))

    @torch.no_grad()
    def block(self, rows: Tensor, cols: Tensor) -> Tensor:
        """G[rows, cols] for each item, from `(b, k)` indices to `(b, k, k)`, without gradient."""
        n, p = self.design.n, self.design.p
        count, k = rows.shape
        # Gathering a column costs about as much as 64 inner products with it.
        if self.shared and self.cache.matrix is None and p * (p + 64) <= count * k * (k + 64):
            every = self.select(rows.new_zeros(1)).columns(
                torch.arange(p, device=rows.device)[None]
            )
            self.cache.matrix = every[0] @ every[0].T / n
        if self.cache.matrix is not None:
            return self.cache.matrix.take(rows[:, :, None] * p + cols[:, None, :])
        if count > 1 and count * k * n > WORKSPACE:
            parts = torch.arange(count, device=rows.device).split(max(1, WORKSPACE // (k * n)))
            blocks = []
            for part in parts:
                index = rows[part]
                blocks.append(self.select(part).block(index, index if cols is rows else cols[part]))
            return torch.cat(blocks)
        left = self.columns(rows)
        return (left @ (left if cols is rows else self.columns(cols)).mT).div_(n)

    def _items(self, like: Tensor) -> Items:
        if not self.design.batch_shape:
            return ()
        flat = torch.arange(len(like), device=like.device) if self.chosen is None else self.chosen
        return torch.unravel_index(flat, self.batch_shape)
