"""Jacobian products at a solution, for any norm, from the Jacobian J of its prox."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import attach
from torchgeo_inv.programs import ConvergenceError, Point, Program
from torchgeo_inv.solvers.krylov import conjugate_residuals
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.resolvent import Resolvent, curvature

_SHORT_MEMORY, _SHORT_LIMIT = 5, 120
_LONG_MEMORY, _LONG_LIMIT = 1000, 5000
_HISTORY_ENTRIES = 2**23


class Sensitivity:
    """Products with J, which is symmetric, and solves with (∂F/∂z)ᵀ = I − J + JσMᵀ, at `z`."""

    def __init__(self, inclusion: Inclusion, z: Tensor) -> None:
        self.inclusion, self.z = inclusion, z
        # torch.func differentiates the prox whether or not autograd is switched on.
        self._pullback = torch.func.vjp(inclusion.prox, z)[1]

    def slope(self, direction: Tensor) -> Tensor:
        """J times `direction`."""
        return self._pullback(direction)[0]

    def solve(self, right: Tensor, tol: float) -> tuple[Tensor, Tensor]:
        """(∂F/∂z)⁻ᵀ `right`, and each item's relative residual.

        A short memory is as good as a long one on most problems, and far cheaper. The items that
        it leaves unfinished go on with a long one, a few at a time.
        """
        solved, error = self._iterate(
            right, torch.zeros_like(right), tol, _SHORT_LIMIT, _SHORT_MEMORY
        )
        size = right[..., 0, :].numel()
        memory = min(_LONG_MEMORY, size, max(20, _HISTORY_ENTRIES // size))
        hard = (error > 2 * tol).nonzero()[:, 0]
        for items in hard.split(max(1, _HISTORY_ENTRIES // (memory * size))) if len(hard) else ():
            inclusion = Inclusion(
                self.inclusion.program.select(items), self.inclusion.root[:, items]
            )
            solved[..., items, :], error[items] = Sensitivity(
                inclusion, self.z[..., items, :]
            )._iterate(right[..., items, :], solved[..., items, :], tol, _LONG_LIMIT, memory)
        return solved, error

    def _iterate(
        self, right: Tensor, start: Tensor, tol: float, limit: int, memory: int
    ) -> tuple[Tensor, Tensor]:
        inclusion, resolvent = self.inclusion, Resolvent(self.inclusion)

        def apply(rows: Tensor) -> Tensor:
            v = inclusion.blocks(rows, right)
            return inclusion.flat(v + self.slope(inclusion.couple(v, True) - v))

        def precondition(rows: Tensor) -> Tensor:
            return inclusion.flat(resolvent(inclusion.blocks(rows, right), True))

        solved, error = conjugate_residuals(
            apply, precondition, inclusion.flat(right), inclusion.flat(start), tol, limit, memory
        )
        return inclusion.blocks(solved, right), error.view(-1, right.shape[-2]).amax(0)


def differentiable(program: Program, root: Tensor, z: Tensor, valid: Tensor, tol: float) -> Tensor:
    """θ at the root `z` of F, with its implicit gradient. Items that are not `valid` get none."""
    inclusion = Inclusion(program, root)
    residual = inclusion.residual(z, inclusion.prox(z))

    def pullback(grad: Tensor) -> list[Tensor]:
        solved, error = Sensitivity(inclusion, z).solve(grad * valid[:, None], tol)
        if not (error <= 100 * tol).all():
            item = int(error.argmax())
            raise ConvergenceError(
                f"the backward solve stopped at a relative residual of {error[item]:.1e} for item "
                f"{item} of the flattened batch: its solution is not unique or is nearly so, and "
                "has no derivative. Raise lam, remove duplicate columns, or use gi.Unrolled."
            )
        return [-solved]

    return root[0] * program.prox(attach(z, [residual], pullback)[0], inclusion.radius[0])


@torch.no_grad()
def response(program: Program, point: Point, directions: Tensor, tol: float) -> Tensor:
    """(∂θ/∂b)ᵀ times each of `directions`, `(k, b, p)`, at the optimal `point` of `program`."""
    inclusion = Inclusion.balanced(program, curvature(program))
    z = inclusion.state(point).expand(len(directions), -1, -1, -1)
    sensitivity = Sensitivity(inclusion, z)
    seed = torch.zeros_like(z)
    seed[:, 0] = inclusion.root[0] * directions
    return inclusion.root[-1] * sensitivity.solve(sensitivity.slope(seed), tol)[0][:, -1]
