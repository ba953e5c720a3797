"""Permutation matrices."""

import torch
from torch import Tensor

from torchgeo_inv.lifted.base import Lifted
from torchgeo_inv.norms import Lift
from torchgeo_inv.norms.permutations import CentredPermutations, best_permutation

_GAUGE = CentredPermutations()


class Birkhoff(Lifted):
    """Permutation matrices: the gauge of their convex hull about its centre C = 11ᵀ/m.

    Estimates have rows and columns that sum to 1, and shrink towards C. On such matrices
    R(θ) = 1 − m·min θ, which is 1 at a permutation. The dual R°(v) = max ⟨P − C, v⟩ is a linear
    assignment. It is a gauge and not a norm, since R(−θ) differs from R(θ); its value, dual and
    prox disregard row and column means. `gi.InteriorPoint` and `gi.Conic` solve with it.

    Example:
        >>> gi.Birkhoff().round(torch.tensor([[0.3, 0.7], [0.7, 0.3]]))
        tensor([[0., 1.],
                [1., 0.]])
    """

    ndim = 2

    def forward(self, theta: Tensor) -> Tensor:
        return _GAUGE(theta)

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        return super().prox(v, step) - 1 / v.shape[-1]

    def check(self, shape: torch.Size) -> None:
        if shape[0] != shape[1] or shape[0] < 2:
            raise ValueError(
                f"Birkhoff needs a square θ of at least 2 × 2, but X gives it shape {tuple(shape)}"
            )

    def lift(self, shape: torch.Size) -> Lift:
        center = torch.full((shape.numel(),), 1 / shape[0], dtype=torch.float64, device="cpu")
        return Lift(_GAUGE, center=center)

    def round(self, theta: Tensor) -> Tensor:
        return best_permutation(theta)
