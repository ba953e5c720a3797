"""The exact solver for the ℓ1 norm."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import attach
from torchgeo_inv.norms import L1
from torchgeo_inv.programs import DantzigProgram, Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.homotopy.screening import (
    independent_support,
    priorities,
    resume,
    room_for,
    screen,
)
from torchgeo_inv.solvers.homotopy.tableau import Tableau, linear_step, quadratic_step, walk
from torchgeo_inv.solvers.homotopy.working_set import (
    Basis,
    Vertex,
    WorkingSet,
    basis_of,
    padded,
    pieces,
    precision,
    weights_of,
)
from torchgeo_inv.validation import at_least

_ROUNDS = 200


class Homotopy(Solver):
    """Primal-dual homotopy on screened columns: exact, and the default for `L1`.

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
        with torch.no_grad():
            point, basis, pivots = self._search(program, start, linear)
            theta = point[0]
            dual = point[1] if linear else program.b - program.gram(theta)
        if program.tracked:
            theta = _differentiable(program, theta, basis)
        return Point(theta, dual, pivots)

    def _search(
        self, program: Program, start: Point | None, linear: bool
    ) -> tuple[Tensor, Basis, Tensor]:
        count, p = program.b.shape
        fine = precision(program)
        guess = None
        if start is None:
            guess, priority = screen(program)
            signs = guess.new_zeros(2, count, p)
        else:
            resumed, priority = resume(program, start, linear)
            signs = torch.stack(resumed)
        point = torch.zeros_like(signs)
        todo = torch.arange(count, device=point.device)
        pivots, size = torch.zeros_like(todo), 0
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
                if guess is None:
                    basis = work.restrict(Basis(*signs[:, items]))
                else:
                    rough = guess[items].gather(1, work.members)
                    basis = independent_support(work, rough, program.gram.design.n)
                values, basis, misplaced, used = _optimise(work, basis, linear, fine, limit)
                found = work.extend(torch.cat([values, torch.stack(basis)]), p)
                point[:, items], signs[:, items] = found[:2], found[2:]
                pivots[items] += used
                ranks, broken = priorities(part, found[:2], Basis(*found[2:]), linear, fine)
                # If the worst columns were in the set and called for no pivot, it is rounding.
                again = (broken | misplaced) & ((used > 0) | (attempt == 0))
                unfinished.append(items[again])
                upcoming.append(ranks[again])
            todo, priority, guess = torch.cat(unfinished), torch.cat(upcoming), None
            if not len(todo):
                break
        return point, Basis(*signs), pivots

    def extra_repr(self) -> str:
        return "" if self.max_iter is None else f"max_iter={self.max_iter}"


def require_l1(program: Program) -> None:
    """Raise unless the homotopy applies."""
    if not isinstance(program.norm, L1):
        raise TypeError(f"the homotopy needs an ℓ1 norm, not {type(program.norm).__name__}")


def _optimise(
    work: WorkingSet, basis: Basis, linear: bool, fine: float, limit: int
) -> tuple[Tensor, Basis, Tensor, Tensor]:
    """The working set's optimal θ and μ, their basis, whether a sign is off, and the pivots."""
    vertex = Vertex(work, basis)
    tableau = vertex.tableau(fine)
    _drive(tableau, linear, limit)
    if linear:
        tableau = tableau.transposed()
        _drive(tableau, linear, limit - int(tableau.pivots.amax()))
        tableau = tableau._replace(rows=tableau.cols, cols=tableau.rows)
    basis = basis_of(tableau, linear)
    pivots = tableau.pivots[:, 0]
    if pivots.any():
        vertex = Vertex(work, basis)
    values, misplaced = vertex.point(fine)
    return values, basis, misplaced.any(0) if linear else misplaced[0], pivots


def _drive(tableau: Tableau, linear: bool, limit: int) -> None:
    """Make the side in the rows feasible, while the other is held feasible by force."""
    rows = tableau.rows
    if not (rows.slack[:, 0] < -rows.tol).any():
        return
    # Intervals widen at unequal, unrelated rates, so that no two break at the same t.
    numbers = torch.arange(rows.width.shape[2], device=rows.width.device, dtype=rows.width.dtype)
    rate = numbers.sin_().mul_(0.05).add_(1)
    rate[-1] = 0
    rows.width[:, 1] = 2 * rate
    rows.slack[:, 1] = rate[rows.variable].repeat(1, 2)
    tableau.cols.hold()
    walk(tableau, linear_step if linear else quadratic_step, limit)


def _differentiable(program: Program, theta: Tensor, basis: Basis) -> Tensor:
    """θ with the gradient of the tight rows' equations, (b − Gθ)_T = λ(wz)_T."""
    bound = program.lam[:, None] * weights_of(program) * basis.dual
    residual = program.b - program.gram(theta) - bound
    k = max(1, int(basis.primal.abs().sum(1).amax()))
    used, support = basis.primal.abs().topk(k)
    tight = basis.dual.abs().topk(k).indices
    block = padded(program.gram.block(tight, support), used)
    scale = block.abs().amax(2).reciprocal()
    lu, order, _ = torch.linalg.lu_factor_ex(block.mul_(scale[:, :, None]))

    def pullback(grad: Tensor) -> list[Tensor]:
        right = (grad.gather(1, support) * used)[:, :, None]
        solved = torch.linalg.lu_solve(lu, order, right, adjoint=True)[:, :, 0]
        return [torch.zeros_like(grad).scatter(1, tight, solved * scale)]

    return attach(theta, [residual], pullback)
