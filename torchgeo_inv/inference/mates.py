"""The other columns of a group that the norm selects as a whole.

A group's entries are shrunk together. If its columns are correlated, each score would pick up the
error of all, though no one of them explains enough to be selected.
"""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.lifted import GroupL2
from torchgeo_inv.norms import Blocks, Norm
from torchgeo_inv.operators import WORKSPACE, Operator

_BEYOND_CHANCE, _LARGEST = 3.0, 2 / 3


@torch.no_grad()
def mates(design: Operator, targets: Tensor, norm: Norm | None, n: int) -> Tensor:
    """For each target, the rest of its group if that is correlated beyond chance, padded with −1.

    Of several groups the largest counts, and none of over 2n/3 columns.

    Args:
        design: One design, whose columns have unit length or are zero.
        targets: `(k,)` positions among them.
        norm: The structure.
        n: The number of rows that count.
    """
    if not isinstance(norm, GroupL2):
        return targets.new_empty(len(targets), 0)
    lift, entries = norm.lift(design.shape), torch.arange(design.p, device=targets.device)
    assert isinstance(lift.norm, Blocks)
    labels = lift.norm.labels.to(targets.device)
    # Where groups overlap, the lifted variable has a copy of an entry for each.
    entries = entries if lift.atoms is None else lift.atoms.adjoint(entries)
    sizes = labels.bincount()
    starts, count = sizes.cumsum(0) - sizes, len(sizes)
    sizes = sizes * (sizes <= _LARGEST * n)
    keys = targets.new_zeros(design.p)
    keys.scatter_reduce_(0, entries, sizes[labels] * count + labels, "amax")
    groups, own = (keys[targets] % count).unique(return_inverse=True)
    place = torch.arange(max(1, int(sizes[groups].amax())), device=targets.device)
    slots = (starts[groups, None] + place).clamp(max=len(entries) - 1)
    table = entries[labels.argsort(stable=True)][slots].where(place < sizes[groups, None], -1)
    parts = table.split(max(1, room(WORKSPACE, place) // (len(place) * design.n)))
    kin = table.where(torch.cat([_correlated(design, part, n) for part in parts])[:, None], -1)[own]
    return kin.where(kin != targets[:, None], -1)


def _correlated(design: Operator, table: Tensor, n: int) -> Tensor:
    """Which rows of `table` name columns whose squared correlations sum to more than by chance."""
    columns = design.columns(table.clamp(min=0).view(1, -1), ()).reshape(*table.shape, -1)
    columns, size = columns * (table >= 0)[..., None], (table >= 0).sum(1)
    total, pairs = n * (columns @ columns.mT).triu_(1).square_().sum((1, 2)), size * (size - 1) / 2
    return total > pairs + _BEYOND_CHANCE * (2 * pairs).sqrt()
