"""The first fit, which de-biasing corrects, and what it says about the noise."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.calibration import (
    FULLEST,
    best_fit,
    degrees_of_freedom,
    differenced_freedom,
    nudged,
)
from torchgeo_inv.inference.errors import apply
from torchgeo_inv.inference.relaxed import RelaxedLasso
from torchgeo_inv.inference.scores import each_matrix
from torchgeo_inv.norms import L1
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.programs import PenalizedProgram, Problem, Program, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import Solver, solve
from torchgeo_inv.validation import first_index

_CAUTION = 0.5
_FEWEST = 6
_PROBES = 8
_ACCURACY = 1e-9
ROUNDING = 1e-13

NORMAL = 1e9
"""Degrees of freedom at which Student's law is the normal one."""


@dataclass(frozen=True)
class Pilot:
    """The estimate of coordinate j is thetaⱼ + wⱼᵀresidual, with the error wⱼᵀ(spread·noise).

    Attributes:
        theta: `(*batch, p)`.
        residual: `(*batch, n)`.
        spread: `(*batch, n)` for robust errors, and otherwise `(*batch, 1)`.
        sigma: The estimate of σ, `(*batch,)`.
        dof: The degrees of freedom left for the noise, `(*batch,)`.
        lam: The λ of the program, if one was solved.
    """

    theta: Tensor
    residual: Tensor
    spread: Tensor
    sigma: Tensor
    dof: Tensor
    lam: Tensor | None = None

    @classmethod
    def adjusted(
        cls,
        problem: Problem,
        theta: Tensor,
        df: Tensor,
        robust: bool,
        lam: Tensor | None = None,
        tuned: bool = True,
    ) -> Pilot:
        """Bellec and Zhang's form: residuals r/(1 − df/n), whose size is the effective noise.

        `tuned` says that the pilot chose its own λ.
        """
        n = problem.design.n
        require_room(n - df, n, "Use more samples" if tuned else "Raise lam, or use more samples")
        raw = problem.y - problem.design.matvec(theta)
        # An intercept is projected out of the scores too, so it shrinks n and not the residual.
        rows = n - problem.spent
        residual = raw * (rows / (n - df))[..., None]
        floor = noise_floor(problem.y)
        size = torch.linalg.vector_norm(residual, dim=-1).maximum(floor * rows**0.5)
        spread = residual.abs() * (n / rows) ** 0.5 if robust else size[..., None] / rows**0.5
        spread = spread.maximum(floor[..., None]) if robust else spread
        return cls(theta, residual, spread, size * (n - df).sqrt() / rows, (n - df).round(), lam)

    @classmethod
    def least_squares(cls, problem: Problem, basis: Tensor, robust: bool) -> Pilot:
        """No first fit: the scores act on y itself. Robust errors are HC2."""
        y = problem.y.expand(*problem.batch_shape, -1)
        theta, residual = (
            y.new_zeros(*problem.batch_shape, problem.design.p),
            y - apply(basis.mT, apply(basis, y)),
        )
        leverage = basis.square().sum(-2) if robust else None
        return replace(
            cls.fitted(problem, theta, residual, basis.any(-1).sum(-1), leverage), residual=y
        )

    @classmethod
    def fitted(
        cls,
        problem: Problem,
        theta: Tensor,
        residual: Tensor,
        rank: Tensor,
        leverage: Tensor | None,
    ) -> Pilot:
        """From a least-squares fit. With the rows' `leverage`, the errors are robust."""
        n = problem.design.n
        dof = (n - problem.spent - rank).to(residual).expand(problem.batch_shape)
        require_room(dof, n, "Least squares needs more rows than columns: use method='adjusted'")
        floor = noise_floor(problem.y, ROUNDING)
        sigma = (torch.linalg.vector_norm(residual, dim=-1) / dof.sqrt()).maximum(floor)
        spread = sigma[..., None]
        if leverage is not None:
            room = 1 - leverage - problem.spent / n
            # A row that is fitted exactly says nothing of its own noise.
            spread = (residual.abs() / room.clamp(min=1e-8).sqrt()).where(room > 1e-8, spread)
            spread = spread.maximum(floor[..., None])
        return cls(theta, residual, spread, sigma, dof)


def noise_floor(y: Tensor, accuracy: float = _ACCURACY) -> Tensor:
    """The least σ to report, `(*batch,)`: below it, residuals are the fit's error and not noise."""
    return accuracy * y.detach().square().mean(-1).sqrt()


def require_room(dof: Tensor, n: int, remedy: str) -> None:
    """Raise if a fit leaves no residual from which to judge the noise."""
    if (dof < 0.5).any():
        index = first_index(dof < 0.5)
        raise ValueError(
            f"the fit{f' of batch item {index}' if index else ''} has {n - dof[index]:.0f} degrees "
            f"of freedom, a support as large as n = {n}, so no residual is left to measure the "
            f"noise. {remedy}"
        )


def tuned_fit(problem: Problem) -> Solution:
    """The penalised fit whose λ suits inference.

    An interval's length is ‖r‖/(n − df). As λ falls, that wanders ever further from the error that
    it stands for, so its minimum is a lucky dip. Freedom must therefore buy a clear gain.
    """
    return best_fit(problem, _CAUTION)


def relaxed_fit(problem: Problem, norm: L1) -> tuple[Tensor, Tensor]:
    """θ̂, `(*batch, p)`, and df of the default ℓ1 pilot. Each design serves all its responses."""
    design, batch = problem.design, problem.batch_shape
    y = problem.y.expand(*batch, -1).reshape(-1, design.n)
    weights = None if norm.weights is None else norm.weights.to(y).flatten()
    owner = torch.arange(design.batch_shape.numel(), device=y.device).view(design.batch_shape)
    order = owner.expand(batch).flatten().argsort(stable=True)
    groups = y[order].unflatten(0, (owner.numel(), -1))
    fits = [
        _one_design(columns, responses, weights, problem.spent)
        for columns, responses in zip(each_matrix(design, y), groups, strict=True)
    ]
    theta, df = (torch.cat(field)[order.argsort()] for field in zip(*fits, strict=True))
    return theta.view(*batch, design.p), df.view(batch) + problem.spent


def _one_design(
    columns: Tensor, y: Tensor, weights: Tensor | None, spent: int
) -> tuple[Tensor, Tensor]:
    lasso = RelaxedLasso(columns, weights, spent)
    few = lasso.rows < _FEWEST
    theta, df = (y.new_zeros(len(y), len(columns)), y.new_zeros(len(y))) if few else lasso(y)
    # With very few rows, or a dense θ on columns that are all alike, λ and σ̂ pull each other down
    # to a fit that leaves no residual. A search along the path cannot fall that far.
    full = ((df > FULLEST * lasso.rows) | few).nonzero()[:, 0]
    if not len(full):
        return theta, df
    norm = L1(None if weights is None else weights / lasso.length)
    problem = replace(Problem.checked(norm, lasso.unit.T, y[full]), spent=spent)
    fit = tuned_fit(problem)
    used = degrees_of_freedom(PenalizedProgram, problem, fit)
    return theta.index_copy(0, full, fit.theta / lasso.length), df.index_copy(0, full, used - spent)


@dataclass(frozen=True)
class Fitter:
    """A program with its solver's options."""

    kind: type[Program]
    solver: Solver | None = None
    tol: float | None = None

    def __call__(self, problem: Problem, lam: Tensor, start: Solution | None = None) -> Solution:
        """The certified solution at `lam`."""
        return solve(self.kind, problem, lam, solver=self.solver, tol=self.tol, start=start)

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
