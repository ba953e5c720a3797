"""Derivatives of a solution, for any norm."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.implicit import attach
from torchgeo_inv.norms import Nuclear, Parts, Spectral
from torchgeo_inv.programs import ConvergenceError, PenalizedProgram, Point, Program
from torchgeo_inv.solvers.krylov import conjugate_gradients, conjugate_residuals
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.jacobian import Jacobian, Restricted
from torchgeo_inv.solvers.splitting.resolvent import (
    Resolvent,
    curvature,
    descent_budget,
    factorisable,
)

_SHORT_MEMORY, _SHORT_LIMIT = 5, 120
_LONG_MEMORY, _LONG_LIMIT = 1000, 5000
_HISTORY_ENTRIES, _DENSE_SIDE = 2**23, 320
_FINE, _SINGULAR, _LEAST_PIVOT = 1e-6, 1e-2, 1e-10
_RESOLVED = 1e-12
"""Below this share of λ_max, rounding hides the subgradient in z − x."""

type _Method = Callable[[Jacobian, Tensor, Tensor, float], tuple[Tensor, Tensor]]
"""From a right-hand side, a start and a tolerance to a solution and each item's error."""


def _solve(jacobian: Jacobian, right: Tensor, tol: float, aim: float) -> tuple[Tensor, Tensor]:
    """(∂F/∂z)⁻ᵀ `right`, and each item's relative residual.

    A sparse or small solution has a direct solve. Otherwise a short Krylov memory is mostly as good
    as a long one, and far cheaper; the items that it leaves unfinished go on with a long one.
    Krylov steps go on to `aim` if they can, but only what is far from `tol` counts as singular.
    """
    solved, error = torch.zeros_like(right), right.new_ones(right.shape[-2])

    def attempt(method: _Method, wanted: Tensor, most: int = len(error), goal: float = aim) -> None:
        """Apply `method` to the `wanted` items, at `most` so many at a time."""
        if wanted.any():
            for items in wanted.nonzero()[:, 0].split(most):
                part = jacobian if len(items) == len(error) else jacobian.select(items)
                solved[..., items, :], error[items] = method(
                    part, right[..., items, :], solved[..., items, :], goal
                )

    def directly(wanted: Tensor) -> None:
        attempt(_direct, wanted, goal=tol)
        attempt(_least_squares, error.isinf(), goal=tol)

    directly(Restricted.takes(jacobian.x, 0))
    if _small(jacobian, right):
        attempt(_dense, error > 0, goal=tol)
    if budget := descent_budget(jacobian.inclusion.program):
        attempt(partial(_iterate, limit=budget, memory=_SHORT_MEMORY, plain=True), error > 0)
    attempt(partial(_iterate, limit=_SHORT_LIMIT, memory=_SHORT_MEMORY), error > 2 * aim)
    directly((error > 2 * aim) & Restricted.takes(jacobian.x, _LONG_MEMORY))
    size = right[..., 0, :].numel()
    memory = min(_LONG_MEMORY, size, max(20, _HISTORY_ENTRIES // size))
    patient = partial(_iterate, limit=min(_LONG_LIMIT, 2 * size), memory=memory)
    attempt(patient, error > 2 * aim, max(1, room(_HISTORY_ENTRIES, right) // (memory * size)))
    attempt(_least_squares, ~(error <= 100 * tol), goal=tol)
    return solved, error


def _least_squares(
    jacobian: Jacobian, right: Tensor, start: Tensor, tol: float
) -> tuple[Tensor, Tensor]:
    """The pseudo-inverse in place of the inverse, and 1 for each item that misses `tol`.

    A solution that is not unique is thereby held still along the directions in which it is free.
    """
    inclusion, resolvent = jacobian.inclusion, Resolvent(jacobian.inclusion)
    # Conjugate gradients need one fixed matrix, which an inexact resolvent is not.
    precondition = resolvent if resolvent.direct else lambda v, transposed=False: v

    def normal(rows: Tensor) -> Tensor:
        image = jacobian.transposed(precondition(inclusion.blocks(rows, right), True))
        return inclusion.flat(precondition(jacobian(image)))

    known = inclusion.flat(precondition(jacobian(right)))
    rows, met = conjugate_gradients(normal, known, tol, _LONG_LIMIT)
    missed = (~met).view(-1, right.shape[-2]).any(0).to(right.dtype)
    return precondition(inclusion.blocks(rows, right), True), missed


def _direct(jacobian: Jacobian, right: Tensor, other: Tensor, tol: float) -> tuple[Tensor, Tensor]:
    """The direct solution where it is sound and `other` elsewhere.

    The error is then 1, or infinite if the matrix is singular, which no Krylov steps can mend.
    """
    restricted = Restricted.of(jacobian.inclusion, jacobian.z, jacobian.x)
    if restricted is None:
        return other, right.new_ones(right.shape[-2])
    return _checked(restricted, jacobian, right, other, tol)


def _small(jacobian: Jacobian, right: Tensor) -> bool:
    """Whether forming the whole Jacobian is quicker than Krylov steps on `right`.

    It takes a stack of products, which a user's own derivative need not allow in a plain backward
    pass. One right-hand side also has cheaper steps, above all on observed entries.
    """
    program, (blocks, count, p) = jacobian.inclusion.program, jacobian.z.shape
    design, side = program.gram.design, blocks * p
    if not factorisable(design) or count * side**3 > room(_DENSE_SIDE**3, right):
        return False
    stackable = type(program.norm) in (Nuclear, Spectral, Parts)
    few = count * side <= room(_DENSE_SIDE, right) and not design.diagonal
    return right.ndim > 3 or (stackable and few)


def _dense(jacobian: Jacobian, right: Tensor, other: Tensor, tol: float) -> tuple[Tensor, Tensor]:
    """As `_direct`, for a small problem under any norm. What it cannot solve, Krylov steps may.

    A singular matrix can pass the check of its residual, with any amount of a free direction.
    """
    whole = Restricted.whole(jacobian)
    solved, error = _checked(whole, jacobian, right, other, tol)
    least, most = whole.lu.diagonal(dim1=1, dim2=2).abs().aminmax(dim=1)
    regular = least > _LEAST_PIVOT * most
    return solved.where(regular[:, None], other), error.clamp(max=1).where(regular, 1.0)


def _checked(
    restricted: Restricted, jacobian: Jacobian, right: Tensor, other: Tensor, tol: float
) -> tuple[Tensor, Tensor]:
    direct = restricted.solve_transposed(right).nan_to_num_(0, 0, 0)
    missed = (right - jacobian.transposed(direct)).norm(dim=(-3, -1), keepdim=True)
    size = right.norm(dim=(-3, -1), keepdim=True)
    sound = missed <= tol * size
    error = (~sound).to(right.dtype).where(missed <= _SINGULAR * size, torch.inf)
    return direct.where(sound, other), error.view(-1, right.shape[-2]).amax(0)


def _iterate(
    jacobian: Jacobian,
    right: Tensor,
    start: Tensor,
    tol: float,
    limit: int,
    memory: int,
    plain: bool = False,
) -> tuple[Tensor, Tensor]:
    """Krylov steps, preconditioned by the resolvent unless they are `plain`."""
    inclusion = jacobian.inclusion
    resolvent = None if plain else Resolvent(inclusion)

    def apply(rows: Tensor) -> Tensor:
        return inclusion.flat(jacobian.transposed(inclusion.blocks(rows, right)))

    def search(rows: Tensor) -> tuple[Tensor, Tensor]:
        if resolvent is None:
            return rows, apply(rows)
        residual = inclusion.blocks(rows, right)
        v = resolvent(residual, True)
        coupled = inclusion.couple(v, True) if resolvent.stiff else residual - v
        return inclusion.flat(v), inclusion.flat(v + jacobian.slope(coupled - v))

    solved, error = conjugate_residuals(
        apply, search, inclusion.flat(right), inclusion.flat(start), tol, limit, memory
    )
    return inclusion.blocks(solved, right), error.view(-1, right.shape[-2]).amax(0)


def differentiable(program: Program, root: Tensor, z: Tensor, valid: Tensor, tol: float) -> Tensor:
    """θ at the root `z` of F, with its implicit gradient. Items that are not `valid` get none."""
    # Through the prox, a penalised fit's gradient in λ is a difference of terms of size 1/λ.
    lam, apart = program.lam, program.lam > _RESOLVED * program.lam_max
    direct = isinstance(program, PenalizedProgram) and lam.requires_grad
    held = replace(program, lam=lam.detach().where(apart, lam)) if direct else program
    inclusion = Inclusion(held, root)
    x = inclusion.prox(z)
    residual = inclusion.residual(z, x)
    # On ill-conditioned features, a gradient's error can be a thousand times the residual.
    aim = min(tol, max(tol / 100, _FINE, 100 * program.gram.eps))

    def pullback(grad: Tensor) -> list[Tensor]:
        # A gradient that arrives as NaN or infinity passes on as NaN, for its item alone.
        finite = grad.isfinite().all(dim=(0, 2))[:, None]
        right = grad.where(finite & valid[:, None], 0.0)
        solved, error = _solve(Jacobian(inclusion, z), right, tol, aim)
        if not (error <= 100 * tol).all():
            raise ConvergenceError(
                f"the backward solve did not converge for item {int(error.argmax())} of the "
                "flattened batch, whose solution is nearly free in some direction. Raise lam, put "
                "the columns of X on similar scales, or use gi.Unrolled."
            )
        solved = solved.where(finite, torch.nan)
        if not direct:
            return [-solved]
        slope = torch.linalg.vecdot(solved[0], x[0] - z[0]) / lam
        slope += program.missed_slope(root[0] * x[0], root[0] * solved[0], -residual[0] / root[0])
        return [-solved, slope.where(apart, 0.0)]

    moving = attach(z, [residual, lam] if direct else [residual], pullback)
    return root[0] * program.prox(moving[0], inclusion.radius[0])


def differentiable_at(program: Program, point: Point, tol: float) -> Tensor:
    """The θ of a `point` that another solver found, with its implicit gradient."""
    with torch.no_grad():
        inclusion = _inclusion_at(program, point)
        z, live = inclusion.state(point), program.live
        valid = live & (program.certify(point.theta, point.dual).error <= tol)
    theta = differentiable(program, inclusion.root, z, valid, tol) * live[:, None]
    return point.theta + (theta - theta.detach())


def _inclusion_at(program: Program, point: Point) -> Inclusion:
    typical = curvature(program, rough=descent_budget(program) > 0)
    inclusion = Inclusion.balanced(program, typical)
    return inclusion if descent_budget(program) else inclusion.tempered(point)


@torch.no_grad()
def response(program: Program, point: Point, directions: Tensor, tol: float) -> Tensor:
    """(∂θ/∂b)ᵀ times each of `directions`, `(k, b, p)`, at the optimal `point` of `program`."""
    inclusion = _inclusion_at(program, point)
    jacobian = Jacobian(inclusion, inclusion.state(point))
    seed = directions.new_zeros((len(directions), *jacobian.z.shape))
    seed[:, 0] = inclusion.root[0] * directions
    return inclusion.root[-1] * _solve(jacobian, jacobian.slope(seed), tol, tol)[0][:, -1]
