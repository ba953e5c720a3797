"""Score vectors: for coordinate j, weights w on the rows with wᵀxⱼ = 1 and wᵀxₖ near 0."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.devices import room
from torchgeo_inv.inference.factors import Levels, coded, find_levels, united
from torchgeo_inv.inference.identity import Flaw, Identification
from torchgeo_inv.inference.progress import tracked
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.inference.windows import partners
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.norms.singular import shrink
from torchgeo_inv.operators import Dense, Operator, Span, identity
from torchgeo_inv.solvers.greedy import DEPENDENT, forward_residuals

_BLOCK = 2**20
_WIDE = 2.0
_MARGIN, _THIN = 3.0, 0.08
_DAMPING = 3.0
_STEEP, _GRADED = 0.6, 0.85
"""The flatness of a filtered spectrum at which wary scores damp the most, and the least."""
_WARY = (0.5, 2.5)
"""Their edge over the mean eigenvalue, at those two ends."""
_LEAK = 0.12
_TWIN = 0.2


def unit_columns(columns: Tensor) -> tuple[Tensor, Tensor]:
    """The columns at unit length, and their lengths. A zero column stays zero, with length 1."""
    length = or_one(torch.linalg.vector_norm(columns, dim=1))
    return columns / length[:, None], length


def least_squares_scores(columns: Tensor, index: Tensor) -> Rows:
    """The rows `index` of a generalised inverse of X, which make the estimates least squares."""
    span, none = Span.of(columns), torch.zeros_like(index)
    weights = span.inverse[index] @ span.basis
    standing = Identification(none, none, weights.new_zeros(len(index), len(columns)))
    if span.rank < len(columns):
        unit, length = unit_columns(columns.detach())
        seen = weights.detach() @ unit.T * length[index, None]
        standing = identified_by_least_squares(seen, index, unit[index], length)
    return Rows(weights, standing, basis=span.basis)


@torch.no_grad()
def identified_by_least_squares(
    seen: Tensor, index: Tensor, own: Tensor, length: Tensor
) -> Identification:
    """`seen` holds the rows `index` of X⁺X, and `own` those columns, for X at unit `length`."""
    # Rows of the projector on the null space of X.
    unseen, diagonal = -seen, (torch.arange(len(index), device=index.device), index)
    unseen[diagonal] += 1
    collinear = unseen[diagonal] > 1e-10
    drift = unseen * (collinear / length[index])[:, None]
    unseen[diagonal] = 0
    return _identification(own, collinear, unseen.abs().argmax(1), drift)


def projected_scores(
    columns: Tensor,
    index: Tensor,
    progress: bool,
    responses: int = 1,
    levels: Levels | None = None,
    wary: bool = False,
) -> Rows:
    """Scores for more columns than rows: each column, freed of what the others say about it.

    Dependence takes two forms. Factors that many columns share show as eigenvalues of XXᵀ above
    the Marchenko–Pastur edge, and are filtered out. The few columns that still explain xⱼ better
    than chance, such as its neighbours and twins, are then projected out. So are the other levels
    of a dummy-coded factor, each of which explains too little to be selected. Those `levels` may
    be given. `wary` is as for `Filter`.
    """
    p, n = columns.shape
    unit, length = unit_columns(columns)
    # Scores lie in the span of the columns, so the smaller of n and p sets the cost.
    frame = Span.of(unit).basis if n > p else None
    inner = unit if frame is None else unit @ frame.T
    damping = Filter.of(inner.T @ inner, n, p, wary)
    filtered = Dense(normalize(inner @ damping.matrix).T, 1)
    levels = levels or find_levels(coded(unit), index)
    # A column that belongs to one of several responses has only that one's share of the rows.
    damping = replace(damping, n=max(1, damping.n // responses))
    rows = selected_scores(inner[index], filtered, damping, index, levels, progress)
    if frame is not None and rows.muted is not None:
        rows = replace(rows, weights=rows.weights @ frame, muted=rows.muted @ frame)
    return replace(rows, weights=rows.weights / length[index, None], columns=columns[index])


@dataclass(frozen=True)
class Filter:
    """The filter on the rows that damps the factors which many columns share.

    Attributes:
        matrix: `(n, n)`.
        n: The number of rows that count.
        graded: How much wider than chance the usual filter leaves the spectrum, from 0 to 1.
    """

    matrix: Tensor
    n: int
    graded: Tensor

    @classmethod
    def of(cls, gram: Tensor, n: int, p: int, wary: bool) -> Filter:
        """That for XXᵀ, `gram`. A `wary` one damps most of a graded spectrum.

        About as many factors as rows leave no gap to find them by. A sparse pilot's error does not
        reach them, but a dense one's does.
        """
        # Repeated rows leave the columns fewer dimensions, in which chance agreement is greater.
        spectrum = torch.linalg.eigvalsh(gram)
        rank = max(1, int((spectrum > 1e-11 * spectrum[-1]).sum()))
        n, spectrum = rank if rank < min(n, p) - 1 else n, spectrum[-rank:]
        edge = _factor_edge(spectrum, p / n)
        damped = spectrum / (1 + _DAMPING * (spectrum / edge - 1).relu())
        way = (_flatness(damped, min(n / p, p / n)) - _STEEP).relu() / (_GRADED - _STEEP)
        low = (_WARY[0] + way * (_WARY[1] - _WARY[0])) * spectrum.mean()
        graded = (1 - way.detach()).relu() * (edge > low)
        edge = low.where((graded > 0) & wary, edge)
        excess = shrink(gram / edge, lambda values: values.new_ones(()))
        return cls(torch.linalg.inv(identity(len(gram), gram) + _DAMPING * excess), n, graded)


def selected_scores(
    own: Tensor,
    filtered: Operator,
    damping: Filter,
    index: Tensor,
    levels: Levels,
    progress: bool,
) -> Rows:
    """The scores of the unit columns `own`, `(k, n)`, which stand at `index`.

    Args:
        own: Those columns.
        filtered: All columns times `damping`, at unit length.
        damping: The filter.
        index: `(k,)`.
        levels: Their factors.
        progress: Whether to show a bar.
    """
    # About one column in two gets a neighbour by chance alone.
    chance = 0.65 + 0.75 * math.sqrt(2 * math.log(filtered.p))
    threshold = -math.expm1(-(chance**2) / damping.n)

    def normalised(vectors: Tensor, own: Tensor) -> Tensor:
        score = vectors @ damping.matrix
        return score / or_one((score * own).sum(1, keepdim=True))

    parts, size, most = [], max(1, room(_BLOCK, own) // filtered.p), max(1, damping.n // 4)
    blocks = list(zip(*(values.split(size) for values in (index, levels.others, own)), strict=True))
    for targets, others, columns in tracked(blocks, "scores", progress):
        factor = united(others, partners(filtered, targets, others, damping.n))
        residual, partner = forward_residuals(filtered, targets, factor, threshold, most)
        left = residual.square().sum(1, keepdim=True)
        # A step back towards the unprojected column shortens the interval by about its size, and
        # lets as much of the pilot's error through. Between twins that error is the whole signal.
        leak = _LEAK * left.square() / (left.square() + _TWIN**2) * (factor < 0).all(1, True)
        known = left > DEPENDENT
        marginal = normalised(filtered.columns(targets[None], ())[0], columns)
        weights = normalised(residual * known, columns).lerp(marginal, leak) * known
        parts.append((weights, ~known[:, 0], partner))
    weights, collinear, partner = (torch.cat(field) for field in zip(*parts, strict=True))
    muted = identity(len(damping.matrix), own) - damping.matrix
    standing = _identification(own, collinear, partner)
    return Rows(
        weights,
        standing,
        muted=muted,
        graded=damping.graded,
        stray=levels.stray,
        lacking=levels.lacking,
    )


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


def _identification(
    own: Tensor, collinear: Tensor, partner: Tensor, drift: Tensor | None = None
) -> Identification:
    flaw = (collinear * Flaw.COLLINEAR).where(own.any(1), Flaw.EMPTY)
    return Identification(flaw, partner, drift)
