"""The certified solver for any norm with a prox."""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.norms import Blocks
from torchgeo_inv.programs import DantzigProgram, PenalizedProgram, Point, Program, joined
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.descent import descend
from torchgeo_inv.solvers.krylov import dot
from torchgeo_inv.solvers.splitting.aim import aims
from torchgeo_inv.solvers.splitting.factored import complete, sparsely_observed
from torchgeo_inv.solvers.splitting.huber import entrywise, separate
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.resolvent import curvature, descent_budget
from torchgeo_inv.solvers.splitting.run import Run
from torchgeo_inv.solvers.splitting.screening import guess, restricted, screens, wanted
from torchgeo_inv.solvers.splitting.sensitivity import differentiable, differentiable_at
from torchgeo_inv.validation import at_least

MOST_ITERATIONS = 20_000
_CHECK_EVERY = 10
_SOON, _NEARLY = 4, 4.0
"""A large matrix within the second number of tolerances gets one check after the first."""
_POLISH_FROM, _CLOSE = 20, 20
_GRACE = 100
"""A certified item has so many more steps to reach its aim, and as many as it has taken."""
_ALONE_FROM = 2**18
"""From this p, lockstep saves nothing, and multiplies the memory."""
_SPACING = 0.3
"""Steps are rebalanced ever more rarely: after this share of the iterations so far."""


class Splitting(Solver):
    """Douglas–Rachford splitting with Anderson acceleration: the default for curved norms.

    It needs only the norm's projection, and finishes by Newton's method where the norm has a
    `prox_jacobian`. The gradient is implicit, so its memory does not depend on the iterations.

    Args:
        max_iter: The most iterations of each kind, on one set of columns.

    Example:
        >>> layer = gi.Dantzig(gi.KSupport(2), 0.5, solver=gi.Splitting(max_iter=500))
        >>> bool(layer.solve(torch.eye(3), torch.tensor([6.0, -3.0, 0.0])).converged)
        True
    """

    advice = "Raise max_iter or tol, or put the columns of X on similar scales."

    def __init__(self, max_iter: int = MOST_ITERATIONS) -> None:
        super().__init__()
        self.max_iter = at_least(max_iter, 1, "max_iter")

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        count, p = program.b.shape
        if program.gram.design.diagonal and count > 1 and p >= room(_ALONE_FROM, program.b):
            points = [
                self.forward(program.select(i), tol, start and Point(start[0][i], start[1][i], i))
                for i in torch.arange(count, device=program.b.device).split(1)
            ]
            return joined(points)
        if not screens(program):
            return self._solve(program, tol, start, near=False)
        with torch.no_grad():
            point = guess(program) if start is None else start
            chosen = wanted(program, point)
        spent = torch.zeros_like(program.lam, dtype=torch.long)
        near = start is None and isinstance(program.norm, Blocks)
        while len(index := chosen.nonzero()[:, 0]) and (part := restricted(program, index)):
            begin = Point(point.theta.detach()[:, index], point.dual[:, index], spent)
            found, zeros = self._solve(part, tol, begin, near), torch.zeros_like(program.b)
            spent = spent + found.iterations
            point = Point(
                zeros.index_copy(1, index, found.theta),
                zeros.index_copy(1, index, found.dual),
                spent,
            )
            with torch.no_grad():
                if not isinstance(program, DantzigProgram):
                    point = point._replace(dual=program.residual(point.theta))
                met = program.certify(point.theta, point.dual).error <= tol
                if met.all():
                    return point
                chosen |= wanted(program, point)
            # At a tiny λ, too few columns can make a far harder program than all of them.
            if (~met & (found.iterations >= self.max_iter)).any():
                point = Point(point.theta * met[:, None], point.dual * met[:, None], spent)
                near = False
                break
            if chosen.sum() == len(index):
                break
        last = self._solve(program, tol, point._replace(theta=point.theta.detach()), near)
        return last._replace(iterations=spent + last.iterations)

    def _solve(self, program: Program, tol: float, start: Point | None, near: bool) -> Point:
        """`near` says that `start` is close enough to set the steps by, and for Newton's method."""
        with torch.no_grad():
            reached = self._shortcut(program, tol, start)
        spent: Tensor | int = 0
        if reached is not None:
            start, met = reached
            if met and program.tracked:
                return start._replace(theta=differentiable_at(program, start, tol))
            if met:
                return start
            spent = start.iterations
        with torch.no_grad():
            live = program.live[:, None]
            root, (z, x), iterations, valid = self._iterate(program, live, tol, start, near)
            theta, dual = Inclusion(program, root).point(x * live)
        if program.tracked:
            moving = differentiable(program, root, z, valid, tol) * live
            theta = theta + (moving - moving.detach())
        return Point(theta, dual, spent + iterations)

    def _shortcut(
        self, program: Program, tol: float, start: Point | None
    ) -> tuple[Point, bool] | None:
        """What cheaper steps reach, if any suit `program`, and whether that meets `tol`."""
        if sparsely_observed(program):
            return complete(program, start and _within_reach(program, start), tol, self.max_iter)
        if entrywise(program) or not (budget := descent_budget(program)):
            return None
        assert isinstance(program, PenalizedProgram)
        first = None if start is None else start.theta
        theta, residual, taken = descend(program, first, tol / 2, min(budget, self.max_iter))
        point = Point(theta, residual, torch.full_like(program.lam, taken, dtype=torch.long))
        return point, bool((program.judge(theta, residual).error <= tol).all())

    def _iterate(
        self, program: Program, live: Tensor, tol: float, start: Point | None, near: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each item's roots of steps, z and x stacked, iterations, and whether it met `tol`.

        Items that are not `live` have λ ≥ λ_max, and so the answer zero.
        """
        start = start and _within_reach(program, start)
        if entrywise(program):
            return separate(program, start, tol, self.max_iter)
        inclusion = Inclusion.balanced(program, curvature(program))
        if start is not None:
            inclusion = inclusion.matched(start) if near else _suited(inclusion, start)
        run = Run(
            inclusion,
            torch.zeros_like(inclusion.offset) if start is None else inclusion.state(start),
        )
        roots, states = inclusion.root.clone(), torch.stack([run.z, run.x])
        items = torch.arange(len(program.b), device=live.device)
        iterations, valid = torch.zeros_like(items), ~live[:, 0]
        until = torch.where(live[:, 0], self.max_iter, -1)
        rebalance_at, polish_at = 0.0, 0 if near else _POLISH_FROM
        i, stride = -_CHECK_EVERY, _CHECK_EVERY
        while i < self.max_iter:
            run.advance(i := min(i + stride, self.max_iter))
            if start is None and i < min(_POLISH_FROM, self.max_iter) and live.all():
                # A cold start is not yet near enough to be worth a certificate.
                run.rebalance(items)
                continue
            last, error = until[items], run.error(tol)
            waiting, aim = last >= i, aims(run.inclusion.program, tol, run.x)
            if i >= polish_at and (waiting & (error > 10 * aim)).any() and run.polish(aim):
                polish_at, error = max(2 * i, _POLISH_FROM), run.error(tol)
            met = error <= 0.9 * tol
            own = (waiting & (met | ~valid[items])).nonzero()[:, 0]
            which = items[own]
            roots[:, which] = run.inclusion.root[:, own]
            states[0, :, which], states[1, :, which] = run.z[:, own], run.x[:, own]
            iterations[which], valid[which] = i, met[own]
            last = last.clamp(max=2 * i + _GRACE).where(met, last)
            until[items] = last.masked_fill_(error <= 0.9 * aim, -1)
            kept = (last > i).nonzero()[:, 0]
            if not len(kept):
                break
            nearly = run.leading and stride > _SOON and error[kept].amax() <= _NEARLY * tol
            stride = _SOON if nearly else _CHECK_EVERY
            if i >= rebalance_at and not nearly:
                rebalance_at, items = (1 + _SPACING) * i, items[kept]
                run.rebalance(kept)
        return roots, states, iterations, valid

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"


def _suited(inclusion: Inclusion, start: Point) -> Inclusion:
    """With steps from `start`, unless that is a Dantzig selector at a far higher λ."""
    tempered, program = inclusion.tempered(start), inclusion.program
    if not inclusion.paired:
        return tempered
    close = program.dual_norm(program.residual(start.theta)) <= _CLOSE * program.lam
    return Inclusion(program, tempered.root.where(close[:, None], inclusion.root))


def _within_reach(program: Program, start: Point) -> Point:
    """`start`, scaled down if it fits worse than zero does. What X cannot see fades slowly."""
    best = dot(start.theta, program.b) / dot(start.theta, program.gram(start.theta))
    return start._replace(theta=start.theta * best.clamp(min=0).where(best < 0.5, 1.0))
