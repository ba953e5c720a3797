"""The ℓ1 norm: sparse parameters."""

import torch
from torch import Tensor, nn

from torchgeo_inv.norms.base import Lift, Norm
from torchgeo_inv.validation import Values, nonnegative


class L1(Norm):
    """Sparsity: R(θ) = Σ wⱼ|θⱼ|, with dual R°(v) = max |vⱼ|/wⱼ.

    Args:
        weights: The wⱼ ≥ 0, shaped like θ; all 1 by default. A zero leaves its coordinate
            unpenalised. Gradients reach a tensor or parameter that asks for them.
        ndim: The number of axes of θ. By default that of `weights`, or 1.
        learn_weights: Hold the weights as the parameter `log_factor`, a factor on each in log
            space, so that training keeps them positive and keeps zeros at zero.

    Example:
        >>> float(gi.L1([1.0, 2.0, 0.0])(torch.tensor([1.0, -1.0, 5.0])))
        3.0
    """

    rescalable = True
    base_weights: Tensor | None

    def __init__(
        self, weights: Values | None = None, *, ndim: int | None = None, learn_weights: bool = False
    ) -> None:
        super().__init__()
        given = None if weights is None else nonnegative(weights, "weights")
        self.ndim = (1 if given is None else given.ndim) if ndim is None else ndim
        if given is not None and not 1 <= given.ndim == self.ndim:
            raise ValueError(
                f"weights must be shaped like θ, with one entry a coordinate and "
                f"ndim={max(self.ndim, 1)} axes, but have shape {tuple(given.shape)}"
            )
        if self.ndim < 1:
            raise ValueError(f"ndim must be at least 1, but is {ndim}")
        if isinstance(given, nn.Parameter):
            self.base_weights = given
        else:
            # A copy, so that loading a state never writes into the caller's array.
            copy = given if given is None or given.requires_grad else given.clone()
            self.register_buffer("base_weights", copy)
        self.log_factor = None
        if learn_weights:
            if given is None:
                raise ValueError("learn_weights needs starting weights, such as torch.ones(p)")
            self.log_factor = nn.Parameter(torch.zeros_like(given))

    @property
    def weights(self) -> Tensor | None:
        """The current weights, or None if all are 1."""
        if self.base_weights is None or self.log_factor is None:
            return self.base_weights
        return self.base_weights * self.log_factor.exp()

    def weights_like(self, v: Tensor) -> Tensor:
        """The weights, or a scalar 1, in the dtype and on the device of `v`."""
        weights = self.weights
        return v.new_ones(()) if weights is None else weights.to(v)

    def forward(self, theta: Tensor) -> Tensor:
        return (theta.abs() * self.weights_like(theta)).flatten(-self.ndim).sum(-1)

    def dual(self, v: Tensor) -> Tensor:
        size = v.abs()
        if self.base_weights is not None:
            size = size / self.weights_like(v).where(size > 0, 1.0)
        return size.flatten(-self.ndim).amax(-1)

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        bound = radius.reshape(*radius.shape, *[1] * self.ndim) * self.weights_like(v)
        return v.clamp(-bound, bound)

    def check(self, shape: torch.Size) -> None:
        weights = self.weights
        if weights is None:
            return
        if weights.shape != shape:
            raise ValueError(
                f"weights have shape {tuple(weights.shape)}, but X gives θ the shape {tuple(shape)}"
            )
        nonnegative(weights, "weights")

    def lift(self, shape: torch.Size) -> Lift:
        weights = self.weights
        if weights is None or weights.all():
            return Lift(self)
        free = weights == 0
        # Projection leaves the free columns zero, so any positive weight serves for them.
        return Lift(L1(weights.masked_fill(free, 1.0)), free=free.flatten().nonzero()[:, 0])

    def extra_repr(self) -> str:
        if self.base_weights is None:
            return "" if self.ndim == 1 else f"ndim={self.ndim}"
        learned = ", learn_weights=True" if self.log_factor is not None else ""
        return f"weights of shape {tuple(self.base_weights.shape)}{learned}"
