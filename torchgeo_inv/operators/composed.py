"""Designs made from another design without copying it."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.operators.base import Items, Operator, broadcast, inner_products, pick
from torchgeo_inv.operators.dense import Dense, take_columns
from torchgeo_inv.operators.sparse import Sparse

_ROWS = 2048


class Derived(Operator):
    """An operator with the sizes of `base`, batched further by `batch_shape`."""

    def __init__(self, base: Operator, batch_shape: torch.Size) -> None:
        self.base = base
        self.n, self.shape = base.n, base.shape
        self.dtype, self.device = base.dtype, base.device
        self.stored, self.matrix_free, self.sharded = base.stored, base.matrix_free, base.sharded
        self.reading = base.reading
        self.batch_shape = broadcast(X=base.batch_shape, adjustment=batch_shape)


class Scaled(Derived):
    """diag(rows) X diag(cols), with `rows` `(*batch, n)` and `cols` `(*batch, p)`."""

    def __init__(self, base: Operator, rows: Tensor, cols: Tensor) -> None:
        super().__init__(base, broadcast(rows=rows.shape[:-1], cols=cols.shape[:-1]))
        self.rows, self.cols, self.diagonal = rows, cols, base.diagonal
        self.sparse = isinstance(base, Sparse) and base.sparse

    def matvec(self, theta: Tensor) -> Tensor:
        return self.rows * self.base.matvec(self.cols * theta)

    def rmatvec(self, residual: Tensor) -> Tensor:
        return self.cols * self.base.rmatvec(self.rows * residual)

    def columns(self, index: Tensor, items: Items) -> Tensor:
        cols = pick(self.cols, items, 1).expand(len(index), -1).gather(1, index)
        rows = pick(self.rows, items, 1)
        return self.base.columns(index, items).mul_(cols[:, :, None]).mul_(rows[:, None])

    def block(self, index: Tensor, items: Items) -> Tensor:
        if not self.sparse:
            return super().block(index, items)
        assert isinstance(self.base, Sparse)
        rows, cols = (pick(v, items, 1).expand(len(index), -1) for v in (self.rows, self.cols))
        blocks = torch.stack([*map(self.base.scaled_block, index, rows, strict=True)])
        cols = cols.gather(1, index)
        return blocks.mul_(cols[:, :, None]).mul_(cols[:, None])

    def dense(self, like: Tensor) -> Tensor:
        rows = self.rows.to(like).expand(*self.batch_shape, -1)
        return (self.base.dense(like) * rows[..., None]).mul_(self.cols[..., None, :].to(like))

    def normal(self, like: Tensor) -> Tensor | None:
        """Rows that all items weigh in one proportion, as those of a fold, are multiplied once."""
        if not isinstance(self.base, Dense) or self.base.batch_shape:
            return None
        weights = self.rows.square().expand(*self.batch_shape, -1).reshape(-1, self.n)
        top = weights.amax(0)
        shares = weights / top.where(top > 0, 1.0)
        unrelated = torch.arange(len(shares), dtype=shares.dtype, device=shares.device).cos()
        keys = (unrelated @ shares).round(decimals=13)
        kinds, counts = keys.unique(return_inverse=True, return_counts=True)[1:]
        if len(counts) > 2 * len(shares):
            return None
        total = like.new_zeros(*self.batch_shape, self.p, self.p)
        for members in kinds.argsort(stable=True).split(counts.tolist()):
            for part in members.split(max(self.p, _ROWS)):
                rows = take_columns(self.base.matrix.T, part).to(like).mul_(top[part].sqrt())
                total.view(len(shares), -1).addr_(
                    shares[:, part[0]], inner_products(rows).flatten()
                )
        return total.mul_(self.cols[..., :, None]).mul_(self.cols[..., None, :])

    def squares(self, weights: Tensor) -> Tensor:
        return self.cols.square() * self.base.squares(weights * self.rows.square())


class Residualized(Derived):
    """(I − QQᵀ)X, where the rows of `basis`, `(*batch, f, n)`, are orthonormal or zero."""

    def __init__(self, base: Operator, basis: Tensor) -> None:
        super().__init__(base, basis.shape[:-2])
        self.basis, self.sparse = basis, base.sparse

    def residualize(self, values: Tensor) -> Tensor:
        """(I − QQᵀ) applied to `(..., n)`."""
        if self.basis.shape[-2] == 1:
            unit = self.basis[..., 0, :]
            return values.addcmul((values * unit).sum(-1, keepdim=True), unit, value=-1)
        loadings = torch.einsum("...n,...fn->...f", values, self.basis)
        return values - torch.einsum("...f,...fn->...n", loadings, self.basis)

    def matvec(self, theta: Tensor) -> Tensor:
        return self.residualize(self.base.matvec(theta))

    def rmatvec(self, residual: Tensor) -> Tensor:
        return self.base.rmatvec(self.residualize(residual))

    def columns(self, index: Tensor, items: Items) -> Tensor:
        columns, basis = self.base.columns(index, items), pick(self.basis, items, 2)
        loadings = columns @ basis.mT
        result = columns.clone() if loadings.requires_grad else columns
        return result.baddbmm_(loadings, basis.expand(len(index), -1, -1), alpha=-1)

    def dense(self, like: Tensor) -> Tensor:
        matrix, basis = self.base.dense(like), self.basis.to(like)
        return (basis.mT @ -(basis @ matrix)).add_(matrix)

    def normal(self, like: Tensor) -> Tensor | None:
        if self.base.batch_shape != self.batch_shape or (whole := self.base.normal(like)) is None:
            return None
        return _less_products(whole, self._loadings, 0.9)

    def block(self, index: Tensor, items: Items) -> Tensor:
        if self.sparse:
            loadings = pick(self._loadings, items, 2).take_along_dim(index[:, None], 2)
            # A sparse design is not centred beforehand, so its columns lie nearer the span.
            block = _less_products(self.base.block(index, items), loadings, 0.999)
            if block is not None:
                return block
        return super().block(index, items)

    @cached_property
    @torch.no_grad()
    def _loadings(self) -> Tensor:
        """QX, `(*batch_shape, f, p)`."""
        basis = self.basis.expand(*self.batch_shape, -1, -1)
        return self.base.rmatvec(basis.movedim(-2, 0)).movedim(0, -2)

    def squares(self, weights: Tensor) -> Tensor:
        # With the loadings L = QX, this is Σᵢ wᵢ(Xᵢⱼ − Σ_f Q_fi L_fj)², in two products for each f.
        batch = broadcast(X=self.batch_shape, weights=weights.shape[:-1])
        basis = self.basis.expand(*batch, -1, -1).movedim(-2, 0)
        loadings, weighted = self.base.rmatvec(basis), basis * weights
        inner = torch.einsum("f...i,g...i,g...j->f...j", weighted, basis, loadings)
        change = (loadings * (inner - 2 * self.base.rmatvec(weighted))).sum(0)
        return (self.base.squares(weights) + change).relu()


def _less_products(whole: Tensor, loadings: Tensor, most: float) -> Tensor | None:
    """`whole`, `(..., k, k)`, less LᵀL in place, for the columns' `loadings` L on a span.

    There is None if the span holds over `most` of a column's square: too few digits would be left.
    """
    if (loadings.square().sum(-2) > most * whole.diagonal(dim1=-2, dim2=-1)).any():
        return None
    loadings = loadings.reshape(-1, *loadings.shape[-2:])
    whole.view(-1, *whole.shape[-2:]).baddbmm_(loadings.mT, loadings, alpha=-1)
    return whole


class Mixed(Derived):
    """X with each sample's m rows times a matrix of `mix`, `(*batch, samples or 1, m, m)`."""

    def __init__(self, base: Operator, mix: Tensor) -> None:
        super().__init__(base, mix.shape[:-3])
        self.mix = mix

    def matvec(self, theta: Tensor) -> Tensor:
        return mix_rows(self.base.matvec(theta), self.mix)

    def rmatvec(self, residual: Tensor) -> Tensor:
        return self.base.rmatvec(mix_rows(residual, self.mix.mT))

    def columns(self, index: Tensor, items: Items) -> Tensor:
        return mix_rows(self.base.columns(index, items), pick(self.mix, items, 3)[:, None])

    def dense(self, like: Tensor) -> Tensor:
        rows = self.base.dense(like).unflatten(-2, (-1, self.mix.shape[-1]))
        return (self.mix.to(like) @ rows).flatten(-3, -2)


def mix_rows(values: Tensor, mix: Tensor) -> Tensor:
    """`(..., samples·m)` with each sample times its matrix, of `(..., samples or 1, m, m)`."""
    rows = values.unflatten(-1, (-1, mix.shape[-1]))
    if mix.shape[-3] == 1:
        return (rows @ mix[..., 0, :, :].mT).flatten(-2)
    return torch.einsum("...ik,...ilk->...il", rows, mix).flatten(-2)


def rows_of(design: Operator, index: Tensor) -> Operator:
    """The rows `index`, `(*batch, k)`: a copy if they are at hand, and else a view."""
    return design.copied_rows(index) or Selected(design, index)


class Selected(Derived):
    """The rows `index`, `(*batch, k)`, of X."""

    def __init__(self, base: Operator, index: Tensor) -> None:
        super().__init__(base, index.shape[:-1])
        self.index, self.n, self.diagonal = index, index.shape[-1], base.diagonal

    def matvec(self, theta: Tensor) -> Tensor:
        values, index = self._aligned(self.base.matvec(theta))
        return values.gather(-1, index)

    def rmatvec(self, residual: Tensor) -> Tensor:
        return self.base.rmatvec(self._padded(residual))

    def columns(self, index: Tensor, items: Items) -> Tensor:
        return self.base.columns(index, items).take_along_dim(
            pick(self.index, items, 1)[:, None], 2
        )

    def squares(self, weights: Tensor) -> Tensor:
        return self.base.squares(self._padded(weights))

    def centred(self, m: int) -> tuple[Operator, Tensor | float]:
        base, shift = self.base.centred(m)
        return Selected(base, self.index), shift

    def _padded(self, values: Tensor) -> Tensor:
        values, index = self._aligned(values)
        return values.new_zeros((*values.shape[:-1], self.base.n)).scatter_add(-1, index, values)

    def _aligned(self, values: Tensor) -> tuple[Tensor, Tensor]:
        batch = broadcast(rows=self.index.shape[:-1], vectors=values.shape[:-1])
        return values.expand(*batch, -1), self.index.expand(*batch, -1)


class Composed(Derived):
    """XA, for a map A from latent vectors of `shape`, given with its adjoint on flat vectors."""

    def __init__(
        self,
        base: Operator,
        shape: torch.Size,
        inner: Callable[[Tensor], Tensor],
        inner_adjoint: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(base, base.batch_shape)
        self.shape, self.inner, self.inner_adjoint = shape, inner, inner_adjoint
        self.reading += base.p * base.batch_shape.numel()

    def matvec(self, theta: Tensor) -> Tensor:
        return self.base.matvec(self.inner(theta))

    def rmatvec(self, residual: Tensor) -> Tensor:
        return self.inner_adjoint(self.base.rmatvec(residual))


class Identity(Operator):
    """Each entry of θ measured once."""

    diagonal = True

    def __init__(self, shape: torch.Size) -> None:
        self.n, self.shape = shape.numel(), shape

    def matvec(self, theta: Tensor) -> Tensor:
        return theta

    def rmatvec(self, residual: Tensor) -> Tensor:
        return residual

    def squares(self, weights: Tensor) -> Tensor:
        return weights
