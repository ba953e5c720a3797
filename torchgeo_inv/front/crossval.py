"""λ by cross-validation along the path, with all folds as one batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.front.data import Array
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.norms import L1
from torchgeo_inv.operators import Kronecker
from torchgeo_inv.plots import error_curve
from torchgeo_inv.programs import PenalizedProgram, Program
from torchgeo_inv.solvers import Solver, refit, solve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOWEST = 1e-6


@dataclass(frozen=True)
class Curve:
    """The cross-validation curve.

    Attributes:
        lams: The λ that were tried, falling.
        errors: The weighted mean squared error on held-out rows at each.
    """

    lams: Array
    errors: Array

    def plot(self, ax: Axes | None = None) -> Axes:
        """The errors against λ. It needs matplotlib."""
        return error_curve(np.array(self.lams.tolist()), np.array(self.errors.tolist()), ax)


def cross_validate(
    kind: type[Program],
    folds: Standardized,
    test: Tensor,
    lam_max: Tensor,
    solver: Solver | None,
    refitted: bool,
) -> tuple[Tensor, Tensor]:
    """The λ tried and their errors. Each solve starts from the one before.

    Args:
        kind: The program.
        folds: The training problems.
        test: The weights of the held-out rows, `(folds, n)`.
        lam_max: Where the search starts.
        solver: As for the layers.
        refitted: Whether to judge the refitted estimates.
    """
    # The exact ℓ1 solver pays by the distance travelled; the others pay for each solve.
    exact = isinstance(folds.problem.lift.norm, L1) and solver is None
    exact = exact and not (
        kind is PenalizedProgram and isinstance(folds.problem.reduced, Kronecker)
    )
    # The search ends when λ has fallen by `patience` without a real gain. An ℓ1 curve is rough.
    ratio, tol, patience = (0.9, None, 4) if exact else (0.7, 1e-3, 2)
    lam, gained_at, record, solution = lam_max, lam_max, torch.inf, None
    raw, lams, errors = folds.raw, [], []
    while True:
        solution = solve(kind, folds.problem, lam, solver=solver, tol=tol, start=solution)
        theta = refit(folds.problem, solution)[0] if refitted else solution.theta
        coef, intercept = folds.coefficients(theta)
        residual = (raw.y - raw.design(coef)).view(len(test), -1, raw.design.responses)
        residual = (residual - intercept.view(len(test), 1, -1)).flatten(1)
        error = (test * residual.square()).sum() / test.sum()
        lams.append(lam)
        errors.append(error)
        # While the fit is still heavily shrunken, a flat stretch of the curve proves nothing.
        if error < 0.999 * record or lam > lam_max / 8:
            gained_at, record = lam, min(record, float(error))
        lam = lam * ratio
        if lam * patience <= gained_at or lam <= _LOWEST * lam_max:
            return torch.stack(lams), torch.stack(errors)
