"""λ set from the noise."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from torchgeo_inv.calibration.noise import noise_level
from torchgeo_inv.calibration.search import estimate_sigma
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import at_least


@dataclass(frozen=True)
class Calibrated:
    """λ = σ · mean or quantile of R°(Xᵀg/n), with g standard normal, simulated on the design.

    At the quantile q, the true θ meets the Dantzig constraint with probability q. Pass it as `lam`.

    Args:
        sigma: The standard deviation of one noise term. By default it is estimated.
        quantile: Between 0 and 1. By default the mean is used.
        draws: The number of simulated noise vectors.
        seed: Their seed. The global generator is left alone.

    Example:
        >>> layer = gi.Dantzig(gi.L1(), gi.Calibrated(sigma=0.5, quantile=0.95))
        >>> round(float(layer.solve(torch.eye(100) * 10, torch.zeros(100)).lam), 1)
        0.2
    """

    sigma: float | None = None
    quantile: float | None = None
    draws: int = 128
    seed: int = 0

    def __post_init__(self) -> None:
        if self.sigma is not None and np.ndim(self.sigma):
            raise ValueError("sigma must be one number; for one in each item, pass lam as a tensor")
        if self.sigma is not None and not 0 <= self.sigma < math.inf:
            raise ValueError(f"sigma must be finite and at least 0, but is {self.sigma}")
        if self.quantile is not None and not 0 < self.quantile < 1:
            raise ValueError(f"quantile must lie between 0 and 1, but is {self.quantile}")
        at_least(self.draws, 1, "draws")

    def __call__(self, problem: Problem) -> Tensor:
        """λ for each item of `problem`, with its gradient in X, y and the norm's parameters."""
        if self.sigma is not None:
            return self.sigma * self.level(
                problem if problem.colour is None else replace(problem, colour=None)
            )
        return self.level(problem) * (estimate_sigma(problem) if problem.colour is None else 1)

    def level(self, problem: Problem) -> Tensor:
        """λ/σ for each design of `problem`. Another rule overrides this."""
        return noise_level(problem, self.quantile, self.draws, self.seed, problem.colour)
