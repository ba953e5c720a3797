"""The front door for estimation."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from torchgeo_inv.calibration import Calibrated, estimate_sigma
from torchgeo_inv.front.crossval import Curve, cross_validate
from torchgeo_inv.front.data import Array, BlockNames, Dataset, Output, read_blocks, read_features
from torchgeo_inv.front.folds import Folds, fold_weights
from torchgeo_inv.front.noise import NoiseModel, Whitening, require_noise
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.operators import (
    BlockDesign,
    Design,
    Entries,
    Kronecker,
    Operator,
    Sharded,
    SharedDesign,
    as_operator,
)
from torchgeo_inv.precision import full_precision
from torchgeo_inv.programs import PenalizedProgram, program_named
from torchgeo_inv.solvers import Solver, solve
from torchgeo_inv.solvers import refit as refit_on_face
from torchgeo_inv.validation import Values, nonnegative, real_tensor


@dataclass(frozen=True)
class Fit:
    """A fitted model y ≈ X·coef + intercept, on the user's scale.

    Attributes:
        coef: The coefficients, shaped like θ. In a completed matrix, a row or column with no
            observation is not identified, and is NaN.
        intercept: Zero if none was fitted. With several responses, one for each.
        lam: The λ used. It applies to the centred columns, standardised if they were.
        sigma: The noise's standard deviation, for a sample of average weight. With several
            responses, the root of their mean variance.
        covariance: The noise's covariance, `(m, m)`, if there are several responses; else None.
        latent: The coefficients on a `Dictionary`'s atoms, or the two parts of `SparsePlusLowRank`.
            None for other norms.
        names: The columns' names, if X was a data frame.
        cv: The cross-validation curve, if λ came from one.
    """

    coef: Array
    intercept: float | Array
    lam: float
    sigma: float
    covariance: Array | None = field(repr=False)
    latent: Array | None = field(repr=False)
    names: tuple[Any, ...] | None = field(repr=False)
    cv: Curve | None = field(repr=False)
    _shared: bool = field(default=False, repr=False)
    _blocks: BlockNames | None = field(default=None, repr=False)
    _widths: list[int] | None = field(default=None, repr=False)

    def predict(self, X: Design) -> Array:
        """X·coef + intercept for new rows. A data frame's columns are matched by name."""
        coef = real_tensor(self.coef, "coef")
        X = X.X if isinstance(X, SharedDesign | Sharded) else X
        if self._blocks is not None and isinstance(X, BlockDesign):
            X = read_blocks(X, self._blocks)
        if (
            len(coef) > 1
            and not self._shared
            and getattr(X, "shape", None) == coef.shape
            and not isinstance(X, Operator)
        ):
            raise ValueError(f"X has the shape {tuple(coef.shape)} of one sample: pass X[None]")
        features = read_features(X, 1 if self._shared else coef.ndim, self.names)
        design = as_operator(SharedDesign(features) if self._shared else features, coef.ndim, coef)
        if design.shape != coef.shape:
            raise ValueError(
                f"each row of X must have shape {tuple(coef.shape)}, as in the fit, "
                f"but has shape {tuple(design.shape)}"
            )
        if isinstance(design, BlockDesign) and self._widths not in (None, _widths(design)):
            raise ValueError(
                f"X's blocks must have the widths {self._widths}, as in the fit, "
                f"but have {_widths(design)}"
            )
        tensors = isinstance(X, Tensor) or isinstance(self.coef, Tensor)
        values = design(coef.to(design.device, torch.float64))
        if design.responses > 1 or self._shared:
            values = values.unflatten(-1, (-1, design.responses))
        intercept = real_tensor(self.intercept, "intercept").to(values)
        if intercept.ndim and (values.ndim < 2 or values.shape[-1] != len(intercept)):
            raise ValueError(
                f"X must have a row for each of the {len(intercept)} responses of a sample"
            )
        return Output(coef.dtype, not tensors)(values + intercept)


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
        standardize: Whether to give columns unit variance, where that keeps the structure.
        sample_weight: `(n,)`. Weights on the rows' squared errors; 0 drops a row. For σ and a λ
            set from it, they are read as inverse variances.
        cv: The number of shuffled folds, a fold label for each row, (train, test) pairs, or a
            scikit-learn splitter.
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
    data = Dataset.read(X, y, L1() if norm is None else norm, sample_weight)
    whole = Standardized.of(data.problem, data.weights, intercept, standardize)
    m, whitening = data.problem.design.responses, None
    if data.responses is not None:
        whitening = Whitening.of(
            data.responses, data.weights, noise, intercept, standardize, solver
        )
        whole = whitening(whole)
    problem, curve = whole.problem, None
    rule = lam if isinstance(lam, Calibrated) else Calibrated()
    # Rows of zero weight count in n, and so inflate the other rows by this much.
    inflation = (data.weights > 0).double().mean().rsqrt()
    if isinstance(lam, str) and lam == "cv":
        by_row = fold_weights(cv, data.problem.y[::m], data.weights[::m])
        train, test = (weights.repeat_interleave(m, 1) for weights in by_row)
        folds = Standardized.of(data.problem, train, intercept, standardize)
        if whitening is not None:
            # Each response's errors count in units of its own noise.
            test = (by_row[1][..., None] / whitening.shape.diagonal()).flatten(1)
            folds = whitening(folds)
        lams, errors = cross_validate(kind, folds, test, problem.lam_max(), solver, refit)
        curve, lam = Curve(data.output(lams), data.output(errors)), float(lams[errors.argmin()])
    chosen = None if isinstance(lam, str | Calibrated) else nonnegative(lam, "lam")
    if chosen is not None and chosen.ndim:
        raise ValueError(f"lam must be one number, but has shape {tuple(chosen.shape)}")
    solution = None if chosen is None else solve(kind, problem, chosen, solver=solver)
    if rule.sigma is not None:
        sigma, problem = rule.sigma * inflation, replace(problem, colour=None)
    elif whitening is not None and problem.colour is not None:
        sigma = whitening.noise.covariance.diagonal().mean().sqrt() * inflation
    else:
        # Cross-validation has already found the penalised fit that predicts best.
        found = curve is not None and kind is PenalizedProgram and not refit
        sigma = estimate_sigma(problem, solution if found else None)
    solution = solution or solve(kind, problem, sigma * rule.level(problem), solver=solver)
    theta, latent = refit_on_face(problem, solution) if refit else (solution.theta, solution.latent)
    coef, constant = whole.coefficients(theta)
    sigma = sigma / inflation
    return Fit(
        coef=data.output(_without_unseen_lines(coef, data)),
        intercept=data.output(constant) if constant.ndim else float(constant),
        lam=float(solution.lam),
        sigma=float(sigma),
        covariance=None if whitening is None else data.output(whitening.shape * sigma**2),
        latent=data.output(latent) if problem.lift.atoms and not problem.norm.rescalable else None,
        names=data.names,
        cv=curve,
        _shared=isinstance(data.problem.design, Kronecker),
        _blocks=data.blocks,
        _widths=_widths(data.problem.design),
    )


def _widths(design: Operator) -> list[int] | None:
    return [block.p for block in design.blocks] if isinstance(design, BlockDesign) else None


def _without_unseen_lines(coef: Tensor, data: Dataset) -> Tensor:
    """NaN in each row and column of a completed matrix that has no observation."""
    design = data.problem.design
    if not isinstance(design, Entries):
        return coef
    seen = design.adjoint(data.weights) > 0
    return coef.where(seen.any(0) & seen.any(1, keepdim=True), torch.nan)
