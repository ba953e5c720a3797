"""The certified solver for any norm with a prox."""

import torch
from torch import Tensor

from torchgeo_inv.programs import Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.splitting.anderson import Anderson
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.resolvent import Resolvent, curvature
from torchgeo_inv.solvers.splitting.sensitivity import differentiable
from torchgeo_inv.validation import at_least

_CHECK_EVERY = 10
_HARD_FROM = 400
_SPACING = 0.3
"""Steps are rebalanced ever more rarely: after this share of the iterations so far."""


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
            live = (program.lam < program.dual_norm(program.b))[:, None]
            root, z, iterations, valid = self._iterate(program, live, tol, start)
            inclusion = Inclusion(program, root)
            theta, dual = inclusion.point(inclusion.prox(z) * live)
        if program.tracked:
            theta = differentiable(program, root, z, valid, tol) * live
        return Point(theta, dual, iterations)

    def _iterate(
        self, program: Program, live: Tensor, tol: float, start: Point | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each item's roots of steps, state and iterations, and whether it met `tol`.

        Items that are not `live` have λ ≥ λ_max, and so the answer zero.
        """
        inclusion = Inclusion.balanced(program, curvature(program))
        z = torch.zeros_like(inclusion.offset) if start is None else inclusion.state(start)
        final_root, final = inclusion.root.clone(), z.clone()
        items = torch.arange(len(program.b), device=z.device)
        iterations, valid = torch.zeros_like(items), ~live[:, 0]
        resolvent, anderson = Resolvent(inclusion), Anderson(inclusion.flat(z), 1)
        anchor, rebalance_at = None, 0.0
        for i in range(self.max_iter + 1):
            x = inclusion.prox(z)
            if i % _CHECK_EVERY == 0 or i == self.max_iter:
                met = inclusion.program.certify(*inclusion.point(x)).error <= 0.9 * tol
                waiting = ~valid[items]
                which = items[waiting]
                final_root[:, which], final[:, which] = inclusion.root[:, waiting], z[:, waiting]
                iterations[which], valid[which] = i, met[waiting]
                waiting &= ~met
                if not waiting.any():
                    break
                if i >= rebalance_at:
                    rebalance_at = i + _SPACING * i
                    factor = torch.ones_like(inclusion.root)
                    if anchor is not None:
                        factor = _imbalance(x, z, *anchor)
                    period = 1 if i < _HARD_FROM else _CHECK_EVERY
                    if not waiting.all() or (factor != 1).any() or period != anderson.period:
                        items, root = items[waiting], (inclusion.root * factor)[:, waiting]
                        x, z = (x / factor)[:, waiting], (x / factor + (z - x) * factor)[:, waiting]
                        part = program if len(items) == len(valid) else program.select(items)
                        inclusion = Inclusion(part, root)
                        resolvent = Resolvent(inclusion)
                        anderson = Anderson(inclusion.flat(z), period)
                    anchor = x, z
            step = resolvent(inclusion.residual(z, x))
            z = inclusion.blocks(anderson(inclusion.flat(z), inclusion.flat(step)), z)
        return final_root, final, iterations, valid

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"


def _imbalance(x: Tensor, z: Tensor, old_x: Tensor, old_z: Tensor) -> Tensor:
    """A factor on each block's root that evens out how far it and its subgradient have moved."""
    own = (x - old_x).norm(dim=2, keepdim=True)
    other = (z - x - old_z + old_x).norm(dim=2, keepdim=True)
    # The floor and the power damp the change. A small one is not worth Anderson's history.
    floor = 0.005 * (own + other)
    factor = ((own + floor) / (other + floor)).nan_to_num_(1.0).pow_(0.35)
    return factor.where((factor.log().abs() > 0.2).any(0), 1.0)
