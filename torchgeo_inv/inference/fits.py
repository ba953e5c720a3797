"""The first fit, which de-biasing corrects, with its degrees of freedom."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.calibration import (
    FULLEST,
    Hidden,
    best_fit,
    degrees_of_freedom,
    differenced_freedom,
    nudged,
)
from torchgeo_inv.devices import room
from torchgeo_inv.inference.columns import Columns, trimmed
from torchgeo_inv.inference.pilot import Pilot
from torchgeo_inv.inference.relaxed import RelaxedLasso
from torchgeo_inv.norms import L1
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense
from torchgeo_inv.programs import PenalizedProgram, Problem, Program, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import Solver, solve

_CAUTION = 0.5
_FAR_SHORTER = 1 / 3
_FEWEST, _FEW = 6, 50
_LARGE = 4
"""A coefficient of this many σ is freed even beside close relatives, lest it be lost."""
_PROBES = 8
_TOGETHER = 2**18
"""The entries of the designs that are fitted at once."""


def relaxed_pilot(problem: Problem, norm: L1, robust: bool) -> Pilot:
    """The default ℓ1 pilot, which is fitted with any directions that drown the columns trimmed."""
    seen, common = trimmed(problem)
    pilot = Pilot.adjusted(seen, *relaxed_fit(seen, norm), robust)
    if common is None:
        return pilot
    # Neither that fit nor the scores see a θ that is spread evenly along those directions.
    rest = common.fit(problem.y - problem.design.matvec(pilot.theta))
    return replace(pilot, theta=pilot.theta + rest)


def relaxed_fit(problem: Problem, norm: L1) -> tuple[Tensor, Tensor]:
    """θ̂, `(*batch, p)`, and df of the default ℓ1 pilot. Each design serves all its responses."""
    design, batch = problem.design, problem.batch_shape
    if not batch.numel():
        return problem.y.new_zeros(*batch, design.p), problem.y.new_zeros(batch)
    y = problem.y.expand(*batch, -1).reshape(-1, design.n)
    weights = None if norm.weights is None else norm.weights.to(y).flatten()
    owner = torch.arange(design.batch_shape.numel(), device=y.device).view(design.batch_shape)
    order = owner.expand(batch).flatten().argsort(stable=True)
    groups = y[order].unflatten(0, (owner.numel(), -1))
    each = Columns.each(problem)
    # A small design with one response is all overhead, unless it takes its steps beside others.
    size = max(1, room(_TOGETHER, y) // (design.n * design.p)) if len(each) == len(y) else 1
    fits = [
        fit
        for first in range(0, len(each), size)
        for fit in _fits(
            each[first : first + size], groups[first : first + size], weights, problem.spent
        )
    ]
    theta, df = (torch.cat(field)[order.argsort()] for field in zip(*fits, strict=True))
    return theta.view(*batch, design.p), df.view(batch) + problem.spent


def _fits(
    each: list[Columns], y: Tensor, weights: Tensor | None, spent: int
) -> list[tuple[Tensor, Tensor]]:
    """θ̂ and df on `each` design. y is `(designs, b, n)`, where one of the first two is 1."""
    rows, p = each[0].n - spent, each[0].p
    if rows < _FEWEST:
        theta, df = y.new_zeros(*y.shape[:2], p), y.new_full(y.shape[:2], torch.inf)
    else:
        lasso = RelaxedLasso(Columns.stacked(each) if len(each) > 1 else each[0], weights, spent)
        free = [_decisive_when_level(*own, weights, spent) for own in zip(each, y, strict=True)]
        theta, df = (v.unflatten(0, y.shape[:2]) for v in lasso(y.flatten(0, 1), torch.cat(free)))
    return [_mended(*own, weights, spent) for own in zip(each, y, theta, df, strict=True)]


def _mended(
    columns: Columns, y: Tensor, theta: Tensor, df: Tensor, weights: Tensor | None, spent: int
) -> tuple[Tensor, Tensor]:
    """`theta` and `df`, with a search along the path in place of each fit that is too full.

    With very few rows, or a dense θ on columns that are all alike, λ and σ̂ pull each other down to
    a fit that leaves no residual. That search cannot fall so far. It also takes the place of a fit
    from which θ is `Hidden`, if it makes the intervals far shorter. That is dear, and tried only
    where message passing fails: on few rows, and among twins.
    """
    rows = columns.n - spent
    full, hard = df > FULLEST * rows, rows <= _FEW or columns.twinned
    if not (hard or full.any()):
        return theta, df
    norm = L1(None if weights is None else weights / columns.length)
    problem = Problem(norm, Dense(columns.unit.T, 1), y, spent=spent)
    score = _score(problem, theta * columns.length, df)
    with torch.no_grad():
        tried = (full | Hidden(problem)(score, df) if hard else full).nonzero()[:, 0]
    if not len(tried):
        return theta, df
    problem = replace(problem, y=y[tried])
    fit = Fitter().tuned(problem)
    used = degrees_of_freedom(PenalizedProgram, problem, fit) - spent
    kept = full[tried] | (_score(problem, fit.theta, used) < _FAR_SHORTER * score[tried])
    found, items = fit.theta[kept] / columns.length, tried[kept]
    return theta.index_copy(0, items, found), df.index_copy(0, items, used[kept])


@torch.no_grad()
def _score(problem: Problem, theta: Tensor, df: Tensor) -> Tensor:
    """‖r‖/(n − df), to which the intervals' lengths are proportional."""
    design = problem.design
    return (problem.y - design.matvec(theta)).norm(dim=1) / (design.n - problem.spent - df)


@torch.no_grad()
def _decisive_when_level(columns: Columns, y: Tensor, weights: Tensor | None, spent: int) -> Tensor:
    """The columns to free, `(b, p)`, if some rows are so large that a Lasso sees only them.

    Those rows may be too few to find the support, and ADMM would take steps in proportion to their
    size. With the columns that all rows show free, neither matters.
    """
    if (level := columns.levelling()) is None:
        return y.new_zeros((len(y), columns.p), dtype=torch.bool)
    even = Columns(level(columns.unit) * columns.length[:, None])
    fit = RelaxedLasso(even, weights, spent).released(level(y))
    return fit.free | (fit.theta.abs() > _LARGE * fit.sigma)


@dataclass(frozen=True)
class Fitter:
    """A program with its solver's options."""

    kind: type[Program] = PenalizedProgram
    solver: Solver | None = None
    tol: float | None = None

    def __call__(self, problem: Problem, lam: Tensor, start: Solution | None = None) -> Solution:
        """The certified solution at `lam`."""
        return solve(self.kind, problem, lam, solver=self.solver, tol=self.tol, start=start)

    def tuned(self, problem: Problem) -> Solution:
        """The solution at the λ whose penalised fit suits inference.

        An interval's length is ‖r‖/(n − df). As λ falls, that wanders ever further from the error
        that it stands for, so its minimum is a lucky dip. Freedom must therefore buy a clear gain.
        """
        fit = best_fit(problem, _CAUTION)
        if self == Fitter():
            return fit
        return self(problem, fit.lam, fit if self.kind is PenalizedProgram else None)

    def df(self, problem: Problem, solution: Solution, smooth: bool) -> Tensor:
        """tr(∂Xθ̂/∂y): exact and without gradient, or by finite differences, with one."""
        if not smooth:
            return degrees_of_freedom(self.kind, problem, solution)
        residual = problem.y - problem.design(solution.theta)
        size = torch.linalg.vector_norm(residual, dim=-1) + 1e-9 * problem.y.norm(dim=-1)
        level = or_one(size)[..., None] / problem.design.n**0.5
        return self.differenced(problem, solution, level, _PROBES)[..., 0, 0] + problem.spent

    def differenced(
        self, problem: Problem, solution: Solution, level: Tensor, count: int, m: int = 1
    ) -> Tensor:
        """df by pairs of responses, from `count` probes of the noise's `level`, `(*batch, 1)`."""
        signs = gaussian((count, *[1] * solution.lam.ndim, problem.design.n), level).sign()
        moved = replace(problem, y=nudged(problem.y, level * signs))
        fitted = problem.design(self(moved, solution.lam, solution).theta)
        # A constant y tunes λ to zero, at which the probes would be interpolated.
        varies = (problem.lam_max() > 0)[..., None, None]
        return differenced_freedom(fitted, signs / level, m) * varies
