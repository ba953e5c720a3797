"""The noise's standard deviation, estimated from the data."""

import math

import torch
from torch import Tensor

from torchgeo_inv.calibration.freedom import degrees_of_freedom
from torchgeo_inv.calibration.noise import noise_level
from torchgeo_inv.programs import PenalizedProgram, Problem, Solution
from torchgeo_inv.solvers import solve

_RATIO = 0.8
_DEEPEST = 80
_PATIENCE = 2
_GAIN = 0.9999
_FULLEST = 0.8
_STEEP = 0.97
_TOL = 1e-4


def estimate_sigma(problem: Problem, best: Solution | None = None) -> Tensor:
    """σ̂ = ‖y − Xθ̂‖/√(n − df), `(*batch,)`, at the penalised fit that predicts best.

    At that fit, shrinkage adds to the residual about as much as the freedom of the fit takes from
    it, whatever the norm. `best` is that fit, if it is known; it serves unless it is nearly full.
    """
    df = None if best is None else degrees_of_freedom(PenalizedProgram, problem, best)
    fit = best
    if fit is None or df is None or (df > _FULLEST * problem.design.n).any():
        fit, df = best_fit(problem)
    return _residual_norm(problem, fit.theta) / (problem.design.n - df).clamp(min=1).sqrt()


def best_fit(
    problem: Problem, caution: float = 0.0, *, rough: bool = False
) -> tuple[Solution, Tensor]:
    """The penalised fit with the least generalised cross-validation score, and its df.

    The score is ‖r‖/(n − df)^(1 + caution), and the candidates are λ = λ_max·0.8ᵏ. Both k and the
    rounded df are locally constant in the data, so the fit's gradient is that of the whole
    procedure. A `rough` search takes every other candidate, and stops at the first rise.
    """
    n, top = problem.design.n, problem.lam_max()
    ratio, patience = (_RATIO**2, 1) if rough else (_RATIO, _PATIENCE)
    with torch.no_grad():
        # A rough noise level lets the search skip λ that are far too large.
        level = noise_level(problem, draws=4)
        depth = torch.zeros_like(top)
        best_depth, best_df, worse = depth, depth, depth
        best = previous = torch.full_like(top, torch.inf)
        searching, fit = torch.ones_like(top, dtype=torch.bool), None
        while searching.any():
            lam = top * ratio**depth
            fit = solve(PenalizedProgram, problem, lam, tol=_TOL, strict=False, start=fit)
            df = degrees_of_freedom(PenalizedProgram, problem, fit).round()
            room = (n - df).clamp(min=1)
            spread = _residual_norm(problem, fit.theta) / room.sqrt()
            plain = spread / room.sqrt()
            score = plain / room**caution
            allowed = (depth == 0) | ((n - df >= (1 - _FULLEST) * n) & fit.converged)
            better = searching & allowed & (score < _GAIN * best)
            best, best_depth = score.where(better, best), depth.where(better, best_depth)
            # Near the limit of recovery, a cautious score can rise for a while before it falls.
            hopeful = better | ((plain < _STEEP * previous) & (caution > 0))
            best_df, worse, previous = df.where(better, best_df), (worse + 1) * ~hopeful, plain
            searching = searching & allowed & (worse < patience) & (depth < _DEEPEST) & (top > 0)
            skip = ((level * spread / top).log() / math.log(ratio)).floor().nan_to_num(0, 0, 0)
            depth = torch.maximum(depth + 1, skip.minimum(depth + 10)).where(searching, best_depth)
    return solve(PenalizedProgram, problem, top * ratio**best_depth, start=fit), best_df


def _residual_norm(problem: Problem, theta: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(problem.y - problem.design(theta), dim=-1)
    return norm
