"""Entrywise intervals for a low-rank matrix of which some entries are observed.

An unobserved entry has no score. The estimate is instead the least-squares fit of rank r, and
its error is, to first order, the noise regressed on the tangent space {AVᵀ + UBᵀ} at that fit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.inference.errors import Errors, Weighted
from torchgeo_inv.inference.estimates import Estimates
from torchgeo_inv.inference.identity import Flaw, Identification
from torchgeo_inv.inference.linkage import exact_leverage
from torchgeo_inv.inference.lowrank import Factors, Sample, fit_rank, outer, row_solver
from torchgeo_inv.inference.pilot import noise_floor
from torchgeo_inv.inference.progress import tracked
from torchgeo_inv.inference.remainder import remainder_share, spread_over
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Entries
from torchgeo_inv.randomness import gaussian

_SWEEPS = 200
_PROMPT = 12
"""Where so few sweeps do, a row and a column say all about their entry, to within 1% or so."""
_PROBES = 3
_REPRODUCED = 1e-3
_ALLOWANCE = 1.2
"""Noise in the fitted factors hides how small the true ones can be. Set by simulation."""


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
        widening: The factor on each entry's error for the factors left out, likewise.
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

    def __post_init__(self) -> None:
        self.n = self.design.n

    def variance(self) -> Tensor:
        """That of row i's regression on V plus that of column j's on U, at their own samples.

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
        total = rows * for_rows + cols * for_cols
        return (total.flatten(-2) * self.linkage * self.widening**2)[..., self.index]

    def simulate(self, noise: Tensor) -> Tensor:
        noise = noise.view(len(noise), *[1] * (self.used.ndim - 1), self.n)
        a, b = self._regress(self.design.adjoint(noise * self.used * self.spread))
        # Where noise shrinks both factors of an entry, it shrinks the standard error with them.
        # That decides the far tail, so each draw is judged by the error that it would report.
        inverse = torch.linalg.pinv(self.core)
        shifts = a @ inverse, b @ inverse.mT
        counts = self.design.adjoint(self.used)
        rows, cols = row_solver(counts, self.right), row_solver(counts.mT, self.left)

        def leverage(left: Tensor, right: Tensor) -> Tensor:
            terms = _product(rows.flatten(-2), outer(right), outer(left), cols.flatten(-2))
            return terms.clamp(min=1e-300)

        moved = leverage(self.left + _ALLOWANCE * shifts[0], self.right + _ALLOWANCE * shifts[1])
        errors = _product(a, self.right + shifts[1], self.left, b)
        errors = errors * (leverage(self.left, self.right) / moved).sqrt()
        return (errors.flatten(-2) * self.widening)[..., self.index]

    def combine(self, mix: Tensor) -> Weighted:
        dense = mix.new_zeros(len(mix), self.design.p).index_add(1, self.index, mix)
        dense = dense.view(len(mix), *[1] * (self.used.ndim - 1), -1) * self.widening
        a, b = self._regress(dense.unflatten(-1, self.design.shape))
        weights = self.design(_product(a, self.right, self.left, b)) * self.used
        return Weighted(weights.movedim(0, -2), self.spread)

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

    def _regress(self, target: Tensor, sweeps: int = _SWEEPS) -> tuple[Tensor, Tensor]:
        """A and B for which counts∘(AVᵀ + UBᵀ) − target is normal to the tangent space.

        Running out of sweeps is no error: `loose` reports the holes that it spoils.
        """
        counts, left, right = self.design.adjoint(self.used), self.left, self.right
        rows, cols = row_solver(counts, right), row_solver(counts.mT, left)
        for_a, for_b = target @ right, target.mT @ left
        b = torch.zeros_like(for_b)
        for _ in range(sweeps):
            a = _each_row(rows, for_a - _each_row(_coupling(counts, right, b), left))
            previous, b = (
                b,
                _each_row(cols, for_b - _each_row(_coupling(counts.mT, left, a), right)),
            )
            if (b - previous).norm() <= 1e-6 * (a.norm() + b.norm()):
                break
        return a, b


def _product(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """abᵀ + cdᵀ, as one product."""
    rows, cols = (torch.cat(torch.broadcast_tensors(*pair), -1) for pair in ((a, c), (b, d)))
    return rows @ cols.mT


def _coupling(counts: Tensor, factor: Tensor, change: Tensor) -> Tensor:
    """For each row i, Σⱼ countsᵢⱼ factorⱼ changeⱼᵀ."""
    return torch.einsum("...ij,...jsr->...isr", counts, factor[..., None] * change[..., None, :])


def _each_row(matrices: Tensor, vectors: Tensor) -> Tensor:
    return torch.einsum("...isr,...ir->...is", matrices, vectors)


def complete(
    design: Entries, y: Tensor, index: Tensor, limits: Tensor | None, robust: bool, progress: bool
) -> tuple[Estimates, Tensor]:
    """The estimates of the entries `index`, and the ranks, which are at most `limits`."""
    batch = y.shape[:-1]
    given = [None] * batch.numel() if limits is None else limits.flatten().tolist()
    rows, cols, values = (
        v.expand_as(y).reshape(-1, design.n) for v in (design.rows, design.cols, y)
    )
    designs = [Entries(*pair, design.shape) for pair in zip(rows, cols, strict=True)]
    fits = [
        fit_rank(designs[i], values[i], given[i], robust)
        for i in tracked(range(len(given)), "fits", progress)
    ]
    most = max(1, *(fit.rank for fit in fits))

    def stack(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts).view(batch + parts[0].shape)

    def padded(factors: list[Tensor]) -> Tensor:
        return stack([torch.nn.functional.pad(f, (0, most - f.shape[1])) for f in factors])

    matrix, used = stack([fit.matrix for fit in fits]), stack([fit.sample.used for fit in fits])
    left = padded([torch.linalg.qr(fit.left).Q for fit in fits])
    right = padded([fit.right for fit in fits])
    core = left.mT @ matrix @ right
    dof = y.new_tensor([fit.sample.dof for fit in fits]).view(batch)
    residual = (y - design(matrix)) * used
    floor = noise_floor(y)
    sigma = (torch.linalg.vector_norm(residual, dim=-1) / dof.sqrt()).maximum(floor)
    spread = sigma[..., None]
    every = torch.arange(design.p, device=y.device)
    unit = Tangent(design, left, right, core, used, torch.ones_like(spread), every)
    local, slow = unit.variance(), unit.loose(_PROMPT).any(-1)
    parts = zip(fits, local.view(-1, design.p), slow.flatten().tolist(), strict=True)
    leverage = stack([_leverage(fit, own) if thin else own for fit, own, thin in parts])
    if robust:
        spread = residual.abs() / (1 - design.matvec(leverage)).clamp(min=0.1)
        spread = spread.maximum(floor[..., None])
    flaw = stack([_flaws(fit) for fit in fits]).flatten(-2)[..., index]
    items = zip(designs, fits, residual.view(-1, design.n), sigma.flatten(), strict=True)
    widening = spread_over(stack([remainder_share(*item) for item in items]), leverage)
    linkage = leverage / or_one(local)
    errors = replace(unit, spread=spread, index=index, linkage=linkage, widening=widening)
    if slow.any():
        flaw = flaw.where(flaw > 0, errors.loose() * Flaw.LOOSE)
    identification = Identification(flaw, torch.zeros_like(flaw))
    estimates = Estimates(matrix.flatten(-2)[..., index], errors, identification, sigma, dof)
    return estimates, index.new_tensor([fit.rank for fit in fits]).view(batch)


def _leverage(fit: Factors, local: Tensor) -> Tensor:
    exact = exact_leverage(fit.sample.counts, torch.linalg.qr(fit.left).Q, fit.right)
    return local if exact is None else exact.flatten()


def _flaws(fit: Factors) -> Tensor:
    seen = fit.sample.counts > 0
    known = seen.any(1)[:, None] & seen.any(0)
    flaw = (_unlinked(fit.sample) * Flaw.UNLINKED).where(known, Flaw.UNOBSERVED)
    return flaw if fit.rank else torch.full_like(flaw, Flaw.NO_SIGNAL)


def _unlinked(sample: Sample) -> Tensor:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    height, width = sample.counts.shape
    rows, cols = sample.counts.nonzero().T.cpu().numpy()
    graph = coo_array((rows * 0 + 1, (rows, cols + height)), shape=(height + width,) * 2)
    part = torch.from_numpy(connected_components(graph, directed=False)[1]).to(sample.counts.device)
    return part[:height, None] != part[height:]
