"""Rounds of pivots on working sets, until no column outside them breaks a constraint."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import unrecorded
from torchgeo_inv.programs import FAINT, DantzigProgram, PenalizedProgram, Point, Program
from torchgeo_inv.solvers.active import pieces, precision, room_for
from torchgeo_inv.solvers.homotopy.approach import approach
from torchgeo_inv.solvers.homotopy.screening import independent_support, priorities, resume, screen
from torchgeo_inv.solvers.homotopy.tableau import Tableau, linear_step, quadratic_step, walk
from torchgeo_inv.solvers.homotopy.vertex import Slope, Vertex, basis_of
from torchgeo_inv.solvers.homotopy.working_set import Basis, WorkingSet

_ROUNDS, _RETRIES = 200, 3
_ALONE_FROM = 1024
"""On so many columns lockstep saves no overhead, and a second item's arrays crowd the cache."""


class Search:
    """The search for the optimal vertex of each item of `program`.

    Attributes:
        state: θ, μ, and the signs of each, `(4, b, p)`.
        pivots: Each item's count so far.
        fine: The relative violation that each takes for rounding error, at first.
        strikes: How often rounding has spoilt each item's vertex.
        approached: Whether each item has had its one `approach`, or is to have none.
        fresh: Whether each item's basis is a guess, and not the end of a round.
        rough: Whether the first guess is a θ whose support may not be a basis.
        warm: Whether it is an earlier solution of the linear program.
        slopes: If `tracked`, some items and the slope of their vertex, in the order of the rounds.
    """

    def __init__(self, program: Program, tol: float, max_iter: int | None, tracked: bool) -> None:
        self.program, self.tol, self.max_iter, self.tracked = program, tol, max_iter, tracked
        # Far below λ_max, the certificate asks for more than the usual precision.
        asked = (0.01 * tol * program.unit / program.lam_max).nan_to_num_(1.0)
        self.fine = asked.clamp_(4 * program.gram.eps, precision(program))
        self.linear = isinstance(program, DantzigProgram)
        self.state = program.b.new_zeros(4, *program.b.shape)
        self.pivots = torch.zeros_like(program.lam, dtype=torch.long)
        self.strikes, self.approached = torch.zeros_like(program.lam), self.pivots < 0
        self.slopes: list[tuple[Tensor, Slope]] = []
        self.fresh, self.rough, self.warm = ~self.approached, False, False

    def run(self, start: Point | None) -> None:
        """Solve from `start`, or from a Lasso fit."""
        program, state = self.program, self.state
        if self.linear:
            faint = FAINT * program.lam_max
            self.approached = program.lam <= faint
        if start is None and self.linear and self.approached.all():
            # At λ = 0 both programs agree, and the Lasso's path there has far fewer pivots.
            lasso = PenalizedProgram(program.norm, program.gram, program.b, faint)
            first = Search(lasso, self.tol, self.max_iter, False)
            first.run(None)
            state[:], self.pivots = first.state, first.pivots
            priority = priorities(lasso, state[:1], Basis(*state[2:]), False)[0]
        elif start is None or not self.linear:
            guess, priority, exact = screen(program, None if start is None else start.theta)
            state[0], state[2:], self.rough = guess, guess.sign(), not exact
        else:
            (basis, priority), self.warm = resume(program, start), True
            state[:] = torch.stack([start.theta, start.dual, *basis])
        self._rounds(torch.arange(len(priority), device=state.device), priority, 0, 0)

    def _rounds(self, items: Tensor, priority: Tensor, size: int, first: int) -> None:
        """Finish `items`, from round number `first` and on more than `size` columns."""
        for attempt in range(first, _ROUNDS):
            held = int(priority.isinf().sum(1).amax())
            room = min(room_for(held), held + held // 8 + 96)
            wider = min(priority.shape[1], max(room, size + size // 16))
            parts = pieces(items, wider) if wider < _ALONE_FROM else items.split(1)
            if len(parts) > 1:
                # Each part is finished while its blocks of G are still kept.
                for part, ranks in zip(parts, priority.split(len(parts[0])), strict=True):
                    self._rounds(part, ranks, size, attempt)
                    self.program.gram.select(part).forget()
                return
            size = wider
            priority, again = self._round(items, priority, size, attempt)
            items, priority = items[again], priority[again]
            if not len(items):
                return

    def _round(
        self, items: Tensor, priority: Tensor, size: int, attempt: int
    ) -> tuple[Tensor, Tensor]:
        """Move `items` on, on `size` columns. Returns new priorities, and which must go again."""
        program, linear = self.program, self.linear
        part = program if len(items) == len(program.b) else program.select(items)
        work, before = WorkingSet.of(part, priority, size), self.state[:, items]
        fine, limit = (self.fine * 30**self.strikes)[items, None], self._limit(items, size)
        with unrecorded():
            if self.rough and not attempt:
                guess = before[0].gather(1, work.members)
                basis = independent_support(work, guess, program.gram.design.n)
            else:
                basis = work.restrict(Basis(*before[2:]))
            vertex = Vertex(work, basis)
            faults = vertex.faults(fine, linear)
            far = self._far(items, faults, vertex.used.sum(1))
            vertex, used = _optimise(vertex, (faults > 0) & ~far, linear, fine, limit)
            values, misplaced = vertex.point(fine)
        self.state[:, items] = found = work.extend(values, priority.shape[1])
        self.pivots[items] += used
        ranks, broken = priorities(part, found[:2], Basis(*found[2:]), linear, fine)
        # A fault inside the working set is rounding. It earns a retry, less finely.
        inside = broken.gather(1, work.members).any(1) | misplaced[: 1 + linear].any(0)
        self.strikes[items] += inside & ~far
        again = (inside | broken.any(1)) & (self.strikes[items] <= _RETRIES)
        again = again & ((used > 0) | self.fresh[items]) | far
        self.fresh[items] = far
        if self.tracked and not (again.all() and attempt + 1 < _ROUNDS):
            self.slopes.append((items, vertex.slope()))
        del work, vertex  # Their square arrays would outlive the making of the next ones.
        if far.any():
            ranks[far] = self._approach(items[far], before[:2, far], priority[far], ranks[far])
        return ranks, again

    def _far(self, items: Tensor, faults: Tensor, support: Tensor) -> Tensor:
        """For which `items` the pivots would cost more than an `approach`."""
        # A fault of the Lasso's vertex takes six pivots or more, and of an earlier solution's, one.
        excess = faults / (20 + support / 2 if self.warm else 8 + support / 40)
        excess *= ~self.approached[items] & self.linear
        if self.max_iter is not None:
            excess *= faults <= self.max_iter  # A limit on the pivots is one on the work.
        # Pivots in lockstep share their overhead, so the bar rises with the number above it.
        return excess.pow(3) >= (excess >= 1).sum().clamp(min=1)

    def _approach(self, items: Tensor, point: Tensor, priority: Tensor, ranks: Tensor) -> Tensor:
        """Give `items` a basis found from `point`. Returns its priorities, or else `ranks`."""
        signs, priority, found = approach(self.program.select(items), point, priority)
        self.state[2:, items[found]], self.approached[items] = signs[:, found], True
        return priority.where(found[:, None], ranks)

    def _limit(self, items: Tensor, size: int) -> int:
        """The most pivots in a round on `size` columns."""
        if self.max_iter is None:
            return 20 * size + 100
        return min(20 * size + 100, self.max_iter - int(self.pivots[items].amax()))


def _optimise(
    vertex: Vertex, faulty: Tensor, linear: bool, fine: Tensor, limit: int
) -> tuple[Vertex, Tensor]:
    """The working set's optimal vertex for the `faulty` items, and the pivots that led there."""
    work = vertex.work
    items, pivots = faulty.nonzero()[:, 0], torch.zeros_like(faulty, dtype=torch.long)
    if not len(items):
        return vertex, pivots
    part = vertex
    if len(items) < len(faulty):
        part = Vertex(
            WorkingSet(*(v[items] for v in work)), Basis(*(v[items] for v in vertex.basis))
        )
    tableau = part.tableau(fine[items])
    _drive(tableau, linear, limit)
    if linear and tableau.cols.broken():
        tableau = tableau.transposed()
        _drive(tableau, linear, limit - int(tableau.pivots.amax()))
        tableau = tableau._replace(rows=tableau.cols, cols=tableau.rows)
    pairs = zip(vertex.basis, basis_of(tableau, linear), strict=True)
    basis = Basis(*(old.index_copy(0, items, new) for old, new in pairs))
    return Vertex(work, basis), pivots.index_copy(0, items, tableau.pivots[:, 0])


def _drive(tableau: Tableau, linear: bool, limit: int) -> None:
    """Make the side in the rows feasible, while the other is held feasible by force."""
    rows = tableau.rows
    if not rows.broken():
        return
    # Intervals widen at unequal, unrelated rates, so that no two break at the same t.
    numbers = torch.arange(rows.width.shape[2], device=rows.width.device, dtype=rows.width.dtype)
    rate = numbers.sin_().mul_(0.05).add_(1)
    rate[-1] = 0
    rows.width[:, 1] = 2 * rate
    rows.slack[:, 1] = rate[rows.variable].repeat(1, 2)
    tableau.cols.hold()
    walk(tableau, linear_step if linear else quadratic_step, limit)
