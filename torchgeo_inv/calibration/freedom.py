"""Degrees of freedom of a fit: tr(∂Xθ̂/∂y)."""

import torch
from torch import Tensor

from torchgeo_inv.programs import Point, Problem, Program, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import response

_PROBED_ROWS = 6000
_TOL = 3e-3


@torch.no_grad()
def degrees_of_freedom(kind: type[Program], problem: Problem, solution: Solution) -> Tensor:
    """tr(∂Xθ̂/∂y), `(*batch,)`, with unpenalised coordinates and `problem.spent`; no gradient.

    For a polyhedral norm it is the dimension of θ̂'s face. For others it is Hutchinson's estimate,
    from the solution's own Jacobian along up to 24 fixed vectors of random signs.
    """
    count = problem.lift.norm.dimension(solution.latent)
    if count is None:
        program, n = problem.program(kind, solution.lam), problem.design.n
        theta, dual = (v.reshape_as(program.b).double() for v in (solution.latent, solution.dual))
        signs = gaussian((min(24, 1 + _PROBED_ROWS // n), 1, n), theta).sign()
        probes = program.gram.rmatvec(signs.expand(-1, len(theta), n))
        moved = response(program, Point(theta, dual, solution.iterations), probes, _TOL)
        count = ((probes * moved).sum(-1).mean(0) / n).clamp(min=0).view(solution.lam.shape)
    count = count.to(problem.y.dtype) + problem.spent
    return count if problem.free is None else count + problem.free.span.rank
