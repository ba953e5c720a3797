"""A batch in which each item takes one of two methods."""

from dataclasses import dataclass

from torch import Tensor

from torchgeo_inv.inference.errors import Errors, Weighted
from torchgeo_inv.inference.estimates import Estimates


@dataclass
class Either(Errors):
    """The errors `first` where `chosen`, `(*batch, 1)`, holds, and `second` elsewhere.

    Keeping them apart spares each item its own copy of a design's weights.
    """

    chosen: Tensor
    first: Errors
    second: Errors

    def __post_init__(self) -> None:
        self.n = self.first.n

    def variance(self) -> Tensor:
        return self.first.variance().where(self.chosen, self.second.variance())

    def simulate(self, noise: Tensor) -> Tensor:
        return self.first.simulate(noise).where(self.chosen, self.second.simulate(noise))

    def combine(self, mix: Tensor) -> Weighted:
        return self.first.combine(mix).where(self.chosen[..., 0], self.second.combine(mix))

    def dof(self, pooled: Tensor) -> Tensor:
        return self.first.dof(pooled).where(self.chosen, self.second.dof(pooled))


def either(chosen: Tensor, first: Estimates, second: Estimates) -> Estimates:
    """The entries `first` for the items `chosen`, `(*batch,)`, and `second` for the others."""
    each = chosen[..., None]
    return Estimates(
        first.value.where(each, second.value),
        Either(each, first.errors, second.errors),
        first.identification.where(each, second.identification),
        first.sigma.where(chosen, second.sigma),
        first.dof.where(chosen, second.dof),
        second.correction and second.correction.unless(each, first.correction),
        doubts=(*(v * each for v in first.doubts), *(v * ~each for v in second.doubts)),
    )
