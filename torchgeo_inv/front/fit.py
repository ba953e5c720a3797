"""The front door for estimation."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from torchgeo_inv.calibration import Calibrated, deepened, estimate_sigma
from torchgeo_inv.front.crossval import Curve, cross_validate
from torchgeo_inv.front.data import Dataset
from torchgeo_inv.front.fitted import Fit, block_widths
from torchgeo_inv.front.folds import Folds, counted, fold_weights
from torchgeo_inv.front.frames import noise_in_order, require_aligned
from torchgeo_inv.front.held_out import held_out
from torchgeo_inv.front.noise import NoiseModel, Whitening, require_noise
from torchgeo_inv.front.outliers import Outliers
from torchgeo_inv.front.postponed import PostponedSigma
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.front.table import Table
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.operators import Design, Entries, Kronecker
from torchgeo_inv.precision import full_precision
from torchgeo_inv.programs import PenalizedProgram, program_named
from torchgeo_inv.solvers import Solver, require_options, solve
from torchgeo_inv.solvers import refit as refit_on_face
from torchgeo_inv.validation import Values, nonnegative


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
    if table := standardize and Table.of(data, intercept):
        data = table(data)
    whole = Standardized.of(data.problem, data.weights, intercept, standardize, distinct=True)
    validated = isinstance(lam, str) and lam == "cv"
    if outliers := validated and Outliers.of(whole, data.weights, intercept):
        whole, intercept = outliers.tamed, False
    m, whitening = data.problem.design.responses, None
    if data.responses is not None:
        noise = noise_in_order(noise, data.targets)
        whitening = Whitening.of(
            data.responses, data.weights, noise, intercept, standardize, solver
        )
        whole = whitening(whole)
    problem, curve = whole.problem, None
    rule = lam if isinstance(lam, Calibrated) else Calibrated()
    # Rows of zero weight count in n, and so inflate the other rows by this much.
    inflation = float((data.weights > 0).double().mean().rsqrt())
    if validated:
        require_aligned(X, cv=cv)
        by_row = fold_weights(cv, data.problem, m, data.weights[::m])
        folds = Standardized.of(
            whole.raw, by_row[0].repeat_interleave(m, 1), intercept, standardize, distinct=True
        )
        # Each response's errors count in units of its own noise.
        precision = (
            data.weights.new_ones(m) if whitening is None else 1 / whitening.shape.diagonal()
        )
        test = (by_row[1][..., None] * precision).flatten(1)
        folds = folds if whitening is None else whitening(folds)
        errors_of = (outliers.held_out if outliers else held_out)(folds, test)
        lams, errors = cross_validate(kind, folds, errors_of, problem.lam_max(), solver, refit)
        # A weighted mean would have the scale of the quietest response, and not that of σ².
        errors = errors * precision.mean()
        curve, lam = Curve(data.output(lams), data.output(errors)), float(lams[errors.argmin()])
    chosen = None if isinstance(lam, str | Calibrated) else nonnegative(lam, "lam")
    if chosen is not None and chosen.ndim:
        raise ValueError(f"lam must be one number, but has shape {tuple(chosen.shape)}")
    solution = None if chosen is None else solve(kind, problem, chosen, solver=solver)
    sigma: float | PostponedSigma
    if rule.sigma is not None:
        sigma, problem = float(rule.sigma), replace(problem, colour=None)
    elif whitening is not None and problem.colour is not None:
        sigma = float(whitening.noise.covariance.diagonal().mean().sqrt())
    elif outliers:
        # Held-out entries do not mind a sparse part that absorbs the noise.
        sigma = float(outliers.sigma) / inflation
    elif not (solution is None or validated or whitening) and (
        later := PostponedSigma.of(problem, data.problem.design, inflation)
    ):
        sigma = later
    else:
        # Cross-validation has already found the penalised fit that predicts best.
        found = validated and kind is PenalizedProgram and not refit
        sigma = float(estimate_sigma(problem, solution if found else None)) / inflation
    if curve is not None and chosen is not None and counted(cv) and not refit:
        lower = deepened(problem, chosen, float(sigma) * inflation, float(curve.errors.min()))
        solution = solution if lower is None else solve(kind, problem, lower, solver=solver)
    if solution is None:
        level = float(sigma) * inflation * rule.level(problem)
        solution = solve(kind, problem, level, solver=solver)
    theta, latent = refit_on_face(problem, solution) if refit else (solution.theta, solution.latent)
    coef, constant = whole.coefficients(theta)
    if outliers:
        coef, latent, constant = outliers.restore(coef, latent)
    if table:
        coef, constant = table.restore(coef, constant)
    return Fit(
        coef=data.output(_without_unseen_lines(coef, data)),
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


def _without_unseen_lines(coef: Tensor, data: Dataset) -> Tensor:
    """NaN in each row and column of a completed matrix that has no observation."""
    design = data.problem.design
    if not isinstance(design, Entries):
        return coef
    seen = design.adjoint(data.weights) > 0
    return coef.where(seen.any(0) & seen.any(1, keepdim=True), torch.nan)
