"""Neighbouring columns that explain one another only all together, as a spline's basis does.

Forward selection misses them, since no one of them explains enough. A regression on a whole window
of columns does not.
"""

import math

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.operators import WORKSPACE, Operator, identity

_WIDEST, _SHIFTS = 64, 4
_RIDGE = 1e-10
_PARTNER, _FEWEST = 4.0, 3
"""A partner's z-score, and the fewest that count. Forward selection finds one on each side."""


@torch.no_grad()
def partners(design: Operator, targets: Tensor, known: Tensor, n: int) -> Tensor:
    """For each target, the run of columns from its first partner to its last, padded with −1.

    A partner explains it better than chance, given the rest of a window.

    Args:
        design: One design, whose columns have unit length or are zero.
        targets: `(k,)` positions among them.
        known: `(k, any)`. Partners that need no finding, and do not count.
        n: The number of rows that count.
    """
    width = min(n // 4, _WIDEST, design.p)
    if width < _SHIFTS:
        return targets.new_empty(len(targets), 0)
    stride, place = width // _SHIFTS, torch.arange(width, device=targets.device)
    starts = ((targets[:, None] // stride - place[:_SHIFTS]) * stride).clamp(0, design.p - width)
    distinct, window = starts.unique(return_inverse=True)
    parts = (distinct[:, None] + place).split(max(1, room(WORKSPACE, place) // (width * design.n)))
    inverse = torch.cat([_inverse_grams(design, index) for index in parts])
    inflations = inverse.diagonal(dim1=1, dim2=2)
    inflation, best = inflations[window, targets[:, None] - starts].max(1, True)
    start, window = starts.gather(1, best), window.gather(1, best)[:, 0]
    own = targets[:, None] - start
    partial = inverse[window, own[:, 0]].square() / (inflation * inflations[window])
    strong = partial > -math.expm1(-(_PARTNER**2) / (n - width))
    offsets = known - start
    strong.scatter_(1, offsets.where((offsets >= 0) & (offsets < width), own), False)
    enough = (strong & (place != own)).sum(1, True) >= _FEWEST
    passed = strong.scatter_(1, own, True).cumsum(1)
    within = (passed > 0) & (passed - strong.long() < passed[:, -1:]) & (place != own)
    return (start + place).where(within & enough, -1)


def _inverse_grams(design: Operator, index: Tensor) -> Tensor:
    columns = design.columns(index.view(1, -1), ()).reshape(*index.shape, -1)
    ridge = _RIDGE * identity(index.shape[1], columns)
    return torch.cholesky_inverse(torch.linalg.cholesky_ex(ridge.baddbmm(columns, columns.mT)).L)
