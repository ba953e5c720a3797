"""The front door for inference."""

from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.alternation import Debiasing, Lags
from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.front.data import Dataset
from torchgeo_inv.front.frames import noise_in_order
from torchgeo_inv.front.intercepts import response_intercepts, single_intercept
from torchgeo_inv.front.noise import NoiseModel, alternate, read_noise, require_noise
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.inference import (
    Coords,
    Geometric,
    Inference,
    Labels,
    Method,
    Procedure,
)
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.operators import Design, Kronecker
from torchgeo_inv.precision import full_precision
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import Values, one_lam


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
    lags = Lags.of(data.problem, method)
    procedure = Procedure(method, robust, progress=progress, lagged=lags is not None)
    if (kept := procedure.counted(data.problem, data.problem.design.responses)) is not None:
        data = data.samples(kept)
    raw = data.problem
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
        remedy = lags.remedy(ready.problem, analysis) if lags else copy
        constants = (
            response_intercepts(data, ready, debiasing, analysis, remedy) if intercept else None
        )
        analysis = replace(analysis, estimates=remedy(analysis.estimates))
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
    remedy = lags.remedy(problem, analysis) if lags else copy
    constant = (
        single_intercept(whole, analysis, remedy) if intercept and whole is not None else None
    )
    analysis = replace(analysis, estimates=remedy(analysis.estimates))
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


def _lam(lam: float | Calibrated | None, problem: Problem) -> Tensor | None:
    if lam is None or isinstance(lam, Calibrated):
        return None if lam is None else lam(problem)
    return one_lam(lam)
