"""The contract of a solver."""

from abc import ABC, abstractmethod

from torch import nn

from torchgeo_inv.programs import Point, Program


class Solver(nn.Module, ABC):
    """Finds a primal and a dual point of a program. The caller checks the certificate.

    Attributes:
        advice: What a user can change when the certificate is missed.
        exact: Whether a missed certificate is an error.
    """

    advice: str = ""
    exact: bool = True

    @abstractmethod
    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        """Solve to `tol`, from `start` if it helps. The point's `theta` carries gradients."""
