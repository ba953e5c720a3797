"""Dummy-coded factors: columns that explain one another only all together."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Marks = NDArray[np.float32]
Index = NDArray[np.intp]

_MOST_CANDIDATES, _MOST_SEARCHES = 512, 1024
_OVERSHOOT, _WHOLENESS = 1.8, 0.3
_STEPS, _MOST_STEPS, _PATIENCE, _HASTE = 100, 400, 128, 8
"""Levels of few rows need long searches. Those are cut short once so many in a row have missed."""
_CHANCE, _TINY = 0.01, 4
_HINT, _PROOF = 2.5, 4.0
_AWAY = 4


class Levels(NamedTuple):
    """What is known of the factors of k columns.

    Attributes:
        others: The other columns of each one's factor, `(k, most)`, padded with −1.
        stray: For a column whose factor shows but cannot be found, the rows of a typical level,
            and otherwise 0, `(k,)`.
        lacking: The rows that may be such a factor's reference level, `(n,)`.
    """

    others: Tensor
    stray: Tensor
    lacking: Tensor

    @classmethod
    def none(cls, targets: Tensor, n: int) -> Levels:
        """Of `targets` that are no dummies."""
        lacking = targets.new_zeros(n, dtype=torch.bool)
        return cls(targets.new_zeros(len(targets), 0), torch.zeros_like(targets), lacking)


@torch.no_grad()
def coded(columns: Tensor) -> Tensor:
    """For `(p, n)`, 2 where a column is at its highest, 0 at its lowest, and 1 in between.

    If most of a column of more values is at one of them, `_AWAY` is added where it is not.
    """
    low, high = columns.aminmax(dim=1, keepdim=True)
    margin = 1e-9 * (high - low)
    codes = ((columns > high - margin).byte() + (columns >= low + margin)).where(high > low, 1)
    # If most entries agree, two neighbours or the two ends do. Few columns then need a median.
    gaps = columns.diff().abs_(), (columns[:, :1] - columns[:, -1:]).abs_()
    tied = torch.logical_or(*((gap <= 2 * margin).any(1) for gap in gaps)).nonzero()[:, 0]
    columns = columns[tied]
    middle = columns.kthvalue((columns.shape[1] + 1) // 2, keepdim=True).values
    away = (columns - middle).abs_() > margin[tied]
    resting = (2 * away.sum(1, True) < columns.shape[1]) & (codes[tied] == 1).any(1, True)
    return codes.index_add_(0, tied, (away & resting).byte(), alpha=_AWAY)


def find_levels(codes: Tensor, targets: Tensor) -> Levels:
    """The factors of the columns `targets`, from all columns `coded`."""
    levels = _dummies(_as_dummies(codes), targets)
    if not (codes[targets] >= _AWAY).any():
        return levels
    return levels._replace(others=united(levels.others, _slopes(codes, targets)))


def united(*lists: Tensor) -> Tensor:
    """The union of lists of columns, each `(k, any)` and padded with −1."""
    kin = torch.cat(lists, 1).sort(descending=True).values
    kin[:, 1:].masked_fill_(kin.diff() == 0, -1)
    return kin[:, (kin >= 0).any(0)]


def _as_dummies(codes: Tensor) -> Tensor:
    """`codes` with the columns of factors that are coded 1, 0, −1 read as those of dummies.

    They have three values, and share their lowest rows. A level that never occurs has only two.
    """
    three = (codes >= _AWAY).any(1) & (codes != _AWAY + 1).all(1)
    if not three.any():
        return codes
    few = (three | (codes % 2 == 0).all(1)).nonzero()[:, 0]
    kind = (codes[few] % _AWAY == 0).unique(return_inverse=True, dim=0)[1]
    members = few[kind[three[few]].bincount(minlength=len(few))[kind] > 1]
    high = codes[members] == _AWAY + 2
    return codes.index_copy(0, members, (2 * high).where(high.any(1, True), 1).to(codes))


def _slopes(codes: Tensor, targets: Tensor) -> Tensor:
    """The other columns of each target's factor, if that is one's codes times a covariate."""
    away = codes >= _AWAY
    used = away.any(1)
    places, rows = used.nonzero()[:, 0].cpu().numpy(), _off_reference(away[used]).cpu().numpy()
    # A level of one row or none has at most two values, and does not end a run.
    graded = (codes % 2 == 1).any(1) & (codes != 1).any(1)
    starts = _runs(rows, graded.cumsum(0)[used].cpu().numpy())
    factors, marks = [np.flatnonzero(starts == start) for start in starts], rows.astype(np.float32)
    if len(places) <= _MOST_SEARCHES and _excess(marks, factors) > _HINT:
        _gather(marks, factors, starts >= 0, _PATIENCE)

    def real(members: Index) -> bool:
        return 2 * marks[members].sum() > marks.shape[1] or _beyond_chance(marks, members)

    wanted = np.flatnonzero(np.isin(places, targets.cpu().numpy()))
    return _padded(places, factors, wanted[[real(factors[j]) for j in wanted]], targets)


def _off_reference(away: Tensor) -> Tensor:
    """`away` without the reference level of effect codes, the only rows that neighbours share."""
    shared = away[:-1] & away[1:]
    shared = shared[1:] & (shared[:-1] == shared[1:]).all(1, True)
    own = away.clone()
    for first in range(3):
        own[first : first + len(shared)] &= ~shared
    return own.where(own.any(1, True), away)


def _padded(places: Index, factors: list[Index], wanted: Index, targets: Tensor) -> Tensor:
    """`Levels.others`, from the `factors` of the `wanted` among the columns `places`."""
    others = {places[j]: places[factors[j][factors[j] != j]] for j in wanted}
    return pad_sequence([targets.new_tensor(others.get(j, [])) for j in targets.tolist()], True, -1)


def _dummies(codes: Tensor, targets: Tensor) -> Levels:
    """A factor is a set of two-valued columns, of which at most one is high in any row.

    That survives centring and scaling. Its columns must be neighbours, or too many for chance.
    """
    on, binary = codes >= 2, (codes % 2 == 0).all(1)
    if not binary[targets].any():
        return Levels.none(targets, codes.shape[1])
    # The searches take a few small steps for each column, which the host does best.
    places, rows = binary.nonzero()[:, 0].cpu().numpy(), on[binary].cpu().numpy()
    # A level that never occurs leaves a constant column, which does not end a run.
    starts = _runs(rows, on.any(1).cumsum(0)[binary].cpu().numpy())
    wanted = np.isin(places, targets.cpu().numpy())
    factors = [np.flatnonzero(starts == start) for start in starts]
    marks = rows.astype(np.float32)
    thorough = len(places) <= _MOST_SEARCHES and _excess(marks, []) > _HINT
    runs = list(factors)
    _gather(marks, factors, wanted | thorough, _PATIENCE if thorough else _HASTE)
    # What a search from some columns finds must not change the answer for others.
    stray, lacking = _strays(marks, factors if thorough else runs, starts)
    if thorough and _excess(marks, factors) > _PROOF:
        _suspect(marks, factors)
    # One-row levels for most of the rows are an identity matrix. Its columns are orthogonal, or
    # nearly so once centred, and projecting each off all the others would take p⁴ steps.
    single = marks.sum(1) == 1
    wanted &= [2 * len(kin) <= codes.shape[1] or not single[kin].all() for kin in factors]
    return Levels(
        _padded(places, factors, np.flatnonzero(wanted), targets),
        targets.new_zeros(len(codes)).masked_scatter(binary, targets.new_tensor(stray))[targets],
        on.new_tensor(lacking),
    )


def _runs(rows: NDArray[np.bool_], places: Index) -> Index:
    """For each column, the first of its run of neighbours that are never high together."""
    starts, taken = np.arange(len(rows)), rows[0]
    for j in range(1, len(rows)):
        if places[j] == places[j - 1] + 1 and not (taken & rows[j]).any():
            starts[j], taken = starts[j - 1], taken | rows[j]
        else:
            taken = rows[j]
    return starts


def _excess(marks: Marks, factors: list[Index]) -> float:
    """The pairs that are never high together, beyond chance and known `factors`, as a z-score."""
    sizes, kinds = np.unique(marks.sum(1).astype(int), return_inverse=True)
    chance = np.exp(_log_apart(marks.shape[1], sizes[:, None], sizes))[np.ix_(kinds, kinds)]
    excess, variance = (marks @ marks.T == 0) - chance, chance * (1 - chance)
    for j, members in enumerate(factors):
        excess[j, members] = 0
    return float(np.triu(excess, 1).sum() / max(np.triu(variance, 1).sum(), 1e-12) ** 0.5)


def _gather(marks: Marks, factors: list[Index], seeds: NDArray[np.bool_], patience: int) -> None:
    """Enlarge each column's entry in `factors` by the sets that searches from the `seeds` find.

    A search can miss, but one hit serves all levels, and takes them out of the others' way.
    """
    sizes = marks.sum(1)

    def whole(members: Index) -> bool:
        left = marks.shape[1] - sizes[members].sum()
        return bool(left <= 1.5 * sizes[members].max()) and _beyond_chance(marks, members)

    unsettled, misses = np.ones(len(marks), dtype=bool), 0
    for run in {members[0]: members for members in factors if len(members) > 1}.values():
        unsettled[run] = not whole(run)
    for j in np.flatnonzero(seeds):
        candidates = np.flatnonzero(unsettled & (marks @ marks[j] == 0)) if unsettled[j] else ()
        if not 0 < len(candidates) <= _MOST_CANDIDATES:
            continue
        steps, misses = _MOST_STEPS if misses < patience else _STEPS, misses + 1
        members = np.r_[j, np.take(candidates, _packing(marks[candidates], steps))]
        if _beyond_chance(marks, members):
            unsettled[members] = not whole(members)
            misses *= bool(unsettled[j])
            for k in members:
                factors[k] = max(factors[k], members, key=len)


def _strays(marks: Marks, factors: list[Index], starts: Index) -> tuple[Index, NDArray[np.bool_]]:
    """`Levels.stray` for every column, and `Levels.lacking`.

    With fewer rows to a level than there are factors, no known search separates them. They still
    show, since the sum of their runs varies less than that of independent ones would.
    """
    n, sizes = marks.shape[1], marks.sum(1)
    loose = np.ones(len(marks), dtype=bool)
    for members in map(np.array, {tuple(members) for members in factors if len(members) > 1}):
        # A search mixes up tiny levels of different factors.
        firm = np.ptp(starts[members]) == 0 or np.quantile(sizes[members], 0.25) > _TINY
        loose[members] &= not (firm and _beyond_chance(marks, members))
    shares, total = np.bincount(starts, loose * sizes / n), loose @ marks
    if not total.var() < (shares * (1 - shares)).sum() * math.exp(-_PROOF * (2 / n) ** 0.5):
        return np.zeros_like(starts), np.zeros(n, dtype=bool)
    # A column that meets most others has few candidates, and `_suspect` takes them all.
    many = loose.sum() * np.exp(-sizes * sizes[loose].mean() / n) > n / 4
    return (loose & many) * int(np.median(sizes[loose])), total < total.max()


def _suspect(marks: Marks, factors: list[Index]) -> None:
    """Give each column without a factor all that could be in it, or the commonest n/4 of those.

    A factor whose reference level holds most rows cannot be told from chance.
    """
    sizes, n = marks.sum(1), marks.shape[1]
    for j, apart in enumerate(marks @ marks.T == 0):
        if apart.sum() <= n and not _beyond_chance(marks, factors[j]):
            candidates = np.flatnonzero(apart)
            factors[j] = candidates[np.argsort(-sizes[candidates], kind="stable")[: n // 4]]


def _packing(marks: Marks, steps: int) -> list[int]:
    """Columns that are never high together, and between them cover many rows.

    Multiplicative steps weigh the columns so that their sum is 1 in every row. Counting only part
    of a column's overlap with itself makes whole columns win over mixtures.
    """
    overlap = marks @ marks.T
    sizes, weights = overlap.diagonal(), np.ones_like(overlap[0])
    crowding = (overlap - np.diag(_WHOLENESS * sizes)) / sizes[:, None]
    weights /= (crowding @ weights).mean()
    for _ in range(steps):
        weights = (weights * (crowding @ weights) ** -_OVERSHOOT).clip(1e-9, 3)
    members = []
    while weights.any():
        members.append(int(weights.argmax()))
        weights = weights * (overlap[members[-1]] == 0)
    return members


def _beyond_chance(marks: Marks, members: Index) -> bool:
    """Whether independent columns would hardly hold any such set that is never high together."""
    sizes, (p, n) = marks[members].sum(1).astype(int), marks.shape
    avoids = _log_apart(n, sizes.cumsum() - sizes, sizes).sum()
    return bool(avoids + math.log(math.comb(p, len(members) - 1)) < math.log(_CHANCE))


def _log_apart(n: int, one: Index, other: Index) -> NDArray[np.float64]:
    """The log of the chance that random sets of these sizes, among n rows, share none."""
    from scipy.special import gammaln

    room = (n + 1 - one - other).clip(0)
    return gammaln(n + 1 - one) + gammaln(n + 1 - other) - gammaln(room) - gammaln(n + 1)
