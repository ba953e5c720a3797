"""The certified solver for any norm with a prox."""

import torch
from torch import Tensor

from torchgeo_inv.programs import Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.resolvent import curvature
from torchgeo_inv.solvers.splitting.run import Run
from torchgeo_inv.solvers.splitting.sensitivity import differentiable
from torchgeo_inv.validation import at_least

_CHECK_EVERY = 10
_POLISH_FROM = 20
_SPACING = 0.3
"""Steps are rebalanced ever more rarely: after this share of the iterations so far."""


class Splitting(Solver):
    """Douglas–Rachford splitting with Anderson acceleration: the default for curved norms.

    It needs only the norm's projection, and finishes by Newton's method where the norm has a
    `prox_jacobian`. The gradient is implicit, so its memory does not depend on the iterations.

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
        run = Run(
            inclusion,
            torch.zeros_like(inclusion.offset) if start is None else inclusion.state(start),
        )
        roots, states = inclusion.root.clone(), run.z.clone()
        items = torch.arange(len(program.b), device=live.device)
        iterations, valid = torch.zeros_like(items), ~live[:, 0]
        rebalance_at, polish_at = 0.0, _POLISH_FROM
        for i in [*range(0, self.max_iter, _CHECK_EVERY), self.max_iter]:
            run.advance(i)
            if start is None and i < min(_POLISH_FROM, self.max_iter) and live.all():
                # A cold start is not yet near enough to be worth a certificate.
                run.rebalance(live[:, 0])
                continue
            waiting, error = ~valid[items], run.error()
            if i >= polish_at and (waiting & (error > 10 * tol)).any() and run.polish(tol):
                polish_at, error = 2 * i, run.error()
            met, which = error <= 0.9 * tol, items[waiting]
            roots[:, which], states[:, which] = run.inclusion.root[:, waiting], run.z[:, waiting]
            iterations[which], valid[which] = i, met[waiting]
            waiting &= ~met
            if not waiting.any():
                break
            if i >= rebalance_at:
                rebalance_at, items = (1 + _SPACING) * i, items[waiting]
                run.rebalance(waiting)
        return roots, states, iterations, valid

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"
