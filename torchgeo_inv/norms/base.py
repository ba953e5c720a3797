"""The contract of an atomic norm."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn


class Norm(nn.Module, ABC):
    """An atomic norm R on parameters with `ndim` axes.

    A subclass sets `ndim` and writes `forward`, `dual` and `project` in differentiable torch
    operations. All take any leading batch axes, and keep their argument's dtype and device.

    Attributes:
        ndim: The number of axes of θ.
        rescalable: Whether θ keeps its structure when each entry is given its own unit, as a
            support does and a rank does not. The front doors standardise columns only then.
    """

    ndim: int = 1
    rescalable: bool = False

    @abstractmethod
    def forward(self, theta: Tensor) -> Tensor:
        """R(θ), from `(*batch, *shape)` to `(*batch,)`."""

    @abstractmethod
    def dual(self, v: Tensor) -> Tensor:
        """R°(v), the largest ⟨a, v⟩ over the atoms a, from `(*batch, *shape)` to `(*batch,)`."""

    @abstractmethod
    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        """The point nearest to `v` with R° ≤ `radius`; that is `(*batch,)` or `()`, maybe 0."""

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        """argmin ½‖θ − v‖² + step·R(θ), by Moreau's identity."""
        return v - self.project(v, step)

    def check(self, shape: torch.Size) -> None:
        """Raise `ValueError` unless the norm, as it stands, suits parameters of this shape."""

    def lift(self, shape: torch.Size) -> Lift:
        """The form in which the solvers take this norm."""
        return Lift(self)


@dataclass(frozen=True)
class Lift:
    """A norm restated for the solvers.

    Attributes:
        norm: A norm whose dual is finite and whose projection is cheap.
        free: Flat positions of θ that carry no penalty. They are projected out of the design.
    """

    norm: Norm
    free: Tensor | None = None
