"""Residuals that stand in for the noise.

Those of the shrunken θ are too large. They inflate Σ, hence γ, hence the shrinkage, until the
estimate is worse than if the correlation were ignored. Those of a plain refit are too small where
a column was selected by luck, which lowers γ, until the fit interpolates.
"""

import torch
from torch import Tensor

from torchgeo_inv.alternation.responses import Responses, Whitened
from torchgeo_inv.calibration import best_fit, degrees_of_freedom
from torchgeo_inv.norms import Norm
from torchgeo_inv.programs import PenalizedProgram, Problem, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import refit

_MOST_GROWTH = 3.0
_PROBES = 16


def unshrunken(model: Responses, white: Whitened, solution: Solution) -> tuple[Tensor, Tensor]:
    """A θ without the shrinkage of `solution`, and each response's degrees of freedom in it.

    It is the refit, except that no coefficient grows more than threefold: one that has barely
    entered is as likely luck as signal. Without a face to refit on, it is the `best_predictor`.
    """
    problem = white.problem
    if not _has_face(problem.lift.norm) or problem.norm.round(solution.theta) is not None:
        return best_predictor(model, white)
    latent, start = refit(problem, solution)[1], solution.latent
    if isinstance(problem.lift.norm.face(start.detach()), Tensor):
        bound = _MOST_GROWTH * start.abs()
        latent = latent.clamp(-bound, bound)
    theta = problem.restore(latent.flatten(solution.lam.ndim))
    return white.restore(theta), freedom(model, problem, solution)


def best_predictor(model: Responses, white: Whitened) -> tuple[Tensor, Tensor]:
    """The penalised θ of generalised cross-validation, and each response's degrees of freedom."""
    problem, fit = white.problem, best_fit(white.problem)
    if _has_face(problem.lift.norm):
        return white.restore(fit.theta), freedom(model, problem, fit)
    df = degrees_of_freedom(PenalizedProgram, problem, fit, rough=True).round()
    return white.restore(fit.theta), (df / model.m)[..., None]


def can_judge(model: Responses) -> bool:
    """Whether the responses have their own coefficients, whose degrees of freedom can be told."""
    return model.owner is not None and _has_face(model.problem.lift.norm)


def inflated(residuals: Tensor, df: Tensor) -> Tensor:
    """`(*batch, n, m)` residuals, made up for `df` lost degrees of freedom, `(*batch, m or 1)`."""
    n = residuals.shape[-2]
    return residuals * (n / (n - df).clamp(min=1)).sqrt()[..., None, :]


def _has_face(norm: Norm) -> bool:
    return type(norm).face is not Norm.face


@torch.no_grad()
def freedom(model: Responses, problem: Problem, solution: Solution) -> Tensor:
    """The dimension of the solution's face, by response. It is rounded, so locally constant."""
    latent, axes = solution.latent, solution.lam.ndim
    face = problem.lift.norm.face(latent)
    if isinstance(face, Tensor):
        diagonal = face.to(latent)
    else:
        probes = gaussian((_PROBES, *[1] * axes, *latent.shape[axes:]), latent).sign()
        diagonal = (probes * face(probes.expand(-1, *latent.shape))).mean(0)
    diagonal, free = diagonal.flatten(axes), problem.lift.free
    if model.owner is None or problem.lift.atoms is not None:
        total = diagonal.sum(-1, keepdim=True).round() + (0 if free is None else len(free))
        return (total + problem.spent) / model.m
    if free is not None:
        diagonal = diagonal.index_fill(-1, free.to(latent.device), 1.0)
    each = diagonal.new_zeros((*diagonal.shape[:-1], model.m)).index_add(-1, model.owner, diagonal)
    return each.round() + problem.spent / model.m
