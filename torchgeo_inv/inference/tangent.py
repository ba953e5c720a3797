"""A completion's error: to first order, the noise regressed on the tangent space {AVᵀ + UBᵀ}."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.inference.errors import Errors, Weighted
from torchgeo_inv.inference.lowrank import outer, row_solver
from torchgeo_inv.norms.base import or_one, root
from torchgeo_inv.operators import Entries, apply
from torchgeo_inv.randomness import gaussian

_SWEEPS = 300
_PLAIN, _OVERSHOOT = 30, 1.9
"""Errors that outlast the plain sweeps are slow, and overshooting cuts them 19 times as fast."""
_PROBES = 3
_REPRODUCED = 3e-4
_ALLOWANCE = 1.2
"""Noise in the fitted factors hides how small the true ones can be. Set by simulation."""
_MOST_GROWTH = 4.0
"""A variance that grew without limit on the way to the null would keep a far one from rejection."""


@dataclass
class Tangent(Errors):
    """The errors of the entries `index` of a batch of fits, padded with zeros to one rank.

    Attributes:
        design: The observed positions.
        left: U, `(*batch, rows, r)`, with orthonormal or zero columns.
        right: V, `(*batch, cols, r)`, likewise.
        core: Uᵀθ̂V, `(*batch, r, r)`.
        used: 1 for each observation that the fit used and else 0, `(*batch, n)`.
        spread: The noise's standard deviation, `(*batch, n)` or `(*batch, 1)`.
        index: Flat positions, `(k,)`.
        linkage: The factor on each entry's variance for errors that reach it from beyond its own
            row and column, `(*batch, rows·cols)`.
        widening: The factor on each entry's error for the next two together, likewise.
        doubt: That for the noise in U and V, which the tangent space takes for signal, likewise.
        unseen: The variance of the factors left out, over σ², likewise.
        units: The factor from the fit's scale to the user's, likewise.
    """

    design: Entries
    left: Tensor
    right: Tensor
    core: Tensor
    used: Tensor
    spread: Tensor
    index: Tensor
    linkage: Tensor | float = 1.0
    widening: Tensor | float = 1.0
    doubt: Tensor | float = 1.0
    unseen: Tensor | float = 0.0
    units: Tensor | float = 1.0

    def __post_init__(self) -> None:
        self.n = self.design.n

    def variance(self) -> Tensor:
        rows, cols = self._halves()
        return ((rows + cols).flatten(-2) * self.linkage * self._gain**2)[..., self.index]

    @torch.no_grad()
    def dof(self, pooled: Tensor) -> Tensor:
        """A line's own level rests on its own residuals, and robust errors on those of two lines.

        The second count is Welch's. It is rounded, since degrees of freedom carry no gradient.
        """
        counts, rank = self.design.adjoint(self.used), self.left.any(-2).sum(-1)[..., None, None]
        spare = [(counts.sum(axis, True) - rank).clamp(min=1) for axis in (-1, -2)]
        if self.spread.shape[-1] > 1:
            rows, cols = self._halves()
            share = rows / or_one(rows + cols)
            dof = 1 / (share.square() / spare[0] + (1 - share).square() / spare[1])
        else:
            units = (self.units * torch.ones_like(counts).flatten(-2)).view_as(counts)
            by_row, by_col = (units.diff(dim=axis).any((-2, -1), True) for axis in (-2, -1))
            if not (by_row | by_col).any():
                return super().dof(pooled)
            dof = spare[0].where(by_row, spare[1].where(by_col, torch.inf))
        return dof.round().flatten(-2)[..., self.index].minimum(pooled[..., None])

    def _halves(self) -> tuple[Tensor, Tensor]:
        """The variances of row i's regression on V and of column j's on U, at their own samples.

        Each regression loses the share of its observations that the other one fits.
        """
        counts, power = (self.design.adjoint(self.used * w) for w in (1, self.spread.square()))

        def half(counts: Tensor, power: Tensor, factor: Tensor) -> Tensor:
            inverse, squares = row_solver(counts, factor), outer(factor)
            sandwich = inverse @ (power @ squares).view_as(inverse) @ inverse
            return sandwich.flatten(-2) @ squares.mT

        by_rows, by_cols = half(counts, counts, self.right), half(counts.mT, counts.mT, self.left)
        for_rows, for_cols = ((1 - counts * h).clamp(min=0.05) for h in (by_cols.mT, by_rows))
        rows = half(counts * for_rows, power * for_rows, self.right)
        cols = half((counts * for_cols).mT, (power * for_cols).mT, self.left).mT
        return rows * for_rows, cols * for_cols

    def simulate(self, noise: Tensor) -> Tensor:
        noise = noise.view(len(noise), *[1] * (self.used.ndim - 1), self.n)
        a, b = self._regress(self.design.adjoint(noise * self.used * self.spread))
        # Where noise shrinks both factors of an entry, it shrinks the standard error with them.
        # That decides the far tail, so each draw is judged by the error that it would report.
        shifts = self._shifts(a, b)
        counts = self.design.adjoint(self.used)
        rows, cols = row_solver(counts, self.right), row_solver(counts.mT, self.left)

        def leverage(left: Tensor, right: Tensor) -> Tensor:
            terms = _product(rows.flatten(-2), outer(right), outer(left), cols.flatten(-2))
            return terms.clamp(min=1e-300)

        moved = leverage(self.left + _ALLOWANCE * shifts[0], self.right + _ALLOWANCE * shifts[1])
        errors = _product(a, self.right + shifts[1], self.left, b)
        errors = errors * (leverage(self.left, self.right) / moved).sqrt()
        return (errors.flatten(-2) * self._gain)[..., self.index]

    def combine(self, mix: Tensor) -> Curved:
        dense = mix.new_zeros(len(mix), self.design.p).index_add(1, self.index, mix)
        dense = dense.view(len(mix), *[1] * (self.used.ndim - 1), -1) * self._gain
        a, b = self._regress(dense.unflatten(-1, self.design.shape))
        weights = self.design(_product(a, self.right, self.left, b)) * self.used
        return Curved(weights.movedim(0, -2), self.spread, self, mix)

    def normal_variance(self) -> Tensor:
        """Of the errors off the tangent space, which entries do not share, `(*batch, k)`.

        They are the product of the two factors' errors, and the factors left out.
        """
        counts, inverse = self.design.adjoint(self.used), torch.linalg.pinv(self.core).unsqueeze(-3)
        rows = inverse.mT @ row_solver(counts, self.right) @ inverse
        product = rows.flatten(-2) @ row_solver(counts.mT, self.left).flatten(-2).mT
        power = (self.spread.square() * self.used).sum(-1, True) / self.used.sum(-1, True)
        return (self.units**2 * power * (power * product.flatten(-2) + self.unseen))[
            ..., self.index
        ]

    def moved(self, pull: Tensor) -> Tangent:
        """The tangent space once the fit has followed noise `pull`, `(*batch, n)`."""
        left, right = self._shifts(*self._regress(self.design.adjoint(pull)))
        return replace(self, left=self.left + left, right=self.right + right)

    @torch.no_grad()
    def loose(self, sweeps: int = _SWEEPS) -> Tensor:
        """Which holes the regression does not recover from noiseless data, `(*batch, k)`.

        A random tangent matrix is missed wherever a direction that no observation sees can move
        it, and wherever the sweeps have not converged.
        """
        ones = [1] * (self.used.ndim - 1)
        a, b = (
            gaussian((factor.shape[-1], _PROBES, *ones, factor.shape[-2]), factor, seed)
            for seed, factor in enumerate((self.left, self.right), 1)
        )
        probes = _product(a.movedim(0, -1), self.right, self.left, b.movedim(0, -1))
        counts = self.design.adjoint(self.used)
        a, b = self._regress(counts * probes, sweeps)
        missed = (_product(a, self.right, self.left, b) - probes).square().mean(0)
        size = self.left.square().sum(-1)[..., None] + self.right.square().sum(-1)[..., None, :]
        return ((missed > _REPRODUCED**2 * size) & (counts == 0)).flatten(-2)[..., self.index]

    @property
    def _gain(self) -> Tensor | float:
        return self.widening * self.units

    def _shifts(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The changes in U and V that move the fit by AVᵀ + UBᵀ."""
        inverse = torch.linalg.pinv(self.core)
        return a @ inverse, b @ inverse.mT

    def _regress(self, target: Tensor, sweeps: int = _SWEEPS) -> tuple[Tensor, Tensor]:
        """A and B for which counts∘(AVᵀ + UBᵀ) − target is normal to the tangent space.

        Running out of sweeps is no error: `loose` reports the holes that it spoils.
        """
        counts, left, right = self.design.adjoint(self.used), self.left, self.right
        rows, cols = row_solver(counts, right), row_solver(counts.mT, left)
        for_a, for_b = target @ right, target.mT @ left
        a, b = torch.zeros_like(for_a), torch.zeros_like(for_b)
        for sweep in range(sweeps):
            pace, previous = 1.0 if sweep < _PLAIN else _OVERSHOOT, b
            a = a.lerp(_each_row(rows, for_a - _each_row(_coupling(counts, right, b), left)), pace)
            b = b.lerp(
                _each_row(cols, for_b - _each_row(_coupling(counts.mT, left, a), right)), pace
            )
            if (b - previous).norm() <= 1e-6 * (a.norm() + b.norm()):
                break
        return a, b


@dataclass
class Curved(Weighted):
    """The errors of the combinations `mix`, `(m, k)`, of the entries of `tangent`."""

    tangent: Tangent
    mix: Tensor

    def combine(self, mix: Tensor) -> Curved:
        return Curved(mix @ self.weights, self.spread, self.tangent, mix @ self.mix)

    def covariance(self, departure: Tensor) -> Tensor:
        """The matrices of one rank form a curved set, which a joint test feels in two ways.

        Nearby entries are tied on the tangent space, and the errors off it loosen those ties.
        And a fit that falls short of a large entry has small factors, and so small variances. The
        chord to the null is tangent halfway along, so the covariance there counts if it is larger.
        """
        mix, tangent = self.mix, replace(self.tangent, widening=self.tangent.doubt)
        normal = mix * tangent.normal_variance()[..., None, :] @ mix.T

        def under(space: Tangent) -> tuple[Tensor, Tensor, Tensor]:
            """The covariance, the noise that best explains the departure, and that one's size."""
            loadings = space.combine(mix).weights * self.spread[..., None, :]
            total = loadings @ loadings.mT + normal
            unit = or_one(root(total.diagonal(dim1=-2, dim2=-1)))
            correlation = total / unit[..., None] / unit[..., None, :]
            inverse = torch.linalg.pinv(correlation, rtol=1e-12, hermitian=True)
            pull = apply(inverse, departure / unit) / unit
            return total, apply(loadings.mT, pull), (pull * departure).sum(-1)

        total, noise, size = under(tangent)
        growth = size / or_one(under(tangent.moved(-noise * self.spread / 2))[2])
        return total * growth.clamp(1, _MOST_GROWTH)[..., None, None]


def _product(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """abᵀ + cdᵀ, as one product."""
    rows, cols = (torch.cat(torch.broadcast_tensors(*pair), -1) for pair in ((a, c), (b, d)))
    return rows @ cols.mT


def _coupling(counts: Tensor, factor: Tensor, change: Tensor) -> Tensor:
    """For each row i, Σⱼ countsᵢⱼ factorⱼ changeⱼᵀ."""
    return torch.einsum("...ij,...jsr->...isr", counts, factor[..., None] * change[..., None, :])


def _each_row(matrices: Tensor, vectors: Tensor) -> Tensor:
    return torch.einsum("...isr,...ir->...is", matrices, vectors)
