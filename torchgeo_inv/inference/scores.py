"""Score vectors: for coordinate j, weights w on the rows with wᵀxⱼ = 1 and wᵀxₖ near 0."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.devices import room
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.factors import Levels, coded, find_levels, united
from torchgeo_inv.inference.filter import Filter
from torchgeo_inv.inference.groups import Groups
from torchgeo_inv.inference.hubs import families
from torchgeo_inv.inference.identity import Flaw, Identification
from torchgeo_inv.inference.mates import mates
from torchgeo_inv.inference.progress import tracked
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.inference.windows import partners
from torchgeo_inv.norms import Norm
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense, Operator, inner_products
from torchgeo_inv.solvers.greedy import ANY, DEPENDENT, Selection, forward_residuals

_BLOCK = 2**20
_LEAK = 0.12
_TWIN = 0.2
_CLEAR = 1.2
"""The share of the usual z-score that ties a group's column to a main effect."""


def least_squares_scores(columns: Columns, index: Tensor) -> Rows:
    """The rows `index` of a generalised inverse of X, which make the estimates least squares."""
    span = columns.span
    weights = span.weights(span.inverse[index] / columns.length[index, None])
    return Rows(weights, standing_in_span(columns, index), span=span)


@torch.no_grad()
def standing_in_span(columns: Columns, index: Tensor) -> Identification:
    """Which of the coordinates `index` least squares identifies."""
    span, unit, none = columns.span, columns.unit, torch.zeros_like(index)
    if span.rank == columns.p:
        return Identification(none, none, unit.new_zeros(len(index), columns.p))
    seen = torch.linalg.multi_dot([span.inverse[index], span.mix, span.rows, unit.T])
    return identified_by_least_squares(seen, index, unit[index], columns.length)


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

    whole = _Selector(filtered, damping.n, progress)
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


@dataclass(frozen=True)
class _Selector:
    """Forward selection among the unit columns of `design`, with chance as in `n` rows."""

    design: Operator
    n: int
    progress: bool

    def __call__(
        self, targets: Tensor, given: Tensor, share: float, most: int, closest: float = ANY
    ) -> Selection:
        """As `hubs.Select` describes it."""
        threshold, size = self.threshold(share), self.size(targets)
        blocks = list(zip(targets.split(size), given.split(size), strict=True))
        parts = [
            forward_residuals(
                self.design, part, first[:, (first >= 0).any(0)], threshold, most, closest
            )
            for part, first in tracked(blocks, "scores", self.progress)
        ]
        return Selection.joined(parts)

    def size(self, like: Tensor) -> int:
        """The number of targets to take at once."""
        return max(1, room(_BLOCK, like) // self.design.p)

    def threshold(self, share: float = 1) -> float:
        """The squared correlation at `share` of the usual z-score."""
        # About one column in two gets a neighbour by chance alone.
        chance = 0.65 + 0.75 * math.sqrt(2 * math.log(self.design.p))
        return -math.expm1(-((share * chance) ** 2) / self.n)

    def freed(
        self, index: Tensor, known: Tensor, norm: Norm | None, among: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The columns `index` off their relatives, which include the `known` ones, `(k, any)`.

        Also whether selection alone found those, and each one's nearest column. `among` is as for
        `families`.
        """
        design, n, most = self.design, self.n, max(1, self.n // 4)
        given = united(known, partners(design, index, known, n), mates(design, index, norm, n))
        found = self(index, given, 1, most)
        kin, residual = families(design, n, index, given, found, self, among), found.residual
        if len(items := (kin >= 0).any(1).nonzero()[:, 0]):
            given = united(given, kin)
            again = self(index[items], given[items], 1, most)
            residual = residual.index_copy(0, items, again.residual)
        return residual, (given < 0).all(1), found.nearest[:, 0]

    def by_group(
        self, index: Tensor, known: Tensor, norm: Norm | None, shares: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`freed`, with chance as in each column's share of the rows, `(p,)`."""
        known, parts = united(known, self._main_effects(index, shares)), []
        for share in shares[index].unique().tolist():
            among, own = shares == share, replace(self, n=max(1, round(share * self.n)))
            parts.append(own.freed(index[among[index]], known[among[index]], norm, among))
        order = shares[index].argsort(stable=True).argsort()
        residual, plain, partner = (torch.cat(field)[order] for field in zip(*parts, strict=True))
        return residual, plain, partner

    @torch.no_grad()
    def _main_effects(self, index: Tensor, shares: Tensor) -> Tensor:
        """For a group's column, the shared one that it is a part of, and the other parts of that.

        Among many groups a part is too weakly correlated with the whole for its own selection.
        """
        design, shared = self.design, shares == 1
        best = [
            (design.rmatvec(design.columns(part[None], ())[0]).square_() * shared).max(1)
            for part in index.split(self.size(index))
        ]
        closeness, nearest = map(torch.cat, zip(*best, strict=True))
        linked = (closeness > self.threshold(_CLEAR)) & ~shared[index]
        if not linked.any():
            return index.new_empty(len(index), 0)
        mains, place = nearest[linked].unique(return_inverse=True)
        found = self(mains, mains.new_empty(len(mains), 0), 1, max(1, self.n // 4))
        kin = index.new_full((len(index), found.chosen.shape[1] + 1), -1)
        kin[linked] = torch.cat([mains[:, None], found.chosen], 1)[place]
        return kin.where(kin != index[:, None], -1)


def _identification(
    own: Tensor, collinear: Tensor, partner: Tensor, drift: Tensor | None = None
) -> Identification:
    flaw = (collinear * Flaw.COLLINEAR).where(own.any(1), Flaw.EMPTY)
    return Identification(flaw, partner, drift)
