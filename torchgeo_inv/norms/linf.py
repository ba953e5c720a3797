"""The ℓ∞ norm: sign vectors."""

import torch
from torch import Tensor

from torchgeo_inv.norms.base import ConicForm, Norm
from torchgeo_inv.validation import at_least

_TIE = 1e-7


class LInf(Norm):
    """Sign vectors: R(θ) = max |θⱼ|, whose atoms are {±1}ᵖ, with dual R°(v) = Σ|vⱼ|.

    Args:
        ndim: The number of axes of θ.

    Example:
        >>> gi.LInf().round(torch.tensor([0.9, -0.2]))
        tensor([ 1., -1.])
    """

    def __init__(self, *, ndim: int = 1) -> None:
        super().__init__()
        self.ndim = at_least(ndim, 1, "ndim")

    def forward(self, theta: Tensor) -> Tensor:
        return theta.abs().flatten(-self.ndim).amax(-1)

    def dual(self, v: Tensor) -> Tensor:
        return v.abs().flatten(-self.ndim).sum(-1)

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        return v - self.prox(v, radius)

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        flat = v.flatten(-self.ndim)
        size = flat.abs()
        level = water_level(size.sort(descending=True).values, step)[..., None]
        clipped = (size >= level) & (step[..., None] > 0)
        return (flat.sign() * level).where(clipped, flat).reshape(v.shape)

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        return ConicForm(
            key=(),
            weights=torch.ones(1, device="cpu"),
            value=lambda x, w: (w[0] * cp.norm_inf(x), []),
            ball=lambda v, w: [cp.norm1(v) <= w[0]],
        )

    def round(self, theta: Tensor) -> Tensor:
        return torch.ones_like(theta).copysign(theta.detach() + 0.0)

    def dimension(self, theta: Tensor) -> Tensor:
        size = theta.abs().flatten(-self.ndim)
        top = size.amax(-1)
        return (size < (1 - _TIE) * top[..., None]).sum(-1) + (top > 0)

    def extra_repr(self) -> str:
        return "" if self.ndim == 1 else f"ndim={self.ndim}"


def water_level(falling: Tensor, volume: Tensor) -> Tensor:
    """The τ ≥ 0 with Σ(xⱼ − τ)₊ = `volume` for sorted x ≥ 0, or 0 if Σxⱼ is less than that."""
    count = torch.arange(1, falling.shape[-1] + 1, device=falling.device)
    return ((falling.cumsum(-1) - volume[..., None]) / count).amax(-1).relu()
