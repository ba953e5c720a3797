"""Columns that are alike, found from a few random products."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.operators.base import Operator
from torchgeo_inv.randomness import gaussian

_SAME = 1e-10


def originals(design: Operator, like: Tensor) -> Tensor:
    """Which columns repeat no earlier one, up to its sign, `(*batch, p)`."""
    probes = gaussian((3, *[1] * len(design.batch_shape), design.n), like)
    return first_copies(design.rmatvec(probes)) == torch.arange(design.p, device=like.device)


def first_copies(products: Tensor) -> Tensor:
    """For each column, the first that equals it up to its sign, `(*batch, p)`.

    `products`, `(k, *batch, p)`, are those of the columns with a few random vectors.
    """
    marks = products.detach().abs()
    sizes, order = marks.sum(0).sort()
    gaps = marks.take_along_dim(order[None], -1).diff().abs().amax(0)
    group = pad(gaps > _SAME * sizes[..., 1:], (1, 0)).cumsum(-1)
    first = order.scatter_reduce(-1, group, order, "amin", include_self=False).gather(-1, group)
    return first.scatter(-1, order, first)
