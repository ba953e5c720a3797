"""Intervals and tests as a module."""

from operator import methodcaller

from torch import nn

from torchgeo_inv.inference import Inference, adjusted
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import Design
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import Values


class Debias(nn.Module):
    """De-biased estimates of θ with standard errors, all of which carry gradients."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, X: Design, y: Values) -> Inference:
        problem = Problem.checked(self.norm, X, y)
        return Inference(*adjusted(problem), methodcaller("to", problem.dtype))
