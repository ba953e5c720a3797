"""The spectral norm: orthogonal matrices."""

import torch
from torch import Tensor

from torchgeo_inv.devices import singular_values
from torchgeo_inv.norms.base import ConicForm, Norm
from torchgeo_inv.norms.linf import water_level
from torchgeo_inv.norms.singular import cone_entries, shrink
from torchgeo_inv.norms.sizes import largest


class Spectral(Norm):
    """Orthogonal matrices: R(θ) = σ₁(θ), with dual R°(v) = Σσⱼ(v).

    Example:
        >>> gi.Spectral().round(torch.diag(torch.tensor([0.9, 0.4])))
        tensor([[1., 0.],
                [0., 1.]])
    """

    ndim = 2

    def forward(self, theta: Tensor) -> Tensor:
        return largest(theta)

    def dual(self, v: Tensor) -> Tensor:
        return singular_values(v).sum(-1)

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        inside = shrink(v, lambda values: water_level(values, radius))
        return inside * (radius > 0)[..., None, None]

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        return ConicForm(
            key=(),
            weights=torch.ones(1, device="cpu"),
            value=lambda x, w: (w[0] * cp.sigma_max(x.reshape(tuple(shape), order="C")), []),
            ball=lambda v, w: [cp.normNuc(v.reshape(tuple(shape), order="C")) <= w[0]],
            entries=cone_entries(shape),
        )

    def round(self, theta: Tensor) -> Tensor:
        left, _, right = torch.linalg.svd(theta.detach(), full_matrices=False)
        return left @ right
