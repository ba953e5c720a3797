"""λ where a fold has too few rows for a θ that all of them determine.

That happens on a nearly square design, and near the limit of recovery.
"""

from dataclasses import replace

from torch import Tensor

from torchgeo_inv.calibration.distinct import distinct
from torchgeo_inv.calibration.search import FULLEST, risk, rough_fit, sigma_at
from torchgeo_inv.programs import Problem, Solution
from torchgeo_inv.solvers import refit

_MUCH_LESS, _STEP, _MOST_STEPS = 0.5, 0.5, 20
_FALLING = 0.98
_FEWEST, _LOWEST = 3, 1e-6
"""On a wide design a fit must leave so many rows, and λ stays above this share of λ_max."""


def deepened(
    problem: Problem, lam: Tensor, sigma: float, error: float, refitted: bool
) -> Solution | None:
    """A rough fit below `lam` that generalised cross-validation on all the rows far prefers.

    `error` is the held-out error at `lam`. A full fit, with noise `sigma`, must promise less.
    If `refitted`, the residuals are those of the refits.
    """
    n, p = problem.design.n, problem.design.p
    spare = n - p - problem.spent
    if spare >= p or sigma**2 / max(spare / n, 1 - FULLEST) >= _MUCH_LESS * error:
        return None
    problem, wide = distinct(problem), spare <= 0 or problem.design.diagonal
    fit, best, risks = None, None, list[float]()
    for step in range(_MOST_STEPS):
        fit = rough_fit(problem, lam * _STEP**step, fit, True)
        if not fit.converged:
            break
        judged = replace(fit, theta=refit(problem, fit)[0]) if refitted else fit
        level, df = sigma_at(problem, judged)
        left = (problem.rows - df).round()
        if wide and left < _FEWEST:
            break
        risks.append(float(risk(level, df, problem.rows)))
        best = fit if risks[-1] == min(risks) else best
        # With rows to spare, least squares has checked `sigma`, so no later dip can be real.
        past = spare >= _FEWEST and len(risks) > 1 and risks[-1] > _FALLING * risks[-2]
        if level < 1.1 * sigma and (wide or left <= spare or past):
            break
        if wide and fit.lam * _STEP < _LOWEST * problem.lam_max():
            break
    return best if risks and min(risks) <= _MUCH_LESS * risks[0] else None
