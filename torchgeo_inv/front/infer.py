"""The front door for inference."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.alternation import Debiasing
from torchgeo_inv.alternation.errors import Joint, Separable
from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.front.data import Dataset
from torchgeo_inv.front.frames import noise_in_order
from torchgeo_inv.front.noise import NoiseModel, alternate, read_noise, require_noise
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.inference import (
    Analysis,
    Coords,
    Geometric,
    Inference,
    Intercept,
    Labels,
    Method,
    Procedure,
)
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.errors import Weighted
from torchgeo_inv.inference.scores import standing_in_span
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.operators import Design, Kronecker, identity
from torchgeo_inv.precision import full_precision
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import Values, nonnegative


@torch.no_grad()
@full_precision()
def infer(
    X: Design,
    y: Values | None = None,
    norm: Norm | None = None,
    *,
    coords: Coords = None,
    names: Any = None,
    robust: bool = False,
    noise: NoiseModel = "correlated",
    method: Method = "auto",
    lam: float | Calibrated | None = None,
    intercept: bool = True,
    standardize: bool = True,
    progress: bool = True,
) -> Inference:
    """Intervals and tests for a structured θ in y = Xθ + intercept + noise, on the user's scale.

    Args:
        X: `(n, *shape)`: an array, a data frame, a tensor or an operator. With no y, a matrix
            with NaN holes, whose entries are the θ; any constant is then part of its low rank.
        y: `(n,)`, or `(n, m)` for several responses, as for `fit`.
        norm: The structure. By default `L1()`.
        coords: The quantities wanted, by default all of θ: column names, flat positions, index
            tuples, a mask, or contrasts, which are floats shaped like θ or a stack of such.
        names: A name for each entry of θ. By default a data frame's columns, or its pairs of
            row and column labels if it is completed.
        robust: Allow the noise's variance to differ from row to row.
        noise: For several responses, as for `fit`.
        method: As for `Debias`.
        lam: The pilot's λ, on the scale of `fit`. By default, and always for several responses,
            the pilot tunes itself.
        intercept: Whether to fit an intercept.
        standardize: Whether to give columns unit variance, where that keeps the structure.
        progress: Show a progress bar once a step has taken two seconds.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> X = rng.standard_normal((100, 300))
        >>> low, high = gi.infer(X, 5 + 2 * X[:, 7] + rng.standard_normal(100)).conf_int(0.05)
        >>> bool(1.5 < low[7] < 2 < high[7] < 2.5)
        True
    """
    if isinstance(y, Norm):
        raise TypeError(
            f"y is the norm {y!r}. To complete a matrix, pass it by keyword: infer(X, norm=...)"
        )
    if isinstance(lam, str):
        raise ValueError(
            f"lam must be a number or a gi.Calibrated, but is {lam!r}. Leave it out, and the "
            "pilot tunes itself"
        )
    require_noise(noise)
    data = Dataset.read(X, y, L1() if norm is None else norm, None)
    raw, procedure = data.problem, Procedure(method, robust, progress=progress)
    if y is None and names is None and hasattr(X, "iloc"):
        names = product(*X.axes)  # type: ignore[union-attr]
    labels = _labels(data, names)
    if data.responses is not None:
        if lam is not None:
            raise ValueError("lam is for one response: with several, the pilot tunes itself")
        ready = Standardized.of(raw, data.weights, intercept, standardize)
        model = replace(data.responses, problem=ready.problem)
        given = read_noise(noise_in_order(noise, data.targets), raw.y, model.m)
        last = partial(alternate, noise=given, solver=None)
        estimator = None if isinstance(given, Tensor) else given
        debiasing = Debiasing(procedure, model, last, labels, ready.units, estimator)
        analysis = debiasing(coords)
        constants = _intercepts(data, ready, debiasing, analysis) if intercept else None
        return analysis.result(labels, data.output, constants)
    route = procedure.route(raw, lam is not None)
    whole = (
        None
        if route == "completion"
        else Standardized.of(raw, data.weights, intercept, standardize)
    )
    problem, scale = raw, None
    if whole is not None:
        problem, scale = whole.problem, whole.units
        if isinstance(method, Geometric):
            procedure = Procedure(method.rescaled(scale, labels.shape), robust, progress=progress)
    scores = procedure.scores(problem, lam is not None, coords, labels)
    analysis = procedure.conclude(problem, scores, _lam(lam, problem), False, scale)
    constant = _intercept(raw, whole, analysis) if intercept and whole is not None else None
    return analysis.result(labels, data.output, constant)


def _labels(data: Dataset, names: Any) -> Labels:
    """On one design with several responses, an entry's name is the pair (column, response)."""
    design = data.problem.design
    shared = isinstance(design, Kronecker)
    count, listed = design.shape[0] if shared else design.p, data.names
    if names is not None:
        listed = tuple(names.tolist() if hasattr(names, "tolist") else names)
        if len(listed) != count:
            raise ValueError(f"names must hold {count} names, but holds {len(listed)}")
    if shared and (listed or data.targets):
        listed = tuple(product(listed or range(count), data.targets or range(design.responses)))
    return Labels(design.shape, listed, shared=shared and listed is not None)


def _intercepts(
    data: Dataset, whole: Standardized, debiasing: Debiasing, analysis: Analysis
) -> Intercept:
    """One for each response: its mean, less the fit at the means of its columns."""
    assert analysis.theta is not None
    design, model = whole.raw.design, debiasing.model
    if analysis.scores.method != "least_squares":
        theta = analysis.theta.view(design.shape)
        return Intercept(data.output(whole.coefficients(theta)[1]))
    if isinstance(design, Kronecker):
        # Each intercept has the same weights on its own response, so m contrasts are not needed.
        rows, errors, Y = debiasing.exact_scores.rows, analysis.estimates.errors, whole.raw.y
        assert rows is not None and isinstance(errors, Separable)
        average, each = whole.average.T[:1], torch.arange(model.m, device=Y.device)
        means = design.left.rmatvec(average) * whole.units[:: model.m]
        weights = means @ rows.weights
        variance = Separable(average - weights, 0 * each, each, errors.noise).variance()
        stderr = variance.sqrt().where(rows.identification.combine(means).flaw == 0, torch.inf)
        value = average @ Y.view(model.n, model.m) - weights @ model.Y
        return Intercept(data.output(value[0]), data.output(stderr))
    member = identity(model.m, whole.average).repeat(1, model.n)
    means = design.rmatvec(member / model.n).view(model.m, *design.shape)
    # A contrast cannot be empty, as it would be on centred columns.
    fitted = debiasing(means + 1e-150 * ~means.flatten(1).any(1).view(-1, *[1] * len(design.shape)))
    assert fitted.scores.targets.mix is not None
    at_means = fitted.estimates.combine(fitted.scores.targets.mix)
    assert isinstance(at_means.errors, Joint)
    variance = at_means.errors.from_means().variance()
    stderr = variance.sqrt().where(at_means.identification.flaw == 0, torch.inf)
    value = whole.raw.y.view(model.n, model.m).mean(0) - at_means.value
    return Intercept(data.output(value), data.output(stderr))


def _lam(lam: float | Calibrated | None, problem: Problem) -> Tensor | None:
    if lam is None or isinstance(lam, Calibrated):
        return None if lam is None else lam(problem)
    value = nonnegative(lam, "lam")
    if value.ndim:
        raise ValueError(f"lam must be one number, but has shape {tuple(value.shape)}")
    return value


def _intercept(raw: Problem, whole: Standardized, analysis: Analysis) -> Intercept:
    pilot = analysis.pilot
    assert pilot is not None
    if analysis.scores.method != "least_squares" or raw.design.sharded:
        return Intercept(float(whole.coefficients(pilot.theta.view(raw.design.shape))[1]))
    if raw.design.diagonal:
        # Observed entries are not centred, so their estimates are departures from the mean of y.
        variance = Weighted(whole.average.T, pilot.spread).variance()
        return Intercept(float(whole.average.T @ raw.y), float(variance.sqrt()))
    (columns,), average = Columns.each(whole.problem), whole.average.T
    span, every = columns.span, torch.arange(raw.design.p, device=raw.y.device)
    inverse = span.inverse / columns.length[:, None]
    means = raw.design.rmatvec(average) * whole.units
    # A centred column's mean is rounding error, and does not tie the intercept to its coefficient.
    length = torch.linalg.vector_norm(inverse, dim=1)
    means *= (means.abs() * length > 1e-9 * average.norm()) | (length == 0)
    stderr = Weighted(average - span.weights(means @ inverse), pilot.spread).variance().sqrt()
    stderr = stderr.where(standing_in_span(columns, every).combine(means, 10).flaw == 0, torch.inf)
    # If many intercepts fit equally well, this one goes with the reported estimates.
    theta = (span.coefficients(whole.problem.y) / columns.length).view(raw.design.shape)
    return Intercept(float(whole.coefficients(theta)[1]), float(stderr))
