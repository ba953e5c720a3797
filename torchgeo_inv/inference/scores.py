"""Score vectors: for coordinate j, weights w on the rows with wᵀxⱼ = 1 and wᵀxₖ near 0."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.factors import Levels, coded, find_levels
from torchgeo_inv.inference.filter import Filter
from torchgeo_inv.inference.groups import Groups
from torchgeo_inv.inference.identity import Flaw, Identification
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.inference.selector import Selector
from torchgeo_inv.norms import Norm
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense, Operator, inner_products
from torchgeo_inv.solvers.greedy import DEPENDENT

_LEAK = 0.12
_TWIN = 0.2


def least_squares_scores(columns: Columns, index: Tensor) -> Rows:
    """The rows `index` of a generalised inverse of X, which make the estimates least squares."""
    span = columns.span
    weights = span.weights(span.inverse[..., index, :] / columns.length[..., index, None])
    return Rows(weights, standing_in_span(columns, index), span=span)


@torch.no_grad()
def standing_in_span(columns: Columns, index: Tensor) -> Identification:
    """Which of the coordinates `index` least squares identifies."""
    span, unit = columns.span, columns.unit
    if (span.rank == columns.p).all():
        none = index.new_zeros(*span.rank.shape, len(index))
        return Identification(none, none, unit.new_zeros(*none.shape, columns.p))
    seen = span.inverse[..., index, :] @ span.mix @ (span.rows @ unit.mT)
    return identified_by_least_squares(seen, index, unit[..., index, :], columns.length)


@torch.no_grad()
def identified_by_least_squares(
    seen: Tensor, index: Tensor, own: Tensor, length: Tensor
) -> Identification:
    """`seen` holds the rows `index` of X⁺X, and `own` those columns, for X at unit `length`."""
    # Rows of the projector on the null space of X.
    unseen, diagonal = -seen, (..., torch.arange(len(index), device=index.device), index)
    unseen[diagonal] += 1
    collinear = unseen[diagonal] > 1e-10
    drift = unseen * (collinear / length[..., index])[..., None]
    unseen[diagonal] = 0
    return _identification(own, collinear, unseen.abs().argmax(-1), drift)


def projected_scores(
    columns: Columns,
    index: Tensor,
    progress: bool,
    responses: int = 1,
    levels: Levels | None = None,
    wary: bool = False,
    norm: Norm | None = None,
) -> Rows:
    """Scores for more columns than rows: each column, freed of what the others say about it.

    Dependence takes two forms. Factors that many columns share show as eigenvalues of XXᵀ above
    the Marchenko–Pastur edge, and are filtered out. The few columns that still explain xⱼ better
    than chance, such as its neighbours and twins, are then projected out. So are the other levels
    of a dummy-coded factor, each of which explains too little to be selected. Those `levels` may
    be given, and the `norm` may name groups. `wary` is as for `Filter`.
    """
    given, common = columns, columns.common
    columns = given.trimmed if common else given
    unit, n, p = columns.unit, columns.n, columns.p
    # Scores lie in the span of the columns, so the smaller of n and p sets the cost.
    frame = given.span.basis() if n > p else None
    inner = unit if frame is None else unit @ frame.T
    gram = columns.gram if frame is None else inner_products(inner.T)
    damping = Filter.of(gram, columns.spectrum, n, p, wary)
    filtered = Dense((normalize(damping(inner)) if damping.factors else inner).T, 1)
    levels = levels or find_levels(coded(given.unit), index)
    # A column that belongs to one of several responses has only that one's share of the rows.
    damping = replace(damping, n=max(1, damping.n // responses))
    groups = Groups.of(given.unit) if responses == 1 else Groups.none(unit)
    shares = groups.shares() if groups.rows.any() else None
    rows = selected_scores(inner[index], filtered, damping, index, levels, progress, norm, shares)
    if frame is not None and rows.muted is not None:
        rows = replace(rows, weights=rows.weights @ frame, muted=rows.muted @ frame)
    if common and rows.muted is not None:
        # Every design of a batch must give `muted` one shape.
        own = common.basis if frame is None else common.basis @ frame.T
        muted = rows.muted + (own.T - rows.muted @ common.basis.T) @ common.basis
        rows = replace(rows, weights=common.adjoint(rows.weights), muted=muted)
    size = columns.length[index, None]
    rows = replace(
        rows, weights=rows.weights / size, columns=given.unit[index] * given.length[index, None]
    )
    return replace(rows, lengths=columns.length, groups=groups)


def selected_scores(
    own: Tensor,
    filtered: Operator,
    damping: Filter,
    index: Tensor,
    levels: Levels,
    progress: bool,
    norm: Norm | None,
    shares: Tensor | None = None,
) -> Rows:
    """The scores of the unit columns `own`, `(k, n)`, which stand at `index`.

    Args:
        own: Those columns.
        filtered: All columns times `damping`, at unit length.
        damping: The filter.
        index: `(k,)`.
        levels: Their factors.
        progress: Whether to show a bar.
        norm: The structure, if it is known.
        shares: `Groups.shares`, if there are groups of rows.
    """

    def normalised(vectors: Tensor) -> Tensor:
        score = damping(vectors)
        return score / or_one((score * own).sum(1, keepdim=True))

    whole = Selector(filtered, damping.n, progress)
    if shares is None:
        residual, plain, partner = whole.freed(index, levels.others, norm)
    else:
        residual, plain, partner = whole.by_group(index, levels.others, norm, shares)
    left = residual.square().sum(1, keepdim=True)
    # A step back towards the unprojected column shortens the interval by about its size, and
    # lets as much of the pilot's error through. Between twins that error is the whole signal.
    leak = _LEAK * left.square() / (left.square() + _TWIN**2) * plain[:, None]
    known, marginal = left > DEPENDENT, normalised(filtered.columns(index[None], ())[0])
    weights = normalised(residual * known).lerp(marginal, leak) * known
    standing = _identification(own, ~known[:, 0], partner)
    return Rows(
        weights,
        standing,
        muted=damping.muted,
        graded=damping.graded,
        stray=levels.stray,
        lacking=levels.lacking,
    )


def _identification(
    own: Tensor, collinear: Tensor, partner: Tensor, drift: Tensor | None = None
) -> Identification:
    flaw = (collinear * Flaw.COLLINEAR).where(own.any(-1), Flaw.EMPTY)
    return Identification(flaw, partner, drift)
