"""Which quantities the data cannot identify, and why."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from torchgeo_inv.inference.targets import Labels


class Flaw(IntEnum):
    """The reason that a quantity has no finite interval."""

    NONE = 0
    EMPTY = 1
    COLLINEAR = 2
    UNOBSERVED = 3
    UNLINKED = 4
    NO_SIGNAL = 5
    LOOSE = 6
    UNSEEN_ATOM = 7


_REASONS = {
    Flaw.EMPTY: "its column is constant or zero",
    Flaw.COLLINEAR: "it cannot be told apart from {partner}: their columns are duplicates, or "
    "collinear with a few others",
    Flaw.UNOBSERVED: "its row or column is observed too rarely for the matrix's rank",
    Flaw.UNLINKED: "no chain of observed entries links its row to its column",
    Flaw.LOOSE: "too few observed entries link its row to its column for the matrix's rank",
    Flaw.NO_SIGNAL: "no low-rank structure stands out from the noise",
    Flaw.UNSEEN_ATOM: "it is part of an atom that X maps to next to nothing, as it does a constant "
    "θ if its rows have one sum and there is an intercept. Take contrasts in which that atom "
    "cancels",
}


@dataclass(frozen=True)
class Identification:
    """The standing of k quantities.

    Attributes:
        flaw: A `Flaw` for each, `(*batch, k)`.
        partner: The column of X that a collinear one is confused with, `(*batch, k)`.
        drift: How each moves along the directions of θ that X cannot see, `(*batch, k, d)`, if
            all of those are known. A contrast that does not move is identified.
    """

    flaw: Tensor
    partner: Tensor
    drift: Tensor | None = None

    def take(self, index: Tensor) -> Identification:
        """The standing of the quantities `index`."""
        drift = None if self.drift is None else self.drift[..., index, :]
        return Identification(self.flaw[..., index], self.partner[..., index], drift)

    def where(self, chosen: Tensor, other: Identification) -> Identification:
        """This for the `chosen` items, `(*batch, 1)`, and `other`, with no drift, for the rest."""
        flaw, drift = self.flaw.where(chosen, other.flaw), self.drift
        if drift is not None:
            known = drift[..., drift.flatten(0, -2).any(0)] * chosen[..., None]
            drift = torch.cat([known, _own_directions((flaw != 0) & ~chosen)], -1)
        return Identification(flaw, self.partner.where(chosen, other.partner), drift)

    def joined(self, flaw: Tensor, drift: Tensor) -> Identification:
        """This, which has no drift, with a `flaw` for sound quantities that move by `drift`."""
        drift = torch.cat([drift, _own_directions(self.flaw != 0)], -1)
        return Identification(self.flaw + flaw, self.partner, drift)

    def scaled(self, scale: Tensor) -> Identification:
        """The standing of the quantities times `scale`, `(k,)`."""
        return self if self.drift is None else replace(self, drift=self.drift * scale[..., None])

    @torch.no_grad()
    def combine(self, mix: Tensor, digits: int = 6) -> Identification:
        """The standing of m linear combinations, whose weights `(m, k)` have so many `digits`."""
        flaw, worst = (self.flaw[..., None, :] * (mix != 0)).max(-1)
        partner = self.partner.gather(-1, worst)
        if self.drift is None:
            return Identification(flaw, partner)
        drift, most = mix @ self.drift, self.drift.norm(dim=-1) @ mix.abs().T
        return Identification(flaw * (drift.norm(dim=-1) > most / 10**digits), partner, drift)


def _own_directions(flawed: Tensor) -> Tensor:
    """A drift in which each `flawed` quantity moves alone, since its direction is not known."""
    places = torch.arange(flawed.shape[-1], device=flawed.device)
    return (places[:, None] == places[flawed.reshape(-1, len(places)).any(0)]) & flawed[..., None]


def reason(flaw: int, partner: int, columns: Labels) -> str:
    """The flaw in words."""
    return _REASONS[Flaw(flaw)].format(partner=columns[partner])
