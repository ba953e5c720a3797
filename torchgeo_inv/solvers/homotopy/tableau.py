"""The pivoting at the heart of the homotopy, for a batch in lockstep.

On m working columns the primal variables are θⱼ and rⱼ = (b − Gθ)ⱼ, numbered j and m + j. Their
dual partners, which share those numbers, are gⱼ = (Gμ)ⱼ and μⱼ. Half of the primal variables are
basic: θⱼ on the support, with its sign, and rⱼ strictly inside its bounds. The rest sit on a bound,
and their partners are the basic dual variables. The tableau A says how the basic variables move:

    Δ(basic primal) = −A Δ(other primal),        Δ(basic dual) = Aᵀ Δ(other dual).

Each basic variable has an interval. The homotopy widens the intervals by t until all hold, and
lowers t to zero. When a variable reaches an end of its interval, it is exchanged for another, by
one rank-one update. Primal and dual have the same form, so one routine drives either.

A spare last slot keeps the batch in lockstep. Finished items exchange the spare row for the spare
column, which changes nothing. A variable that only changes sign is exchanged for its own copy in
the spare column.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.solvers.homotopy.matrix import Matrix

FAR = 1e150
"""Stands for an interval's infinite end, and unlike infinity survives a product with zero."""

_TINY = 1e-100
_LEAST_PIVOT = 1e-13
_FLAT, _SUDDEN = 1e-8, 1e-3
_COMPACT_FROM = 2**15


class Side(NamedTuple):
    """The basic variables of the primal or of the dual, in M = m + 1 slots.

    Attributes:
        variable: `(b, M)`, the number of the variable in each slot.
        slack: `(b, 2, 2M)`, distances to the upper ends and then to the lower ends. Layer 0 is
            the true slack. Layer 1 is its growth with t on the side being driven, and on the
            other side a copy of the slack that is kept feasible.
        width: `(b, 2, 2m + 1)`, the length of each variable's interval, in the same layers.
        tol: `(b, 2M)`, the violation that counts as none; zero in the spare slot.
    """

    variable: Tensor
    slack: Tensor
    width: Tensor
    tol: Tensor

    def first_to_break(self) -> tuple[Tensor, Tensor]:
        """Minus the largest t at which an interval fails (0 if none does), and which end."""
        score = (self.slack[:, 0] + self.tol).div_(self.slack[:, 1].clamp(min=_TINY))
        return score.min(1, keepdim=True)

    def broken(self) -> bool:
        """Whether any item has a variable outside its interval."""
        return bool((self.slack[:, 0] < -self.tol).any())

    def hold(self) -> None:
        """Ready this side to be kept feasible while the other is driven."""
        self.slack[:, 1] = self.slack[:, 0]
        self.width[:, 1] = self.width[:, 0]
        self.width[:, 1, -1] = 1

    def signs(self) -> Tensor:
        """By variable number, `(b, 2m + 1)`: the sign of each basic coefficient, and else 0."""
        above, below = (self.slack[:, 0] > FAR / 2).to(self.slack.dtype).chunk(2, 1)
        return torch.zeros_like(self.width[:, 0]).scatter_(1, self.variable, above - below)

    def coefficients(self, slack: Tensor) -> Tensor:
        """By variable number, the value of each basic coefficient at `slack`, `(b, 2M)`."""
        nearest = torch.minimum(*slack.chunk(2, 1)).clamp(min=0)
        return self.signs().mul_(self.width[:, 0].scatter(1, self.variable, nearest))

    def turn(self, hit: Tensor, slot: Tensor, rate: Tensor, new: Move, motion: Tensor) -> None:
        """Move `new` in until the end `hit`, which closes at `rate`, is reached; it takes `slot`.

        `motion` is how the basic variables follow it. It is updated in place for the new slot.
        """
        size = motion.shape[1]
        amount = self.slack.gather(2, _layers(hit)).div_(rate[:, None])
        self.slack.view(-1, 4, size).scatter_(2, slot[:, None].expand(-1, 4, 1), 0.0)
        ahead = _layers(slot.add(new.down, alpha=size))
        self.slack.scatter_(2, ahead, self.width.gather(2, _layers(new.variable)))
        motion.scatter_(1, slot, 1.0)
        self.slack.addcmul_(amount, torch.cat([-motion, motion], 1)[:, None])


class Move(NamedTuple):
    """A variable that leaves its bound, `(b, 1)`, and whether it goes down."""

    variable: Tensor
    down: Tensor


class Tableau(NamedTuple):
    """The matrix A, the side being driven in its rows, the other side, and the pivots so far."""

    matrix: Matrix
    rows: Side
    cols: Side
    pivots: Tensor

    @property
    def size(self) -> int:
        """M, the number of slots."""
        return self.rows.variable.shape[1]

    def transposed(self) -> Tableau:
        """The same tableau, set to drive the other side. It takes over this one's matrix."""
        return Tableau(Matrix(self.matrix.settled().neg_().mT), self.cols, self.rows, self.pivots)

    def tensors(self) -> list[Tensor]:
        """All state, each with the batch axis first."""
        return [self.matrix.settled(), *self.rows, *self.cols, self.pivots]

    def exchange(self, hit: Tensor, col: Tensor, down: Tensor, row: Tensor, pivot: Tensor) -> None:
        """Exchange the row variable that reached `hit` for the one in slot `col`.

        `row` is its row of A, with 1 written over the entry `pivot` in `col`.
        """
        size = row.shape[1]
        slot = hit % size
        leaving = self.rows.variable.gather(1, slot)
        motion = self.matrix.column(col).neg_()
        entering = Move(self.cols.variable.gather(1, col), down)
        self.rows.turn(hit, slot, pivot.where(hit >= size, -pivot), entering, motion)
        self.rows.variable.scatter_(1, slot, entering.variable)
        self.cols.variable.scatter_(1, col, leaving)
        row[:, -1] = 0
        self.matrix.update(slot, col, motion.div_(pivot), row)

    def give_up(self, stuck: Tensor) -> None:
        """Stop the items marked in `stuck`, `(b, 1)`, where they are."""
        self.rows.tol.masked_fill_(stuck & (self.rows.tol > 0), FAR)


type Step = Callable[[Tableau, Tensor, Tensor], None]


def linear_step(tableau: Tableau, time: Tensor, hit: Tensor) -> None:
    """One pivot of the linear program: the other side moves until one of its ends is reached."""
    cols, size = tableau.cols, tableau.size
    slot, down = hit % size, hit >= size
    leaving = tableau.rows.variable.gather(1, slot)
    spare = cols.slack[:, :, size - 1 :: size]
    spare.copy_(cols.width.gather(2, _layers(leaving)))
    row = tableau.matrix.row(slot)
    row[:, -1] = 1
    motion = row.where(down, -row)
    # Adding the tolerance prefers the largest pivot among near ties, as in Harris's ratio test.
    room = cols.slack[:, 1].clamp_(min=0) + cols.tol
    block = torch.cat([-motion, motion], 1).div_(room).argmax(1, keepdim=True)
    col, back = block % size, block >= size
    pivot = row.gather(1, col)
    stuck = (pivot.abs() < _LEAST_PIVOT).logical_or_(room.gather(1, block) > FAR / 2)
    if stuck.any():
        tableau.give_up(stuck)
    else:
        cols.variable[:, -1:] = leaving
        cols.turn(block, col, pivot.where(~back, -pivot), Move(leaving, down), row)
        tableau.exchange(hit, col, back, row, pivot)
        cols.variable[:, -1] = 2 * (size - 1)
    spare.zero_()


def quadratic_step(tableau: Tableau, time: Tensor, hit: Tensor) -> None:
    """One pivot of the Lasso: θⱼ and rⱼ change places, so rows and columns stay paired."""
    size = tableau.size
    slot, down = hit % size, hit >= size
    row = tableau.matrix.row(slot)
    row[:, -1] = 1
    pivot = row.gather(1, slot)
    col = slot
    if (pivot < _FLAT).any():
        # The new column lies in the span of the support. It enters along the direction in which
        # the fit stands still, until another coefficient reaches zero and makes room.
        motion = tableau.matrix.column(slot)
        motion = motion.where(down, -motion)
        motion *= (motion.abs() > _FLAT) & (tableau.rows.variable < size - 1)
        slack = tableau.rows.slack
        room = (slack[:, 0] - time * slack[:, 1]).clamp_(min=_TINY)
        speed, block = (torch.cat([motion, -motion], 1) / room).max(1, keepdim=True)
        # A swap ignores what else happens on the way, and cycles unless the way is short.
        sudden = (pivot < -_SUDDEN * speed * slack[:, 0].gather(1, hit)) | (pivot < _LEAST_PIVOT)
        swap = (pivot < _FLAT) & (speed > _TINY) & sudden
        stuck = (pivot < _LEAST_PIVOT) & ~swap
        if stuck.any():
            tableau.give_up(stuck)
            return
        block, first = block.where(swap, size - 1), slot.where(swap, size - 1)
        _exchange_at(tableau, block, first, down)
        col, down = (block % size).where(swap, slot), (block >= size).where(swap, down)
    _exchange_at(tableau, hit, col, down)


def _exchange_at(tableau: Tableau, hit: Tensor, col: Tensor, down: Tensor) -> None:
    row = tableau.matrix.row(hit % tableau.size)
    row[:, -1] = 1
    pivot = row.gather(1, col)
    tableau.exchange(hit, col, down, row.scatter_(1, col, 1.0), pivot)


def walk(tableau: Tableau, step: Step, limit: int) -> None:
    """Lower t to zero on the side in the rows, with at most `limit` pivots."""
    count, size = tableau.rows.variable.shape
    for done in range(limit):
        time, hit = tableau.rows.first_to_break()
        moving = time < 0
        left = int(moving.sum())
        if not left:
            return
        if 2 * left <= count and count * size * size >= _COMPACT_FROM:
            items = moving.nonzero()[:, 0]
            state = [tensor[items] for tensor in tableau.tensors()]
            rest = Tableau(Matrix(state[0]), Side(*state[1:5]), Side(*state[5:9]), state[9])
            walk(rest, step, limit - done)
            for whole, part in zip(tableau.tensors(), rest.tensors(), strict=True):
                whole[items] = part
            return
        tableau.pivots.add_(moving)
        step(tableau, time, hit if left == count else hit.where(moving, size - 1))


def _layers(index: Tensor) -> Tensor:
    return index[:, None].expand(-1, 2, 1)
