"""A sparse inverse, by Cai, Liu and Luo's constrained ℓ1 minimisation."""

import math

import torch
from torch import Tensor

from torchgeo_inv.covariance.base import Covariance
from torchgeo_inv.norms import L1
from torchgeo_inv.operators import Dense, identity
from torchgeo_inv.programs import DantzigProgram, Problem
from torchgeo_inv.solvers import solve

_LEAST_EIGENVALUE = 0.1
"""As a share of the least that the inverse of C + δI has."""


class CLIME(Covariance):
    """Σ̂ with a sparse inverse. Column j of that solves min ‖ω‖₁ subject to ‖(C + δI)ω − eⱼ‖∞ ≤ λ.

    All columns are one batch of Dantzig selectors. Of each pair of mirrored entries the smaller is
    kept. If that leaves an eigenvalue too small, a multiple of the identity is added. The result
    is rescaled so that Σ̂ has the residuals' variances.

    Args:
        lam: λ, from 0 to below 1. By default ½√(log m / n), up to ½.
        ridge: δ > 0, which keeps the programs feasible. By default m/n times the default λ, up to
            that λ.

    Example:
        >>> residuals = torch.randn(30, 50, generator=torch.Generator().manual_seed(0))
        >>> bool(torch.linalg.eigvalsh(gi.CLIME()(residuals)).min() > 0)
        True
    """

    def __init__(self, lam: float | None = None, ridge: float | None = None) -> None:
        super().__init__()
        if lam is not None and not 0 <= lam < 1:
            raise ValueError(f"lam must be at least 0 and below 1, but is {lam}")
        if ridge is not None and not 0 < ridge < math.inf:
            raise ValueError(f"ridge must be positive and finite, but is {ridge}")
        self.lam, self.ridge = lam, ridge

    def correlation(self, sample: Tensor, n: int) -> Tensor:
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self.precision(sample, n)))
        scale = inverse.diagonal(dim1=-2, dim2=-1).rsqrt()
        return scale[..., :, None] * (inverse + inverse.mT) / 2 * scale[..., None, :]

    def precision(self, sample: Tensor, n: int) -> Tensor:
        """The sparse, positive definite inverse of the correlation `sample` of n samples."""
        m = sample.shape[-1]
        eye = identity(m, sample)
        usual = min(1, math.sqrt(math.log(max(m, 2)) / n)) / 2
        ridged = sample + (self.ridge or usual * min(1, m / n)) * eye
        # With C + δI = LLᵀ, the design √m·Lᵀ and the response √m·L⁻¹eⱼ give G = C + δI and b = eⱼ.
        factor = torch.linalg.cholesky(ridged)
        design = Dense(m**0.5 * factor.mT[..., None, :, :], 1)
        y = m**0.5 * torch.linalg.solve_triangular(factor, eye, upper=False).mT
        lam = sample.new_tensor(usual if self.lam is None else self.lam)
        rows = solve(DantzigProgram, Problem(L1(), design, y), lam).theta
        smaller = rows.where(rows.abs() <= rows.mT.abs(), rows.mT)
        # Mirrored entries of one size can differ in sign.
        symmetric = (smaller + smaller.mT) / 2
        least = _LEAST_EIGENVALUE * (1 - lam) / torch.linalg.eigvalsh(ridged)[..., -1]
        shortfall = (least - torch.linalg.eigvalsh(symmetric)[..., 0]).relu()
        return symmetric + shortfall[..., None, None] * eye

    def extra_repr(self) -> str:
        given = {"lam": self.lam, "ridge": self.ridge}
        return ", ".join(f"{name}={value:g}" for name, value in given.items() if value is not None)
