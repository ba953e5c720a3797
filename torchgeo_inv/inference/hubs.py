"""A column that many others drive, as confounders drive a treatment.

Given such a hub, its parents are correlated with one another. Each pair is too weakly so for
forward selection, but the pilot's errors in all of them add up. The hub's own selection names them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.inference.factors import united
from torchgeo_inv.operators import Operator
from torchgeo_inv.solvers.greedy import ANY, DEPENDENT, Selection

type Select = Callable[[Tensor, Tensor, float, int, float], Selection]
"""From targets, given columns, a share of the usual z-score, and `forward_residuals`' last two."""

_FEWEST, _EVEN = 4, 3.0
"""The parents of a hub, and how many of equal weight they must be worth."""
_LARGEST = 0.125
"""A share of the rows. Longer selections run on by chance, or on factors that all columns share."""
_MARGIN, _TWIN = 2.5, 0.75
_SAMPLE, _RARE = 48, 2.0
_UNREACHED = 0.99
"""If a hub would need this R² to stand out, as among genotypes or words, there is none."""
_LENIENT = 0.87
"""A known hub has more parents than pass the usual threshold."""
_SIBLING = 0.15
"""The squared correlation from which a column may have the same parents, and so hide them."""
_AS_MUCH, _MOST_SIBLINGS = 0.8, 10
_FEW_COLUMNS, _FAMILIES, _CROWDED = 1024, 3, 0.2


@torch.no_grad()
def families(
    design: Operator,
    n: int,
    targets: Tensor,
    given: Tensor,
    found: Selection,
    select: Select,
    among: Tensor | None = None,
) -> Tensor:
    """For each target, the hubs that it is or drives, with their parents: `(k, any)`, −1 for none.

    A target looks among all columns if they are few, and else among its nearest. So its answer does
    not depend on the other targets.

    Args:
        design: One design, whose columns have unit length or are zero.
        n: The number of its rows that count.
        targets: `(k,)` positions among its columns.
        given: `(k, any)`, the columns from which their selection started.
        found: That selection.
        select: What made it.
        among: A mask of the columns for which `n` rows count, if not all. Only they can be hubs.
    """
    search, p = _Search(design, n, select, found.residual, among), design.p
    # Where selections are long, the search is dear, and it is worth asking first if it can succeed.
    long = (found.chosen >= 0).sum() >= _FEWEST * len(targets)
    if search.most < _FEWEST or (long and search.bar.isinf()):
        return given[:, :0]
    own, plain = targets[:, None], (given < 0).all(1)
    near = torch.cat([own, found.nearest], 1)
    others = torch.arange(p, device=targets.device) if p <= _FEW_COLUMNS else near.unique()
    others = search.eligible(others)
    hubs, hidden = search.hubs(targets[plain], Selection(*(v[plain] for v in found)), others)
    if not len(hubs):
        return given[:, :0]
    members = search.members(hubs, hidden)
    related = torch.isin(hubs * p + own, (hubs[:, None] * p + members)[members >= 0])
    if p > _FEW_COLUMNS:
        related &= torch.isin(own * p + hubs, own * p + near)
    # Where each column has as many partners as the next, none is a hub to the others.
    larger = (members >= 0).sum(1) > 2 * (found.chosen >= 0).sum(1, True)
    # A factor's level keeps its own selection, since one without its factor turns on ties.
    related &= larger.where(hubs != own, plain[:, None])
    first = (~related).byte().argsort(dim=1, stable=True)[:, :_FAMILIES]
    # Further families must leave the target most of its rows.
    counts, taken = (members >= 0).sum(1)[first].cumsum(1), related.gather(1, first)
    taken[:, 1:] &= counts[:, 1:] <= _CROWDED * n
    kin = members[first].where(taken[..., None], -1).flatten(1)
    return kin.where(kin != own, -1)


@dataclass(frozen=True)
class _Search:
    """The search for hubs among the columns of `design`, with the arguments of `families`."""

    design: Operator
    n: int
    select: Select
    like: Tensor
    among: Tensor | None

    def eligible(self, columns: Tensor) -> Tensor:
        """Those of the `columns` that can be hubs."""
        return columns if self.among is None else columns[self.among[columns]]

    @property
    def most(self) -> int:
        """The most parents of a hub."""
        return int(_LARGEST * self.n)

    @cached_property
    def bar(self) -> Tensor:
        """The evidence that a hub needs, since on most real designs many columns look like one."""
        design = self.design
        # The sample follows the sums of G, so as to ignore the order of the rows and the columns.
        sums = design.rmatvec(design.matvec(self.like.new_ones(design.p)))
        sample = self.eligible(sums.argsort())
        sample = sample[:: math.ceil(len(sample) / _SAMPLE)]
        bar = _RARE * self._judged(sample, self._alone(sample)).amax(0).quantile(0.95).relu()
        return bar.where(bar < -self.n * math.log1p(-_UNREACHED), torch.inf)

    def hubs(self, known: Tensor, found: Selection, others: Tensor) -> tuple[Tensor, Tensor]:
        """The hubs, clearest first, and whether siblings hide each one's parents.

        They are sought among the `known` columns, whose selection is `found`, and the `others`.
        """
        columns, both = known, self._judged(known, found)
        if len(others := others[~torch.isin(others, known)]):
            columns = torch.cat([known, others])
            both = torch.cat([both, self._judged(others, self._alone(others))], 1)
        if (both > 0).any():
            both = both - self.bar
        evidence, order = both.amax(0).sort(descending=True)
        order = order[evidence > 0]
        return columns[order], (both[1] > both[0])[order]

    def members(self, hubs: Tensor, hidden: Tensor) -> Tensor:
        """Each hub with its parents, and with its siblings if it is `hidden`; padded with −1."""
        members = torch.cat([hubs[:, None], self._alone(hubs, _LENIENT).chosen], 1)
        if not hidden.any():
            return members
        behind = self._alone(hubs, _LENIENT, _SIBLING)
        siblings = behind.nearest.where(behind.closeness > _SIBLING, -1)[:, : self.most // 2]
        return united(members, torch.cat([behind.chosen, siblings], 1).where(hidden[:, None], -1))

    def _alone(self, columns: Tensor, share: float = 1, closest: float = ANY) -> Selection:
        # One step more shows whether a selection that is to be judged would run on.
        steps = self.most + (share == 1)
        return self.select(columns, columns.new_empty(len(columns), 0), share, steps, closest)

    def _judged(self, columns: Tensor, found: Selection) -> Tensor:
        """The evidence with and without siblings in the running, `(2, columns)`."""
        evidence = self._evidence(found).repeat(2, 1)
        close = (found.closeness > _SIBLING).sum(1)
        if (hidden := (close > 0) & (close <= _MOST_SIBLINGS)).any():
            behind = self._alone(columns[hidden], 1, _SIBLING)
            # Shared parents explain about as much as the sibling did. Distant neighbours do not.
            enough = _explained(behind) > _AS_MUCH * _explained(found)[hidden]
            evidence[1, hidden] = self._evidence(behind) * enough
        return evidence

    def _evidence(self, found: Selection) -> Tensor:
        """By how much several partners of like weight beat the best set by chance; else ≤ 0."""
        count, squares = (found.chosen >= 0).sum(1).to(found.residual), found.marginal.square()
        even = squares.sum(1).square() >= _EVEN * squares.square().sum(1)
        eligible = even & (squares.amax(1) < _TWIN) & (count >= _FEWEST) & (count <= self.most)
        p = self.design.p
        log_sets = math.lgamma(p + 1) - (count + 1).lgamma() - (p - count + 1).lgamma()
        gain = (count - self.n) * found.residual.square().sum(1).clamp(min=DEPENDENT).log()
        return (gain - 2 * log_sets - _MARGIN * count) * eligible


def _explained(found: Selection) -> Tensor:
    return 1 - found.residual.square().sum(1)
