"""The exact solver for the ℓ1 norm."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import attach
from torchgeo_inv.norms import L1
from torchgeo_inv.programs import DantzigProgram, Point, Program
from torchgeo_inv.solvers.active import pieces, precision, room_for
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.homotopy.screening import (
    independent_support,
    priorities,
    resume,
    screen,
)
from torchgeo_inv.solvers.homotopy.tableau import Tableau, linear_step, quadratic_step, walk
from torchgeo_inv.solvers.homotopy.vertex import Slope, Vertex, basis_of
from torchgeo_inv.solvers.homotopy.working_set import (
    Basis,
    WorkingSet,
    weights_of,
)
from torchgeo_inv.validation import at_least

_ROUNDS = 200
_RETRIES = 3


class Homotopy(Solver):
    """Primal-dual homotopy on screened columns: exact, and the default for `Dantzig` with `L1`.

    It relaxes the constraints that a guessed vertex breaks, and follows the solution as they
    tighten again. Columns outside the working set are checked, and join it if they must.

    Args:
        max_iter: The most pivots for an item. By default there is no limit beyond one that
            grows with the working set and guards against cycling.

    Example:
        >>> layer = gi.Dantzig(gi.L1(), 0.5, solver=gi.Homotopy(max_iter=100))
        >>> layer(torch.eye(4) * 2, torch.tensor([4.0, -3.0, 0.5, 0.0]))
        tensor([ 1.5000, -1.0000,  0.0000,  0.0000])
    """

    advice = "Raise lam or max_iter, or put the columns of X on similar scales."

    def __init__(self, max_iter: int | None = None) -> None:
        super().__init__()
        self.max_iter = None if max_iter is None else at_least(max_iter, 0, "max_iter")

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        require_l1(program)
        linear = isinstance(program, DantzigProgram)
        tracked = program.tracked
        with torch.no_grad():
            (theta, dual, tight), pivots, slopes = self._search(program, start, linear, tracked)
            dual = dual if linear else program.b - program.gram(theta)
        if tracked:
            theta = _differentiable(program, theta, tight, slopes)
        return Point(theta, dual, pivots)

    def _search(
        self, program: Program, start: Point | None, linear: bool, tracked: bool
    ) -> tuple[Tensor, Tensor, list[tuple[Tensor, Slope]]]:
        """θ, μ and the tight rows' signs, stacked; the pivots; and if `tracked`, θ's slopes."""
        count, p = program.b.shape
        strikes, guess = torch.zeros_like(program.b[:, :1]), None
        state = program.b.new_zeros(4, count, p)  # θ, μ, and the signs of each.
        if start is None or not linear:
            guess, priority, exact = screen(program, None if start is None else start.theta)
            if exact:
                state[2:], guess = guess.sign(), None
        else:
            resumed, priority = resume(program, start)
            state[2:] = torch.stack(resumed)
        todo = torch.arange(count, device=state.device)
        pivots, size, slopes = torch.zeros_like(todo), 0, []
        for attempt in range(_ROUNDS):
            held = int(priority.isinf().sum(1).amax())
            size = min(p, max(room_for(held), size + size // 16))
            limit = 20 * size + 100
            if self.max_iter is not None:
                limit = min(limit, self.max_iter - int(pivots[todo].amax()))
            unfinished, upcoming = [], []
            parts = pieces(todo, size)
            for items, ranks in zip(parts, priority.split(len(parts[0])), strict=True):
                part = program if len(items) == count else program.select(items)
                work = WorkingSet.of(part, ranks, size)
                fine = precision(program) * 30 ** strikes[items]
                if guess is None:
                    basis = work.restrict(Basis(*state[2:, items]))
                else:
                    rough = guess[items].gather(1, work.members)
                    basis = independent_support(work, rough, program.gram.design.n)
                vertex, used = _optimise(Vertex(work, basis), linear, fine, limit)
                values, misplaced = vertex.point(fine)
                state[:, items] = found = work.extend(values, p)
                pivots[items] += used
                ranks, broken = priorities(part, found[:2], Basis(*found[2:]), linear, fine)
                # A fault inside the working set is rounding. It earns a retry, less finely.
                inside = broken.gather(1, work.members).any(1) | misplaced[: 1 + linear].any(0)
                strikes[items] += inside[:, None]
                again = (inside | broken.any(1)) & (strikes[items, 0] <= _RETRIES)
                again &= (used > 0) | (attempt == 0)
                unfinished.append(items[again])
                upcoming.append(ranks[again])
                if tracked and not (again.all() and attempt + 1 < _ROUNDS):
                    slopes.append((items, vertex.slope()))
                del work, vertex  # Their square arrays would outlive the making of the next ones.
            todo, priority, guess = torch.cat(unfinished), torch.cat(upcoming), None
            if not len(todo):
                break
        return state[[0, 1, 3]], pivots, slopes

    def extra_repr(self) -> str:
        return "" if self.max_iter is None else f"max_iter={self.max_iter}"


def require_l1(program: Program) -> None:
    """Raise unless the homotopy applies."""
    if not isinstance(program.norm, L1):
        raise TypeError("the homotopy and the path need an ℓ1 norm: gi.L1 or gi.Dictionary")


def _optimise(vertex: Vertex, linear: bool, fine: Tensor, limit: int) -> tuple[Vertex, Tensor]:
    """The working set's optimal vertex, and the pivots that led there from `vertex`."""
    work, faulty = vertex.work, vertex.faulty(fine, linear)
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


def _differentiable(
    program: Program, theta: Tensor, tight: Tensor, slopes: list[tuple[Tensor, Slope]]
) -> Tensor:
    """θ with the gradient of the tight rows' equations, (b − Gθ)_T = λ(wz)_T."""
    residual = program.b - program.gram(theta) - program.lam[:, None] * weights_of(program) * tight

    def pullback(grad: Tensor) -> list[Tensor]:
        result = torch.zeros_like(grad)
        # An item's last slope is that of its final vertex, and overwrites any before it.
        for items, slope in slopes:
            result[items] = slope(grad[items])
        return [result]

    return attach(theta, [residual], pullback)
