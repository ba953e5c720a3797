"""The filter on the rows that damps the factors which many columns share."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from torchgeo_inv.implicit import attach, tracked
from torchgeo_inv.norms.base import or_one

_WIDE = 2.0
_MARGIN, _THIN = 3.0, 0.08
_DAMPING, _GONE = 3.0, 300
_STEEP, _GRADED = 0.6, 0.85
"""The flatness of a filtered spectrum at which wary scores damp the most, and the least."""
_WARY = (0.5, 2.5)
"""Their edge over the mean eigenvalue, at those two ends."""


@dataclass(frozen=True)
class Filter:
    """Along an eigenvector of XXᵀ whose value is s times an edge, it keeps 1/(1 + 3(s − 1)₊).

    Attributes:
        muted: What it takes away, `(n, n)`.
        factors: The matrices whose product that is, by which it is quickest to multiply.
        n: The number of rows that count.
        graded: How much wider than chance the usual filter leaves the spectrum, from 0 to 1.
    """

    muted: Tensor
    factors: tuple[Tensor, ...]
    n: int
    graded: Tensor

    @classmethod
    def of(cls, gram: Tensor, spectrum: Tensor, n: int, p: int, wary: bool) -> Filter:
        """That for XXᵀ, `gram`, whose eigenvalues are `spectrum`.

        A `wary` one damps most of a graded spectrum. About as many factors as rows leave no gap to
        find them by. A sparse pilot's error does not reach them, but a dense one's does.
        """
        # Repeated rows leave the columns fewer dimensions, in which chance agreement is greater.
        rank = max(1, int((spectrum > 1e-11 * spectrum[-1]).sum()))
        n, spectrum = rank if rank < min(n, p) - 1 else n, spectrum[-rank:]
        edge = _factor_edge(spectrum, p / n)
        damped = spectrum * _kept(spectrum / edge)
        way = (_flatness(damped, min(n / p, p / n)) - _STEEP).relu() / (_GRADED - _STEEP)
        low = (_WARY[0] + way * (_WARY[1] - _WARY[0])) * spectrum.mean()
        graded = (1 - way.detach()).relu() * (edge > low)
        edge = low.where((graded > 0) & wary, edge)
        if spectrum[-1] <= edge:
            return cls(torch.zeros_like(gram), (), n, graded)
        # Chance agreement is greater in the dimensions that are left.
        return cls(*_muting(gram / edge), n - int((spectrum > _GONE * edge).sum()), graded)

    def __call__(self, vectors: Tensor) -> Tensor:
        """What it keeps of `(k, n)`."""
        if not self.factors:
            return vectors
        first = reduce(torch.mm, self.factors[:-1], vectors)
        return torch.addmm(vectors, first, self.factors[-1], alpha=-1)


def _kept(values: Tensor) -> Tensor:
    return 1 / (1 + _DAMPING * (values - 1).relu())


def _muting(gram: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`muted` and `factors` for an edge of 1, with a derivative that is finite at ties."""
    values, vectors = torch.linalg.eigh(gram.detach())
    kept, above = _kept(values), values > 1
    top = vectors[:, above]
    factors = top * (1 - kept[above]), top.T
    muted = torch.mm(*factors)
    if not tracked(gram):
        return muted, factors if 2 * top.shape[1] < len(gram) else (muted,)
    # Divided differences. Between two values on one side of the edge, (s − 1)₊ has a slope.
    excess = (values - 1).relu()
    slopes = (excess[:, None] - excess) / (values[:, None] - values)
    slopes = slopes.where(above[:, None] != above, above) * (_DAMPING * kept[:, None] * kept)

    def pullback(grad: Tensor) -> list[Tensor]:
        return [vectors @ (vectors.T @ grad @ vectors * slopes) @ vectors.T]

    muted = attach(muted, [gram], pullback, vectorised=True)
    return muted, (muted,)


def _factor_edge(spectrum: Tensor, aspect: float) -> Tensor:
    """The eigenvalue above which a direction counts as a factor that many columns share.

    Where factors hold 60% of the variance or more, it is the Marchenko–Pastur edge of the rest.
    At 40% or less it is twice that: neighbours only widen the bulk, and damping its top would turn
    the scores towards the directions in which the pilot's residual is largest. Dozens of factors
    can hold the variance without any one passing that edge, and show in a low median eigenvalue.
    """
    edge = (1 + math.sqrt(aspect)) ** 2
    share = or_one(spectrum.clamp(max=_WIDE * edge).sum()) / or_one(spectrum.sum())
    bulk = or_one(spectrum.median()) / max(1, aspect)
    by_median = _MARGIN * bulk * (bulk / _THIN).clamp(min=1)
    return edge * by_median.minimum(share * (5 * share - 1).clamp(1, _WIDE))


def _flatness(spectrum: Tensor, ratio: float) -> Tensor:
    """The geometric over the arithmetic mean, as a share of that of Marchenko and Pastur's law."""
    by_chance = (1 - ratio) ** ((ratio - 1) / ratio) / math.e
    return spectrum.log().mean().exp() / spectrum.mean() / by_chance
