"""The certified solver for any norm with a prox."""

import torch
from torch import Tensor

from torchgeo_inv.programs import Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.krylov import Anderson
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.resolvent import Resolvent, curvature
from torchgeo_inv.solvers.splitting.sensitivity import differentiable
from torchgeo_inv.validation import at_least

CHECK = 10
MEMORY = 10
GROW = 0.35
POWER = 0.25
DEAD = 1.1


class Splitting(Solver):
    """Douglas–Rachford splitting with Anderson acceleration: the default for curved norms.

    It needs only the norm's projection. The gradient is implicit, so its memory does not depend on
    the number of iterations.

    Args:
        max_iter: The most iterations.

    Example:
        >>> layer = gi.Dantzig(gi.KSupport(2), 0.5, solver=gi.Splitting(max_iter=500))
        >>> bool(layer.solve(torch.eye(3), torch.tensor([6.0, -3.0, 0.0])).converged)
        True
    """

    advice = "Raise max_iter or tol, or put the columns of X on similar scales."

    def __init__(self, max_iter: int = 20_000) -> None:
        super().__init__()
        self.max_iter = at_least(max_iter, 1, "max_iter")

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        with torch.no_grad():
            root, z, iterations, valid = self._iterate(program, tol, start)
            inclusion = Inclusion(program, root)
            theta, dual = inclusion.point(inclusion.prox(z))
        if program.tracked:
            theta = differentiable(program, root, z, valid, tol)
        return Point(theta, dual, iterations)

    def _iterate(
        self, program: Program, tol: float, start: Point | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each item's roots of steps, state and iterations, and whether it met `tol`."""
        inclusion = Inclusion.balanced(program, curvature(program))
        z = torch.zeros_like(inclusion.offset) if start is None else inclusion.state(start)
        # At λ ≥ λ_max the answer is zero, whose state is known.
        z = inclusion.offset.where((program.lam >= program.dual_norm(program.b))[:, None], z)
        final_root, final = inclusion.root.clone(), z.clone()
        items = torch.arange(len(program.b), device=z.device)
        iterations, valid = torch.zeros_like(items), torch.zeros_like(items, dtype=torch.bool)
        resolvent, anderson = Resolvent(inclusion), Anderson(inclusion.flat(z), MEMORY)
        anchor, rebalance_at = None, 0
        for i in range(self.max_iter + 1):
            x = inclusion.prox(z)
            if i % CHECK == 0 or i == self.max_iter:
                met = inclusion.program.certify(*inclusion.point(x)).error <= 0.9 * tol
                waiting = ~valid[items]
                which = items[waiting]
                final_root[:, which], final[:, which] = inclusion.root[:, waiting], z[:, waiting]
                iterations[which], valid[which] = i, met[waiting]
                waiting &= ~met
                if not waiting.any():
                    break
                if i >= rebalance_at:
                    rebalance_at = i + max(CHECK, GROW * i)
                    factor = torch.ones_like(inclusion.root)
                    if anchor is not None:
                        factor = _imbalance(x, z, *anchor)
                    if not waiting.all() or (factor != 1).any():
                        items, root = items[waiting], (inclusion.root * factor)[:, waiting]
                        x, z = (x / factor)[:, waiting], (x / factor + (z - x) * factor)[:, waiting]
                        part = program if len(items) == len(valid) else program.select(items)
                        inclusion = Inclusion(part, root)
                        resolvent = Resolvent(inclusion)
                        anderson = Anderson(inclusion.flat(z), MEMORY)
                    anchor = x, z
            step = resolvent(inclusion.residual(z, x))
            z = inclusion.blocks(anderson(inclusion.flat(z), inclusion.flat(step)), z)
        return final_root, final, iterations, valid

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"


def _imbalance(x: Tensor, z: Tensor, old_x: Tensor, old_z: Tensor) -> Tensor:
    """A factor on each block's root that evens out how far it and its subgradient have moved."""
    moved = x - old_x
    ratio = moved.norm(dim=2, keepdim=True) / (z - old_z - moved).norm(dim=2, keepdim=True)
    factor = ratio.nan_to_num_(1.0).clamp_(0.02, 50).pow_(POWER)
    return factor.where((factor.log().abs() > DEAD - 1).any(0), 1.0)
