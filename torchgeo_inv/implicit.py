"""Values that are computed without autograd, and given their derivative afterwards.

At a root θ of F(θ, data) = 0, dθ = −(∂F/∂θ)⁻¹ dF. A solver evaluates F at its answer under
autograd, and says how to solve with the transposed matrix. Autograd takes it from F to the data.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]
Pullback = Callable[[Tensor], Sequence[Tensor]]


def tracked(*tensors: Tensor) -> bool:
    """Whether autograd is recording what is done with any of `tensors`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def attach(value: Tensor, inputs: Sequence[Tensor], pullback: Pullback) -> Tensor:
    """`value` as a function of `inputs`, to whose gradients `pullback` maps its own."""
    return _Attach.apply(value, pullback, *inputs)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(value: Tensor, pullback: Pullback, *inputs: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pullback = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            results = ctx.pullback(grads[0])
        if torch.is_grad_enabled():
            results = [_FirstOrder.apply(r, grads[0], *ctx.saved_tensors) for r in results]
        return None, None, *results


class _FirstOrder(torch.autograd.Function):
    """Refuses a second derivative, which would miss how the pullback moves with the inputs."""

    @staticmethod
    def forward(result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing to save."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError(
            "second derivatives are not offered through implicit solvers and spectral maps"
        )
