"""The ℓ1 norm: sparse parameters."""

import torch
from torch import Tensor

from torchgeo_inv.norms.base import ConicForm, Lift, may_branch, per_item
from torchgeo_inv.norms.weighted import Weighted
from torchgeo_inv.validation import Values, at_least, axis_labels


class L1(Weighted):
    """Sparsity: R(θ) = Σ wⱼ|θⱼ|, with dual R°(v) = max |vⱼ|/wⱼ.

    Args:
        weights: The wⱼ ≥ 0, shaped like θ; all 1 by default. A zero leaves its coordinate
            unpenalised. Gradients reach a tensor or parameter that asks for them.
        ndim: The number of axes of θ. By default that of `weights`, or 1.
        learn_weights: Add the parameter `log_factor`, a factor on each weight in log space, so
            that training keeps the weights positive and keeps zeros at zero.

    Example:
        >>> float(gi.L1([1.0, 2.0, 0.0])(torch.tensor([1.0, -1.0, 5.0])))
        3.0
    """

    rescalable = True

    def __init__(
        self, weights: Values | None = None, *, ndim: int | None = None, learn_weights: bool = False
    ) -> None:
        super().__init__(weights, learn_weights)
        given, self.axis_labels = self.base_weights, axis_labels(weights)
        if ndim is None:
            ndim = 1 if given is None else max(1, given.ndim)
        self.ndim = at_least(ndim, 1, "ndim")
        if given is not None and given.ndim != ndim:
            raise ValueError(
                f"weights must be shaped like θ, with ndim={ndim}, "
                f"but have shape {tuple(given.shape)}"
            )

    def forward(self, theta: Tensor) -> Tensor:
        size = theta.abs() if self.base_weights is None else theta.abs() * self.weights_like(theta)
        return size.flatten(-self.ndim).sum(-1)

    def dual(self, v: Tensor) -> Tensor:
        size = v.abs()
        if self.base_weights is not None:
            size = size / self.weights_like(v).where(size > 0, 1.0)
        return size.flatten(-self.ndim).amax(-1)

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        bound = per_item(radius, self.ndim) * self.weights_like(v)
        if may_branch():
            return v.clamp(-bound, bound)  # Its gradient would differ on the boundary.
        return v.where(v.abs() < bound, v.sign() * bound)

    def check(self, shape: torch.Size) -> None:
        super().check(shape)
        if self.base_weights is not None and self.base_weights.shape != shape:
            raise ValueError(
                f"weights have shape {tuple(self.base_weights.shape)}, "
                f"but X gives θ the shape {tuple(shape)}"
            )

    def lift(self, shape: torch.Size) -> Lift:
        weights = self.weights
        if weights is None or self.penalises_all(weights):
            return Lift(self)
        return Lift(L1(self.positive(weights)), free=(weights == 0).flatten().nonzero()[:, 0])

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        weights = self.weights
        return ConicForm(
            key=(),
            weights=torch.ones(shape.numel(), device="cpu")
            if weights is None
            else weights.flatten(),
            value=lambda x, w: (w @ cp.abs(x), []),
            ball=lambda v, w: [v <= w, -v <= w],
        )

    def face(self, theta: Tensor) -> Tensor:
        return theta != 0

    def prox_jacobian(self, v: Tensor, x: Tensor, index: Tensor) -> Tensor:
        return (x != 0).to(x.dtype).diag_embed()

    def dimension(self, theta: Tensor) -> Tensor:
        return (theta != 0).flatten(-self.ndim).sum(-1)

    def extra_repr(self) -> str:
        if self.base_weights is None:
            return "" if self.ndim == 1 else f"ndim={self.ndim}"
        learned = ", learn_weights=True" if self.log_factor is not None else ""
        return f"weights of shape {tuple(self.base_weights.shape)}{learned}"
