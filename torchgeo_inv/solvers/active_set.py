"""The solver for the Lasso and the group Lasso."""

import torch
from torch import Tensor

from torchgeo_inv.programs import PenalizedProgram, Point, Program
from torchgeo_inv.solvers.active import Penalty, differentiable, precision, search
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.homotopy import Homotopy
from torchgeo_inv.solvers.splitting import Splitting

_LOOSE = 1e-3


class ActiveSet(Solver):
    """Newton's method on screened columns: the default for `Penalized` with `L1` and `GroupL2`.

    An item whose support has dependent columns is handed to `Homotopy`, and then `Splitting`.

    Example:
        >>> layer = gi.Penalized(gi.GroupL2(2), 0.25, solver=gi.ActiveSet())
        >>> layer(torch.eye(4), torch.tensor([3.0, 4.0, 0.5, 0.0]))
        tensor([2.4000, 3.2000, 0.0000, 0.0000])
    """

    advice = "Raise lam or tol, or put the columns of X on similar scales."

    @staticmethod
    def fits(program: Program) -> bool:
        """Whether it can solve `program`."""
        return isinstance(program, PenalizedProgram) and Penalty.fits(program.norm)

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        if not self.fits(program):
            raise TypeError("ActiveSet needs gi.Penalized, with gi.L1, gi.GroupL2 or gi.Dictionary")
        assert isinstance(program, PenalizedProgram)
        with torch.no_grad():
            penalty = Penalty.of(program)
            grouped = penalty.labels is not None
            fine = max(precision(program), 1e-3 * tol * grouped)
            first, loose = None if start is None else start.theta, tol >= _LOOSE
            theta, residual, steps, solved = search(program, penalty, first, fine, tol, loose=loose)
            if grouped or loose:
                solved &= program.judge(theta, residual).error <= tol
        everywhere, point = bool(solved.all()), Point(theta, residual, steps.long())
        if program.tracked:
            kept = theta if everywhere else theta * solved[:, None]
            point = point._replace(theta=differentiable(program, kept, tol))
        if everywhere:
            return point
        if not grouped:
            point = _handed_over(Homotopy(), program, point, solved, tol)
            with torch.no_grad():
                solved = program.certify(point.theta, point.dual).error <= tol
        return _handed_over(Splitting(), program, point, solved, tol)


def _handed_over(
    other: Solver, program: Program, point: Point, solved: Tensor, tol: float
) -> Point:
    """`point`, with the items that are not `solved` taken on from there by the `other` solver."""
    lost = (~solved).nonzero()[:, 0]
    if not len(lost):
        return point
    rough = Point(*(field.detach()[lost] for field in point))
    return point.updated(lost, other(program.select(lost), tol, rough))
