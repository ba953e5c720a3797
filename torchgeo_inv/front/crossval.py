"""λ by cross-validation along the path, with all folds as one batch."""

from __future__ import annotations

from dataclasses import dataclass, replace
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
_STRIDE, _SMALL = 6, 2**19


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
    raw, gained_at, record, solution = folds.raw, float(lam_max), torch.inf, None
    # A small solve is all overhead, so several λ go in one batch.
    stride = _STRIDE if raw.design.n * raw.design.p <= _SMALL else 1
    lams, errors = lam_max.new_zeros(0), lam_max.new_zeros(0)
    while True:
        steps = torch.arange(len(lams), len(lams) + stride, dtype=lams.dtype, device=lams.device)
        batch = lam_max * ratio**steps
        solution = solve(
            kind, folds.problem, batch[:, None], solver=solver, tol=tol, start=solution
        )
        theta = refit(folds.problem, solution)[0] if refitted else solution.theta
        coef, intercept = folds.coefficients(theta)
        residual = (raw.y - raw.design(coef)).view(stride, len(test), -1, raw.design.responses)
        residual = (residual - intercept.view(-1, len(test), 1, residual.shape[-1])).flatten(2)
        found = (test * residual.square()).sum((1, 2)) / test.sum()
        lams, errors = torch.cat([lams, batch]), torch.cat([errors, found])
        for count, lam, error in zip(steps.tolist(), batch.tolist(), found.tolist(), strict=True):
            # While the fit is still heavily shrunken, a flat stretch of the curve proves nothing.
            if error < 0.999 * record or ratio**count > 1 / 8:
                gained_at, record = lam, min(record, error)
            if lam * ratio * patience <= gained_at or ratio ** (count + 1) <= _LOWEST:
                return lams[: int(count) + 1], errors[: int(count) + 1]
        solution = replace(solution, latent=solution.latent[-1], dual=solution.dual[-1])
