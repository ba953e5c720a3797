"""G = XᵀX/n as the solvers see it: one batch axis, flat vectors, never formed unless cheaper."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchgeo_inv.devices import room, semidefinite_eigh
from torchgeo_inv.operators.base import WORKSPACE, Items, Operator, identity, inner_products, pick
from torchgeo_inv.operators.composed import Composed, Residualized, Scaled
from torchgeo_inv.operators.dense import Dense, multiply, take_columns
from torchgeo_inv.operators.kronecker import Kronecker
from torchgeo_inv.operators.sparse import Sparse

_WORTH_KEEPING = 2**26
_KEPT_ENTRIES = 2**24
_FEW_ENTRIES = 2**12


@dataclass
class GramCache:
    """What has been computed from one design, without gradient, for all solves on it."""

    matrix: Tensor | None = None
    diagonal: Tensor | None = None
    eigen: tuple[Tensor, Operator] | None = None
    spent: int = 0
    lanczos_steps: int = 0
    defeats_newton: bool = False
    blocks: dict[tuple[torch.Size, int], tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class Gram:
    """The Gram matrices of `design` for a batch, flattened, or for the `chosen` items of it."""

    design: Operator
    batch_shape: torch.Size
    chosen: Tensor | None = None
    cache: GramCache = field(default_factory=GramCache)

    @property
    def shared(self) -> bool:
        """Whether one design serves the whole batch."""
        return self.design.batch_shape.numel() == 1

    @property
    def eps(self) -> float:
        """The rounding error of the design's products."""
        return self.design.eps

    @property
    def factorised(self) -> bool:
        """Whether `eigen` is at hand."""
        return self.cache.eigen is not None

    def period(self, count: int) -> int:
        """A d such that, among the `count` items, those d apart have the same design."""
        own = self.design.batch_shape
        if self.shared:
            return 1
        trailing = self.chosen is None and self.batch_shape[-len(own) :] == own
        return own.numel() if trailing else count

    def select(self, items: Tensor) -> Gram:
        """The Gram matrices of `items`, which number this object's batch."""
        return replace(self, chosen=items if self.chosen is None else self.chosen[items])

    def __call__(self, vectors: Tensor) -> Tensor:
        """Gv for `(..., b, p)`."""
        design, formed = self.design, self.cache.matrix
        if self.cache.diagonal is not None and not torch.is_grad_enabled():
            return self.diagonal(vectors) * vectors
        if design.p < 2 * design.n and not torch.is_grad_enabled():
            if formed is not None:
                return self._each(lambda v: multiply(v, formed), vectors)
            if (
                isinstance(design, Kronecker)
                and (left := self._left(design).cache.matrix) is not None
            ):
                right = None if design.right is None else design.right.mT @ design.right
                product = Kronecker(Dense(left, 1), design.responses, right)
                return self._each(product.matvec, vectors) / design.responses
        return self.rmatvec(self.matvec(vectors) / design.n)

    def matvec(self, vectors: Tensor) -> Tensor:
        """Xv, from `(..., b, p)` to `(..., b, n)`."""
        return self._each(self.design.matvec, vectors)

    def rmatvec(self, residuals: Tensor) -> Tensor:
        """Xᵀr, from `(..., b, n)` to `(..., b, p)`."""
        return self._each(self.design.rmatvec, residuals)

    def own(self, values: Tensor, ndim: int) -> Tensor:
        """From one value for each design, with `ndim` axes, to `(b or 1, ...)`: each item's."""
        if self.shared:
            return values.reshape(1, *values.shape[values.ndim - ndim :])
        return pick(values, self._items(self.batch_shape.numel(), values.device), ndim)

    def _each(self, product: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
        if not self.design.batch_shape:
            return product(vectors)
        if self.shared:
            return product(vectors).reshape(*vectors.shape[:-1], -1)
        if self.chosen is not None:
            size = (*vectors.shape[:-2], self.batch_shape.numel(), vectors.shape[-1])
            vectors = vectors.new_zeros(size).index_copy(-2, self.chosen, vectors)
        result = product(vectors.unflatten(-2, self.batch_shape)).reshape(*vectors.shape[:-1], -1)
        return result if self.chosen is None else result.index_select(-2, self.chosen)

    def columns(self, index: Tensor) -> Tensor:
        """Each item's columns `index`, `(b, k)`, of X, as `(b, k, n)`."""
        return self.design.columns(index, self._items(len(index), index.device))

    @torch.no_grad()
    def formed(self, like: Tensor) -> Tensor:
        """Each item's G, `(b or 1, p, p)`, without gradient."""
        return self.own(self._formed(like), 2)

    @torch.no_grad()
    def by_design(self, like: Tensor) -> Tensor:
        """G, `(*designs, p, p)`, without gradient. For several responses on one X, that of X."""
        design = self.design
        return (self._left(design) if isinstance(design, Kronecker) else self)._formed(like)

    @torch.no_grad()
    def diagonal(self, like: Tensor) -> Tensor:
        """Each item's G for a `diagonal` design, `(b or 1, p)`, without gradient."""
        if self.cache.diagonal is None:
            self.cache.diagonal = self.design.squares(like.new_ones(self.design.n)) / self.design.n
        return self.own(self.cache.diagonal, 1)

    def _formed(self, like: Tensor) -> Tensor:
        if self.cache.matrix is None:
            self.cache.matrix = self._whole(like)
        return self.cache.matrix

    def _whole(self, like: Tensor) -> Tensor:
        design, batch, p = self.design, self.design.batch_shape, self.design.p
        if design.sharded:
            parts = identity(p, like)[:, *[None] * len(batch)].split(max(1, WORKSPACE // design.n))
            rows = torch.cat([design.rmatvec(design.matvec(part)) for part in parts])
            return rows.movedim(0, -2) / design.n
        if (matrix := self._quickly(like)) is not None:
            return matrix
        if isinstance(design, Scaled | Residualized) and not design.matrix_free:
            return self._by_blocks(like)
        return inner_products(design.dense(like).mT).div_(design.n)

    def _quickly(self, like: Tensor) -> Tensor | None:
        """G, if there is a shortcut to it."""
        if self.design.sparse:
            return self._by_blocks(like)
        normal = self.design.normal(like)
        return None if normal is None else normal.div_(self.design.n)

    def _by_blocks(self, like: Tensor) -> Tensor:
        """G for one design at a time, so that a batch derived from one is never held whole."""
        batch, p = self.design.batch_shape, self.design.p
        index = torch.arange(p, device=like.device).expand(batch.numel(), p)
        return Gram(self.design, batch)._computed(index).view(*batch, p, p)

    @torch.no_grad()
    def prepare(self, like: Tensor) -> None:
        """Ahead of many solves, form G if that is quick and its products are quicker than X's."""
        design = self.design
        entries = design.batch_shape.numel() * design.p**2
        if self.cache.matrix is None and design.p < 2 * design.n and entries <= _KEPT_ENTRIES:
            self.cache.matrix = self._quickly(like)

    @torch.no_grad()
    def block(self, index: Tensor) -> Tensor:
        """G[index, index] for each item, from `(b, k)` indices to `(b, k, k)`, without gradient."""
        design, (count, k) = self.design, index.shape
        n, p, m = design.n, design.p, design.responses
        if isinstance(design, Kronecker):
            left = self._left(design).block(index // m).div_(m)
            if design.right is None:
                return left.mul_(index[:, :, None] % m == index[:, None, :] % m)
            right = (design.right.mT @ design.right).expand(*design.batch_shape, m, m)
            right = self.own(right, 2)
            return left.mul_(
                principal(right, torch.arange(len(right), device=index.device), index % m)
            )
        if isinstance(design, Sparse) and count * k < p:
            return design.block(index, ()).div_(n)
        # G is formed once its blocks have cost as much.
        self.cache.spent += count * k * (k + design.reading)
        entries = design.batch_shape.numel() * p * p
        cost = 0 if design.summarised else entries * (p + min(p, design.reading))
        cheaper = self.cache.spent * p >= cost and entries <= _KEPT_ENTRIES
        if p <= k or cheaper or self.cache.matrix is not None:
            matrices = self._formed(index.new_zeros((), dtype=torch.float64))
            designs = torch.arange(design.batch_shape.numel(), device=index.device)
            return principal(matrices, self.own(designs.view(design.batch_shape), 0), index)
        if (
            k * k * n >= room(_WORTH_KEEPING, index) or (design.matrix_free and k * n >= WORKSPACE)
        ) and not (design.sharded or design.sparse):
            items = torch.arange(count, device=index.device)[:, None]
            return torch.stack(
                [self.select(i)._updated(own) for i, own in zip(items, index, strict=True)]
            )
        return self._computed(index)

    def _computed(self, index: Tensor) -> Tensor:
        (count, k), n = index.shape, self.design.n
        most = max(1, room(WORKSPACE // 8, index) // (k * n))
        if count <= most:
            return self.design.block(index, self._items(count, index.device)).div_(n)
        parts = torch.arange(count, device=index.device).split(most)
        return torch.cat([self.select(part)._computed(index[part]) for part in parts])

    def _updated(self, index: Tensor) -> Tensor:
        """One item's block on `index`, `(k,)`. Working sets change little, so it is kept."""
        assert self.chosen is not None
        kept, item = self.cache.blocks, (self.batch_shape, int(self.chosen))
        before, known = kept.pop(item, (index[:0], None))
        slot = index.new_full((self.design.p,), -1)
        slot[before] = torch.arange(len(before), device=index.device)
        slot, new = slot[index], (slot[index] < 0).nonzero()[:, 0]
        rows = self._rows(new, index)
        if known is None:
            block = rows
        else:
            block = take_columns(known.index_select(0, slot.clamp(min=0)), slot.clamp(min=0))
            block[new], block[:, new] = rows, rows.T
        if block.numel() + sum(other.numel() for _, other in kept.values()) <= _KEPT_ENTRIES:
            kept[item] = index, block
        return block

    def forget(self) -> None:
        """Drop the blocks that are kept for the `chosen` items, to make room for others."""
        if self.cache.blocks and self.chosen is not None:
            for item in self.chosen.tolist():
                self.cache.blocks.pop((self.batch_shape, item), None)

    def _rows(self, new: Tensor, index: Tensor) -> Tensor:
        """Rows `new` of one item's block on `index`."""
        design = self.design
        if not len(new):
            return index.new_zeros((0, len(index)), dtype=torch.float64)
        if not design.matrix_free:
            columns = self.columns(index[None])[0]
            if len(new) == len(index):
                return inner_products(columns).div_(design.n)
            return (take_columns(columns.T, new).T @ columns.T).div_(design.n)
        # Two products give a whole row, where each column of `index` would take one.
        parts = index[new].split(max(1, room(WORKSPACE // 16, index) // max(design.n, design.p)))
        images = (self.rmatvec(self.columns(part[None]).transpose(0, 1)) for part in parts)
        return torch.cat([image[:, 0, index] for image in images]) / design.n

    @torch.no_grad()
    def eigen(self, like: Tensor) -> tuple[Tensor, Gram]:
        """Each item's k = min(n, p) eigenvalues, and the map to coordinates on its eigenvectors.

        Each design is factorised once, however many items share it.
        """
        values, basis = self._eigen(like)
        return self.own(values, 1), Gram(basis, self.batch_shape, self.chosen)

    def _eigen(self, like: Tensor) -> tuple[Tensor, Operator]:
        design = self.design
        if self.cache.eigen is not None:
            return self.cache.eigen
        if isinstance(design, Kronecker):
            m, turn, gains = design.responses, None, like.new_ones(design.responses)
            if design.right is not None:
                _, gains, turn = torch.linalg.svd(design.right)
            values, basis = self._left(design)._eigen(like)
            values = (values[..., :, None] * gains.square()[..., None, :] / m).flatten(-2)
            self.cache.eigen = values, Kronecker(basis, m, turn)
            return self.cache.eigen
        n, X = design.n, design.dense(like) if design.p > design.n else None
        values, vectors = semidefinite_eigh(
            self._formed(like) if X is None else inner_products(X).div_(n)
        )
        values = values * (values > 1e-13 * values[..., -1:])
        if X is None:
            basis = Dense(vectors.mT.contiguous(), 1)
        else:
            mix = vectors.mT * (n * values).rsqrt().where(values > 0, 0.0)[..., None]
            basis = _mixed(mix, design, X)
        self.cache.eigen = values, basis
        return self.cache.eigen

    def _left(self, design: Kronecker) -> Gram:
        """G is the Kronecker product of this with RᵀR/m."""
        return replace(self, design=design.left, cache=design.kept.setdefault("gram", GramCache()))

    def _items(self, count: int, device: torch.device) -> Items:
        if not self.design.batch_shape:
            return ()
        flat = torch.arange(count, device=device) if self.chosen is None else self.chosen
        sizes = self.batch_shape
        return tuple(flat // sizes[i + 1 :].numel() % size for i, size in enumerate(sizes))


def _mixed(mix: Tensor, design: Operator, X: Tensor) -> Operator:
    """`mix` times `design`, whose array is X. A lift to more columns stays outside the product."""
    if isinstance(design, Composed) and design.p > design.base.p and design.base.stored:
        rows = Dense(mix @ design.base.dense(X), 1)
        return Composed(rows, design.shape, design.inner, design.inner_adjoint)
    return Dense(mix @ X, 1)


def principal(matrices: Tensor, owners: Tensor, index: Tensor) -> Tensor:
    """Rows and columns `index`, `(b, k)`, of those `(..., p, p)` numbered `owners`, `(b or 1,)`."""
    if index.numel() * index.shape[1] <= _FEW_ENTRIES:
        stack = matrices.reshape(-1, *matrices.shape[-2:])
        return stack[owners.view(-1, 1, 1), index.unsqueeze(2), index.unsqueeze(1)]
    # Short positions halve the memory that is read, and `index_select` is the quickest gather.
    p, index = matrices.shape[-1], index.int() if matrices.numel() < 2**31 else index
    first = owners.to(index.dtype)[:, None] * p
    places = ((first + index) * p)[:, :, None] + index[:, None, :]
    return matrices.flatten().index_select(0, places.flatten()).view(places.shape)
