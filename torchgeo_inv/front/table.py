"""A matrix to complete whose columns or rows have units of their own."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.devices import median
from torchgeo_inv.front.data import Dataset
from torchgeo_inv.inference.lowrank import rough_fits
from torchgeo_inv.inference.matrices import Completed, fit_matrix
from torchgeo_inv.inference.units import centred, fit_in_units, gains, line_means, span, uneven_axis
from torchgeo_inv.norms import Nuclear
from torchgeo_inv.operators import Entries
from torchgeo_inv.programs import ConvergenceError

_WIDE = math.log(8)
"""The range of the lines' log spreads from which units matter to an estimate."""
_FAR, _APART = 20, 5
"""By so many typical spreads, and so many of its own, a line with its own origin stands apart."""
_RANK = 8
"""At a higher rank, chance does not set the lines' spreads so far apart."""
_LIGHT = 0.05


@dataclass(frozen=True)
class Table:
    """The user's entries are `centres` + `units` times those that are fitted, plus `mean`."""

    centres: Tensor
    units: Tensor
    mean: Tensor

    @classmethod
    def of(cls, data: Dataset, intercept: bool) -> Table | None:
        """None unless `data` is a completion of low rank with such units or origins."""
        design, y, weights = data.problem.design, data.problem.y, data.weights
        if not (isinstance(design, Entries) and isinstance(data.problem.norm, Nuclear)):
            return None
        mean = weights @ y / weights.sum() * intercept
        kept = weights > _LIGHT * weights[weights > 0].median()
        trusted = Entries(design.rows[kept], design.cols[kept], design.shape)
        if (found := _units(trusted, y[kept])) is None:
            return None
        units, axis = found
        centres = line_means(design, y - mean, axis, weights) * intercept
        return cls(centres.expand_as(units), units, mean)

    def __call__(self, data: Dataset) -> Dataset:
        """`data` with each line centred, and divided by its unit."""
        design, y = data.problem.design, data.problem.y
        y = (y - self.mean - design(self.centres)) / design(self.units)
        return replace(data, problem=replace(data.problem, y=y))

    def restore(self, coef: Tensor, constant: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients and the intercept on the user's scale."""
        return self.centres + self.units * (coef + constant), self.mean


def _units(design: Entries, y: Tensor) -> tuple[Tensor, int] | None:
    """The lines' units and the axis along them, if they have their own units or origins.

    Units are levels of noise that show in the spreads too. An outlier raises only the level.
    """
    cells = design.adjoint(y) / design.adjoint(torch.ones_like(y))
    far = []
    for axis in (0, 1) if len(cells) >= cells.shape[1] else (1, 0):
        lines = cells.movedim(axis, 1)
        middles = median(lines)
        spreads = median((lines - middles).abs())[:, 0]
        logs = spreads.log().where(spreads > 0, torch.nan)
        if span(centred(logs)) > _WIDE:
            units = _levels(design, y, design(middles.movedim(1, axis).expand_as(cells)))
            left = centred(logs - units.select(axis, 0).log())
            if units.diff(dim=1 - axis).any() and left.norm() < centred(logs).norm():
                return units, axis
        # A large factor moves a line's middle too, but spreads its entries as far.
        own = (lines - middles).abs().nanmean(1).where(lines.isfinite().sum(1) > 2, torch.inf)
        reach = (_FAR * logs.nanmedian().exp()).maximum(_APART * own)
        if ((middles - middles.nanmedian()).abs()[:, 0] > reach).any():
            far.append((torch.ones_like(cells), axis))
    return far[0] if far else None


def _levels(design: Entries, y: Tensor, middles: Tensor) -> Tensor:
    moved = y - middles
    with suppress(ValueError, ConvergenceError):
        # A rough fit that misses a factor can look uneven. One that looks even saves the search.
        rough = rough_fits(design, moved, _RANK, True)[-1]
        if uneven_axis(design, moved, rough, rough.residual(design, moved)) is not None:
            scaled, units, _ = fit_in_units(design, moved, _RANK, True)
            if (units != 1).any() and not any(
                _explained(design, v, scaled, units) for v in (y - y.mean(), y)
            ):
                return units
    return y.new_ones(design.shape)


def _explained(design: Entries, y: Tensor, scaled: Completed, units: Tensor) -> bool:
    """Whether y is fitted as well without `units`.

    The middles add a factor, which a thin sample may find only with the help of false units.
    """
    with suppress(ValueError, ConvergenceError):
        return not gains(scaled, design(units), fit_matrix(design, y, _RANK, True)[0])
    return False
