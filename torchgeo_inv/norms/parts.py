"""The norm on a sparse and a low-rank part side by side, to which `SparsePlusLowRank` reduces."""

from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import ConicForm, Norm
from torchgeo_inv.norms.l1 import L1
from torchgeo_inv.norms.nuclear import Nuclear

_SPARSE, _LOW_RANK = L1(ndim=2), Nuclear()


class Parts(Norm):
    """R(S, L) = γ‖S‖₁ + ‖L‖_*, for S and L stacked as `(*batch, 2, rows, cols)`."""

    ndim = 3
    flat_faces = False

    def __init__(self, gamma: Tensor) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, theta: Tensor) -> Tensor:
        sparse, low_rank = theta.unbind(-3)
        return self.gamma.to(theta) * _SPARSE(sparse) + _LOW_RANK(low_rank)

    def dual(self, v: Tensor) -> Tensor:
        sparse, low_rank = v.unbind(-3)
        return torch.maximum(_SPARSE.dual(sparse) / self.gamma.to(v), _LOW_RANK.dual(low_rank))

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        return v - self.prox(v, radius)

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        sparse, low_rank = v.unbind(-3)
        parts = [_SPARSE.prox(sparse, step * self.gamma.to(v)), _LOW_RANK.prox(low_rank, step)]
        return torch.stack(parts, -3)

    def face(self, theta: Tensor) -> Map:
        support, tangent = theta[..., 0, :, :] != 0, _LOW_RANK.face(theta[..., 1, :, :])
        return lambda v: torch.stack([v[..., 0, :, :] * support, tangent(v[..., 1, :, :])], -3)

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        size, nuclear = shape[1:].numel(), _LOW_RANK.conic(shape[1:])

        def value(x: Any, w: Any) -> tuple[Any, list[Any]]:
            return w[1] * cp.norm1(x[:size]) + nuclear.value(x[size:], w)[0], []

        def ball(v: Any, w: Any) -> list[Any]:
            return [v[:size] <= w[1], -v[:size] <= w[1], *nuclear.ball(v[size:], w)]

        weights = torch.stack([torch.ones_like(self.gamma), self.gamma])
        return ConicForm((), weights, value, ball, nuclear.entries)
