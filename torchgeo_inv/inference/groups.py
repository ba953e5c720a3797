"""Groups of rows with their own slopes: many columns that rest at one value outside those rows.

Such a group is nearly a regression of its own. Its columns agree by chance as much as its few rows
let them, and the pilot spends its own degrees of freedom there, and makes its own error.
"""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.inference.pilot import Pilot
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.randomness import gaussian

_TIE, _SAMPLE = 1e-9, 48
"""The rounding of a unit column, and the number of rows that show its commonest value."""
_PROBES, _STEPS = 20, 4
_FEWEST, _LARGEST = 8, 0.8
"""The least number of rows in a group, and the largest share of them."""
_PEERS = 0.25
"""A group's least number of columns to a row. Fewer can all be projected out of one another."""
_WITHIN = 0.85
"""The share of a column that must lie in its group, and of a group's entries that must be such."""
_PRIOR = 15
"""The rows that the pooled noise level is worth beside a group's own."""
_LEAST_ROOM = 0.2


@dataclass(frozen=True)
class Groups:
    """Those of one design or a batch of them, numbered from 1 and below n.

    Attributes:
        rows: Each row's group, or 0 if it has none, as under a reference level, `(*designs, n)`.
        columns: Each column's group, or 0 if it is shared, as a main effect is, `(*designs, p)`.
    """

    rows: Tensor
    columns: Tensor

    @classmethod
    def none(cls, unit: Tensor) -> Groups:
        """For columns `(p, n)` that have none."""
        return cls(*(unit.new_zeros(size, dtype=torch.long) for size in reversed(unit.shape)))

    @classmethod
    @torch.no_grad()
    def of(cls, unit: Tensor) -> Groups:
        """Those of the columns `(p, n)`, of unit length.

        A step averages a vector over the rows where each column is away from its commonest value,
        and then over each row's such columns. Random vectors soon level out within a group, so
        their signs name it, even if a few columns reach across.
        """
        n, none = unit.shape[1], cls.none(unit)
        probes = gaussian((n, _PROBES), unit)
        sample = (unit[:, probes[:, 0].argsort()[:_SAMPLE]] / _TIE).round_().sort().values
        if sample.diff().all():
            return none
        away = (unit - _TIE * sample.mode(keepdim=True).values).abs_().gt_(_TIE)
        away /= or_one(away.sum(1, True))

        def step(marks: Tensor, taken: Tensor) -> Tensor:
            return away.T @ (away @ marks * taken[:, None]) / or_one(taken @ away)[:, None]

        # Shared columns would slowly even out the groups too. They show by rows that differ.
        marks = reduce(step, [torch.ones_like(unit[:, 0])] * _STEPS, probes)
        marks -= marks.mean(0)
        local = ((away @ marks).square().sum(1) > away @ (_WITHIN * marks.square().sum(1))).to(unit)
        if not local.any():
            return none
        marks = reduce(step, [local] * (2 * _STEPS), probes)
        bits = 2 ** torch.arange(_PROBES, device=unit.device)
        # The first name is that of the rows which no step reaches.
        names = pad(((torch.cat([marks, away @ marks]) > 0) * bits).sum(1), (1, 0))
        rows, columns = names.unique(return_inverse=True)[1][1:].split([n, len(unit)])
        columns = columns * ((away * (rows == columns[:, None])).sum(1) > _WITHIN)

        def totals(groups: Tensor, values: Tensor) -> Tensor:
            return unit.new_zeros(len(names)).index_add(0, groups, values)

        size, own = totals(rows, torch.ones_like(unit[0])), totals(columns, local)
        real = (own > _PEERS * size) & (own > _WITHIN * totals(rows, local @ away))
        real &= (size >= _FEWEST) & (size < _LARGEST * n)
        real[0] = False
        numbers = real.cumsum(0) * real
        return cls(numbers[rows], numbers[columns])

    def shares(self) -> Tensor:
        """For one design, the share of the rows in each column's group, `(p,)`, and 1 if shared.

        They are rounded, so that groups of like size can be taken together.
        """
        shares = self.rows.bincount()[self.columns].double() / len(self.rows)
        return (3 * shares.log2()).round().div(3).exp2().where(self.columns > 0, 1)

    def apportioned(self, pilot: Pilot, lengths: Tensor, robust: bool) -> Pilot:
        """The ℓ1 `pilot` with each group's own 1 − df/n and noise level.

        The columns have these `lengths`, `(*designs, p)`.
        """
        if not self.rows.any():
            return pilot
        residual, n = pilot.residual, pilot.residual.shape[-1]
        rows = self.rows.expand_as(residual)

        def totals(groups: Tensor, values: Tensor) -> Tensor:
            return torch.zeros_like(residual).scatter_add(-1, groups, values).gather(-1, rows)

        size, df = totals(rows, torch.ones_like(residual)), (n - pilot.dof.detach())[..., None]
        # The default pilot is not exactly sparse, so its largest terms stand for its support.
        order = (pilot.theta.abs() * lengths).argsort(dim=-1, descending=True, stable=True)
        groups = self.columns.expand_as(order).gather(-1, order)
        used = (torch.arange(order.shape[-1], device=df.device) < df) & (groups > 0)
        usual = 1 - df / n
        room = usual + used.sum(-1, True) / n - totals(groups, used.to(df)) / size
        gain = usual / room.maximum(_LEAST_ROOM * usual)
        if robust:
            return replace(pilot, residual=gain * residual, spread=gain * pilot.spread)
        squares = (gain * residual).square() / or_one(residual.square().mean(-1, True))
        level = (totals(rows, squares) + _PRIOR * gain) / (size + _PRIOR)
        return replace(pilot, residual=gain * residual, spread=level.sqrt() * pilot.spread)
