"""The front door for estimation."""

from dataclasses import replace
from typing import Literal

import torch

from torchgeo_inv.calibration import Calibrated, deepened, estimate_sigma
from torchgeo_inv.front.crossval import Curve
from torchgeo_inv.front.data import Dataset
from torchgeo_inv.front.fitted import Fit, block_widths
from torchgeo_inv.front.folds import Folds, counted
from torchgeo_inv.front.frames import require_aligned
from torchgeo_inv.front.noise import NoiseModel, require_noise
from torchgeo_inv.front.postponed import PostponedSigma
from torchgeo_inv.front.prepared import Prepared
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.operators import Design, Kronecker
from torchgeo_inv.precision import full_precision
from torchgeo_inv.programs import PenalizedProgram, Solution, program_named
from torchgeo_inv.solvers import Solver, require_options, solve
from torchgeo_inv.solvers import refit as refit_on_face
from torchgeo_inv.validation import Values, one_lam


@torch.no_grad()
@full_precision()
def fit(
    X: Design,
    y: Values | None = None,
    norm: Norm | None = None,
    lam: Literal["cv", "noise"] | float | Calibrated = "cv",
    *,
    program: Literal["penalized", "dantzig"] = "penalized",
    noise: NoiseModel = "correlated",
    intercept: bool = True,
    standardize: bool = True,
    sample_weight: Values | None = None,
    cv: Folds = 5,
    refit: bool = False,
    solver: Solver | None = None,
) -> Fit:
    """Estimate a structured θ in y = Xθ + intercept + noise.

    Args:
        X: `(n, *shape)`: an array, a data frame, a tensor, a sparse matrix or an operator.
        y: `(n,)`, or `(n, m)` for several responses. An `(n, p)` X then has coefficients for each,
            `(n, m, *shape)` has one θ for all, and a `BlockDesign` has a design for each. Leave y
            out to complete the matrix X, whose holes are NaN or masked.
        norm: The structure. By default `L1()`.
        lam: "cv" for cross-validation, "noise" or a `Calibrated` rule for a λ set from the noise
            level, or a number.
        program: The penalised (Lasso) form, or the Dantzig selector.
        noise: For several responses: "correlated" or "independent", each with its own variance; an
            estimator such as `CLIME()`; or their covariance, up to a factor.
        intercept: Whether to fit an unpenalised intercept.
        standardize: Whether to give columns unit variance, where that keeps the structure. In a
            completion, columns or rows that clearly have their own units get a common one.
        sample_weight: `(n,)`. Weights on the rows' squared errors; 0 drops a row. For σ and a λ
            set from it, they are read as inverse variances.
        cv: The number of shuffled folds, a fold label for each row, (train, test) pairs, or a
            scikit-learn splitter. Shuffled folds keep the copies of a row together.
        refit: Whether to step back to the structure, as the layers' `refit` does.
        solver: As for the layers.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> X = rng.standard_normal((100, 300))
        >>> fit = gi.fit(X, 5 + 2 * X[:, 7] + 0.1 * rng.standard_normal(100))
        >>> int(fit.coef.argmax()), round(fit.intercept)
        (7, 5)
    """
    if isinstance(lam, str) and lam not in ("cv", "noise"):
        raise ValueError(f"lam must be 'cv', 'noise', a number or gi.Calibrated, but is {lam!r}")
    kind = program_named(program)
    require_noise(noise)
    require_options(solver, None)
    data = Dataset.read(X, y, L1() if norm is None else norm, sample_weight)
    validated = isinstance(lam, str) and lam == "cv"
    ready = Prepared.of(
        data, noise, solver, intercept=intercept, standardize=standardize, validated=validated
    )
    problem, whitening, curve = ready.whole.problem, ready.whitening, None
    rule = lam if isinstance(lam, Calibrated) else Calibrated()
    if validated:
        require_aligned(X, cv=cv)
        lams, errors = ready.cross_validated(kind, cv, solver, refit)
        curve, lam = Curve(data.output(lams), data.output(errors)), float(lams[errors.argmin()])
    chosen = None if isinstance(lam, str | Calibrated) else one_lam(lam)
    solution = None if chosen is None else solve(kind, problem, chosen, solver=solver)
    sigma: float | PostponedSigma
    if rule.sigma is not None:
        sigma, problem = float(rule.sigma), replace(problem, colour=None)
    elif not (solution is None or validated or whitening) and (
        later := PostponedSigma.of(problem, data.problem.design, ready.inflation)
    ):
        sigma = later
    else:
        # Cross-validation has already found the penalised fit that predicts best.
        found = validated and kind is PenalizedProgram and not refit
        sigma = _sigma(ready, solution if found else None)
    if curve is not None and chosen is not None and counted(cv) and not ready.outliers:
        level, error = float(sigma) * ready.inflation, float(curve.errors.min())
        if near := deepened(problem, chosen, level, error, refit):
            start = near if kind is PenalizedProgram else None
            lower = solve(kind, problem, near.lam, solver=solver, strict=False, start=start)
            solution = lower if lower.converged else solution
    if solution is None:
        calibrated = float(sigma) * ready.inflation * rule.level(problem)
        solution = solve(kind, problem, calibrated, solver=solver)
    fitted = refit_on_face(problem, solution) if refit else (solution.theta, solution.latent)
    coef, latent, constant = ready.restore(*fitted)
    return Fit(
        coef=data.output(coef),
        intercept=data.output(constant) if constant.ndim else float(constant),
        lam=float(solution.lam),
        sigma=sigma,
        covariance=None if whitening is None else data.output(whitening.shape * float(sigma) ** 2),
        latent=data.output(latent) if problem.lift.atoms and not problem.norm.rescalable else None,
        names=data.names,
        cv=curve,
        _shared=isinstance(data.problem.design, Kronecker),
        _blocks=data.blocks,
        _widths=block_widths(data.problem.design),
    )


def _sigma(ready: Prepared, best: Solution | None) -> float:
    """σ̂. `best` is the penalised fit that predicts best, if it is known."""
    if ready.whitening and ready.whole.problem.colour is not None:
        return float(ready.whitening.noise.covariance.diagonal().mean().sqrt())
    # Held-out entries do not mind a sparse part that absorbs the noise.
    sigma = ready.outliers.sigma if ready.outliers else estimate_sigma(ready.whole.problem, best)
    return float(sigma) / ready.inflation
