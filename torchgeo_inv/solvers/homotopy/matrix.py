"""The tableau's matrix."""

from torch import Tensor

_WAIT_FROM, _WAITING_UPDATES = 256, 32


class Matrix:
    """A, `(b, M, M)`. If it is large, its rank-one updates wait, and are applied as one product."""

    def __init__(self, values: Tensor) -> None:
        count, size, _ = values.shape
        depth = _WAITING_UPDATES if size >= _WAIT_FROM else 0
        self.values, self.waiting = values, 0
        self.left, self.right = values.new_empty((2, count, depth, size))

    def settled(self) -> Tensor:
        """A with every update applied."""
        if self.waiting:
            self.values.baddbmm_(self.left[:, : self.waiting].mT, self.right[:, : self.waiting])
            self.waiting = 0
        return self.values

    def row(self, slot: Tensor) -> Tensor:
        """A copy of one row for each item."""
        return self._line(self.values, self.left, self.right, slot)

    def column(self, slot: Tensor) -> Tensor:
        """A copy of one column for each item."""
        return self._line(self.values.mT, self.right, self.left, slot)

    def _line(self, values: Tensor, along: Tensor, across: Tensor, slot: Tensor) -> Tensor:
        line = values.gather(1, slot[:, None].expand(-1, 1, values.shape[2]))
        if self.waiting:
            weights = along.gather(2, slot[:, None].expand(-1, self.waiting, 1))
            line.baddbmm_(weights.mT, across[:, : self.waiting])
        return line[:, 0]

    def update(self, slot: Tensor, col: Tensor, left: Tensor, right: Tensor) -> None:
        """Clear the row `slot` and the column `col`, and add the outer product of two `(b, M)`."""
        size, depth = self.values.shape[1], self.left.shape[1]
        self.values.scatter_(1, slot[:, None].expand(-1, 1, size), 0.0)
        self.values.scatter_(2, col[:, None].expand(-1, size, 1), 0.0)
        if not depth:
            self.values.addcmul_(left[:, :, None], right[:, None])
            return
        self.left.scatter_(2, slot[:, None].expand(-1, depth, 1), 0.0)
        self.right.scatter_(2, col[:, None].expand(-1, depth, 1), 0.0)
        self.left[:, self.waiting], self.right[:, self.waiting] = left, right
        self.waiting += 1
        if self.waiting == depth:
            self.settled()
