"""The nuclear norm: low-rank matrices."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import ConicForm, Norm
from torchgeo_inv.norms.singular import cone_entries, shrink
from torchgeo_inv.norms.sizes import largest, total

_RANK_TOL = 1e-6


class Nuclear(Norm):
    """Low rank: R(θ) = Σσⱼ(θ), whose atoms are uvᵀ, with dual R°(v) = σ₁(v).

    Example:
        >>> float(gi.Nuclear()(torch.diag(torch.tensor([3.0, -2.0]))))
        5.0
    """

    ndim = 2
    flat_faces = False

    def forward(self, theta: Tensor) -> Tensor:
        return total(theta)

    def dual(self, v: Tensor) -> Tensor:
        return largest(v)

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        return v - self.prox(v, radius)

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        return shrink(v, lambda values: step)

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        return ConicForm(
            key=(),
            weights=torch.ones(1, device="cpu"),
            value=lambda x, w: (w[0] * cp.normNuc(x.reshape(tuple(shape), order="C")), []),
            ball=lambda v, w: [cp.sigma_max(v.reshape(tuple(shape), order="C")) <= w[0]],
            entries=cone_entries(shape),
        )

    def face(self, theta: Tensor) -> Map:
        """The projector on the tangent space, at θ, of the matrices with θ's rank."""
        left, values, right = torch.linalg.svd(theta.detach(), full_matrices=False)
        kept = values > _RANK_TOL * values[..., :1]
        rank = max(1, int(kept.reshape(-1, kept.shape[-1]).any(0).sum()))
        inverse = values.reciprocal().where(kept, 0.0)[..., None, :rank]
        # θV/σ equals U, and moves with θ as the column space does, even at repeated values.
        columns = _orthonormal(theta @ right[..., :rank, :].mT * inverse)
        rows = _orthonormal(theta.mT @ left[..., :rank] * inverse)

        def project(matrix: Tensor) -> Tensor:
            inside = columns @ (columns.mT @ matrix)
            return inside + (matrix - inside) @ rows @ rows.mT

        return project


def _orthonormal(nearly: Tensor) -> Tensor:
    """One Newton step, exact to first order, for columns that are orthonormal or zero."""
    return 1.5 * nearly - 0.5 * nearly @ (nearly.mT @ nearly)
