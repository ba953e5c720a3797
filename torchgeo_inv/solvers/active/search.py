"""Rounds on growing working sets, until no column outside them breaks its constraint."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.programs import PenalizedProgram, Program
from torchgeo_inv.solvers.active.barrier import interior_cost, interior_fit, interior_tries
from torchgeo_inv.solvers.active.penalty import Penalty
from torchgeo_inv.solvers.active.teams import Plan, fit_round, teams_for
from torchgeo_inv.solvers.descent import descend

_ROUNDS, _MOST_DESCENT = 30, 300
_MOST_EFFORT, _PIVOTABLE = 16, 256
_DESCENT, _FULL, _CROWDED = 0.15, 0.75, 1.5
_LOWEST_LEVEL = 1e-3
_FIRST_SIZE, _SMALL = 48, 128**2
_DEAR = 128
"""The support from which a Newton step costs as much as all the gradient steps of a loose fit."""
_MANY, _LAST_EFFORT = 32, 3
_PATIENCE, _BRIEF, _PLACED = 24, 2, 4
"""Newton's steps in a round: at most, from an overfull support, and after an `interior_fit`."""
_FILLED, _OVERFULL, _CHEAP = 0.92, 1.05, 30


class Found(NamedTuple):
    """θ and b − Gθ, `(b, p)`; and each item's Newton steps, and whether it is optimal."""

    theta: Tensor
    residual: Tensor
    steps: Tensor
    solved: Tensor


def room_for(support: int) -> int:
    """A working set's size that leaves a support room to change."""
    return 32 + support + support // 2


def precision(program: Program) -> float:
    """The relative violation that an exact solver takes for rounding error."""
    return max(1e-11, 4 * program.gram.eps)


def lowest_level(program: Program) -> Tensor:
    """λ, raised where it is too near zero for a Lasso fit to be a quick guess."""
    return program.lam.maximum(_LOWEST_LEVEL * program.lam_max)


def search(
    program: PenalizedProgram,
    penalty: Penalty,
    start: Tensor | None,
    precision: float,
    tol: float,
    *,
    guess: bool = False,
    loose: bool = False,
) -> Found:
    """The fit to `precision`, or to `tol` where products are far cheaper than its many columns.

    A `guess` for many items is only approached, since Newton's steps go at the worst one's pace.
    A `loose` fit with a large support stands once it meets `tol`.
    """
    b, lam = program.b, program.lam[:, None]
    own, none = penalty.lengths(b) / penalty.weights, torch.zeros_like(program.lam)
    # Columns may differ in scale, so rounding is measured against each one's own correlation.
    rounding = own.add_(program.lam_max[:, None], alpha=1e-4).add_(lam).mul_(precision)
    if start is None:
        found = Found(torch.zeros_like(b), b, none, none < 0)
    else:
        residual = program.residual(start)
        pull = (start / penalty.lengths(start)).mul_(lam).sub_(residual / penalty.weights)
        found = Found(start, residual, none, (pull.nan_to_num_(0).abs_() <= rounding).all(1))
    floor, rough = lowest_level(program)[:, None].mul_(3), guess and len(b) >= _MANY
    slack = program.unit[:, None] * (tol / 2) if loose else None
    goal = _Goal(penalty, precision, tol, rounding.add_(lam), floor, rough, slack)
    return _Rounds(program, goal, found, 1, 0 if rough else interior_tries(program, penalty)).run()


class _Goal(NamedTuple):
    """With the `bound` on each column's residual, and the `floor` up to which a stage is λ itself.

    A `rough` goal takes no Newton steps. Nor does a large support whose residual is right to within
    the `slack`, `(b, 1)`.
    """

    penalty: Penalty
    precision: float
    tol: float
    bound: Tensor
    floor: Tensor
    rough: bool
    slack: Tensor | None


class _Census(NamedTuple):
    """Where the items stand before a round. The plain numbers cover those not yet solved.

    Attributes:
        urgency: The size of each column's residual, or infinity on the support, `(b, p)`.
        support: The columns in use, `(b,)`, of which `held` is the most.
        missing: The other columns that break their bound, `(b,)`, of which `lacking` is the most.
        level: The λ of the next round, `(b, 1)`.
        descending: Whether that is still above λ.
        left: The number of items.
    """

    urgency: Tensor
    support: Tensor
    missing: Tensor
    level: Tensor
    held: int
    lacking: int
    descending: bool
    left: int


class _Rounds:
    """The rounds that go on from `found`, on working sets of `size` columns.

    Attributes:
        effort: A factor on the steps before Newton's method. Each failure of it raises that.
        settled: The size at which the last round reached λ itself, or 0.
        descended: Whether gradient steps have had their one try.
        slack: The goal's, if the last round had it.
        tries: The `interior_fit`s that are left.
        placed: Whether one has just given θ.
        exhausted: Whether Newton's method has run out of steps since the last.
    """

    def __init__(
        self, program: PenalizedProgram, goal: _Goal, found: Found, effort: int, tries: int
    ) -> None:
        self.program, self.goal, self.found, self.effort = program, goal, found, effort
        self.size, self.settled, self.descended = _FIRST_SIZE, 0, effort > 1
        self.slack: Tensor | None = None
        self.tries, self.placed, self.exhausted = tries, False, False
        self.design, self.grouped = program.gram.design, goal.penalty.labels is not None

    def run(self) -> Found:
        """The fit, as far as this method takes it."""
        for attempt in range(_ROUNDS):
            # A census comes last, as it withdraws what holds only on a working set.
            if (census := self._census()) is None or attempt + 1 == _ROUNDS:
                break
            self._grow(census)
            if self.placed:
                self.tries *= census.lacking > 0
                self._fit(census)
                continue
            if self._needs_interior(census):
                self._from_inside(census)
                continue
            if self._spent(attempt, census.held):
                break
            # However many columns break their bound, few rows leave room for only a small support.
            likely = min(census.lacking, self.design.n // 2)
            wide = max(self.size, likely * self.design.matrix_free)
            if not self.descended and _descends(self.program, self.goal.penalty, wide):
                done = self._descend()
            elif attempt and 2 * census.left <= len(self.program.b):
                return self._without_the_solved()
            else:
                done = self._fit(census)
            if done:
                break
        return self.found

    def _census(self) -> _Census | None:
        """None if all is solved. An item solved only on its working set loses that claim."""
        (theta, residual, steps, solved), goal = self.found, self.goal
        urgency = goal.penalty.lengths(residual).div_(goal.penalty.weights)
        selected = goal.penalty.totals(theta.abs()).bool()
        bound = goal.bound if self.slack is None else goal.bound + self.slack
        support, missing = selected.sum(1), (urgency > bound).masked_fill_(selected, 0).sum(1)
        waiting = missing.logical_or(support.masked_fill(solved, 0))
        self.found, left = Found(theta, residual, steps, ~waiting), int(waiting.sum())
        if not left:
            return None
        # Lowering λ by stages keeps each fit sparse.
        level = urgency.amax(1, keepdim=True).mul_(_DESCENT)
        above = level > goal.floor
        counts = torch.stack([support, missing, above.view(-1)]).mul_(waiting)
        held, lacking, descending = counts.amax(1).tolist()
        urgency.masked_fill_(selected, torch.inf)
        level = level.where(above, self.program.lam.unsqueeze(1))
        return _Census(urgency, support, missing, level, held, lacking, bool(descending), left)

    def _grow(self, census: _Census) -> None:
        size = max(self.size, room_for(census.held) + min(census.lacking, census.held) // 2)
        n, p = self.design.n, self.design.p
        self.size = p if 2.5 * size > p and n > p else min(p, size)

    def _needs_interior(self, census: _Census) -> bool:
        """Whether Newton's method has failed, or is not worth a try beside an `interior_fit`."""
        filled = census.held / self.design.n
        if not (self.tries and (self.exhausted or filled > _FILLED)):
            return False
        cheap = interior_cost(self.program, census.left, census.held) < _CHEAP
        return cheap or (self.exhausted and filled > _FULL)

    def _from_inside(self, census: _Census) -> None:
        program, found = self.program, self.found
        items = (~found.solved).nonzero()[:, 0]
        part, start = program.select(items), found.theta[items]
        fit = interior_fit(part, self.goal.penalty, start, census.urgency[items])
        theta = found.theta.index_copy(0, items, fit)
        self.found = found._replace(theta=theta, residual=program.residual(theta))
        self.tries, self.placed, self.exhausted, self.effort = self.tries - 1, True, False, 1

    def _patience(self, census: _Census) -> int:
        """Newton's steps for the next round. They cost no more than the fit that may follow."""
        if self.placed:
            return _PLACED
        if not self.tries:
            return _PATIENCE
        if census.held > _OVERFULL * self.design.n:
            return _BRIEF
        return min(_PATIENCE, interior_cost(self.program, census.left, census.held))

    def _spent(self, attempt: int, held: int) -> bool:
        """Whether another solver would now finish sooner."""
        if not self.grouped and self.effort > 1 and held > _FULL * self.design.n:
            return True  # Near the rank of X, Newton's method fails again where pivots do not.
        # Pivots finish a small Lasso sooner than a second try, or steps on a singular support.
        if not self.grouped and self.effort > 1 and held <= _PIVOTABLE:
            return True
        if not self.grouped and self.size <= _PIVOTABLE:
            return attempt + self.goal.rough > 1 and self._crowded(held)
        # Splitting factorises n rows, where Newton's method would take all these columns.
        sprawling = self.descended and _sprawling(self.program, self.goal.penalty, self.size)
        return sprawling or self.effort > _MOST_EFFORT

    def _crowded(self, held: int) -> bool:
        """Whether a Lasso has far more non-zeros than its solution can have."""
        return not self.grouped and held > _CROWDED * self.design.n

    def _descend(self) -> bool:
        """Take gradient steps on all columns, and say whether their answer stands."""
        program, goal, found = self.program, self.goal, self.found
        theta, residual, taken = descend(program, found.theta, goal.tol / 2, _MOST_DESCENT)
        met, held = (
            program.judge(theta, residual).error <= goal.tol,
            int(theta.count_nonzero(1).amax()),
        )
        stands = bool(met.all()) and _descends(program, goal.penalty, room_for(held))
        if not stands and self._crowded(held):
            theta, residual = found.theta, found.residual
        self.found, self.descended = Found(theta, residual, found.steps + taken, met & stands), True
        return stands

    def _without_the_solved(self) -> Found:
        """Finish the other items as a batch of their own."""
        goal, whole = self.goal, self.found
        items = (~whole.solved).nonzero()[:, 0]
        part = goal._replace(bound=goal.bound[items], floor=goal.floor[items])
        part = part if goal.slack is None else part._replace(slack=goal.slack[items])
        start = Found(*(field[items] for field in whole))
        rest = _Rounds(self.program.select(items), part, start, self.effort, self.tries).run()
        return Found(*(a.index_copy(0, items, b) for a, b in zip(whole, rest, strict=True)))

    def _may_be_last(self, census: _Census) -> bool:
        """Whether the next round may end the search. Only such a one is worth solving exactly."""
        if census.descending:
            return False
        small = self.size**2 * len(census.level) <= _SMALL
        hopeful = census.lacking * (4 + census.held) <= 32 * self.size
        if self.placed or (small and hopeful) or self.size in (self.design.p, self.settled):
            return True
        return bool((census.missing - census.support // 8).median() <= 8)

    def _fit(self, census: _Census) -> bool:
        """Take a round on working sets, and say whether it has met a rough goal."""
        program, goal, last = self.program, self.goal, self._may_be_last(census)
        precision = goal.precision if last and not goal.rough else None
        effort = self.effort * (_LAST_EFFORT if last and goal.rough else 1)
        dear = min(self.size, census.held + census.lacking // 4) > _DEAR
        self.slack = goal.slack if last and dear else None
        plan = Plan(0 if self.placed else effort, self._patience(census), precision, self.slack)
        teams = teams_for(program, census.urgency, self.size)
        theta, solved, steps = fit_round(
            program, goal.penalty, self.found.theta, census.level, teams, plan
        )
        self.found = Found(theta, program.residual(theta), self.found.steps + steps, solved)
        self.settled, self.placed = 0 if census.descending else self.size, False
        if precision is not None and not solved.all():
            self.effort, self.exhausted = 4 * self.effort, bool(steps.amax() == plan.patience)
        return last and goal.rough


def by_products(program: Program, size: int) -> bool:
    """Whether a working set of `size` columns costs more than a first-order method."""
    design = program.gram.design
    return size > (256 if design.matrix_free else 4096 if design.stored else 2048)


def _sprawling(program: Program, penalty: Penalty, size: int) -> bool:
    """Whether groups need many more columns than rows, as a Lasso never does."""
    return penalty.labels is not None and size > max(768, program.gram.design.n)


def _descends(program: Program, penalty: Penalty, size: int) -> bool:
    """Whether gradient steps are preferred to a working set of `size` columns."""
    return by_products(program, size) or _sprawling(program, penalty, size)
