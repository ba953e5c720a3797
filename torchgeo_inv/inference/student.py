"""Student's t law, which torch lacks. Degrees of freedom carry no gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.boundary import elementwise


def on_host(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    """A SciPy special function of tensors, without gradient."""

    def evaluate(*tensors: Tensor) -> Tensor:
        return tensors[0].new_tensor(function(*(tensor.cpu().numpy() for tensor in tensors)))

    return elementwise(evaluate, *arguments)


def critical_value(alpha: float, dof: Tensor) -> Tensor:
    """The value that |t| exceeds with probability `alpha`."""
    from scipy.special import stdtrit

    return -on_host(stdtrit, dof, dof.new_tensor(alpha / 2))


def matched(critical: Tensor, dof: Tensor, other: Tensor) -> Tensor:
    """The value with the same tail under `other` degrees of freedom as `critical` under `dof`."""
    from scipy.special import stdtr, stdtrit

    moved = -on_host(stdtrit, other, on_host(stdtr, dof, -critical))
    if torch.is_grad_enabled():
        # The tails move together, so the slope is the ratio of the densities.
        slope = _density(critical.detach(), dof) / _density(moved, other).clamp(min=1e-300)
        moved = moved + slope * (critical - critical.detach())
    return critical.where(other == dof, moved)


def two_sided(statistic: Tensor, dof: Tensor) -> Tensor:
    """P(|t| > |statistic|), taken from the tail so that it does not round to zero."""
    from scipy.special import stdtr

    size = statistic.abs()
    tail = 2 * on_host(stdtr, dof, -size)
    if not torch.is_grad_enabled():
        return tail
    size = size.clamp(max=1e150)
    return tail - 2 * _density(size.detach(), dof) * (size - size.detach())


def _density(value: Tensor, dof: Tensor) -> Tensor:
    dof = dof.detach()
    constant = ((dof + 1) / 2).lgamma() - (dof / 2).lgamma() - (dof * math.pi).log() / 2
    return (constant - (dof + 1) / 2 * (value.square() / dof).log1p()).exp()
