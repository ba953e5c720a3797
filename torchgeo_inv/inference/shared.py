"""Forward selection for targets that are given nearly the same columns, as a factor's levels are.

Projecting each of k levels off all the others takes k³n steps. Half of them can go off the other
half together, and so on down, which leaves each target a few.
"""

import torch
from torch import Tensor

from torchgeo_inv.inference.factors import united
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense, Span
from torchgeo_inv.solvers.greedy import DEPENDENT, Selection, forward_residuals

_FEW, _SHARED = 16, 4
"""The most targets that are not halved, and the fewest columns worth a projection."""
_INFLATION = 1e6
"""Up to this, selection too would take each shared column for independent of the others."""


def shared_selection(
    design: Dense, targets: Tensor, given: Tensor, threshold: float, most: int
) -> Selection:
    """As `forward_residuals`, but with the `chosen` in another order."""
    unit = design.matrix.T.double()
    # The levels of a factor agree in their last one.
    order = given.amax(1).maximum(targets).argsort(stable=True)
    found = _halved(unit, targets[order], given[order], threshold, most)
    residual, chosen = found.residual[order.argsort()], found.chosen[order.argsort()]
    with torch.no_grad():
        # Correlations are those of the columns before any projection.
        first = forward_residuals(design, targets, given[:, :0], torch.inf, 1)
        marginal = (unit[targets] @ unit.T).gather(1, chosen.clamp(min=0)) * (chosen >= 0)
    return first._replace(residual=residual, chosen=chosen, marginal=marginal)


def _halved(unit: Tensor, targets: Tensor, given: Tensor, threshold: float, most: int) -> Selection:
    """A selection among the columns `unit`, `(p, n)`, of which `residual` and `chosen` count."""
    shared = (given + 1).flatten().bincount(minlength=len(unit) + 1)[1:] == len(targets)
    length = unit.new_ones(len(unit), 1)
    if (basis := _basis(unit[shared])) is None:
        shared = torch.zeros_like(shared)
    else:
        unit = torch.addmm(unit, unit @ basis.T, basis, alpha=-1)
        square = unit.square().sum(1, keepdim=True)
        length = or_one(square).sqrt()
        unit, given = unit * ((square > DEPENDENT) / length), given.masked_fill(shared[given], -1)
    if len(targets) <= _FEW:
        found = forward_residuals(Dense(unit.T, 1), targets, united(given), threshold, most)
    else:
        halves = zip(targets.chunk(2), given.chunk(2), strict=True)
        found = Selection.joined([_halved(unit, *half, threshold, most) for half in halves])
    chosen = torch.cat([shared.nonzero().T.expand(len(targets), -1), found.chosen], 1)
    residual, unknown = found.residual * length[targets], unit.new_zeros(chosen.shape)
    return found._replace(residual=residual, chosen=chosen, marginal=unknown)


def _basis(columns: Tensor) -> Tensor | None:
    """That of their span, unless they are few or nearly dependent."""
    if len(columns) < _SHARED:
        return None
    span = Span.of(columns)
    apart = span.rank == len(columns) and span.inverse.square().sum(1).amax() < _INFLATION
    return span.basis() if apart else None
