"""What a first fit leaves for de-biasing to correct, and what it says about the noise."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.operators import Span
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import first_index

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
        sample: What stands for the noise, if `residual` does not.
    """

    theta: Tensor
    residual: Tensor
    spread: Tensor
    sigma: Tensor
    dof: Tensor
    lam: Tensor | None = None
    sample: Tensor | None = None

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
    def least_squares(cls, problem: Problem, span: Span, robust: bool) -> Pilot:
        """No first fit: the scores act on y itself. Robust errors are HC2."""
        y = problem.y.expand(*problem.batch_shape, -1)
        theta = y.new_zeros(*problem.batch_shape, problem.design.p)
        leverage = span.basis().square().sum(-2) if robust else None
        fit = cls.fitted(problem, theta, span.residual(y), span.rank, leverage)
        return replace(fit, residual=y, sample=fit.residual)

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
