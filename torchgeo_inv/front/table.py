"""A matrix to complete whose columns or rows have units of their own."""

from dataclasses import dataclass, replace

from torch import Tensor

from torchgeo_inv.front.data import Dataset
from torchgeo_inv.inference.units import clear_units, line_means
from torchgeo_inv.norms import Nuclear
from torchgeo_inv.operators import Entries


@dataclass(frozen=True)
class Table:
    """The user's entries are `centres` + `units` times those that are fitted, plus `mean`."""

    centres: Tensor
    units: Tensor
    mean: Tensor

    @classmethod
    def of(cls, data: Dataset, intercept: bool) -> Table | None:
        """None unless `data` is a completion of low rank with such units."""
        design, kept = data.problem.design, data.weights > 0
        if not (isinstance(design, Entries) and isinstance(data.problem.norm, Nuclear)):
            return None
        design, y = Entries(design.rows[kept], design.cols[kept], design.shape), data.problem.y
        if (units := clear_units(design, y[kept])) is None:
            return None
        mean = data.weights @ y / data.weights.sum() * intercept
        centres = line_means(design, y[kept] - mean, int(units.diff(dim=0).any())) * intercept
        return cls(centres.expand_as(units), units, mean)

    def __call__(self, data: Dataset) -> Dataset:
        """`data` with each line centred, and divided by its unit."""
        design, y = data.problem.design, data.problem.y
        y = (y - self.mean - design(self.centres)) / design(self.units)
        return replace(data, problem=replace(data.problem, y=y))

    def restore(self, coef: Tensor, constant: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients and the intercept on the user's scale."""
        return self.centres + self.units * (coef + constant), self.mean
