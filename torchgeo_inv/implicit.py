"""Values that are computed without autograd, and given their derivative afterwards.

At a root θ of F(θ, data) = 0, dθ = −(∂F/∂θ)⁻¹ dF. A solver evaluates F at its answer under
autograd, and says how to solve with the transposed matrix. Autograd takes it from F to the data.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.precision import full_precision

type Map = Callable[[Tensor], Tensor]
type Pullback = Callable[[Tensor], Sequence[Tensor]]


def tracked(*tensors: Tensor) -> bool:
    """Whether autograd is recording what is done with any of `tensors`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def transforming() -> bool:
    """Whether the call is inside a `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def unrecorded() -> AbstractContextManager[Any]:
    """Inference mode, which makes small operations quicker, unless a transform rules it out.

    Its tensors cannot enter a later graph, so call nothing in it that may keep one, such as a
    user's operator or norm.
    """
    return torch.no_grad() if transforming() else torch.inference_mode()


def linearise(function: Map, point: Tensor) -> tuple[Tensor, Map]:
    """`function` at `point`, and its transposed Jacobian there, whether or not autograd is on.

    The Jacobian takes one vector or a stack of them.
    """
    hookable = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    if transforming() or not hookable or torch.is_inference_mode_enabled():
        value, pullback, *_ = torch.func.vjp(function, point)
        stacked = torch.func.vmap(pullback)
        return value, lambda v: (stacked if v.ndim > value.ndim else pullback)(v)[0]
    # torch.func takes a second to load, and fails under checkpointing, whose hooks these override.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
        leaf = point.detach().requires_grad_()
        image = function(leaf)

    def transposed(v: Tensor) -> Tensor:
        options = {"create_graph": torch.is_grad_enabled(), "is_grads_batched": v.ndim > image.ndim}
        return torch.autograd.grad(image, leaf, v, retain_graph=True, **options)[0]

    return image.detach(), transposed


def attach(
    value: Tensor, inputs: Sequence[Tensor], pullback: Pullback, *, vectorised: bool = False
) -> Tensor:
    """`value` as a function of `inputs`, to whose gradients `pullback` maps its own.

    Unless it is `vectorised`, it is looped over the rows of `is_grads_batched`, so it may branch.
    """
    return _Attach.apply(value, pullback if vectorised else partial(_by_rows, pullback), *inputs)


def _by_rows(pullback: Pullback, grad: Tensor) -> Sequence[Tensor]:
    if not torch._C._functorch.is_legacy_batchedtensor(grad):
        return pullback(grad)
    rows = zip(*map(pullback, torch._remove_batch_dim(grad, 1, 1, 0)), strict=True)
    return [torch._add_batch_dim(torch.stack(row), 0, 1) for row in rows]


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
        with torch.no_grad(), full_precision():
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
