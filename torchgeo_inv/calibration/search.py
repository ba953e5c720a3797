"""The penalised fit that predicts best, and the noise's standard deviation that it shows."""

import math

import torch
from torch import Tensor

from torchgeo_inv.calibration.freedom import degrees_of_freedom
from torchgeo_inv.programs import PenalizedProgram, Problem, Solution
from torchgeo_inv.solvers import solve

FULLEST = 0.8
"""The share of the rows that a fit may use up and still be believed about the noise."""

_RATIO = 0.8
_STRIDE, _LEAP, _DEEPEST = 2, 4, 80
_GAIN = 0.99
_STEEP = 0.14
_TOL = 1e-3


def estimate_sigma(problem: Problem, best: Solution | None = None) -> Tensor:
    """σ̂ = ‖y − Xθ̂‖/√(n − df), `(*batch,)`, at the penalised fit that predicts best.

    At that fit, shrinkage adds to the residual about as much as the freedom of the fit takes from
    it, whatever the norm. `best` is that fit, if it is known; it serves unless it is nearly full.
    """
    n = problem.design.n
    fit = best or best_fit(problem)
    df = degrees_of_freedom(PenalizedProgram, problem, fit)
    if best is not None and (df > FULLEST * n).any():
        return estimate_sigma(problem)
    return _residual_norm(problem, fit) / (n - df.round()).clamp(min=1).sqrt()


def best_fit(problem: Problem, caution: float = 0.0) -> Solution:
    """The penalised fit with the least score ‖r‖/(n − df)^(1 + caution), among λ = λ_max·0.8ᵏ.

    The search takes rough fits in strides until the score rises, and then one where a parabola
    points. Its k is locally constant in the data, so the gradient is that of the whole procedure.
    """
    n, top = problem.design.n, problem.lam_max()

    def judge(depth: Tensor, start: Solution | None) -> tuple[Solution, Tensor, Tensor]:
        """The fit, its df, and its score, which is NaN if it is not to be believed."""
        lam = top * _RATIO**depth
        fit = solve(PenalizedProgram, problem, lam, tol=_TOL, strict=False, start=start)
        df = degrees_of_freedom(PenalizedProgram, problem, fit, rough=True)
        score = _residual_norm(problem, fit) / (n - df).clamp(min=1) ** (1 + caution)
        return fit, df, score.where((depth == 0) | ((df <= FULLEST * n) & fit.converged), torch.nan)

    with torch.no_grad():
        depth = chosen = torch.zeros_like(top)
        least = previous = torch.full_like(top, torch.inf)
        stride, searching = torch.full_like(top, _STRIDE), torch.ones_like(top, dtype=torch.bool)
        fit, trail = None, []
        while searching.any():
            fit, df, score = judge(depth, fit)
            better = searching & (score < _GAIN * least)
            least, chosen = score.where(better, least), depth.where(better, chosen)
            trail.append(torch.stack([depth, score.log()]).where(searching, torch.nan))
            # This is near 1 while the residual is all shrinkage, and falls to 0 at the noise.
            plain = score * (n - df) ** caution
            slope = ((plain / previous).log() / (stride * math.log(_RATIO))).nan_to_num(0, 0, 0)
            # Near the limit of recovery, a cautious score can rise for a while before it falls.
            hopeful = better | (((depth == _STRIDE) | (slope > _STEEP)) & (caution > 0))
            searching = searching & hopeful & (score > 0) & (df + 1 <= FULLEST * n)
            searching = searching & (depth < _DEEPEST) & (top > 0)
            stride, previous = _STRIDE + (_LEAP * slope.clamp(0, 1)).floor(), plain
            depth = (depth + stride).where(searching, chosen)
        depth = chosen + _step(torch.stack(trail, -1), chosen)
        if (depth != chosen).any():
            fit, _, score = judge(depth, fit)
            chosen = depth.where(score < least, chosen)
    return solve(PenalizedProgram, problem, top * _RATIO**chosen, start=fit)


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


def _residual_norm(problem: Problem, fit: Solution) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(problem.y - problem.design(fit.theta), dim=-1)
    return norm
