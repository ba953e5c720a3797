"""The solver for the Lasso and the group Lasso."""

import torch
from torch import Tensor

from torchgeo_inv.norms import L1
from torchgeo_inv.programs import PenalizedProgram, Point, Program
from torchgeo_inv.solvers.active import Penalty, by_products, differentiable, precision, search
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.homotopy import Homotopy
from torchgeo_inv.solvers.splitting import MOST_ITERATIONS, Splitting
from torchgeo_inv.validation import at_least

_LOOSE = 1e-3
_FEW, _FILLED, _SMALL = 64, 0.9, 128
_OVERFULL = 1.1
"""With more non-zeros for each row, a failed search is a worse start than none."""


class ActiveSet(Solver):
    """Newton's method on screened columns: the default for `Penalized` with `L1` and `GroupL2`.

    Interior-point steps find a Lasso's support if it fills the rows. An item whose support has
    dependent columns is handed to `Homotopy`, and then `Splitting`.

    Args:
        max_iter: The most iterations of that `Splitting`.

    Example:
        >>> layer = gi.Penalized(gi.GroupL2(2), 0.25, solver=gi.ActiveSet())
        >>> layer(torch.eye(4), torch.tensor([3.0, 4.0, 0.5, 0.0]))
        tensor([2.4000, 3.2000, 0.0000, 0.0000])
    """

    advice = "Raise lam or tol, or put the columns of X on similar scales."
    max_iter = MOST_ITERATIONS

    def __init__(self, max_iter: int = MOST_ITERATIONS) -> None:
        super().__init__()
        self.max_iter = at_least(max_iter, 1, "max_iter")

    @staticmethod
    def fits(program: Program) -> bool:
        """Whether it can solve `program`."""
        return isinstance(program, PenalizedProgram) and Penalty.fits(program.norm)

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        if not self.fits(program):
            raise TypeError("ActiveSet needs gi.Penalized, with gi.L1, gi.GroupL2 or gi.Dictionary")
        assert isinstance(program, PenalizedProgram)
        grouped, n = not isinstance(program.norm, L1), program.gram.design.n
        if start is not None and _hopeless(program, start.theta, grouped):
            point = start._replace(iterations=torch.zeros_like(program.lam, dtype=torch.long))
            solved = point.iterations < 0
        else:
            point, solved = _searched(program, tol, start, grouped)
            if solved.all():
                return point
        failed = ~solved
        if not grouped:
            near = (point.theta.count_nonzero(1)[failed] <= _OVERFULL * n).all()
            point = _handed_over(Homotopy(), program, point, solved, tol, bool(near))
            with torch.no_grad():
                solved = program.certify(point.theta, point.dual).error <= tol
            # So near rounding, splitting only spoils the pivots' answer.
            solved |= program.faint
        point = _handed_over(Splitting(self.max_iter), program, point, solved, tol, True)
        sparse = failed & (2 * point.theta.count_nonzero(1) < n)
        program.gram.cache.defeats_newton |= 2 * int(sparse.sum()) > len(failed)
        return point


def _hopeless(program: Program, theta: Tensor, grouped: bool) -> bool:
    """Whether the search is best skipped from `theta`.

    That is so if it has failed on small supports of this design, or a Lasso nearly fills the rows.
    """
    n, support = program.gram.design.n, theta.count_nonzero(1)
    if program.gram.cache.defeats_newton and 0 < support.amax() <= _SMALL:
        return True
    if grouped or n < _FEW or by_products(program, n):
        return False
    return bool(((support > _FILLED * n) & (support <= n)).all())


def _searched(
    program: PenalizedProgram, tol: float, start: Point | None, grouped: bool
) -> tuple[Point, Tensor]:
    """The search's point, and which items it has solved."""
    tracked = program.tracked
    with torch.no_grad():
        # A gradient needs the exact support.
        fine, loose = max(precision(program), 1e-3 * tol * grouped), tol >= _LOOSE and not tracked
        first = None if start is None else start.theta
        theta, residual, steps, solved = search(
            program, Penalty.of(program), first, fine, tol, loose=loose
        )
        if grouped or loose:
            solved &= program.judge(theta, residual).error <= tol
    if tracked:
        found = differentiable(program, theta * solved[:, None], tol)
        theta = found.where(solved[:, None], theta)
    return Point(theta, residual, steps.long()), solved


def _handed_over(
    other: Solver, program: Program, point: Point, solved: Tensor, tol: float, warm: bool
) -> Point:
    """`point`, with the items not `solved` left to the `other` solver: from there, if `warm`."""
    lost = (~solved).nonzero()[:, 0]
    if not len(lost):
        return point
    rough = Point(*(field.detach()[lost] for field in point)) if warm else None
    return point.updated(lost, other(program.select(lost), tol, rough))
