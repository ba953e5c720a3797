"""Dummy-coded factors: columns that explain one another only all together."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_MOST_CANDIDATES = 256
_CHANCE = 0.01


@torch.no_grad()
def coded(columns: Tensor) -> Tensor:
    """For `(p, n)`, 2 where a column is at its highest, 0 at its lowest, and 1 in between."""
    low, high = columns.aminmax(dim=1, keepdim=True)
    margin = 1e-9 * (high - low)
    return ((columns > high - margin).byte() + (columns >= low + margin)).where(high > low, 1)


def other_levels(codes: Tensor, targets: Tensor) -> Tensor:
    """The other columns of each target's factor, `(k, most)`, padded with −1.

    A factor is a set of two-valued columns, given `coded`, of which at most one is high in any row.
    That survives centring and scaling. Its columns must be neighbours, or too many for chance.
    """
    on, binary = codes == 2, (codes != 1).all(1)
    if not binary[targets].any():
        return targets.new_zeros(len(targets), 0)
    # The searches take a few small steps for each column, which the host does best.
    places, rows = binary.nonzero()[:, 0].cpu().numpy(), on[binary].cpu().numpy()
    starts, marks = _runs(rows, places), rows.astype(np.float32)

    def others(target: int) -> Tensor:
        j = int(np.searchsorted(places, target))
        if j == len(places) or places[j] != target:
            return targets[:0]
        members = max(np.flatnonzero(starts == starts[j]), _scattered(marks, j), key=len)
        return targets.new_tensor(places[members[members != j]])

    return pad_sequence([others(target) for target in targets.tolist()], True, -1)


def _runs(rows: NDArray[np.bool_], places: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each column, the first of its run of neighbours that are never high together."""
    starts, taken = np.arange(len(rows)), rows[0]
    for j in range(1, len(rows)):
        if places[j] == places[j - 1] + 1 and not (taken & rows[j]).any():
            starts[j], taken = starts[j - 1], taken | rows[j]
        else:
            taken = rows[j]
    return starts


def _scattered(marks: NDArray[np.float32], j: int) -> NDArray[np.intp]:
    """Column j, with a set of others that are never high together, if chance cannot explain it."""
    from scipy.stats import hypergeom

    candidates, members = np.flatnonzero(marks @ marks[j] == 0), [j]
    if not 0 < len(candidates) <= _MOST_CANDIDATES:
        return np.array(members)
    apart = marks[candidates] @ marks[candidates].T == 0
    while len(candidates):
        # A true level avoids all the other levels, and a chance one only a few.
        best = apart.sum(1).argmax()
        members.append(candidates[best])
        candidates, apart = candidates[apart[best]], apart[np.ix_(apart[best], apart[best])]
    sizes = marks[members].sum(1)
    avoids = hypergeom.logpmf(0, marks.shape[1], sizes.cumsum()[:-1], sizes[1:])
    return np.array(members if (avoids + np.log(len(marks))).sum() < np.log(_CHANCE) else [j])
