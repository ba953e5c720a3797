"""The step from a shrunken estimate back to its structure."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgeo_inv.implicit import attach
from torchgeo_inv.operators import Span
from torchgeo_inv.programs import ConvergenceError, PenalizedProgram, Problem, Program, Solution
from torchgeo_inv.solvers.krylov import conjugate_gradients

_DIRECT_ENTRIES = 2**24
_LIMIT = 20_000


def refit(problem: Problem, solution: Solution) -> tuple[Tensor, Tensor]:
    """θ and its latent variable, rounded to an atom or fitted by least squares on their face.

    Where the face has more dimensions than the data fix, the answer is the least-squares fit
    nearest to the solution.
    """
    atom = problem.norm.round(solution.theta.double())
    if atom is not None:
        return atom, atom
    program = problem.program(PenalizedProgram, solution.lam.detach())
    batch, shape = program.gram.batch_shape, program.shape
    if solution.latent.shape != batch + shape:
        raise ValueError(
            f"solution has shape {tuple(solution.latent.shape)}, but X and y give "
            f"{tuple(batch + shape)}"
        )
    start = solution.latent.double().reshape_as(program.b)
    face = program.norm.face(start.unflatten(1, shape))

    def project(v: Tensor) -> Tensor:
        shaped = v.unflatten(1, shape)
        return (shaped * face if isinstance(face, Tensor) else face(shaped)).flatten(1)

    size = int(face.flatten(1).sum(1).amax()) if isinstance(face, Tensor) else _DIRECT_ENTRIES
    if isinstance(face, Tensor) and size * len(start) * problem.design.n <= _DIRECT_ENTRIES:
        used, index = face.flatten(1).double().topk(max(1, size))
        span = Span.of(program.gram.columns(index) * used[:, :, None])
        y = problem.y.expand(*batch, -1).reshape(len(start), -1)
        start = start.detach()
        latent = start.scatter_add(1, index, span.coefficients(y - program.gram.matvec(start)))
    else:
        latent = _on_subspace(program, project, start.detach())
    latent = latent.reshape(*batch, -1)
    return problem.restore(latent), latent.unflatten(-1, shape)


def _on_subspace(program: Program, project: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    def solve(right: Tensor) -> Tensor:
        tol = max(1e-10, 100 * program.gram.eps)
        solved, met = conjugate_gradients(
            lambda v: project(program.gram(v)), project(right), tol, _LIMIT
        )
        if not met.all():
            raise ConvergenceError(
                "the refit's least squares did not converge: the data barely determine θ on its "
                "face. Raise lam, so that the face is smaller."
            )
        return solved

    with torch.no_grad():
        start = project(start)
        fitted = start + solve(program.b - program.gram(start))
    residual = project(program.b - program.gram(project(fitted)))
    return project(attach(fitted, [residual], lambda grad: [solve(grad)]))
