"""A data set as `fit` solves it, and the way back to the user's scale."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.front.crossval import cross_validate
from torchgeo_inv.front.data import Dataset
from torchgeo_inv.front.folds import Folds, fold_weights
from torchgeo_inv.front.frames import noise_in_order
from torchgeo_inv.front.held_out import held_out
from torchgeo_inv.front.noise import NoiseModel, Whitening
from torchgeo_inv.front.outliers import Outliers
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.front.table import Table
from torchgeo_inv.operators import Entries
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers import Solver


@dataclass(frozen=True)
class Prepared:
    """The `data` in a `table`'s units, standardised, with `outliers` tamed, and whitened.

    Attributes:
        whole: The result, on all the rows.
        intercept: Whether it has one left to fit.
    """

    data: Dataset
    whole: Standardized
    table: Table | None
    outliers: Outliers | None
    whitening: Whitening | None
    intercept: bool
    standardize: bool

    @classmethod
    def of(
        cls,
        data: Dataset,
        noise: NoiseModel,
        solver: Solver | None,
        *,
        intercept: bool,
        standardize: bool,
        validated: bool,
    ) -> Prepared:
        """Outliers are tamed only if λ is to be `validated`."""
        if table := Table.of(data, intercept) if standardize else None:
            data = table(data)
        whole = Standardized.of(data.problem, data.weights, intercept, standardize, distinct=True)
        if outliers := Outliers.of(whole, data.weights, intercept) if validated else None:
            whole, intercept = outliers.tamed, False
        whitening = None
        if data.responses is not None:
            noise = noise_in_order(noise, data.targets)
            whitening = Whitening.of(
                data.responses, data.weights, noise, intercept, standardize, solver
            )
            whole = whitening(whole)
        return cls(data, whole, table, outliers, whitening, intercept, standardize)

    @cached_property
    def inflation(self) -> float:
        """Rows of zero weight count in n, and so inflate the other rows by this much."""
        return float((self.data.weights > 0).double().mean().rsqrt())

    def cross_validated(
        self, kind: type[Program], cv: Folds, solver: Solver | None, refitted: bool
    ) -> tuple[Tensor, Tensor]:
        """The λ that were tried, and their held-out errors on the scale of σ²."""
        data, whitening, m = self.data, self.whitening, self.data.problem.design.responses
        train, test = fold_weights(cv, data.problem, m, data.weights[::m])
        train = train.repeat_interleave(m, 1)
        folds = Standardized.of(
            self.whole.raw, train, self.intercept, self.standardize, distinct=True
        )
        folds = folds if whitening is None else whitening(folds)
        # Each response's errors count in units of its own noise.
        precision = test.new_ones(m) if whitening is None else 1 / whitening.shape.diagonal()
        judge = self.outliers.held_out if self.outliers else held_out
        errors_of = judge(folds, (test[..., None] * precision).flatten(1))
        top = self.whole.problem.lam_max()
        lams, errors = cross_validate(kind, folds, errors_of, top, solver, refitted)
        # A weighted mean would have the scale of the quietest response.
        return lams, errors * precision.mean()

    def restore(self, theta: Tensor, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The user's coefficients, latent variable and intercept.

        A row or column of a completed matrix that has no observation is NaN.
        """
        coef, constant = self.whole.coefficients(theta)
        if self.outliers:
            coef, latent, constant = self.outliers.restore(coef, latent)
        if self.table:
            coef, constant = self.table.restore(coef, constant)
        if isinstance(design := self.data.problem.design, Entries):
            seen = design.adjoint(self.data.weights) > 0
            coef = coef.where(seen.any(0) & seen.any(1, keepdim=True), torch.nan)
        return coef, latent, constant
