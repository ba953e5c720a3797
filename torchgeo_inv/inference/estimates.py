"""What every method of inference produces."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from torchgeo_inv.inference.errors import Errors, Weighted, apply
from torchgeo_inv.inference.identity import Identification
from torchgeo_inv.inference.pilot import Pilot
from torchgeo_inv.inference.scores import Rows


@dataclass(frozen=True)
class Estimates:
    """k estimates in float64, with the law of their errors.

    Attributes:
        value: `(*batch, k)`.
        errors: Their errors.
        identification: Which of them mean nothing.
        sigma: The noise's standard deviation, `(*batch,)`.
        dof: The degrees of freedom of Student's law for them, `(*batch,)`.
    """

    value: Tensor
    errors: Errors
    identification: Identification
    sigma: Tensor
    dof: Tensor

    @classmethod
    def debiased(cls, start: Tensor, rows: Rows, pilot: Pilot, scale: Tensor) -> Estimates:
        """scale·(start + wᵀresidual), where `start`, `(*batch, k)`, is the pilot's own value."""
        weights = rows.weights * scale[:, None]
        value = start * scale + apply(weights, pilot.residual)
        errors = Weighted(weights, pilot.spread)
        return cls(value, errors, rows.identification.scaled(scale), pilot.sigma, pilot.dof)

    def combine(self, mix: Tensor) -> Estimates:
        """The estimates of m linear combinations, with weights `(m, k)`."""
        return replace(
            self,
            value=self.value @ mix.T,
            errors=self.errors.combine(mix),
            identification=self.identification.combine(mix),
        )
