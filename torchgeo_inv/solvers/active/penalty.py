"""The ℓ1 and group norms in one form, with a weight and a group for each coordinate."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map
from torchgeo_inv.norms import L1, Blocks, Norm
from torchgeo_inv.programs import Program

_DEPENDENT = 1e-5
"""A unit column that stands out of the span of the others by less has no reliable coefficient."""


class Penalty(NamedTuple):
    """Σ weight·‖θ_g‖₂ over groups of the last axis.

    Attributes:
        weights: For each coordinate, the weight of its group.
        labels: For each coordinate, a number below the axis' length that its group alone has. None
            if each coordinate is a group.
    """

    weights: Tensor
    labels: Tensor | None

    @staticmethod
    def fits(norm: Norm) -> bool:
        """Whether `norm` has this form."""
        return isinstance(norm, L1 | Blocks)

    @classmethod
    def of(cls, program: Program) -> Penalty:
        """The norm of `program`, with fields of shape `(p,)`."""
        return cls.of_norm(program.norm, program.shape, program.b)

    @classmethod
    def of_norm(cls, norm: Norm, shape: tuple[int, ...], like: Tensor) -> Penalty:
        """`norm` on a θ of that `shape`."""
        if isinstance(norm, L1):
            return cls(norm.weights_like(like).expand(shape).flatten(), None)
        assert isinstance(norm, Blocks)
        labels = norm.labels.to(like.device)
        return cls(norm.weights.to(like)[labels], labels)

    def on(self, index: Tensor) -> Penalty:
        """The penalty on the coordinates `index`, `(..., k)`."""
        if self.labels is None:
            return Penalty(_gather(self.weights, index), None)
        labels = _gather(self.labels, index)
        places = torch.arange(index.shape[-1], device=index.device).expand_as(index)
        slots = index.new_empty((*index.shape[:-1], self.labels.shape[-1]))
        return Penalty(
            _gather(self.weights, index), slots.scatter_(-1, labels, places).gather(-1, labels)
        )

    def totals(self, v: Tensor) -> Tensor:
        """For each coordinate, the sum of `v` over its group."""
        if self.labels is None:
            return v
        labels = self.labels.expand_as(v)
        return torch.zeros_like(v).scatter_add_(-1, labels, v).gather(-1, labels)

    def lengths(self, v: Tensor) -> Tensor:
        """For each coordinate, the length of `v` on its group."""
        return v.abs() if self.labels is None else self.totals(v.square()).sqrt_()

    def directions(self, v: Tensor, lengths: Tensor) -> Tensor:
        """`v` over its `lengths`, and zero where they are."""
        return v.sign() if self.labels is None else (v / lengths).nan_to_num_(0, 0, 0)

    def prox(self, like: Tensor) -> Map:
        """The map that shortens each group by its weight, for vectors like `like`."""
        high, low = self.weights, -self.weights
        if self.labels is None:
            return lambda v: v - v.clamp(low, high)
        zeros, labels = torch.zeros_like(like), self.labels.expand_as(like)

        def shorten(v: Tensor) -> Tensor:
            inverse = zeros.scatter_add(-1, labels, v * v).gather(-1, labels).rsqrt_()
            return v.addcmul(v, inverse.mul_(high).nan_to_num_(1.0).clamp_(max=1), value=-1)

        return shorten

    def factorise(self, block: Tensor, lengths: Tensor, directions: Tensor) -> Tensor:
        """The Cholesky factor of the objective's Hessian on a support; NaN if it is singular.

        Args:
            block: G there, `(..., k, k)`, with a diagonal near 1. It is overwritten.
            lengths: Of θ's groups, `(..., k)`. Where one is zero, solutions are too, to 1e-60.
            directions: θ over those lengths.
        """
        diagonal = block.diagonal(dim1=-2, dim2=-1)
        if self.labels is not None:
            bend = (self.weights / lengths).nan_to_num_(0, 0, 0)
            along = directions.unsqueeze(-2) * (
                self.labels.unsqueeze(-1) == self.labels.unsqueeze(-2)
            )
            block.addcmul_((bend * directions).unsqueeze(-1), along, value=-1)
            diagonal += bend
        diagonal.masked_fill_(lengths.logical_not(), 1e60)
        factor, failed = torch.linalg.cholesky_ex(block)
        pivots = factor.diagonal(dim1=-2, dim2=-1)
        pivots.masked_fill_((pivots < _DEPENDENT).logical_or_(failed.unsqueeze(-1)), torch.nan)
        return factor

    def balance(self, diagonal: Tensor) -> Tensor:
        """A scale for each group, under which the `diagonal` of G has mean 1 on it."""
        if self.labels is not None:
            diagonal = self.totals(diagonal) / self.totals(torch.ones_like(diagonal))
        return diagonal.rsqrt().nan_to_num_(posinf=1.0)


def _gather(values: Tensor, index: Tensor) -> Tensor:
    return values.expand(*index.shape[:-1], -1).gather(-1, index)
