"""The contract of a design: a linear map from parameters to measurements."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.devices import room

type Items = tuple[Tensor, ...]
"""Some items of a batch: for each batch axis, their `(b,)` coordinates on it."""

WORKSPACE = 2**22
"""Entries of a temporary array above which work is done in pieces."""

_STRIP = 96


class Operator(ABC):
    """A batch of linear maps X from parameters of shape `shape` to `n` measurements.

    A subclass writes `matvec` and `rmatvec` on flattened parameters. Leading axes broadcast
    against `batch_shape`, and a product has the dtype of the vector it was given.

    Attributes:
        n: The number of measurements.
        shape: The shape of one parameter θ.
        batch_shape: The batch axes of the map itself; empty for a shared design.
        dtype: The precision of the products. None if they are exact in any dtype.
        given_dtype: The dtype in which the user gave it, if it has one.
        responses: m, if the measurements are the rows of an `(n/m, m)` response matrix.
        device: Where the map's tensors live. None if it follows its argument.
        stored: Whether the entries are held in an array, so that factorising them is in scale.
        matrix_free: Whether reading a column costs a whole product.
        sparse: Whether so few entries are stored that `block` is quicker than its `columns`.
        reading: What reading an entry costs, in multiplications.
        sharded: Whether the rows are spread over processes, none of which may hold them all.
        diagonal: Whether XᵀWX is diagonal for every diagonal W.
        summarised: Whether `normal` costs little beside a few `block`s.
    """

    n: int
    shape: torch.Size
    batch_shape: torch.Size = torch.Size()
    dtype: torch.dtype | None = None
    given_dtype: torch.dtype | None = None
    responses: int = 1
    device: torch.device | None = None
    stored: bool = False
    matrix_free: bool = False
    sparse: bool = False
    reading: int = 64
    sharded: bool = False
    diagonal: bool = False
    summarised: bool = False

    @abstractmethod
    def matvec(self, theta: Tensor) -> Tensor:
        """Xθ, from `(..., p)` to `(..., n)`."""

    @abstractmethod
    def rmatvec(self, residual: Tensor) -> Tensor:
        """Xᵀr, from `(..., n)` to `(..., p)`."""

    @property
    def p(self) -> int:
        """The number of entries of θ."""
        return self.shape.numel()

    @property
    def eps(self) -> float:
        """The rounding error of the products."""
        return torch.finfo(self.dtype or torch.float64).eps

    def __call__(self, theta: Tensor) -> Tensor:
        """Xθ, from `(..., *shape)` to `(..., n)`."""
        return self.matvec(theta.flatten(-len(self.shape)))

    def adjoint(self, residual: Tensor) -> Tensor:
        """Xᵀr, from `(..., n)` to `(..., *shape)`."""
        return self.rmatvec(residual).unflatten(-1, self.shape)

    def prepared(self, like: Tensor) -> Operator:
        """The operator, checked and made ready for one call on data like `like`."""
        return self

    def centred(self, m: int) -> tuple[Operator, Tensor | float]:
        """The design less each column's mean in each of m responses, if its entries are at hand.

        Centring in the products alone would lose the digits of a column with a large mean. The
        second value is the size of what was taken off, `(p,)`.
        """
        return self, 0.0

    def copied_rows(self, index: Tensor) -> Operator | None:
        """A copy of the rows `index`, `(*batch, k)`, if they are at hand."""
        return None

    def dense(self, like: Tensor) -> Tensor:
        """The matrices, `(*batch_shape, n, p)`, with the dtype and device of `like`."""
        if self.sharded:
            raise ValueError("X is sharded, but this solver or method reads it whole")
        size = min(self.n, self.p)
        units = identity(size, like).view(size, *[1] * len(self.batch_shape), size)
        if size == self.n:
            return self.rmatvec(units).movedim(0, -2)
        return self.matvec(units).movedim(0, -1)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        """Columns `index`, `(b, k)`, of the maps of `items`, as a new `(b, k, n)` in float64.

        The default multiplies unit vectors. A subclass that stores its columns reads them.
        """
        own = locate(items, self.batch_shape)
        row = torch.arange(len(index), device=index.device)
        columns = index.new_empty((*index.shape, self.n), dtype=torch.float64)
        step = max(1, room(WORKSPACE // 16, index) // (len(index) * max(self.p, self.n)))
        for first in range(0, index.shape[1], step):
            part = index[:, first : first + step]
            units = columns.new_zeros((*part.T.shape, self.p)).scatter_(-1, part.T[..., None], 1.0)
            # Each unit vector meets every map of the batch; keep its own item's.
            images = self.matvec(units.view(*part.T.shape, *[1] * len(own), self.p))
            columns[:, first : first + step] = images.movedim(0, -2)[row, *own]
        return columns

    def block(self, index: Tensor, items: Items) -> Tensor:
        """The inner products of those `columns` with one another, `(b, k, k)`."""
        return inner_products(self.columns(index, items))

    def normal(self, like: Tensor) -> Tensor | None:
        """A new XᵀX, `(*batch_shape, p, p)`, without gradient, if there is a shortcut to it."""
        return None

    def squares(self, weights: Tensor) -> Tensor:
        """Σᵢ weightsᵢ Xᵢⱼ², from `(..., n)` to `(..., p)`. The default takes min(n, p) products."""
        places = torch.arange(min(self.n, self.p), device=weights.device)
        total, parts = weights.new_zeros(()), []
        for part in places.split(max(1, room(WORKSPACE // 4, places) // max(self.n, self.p))):
            units = (part[:, None] == places).to(weights.dtype)[:, *[None] * len(self.batch_shape)]
            if self.p < self.n:
                parts.append(apply(self.matvec(units).square().movedim(0, -2), weights))
            else:
                block = self.rmatvec(units).square()
                total = total + torch.einsum("...i,i...j->...j", weights[..., part], block)
        return torch.cat(parts, -1) if parts else total


def broadcast(**shapes: torch.Size) -> torch.Size:
    """Batch shapes broadcast together, or an error that names their arguments."""
    if not any(shapes.values()):
        return torch.Size()
    if torch.compiler.is_compiling():
        return torch.broadcast_shapes(*shapes.values())
    try:
        return torch.Size(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        listed = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"the batch shapes of {listed} do not broadcast") from None


def locate(items: Items, batch_shape: torch.Size) -> Items:
    """The coordinates of `items` in a tensor whose batch axes broadcast to theirs."""
    trailing = items[len(items) - len(batch_shape) :]
    return tuple(i if size > 1 else i * 0 for i, size in zip(trailing, batch_shape, strict=True))


def pick(tensor: Tensor, items: Items, ndim: int) -> Tensor:
    """The slices of `tensor`, `(*batch, *event)` with `ndim` event axes, that `items` use."""
    own = locate(items, tensor.shape[: tensor.ndim - ndim])
    return tensor[own] if own else tensor[None]


def apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    """`(*designs, k, n)` times `(..., n)`, with no copy of the matrices along the batch."""
    return torch.einsum("...n,...kn->...k", vectors, matrices)


def inner_products(rows: Tensor) -> Tensor:
    """`rows` times their transpose. Without autograd, a large product takes just one triangle."""
    k, n = rows.shape[-2:]
    if k < 2 * room(_STRIP, rows) or k * k * n < 2**25 or torch.is_grad_enabled():
        return rows @ rows.mT
    result = rows.new_empty((rows.shape[:-2].numel(), k, k))
    for strip in lower_products(rows.reshape(-1, k, n), result):
        result[:, strip, strip.stop :] = result[:, strip.stop :, strip].mT
    return result.view(*rows.shape[:-1], k)


def lower_products(rows: Tensor, out: Tensor) -> list[slice]:
    """Write the lower triangle of `rows`, `(b, k, n)`, times their transpose, in these strips."""
    k = rows.shape[1]
    width = max(room(_STRIP, rows), -(-k // 8))
    strips = [slice(first, first + width) for first in range(0, k, width)]
    for strip in strips:
        out[:, strip.start :, strip].baddbmm_(rows[:, strip.start :], rows[:, strip].mT, beta=0)
    return strips


def identity(size: int, like: Tensor) -> Tensor:
    """The identity matrix with the dtype and device of `like`."""
    return torch.eye(size, dtype=like.dtype, device=like.device)
