"""λ by cross-validation along the path, with all folds as one batch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.front.data import Array
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.implicit import Map
from torchgeo_inv.norms import L1
from torchgeo_inv.operators import Kronecker, Selected, identity
from torchgeo_inv.plots import error_curve
from torchgeo_inv.programs import PenalizedProgram, Program
from torchgeo_inv.solvers import ActiveSet, Solver, default_solver, refit, solve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOWEST, _SHRUNKEN, _CLEAR_RISE = 1e-6, 1 / 8, 1.1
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
    problem, errors_of = folds.problem, _held_out(folds, test)
    # The exact ℓ1 solvers pay by the distance travelled; the others pay for each solve.
    exact = isinstance(problem.lift.norm, L1) and solver is None
    exact = exact and not (kind is PenalizedProgram and isinstance(problem.reduced, Kronecker))
    # The search ends when λ has fallen by `patience` without a real gain. An ℓ1 curve is rough.
    ratio, tol, patience = (0.9, None, 4) if exact else (0.7, 1e-3, 2)
    # Several λ go in one batch where they share their columns, or where a solve is all overhead.
    first = stride = _STRIDE if problem.design.n * problem.design.p <= _SMALL else 1
    shared = isinstance(
        solver or default_solver(problem.program(kind, lam_max), tol or 0), ActiveSet
    )
    if shared and len(test) * problem.design.p <= _SMALL:
        first, stride = (round(math.log(fall, ratio)) for fall in (_SHRUNKEN, 0.5))
    lams, errors = lam_max.new_zeros(0), lam_max.new_zeros(0)
    gained_at, record, solution = float(lam_max), torch.inf, None
    while True:
        end = len(lams) + (first if solution is None else stride)
        steps = torch.arange(len(lams), end, dtype=lams.dtype, device=lams.device)
        batch = lam_max * ratio**steps
        solution = solve(kind, problem, batch[:, None], solver=solver, tol=tol, start=solution)
        found = errors_of(refit(problem, solution)[0] if refitted else solution.theta)
        lams, errors = torch.cat([lams, batch]), torch.cat([errors, found])
        for count, lam, error in zip(steps.tolist(), batch.tolist(), found.tolist(), strict=True):
            # While the fit is still heavily shrunken, a flat stretch of the curve proves nothing.
            if error < 0.999 * record or ratio**count > _SHRUNKEN:
                gained_at, record = lam, min(record, error)
            wait = 2 if error > _CLEAR_RISE * record else patience
            if lam * ratio * wait <= gained_at or ratio ** (count + 1) <= _LOWEST:
                return lams[: int(count) + 1], errors[: int(count) + 1]
        solution = replace(solution, latent=solution.latent[-1], dual=solution.dual[-1])


def _held_out(folds: Standardized, test: Tensor) -> Map:
    """From the folds' θ at k values of λ, `(k, folds, *shape)`, to their k errors."""
    design, y, m = folds.raw.design, folds.raw.y, folds.raw.design.responses
    weights, index = test.topk(int(test.count_nonzero(1).amax()))
    rows = design.copied_rows(index) or Selected(design, index)
    # Each response's intercept is its mean of y, less its means of the columns times θ.
    shares = (folds.average * identity(m, y)[:, None, None]).flatten(2)
    centres = design.rmatvec(shares) * (not design.diagonal)
    targets = y[index] - (shares @ y).T.gather(1, index % m)

    def errors(theta: Tensor) -> Tensor:
        coef = theta.flatten(2) * folds.units
        shifts = torch.einsum("kfp,mfp->kfm", coef, centres).take_along_dim(index[None] % m, 2)
        residual = targets + shifts - rows.matvec(coef)
        return (weights * residual.square()).sum((1, 2)) / weights.sum()

    return errors
