"""Degrees of freedom of a fit: tr(∂Xθ̂/∂y)."""

import torch
from torch import Tensor

from torchgeo_inv.programs import Problem, Program, Solution


@torch.no_grad()
def degrees_of_freedom(kind: type[Program], problem: Problem, solution: Solution) -> Tensor:
    """tr(∂Xθ̂/∂y), `(*batch,)`, with unpenalised coordinates and `problem.spent`; no gradient."""
    latent = solution.latent.flatten(solution.lam.ndim)
    count = (latent != 0).sum(-1).to(problem.y.dtype) + problem.spent
    return count if problem.free is None else count + problem.free.span.rank
