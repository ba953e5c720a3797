"""The way into a layer's method."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import torch
from torch import Tensor

from torchgeo_inv.boundary.transforms import RaggedError, as_one_operation
from torchgeo_inv.boundary.trees import map_tensors, tensors_of
from torchgeo_inv.implicit import transforming
from torchgeo_inv.operators import BlockDesign, Operator, Sharded, SharedDesign
from torchgeo_inv.precision import autocasting, full_precision
from torchgeo_inv.validation import real_tensor

type Batchable = list[tuple[Any, int]]
"""All that has batch axes in a call, each with its number of other axes."""


def entry_point[Method: Callable[..., Any]](
    batchable: Callable[..., Batchable] | None = None,
    traceable: Callable[..., bool] | None = None,
    stackable: Callable[[Any], Any] | None = None,
) -> Callable[[Method], Method]:
    """Make a layer's method fit for autocast, TF32, `torch.func` and `torch.compile`.

    Args:
        batchable: From the method's arguments to what `vmap` need not loop over.
        traceable: From them to whether the call is free of branches on values. If not,
            `torch.compile` leaves it out of its graphs.
        stackable: From a result to a part of it whose shapes do not depend on the data's values,
            for `vmap` to take where the whole results do not stack.
    """
    return partial(_wrap, batchable=batchable, traceable=traceable, stackable=stackable)


def _wrap[Method: Callable[..., Any]](
    method: Method,
    batchable: Callable[..., Batchable] | None,
    traceable: Callable[..., bool] | None,
    stackable: Callable[[Any], Any] | None,
) -> Method:
    def run(call: tuple[Any, tuple[Any, ...], dict[str, Any]]) -> Any:
        layer, args, kwargs = call
        with full_precision():
            result = method(layer, *args, **kwargs)
        X = _design(args, kwargs)
        if not isinstance(X, Sharded):
            return result
        agreed = iter(X.agreed(*(value for value in tensors_of(result) if value.requires_grad)))
        return map_tensors(lambda value: next(agreed) if value.requires_grad else value, result)

    def eager(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.autograd.forward_ad._current_level >= 0:
            raise NotImplementedError("forward-mode derivatives are not offered: use reverse mode")
        y = args[1] if len(args) > 1 else kwargs.get("y", kwargs.get("Y", 0.0))
        if not transforming() or _hides_gradients(_design(args, kwargs), y):
            return run((layer, args, kwargs))
        listed = [] if batchable is None else batchable(layer, *args, **kwargs)
        events = {id(value): axes for value, axes in listed}
        try:
            return as_one_operation(run, (layer, args, kwargs), events)
        except RaggedError:
            if stackable is None:
                raise
        return as_one_operation(lambda call: stackable(run(call)), (layer, args, kwargs), events)

    @wraps(method)
    def entered(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if autocasting():
            args, kwargs = map_tensors(_widen, (args, kwargs))
        if not torch.compiler.is_compiling():
            return eager(layer, args, kwargs)
        if traceable is not None and traceable(layer, *args, **kwargs) and not autocasting():
            return method(layer, *args, **kwargs)
        return torch.compiler.disable(eager)(layer, args, kwargs)

    return cast(Method, entered)


def _design(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("X")


def _widen(tensor: Tensor) -> Tensor:
    """As autocast does for its own delicate operations."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _hides_gradients(X: Any, y: Any) -> bool:
    """Whether X is given by functions that close over tensors being differentiated."""
    if isinstance(X, SharedDesign | BlockDesign):
        parts = [X.X] if isinstance(X, SharedDesign) else X.given
        return any(_hides_gradients(part, y) for part in parts)
    if not isinstance(X, Operator) or isinstance(X, Sharded):
        return False
    y = real_tensor(y, "y")
    zero = y.new_zeros(X.p, dtype=y.dtype if y.is_floating_point() else torch.float64)
    return map_tensors(Tensor.detach, X).matvec(zero).requires_grad
