"""The whole solution path of an ℓ1 program, breakpoint by breakpoint."""

from dataclasses import replace

import torch
from torch import Tensor

from torchgeo_inv.implicit import unrecorded
from torchgeo_inv.programs import ConvergenceError, DantzigProgram, Path, Problem, Program
from torchgeo_inv.solvers.active import precision, room_for
from torchgeo_inv.solvers.homotopy.screening import priorities
from torchgeo_inv.solvers.homotopy.solver import require_l1
from torchgeo_inv.solvers.homotopy.tableau import Side, linear_step, quadratic_step
from torchgeo_inv.solvers.homotopy.vertex import Vertex, basis_of
from torchgeo_inv.solvers.homotopy.working_set import (
    Basis,
    WorkingSet,
    weights_of,
)

_STRETCH = 32
_PATIENCE = 100
_MOST_SLACK = 2e-7


@torch.no_grad()
def trace_path(kind: type[Program], problem: Problem, lam_min: Tensor, strict: bool) -> Path:
    """The path from λ_max down to `lam_min`, checked against all columns at each breakpoint.

    A path that rounding ends early raises `ConvergenceError` if `strict`.
    """
    program = problem.program(kind, lam_min)
    require_l1(program)
    lams, thetas = _knots(program)
    short = lams[-1] > program.lam
    if strict and short.any():
        raise ConvergenceError(
            f"the path cannot be followed below lam={lams[-1, short].amax():.3g}, where X is too "
            "ill-conditioned: raise lam_min, or leave it out"
        )
    # Items stand still while others move; move each item's repeated points to its end.
    repeated = lams.diff(dim=0, prepend=lams[:1] + 1 + lams[:1]) >= 0
    count = (~repeated).sum(0)
    order = repeated.byte().argsort(dim=0, stable=True)[: int(count.amax())]
    place = torch.arange(len(order), device=order.device)[:, None]
    order = order.gather(0, place.minimum(count - 1))
    batch = program.gram.batch_shape
    lams = lams.gather(0, order).reshape(-1, *batch)
    latent = thetas.take_along_dim(order[:, :, None], 0).reshape(len(order), *batch, -1)
    return Path(lams.movedim(0, -1), problem.restore(latent).movedim(0, len(batch)))


def _knots(program: Program) -> tuple[Tensor, Tensor]:
    """λ, `(k, b)`, and θ, `(k, b, p)`, at the breakpoints.

    The path is followed on a working set for a stretch. The breakpoints up to the first at which
    another column breaks a constraint are kept, and the next stretch starts from there.
    """
    linear = isinstance(program, DantzigProgram)
    fine, p = precision(program), program.b.shape[1]
    priority = program.b.abs() / weights_of(program)
    lam = torch.maximum(priority.amax(1), program.lam)
    theta = torch.zeros_like(program.b)
    basis = Basis(theta, theta)
    lams, thetas = [lam[None]], [theta[None]]
    item = torch.arange(len(lam), device=lam.device)
    size, idle, slack = 0, torch.zeros_like(item), torch.full_like(lam[:, None], 10 * fine)
    unfinished = lam > program.lam
    while unfinished.any():
        size = min(p, max(size, room_for(int(priority.isinf().sum(1).amax()) + _STRETCH)))
        work = WorkingSet.of(program, priority, size)
        with unrecorded():
            knots, points, bases = _stretch(work, work.restrict(basis), lam, linear, fine)
        points, bases = work.extend(points * work.scale, p), work.extend(bases, p)
        ends = replace(program, lam=knots)
        ranks, broken = priorities(ends, points, Basis(*bases), linear, slack)
        good = (broken.any(-1).cumsum(0) == 0).sum(0)
        # Piece i uses basis i, and ends at knot i. The next stretch starts on the last good piece.
        step = torch.arange(len(knots), device=lam.device)[:, None]
        knots = knots.where((step < good) & unfinished, lam)
        lams.append(knots.cummin(0).values)
        thetas.append(points[0])
        basis = Basis(*bases[:, (good - 1).clamp(min=0), item])
        nearby = (step >= good - 1) & (step < good + _STRETCH // 4)
        priority = (ranks.nan_to_num_(posinf=1.0) * nearby[:, :, None]).amax(0)
        priority.masked_fill_(basis.primal.logical_or(basis.dual), torch.inf)
        idle, lam = (idle + 1) * (lams[-1][-1] >= lam), lams[-1][-1]
        unfinished &= lam > program.lam
        failed = (good <= 1) & unfinished
        # With every column in the set, a fault is rounding: allow more of it, up to a point.
        slack = slack.where(~failed[:, None] | (size < p), 10 * slack)
        unfinished &= (idle <= _PATIENCE) & (slack[:, 0] <= max(_MOST_SLACK, 10 * fine))
        size += bool(failed.any()) * size // 4
    return torch.cat(lams), torch.cat(thetas)


def _stretch(
    work: WorkingSet, basis: Basis, lam: Tensor, linear: bool, fine: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The next k knots `(k, b)`, and θ and μ there with their signs, both `(2, k, b, m)`."""
    tableau = Vertex(work, basis).tableau(fine, along_path=True)
    tableau.cols.hold()
    size, trail = work.members.shape[1], []
    for _ in range(_STRETCH):
        time, hit = tableau.rows.first_to_break()
        moving = time < 0
        trail.append([moving, hit, *(v.clone() for side in tableau[1:3] for v in side[:2])])
        if not moving.any():
            break
        (linear_step if linear else quadratic_step)(tableau, time, hit.where(moving, size))
    # All steps are read at once, as one batch.
    count, (moving, hit, *states) = len(trail), map(torch.cat, zip(*trail, strict=True))
    rows, cols = (
        Side(states[i], states[i + 1], side.width.repeat(count, 1, 1), side.tol)
        for i, side in ((0, tableau.rows), (2, tableau.cols))
    )
    # The knot is where the slack is exactly zero, without the tolerance.
    slack, rate = rows.slack.unbind(1)
    exact = (-slack.gather(1, hit) / rate.gather(1, hit).abs()).where(moving, 0.0).view(count, -1)
    knots = torch.cat([lam[None], work.lam.T + exact]).cummin(0).values
    theta = rows.coefficients(slack + (knots[1:] - work.lam.T).view(-1, 1) * rate)[:, :size]
    points = torch.stack([theta, cols.coefficients(cols.slack[:, 0])[:, size:-1]])
    bases = torch.stack(basis_of(tableau._replace(rows=rows, cols=cols), linear))
    # Pivots at one λ, up to rounding, make one knot.
    tied = moving.view(count, -1) & (knots[1:] > knots[:-1] * (1 - 10 * fine))
    knots = knots[1:].where(~tied, lam).cummin(0).values
    return knots, points.unflatten(1, (count, -1)), bases.unflatten(1, (count, -1))
