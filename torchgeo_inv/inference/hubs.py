"""A column that many others drive, as confounders drive a treatment.

Given such a hub, its parents are correlated with one another. Each pair is too weakly so for
forward selection, but the pilot's errors in all of them add up. The hub's own selection names them.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchgeo_inv.operators import Operator
from torchgeo_inv.solvers.greedy import DEPENDENT, Selection

type Select = Callable[[Tensor, Tensor, float, int], Selection]
"""From targets, their given columns, a share of the usual z-score, and the most columns to take."""

_FEWEST, _EVEN = 4, 3.0
"""The parents of a hub, and how many of equal weight they must be worth."""
_LARGEST = 0.125
"""A share of the rows. Longer selections run on by chance, or on factors that all columns share."""
_MARGIN, _TWIN = 2.5, 0.75
_SAMPLE, _RARE = 48, 2.0
_LENIENT = 0.87
"""A known hub has more parents than pass the usual threshold."""


@torch.no_grad()
def families(
    design: Operator, n: int, targets: Tensor, given: Tensor, found: Selection, select: Select
) -> Tensor:
    """For each target, the hub that it is or drives, with its parents: `(k, any)`, −1 for none.

    A target looks among its nearest columns, so its answer does not depend on the other targets.

    Args:
        design: One design, whose columns have unit length or are zero.
        n: The number of its rows that count.
        targets: `(k,)` positions among its columns.
        given: `(k, any)`, the columns from which their selection started.
        found: That selection.
        select: What made it.
    """
    p, most = design.p, int(_LARGEST * n)
    if most < _FEWEST:
        return given[:, :0]

    def alone(columns: Tensor, share: float, most: int) -> Selection:
        return select(columns, given.new_empty(len(columns), 0), share, most)

    near, plain = torch.cat([targets[:, None], found.nearest], 1), (given < 0).all(1)
    hubs, others = targets[plain], near.unique()
    evidence = _evidence(found, n, p, most)[plain]
    if len(others := others[~torch.isin(others, hubs)]):
        rest = _evidence(alone(others, 1, most + 1), n, p, most)
        hubs, evidence = torch.cat([hubs, others]), torch.cat([evidence, rest])
    if (evidence > 0).any():
        # On most real designs many columns look so. A hub must stand out among those too.
        # The sample follows the sums of G, so as to ignore the order of the rows and the columns.
        sums = design.rmatvec(design.matvec(evidence.new_ones(p)))
        sample = sums.argsort()[:: math.ceil(p / _SAMPLE)]
        usual = _evidence(alone(sample, 1, most), n, p, most).quantile(0.95)
        evidence = evidence - _RARE * usual.relu()
    if not len(hubs := hubs[evidence > 0]):
        return given[:, :0]
    parents = alone(hubs, _LENIENT, most).chosen
    members, slot = torch.cat([hubs[:, None], parents], 1), targets.new_full((p,), -1)
    slot[hubs] = torch.arange(len(hubs), device=hubs.device)
    own, places = targets[:, None], slot[near]
    # Where each column has as many partners as the next, none is a hub to the others.
    larger = (members >= 0).sum(1)[places] > 2 * (found.chosen >= 0).sum(1, True)
    pairs = (hubs[:, None] * p + members)[members >= 0]
    # A factor's level keeps its own selection, since one without its factor turns on ties.
    related = torch.isin(near * p + own, pairs) & larger.where(near != own, plain[:, None])
    kin = members[places.gather(1, related.byte().argmax(1, True))[:, 0]]
    return kin.where(related.any(1, True) & (kin != own), -1)


def _evidence(found: Selection, n: int, p: int, most: int) -> Tensor:
    """By how much several partners of like weight beat the best set by chance; else 0 or less."""
    count, squares = (found.chosen >= 0).sum(1).to(found.residual), found.marginal.square()
    even = (squares.sum(1).square() >= _EVEN * squares.square().sum(1)) & (squares.amax(1) < _TWIN)
    log_sets = math.lgamma(p + 1) - (count + 1).lgamma() - (p - count + 1).lgamma()
    gain = (count - n) * found.residual.square().sum(1).clamp(min=DEPENDENT).log()
    return (gain - 2 * log_sets - _MARGIN * count) * ((count >= _FEWEST) & (count <= most) & even)
