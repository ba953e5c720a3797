"""The penalised fit that predicts best, and the noise's standard deviation that it shows."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeo_inv.calibration.distinct import distinct
from torchgeo_inv.calibration.freedom import degrees_of_freedom
from torchgeo_inv.calibration.hidden import Hidden
from torchgeo_inv.calibration.levels import levelled
from torchgeo_inv.calibration.unpenalised import AMPLE, Unpenalised
from torchgeo_inv.programs import PenalizedProgram, Problem, Solution
from torchgeo_inv.solvers import solve

FULLEST = 0.8
"""The share of the rows that a fit may use up and still be believed about the noise."""

_LAST, _FEWEST = 0.96, 3
"""A fit that is clearly better may use up this share, if it leaves so many rows."""
_RATIO = 0.8
_STRIDE, _LEAP, _DEEPEST = 2, 4, 80
_GAIN, _LEVEL, _CHANCE = 0.99, 1.02, 2
_STEEP = 0.14
_CLEAR, _LONGEST = 0.05, 42
_PATIENCE, _PATIENT_SHARE = 12, 0.05
"""The df, and the share of min(n, p) besides, that a fit must add in vain to end the search."""
_TOL = 1e-3
_DEEPER, _HALF, _MUCH_LESS = 0.5, 0.5, 0.8


def estimate_sigma(problem: Problem, best: Solution | None = None) -> Tensor:
    """σ̂, `(*batch,)`: that of least squares on a tall design, and otherwise that of a search.

    `best` is the penalised fit that predicts best, if it is known.
    """
    exact = Unpenalised.of(problem)
    if exact and exact.ample.all():
        return exact.sigma
    single = distinct(problem)
    sigma = _searched(problem, best) if single is problem else estimate_sigma(single)
    return exact.sigma.where(exact.ample | exact.rejects(sigma), sigma) if exact else sigma


def _searched(problem: Problem, best: Solution | None = None) -> Tensor:
    """‖y − Xθ̂‖/√(n − df) at the penalised fit that predicts best.

    At that fit, shrinkage adds to the residual about as much as the freedom of the fit takes from
    it, whatever the norm. `best` serves unless it is nearly full or underfits, or θ was `Hidden`
    from it. A signal on short columns is hard to fit, so uneven ones are also tried at one length.
    """
    n = problem.rows
    sigma, df = sigma_at(problem, best or best_fit(problem))
    if best is not None and (
        (df > _fullest(problem)).any() or _underfits(problem, best, sigma, df)
    ):
        return _searched(problem)
    hidden = best is not None and Hidden(problem)(risk(sigma, df, n).sqrt(), df).any()
    if hidden and ((deep := _searched(problem)) < _HALF * sigma).any():
        return deep
    if (level := levelled(problem).problem) is problem:
        return sigma
    other, used = sigma_at(level, best_fit(level))
    return other.where(risk(other, used, n) < risk(sigma, df, n), sigma)


def _underfits(problem: Problem, fit: Solution, sigma: Tensor, df: Tensor) -> bool:
    """Whether a lower λ than that of `fit` shows far less noise at little cost in freedom.

    Held-out rows cannot vouch for a column that rests on them alone, however clear its effect.
    """
    n = problem.rows
    other, used = sigma_at(problem, rough_fit(problem, fit.lam * _DEEPER, fit, True))
    clear = risk(other, used, n) < _MUCH_LESS * risk(sigma, df, n)
    return bool((clear & (used <= _fullest(problem))).any())


def _fullest(problem: Problem, caution: float = 0.0) -> Tensor:
    """The most df of a fit that is believed. Least squares is, if it has rows to spare."""
    n, columns = problem.rows, problem.design.p + problem.spent
    most = FULLEST * n
    return most if caution else most.clamp(min=columns + 1).where(columns < n, most)


def _last(problem: Problem, caution: float) -> Tensor:
    """The most df of a fit that is scored.

    Near the limit of recovery, θ's own face takes up nearly all the rows, however small the noise.
    """
    n, fullest = problem.rows, _fullest(problem, caution)
    return (_LAST * n).minimum(n - (AMPLE if caution else _FEWEST)).maximum(fullest)


def risk(sigma: Tensor, df: Tensor, n: Tensor) -> Tensor:
    """The error of prediction by generalised cross-validation, over n."""
    return sigma.square() / (n - df).clamp(min=0)


def sigma_at(problem: Problem, fit: Solution) -> tuple[Tensor, Tensor]:
    """‖y − Xθ̂‖/√(n − df) at this penalised `fit`, and its df."""
    df = degrees_of_freedom(PenalizedProgram, problem, fit)
    return _residual_norm(problem, fit) / (problem.rows - df.round()).clamp(min=1).sqrt(), df


def rough_fit(problem: Problem, lam: Tensor, start: Solution | None, brief: bool) -> Solution:
    """A penalised fit that is only compared with others."""
    return solve(
        PenalizedProgram, problem, lam, tol=_TOL, strict=False, start=start, rough=True, brief=brief
    )


def best_fit(problem: Problem, caution: float = 0.0) -> Solution:
    """The penalised fit with the least score ‖r‖/(n − df)^(1 + caution), among λ = λ_max·0.8ᵏ.

    The search takes rough fits in strides until they grow without a gain, and then one where a
    parabola points. Its k is locally constant in the data, so the gradient is that of the whole
    procedure.
    """
    top, last = problem.lam_max(), _last(problem, caution)
    if not top.numel():
        return solve(PenalizedProgram, problem, top)

    def judge(
        depth: Tensor, start: Solution | None, brief: bool
    ) -> tuple[Solution, Tensor, Tensor]:
        """The fit, its df, and its score, which is NaN if it is not to be believed."""
        n, fit = problem.rows, rough_fit(problem, top * _RATIO**depth, start, brief)
        df = degrees_of_freedom(PenalizedProgram, problem, fit, rough=True)
        score = _residual_norm(problem, fit) / (n - df).clamp(min=1) ** (1 + caution)
        return fit, df, score.where((depth == 0) | ((df <= last) & fit.converged), torch.nan)

    with torch.no_grad():
        walk, fit, near = _Walk(problem, top, caution), None, None
        while walk.searching.any():
            descending = walk.descending & walk.searching
            fit, df, score = judge(walk.depth, fit, not descending.any())
            better = walk.note(df, score)
            near = _either(better | descending, fit, near or fit)
            walk.advance(df, score, better)
        chosen = walk.chosen
        depth = chosen + _step(torch.stack(walk.trail, -1), chosen)
        if (moved := depth != chosen).any():
            fit, df, score = judge(depth * moved, near, False)
            near = _either(moved, fit, near or fit)
            chosen = depth.where(moved & (walk.doubted(df, score) < walk.least), chosen)
    return solve(PenalizedProgram, problem, top * _RATIO**chosen, start=near)


class _Walk:
    """Each item's way down from λ_max, `top`. All its tensors are `(*batch,)`.

    Attributes:
        depth: The k to try next, a `stride` below the last. It is 0 once the walk has ended.
        chosen: The best k, whose score is `least`.
        record: The least score, even by chance. It was set at the k `gained_at`, with `held` df.
        descending: Whether the scores are still on their way down to a dip.
        searching: Whether the walk goes on.
        trail: Each k with its log score.
    """

    def __init__(self, problem: Problem, top: Tensor, caution: float) -> None:
        self.n, self.caution, self.live = problem.rows, caution, top > 0
        p = min(problem.design.p, problem.reduced.p)
        self.patience = _PATIENCE + _PATIENT_SHARE * self.n.clamp(max=p)
        self.most, self.fullest = p + problem.spent - 0.5, _fullest(problem, caution)
        self.hidden = Hidden(problem)
        self.depth = self.chosen = self.gained_at = self.held = self.last_df = torch.zeros_like(top)
        self.least = self.record = self.last_score = torch.full_like(top, torch.inf)
        self.stride = torch.full_like(top, _STRIDE)
        self.searching = self.descending = torch.ones_like(self.live)
        self.trail: list[Tensor] = []

    def doubted(self, df: Tensor, score: Tensor) -> Tensor:
        """`score`, raised by what a nearly full fit could owe to chance."""
        return score * (df.sqrt() / (self.n - df)).exp().where(df > self.fullest, 1.0)

    def note(self, df: Tensor, score: Tensor) -> Tensor:
        """Take in the fit at `depth`, and say where it is the best so far."""
        score = self.doubted(df, score)
        depth, gained = self.depth, self.searching & (score < _GAIN * self.record)
        self.record, self.held = score.where(gained, self.record), df.where(gained, self.held)
        self.gained_at = depth.where(gained, self.gained_at)
        # Beyond the first dip, a gain must exceed what so much freedom can win by chance.
        clear = (self.least / score).log() > _CLEAR + 2 * df.sqrt() / (self.n - df)
        better = gained & (self.descending | clear)
        self.least, self.chosen = score.where(better, self.least), depth.where(better, self.chosen)
        score = score.where(better | (df <= self.fullest), torch.nan)
        self.trail.append(torch.stack([depth, score.log()]).where(self.searching, torch.nan))
        return better

    def advance(self, df: Tensor, score: Tensor, better: Tensor) -> None:
        """Choose the next `depth` after that fit, or stop."""
        depth, plain = self.depth, score * (self.n - df) ** self.caution
        # This is near 1 while the residual is all shrinkage, and falls to 0 at the noise.
        slope = (plain / self.last_score).log() / (self.stride * math.log(_RATIO))
        slope = slope.nan_to_num(0, 0, 0)
        # Near the limit of recovery, a score can rise for a while before it falls: at the first
        # stride, if it is cautious, or where it begins to be doubted.
        hopeful = ((depth == _STRIDE) & (self.caution > 0)) | (slope > _STEEP)
        self.descending = better | (self.descending & hopeful)
        # A large column or a common factor leaves a plateau, on which the fit hardly grows.
        small = df < (self.held + self.patience).clamp(max=self.most)
        # Fitting noise alone would have raised the score.
        small |= (df < self.most) & (score < _LEVEL * self.record)
        # If θ may be hidden, the rise must also be beyond chance.
        if not (small | self.descending).all():
            chance = _CHANCE * (df - self.held).clamp(min=0).sqrt() / (self.n - df)
            record = self.record * (self.n - self.held) ** self.caution
            # A nearly full fit, which is dear, has by then found some of it.
            begun = (df <= FULLEST * self.n) | (plain < self.hidden.empty)
            small |= ((plain / record).log() < chance) & begun & self.hidden(record, self.held)
        onwards = self.descending | (small & (depth < self.gained_at + _LONGEST))
        # A fit that is too full to be scored ends the walk.
        room = (score > 0) & (depth < _DEEPEST) & self.live
        self.searching = self.searching & onwards & room
        leap = slope.clamp(0, 1).where(self.descending | (df - self.last_df > 1.5), 1.0)
        self.stride, self.last_score, self.last_df = _STRIDE + (_LEAP * leap).floor(), plain, df
        self.depth = (depth + self.stride) * self.searching


def _step(trail: Tensor, chosen: Tensor) -> Tensor:
    """The whole step from `chosen` to the low point of the parabola through it and its neighbours.

    `trail`, `(2, *batch, steps)`, holds each k and its score, or NaN. A stride that has overshot
    to a fit with no score is halved.
    """
    place = (trail[0] == chosen[..., None]).byte().argmax(-1, keepdim=True)
    around = (place + torch.arange(3, device=place.device)).expand(2, *chosen.shape, 3)
    depth, score = torch.nn.functional.pad(trail, (1, 1), value=torch.nan).gather(-1, around)
    down, up = (score.diff() / depth.diff()).unbind(-1)
    before, after = (depth.diff() / 2).unbind(-1)
    step = (-before).lerp(after, down / (down - up.clamp(min=0)))
    step = step.where(up.isfinite(), after).nan_to_num(0, 0, 0)
    return step.sign() * step.abs().round().clamp(min=1)


def _either(first: Tensor, one: Solution, other: Solution) -> Solution:
    """A start: `one` for the items that are `first`, and `other` for the rest."""
    first = first.view(*first.shape, *[1] * (one.latent.ndim - first.ndim))
    latent, dual = one.latent.where(first, other.latent), one.dual.where(first, other.dual)
    return replace(one, latent=latent, dual=dual)


def _residual_norm(problem: Problem, fit: Solution) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(problem.y - problem.design(fit.theta), dim=-1)
    return norm
