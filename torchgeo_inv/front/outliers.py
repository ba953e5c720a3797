"""Robust PCA's gross entries, which cross-validation cannot judge."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.calibration import best_fit, sigma_at
from torchgeo_inv.front.held_out import held_out
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.implicit import Map
from torchgeo_inv.lifted import SparsePlusLowRank
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.norms.parts import Parts
from torchgeo_inv.operators import Entries
from torchgeo_inv.programs import PenalizedProgram, Problem
from torchgeo_inv.solvers import solve

_GROSS = 4.0
"""An outlier lies this many σ from the low-rank part."""
_CAUTION = 0.5
"""Without it, a sparse part that absorbs the noise can win by chance, and leave too low a σ̂."""
_LEFT = 0.1
"""What the first fit leaves of an entry at most, as a share of their typical deviation."""
_FLAT = 1e-3
"""The least typical deviation, as a share of that of the entries which deviate."""
_LEAP, _TOL = 10, 1e-3


@dataclass(frozen=True)
class Outliers:
    """The gross entries of a sparse plus low-rank matrix.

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
        sparse = _first_sparse(raw, weights, intercept)
        clean = raw.y - raw.design(sparse)
        low, high = clean[weights > 0].aminmax()
        excess = sparse - sparse.clamp(low - high, high - low)
        centre = weights @ clean / weights.sum() * intercept
        raw = replace(raw, y=raw.y - raw.design(excess) - centre)
        tamed = Standardized.of(raw, weights, False, False)
        problem, pilot = tamed.problem, best_fit(tamed.problem, _CAUTION)
        sigma = sigma_at(problem, pilot)[0]
        gross = (problem.y - problem.design(pilot.latent[1])).abs() > _GROSS * sigma
        return cls(excess, centre, tamed, gross, sigma)

    def restore(self, coef: Tensor, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From a fit of `tamed`, the coefficients, their two parts and the intercept."""
        return coef + self.excess, torch.stack([latent[0] + self.excess, latent[1]]), self.centre

    def held_out(self, folds: Standardized, test: Tensor) -> Map:
        """The errors on the other entries, unless that leaves nothing to test on.

        A fold can keep too little of a line to tell its outliers. Under squares, the few gross
        errors that follow would choose λ, so the loss is Cauchy's.
        """
        kept, unit = test * ~self.gross, or_one(_GROSS * self.sigma) ** 2
        return held_out(folds, kept if kept.any() else test, lambda r: unit * (r**2 / unit).log1p())


def _first_sparse(raw: Problem, weights: Tensor, intercept: bool) -> Tensor:
    """A sparse part that holds the gross entries. Their size does not enter its λ."""
    middle = raw.y[weights > 0].median()
    deviations = (raw.y - middle)[weights > 0].abs()
    # On a constant background, only the gross entries deviate at all.
    typical = deviations.median().maximum(
        _FLAT * deviations[deviations > 0].median().nan_to_num(1.0)
    )
    raw = replace(raw, y=raw.y - middle * intercept)
    problem = Standardized.of(raw, weights, False, False).problem
    parts = problem.lift.norm
    assert isinstance(parts, Parts)
    least = _LEFT * typical / (parts.gamma * raw.design.n)
    lam, sparse = problem.lam_max(), raw.y.new_zeros(raw.design.shape)
    # They are peeled off in stages, since one solve's steps and error grow with their size.
    while lam > least:
        lam = (lam / _LEAP).maximum(least)
        rest = replace(problem, y=problem.y - problem.design(sparse))
        sparse = sparse + solve(PenalizedProgram, rest, lam, tol=_TOL, strict=False).latent[0]
    return sparse
