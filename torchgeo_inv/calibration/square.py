"""λ on a nearly square design, where a fold has too few rows for a θ that all of them determine."""

from dataclasses import replace

from torch import Tensor

from torchgeo_inv.calibration.search import risk, rough_fit, sigma_at
from torchgeo_inv.programs import Problem
from torchgeo_inv.solvers import refit

_MUCH_LESS, _STEP, _MOST_STEPS = 0.5, 0.5, 20


def deepened(
    problem: Problem, lam: Tensor, sigma: float, error: float, refitted: bool
) -> Tensor | None:
    """A λ below `lam` that generalised cross-validation on all the rows far prefers, if any.

    `error` is the held-out error at `lam`. Least squares, with noise `sigma`, must promise less.
    If `refitted`, the residuals are those of the refits.
    """
    n, p = problem.design.n, problem.design.p
    spare = n - p - problem.spent
    if not (0 < spare < p and sigma**2 * n / spare < _MUCH_LESS * error) or problem.design.diagonal:
        return None
    fit, trials = None, []
    for step in range(_MOST_STEPS):
        fit = rough_fit(problem, lam * _STEP**step, fit, True)
        if not fit.converged:
            break
        judged = replace(fit, theta=refit(problem, fit)[0]) if refitted else fit
        level, df = sigma_at(problem, judged)
        trials.append(float(risk(level, df, problem.rows)))
        if n - df < spare + 0.5 and level < 1.1 * sigma:
            break
    if not trials or min(trials) > _MUCH_LESS * trials[0]:
        return None
    return lam * _STEP ** trials.index(min(trials))
