"""One way from a problem to a certified solution, whatever the solver."""

from functools import cache

import torch
from torch import Tensor

from torchgeo_inv.norms import L1, LInf
from torchgeo_inv.operators import Kronecker
from torchgeo_inv.programs import (
    ConvergenceError,
    PenalizedProgram,
    Point,
    Problem,
    Program,
    Solution,
    proof,
    require_solution,
)
from torchgeo_inv.solvers import active, splitting
from torchgeo_inv.solvers.active_set import ActiveSet
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.conic import Conic
from torchgeo_inv.solvers.homotopy import Homotopy
from torchgeo_inv.solvers.interior import InteriorPoint, is_wide
from torchgeo_inv.solvers.splitting import MOST_ITERATIONS, Splitting
from torchgeo_inv.validation import first_index

_HOMOTOPY, _active_set = Homotopy(), cache(ActiveSet)
_BRIEF = 1000
_SMALL, _FEW, _LARGE, _MANY = 128, 256, 1024, 4096
_BLOCK_SHARE, _SHALLOW = 1.5, 0.1
_WEAK, _WEAK_SHARE = 1e-4, 0.2


def default_solver(
    program: Program, tol: float, start: Point | None = None, brief: bool = False
) -> Solver:
    """The solver that suits the program's norm. A `brief` one soon gives up."""
    norm, most = program.norm, _BRIEF if brief else MOST_ITERATIONS
    if ActiveSet.fits(program):
        return Splitting(most) if _crowded(program, tol, start) else _active_set(most)
    if isinstance(norm, L1):
        return _HOMOTOPY
    if isinstance(norm, LInf):
        # Splitting shares one factorisation and takes a warm start, but is slow to finish an LP.
        p, penalised = program.b.shape[1], isinstance(program, PenalizedProgram)
        if p > _LARGE:
            quick = penalised or tol >= 1e-3
        else:
            quick = penalised and tol >= 1e-3 and p > _SMALL and not _graded(program)
        if quick and tol < 1e-3 and is_wide(program):
            quick = bool((program.lam >= _SHALLOW * program.lam_max).all())
        return Splitting(most) if quick or not InteriorPoint.holds(program) else InteriorPoint()
    if InteriorPoint.fits(norm) and InteriorPoint.holds(program):
        return InteriorPoint()
    return Conic() if norm.conic_only else Splitting(most)


def _graded(program: Program) -> bool:
    """Whether G has many weak directions, as on smooth columns, along which splitting crawls.

    The eigenvalues are read only if an earlier solve on this design has needed them.
    """
    if not program.gram.factorised:
        return False
    values = program.gram.eigen(program.b)[0]
    weak = (values > 0) & (values < _WEAK * values.mean(1, keepdim=True))
    return bool(weak.sum() > _WEAK_SHARE * values.count_nonzero())


@torch.no_grad()
def _crowded(program: Program, tol: float, start: Point | None) -> bool:
    """Whether many responses' supports are together so large that their G is quicker to invert.

    At a fine `tol` they must be larger still, since Newton's method then saves many iterations.
    """
    design = program.gram.design
    if not isinstance(design, Kronecker) or design.p <= _FEW:
        return False
    theta = torch.zeros_like(program.b) if start is None else start.theta
    pull = program.b if start is None else program.residual(theta)
    # Of the columns that break their bound, few enter on a wide design.
    entering = program.prox(pull, program.lam).count_nonzero(1).clamp(max=design.n // 2)
    used = int((theta.count_nonzero(1) + entering).amax())
    fewest = 0 if tol >= 1e-4 else _MANY
    return used > fewest and used**2 > _BLOCK_SHARE * design.p * min(design.left.n, design.left.p)


@torch.no_grad()
def response(program: Program, point: Point, directions: Tensor, tol: float) -> Tensor:
    """(∂θ/∂b)ᵀ times each of `directions`, `(k, b, p)`, at the optimal `point` of `program`."""
    if ActiveSet.fits(program) and point.theta.count_nonzero(1).amax() <= _LARGE:
        return active.response(program, point.theta, directions, tol)
    return splitting.response(program, point, directions, tol)


def require_options(solver: object, tol: float | None) -> None:
    """Raise unless `solver` and `tol` are each valid or None."""
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"tol must lie between 0 and 1, but is {tol}")
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(f"solver must be a Solver instance such as gi.Conic(), but is {solver!r}")


def solve(
    kind: type[Program],
    problem: Problem,
    lam: Tensor,
    *,
    solver: Solver | None = None,
    tol: float | None = None,
    strict: bool = True,
    start: Solution | None = None,
    rough: bool = False,
    brief: bool = False,
) -> Solution:
    """Solve the program `kind` of `problem` at `lam`, in float64, and certify each item.

    A `rough` fit is only compared with others, so its loose `tol` counts in units of a few λ. A
    `brief` one is one that a search can do without, so the default solver soon gives it up.
    Unless it is `strict`, bounds that the solver has proved stand for the certificate.

    Raises:
        ConvergenceError: If an item misses `tol` and `strict` holds.
    """
    require_options(solver, tol)
    tol = _tolerance(tol, problem.dtype)
    program = problem.program(kind, lam, rough)
    batch, b = program.gram.batch_shape, program.b
    if len(b):
        first = None if start is None else _flatten(start, program)
        solver = default_solver(program, tol, first, brief) if solver is None else solver
        point = _live_only(solver, program, tol, first) if rough else solver(program, tol, first)
        with torch.no_grad():
            known = None if strict else proof(point)
            certificate = known or program.certify(point.theta, point.dual)
        gap, violation, converged = *certificate, certificate.error <= tol
    else:
        gap = violation = b.new_zeros(0)
        point, converged = Point(b, b, gap.long()), gap.bool()
    latent = point.theta.reshape(*batch, b.shape[1])
    solution = Solution(
        theta=problem.restore(latent),
        dual=point.dual.detach().reshape(batch + program.shape),
        gap=gap.reshape(batch),
        violation=violation.reshape(batch),
        iterations=point.iterations.reshape(batch),
        converged=converged.reshape(batch),
        lam=program.lam.reshape(batch),
        latent=latent.unflatten(-1, program.shape),
    )
    if strict and solver is not None and solver.exact and not converged.all():
        raise ConvergenceError(_report(solution, solver, tol, program))
    return solution


def _live_only(solver: Solver, program: Program, tol: float, start: Point | None) -> Point:
    """The solution, at no cost for the items that a search has put to rest at λ_max."""
    count = len(program.b)
    if count == 1 or len(items := program.live.nonzero()[:, 0]) in (0, count):
        point: Point = solver(program, tol, start)
        return point
    zeros = torch.zeros_like(program.b)
    dual = program.b if isinstance(program, PenalizedProgram) else zeros
    first = start and Point(start.theta[items], start.dual[items], items)
    found = solver(program.select(items), tol, first)
    return Point(zeros, dual, items.new_zeros(count)).updated(items, found)


def _tolerance(tol: float | None, dtype: torch.dtype) -> float:
    if tol is None:
        return 1e-6 if dtype == torch.float64 else 1e-4
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    if tol < eps:
        remedy = "raise tol" if dtype == torch.float64 else "raise tol, or pass float64 data"
        raise ValueError(f"tol={tol:g} is finer than {dtype} can hold ({eps:.1e}): {remedy}")
    return tol


def _flatten(start: Solution, program: Program) -> Point:
    require_solution(start, "start")
    size = program.gram.batch_shape + program.shape
    try:
        theta, dual = (
            v.detach().to(program.b).expand(size).reshape(program.b.shape).nan_to_num(0, 0, 0)
            for v in (start.latent, start.dual)
        )
    except RuntimeError:
        raise ValueError(
            f"start has shape {tuple(start.latent.shape)}, but this call needs {tuple(size)}"
        ) from None
    return Point(theta, dual, start.iterations)


def _report(solution: Solution, solver: Solver, tol: float, program: Program) -> str:
    missed = ~solution.converged
    index = first_index(missed)
    who = f"batch item {index} ({int(missed.sum())} of {missed.numel()} failed)" if index else "it"
    spent = f" after {solution.iterations[index]} iterations" if solution.iterations[index] else ""
    share, faint = (
        v.view_as(missed)[index] for v in (program.lam / program.lam_max, program.faint)
    )
    exact = f"lam is only {share:.0e} of lam_max: for an exact fit, use gi.Dantzig with lam=0. "
    return (
        f"{type(solver).__name__} did not reach tol={tol:g}: {who} has gap "
        f"{solution.gap[index]:.1e} and violation {solution.violation[index]:.1e}{spent}. "
        f"{solver.advice} {exact * bool(faint)}"
        "A layer with strict=False returns the answer, with converged set for each item."
    )
