"""Norms with a tensor that can be fixed, trained, or come from another network."""

from typing import Any

import torch
from torch import Tensor, nn

from torchgeo_inv.norms.base import Norm
from torchgeo_inv.validation import Values, nonnegative


def hold(module: nn.Module, name: str, value: Tensor | None) -> None:
    """Register `value` on `module`: as a parameter if it is one, and otherwise as a buffer."""
    if isinstance(value, nn.Parameter):
        module.register_parameter(name, value)
    else:
        # A copy, so that loading a state never writes into the caller's array.
        module.register_buffer(
            name, value if value is None or value.requires_grad else value.clone()
        )


class Weighted(Norm):
    """A norm with weights ≥ 0: `base_weights`, times exp(`log_factor`) if they are learned.

    `axis_labels` holds those that pandas gave to θ's axes, for the front doors to check.
    """

    base_weights: Tensor | None
    axis_labels: tuple[tuple[Any, ...], ...] = ()
    _built_positive = False

    def __init__(self, weights: Values | None, learn_weights: bool) -> None:
        super().__init__()
        hold(self, "base_weights", None if weights is None else nonnegative(weights, "weights"))
        self._built_positive = self.base_weights is None or bool(self.base_weights.all())
        self.log_factor = None
        if learn_weights:
            if self.base_weights is None:
                raise ValueError("learn_weights needs starting weights, such as torch.ones(p)")
            self.log_factor = nn.Parameter(torch.zeros_like(self.base_weights))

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

    def penalises_all(self, weights: Tensor) -> bool:
        """Whether no weight is zero. A compiled graph takes that from the weights first given."""
        if torch.compiler.is_compiling() and self._built_positive:
            torch._assert_async(weights.all(), "a compiled layer's weights must not become zero")
            return True
        return bool(weights.all())

    @staticmethod
    def positive(weights: Tensor) -> Tensor:
        """`weights` with a stand-in for zeros, whose columns projection leaves zero anyway."""
        return weights.where(weights > 0, weights.detach().amax().where(weights.any(), 1.0))

    def check(self, shape: torch.Size) -> None:
        if self.weights is not None:
            nonnegative(self.weights, "weights")
