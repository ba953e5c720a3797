"""The relatives of each column, and what is left of it without them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.inference.factors import united
from torchgeo_inv.inference.hubs import families
from torchgeo_inv.inference.mates import mates
from torchgeo_inv.inference.progress import tracked
from torchgeo_inv.inference.shared import shared_selection
from torchgeo_inv.inference.windows import partners
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import Dense, Operator
from torchgeo_inv.solvers.greedy import ANY, Selection, forward_residuals

_BLOCK = 2**20
_MANY = 64
_CLEAR = 1.2
"""The share of the usual z-score that ties a group's column to a main effect."""


@dataclass(frozen=True)
class Selector:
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
        found = self._beside(index, given, most)
        kin, residual = families(design, n, index, given, found, self, among), found.residual
        if len(items := (kin >= 0).any(1).nonzero()[:, 0]):
            given = united(given, kin)
            again = self._beside(index[items], given[items], most)
            residual = residual.index_copy(0, items, again.residual)
        return residual, (given < 0).all(1), found.nearest[:, 0]

    def _beside(self, targets: Tensor, given: Tensor, most: int) -> Selection:
        """The usual selection, in which many targets with many `given` columns share their work."""
        many = (given >= 0).sum(1) > _MANY
        if not isinstance(self.design, Dense) or many.sum() <= _MANY:
            return self(targets, given, 1, most)
        parts = [shared_selection(self.design, targets[many], given[many], self.threshold(), most)]
        if not many.all():
            parts.append(self(targets[~many], given[~many], 1, most))
        order = (~many).byte().argsort(stable=True).argsort()
        return Selection(*(field[order] for field in Selection.joined(parts)))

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
