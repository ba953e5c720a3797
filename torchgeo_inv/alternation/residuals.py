"""Residuals that stand in for the noise.

Those of the shrunken θ are too large. They inflate Σ, hence γ, hence the shrinkage, until the
estimate is worse than if the correlation were ignored. Those of a plain refit are too small where
a column was selected by luck, which lowers γ, until the fit interpolates.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.alternation.responses import Responses, Whitened
from torchgeo_inv.alternation.uncovered import uncovered
from torchgeo_inv.calibration import (
    AMPLE,
    FULLEST,
    Unpenalised,
    best_fit,
    degrees_of_freedom,
    noise_level,
)
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.programs import PenalizedProgram, Problem, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import refit, solve
from torchgeo_inv.solvers.krylov import conjugate_gradients

_MOST_GROWTH = 3.0
_PROBES = 16
_RATIO, _LOWEST, _GAIN = 0.6, 0.5, 0.9999
_FALLING = 0.9
_CLEAR, _COMMON = 4.0, 0.95
_FEWEST, _FLOOR = 3, 1e-6
_ROUGH = 1e-6, 60
_PLATEAU = 8
"""The columns that an ℓ1 fit must add in vain before its path is left."""
_UNEXPLAINED, _MUCH_LESS = 0.2, 0.4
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


@dataclass(frozen=True)
class Leftover:
    """What a fit leaves of the responses.

    Attributes:
        residuals: `(*batch, n, m)`, made up for the fit's freedom.
        df: That freedom, `(*batch, m or 1)`.
    """

    residuals: Tensor
    df: Tensor

    @classmethod
    def of(cls, model: Responses, theta: Tensor, df: Tensor) -> Leftover:
        """That of `theta`, which was fitted to `model`."""
        return cls.made_up(model.residuals(theta), df)

    @classmethod
    def made_up(cls, residuals: Tensor, df: Tensor) -> Leftover:
        """From the `residuals` as a fit with `df` leaves them."""
        n = residuals.shape[-2]
        return cls(residuals * (n / (n - df).clamp(min=1)).sqrt()[..., None, :], df)

    @property
    def size(self) -> Tensor:
        """The length of each response's residuals, `(*batch, m)`, with no gradient."""
        return torch.linalg.vector_norm(self.residuals.detach(), dim=-2)

    def where(self, chosen: Tensor, other: Leftover) -> Leftover:
        """This for the `chosen` responses, `(*batch, m)`, and `other` for the rest."""
        if not chosen.any():
            return other
        residuals = self.residuals.where(chosen[..., None, :], other.residuals)
        return Leftover(residuals, self.df.where(chosen, other.df))

    def clearly_below(self, other: Leftover) -> Tensor:
        """Whether each response is left smaller than by `other`, beyond luck, `(*batch, m)`.

        For nested fits, the log of the ratio has a variance of half the difference of their
        1/(n − df). These are only nearly nested, and have chosen their columns.
        """
        own, theirs = (1 / (self.residuals.shape[-2] - v.df).clamp(min=1) for v in (self, other))
        luck = (own - _COMMON * theirs.minimum(own)).sqrt()
        return self.size * (_CLEAR * luck).exp() < other.size


def pilot(model: Responses, sizes: Tensor) -> Leftover:
    """Residuals of the size of the noise, with nothing known of that but the responses' `sizes`.

    They are those of least squares where that leaves half of the samples.
    """
    if tall := _least_squares(model, sizes):
        return tall
    problem = model.problem
    white = model.whitened(sizes.square().diag_embed(), model.has_units)
    if _has_face(problem.lift.norm):
        best = _along_path(model, white)
    else:
        best = Leftover.of(model, *best_predictor(model, white))
    if isinstance(problem.norm, L1):
        best = _relaxed(model, sizes, _unpenalised(model, white, best))
    other = model.levelled() if model.owner is None or model.has_units else model
    if other is model:
        if model.owner is None or isinstance(problem.norm, L1):
            return best
        # A norm that ties the responses together cannot follow one that is unlike the rest.
        other = replace(model, problem=replace(problem, norm=L1(ndim=len(problem.design.shape))))
    rival = pilot(other, sizes)
    return rival.where(rival.clearly_below(best), best)


def _least_squares(model: Responses, sizes: Tensor) -> Leftover | None:
    """What that leaves, if it has rows enough. Responses that share θ count by their `sizes`."""
    most = _full(model).amax()
    if model.n - most < most.clamp(min=AMPLE):
        return None
    sizes = sizes if model.owner is None else sizes.new_ones(model.m)
    exact = Unpenalised.of(model.whitened(sizes.square().diag_embed(), False).problem)
    if exact is None or not exact.ample.all():
        return None
    residuals = exact.residual.unflatten(-1, (-1, model.m)) * sizes[..., None, :]
    return Leftover.made_up(residuals, _by_response(model, exact.shares, model.problem.spent))


def _along_path(model: Responses, white: Whitened) -> Leftover:
    """Each response at the λ of its own generalised cross-validation.

    A score on all rows would let one response's fit use up all of its own. Near the limit of
    recovery, `best_fit` in its place makes intervals a quarter longer.
    """
    problem, n = white.problem, model.n
    apart = model.owner is not None and isinstance(problem.norm, L1)
    lam, fit = problem.lam_max(), None
    with torch.no_grad():
        level, size = noise_level(problem, draws=4), or_one(model.Y.norm(dim=-2))
    best, least = Leftover(model.Y, torch.zeros_like(size)), torch.full_like(size, torch.inf)
    searching = torch.ones((*lam.shape, model.m), dtype=torch.bool, device=lam.device)
    floor, crossing = _FLOOR * lam, ~searching
    # Where least squares is at hand, it shows what lies beyond a plateau.
    wide = (_full(model) + _FEWEST > n) & isinstance(problem.norm, L1)
    patience = _PLATEAU / (model.m if model.owner is None else 1)
    while searching.any():
        fit = solve(PenalizedProgram, problem, lam, tol=_TOL, strict=False, start=fit)
        left = Leftover.of(model, white.restore(fit.theta), freedom(model, problem, fit))
        score = left.size / (n - left.df).clamp(min=1).sqrt()
        roomy = (left.df <= FULLEST * n) | least.isinf()
        better, falling = searching & roomy & (score < _GAIN * least), score < _FALLING * least
        better, small = (
            better & (~crossing | left.clearly_below(best)),
            left.df < best.df + patience,
        )
        best, least = left.where(better, best), score.where(better, least)
        # The search goes on until λ is well below the noise of every response that has any. While
        # the score falls steeply, what passes for noise is still mostly shrinkage.
        noise = best.size / size
        wanting = (noise > _EXACT) & (
            falling | ((_LOWEST * level)[..., None] * noise < lam[..., None])
        )
        # A common mean or factor raises the level, and leaves a plateau where the fit hardly grows.
        flat = wide & small & (noise > _EXACT) & (lam > floor)[..., None]
        crossing = (~wanting if apart else ~wanting.any(-1, True)) | (crossing & ~better)
        wanting = (wanting & ~crossing) | flat
        if apart:
            searching = searching & wanting & roomy
            # A response that is done would only fill up, which is slow.
            problem = problem if searching.all() else _only(white.problem, searching)
        else:
            searching = searching & wanting.any(-1, True) & roomy.all(-1, True)
        lam = lam.where(~searching.any(-1), _RATIO * lam)
    return best


def _unpenalised(model: Responses, white: Whitened, best: Leftover) -> Leftover:
    """Least squares, nearly, for the responses where that may beat the `best` of the path.

    The path's score can rise for long before it falls to the noise: where most columns count and
    the samples are not many more, or where a contrast of close columns does.
    """
    problem, df = white.problem, _full(model).expand_as(best.size)
    hopeful = df + _FEWEST <= model.n
    if not hopeful.any():
        return best
    # The fit is slow and seldom wins, so a rough one goes first.
    with torch.no_grad():
        # With many rows the path has formed G, whose products are far quicker than those of X.
        gram, wanted = (
            problem.program(PenalizedProgram, problem.lam_max()).gram,
            _only(problem, hopeful),
        )
        rough = conjugate_gradients(gram, wanted.b.reshape(-1, wanted.b.shape[-1]), *_ROUGH)[0]
        theta = white.restore(wanted.restore(rough.view_as(wanted.b)))
        hopeful = hopeful & Leftover.of(model, theta, df).clearly_below(best)
    if not hopeful.any():
        return best
    problem = problem if model.owner is None else _only(problem, hopeful)
    fit = solve(PenalizedProgram, problem, _FLOOR * problem.lam_max(), tol=_TOL, strict=False)
    left = Leftover.of(model, white.restore(fit.theta), freedom(model, problem, fit))
    return left.where(hopeful, best)


def _relaxed(model: Responses, sizes: Tensor, best: Leftover) -> Leftover:
    """On a wide design, inference's pilot for the responses that it leaves far smaller.

    Near the limit of recovery, the path's score is flat until its fit is nearly full.
    """
    unexplained = best.size > _UNEXPLAINED * model.Y.norm(dim=-2)
    if not ((_full(model) + _FEWEST > model.n).all() and unexplained.any()):
        return best
    score = best.size / (model.n * (model.n - best.df).clamp(min=1)).sqrt()
    if (found := uncovered(model, sizes, score, best.df.expand_as(score))) is None:
        return best
    left = Leftover.made_up(*found)
    return left.where((left.size < _MUCH_LESS * best.size) & left.clearly_below(best), best)


def _full(model: Responses) -> Tensor:
    """Each response's degrees of freedom under least squares, `(m or 1,)`."""
    return _by_response(model, model.Y.new_ones(model.problem.design.p), model.problem.spent)


def _only(problem: Problem, kept: Tensor) -> Problem:
    """`problem` with zeros for all responses but the `kept`, `(*batch, m)`."""
    Y = problem.y.unflatten(-1, (-1, kept.shape[-1]))
    return replace(problem, y=(Y * kept[..., None, :]).flatten(-2))


def can_judge(model: Responses) -> bool:
    """Whether the responses have their own coefficients, whose degrees of freedom can be told."""
    return model.owner is not None and _has_face(model.problem.lift.norm)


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
        spent = problem.spent + (0 if free is None else len(free))
        return _by_response(replace(model, owner=None), diagonal, spent)
    if free is not None:
        diagonal = diagonal.index_fill(-1, free.to(latent.device), 1.0)
    return _by_response(model, diagonal, problem.spent)


def _by_response(model: Responses, shares: Tensor, spent: int) -> Tensor:
    """Each response's df, from the `shares` of θ's entries, `(*batch, p)`, and those `spent`."""
    if model.owner is None:
        return (shares.sum(-1, keepdim=True).round() + spent) / model.m
    each = shares.new_zeros((*shares.shape[:-1], model.m)).index_add(-1, model.owner, shares)
    return each.round() + spent / model.m
