"""The fit behind a completion: least squares, or belief propagation where that is in doubt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchgeo_inv.implicit import tracked
from torchgeo_inv.inference.beliefs import Posterior
from torchgeo_inv.inference.cells import Cells
from torchgeo_inv.inference.lowrank import (
    Factors,
    Sample,
    balanced,
    finished,
    outer,
    rough_fits,
)
from torchgeo_inv.inference.pilot import noise_floor
from torchgeo_inv.inference.remainder import Spectrum
from torchgeo_inv.operators import Entries

_ROUGH = (1e-2, 200)
_FINE = (1e-6, 1000)
_THIN = 1.8
"""The observations, over those beyond the parameters, from which least squares runs away."""
_RICH = 100
"""With so many to spare in each row and column, beliefs cost much and add little."""
_LINES = 8
"""With fewer rows and columns for each factor, messages meet their own echo."""
_GAIN = 0.1
"""What a factor must gain for each row and column. Noise rarely gains as much."""
_MISFIT = 2.0
_CLIP = 1.5


@dataclass(frozen=True)
class Completed:
    """A fitted matrix.

    Attributes:
        matrix: The estimates.
        variance: Each one's, by the beliefs about its row and column; 0 for least squares.
        factors: A fit of low rank that equals `matrix` in the holes.
        residual: The noise that it finds in each observation that it used, `(n,)`.
        spectrum: Its singular values, and σ.
    """

    matrix: Tensor
    variance: Tensor
    factors: Factors
    residual: Tensor
    spectrum: Spectrum


def fit_matrix(
    design: Entries, y: Tensor, limit: int | None, robust: bool
) -> tuple[Completed, Callable[[], Tensor]]:
    """A fit of a rank up to `limit`, and a call for its `Spectrum.remainder`, which is slow.

    Rows and columns that are never observed take no part, and get zeros.
    """
    (rows, row), (cols, col) = (v.unique(return_inverse=True) for v in (design.rows, design.cols))
    compact = Entries(row, col, (len(rows), len(cols)))
    fit = _fit(compact, y, limit, robust)
    left, right = (
        factor.new_zeros(size, fit.factors.rank).index_copy(0, lines, factor)
        for size, lines, factor in zip(
            design.shape, (rows, cols), (fit.factors.left, fit.factors.right), strict=True
        )
    )
    matrix, variance, counts = (
        y.new_zeros(design.shape).index_put((rows[:, None], cols), values)
        for values in (fit.matrix, fit.variance, fit.factors.sample.counts)
    )
    factors = Factors(left, right, replace(fit.factors.sample, counts=counts))
    remainder = partial(fit.spectrum.remainder, compact, fit.factors, fit.residual)
    return replace(fit, matrix=matrix, variance=variance, factors=factors), remainder


def _fit(design: Entries, y: Tensor, limit: int | None, robust: bool) -> Completed:
    """Least squares, unless the sample is thin or the spectrum runs down to the noise.

    There it would miss factors and shrink the largest entries.
    """
    beliefs, lines = None, sum(design.shape)
    most = min(lines // _LINES, (min(design.shape) + 1) // 2)
    with torch.no_grad():
        fits = rough_fits(design, y, limit, robust)
        rank, dof = fits[-1].rank, fits[-1].sample.dof
        thin = design.n > _THIN * dof
        clear = not thin and _plain(design, y, fits[-1]).spectrum.ends_in_a_gap()
        if not clear and rank < most and dof < _RICH * lines:
            cells, trusted = Cells.of(design), fits[0 if thin else max(0, rank - 1)]
            beliefs = _search(design, cells, y, trusted, limit, most)
        if beliefs is not None:
            found = _unshrunk(design, cells, y, beliefs)
            if beliefs.quiet(y) or found.spectrum.ends_in_a_gap():
                # All that least squares needed was to be led past its local minima.
                fits, beliefs = rough_fits(design, y, limit, robust, found.factors), None
    if beliefs is None:
        return _plain(design, y, finished(design, y, fits))
    return _unshrunk(design, cells, y, beliefs.following(cells, y, *_FINE)) if tracked(y) else found


def _plain(design: Entries, y: Tensor, fit: Factors) -> Completed:
    residual = fit.residual(design, y)
    sigma = (torch.linalg.vector_norm(residual) / fit.sample.dof**0.5).maximum(noise_floor(y))
    spectrum = Spectrum(torch.linalg.svdvals(fit.left), sigma, fit.sample)
    return Completed(fit.matrix, y.new_zeros(design.shape), fit, residual, spectrum)


def _unshrunk(design: Entries, cells: Cells, y: Tensor, fit: Posterior) -> Completed:
    """The product of the factors of `fit`, each row freed of its shrinkage."""
    left, by_row = fit.rows.unshrunk(fit.cols, fit.noise)
    right, by_col = fit.cols.unshrunk(fit.rows, fit.noise)
    variance = by_row.flatten(1) @ outer(right).T + outer(left) @ by_col.flatten(1).T
    seen, (means, spread) = (cells.rows.line, cells.cols.line), fit.observed(cells, y, left, right)
    matrix = (left @ right.T).index_put(seen, means)
    variance = (fit.share * variance).index_put(seen, spread)
    sample = Sample.of(design, fit.rank, y)
    right, triangle = torch.linalg.qr(right)
    return Completed(
        matrix,
        variance,
        Factors(left @ triangle.T, right, sample),
        fit.residual(cells, y) * sample.used,
        Spectrum(fit.strengths() * design.p**0.5, fit.noise.sqrt(), sample),
    )


def _search(
    design: Entries, cells: Cells, y: Tensor, start: Factors, limit: int | None, most: int
) -> Posterior | None:
    """The beliefs at the rank that predicts cells left out; None if that is 0, or `most`.

    Where the cells form many short loops, beliefs can swing for ever or grow too sure of
    themselves. Then it is None too.
    """
    least = _GAIN * sum(design.shape)

    def begun(factors: tuple[Tensor, Tensor], noise: Tensor) -> Posterior:
        return Posterior.at(cells, y, *factors, noise).settled(cells, y, *_ROUGH)[0]

    noise = start.residual(design, y).square().sum() / start.sample.dof
    fit = begun(_leading(start.left, start.right, start.rank), noise)
    if fit.noise.isnan():
        return None
    while fit.rank != limit and not fit.quiet(y) and Sample.of(design, fit.rank + 1, y).dof > 0:
        wider = begun(_one_more(design, fit, fit.residual(cells, y)), fit.noise)
        if not (wider.gain_over(fit) > least and wider.sound()):
            break
        if wider.rank == most:
            return None
        fit = wider
    # A factor can lead the others out of a local minimum, and is then spare.
    while fit.rank > 1:
        narrower = begun(_leading(fit.rows.mean, fit.cols.mean, fit.rank - 1), fit.noise)
        if not (narrower.quiet(y) or fit.gain_over(narrower) <= least):
            break
        fit = narrower
    if not fit.rank:
        return None
    fit, settled = fit.settled(cells, y, *_FINE, fit)
    calibrated = (fit.errors.square() / fit.variances).mean() < _MISFIT
    return fit if settled and calibrated and fit.sound() else None


def _one_more(design: Entries, fit: Posterior, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of `fit`, and one along the top singular vectors of its `residual`."""
    # Clipping keeps those vectors from gathering on a few large residuals.
    clipped = (residual / residual.square().mean().sqrt() / _CLIP).tanh()
    u, _, vh = torch.linalg.svd(balanced(design, Sample.of(design, 0, residual), clipped), False)
    left, right = ((fit.noise / 3) ** 0.25 * len(v) ** 0.5 * v[:, :1] for v in (u, vh.T))
    return torch.cat([fit.rows.mean, left], 1), torch.cat([fit.cols.mean, right], 1)


def _leading(left: Tensor, right: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The `rank` strongest factors of left·rightᵀ, of one size on both sides."""
    (left, one), (right, other) = torch.linalg.qr(left), torch.linalg.qr(right)
    u, values, vh = torch.linalg.svd(one @ other.T)
    return (left @ u * values.sqrt())[:, :rank], (right @ vh.T * values.sqrt())[:, :rank]
