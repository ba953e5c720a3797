"""Robust PCA's gross entries, which cross-validation cannot judge."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.calibration import best_fit, estimate_sigma
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.lifted import SparsePlusLowRank
from torchgeo_inv.operators import Entries

_GROSS = 4.0
"""An outlier lies this many σ from the low-rank part."""
_CAUTION = 0.5
"""Without it, a sparse part that absorbs the noise can win by chance, and leave too low a σ̂."""


@dataclass(frozen=True)
class Outliers:
    """The gross entries of a sparse plus low-rank matrix, by generalised cross-validation.

    No fit can predict one that it has not seen, and their squares would drown all other errors.
    Once in the sparse part an entry pulls alike at any size, but it drags the mean along, and puts
    λ_max far above the λ that matter.

    Attributes:
        excess: What they have beyond the range of the other entries, as a matrix.
        centre: The intercept, which is the mean without them.
        tamed: The data less `excess` and `centre`.
        gross: Which observations they are, `(n,)`.
        sigma: The level of the noise.
    """

    excess: Tensor
    centre: Tensor
    tamed: Standardized
    gross: Tensor
    sigma: Tensor

    @classmethod
    def of(cls, whole: Standardized, weights: Tensor, intercept: bool) -> Outliers | None:
        """None unless `whole` observes entries of such a matrix."""
        raw = whole.raw
        if not (isinstance(raw.design, Entries) and isinstance(raw.norm, SparsePlusLowRank)):
            return None
        problem, pilot = whole.problem, best_fit(whole.problem, _CAUTION)
        sparse = pilot.latent[0]
        clean = raw.y - raw.design(sparse)
        low, high = clean[weights > 0].aminmax()
        excess = sparse - sparse.clamp(low - high, high - low)
        centre = weights @ clean / weights.sum() * intercept
        raw = replace(raw, y=raw.y - raw.design(excess) - centre)
        tamed = Standardized.of(raw, weights, False, False)
        if excess.any():
            problem, pilot = tamed.problem, best_fit(tamed.problem, _CAUTION)
        sigma = estimate_sigma(problem, pilot)
        gross = (problem.y - problem.design(pilot.latent[1])).abs() > _GROSS * sigma
        return cls(excess, centre, tamed, gross, sigma)

    def restore(self, coef: Tensor, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From a fit of `tamed`, the coefficients, their two parts and the intercept."""
        return coef + self.excess, torch.stack([latent[0] + self.excess, latent[1]]), self.centre

    def left_out(self, test: Tensor) -> Tensor:
        """The weights `test` without them, unless that leaves nothing to test on."""
        kept = test * ~self.gross
        return kept if kept.any() else test
