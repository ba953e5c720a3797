"""The level of the noise in each column or row of a matrix, as where a table's columns have units.

A matrix keeps its rank when its lines are rescaled. Unless they are, the noise of the largest line
passes for a factor, and the factors of the smallest pass for noise.
"""

import math
from contextlib import suppress

import torch
from torch import Tensor

from torchgeo_inv.inference.lowrank import Factors, outer, row_solver
from torchgeo_inv.inference.matrices import Completed, fit_matrix
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Entries
from torchgeo_inv.programs import ConvergenceError

_UNEVEN = math.log(2)
"""The range of the log levels from which they count as unequal."""
_SCATTERED = 0.8
"""The deviation of the lines' log sizes from which they may have units."""
_ABSORBED = 0.25
_FEWEST = 3
"""The residual degrees of freedom that a typical line needs for a level of its own."""
_ROUNDS, _STEPS = 4, 16
_QUIET = 1e-5
"""A smaller share of a line's size is the fit's error, and not noise."""


def fit_in_units(
    design: Entries, y: Tensor, limit: int | None, robust: bool
) -> tuple[Completed, Tensor, Tensor]:
    """The fit to y over each entry's level of noise; those levels, `(rows, cols)`; its remainder.

    The levels are 1 unless they differ clearly, with a mean square of 1 over the observations.
    """
    # Unless it is robust, a fit spends long on giving each of many large lines a factor.
    wary = robust or any(
        _log_sizes(design, y, axis).std(correction=0) > _SCATTERED for axis in (0, 1)
    )
    fit, remainder = fit_matrix(design, y, limit, wary)
    # Levels under which the entries are too few for a fit are no better than none.
    with suppress(ValueError, ConvergenceError):
        if (units := _units(design, y, limit, fit)) is not None:
            scaled, rest = fit_matrix(design, y / design(units), limit, robust)
            if gains(scaled, design(units), fit):
                return scaled, units, rest()
    if wary != robust:
        fit, remainder = fit_matrix(design, y, limit, robust)
    return fit, y.new_ones(design.shape), remainder()


def gains(scaled: Completed, units: Tensor, plain: Completed) -> bool:
    """Whether the fit to y over its `units`, `(n,)`, is likelier than a `plain` one."""
    return bool(scaled.spectrum.surprise() + units.log().sum() < plain.spectrum.surprise())


@torch.no_grad()
def _units(design: Entries, y: Tensor, limit: int | None, fit: Completed) -> Tensor | None:
    """Levels by fits that are weighted with them. None if they or those of `fit` are even."""
    if (axis := uneven_axis(design, y, fit.factors, fit.residual)) is None:
        return None
    ones = y.new_ones(design.shape)
    # From above, since a level that is too low wins its line a factor, and falls further.
    logs = _log_spreads(design, y, axis)
    for _ in range(_ROUNDS):
        scaled = y / design(logs.exp() * ones)
        fit = fit_matrix(design, scaled, limit, True)[0]
        shares = _left_over(design, fit.factors)
        change = _levels(design, scaled, fit.residual, axis, shares)
        logs = logs + change
        if span(change) < _UNEVEN:
            break
    # Rounding makes them locally constant in y.
    units = (logs * _STEPS).round().div(_STEPS).exp() * ones
    return units / design(units).square().mean().sqrt() if span(logs) >= _UNEVEN else None


def uneven_axis(design: Entries, y: Tensor, fit: Factors, residual: Tensor) -> int | None:
    """The axis along whose lines the level of `residual` differs the most, if it does clearly."""
    # A factor can absorb one large line, whose tiny residuals then give it away.
    shares = _left_over(design, fit).maximum(_ABSORBED * fit.sample.used)
    spans = [span(_levels(design, y, residual, axis, shares)) for axis in (0, 1)]
    return spans.index(max(spans)) if max(spans) >= _UNEVEN else None


def line_means(design: Entries, values: Tensor, axis: int, weights: Tensor | None = None) -> Tensor:
    """The mean of the observed `values` along `axis`, which stays; 0 where there is none."""
    weights = torch.ones_like(values) if weights is None else weights
    total, count = (design.adjoint(v).sum(axis, True) for v in (values * weights, weights))
    return total / or_one(count)


def _log_spreads(design: Entries, y: Tensor, axis: int) -> Tensor:
    departures = y - design(line_means(design, y, axis).expand(design.shape))
    return _log_sizes(design, departures.abs().maximum(_QUIET * y.abs()), axis)


def _log_sizes(design: Entries, values: Tensor, axis: int) -> Tensor:
    power = line_means(design, values.detach().square(), axis)
    return centred(power.log().where(power > 0, torch.nan) / 2)


def _left_over(design: Entries, fit: Factors) -> Tensor:
    """The share of each observation's noise that stays in its residual, `(n,)`."""
    counts, left, right = fit.sample.counts, torch.linalg.qr(fit.left).Q, fit.right
    by_row = row_solver(counts, right).flatten(1) @ outer(right).T
    by_col = outer(left) @ row_solver(counts.T, left).flatten(1).T
    return design((1 - by_row) * (1 - by_col)) * fit.sample.used


def _levels(design: Entries, y: Tensor, residual: Tensor, axis: int, shares: Tensor) -> Tensor:
    """The log of each line's residual deviation, less what chance would spread them by."""
    used = (shares > 0).to(y)
    # A line's own mean is a factor that the fit has missed, and not noise.
    means = line_means(design, residual, axis, used).expand(design.shape)
    squares = (residual - design(means)).square() * used
    power, fourth, dof, size, count = (
        design.adjoint(v).sum(axis, True) for v in (squares, squares**2, shares, y.square(), used)
    )
    dof = dof * (1 - 1 / or_one(count))
    known, floor = (dof > 0) & (size > 0), _QUIET**2 * size
    if not (power > floor)[known].any() or dof[known].median() < _FEWEST:
        return torch.zeros_like(power)
    power, half = power.maximum(floor), dof.clamp(min=1) / 2
    logs = centred(((power / dof).log() + half.log() - half.digamma()).where(known, torch.nan) / 2)
    kurtosis = ((count + 2) * fourth / power.square())[known].mean()
    chance = half.polygamma(1) / 8 * (kurtosis - 1).clamp(min=2)
    real = ((logs.square() - chance) / chance)[known].sum().relu() / (1 / chance)[known].sum()
    return logs * real / (real + chance)


def centred(logs: Tensor) -> Tensor:
    """`logs` less their mean, and 0 in place of NaN."""
    return (logs - logs.nanmean()).nan_to_num(0)


def span(logs: Tensor) -> float:
    """The largest less the smallest."""
    return float(logs.amax() - logs.amin())
