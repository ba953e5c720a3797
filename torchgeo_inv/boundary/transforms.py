"""`torch.func` transforms, for code that branches on values and so cannot be traced through.

The whole call becomes one operation. Under `vmap` it takes the mapped axis as a batch axis, or else
loops over it. Its derivative is another such operation, which runs the call again under autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.boundary.trees import map_tensors, tensors_of, with_tensors
from torchgeo_inv.implicit import transforming


class RaggedError(RuntimeError):
    """The items that `vmap` loops over have taken routes whose results do not stack."""


@dataclass(frozen=True)
class _Call:
    """A function from tensors to tensors.

    Attributes:
        run: The function.
        events: For each input, how many of its last axes are not batch axes. None for one that
            takes no batch axes.
        like: For a gradient, the input whose shape each output has. Otherwise every output has
            all batch axes.
    """

    run: Callable[..., Sequence[Tensor]]
    events: tuple[int | None, ...]
    like: tuple[int, ...] | None = None

    def rank(self, tensors: Sequence[Tensor], dims: Sequence[int | None]) -> int:
        """The number of batch axes, apart from one that is being mapped."""
        each = zip(tensors, dims, self.events, strict=True)
        return max((t.ndim - (d is not None) - e for t, d, e in each if e is not None), default=0)

    def gradient(
        self, wanted: tuple[int, ...], inputs: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> _Call:
        """From the inputs and the outputs' gradients to the gradients of the `wanted` inputs."""
        count, rank = len(inputs), self.rank(inputs, [None] * len(inputs))

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            nested = torch.is_grad_enabled()
            with torch.enable_grad():
                # A view gives each input a gradient of its own, even if it is passed twice.
                leaves = [
                    t.view_as(t) if nested and t.requires_grad else t.detach()
                    for t in tensors[:count]
                ]
                sources = [leaves[i].requires_grad_() for i in wanted]
                pairs = zip(self.run(*leaves), tensors[count:], strict=True)
                total = sum((out * grad).sum() for out, grad in pairs if out.requires_grad)
            if not isinstance(total, Tensor):
                return [torch.zeros_like(source) for source in sources]
            return torch.autograd.grad(total, sources, create_graph=nested, materialize_grads=True)

        if self.like is None:
            own = tuple(grad.ndim - rank for grad in grads)
            return _Call(run, self.events + own, wanted)
        return _Call(run, self.events + tuple(self.events[i] for i in self.like), wanted)


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach().clone() for output in call.run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        wanted = tuple(i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        results = _apply(ctx.call.gradient(wanted, inputs, grads), *inputs, *grads)
        return None, *map(dict(zip(wanted, results, strict=True)).get, range(len(inputs)))

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], call: _Call, *tensors: Tensor) -> Any:
        dims, size = dims[1:], info.batch_size
        # An input whose gradient is wanted gets one for each item, even if the items share it.
        mapped = [i for i, dim in enumerate(dims) if dim is not None or i in (call.like or ())]
        rank, moved = call.rank(tensors, dims), list(tensors)
        for i in mapped:
            dim = dims[i]
            moved[i] = (
                moved[i].expand(size, *moved[i].shape) if dim is None else moved[i].movedim(dim, 0)
            )
        if any(call.events[i] is None for i in mapped):
            items = [[t[k] if i in mapped else t for i, t in enumerate(moved)] for k in range(size)]
            each = [_apply(call, *item) for item in items]
            if len({tuple(output.shape for output in own) for own in each}) > 1:
                raise RaggedError("the items of vmap have results of different shapes")
            outputs = tuple(map(torch.stack, zip(*each, strict=True)))
            return outputs, (0,) * len(outputs)
        aligned = list(moved)
        for i in mapped:
            missing = 1 + rank + (call.events[i] or 0) - moved[i].ndim
            aligned[i] = moved[i][:, *[None] * missing]
        outputs = _apply(call, *aligned)
        if call.like is not None:
            outputs = tuple(
                out.reshape_as(moved[i]) for out, i in zip(outputs, call.like, strict=True)
            )
        return outputs, (0,) * len(outputs)


def _apply(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
    # Below the last transform, ordinary autograd can follow the call itself.
    return _Opaque.apply(call, *tensors) if transforming() else tuple(call.run(*tensors))


def as_one_operation[T](function: Callable[[T], Any], tree: T, events: dict[int, int]) -> Any:
    """`function` of `tree`. `events` holds `_Call.events` by the `id` of the batchable tensors."""
    inputs, results = tensors_of(tree), list[Any]()
    live, recording = [_asks(tensor) for tensor in inputs], torch.is_grad_enabled()

    def run(*tensors: Tensor) -> list[Tensor]:
        # A value may depend on whether it is being trained, and must not differ between runs.
        flagged = zip(tensors, live, strict=True)
        leaves = [
            t.detach().requires_grad_() if on and not t.requires_grad else t for t, on in flagged
        ]
        with torch.set_grad_enabled(recording):
            result = function(with_tensors(tree, leaves))
        if not results:
            # Only its form is kept: its tensors would hold their graph alive.
            results.append(map_tensors(Tensor.detach, result))
        return tensors_of(result)

    outputs = _apply(_Call(run, tuple(events.get(id(tensor)) for tensor in inputs)), *inputs)
    return with_tensors(results[0], outputs)


def _asks(tensor: Tensor) -> bool:
    """Whether any transform, or autograd below them, wants the gradient in `tensor`."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor.requires_grad or (inner is not tensor and _asks(inner))


def elementwise(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """A `function` of tensors that broadcast, which torch cannot see into. It has no gradient."""
    call = _Call(lambda *values: [function(*values)], (0,) * len(tensors))
    return _apply(call, *(tensor.detach() for tensor in tensors))[0]
