"""The step from a shrunken estimate back to its structure."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map, attach
from torchgeo_inv.operators import Kronecker, Span
from torchgeo_inv.programs import (
    ConvergenceError,
    PenalizedProgram,
    Problem,
    Program,
    Solution,
    require_solution,
)
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers.krylov import conjugate_gradients

_DIRECT_ENTRIES = 2**24
_LEAST_ANGLE = 0.01
_MOST_INFLATION = 10.0
_DAMPING, _CROWDED = 0.1, 2 / 3
"""The ridge over the mean curvature, on a face with at least so many dimensions for each row."""
_LIMIT = 5000


def refit(problem: Problem, solution: Solution) -> tuple[Tensor, Tensor]:
    """θ and its latent variable, rounded to an atom or fitted by least squares on their face.

    Where the data barely determine θ on the face, a ridge holds the fit near the solution.
    """
    require_solution(solution, "solution")
    atom = problem.norm.round(solution.theta.double())
    if atom is not None:
        return atom, atom
    program = problem.program(PenalizedProgram, solution.lam.detach())
    batch, shape, n = program.gram.batch_shape, program.shape, problem.design.n
    if solution.latent.shape != batch + shape:
        raise ValueError(
            f"solution has shape {tuple(solution.latent.shape)}, but X and y give "
            f"{tuple(batch + shape)}"
        )
    if not batch.numel():
        return solution.theta, solution.latent
    start = solution.latent.double().reshape_as(program.b)
    face = program.norm.face(start.unflatten(1, shape))

    def project(v: Tensor) -> Tensor:
        shaped = v.unflatten(-1, shape)
        return (shaped * face if isinstance(face, Tensor) else face(shaped)).flatten(-len(shape))

    latent = None
    if isinstance(face, Tensor):
        size = max(1, int(face.flatten(1).sum(1).amax()))
        used, index = project(torch.ones_like(start)).topk(size)
        readable = index.numel() * n <= _DIRECT_ENTRIES
        if readable or isinstance(program.gram.design, Kronecker):
            latent = _by_cholesky(program, used, index)
        if latent is None and readable:
            latent = _on_columns(problem, program, project, start, used, index)
    if latent is None:
        latent = _on_subspace(program, project, start)
    latent = latent.reshape(*batch, -1)
    return problem.restore(latent), latent.unflatten(-1, shape)


def _by_cholesky(program: Program, used: Tensor, index: Tensor) -> Tensor | None:
    """Least squares on the columns `index` that are `used`; None unless they are well apart."""
    if index.numel() * index.shape[1] > _DIRECT_ENTRIES:
        return None
    block = program.gram.block(index)
    scale = block.diagonal(dim1=1, dim2=2).rsqrt().nan_to_num_(posinf=0.0).mul_(used)
    block.mul_(scale[:, :, None]).mul_(scale[:, None, :]).diagonal(dim1=1, dim2=2).add_(1 - used)
    factor, failed = torch.linalg.cholesky_ex(block)
    if (failed.bool() | (factor.diagonal(dim1=1, dim2=2).amin(1) < _LEAST_ANGLE)).any():
        return None

    def solve(right: Tensor) -> Tensor:
        solved = torch.cholesky_solve((right.gather(1, index) * scale)[:, :, None], factor)
        return torch.zeros_like(right).scatter(1, index, solved[:, :, 0] * scale)

    with torch.no_grad():
        fitted = solve(program.b)
    if not program.tracked:
        return fitted
    return attach(fitted, [program.b - program.gram(fitted)], lambda grad: [solve(grad)])


def _on_columns(
    problem: Problem, program: Program, project: Map, start: Tensor, used: Tensor, index: Tensor
) -> Tensor:
    """The least-squares point nearest to `start`, on columns that may depend on one another."""
    span = Span.of(program.gram.columns(index) * used[:, :, None])
    y = problem.y.expand(*program.gram.batch_shape, -1).reshape(len(start), -1)
    latent = start.scatter_add(1, index, span.coefficients(y - program.gram.matvec(start)))
    room = y.shape[1] - problem.spent - (0 if problem.free is None else len(problem.free.index))
    crowded = (span.rank >= room) & (used.sum(1) > span.rank)
    if not crowded.any():
        return latent
    return _on_subspace(program, project, start).where(crowded[:, None], latent)


def _on_subspace(program: Program, project: Map, start: Tensor) -> Tensor:
    """argmin ½θᵀGθ − bᵀθ + ½·ridge·‖θ − start‖² on the range of `project`.

    The ridge is zero unless least squares would inflate the noise's variance more than tenfold.
    """
    probes = project(gaussian((4, 1, start.shape[1]), start).expand(-1, len(start), -1))
    length = probes.square().sum((0, 2)).clamp(min=1e-300)
    curvature = (probes * program.gram(probes)).sum((0, 2)) / length
    with torch.no_grad():
        most = _MOST_INFLATION * length / curvature
        solved, met = conjugate_gradients(
            lambda v: project(program.gram(v)), probes, 1e-3, 300, most[:, None]
        )
    exact = met.all(0) & ((probes * solved).sum((0, 2)) <= most)
    # A face that is small for its data is loose in only a few directions, such as one thin row's.
    # The full ridge would keep much of the shrinkage in all the others.
    crowding = (length / (len(probes) * _CROWDED * program.gram.design.n)).clamp(max=1)
    ridge, outside = (_DAMPING * crowding**2 * curvature * ~exact)[:, None], curvature[:, None]

    def normal(v: Tensor) -> Tensor:
        # Off the face it is a multiple of the identity, so that rounding there dies out.
        return project(program.gram(project(v)) + (ridge - outside) * v) + outside * v

    def solve(right: Tensor) -> Tensor:
        tol = max(1e-10, 100 * program.gram.eps)
        solved, met = conjugate_gradients(normal, project(right), tol, _LIMIT)
        if not (met | ~right.isfinite().all(1)).all():
            raise ConvergenceError(
                "the refit's least squares did not converge: put the columns of X on similar scales"
            )
        return solved

    def pull(theta: Tensor) -> Tensor:
        return project(program.b - program.gram(theta) - ridge * (theta - start))

    with torch.no_grad():
        fitted = project(start) + solve(pull(project(start)))
    return project(attach(fitted, [pull(project(fitted))], lambda grad: [solve(grad)]))
