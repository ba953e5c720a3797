"""A sparse matrix plus a low-rank one."""

import torch
from torch import Tensor

from torchgeo_inv.lifted.base import Lifted
from torchgeo_inv.norms import Atoms, Lift, Parts, hold
from torchgeo_inv.validation import Values, nonnegative


class SparsePlusLowRank(Lifted):
    """R(θ) = min γ‖S‖₁ + ‖L‖_* over θ = S + L.

    A solution's `latent`, `(*batch, 2, rows, cols)`, holds S and then L.

    Args:
        gamma: γ > 0. By default 1/√max(rows, cols). Gradients reach a tensor that asks for them.

    Example:
        >>> theta = torch.ones(6, 6) + 5 * torch.eye(6)[0, :, None] * torch.eye(6)[3]
        >>> X = torch.eye(36).reshape(36, 6, 6)
        >>> layer = gi.Dantzig(gi.SparsePlusLowRank(), 0.0)
        >>> sparse, low_rank = layer.solve(X, theta.flatten()).latent
        >>> round(float(sparse[0, 3]), 2), round(float(low_rank[0, 3]), 2)
        (5.0, 1.0)
    """

    ndim = 2
    gamma: Tensor | None

    def __init__(self, gamma: Values | None = None) -> None:
        super().__init__()
        hold(self, "gamma", None if gamma is None else nonnegative(gamma, "gamma"))
        self.check(torch.Size())

    def check(self, shape: torch.Size) -> None:
        if self.gamma is None:
            return
        gamma = nonnegative(self.gamma, "gamma")
        if gamma.ndim or not (torch.compiler.is_compiling() or gamma):
            raise ValueError(f"gamma must be one positive number, but is {self.gamma.tolist()}")

    def lift(self, shape: torch.Size) -> Lift:
        gamma = self.gamma
        if gamma is None:
            gamma = torch.tensor(max(shape) ** -0.5, dtype=torch.float64, device="cpu")
        atoms = Atoms(
            torch.Size([2, *shape]),
            lambda parts: parts.unflatten(-1, (2, -1)).sum(-2),
            lambda v: torch.cat([v, v], -1),
        )
        return Lift(Parts(gamma), atoms=atoms)

    def extra_repr(self) -> str:
        return "" if self.gamma is None else f"gamma={self.gamma.item():.4g}"
