"""λ by cross-validation along the path, with all folds as one batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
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
from torchgeo_inv.programs import ConvergenceError, PenalizedProgram, Problem, Program
from torchgeo_inv.solvers import ActiveSet, Solver, default_solver, refit, solve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOWEST, _SHRUNKEN, _CLEAR_RISE = 1e-6, 1 / 8, 1.1
_SINGULAR = 1e-4
"""Below this share of λ_max, a fold that cannot be solved just ends the search."""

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
    problem = folds.problem
    # The exact ℓ1 solvers pay by the distance travelled; the others pay for each solve.
    exact = isinstance(problem.lift.norm, L1) and solver is None
    exact = exact and not (kind is PenalizedProgram and isinstance(problem.reduced, Kronecker))
    # The search ends when λ has fallen by `patience` without a real gain. An ℓ1 curve is rough.
    ratio, tol, patience = (0.9, None, 4) if exact else (0.7, 1e-3, 2)
    used = solver or default_solver(problem.program(kind, lam_max), tol or 0)
    errors_of, errors, solution = _held_out(folds, test), [], None
    gained_at, record = 1.0, math.inf
    batches = _batches(problem, ratio, isinstance(used, ActiveSet))
    while True:
        steps = next(batches)
        lams = lam_max * lam_max.new_tensor(steps)[:, None]
        solution = solve(kind, problem, lams, solver=solver, tol=tol, strict=False, start=solution)
        found = errors_of(refit(problem, solution)[0] if refitted else solution.theta)
        sound = solution.converged.all(1) | (not used.exact)
        for share, error, solved in zip(steps, found.tolist(), sound.tolist(), strict=True):
            if not solved and share > _SINGULAR and gained_at * ratio < share * 1.01:
                raise ConvergenceError(
                    f"{type(used).__name__} could not solve a fold at lam={lam_max * share:.3g}, "
                    f"before the held-out error had stopped falling. {used.advice}"
                )
            errors += [error] * solved
            # While the fit is still heavily shrunken, a flat stretch of the curve proves nothing.
            if error < 0.999 * record or share > _SHRUNKEN:
                gained_at, record = share, min(record, error)
            wait = 2 if error > _CLEAR_RISE * record else patience
            if not solved or share * ratio * wait <= gained_at or share * ratio <= _LOWEST:
                counts = torch.arange(len(errors), dtype=lam_max.dtype, device=lam_max.device)
                return lam_max * ratio**counts, lam_max.new_tensor(errors)
        solution = replace(solution, latent=solution.latent[-1], dual=solution.dual[-1])


def _batches(problem: Problem, ratio: float, shared: bool) -> Iterator[list[float]]:
    """λ over λ_max, several at once where they share their columns or a solve is all overhead."""
    n, p, done = problem.design.n, problem.design.p, 0
    size = stride = _STRIDE if n * p <= _SMALL else 1
    if shared and problem.batch_shape.numel() * max(n, p) <= _SMALL:
        size, stride = (round(math.log(fall, ratio)) for fall in (_SHRUNKEN, 0.5))
    while True:
        yield [ratio**k for k in range(done, done + size)]
        done, size = done + size, stride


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
