"""Implicit differentiation: from an optimality equation to the gradient of its root.

At a root θ of F(θ, data) = 0, dθ = −(∂F/∂θ)⁻¹ dF. A solver evaluates F at its answer under
autograd, and says how to solve with the transposed matrix. Autograd takes it from F to the data.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Pullback = Callable[[Tensor], Tensor]


def attach(theta: Tensor, residual: Tensor, pullback: Pullback) -> Tensor:
    """`theta` with the gradient that `pullback` maps to a gradient of `residual`."""
    attached: Tensor = _Root.apply(residual, theta, pullback)
    return attached


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(residual: Tensor, theta: Tensor, pullback: Pullback) -> Tensor:
        return theta.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.pullback = inputs[2]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        with torch.no_grad():
            result = ctx.pullback(grads[0])
        if torch.is_grad_enabled():
            result = _FirstOrder.apply(result, grads[0], *ctx.saved_tensors)
        return result, None, None


class _FirstOrder(torch.autograd.Function):
    """Refuses a second derivative, which would miss how θ and ∂F/∂θ move with the data."""

    @staticmethod
    def forward(result: Tensor, grad: Tensor, residual: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing to save."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("second derivatives of an implicit solver are not offered")
