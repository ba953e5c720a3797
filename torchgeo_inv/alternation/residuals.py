"""Residuals that stand in for the noise.

Those of the shrunken θ are too large. They inflate Σ, hence γ, hence the shrinkage, until the
estimate is worse than if the correlation were ignored. Those of a plain refit are too small where
a column was selected by luck, which lowers γ, until the fit interpolates.
"""

import torch
from torch import Tensor

from torchgeo_inv.alternation.responses import Responses, Whitened
from torchgeo_inv.calibration import FULLEST, best_fit, degrees_of_freedom, noise_level
from torchgeo_inv.norms import Norm
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.programs import PenalizedProgram, Problem, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import refit, solve

_MOST_GROWTH = 3.0
_PROBES = 16
_RATIO, _LOWEST, _GAIN = 0.6, 0.5, 0.9999
_TOL, _EXACT = 1e-4, 1e-3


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
    fit = best_fit(white.problem)
    df = degrees_of_freedom(PenalizedProgram, white.problem, fit, rough=True).round()
    return white.restore(fit.theta), (df / model.m)[..., None]


def pilot_residuals(model: Responses, white: Whitened) -> Tensor:
    """Residuals of the size of the noise, `(*batch, n, m)`, with nothing known of that.

    If responses have their own coefficients, each takes the λ of its own generalised
    cross-validation. A score on all rows would let one response's fit use up all of its own.
    Near the limit of recovery, `best_fit` in its place makes intervals a quarter longer.
    """
    if not _has_face(model.problem.lift.norm):
        theta, df = best_predictor(model, white)
        return inflated(model.residuals(theta), df)
    problem, n = white.problem, model.n
    lam, fit = problem.lam_max(), None
    with torch.no_grad():
        level, size = noise_level(problem, draws=4), or_one(model.Y.norm(dim=-2))
    best, least = model.Y, torch.full_like(size, torch.inf)
    searching = torch.ones_like(lam, dtype=torch.bool)
    while searching.any():
        fit = solve(PenalizedProgram, problem, lam, tol=_TOL, strict=False, start=fit)
        df = freedom(model, problem, fit)
        residuals = inflated(model.residuals(white.restore(fit.theta)), df)
        with torch.no_grad():
            score = residuals.norm(dim=-2) / (n - df).clamp(min=1).sqrt()
            roomy = (df <= FULLEST * n) | least.isinf()
            better = searching[..., None] & roomy & (score < _GAIN * least)
            least = score.where(better, least)
        best = residuals.where(better[..., None, :], best)
        # The search goes on until λ is well below the noise of every response that has any.
        noise = best.detach().norm(dim=-2) / size
        wanting = (noise > _EXACT) & (lam[..., None] > _LOWEST * level[..., None] * noise)
        searching = searching & wanting.any(-1) & roomy.all(-1)
        lam = lam.where(~searching, _RATIO * lam)
    return best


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
