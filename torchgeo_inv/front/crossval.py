"""λ by cross-validation along the path, with all folds as one batch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.front.data import Array
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.implicit import Map
from torchgeo_inv.norms import L1, Nuclear
from torchgeo_inv.operators import Kronecker, identity, rows_of
from torchgeo_inv.plots import error_curve
from torchgeo_inv.programs import ConvergenceError, PenalizedProgram, Problem, Program, Solution
from torchgeo_inv.solvers import ActiveSet, Solver, default_solver, refit, solve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOWEST, _SHRUNKEN, _GAIN, _CLEAR_RISE = 1e-6, 1 / 8, 0.999, 1.1
_DEEPEST, _FAINT, _STEADY_RISE = 1e-10, 1e-3, 1.01
_TOL, _PROBE_TOL = 1e-3, 1e-2
_SINGULAR = 1e-4
"""Below this share of λ_max, a fold that cannot be solved just ends the search."""

_STRIDE, _PIVOTS, _SMALL, _FEW = 6, 20, 2**19, 48
_PROBES: tuple[float, ...] = (3e-2, 1e-2, 3e-3, 1e-3, 1e-4)
_FLAT, _LEAP = 0.85, 5
"""Fits that keep this share of their training error are on a plateau, which such leaps cross."""


class _Trial(NamedTuple):
    """A share of λ_max, its held-out error, whether every fold was solved, and the folds' θ."""

    share: float
    error: float
    solved: bool
    theta: Tensor


@dataclass(frozen=True)
class Curve:
    """The cross-validation curve.

    Attributes:
        lams: The λ that were tried, falling.
        errors: The weighted mean squared error on held-out rows at each, on the scale of σ².
    """

    lams: Array
    errors: Array

    def plot(self, ax: Axes | None = None) -> Axes:
        """The errors against λ. It needs matplotlib."""
        return error_curve(np.array(self.lams.tolist()), np.array(self.errors.tolist()), ax)


def cross_validate(
    kind: type[Program],
    folds: Standardized,
    errors_of: Map,
    lam_max: Tensor,
    solver: Solver | None,
    refitted: bool,
) -> tuple[Tensor, Tensor]:
    """The λ tried and their errors. Each solve starts from the one before.

    Args:
        kind: The program.
        folds: The training problems.
        errors_of: Their `held_out` errors.
        lam_max: Where the search starts.
        solver: As for the layers.
        refitted: Whether to judge the refitted estimates.
    """
    problem = folds.problem
    # The exact ℓ1 solvers pay by the distance travelled; the others pay for each solve.
    exact = isinstance(problem.lift.norm, L1) and solver is None
    exact = exact and not (kind is PenalizedProgram and isinstance(problem.reduced, Kronecker))
    # The search ends when λ has fallen by `patience` without a real gain. An ℓ1 curve is rough.
    ratio, patience = (0.9, 4) if exact else (0.7, 2)
    program = problem.program(kind, lam_max)
    used = solver or default_solver(program, _TOL)
    program.gram.prepare(lam_max)
    errors, last = list[float](), None
    gained_at, record, best = 1.0, math.inf, None
    size, stride = _batches(problem, ratio, isinstance(used, ActiveSet))
    # With about as many rows as columns, a contrast of close columns can enter after a long rise.
    # So can a small column, where they are not standardised.
    n, p = problem.design.n, problem.design.p
    probes = _PROBES if p <= 1.5 * n and not problem.design.diagonal else ()
    # λ_max follows the largest column, and the others enter far below it.
    least, largest = folds.variances.tolist()
    spread = largest / least if largest > 0 else 1.0
    # Once a completion has begun to fit the noise, nothing larger is left to enter.
    one_dip = problem.design.diagonal and isinstance(problem.norm, Nuclear) and not refitted

    # At so low a λ the two programs agree closely, and the penalised one is far quicker.
    probing = PenalizedProgram if solver is None else kind

    def tried(
        kind: type[Program], shares: list[float], tol: float, start: Solution | None, brief: bool
    ) -> tuple[list[_Trial], Solution]:
        lams = lam_max * lam_max.new_tensor(shares)[:, None]
        solution = solve(
            kind,
            problem,
            lams,
            solver=solver,
            tol=tol,
            strict=False,
            start=start,
            rough=brief,
            brief=brief,
        )
        theta = refit(problem, solution)[0] if refitted else solution.theta
        sound = solution.converged.all(1) | (not used.exact)
        trials = [
            *map(_Trial, shares, errors_of(theta).tolist(), sound.tolist(), theta, strict=True)
        ]
        return trials, replace(solution, latent=solution.latent[-1], dual=solution.dual[-1])

    def deeper_gains(trial: _Trial, best: Tensor, start: Solution) -> list[float]:
        """The shares below that of `trial` at which probes beat the record, whose θ is `best`."""
        probed, enough = [trial], _FLAT * _training_error(problem, best)
        if shares := [v for v in probes if v < trial.share / 2]:
            probed, start = tried(probing, shares, _PROBE_TOL, start, False)
        # Below this λ, not even the smallest column has much left to explain.
        useless = _FAINT * math.sqrt(least * record) / problem.design.responses
        floor = max(_PROBES[-1] / spread, _DEEPEST)
        while not (gains := [v.share for v in probed if v.solved and v.error < _GAIN * record]):
            lowest, share = probed[-1], probed[-1].share / _LEAP
            flat = _training_error(problem, lowest.theta) > enough
            # Refits improve in steps, as their face grows. Between two, the error can even rise.
            flat |= refitted and (lowest is trial or lowest.error < _CLEAR_RISE * record)
            # On a smooth design the fit stays small, while ever finer contrasts wait to enter.
            small = lowest.theta.flatten(1).count_nonzero(1).amax() < min(n / 3, p / 3, _FEW)
            hopeful = small or (flat and share * lam_max >= useless)
            if not (hopeful and lowest.solved) or share < floor:
                break
            probed, start = tried(probing, [share], _TOL, start, True)
        return gains

    while True:
        # A batch stops where the search would, unless it gains on the way.
        needed = math.ceil(math.log(min(gained_at, _SHRUNKEN) / patience, ratio)) - len(errors)
        places = range(len(errors), len(errors) + max(1, min(size, needed)))
        shares = [ratio**k for k in places]
        (trials, last), size = tried(kind, shares, _TOL, last, shares[0] < _LOWEST), stride
        if exact and kind is not PenalizedProgram:
            # Each λ of a batch repeats the pivots of those above it.
            size = min(size, 1 + _PIVOTS * len(shares) // (1 + int(last.iterations.amax())))
        for trial in trials:
            share, error, solved, _ = trial
            if not solved and share > _SINGULAR and gained_at * ratio < share * 1.01:
                raise ConvergenceError(
                    f"{type(used).__name__} could not solve a fold at lam={lam_max * share:.3g}, "
                    f"before the held-out error had stopped falling. {used.advice}"
                )
            errors += [error] * solved
            rising = one_dip and min(errors[-2:], default=0) > _STEADY_RISE * record
            # While the fit is still heavily shrunken, a flat stretch of the curve proves nothing.
            if error < _GAIN * record or (share > _SHRUNKEN and not rising):
                gained_at, record, best = min(gained_at, share), min(record, error), trial.theta
            reach = share * ratio * (2 if error > _CLEAR_RISE * record else patience)
            if solved and reach <= gained_at and best is not None:
                gains = deeper_gains(trial, best, last)
                # The Dantzig selector may need a lower λ than its stand-in for the same gain.
                gained_at = (max if probing is kind else min)(gains, default=gained_at)
                probes = ()
            if not solved or reach <= gained_at or share * ratio <= max(_LOWEST / spread, _DEEPEST):
                counts = torch.arange(len(errors), dtype=lam_max.dtype, device=lam_max.device)
                return lam_max * ratio**counts, lam_max.new_tensor(errors)


def _training_error(problem: Problem, theta: Tensor) -> float:
    return float((problem.y - problem.design(theta)).square().sum())


def _batches(problem: Problem, ratio: float, shared: bool) -> tuple[int, int]:
    """How many λ go first, and then at once: several if they share columns or are all overhead."""
    n, p = problem.design.n, problem.design.p
    if shared and problem.batch_shape.numel() * p <= _SMALL:
        return round(math.log(_SHRUNKEN, ratio)), round(math.log(0.5, ratio))
    return (_STRIDE, _STRIDE) if n * p <= _SMALL else (1, 1)


def held_out(folds: Standardized, test: Tensor, loss: Map = torch.square) -> Map:
    """From the folds' θ at k values of λ, `(k, folds, *shape)`, to their k errors.

    Each is the mean `loss` of the residuals under the weights `test`, `(folds, n)`.
    """
    design, y, m = folds.raw.design, folds.raw.y, folds.raw.design.responses
    weights, index = test.topk(int(test.count_nonzero(1).amax()))
    rows = rows_of(design, index)
    # Each response's intercept is its mean of y, less its means of the columns times θ.
    targets = y[index] - (folds.average * y.reshape(-1, m)).sum(1).gather(1, index % m)
    if isinstance(design, Kronecker):
        centres = design.left.rmatvec(folds.average[..., 0])
        layout, formula = (-1, m), "kfpm,fp->kfm"
    else:
        shares = (folds.average * identity(m, y)[:, None, None]).flatten(2)
        centres = design.rmatvec(shares) * (not design.diagonal)
        layout, formula = (-1, 1), "kfpi,mfp->kfm"

    def errors(theta: Tensor) -> Tensor:
        coef = theta.flatten(2) * folds.units
        shifts = torch.einsum(formula, coef.unflatten(2, layout), centres)
        shifts = shifts if m == 1 else shifts.take_along_dim(index[None] % m, 2)
        losses = loss(rows.matvec(coef).sub_(targets).sub_(shifts))
        return losses.mul_(weights).sum((1, 2)) / weights.sum()

    return errors
