"""The observed entries of a matrix, laid out for a small regression in every row and column."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.operators import Entries


@dataclass(frozen=True)
class Side:
    """The cells of each row, or of each column, in blocks of one length for batched products.

    Attributes:
        size: The number of rows.
        line: The row of each cell, `(cells,)`.
        owner: The row of each block.
        slots: The cell in each place, `(blocks, length)`, or 0 in an empty place.
        filled: Which places hold a cell.
        places: The flat place of each cell.
    """

    size: int
    line: Tensor
    owner: Tensor
    slots: Tensor
    filled: Tensor
    places: Tensor

    @classmethod
    def of(cls, line: Tensor, size: int) -> Side:
        """The blocks for cells in the rows `line`. A typical row takes about three."""
        degrees, length = line.bincount(minlength=size), len(line) // (3 * size) + 4
        blocks = (degrees + length - 1) // length
        shift = (blocks.cumsum(0) - blocks) * length - (degrees.cumsum(0) - degrees)
        places = line.argsort(stable=True).argsort() + shift[line]
        owner, cells = torch.repeat_interleave(blocks), torch.arange(len(line), device=line.device)
        slots = line.new_full((len(owner) * length,), -1).scatter(0, places, cells).view(-1, length)
        return cls(size, line, owner, slots.clamp(min=0), slots >= 0, places)

    def blocked(self, values: Tensor) -> Tensor:
        """`(cells, ...)` as `(blocks, length, ...)`."""
        return values.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)

    def flat(self, values: Tensor) -> Tensor:
        """The inverse of `blocked`."""
        return values.flatten(0, 1).index_select(0, self.places)

    def total(self, values: Tensor) -> Tensor:
        """The sum over each row's blocks."""
        return values.new_zeros(self.size, *values.shape[1:]).index_add(0, self.owner, values)


@dataclass(frozen=True)
class Cells:
    """The distinct entries that were observed.

    Attributes:
        rows: By row.
        cols: By column.
        cell: That of each observation, `(n,)`.
        counts: How often each was observed.
    """

    rows: Side
    cols: Side
    cell: Tensor
    counts: Tensor

    @classmethod
    def of(cls, design: Entries) -> Cells:
        """Those of `design`."""
        height, width = design.shape
        flat = design.rows * width + design.cols
        flat, cell, counts = flat.unique(return_inverse=True, return_counts=True)
        return cls(Side.of(flat // width, height), Side.of(flat % width, width), cell, counts)

    def means(self, y: Tensor) -> Tensor:
        """The mean of each cell's observations."""
        return y.new_zeros(len(self.counts)).index_add(0, self.cell, y) / self.counts
