"""A layer's λ: fixed, learned or calibrated."""

import torch
from torch import Tensor, nn

from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.norms import hold
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import Values, nonnegative

type Lam = Values | Calibrated | None


class Regularisation(nn.Module):
    """λ = base · exp(log_factor), where the base is a given value or is calibrated to the data.

    `log_factor` is a parameter that starts at zero if λ is learned, and is absent otherwise.
    """

    base: Tensor | None

    def __init__(self, lam: Lam, learn: bool, name: str = "lam") -> None:
        super().__init__()
        self.name, self.is_set = name, learn or lam is not None
        self.rule, base = None, None
        if lam is None or isinstance(lam, Calibrated):
            self.rule = lam or Calibrated()
        else:
            base = nonnegative(lam, self.name)
        hold(self, "base", base)
        self.log_factor = None
        if learn:
            if base is not None and not base.all():
                raise ValueError(
                    f"{self.name} must be positive to be learned: it is learned in log space"
                )
            start = torch.zeros((), dtype=torch.float64) if base is None else torch.zeros_like(base)
            self.log_factor = nn.Parameter(start)

    @property
    def value(self) -> Tensor | None:
        """λ, or None if it depends on the data."""
        return None if self.base is None else self._scaled(self.base)

    def forward(self, problem: Problem, lam: Lam = None) -> Tensor:
        """λ for `problem`. A `lam` given for this call replaces the layer's own."""
        if lam is None:
            base = self.base if self.rule is None else self.rule(problem)
            assert base is not None
            lam = self._scaled(base)
        elif isinstance(lam, Calibrated):
            lam = lam(problem)
        return nonnegative(lam, self.name)

    def _scaled(self, base: Tensor) -> Tensor:
        return base if self.log_factor is None else base * self.log_factor.exp()

    def extra_repr(self) -> str:
        value = self.value
        if value is None:
            shown = repr(self.rule)
        else:
            shown = f"shape {tuple(value.shape)}" if value.ndim else f"{value.item():.4g}"
        return shown if self.log_factor is None else f"{shown}, learned"
