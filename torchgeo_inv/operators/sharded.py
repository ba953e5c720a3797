"""A design whose rows are spread over the ranks of a process group.

Every rank runs the same solver on the same vectors, and only the products with X are shared out.
So a tensor is either local to a rank, or replicated: equal on all ranks, as is its gradient.
"""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from torchgeo_inv.implicit import attach, tracked
from torchgeo_inv.operators.base import Items, Operator
from torchgeo_inv.operators.convert import Design, as_operator
from torchgeo_inv.operators.dense import Dense


class Sharded(Operator):
    """This rank's rows of a design. The ranks' rows, in rank order, make up the whole.

    Every rank calls the layer with its own rows of X and y, and gets the estimate of the whole
    data. All must then call `backward`, which gives the gradient of the mean of their losses.

    Args:
        X: This rank's rows, `(*batch, rows, *shape)`, sparse, or an operator.
        group: A `torch.distributed` process group. By default that of all ranks.
        ndim: The number of axes of θ.
    """

    def __init__(self, X: Design, group: Any = None, *, ndim: int = 1) -> None:
        self.X, self.group, self.ndim = X, group, ndim

    def prepared(self, like: Tensor) -> Shards:
        # A rank that raised alone would leave the others waiting for it.
        local, fault = None, None
        try:
            local = as_operator(self.X, self.ndim, like)
            if like.ndim and local.n not in like.shape[-2 if like.shape[-1] == 1 else -1 :]:
                raise ValueError(f"X has {local.n} rows, but y has shape {tuple(like.shape)}")
        except (TypeError, ValueError) as error:
            fault = str(error)
        own = (fault, 0, None) if local is None else (fault, local.n, _layout(local, like))
        reports: list[Any] = [None] * distributed.get_world_size(self.group)
        distributed.all_gather_object(reports, own, self.group)
        for rank, (fault, _, layout) in enumerate(reports):
            if fault is not None:
                raise ValueError(f"on rank {rank}: {fault}")
            if layout != reports[0][2]:
                raise ValueError(f"rank 0 has {reports[0][2]}, but rank {rank} has {layout}")
        assert local is not None
        return Shards(local, [rows for _, rows, _ in reports], self.group)

    def matvec(self, theta: Tensor) -> Tensor:
        raise TypeError("a Sharded design is for layers: multiply this rank's rows directly")

    rmatvec = matvec  # type: ignore[assignment]

    def agreed(self, *results: Tensor) -> list[Tensor]:
        """Replicated `results`, whose gradients are averaged over the ranks to keep them so."""
        if not results:
            return []
        # One operation for all, so that ranks meet in it whichever results their losses use.
        joined = torch.cat([result.double().flatten() for result in results])
        joined = _replicated(joined, self.group, distributed.get_world_size(self.group))
        parts = joined.split([result.numel() for result in results])
        return [part.view_as(old).to(old.dtype) for part, old in zip(parts, results, strict=True)]


def _layout(local: Operator, y: Tensor) -> str:
    """All that must be the same on every rank."""
    probe = local.matvec(torch.zeros(local.p, dtype=torch.float64, device=y.device))
    batch = y.shape[: -2 if y.shape[-2:] == (local.n, 1) else -1]
    return (
        f"{type(local).__name__} rows, θ of shape {tuple(local.shape)}, "
        f"batches {tuple(local.batch_shape)} and {tuple(batch)}, "
        f"dtypes {local.given_dtype} and {y.dtype}, "
        f"requires_grad {probe.requires_grad} and {y.requires_grad}"
    )


class Shards(Operator):
    """The whole design on replicated vectors, given the `local` rows and every rank's `counts`."""

    sharded = True

    def __init__(self, local: Operator, counts: list[int], group: Any) -> None:
        self.local, self.counts, self.group = local, counts, group
        self.first = sum(counts[: distributed.get_rank(group)])
        self.n, self.shape, self.batch_shape = sum(counts), local.shape, local.batch_shape
        self.given_dtype, self.device = local.given_dtype, local.device
        # Ranks must take the same branches, and whether a shard stays float32 depends on its size.
        self.dtype = torch.float32 if local.given_dtype == torch.float32 else torch.float64
        self.matrix_free = local.matrix_free

    def gather(self, values: Tensor) -> Tensor:
        """From a value for each local row to one for each row of the whole, on the last axis."""
        return _sum(pad(values, (self.first, self.n - self.first - self.local.n)), self.group)

    def matvec(self, theta: Tensor) -> Tensor:
        return self.gather(self.local.matvec(_replicated(theta, self.group)))

    def rmatvec(self, residual: Tensor) -> Tensor:
        return _sum(self.local.rmatvec(self._own(residual)), self.group)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        return self.gather(self.local.columns(index, items))

    def block(self, index: Tensor, items: Items) -> Tensor:
        return _sum(self.local.block(index, items), self.group)

    def squares(self, weights: Tensor) -> Tensor:
        return _sum(self.local.squares(self._own(weights)), self.group)

    def require_same(self, values: Tensor, name: str) -> None:
        """Raise on every rank unless `values` are equal on all."""
        ends = torch.stack([values.detach().sum(), -values.detach().sum()])
        distributed.all_reduce(ends, distributed.ReduceOp.MAX, self.group)
        if ends.sum() > 0:
            raise ValueError(f"{name} must be the same on every rank")

    def centred(self, m: int) -> tuple[Operator, Tensor | float]:
        if not isinstance(self.local, Dense):
            return self, 0.0
        means = _sum(self.local.matrix.sum(0, dtype=torch.float64), self.group) / self.n
        return Shards(self.local.less(means[None]), self.counts, self.group), means.abs()

    def _own(self, values: Tensor) -> Tensor:
        return _replicated(values, self.group).narrow(-1, self.first, self.local.n)


def _summed(values: Tensor, group: Any) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=group)
    return total


def _sum(values: Tensor, group: Any) -> Tensor:
    """From local tensors to their replicated sum."""
    total = _summed(values.detach(), group)
    return attach(total, [values], lambda grad: [grad]) if tracked(values) else total


def _replicated(values: Tensor, group: Any, divisor: int = 1) -> Tensor:
    """A replicated tensor put to local use. Its gradient is the ranks' sum over `divisor`."""
    if not tracked(values):
        return values
    return attach(values.detach(), [values], lambda grad: [_summed(grad, group) / divisor])
