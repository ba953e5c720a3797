"""Copies that later changes to a user's tensors do not reach."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


def snapshot[T](value: T) -> T:
    """A deep copy. A tensor may be a network's output, which `deepcopy` alone refuses."""
    with _Detaching():
        return copy.deepcopy(value)


class _Detaching(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})
