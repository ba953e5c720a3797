"""The contract of a covariance estimator."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from torchgeo_inv.norms.base import or_one, root
from torchgeo_inv.validation import Values, real_tensor, require_finite


class Covariance(nn.Module, ABC):
    """Σ̂ = D·correlation(C, n)·D, from residuals with sample correlation C and deviations D.

    A subclass writes `correlation` in differentiable torch operations. It never sees the responses'
    units, so it cannot depend on them.
    """

    @abstractmethod
    def correlation(self, sample: Tensor, n: int) -> Tensor:
        """A positive definite estimate from the correlation of n samples, `(*batch, m, m)`."""

    def forward(self, residuals: Values) -> Tensor:
        """Σ̂, `(*batch, m, m)`, from `(*batch, n, m)` residuals, whose mean is taken to be zero."""
        given = real_tensor(residuals, "residuals")
        if given.ndim < 2 or 0 in given.shape[-2:]:
            raise ValueError(
                f"residuals must have shape (*batch, n, m), but have shape {tuple(given.shape)}"
            )
        require_finite(given, "residuals")
        covariance = self.with_deviations(given.double(), None)
        return covariance.to(given.dtype) if given.is_floating_point() else covariance

    def with_deviations(self, residuals: Tensor, least: Tensor | None) -> Tensor:
        """Σ̂ for checked residuals, with standard deviations of at least `least`, `(*batch, m)`."""
        n, m = residuals.shape[-2:]
        spread = root(residuals.square().mean(-2))
        unit = residuals / or_one(spread)[..., None, :]
        own = torch.eye(m, dtype=torch.bool, device=residuals.device)
        sample = (unit.mT @ unit / n).masked_fill(own, 1.0)
        spread = spread if least is None else spread.maximum(least)
        return spread[..., :, None] * self.correlation(sample, n) * spread[..., None, :]
