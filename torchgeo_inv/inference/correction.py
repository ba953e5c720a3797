"""What the pilot's error does to several adjusted estimates together.

It passes into each estimate by chance, and each standard error counts it. But it is one error, and
shrinkage gives it a sign. So it adds up in a sum, and ties the estimates of a joint test.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import identity

_NOISE = 3.0
"""The variances by which noise alone rarely lets the terms of a correction agree."""
_ROUGHNESS = 2.0
"""The factor is 1 for a smooth pilot, and more for one that jumps. Set by simulation."""
_LINKED = 3.5
"""The standard errors beyond which a correlation between two scores is not chance."""


@dataclass(frozen=True)
class Correction:
    """What de-biasing added to the pilot's values of k quantities.

    Attributes:
        step: θ̃ − θ̂, `(*batch, k)`.
        terms: The sum of the squares of each step's terms, one for each entry of θ, `(*batch, k)`.
        adjusted: Which items have a pilot at all, `(*batch, 1)`.
    """

    step: Tensor
    terms: Tensor
    adjusted: Tensor

    @classmethod
    def of(cls, step: Tensor) -> Correction:
        """That of entries of θ."""
        return cls(step, step.square(), torch.ones_like(step[..., :1], dtype=torch.bool))

    def only(self, items: Tensor) -> Correction:
        """With none but for the `items`, `(*batch, 1)`."""
        return Correction(self.step * items, self.terms * items, self.adjusted & items)

    def combine(self, mix: Tensor) -> Correction:
        """That of m linear combinations, with weights `(m, k)`."""
        return Correction(self.step @ mix.T, self.terms @ mix.square().T, self.adjusted)

    def shared(self, variance: Tensor, dof: Tensor) -> Tensor:
        """The variance that shrinkage adds to quantities which sum it over several entries.

        The factor 1/(1 − df/n) undoes shrinkage only to a share 1/√(n − df), which gives Bellec and
        Zhang's term ⟨v, θ̂ − θ⟩²/(n − df). The steps' agreement beyond chance stands for that error.
        """
        agreement = self.step.square() - self.terms - _NOISE * variance
        return _ROUGHNESS * agreement.relu() / dof[..., None]


def crosstalk(scores: Tensor) -> Tensor:
    """B, such that a pilot's error h in q quantities puts −Bh into their estimates.

    `scores`, `(*batch, q, n)`, are orthogonal but for chance, except within clusters such as a
    column's neighbours. With C their Gram matrix and Γ its blocks on the clusters, B = CΓ⁻¹ − I.
    """
    length = or_one(torch.linalg.vector_norm(scores, dim=-1, keepdim=True))
    unit = scores / length
    gram = unit @ unit.mT
    with torch.no_grad():
        eye = identity(gram.shape[-1], gram)
        # Many twins are each other's weak correlates, and show only in the partial correlations.
        dual = normalize(torch.linalg.solve(gram + 1e-10 * eye, unit), dim=-1)
        linked = (_correlated(unit) | _correlated(dual)).to(gram) + eye
        for _ in range(len(eye).bit_length()):
            linked = (linked @ linked).sign()
    chance = gram * (1 - linked) @ torch.linalg.pinv(gram * linked, rtol=1e-12, hermitian=True)
    return length * chance / length.mT


def _correlated(unit: Tensor) -> Tensor:
    """Which pairs of unit rows agree beyond chance, by the delta method for a correlation."""
    correlation, squares, cubed = unit @ unit.mT, unit.square(), unit**3 @ unit.mT
    fourth = squares @ squares.mT
    own = fourth.diagonal(dim1=-2, dim2=-1)
    spread = (own[..., None] + own[..., None, :] + 2 * fourth) / 4
    variance = fourth - correlation * (cubed + cubed.mT) + correlation.square() * spread
    return correlation.square() > _LINKED**2 * variance
