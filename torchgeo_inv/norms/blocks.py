"""The sum of ℓ2 norms over disjoint blocks, to which every `GroupL2` reduces."""

from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.norms.base import ConicForm, Norm, may_branch, root


class Blocks(Norm):
    """R(w) = Σ weights_g‖w_g‖₂ for an array whose flat entry j lies in block `labels[j]`."""

    def __init__(self, labels: Tensor, weights: Tensor, ndim: int = 1) -> None:
        super().__init__()
        self.labels, self.weights, self.ndim = labels, weights, ndim

    def lengths(self, v: Tensor) -> Tensor:
        """‖v_g‖₂ for each block, `(*batch, blocks)`."""
        v = v.flatten(-self.ndim)
        # It serves one call, so a move to the data's device is kept and not repeated.
        self.labels = self.labels.to(v.device)
        if not self.weights.requires_grad:
            self.weights = self.weights.to(v.device)
        squares = v.new_zeros((*v.shape[:-1], len(self.weights)))
        squares = squares.scatter_add(-1, self.labels.expand_as(v), v.square())
        return squares.sqrt_() if may_branch() else root(squares)

    def forward(self, theta: Tensor) -> Tensor:
        return self.lengths(theta) @ self.weights.to(theta)

    def dual(self, v: Tensor) -> Tensor:
        lengths = self.lengths(v)
        return (lengths / self.weights.to(v).where(lengths > 0, 1.0)).amax(-1)

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        lengths, bound = self.lengths(v), radius[..., None] * self.weights.to(v)
        if may_branch():
            factor = (bound / lengths).nan_to_num_(1.0).clamp_(max=1)
        else:
            factor = (bound / lengths.where(lengths > 0, 1.0)).where(lengths >= bound, 1.0)
        return v * self._spread(factor, v)

    def face(self, theta: Tensor) -> Tensor:
        return self._spread(self.lengths(theta) > 0, theta)

    def prox_jacobian(self, v: Tensor, x: Tensor, index: Tensor) -> Tensor:
        labels = self.labels.to(index.device)[index]
        together = (labels[:, :, None] == labels[:, None, :]).to(v.dtype)
        before, after = (torch.stack([v, x]).square()[..., None, :] * together).sum(-1)
        kept = (after / before).sqrt_().nan_to_num_(0.0)
        # A block that stays is shrunk across its direction, and moves freely along it.
        along = ((1 - kept) / before).where(after > 0, 0.0) * v
        return kept.diag_embed().addcmul_(along[..., None] * together, v[..., None, :])

    def _spread(self, values: Tensor, like: Tensor) -> Tensor:
        flat = values.gather(-1, self.labels.to(values.device).expand(*values.shape[:-1], -1))
        return flat.unflatten(-1, like.shape[-self.ndim :])

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        labels = self.labels.cpu().numpy()

        def lengths(x: Any) -> Any:
            return cp.hstack([cp.norm2(x[labels == g]) for g in range(len(self.weights))])

        return ConicForm(
            key=labels.tobytes(),
            weights=self.weights,
            value=lambda x, w: (w @ lengths(x), []),
            ball=lambda v, w: [lengths(v) <= w],
        )
