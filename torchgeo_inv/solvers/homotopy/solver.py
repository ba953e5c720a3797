"""The exact solver for the ℓ1 norm."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import attach
from torchgeo_inv.norms import L1
from torchgeo_inv.programs import Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.homotopy.search import Search
from torchgeo_inv.solvers.homotopy.vertex import Slope
from torchgeo_inv.solvers.homotopy.working_set import weights_of
from torchgeo_inv.validation import at_least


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
        tracked = program.tracked
        with torch.no_grad():
            search = Search(program, tol, self.max_iter, tracked)
            search.run(start)
            theta, dual, tight = search.state[[0, 1, 3]]
            dual = dual if search.linear else program.residual(theta)
        if tracked:
            theta = _differentiable(program, theta, tight, search.slopes)
        return Point(theta, dual, search.pivots)

    def extra_repr(self) -> str:
        return "" if self.max_iter is None else f"max_iter={self.max_iter}"


def require_l1(program: Program) -> None:
    """Raise unless the homotopy applies."""
    if not isinstance(program.norm, L1):
        raise TypeError("the homotopy and the path need an ℓ1 norm: gi.L1 or gi.Dictionary")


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
