"""Whether what looks like noise may be a θ near the limit of recovery.

Many coefficients of one size hide one another, so fits gain next to nothing until most are in.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.calibration.unpenalised import AMPLE
from torchgeo_inv.operators import Operator
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

_WIDEST = 8
"""With more columns to a row, a θ that can be recovered has too few coefficients to hide."""
_SLIGHT, _BOUGHT = 0.05, 1.2
_PROBES, _DEVIATIONS = 24, 2.5


@dataclass(frozen=True)
class Hidden:
    """The judge of `problem`'s fits."""

    problem: Problem

    def __call__(self, score: Tensor, df: Tensor) -> Tensor:
        """Where θ may still lie beyond a fit with the `score` ‖r‖/(n − df)."""
        problem, n, p = self.problem, self.problem.rows, self.problem.design.p
        if problem.design.diagonal or p >= _WIDEST * problem.design.n:
            return torch.zeros_like(score, dtype=torch.bool)
        gain = (self.empty / score).log()
        slight = (gain < _SLIGHT + _BOUGHT * df / n) & (n < p + problem.spent + AMPLE)
        return slight & self._all_signal if slight.any() else slight

    @cached_property
    def empty(self) -> Tensor:
        """The score of θ = 0."""
        norm: Tensor = torch.linalg.vector_norm(self.problem.y.detach(), dim=-1)
        return norm / self.problem.rows

    @cached_property
    @torch.no_grad()
    def _all_signal(self) -> Tensor:
        """Where y leans towards X's strong directions as much as Xθ does for a random θ."""
        design, y = self.problem.design, self.problem.y
        theta = gaussian((_PROBES, *[1] * len(design.batch_shape), design.p), y)
        spread, usual = torch.std_mean(_lean(design, design.matvec(theta)), 0)
        return _lean(design, y) > usual - _DEVIATIONS * spread


def _lean(design: Operator, y: Tensor) -> Tensor:
    return (design.rmatvec(y).square().sum(-1) / y.square().sum(-1)).log()
