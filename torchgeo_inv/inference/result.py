"""De-biased estimates with their standard errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.calibration import degrees_of_freedom, estimate_sigma, noise_level
from torchgeo_inv.operators import WORKSPACE, Gram
from torchgeo_inv.programs import PenalizedProgram, Problem
from torchgeo_inv.solvers import solve
from torchgeo_inv.solvers.greedy import forward_selection


@dataclass(frozen=True)
class Inference:
    """Estimates, standard errors, p-values and intervals."""

    value: Tensor
    error: Tensor
    output: Callable[[Tensor], Any]
    names: tuple[Any, ...] | None = None

    @property
    def estimate(self) -> Any:
        """The de-biased estimates."""
        return self.output(self.value)

    @property
    def stderr(self) -> Any:
        """Their standard errors."""
        return self.output(self.error)

    @property
    def pvalues(self) -> Any:
        """Two-sided p-values against zero."""
        return self.output(torch.erfc((self.value / self.error).abs() / 2**0.5))

    def conf_int(self, alpha: float = 0.05) -> tuple[Any, Any]:
        """The lower and upper ends of the 1 − alpha intervals."""
        half = self.error * -torch.special.ndtri(self.value.new_tensor(alpha / 2))
        return self.output(self.value - half), self.output(self.value + half)

    def summary(self, alpha: float = 0.05, rows: int = 20) -> str:
        """A table of the most significant estimates."""
        (low, high), p = self.conf_int(alpha), self.pvalues
        lines = [f"{'':12} {'estimate':>10} {'stderr':>10} {'low':>10} {'high':>10} {'p':>10}"]
        for j in p.argsort()[:rows].tolist():
            cells = (f"{v[j]:10.3g}" for v in (self.estimate, self.stderr, low, high, p))
            lines.append(f"{self.names[j] if self.names else j!s:12} {' '.join(cells)}")
        return "\n".join(lines)


def adjusted(problem: Problem) -> tuple[Tensor, Tensor]:
    """The degrees-of-freedom adjusted estimates and their standard errors, for one design."""
    design, n = problem.design, problem.design.n
    every = torch.arange(design.p, device=problem.y.device)
    columns = Gram(design, torch.Size([1])).columns(every[None])[0]
    unit = torch.nn.functional.normalize(columns, dim=1)
    parts = []
    for targets in every.split(max(1, WORKSPACE // design.p)):
        near = forward_selection(unit, targets, 3.5 / n**0.5, n // 4)
        others = unit[near] * (near >= 0)[..., None]
        gram = others @ others.mT + torch.diag_embed((near < 0).to(unit))
        fitted = others.mT @ torch.linalg.solve(gram, others @ unit[targets, :, None])
        parts.append(unit[targets] - fitted[..., 0])
    scores = torch.cat(parts)
    known = scores.square().sum(1) > 1e-12
    weights = scores / (scores * columns).sum(1).where(known, 1.0)[:, None]
    pilot = solve(PenalizedProgram, problem, 0.6 * noise_level(problem) * estimate_sigma(problem))
    room = 1 - degrees_of_freedom(PenalizedProgram, problem, pilot)[..., None] / n
    residual = (problem.y - design(pilot.theta)) / room
    error = weights.norm(dim=1) * residual.norm(dim=-1, keepdim=True) / n**0.5
    value = pilot.theta + (residual @ weights.T).view_as(pilot.theta)
    return value, error.where(known, torch.inf).view_as(value)
