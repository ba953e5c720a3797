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
from torchgeo_inv.operators import Kronecker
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
    judge = _Judge(kind, problem, errors_of, lam_max, solver, used.exact, refitted)
    scout = _Scout(judge, folds.variances)
    errors, last = list[float](), None
    gained_at, record, best = 1.0, math.inf, None
    size, stride = _batches(problem, ratio, isinstance(used, ActiveSet))
    # Once a completion has begun to fit the noise, nothing larger is left to enter.
    one_dip = problem.design.diagonal and isinstance(problem.norm, Nuclear) and not refitted
    while True:
        # A batch stops where the search would, unless it gains on the way.
        needed = math.ceil(math.log(min(gained_at, _SHRUNKEN) / patience, ratio)) - len(errors)
        places = range(len(errors), len(errors) + max(1, min(size, needed)))
        shares = [ratio**k for k in places]
        (trials, last), size = judge(shares, _TOL, last, shares[0] < _LOWEST), stride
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
                gained_at = scout.next_gain(trial, record, best, last) or gained_at
            if not solved or reach <= gained_at or share * ratio <= scout.lowest(_LOWEST):
                counts = torch.arange(len(errors), dtype=lam_max.dtype, device=lam_max.device)
                return lam_max * ratio**counts, lam_max.new_tensor(errors)


@dataclass(frozen=True)
class _Judge:
    """Solves the folds and scores them. Only a `certified` solver can fail."""

    kind: type[Program]
    problem: Problem
    errors_of: Map
    lam_max: Tensor
    solver: Solver | None
    certified: bool
    refitted: bool

    def __call__(
        self, shares: list[float], tol: float, start: Solution | None, deep: bool
    ) -> tuple[list[_Trial], Solution]:
        """A trial at each of the `shares` of λ_max, and the start for the next ones."""
        problem, lams = self.problem, self.lam_max * self.lam_max.new_tensor(shares)[:, None]
        solution = solve(
            self.kind,
            problem,
            lams,
            solver=self.solver,
            tol=tol,
            strict=False,
            start=start,
            rough=deep,
            brief=deep,
        )
        theta = refit(problem, solution)[0] if self.refitted else solution.theta
        errors, sound = self.errors_of(theta), solution.converged.all(1) | (not self.certified)
        trials = [*map(_Trial, shares, errors.tolist(), sound.tolist(), theta, strict=True)]
        return trials, replace(solution, latent=solution.latent[-1], dual=solution.dual[-1])


class _Scout:
    """Probes below the place where the search would end, for a gain beyond a rise or a plateau."""

    def __init__(self, judge: _Judge, variances: Tensor) -> None:
        # At so low a λ the two programs agree closely, and the penalised one is far quicker.
        self.judge = replace(judge, kind=PenalizedProgram) if judge.solver is None else judge
        self.stands_in = self.judge.kind is not judge.kind
        # With about as many rows as columns, a contrast of close columns can enter after a long
        # rise. So can a small column, where they are not standardised.
        design = judge.problem.design
        self.once = _PROBES if design.p <= 1.5 * design.n and not design.diagonal else ()
        self.few = min(design.n / 3, design.p / 3, _FEW)
        self.least, largest = variances.tolist()
        self.spread: float = largest / self.least if largest > 0 else 1.0

    def lowest(self, share: float) -> float:
        """A floor of `share`, lowered since λ_max follows the largest column."""
        return max(share / self.spread, _DEEPEST)

    def next_gain(
        self, trial: _Trial, record: float, best: Tensor, start: Solution
    ) -> float | None:
        """A share below that of `trial` at which a probe beats the `record`, whose θ is `best`."""
        judge, problem = self.judge, self.judge.problem
        probed, enough = [trial], _FLAT * _training_error(problem, best)
        if shares := [v for v in self.once if v < trial.share / 2]:
            probed, start = judge(shares, _PROBE_TOL, start, False)
        self.once = ()
        # Below this λ, not even the smallest column has much left to explain.
        useless = _FAINT * math.sqrt(self.least * record) / problem.design.responses
        while not (gains := [v.share for v in probed if v.solved and v.error < _GAIN * record]):
            last, share = probed[-1], probed[-1].share / _LEAP
            flat = _training_error(problem, last.theta) > enough
            # Refits improve in steps, as their face grows. Between two, the error can even rise.
            flat |= judge.refitted and (last is trial or last.error < _CLEAR_RISE * record)
            # On a smooth design the fit stays small, while ever finer contrasts wait to enter.
            small = last.theta.flatten(1).count_nonzero(1).amax() < self.few
            hopeful = small or (flat and share * judge.lam_max >= useless)
            if not (hopeful and last.solved) or share < self.lowest(_PROBES[-1]):
                return None
            probed, start = judge([share], _TOL, start, True)
        # The Dantzig selector may need a lower λ than its stand-in for the same gain.
        return min(gains) if self.stands_in else max(gains)


def _training_error(problem: Problem, theta: Tensor) -> float:
    return float((problem.y - problem.design(theta)).square().sum())


def _batches(problem: Problem, ratio: float, shared: bool) -> tuple[int, int]:
    """How many λ go first, and then at once: several if they share columns or are all overhead."""
    n, p = problem.design.n, problem.design.p
    if shared and problem.batch_shape.numel() * p <= _SMALL:
        return round(math.log(_SHRUNKEN, ratio)), round(math.log(0.5, ratio))
    return (_STRIDE, _STRIDE) if n * p <= _SMALL else (1, 1)
