"""The tensors inside modules, operators and results."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchgeo_inv.operators import Operator


def map_tensors[T](change: Callable[[Tensor], Tensor], tree: T) -> T:
    """A copy of `tree` with each tensor changed. It enters modules and our own objects."""
    node: Any = tree
    inner = partial(map_tensors, change)
    if isinstance(node, Tensor):
        # torch.func cannot take a compressed sparse tensor, but passes one that it never sees.
        if node.requires_grad or node.layout in (torch.strided, torch.sparse_coo):
            node = change(node)
    elif type(node) in (tuple, list):
        node = type(node)(map(inner, node))
    elif type(node) is dict:
        node = {key: inner(value) for key, value in node.items()}
    elif isinstance(node, nn.Module | Operator) or type(node).__module__.startswith(
        "torchgeo_inv."
    ):
        # A parametrized module refuses `copy.copy`.
        node = object.__new__(type(node))
        vars(node).update(inner(vars(tree)))
    return node


def tensors_of(tree: object) -> list[Tensor]:
    """The tensors that `map_tensors` reaches, in its order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def with_tensors[T](tree: T, tensors: Iterable[Tensor]) -> T:
    """A copy of `tree` that holds `tensors` in place of its own."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), tree)
