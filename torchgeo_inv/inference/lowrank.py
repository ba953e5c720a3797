"""Least squares of low rank on observed entries, with the rank read from the residuals."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.operators import Entries, inner_products
from torchgeo_inv.programs import ConvergenceError
from torchgeo_inv.randomness import gaussian

_EXACT = 1e-9
_ROUGH = (1e-2, 500)
_FINE = (1e-6, 5000)
_UNROLLED = 60
_LIGHT = 0.1
_DRAWS, _CHANCE = 8, 1e-3


@dataclass(frozen=True)
class Sample:
    """The observations that bear on a fit of some rank.

    Attributes:
        used: 1 for each observation, but 0 in a row or column with no more entries than the rank.
        counts: How often each entry is among them, `(rows, cols)`.
        dof: Their number, less the parameters of the fit.
    """

    used: Tensor
    counts: Tensor
    dof: int

    @classmethod
    def of(cls, design: Entries, rank: int, like: Tensor) -> Sample:
        """The sample for `rank`. Leaving out a row can leave a column short, and so on."""
        used = like.new_ones(design.n)
        while True:
            counts = design.adjoint(used)
            rows, cols = ((counts > 0).sum(axis) > rank for axis in (1, 0))
            kept = design((rows[:, None] & cols).to(used))
            if kept.equal(used):
                spent = rank * (int(rows.sum() + cols.sum()) - rank)
                return cls(used, counts, int(used.sum()) - spent if used.any() else 0)
            used = kept


@dataclass(frozen=True)
class Factors:
    """The fit left·rightᵀ, where `right` has orthonormal columns."""

    left: Tensor
    right: Tensor
    sample: Sample

    @property
    def rank(self) -> int:
        """The number of factors."""
        return self.left.shape[1]

    @property
    def matrix(self) -> Tensor:
        """The fitted entries."""
        return self.left @ self.right.T

    def residual(self, design: Entries, y: Tensor) -> Tensor:
        """What the fit leaves of the observations that it used, `(n,)`."""
        return (y - design(self.matrix)) * self.sample.used


def outer(factor: Tensor) -> Tensor:
    """Each row's outer product with itself, flattened."""
    return (factor[..., :, None] * factor[..., None, :]).flatten(-2)


def row_solver(counts: Tensor, factor: Tensor, ridge: Tensor | float = 0.0) -> Tensor:
    """For each row i, the inverse of Σⱼ countsᵢⱼ vⱼvⱼᵀ, where the vⱼ are the rows of `factor`."""
    rank = factor.shape[-1]
    gram = (counts @ outer(factor)).unflatten(-1, (rank, rank))
    # An unobserved row or a padded factor has nothing to solve for.
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.inv(
        gram + torch.diag_embed((1e-12 * diagonal + ridge).where(diagonal > 0, 1.0))
    )


def rough_fits(
    design: Entries, y: Tensor, limit: int | None, robust: bool, start: Factors | None = None
) -> list[Factors]:
    """Fits from rank 0 to the least that leaves residuals like noise, or to `limit` if less.

    If `robust`, that noise may have unequal variances. A `start` stands in for the lower ranks.
    """
    height, width = design.shape
    fit = Factors(y.new_zeros(height, 0), y.new_zeros(width, 0), Sample.of(design, 0, y))
    edge, found = _noise_edge(design, fit.sample), [fit]
    if start is not None:
        fit = _alternate(design, y, start, start.residual(design, y), _ROUGH)[0]
        found.append(fit)
    while fit.rank != limit:
        residual = fit.residual(design, y)
        if residual.norm() <= _EXACT * y.norm():
            break
        top, direction = _strongest(balanced(design, fit.sample, residual))
        if robust:
            # Noisy rows raise the top value too. Random signs keep them, and break up a factor.
            sizes = residual * (fit.sample.used.sum() / fit.sample.dof).sqrt()
            if top <= _noise_edge(design, fit.sample, sizes) and not _offset(design, residual):
                break
        sample, wider = Sample.of(design, fit.rank + 1, y), fit
        if sample.dof > 0:
            guess = Factors(fit.left, torch.cat([fit.right, direction], 1), sample)
            wider = _alternate(design, y, guess, residual, _ROUGH)[0]
        # The wider fit judges the noise, since a factor that is still missing inflates it.
        sigma = wider.residual(design, y).norm() / wider.sample.dof**0.5
        if top <= edge * sigma:
            break
        if wider is fit:
            raise ValueError(
                f"the {design.n} observed entries are too few for the matrix: its rank is "
                f"above {fit.rank}, and a fit of rank {fit.rank + 1} leaves no residual"
            )
        fit = wider
        found.append(fit)
    return found


def finished(design: Entries, y: Tensor, fits: list[Factors]) -> Factors:
    """The last of the `rough_fits`, settled, as a function of `y`."""
    if len(fits) == 1:
        return fits[0]
    # A factor that the data let drift for ever is as good as not found.
    for rough in reversed(fits[1:]):
        with torch.no_grad():
            fit, settled = _alternate(design, y, rough, rough.residual(design, y), _FINE)
        if settled:
            # Sweeps from the fixed point leave its value alone, and build up its derivative.
            for _ in range(_UNROLLED * y.requires_grad):
                fit = _sweep(design, y, fit, fit.residual(design, y))
            # The ridge shrinks the largest entries by a good part of their standard error.
            return _sweep(design, y, fit, fit.residual(design, y), _LIGHT)
    raise ConvergenceError(
        f"not even a fit of rank 1 settles: the {design.n} observed entries barely determine "
        "it. Observe more entries"
    )


def balanced(design: Entries, sample: Sample, residual: Tensor) -> Tensor:
    """The residuals as a matrix, scaled so that often and rarely observed rows weigh the same."""
    rows, cols = (sample.counts.sum(axis).clamp(min=1).rsqrt() for axis in (1, 0))
    return design.adjoint(residual) * rows[:, None] * cols


def _offset(design: Entries, residual: Tensor) -> bool:
    """Whether a line's residuals lean one way. Random signs leave a factor of one line whole."""
    sums, squares = design.adjoint(residual), design.adjoint(residual.square())
    bound = 2 * math.log(2 * sum(design.shape) / _CHANCE)
    return any((sums.sum(axis).square() > bound * squares.sum(axis)).any() for axis in (0, 1))


def _noise_edge(design: Entries, sample: Sample, sizes: Tensor | None = None) -> Tensor:
    """A value that the top singular value of balanced noise, unit or of `sizes`, rarely exceeds."""
    noise = gaussian((_DRAWS, design.n), sample.counts)
    noise = noise if sizes is None else noise.sign() * sizes
    squares = [torch.linalg.eigvalsh(_squared(balanced(design, sample, g)))[-1] for g in noise]
    tops = torch.stack(squares).sqrt()
    return tops.mean() + 3 * tops.std()


def _strongest(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The top singular value of `matrix`, and its right vector as a column."""
    squares, vectors = torch.linalg.eigh(_squared(matrix))
    top, vector = squares[-1].sqrt(), vectors[:, -1:]
    return top, vector if len(vector) == matrix.shape[1] else matrix.T @ vector / top


def _squared(matrix: Tensor) -> Tensor:
    """The smaller of MᵀM and MMᵀ, whose top eigenpair comes sooner than M's SVD."""
    return inner_products(matrix if len(matrix) < matrix.shape[1] else matrix.T)


def _sweep(
    design: Entries, y: Tensor, fit: Factors, residual: Tensor, ridge: float = 1.0
) -> Factors:
    """Regress the rows, and then the columns.

    The ridge is `ridge` times the noise-to-signal ratio. It keeps a thinly observed row from
    running away, and vanishes with the noise.
    """
    counts, sums = fit.sample.counts, design.adjoint(y * fit.sample.used)
    doubt = ridge * residual.square().sum() / y.square().sum()

    def regress(counts: Tensor, sums: Tensor, factor: Tensor) -> Tensor:
        inverse = row_solver(counts, factor, doubt * factor.shape[1] / len(factor))
        return (inverse @ (sums @ factor)[..., None])[..., 0]

    left = torch.linalg.qr(regress(counts, sums, fit.right)).Q
    right, triangle = torch.linalg.qr(regress(counts.T, sums.T, left))
    return Factors(left @ triangle.T, right, fit.sample)


def _alternate(
    design: Entries, y: Tensor, fit: Factors, residual: Tensor, effort: tuple[float, int]
) -> tuple[Factors, bool]:
    """Sweep until the fit moves by little of the residual, and say whether that came about."""
    tol, sweeps = effort
    for _ in range(sweeps):
        fit = _sweep(design, y, fit, residual)
        previous, residual = residual, fit.residual(design, y)
        if (residual - previous).norm() <= tol * residual.norm() + 1e-4 * _EXACT * y.norm():
            return fit, True
    return fit, False
