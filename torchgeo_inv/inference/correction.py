"""What the pilot's error does to several adjusted estimates together.

It passes into each estimate by chance, and each standard error counts it. But it is one error, and
shrinkage gives it a sign. So it adds up in a sum, and ties the estimates of a joint test.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.inference.errors import Errors
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import identity

_NOISE = 3.0
"""The variances by which noise alone rarely lets the terms of a correction agree."""
_ROUGHNESS = 2.0
"""The factor is 1 for a smooth pilot, and more for one that jumps. Set by simulation."""
_LINKED = 3.5
"""The standard errors beyond which a correlation between two scores is not chance."""
_PROJECTED = 1e-9
_SAME_FACTOR = 2 / 3
"""The correlation of two dummies' slack. It serves sums in a factor and differences across two."""


@dataclass(frozen=True)
class Correction:
    """What de-biasing added to the pilot's values of k quantities.

    Attributes:
        step: θ̃ − θ̂, `(*batch, k)`.
        terms: The sum of the squares of each step's terms, one for each entry of θ, `(*batch, k)`.
        adjusted: Which items have a pilot at all, `(*batch, 1)`.
        columns: The entries' columns of X, laid out as the weights of their errors are.
        lengths: Those columns' lengths over their noise, `(*designs, entries)`.
        slack: The entries' `Rows.slack`, if they have any.
    """

    step: Tensor
    terms: Tensor
    adjusted: Tensor
    columns: Errors
    lengths: Tensor
    slack: Tensor | None = None

    @classmethod
    def of(cls, step: Tensor, columns: Errors, lengths: Tensor, slack: Tensor | None) -> Correction:
        """That of entries of θ."""
        adjusted = torch.ones_like(step[..., :1], dtype=torch.bool)
        return cls(step, step.square(), adjusted, columns, or_one(lengths), slack)

    def unless(self, items: Tensor, other: Correction | None) -> Correction:
        """With the `other` one, or none, for the `items`, `(*batch, 1)`."""
        step = self.step.where(~items, other.step if other else 0.0)
        adjusted = self.adjusted if other else self.adjusted & ~items
        return replace(self.with_step(step), adjusted=adjusted)

    def with_step(self, step: Tensor) -> Correction:
        """That of the same entries of θ, had they moved by `step`."""
        return replace(self, step=step, terms=step.square())

    def combine(self, mix: Tensor) -> Correction:
        """That of m linear combinations, with weights `(m, k)`."""
        return replace(self, step=self.step @ mix.T, terms=self.terms @ mix.square().T)

    def shared(self, variance: Tensor, dof: Tensor) -> Tensor:
        """The variance that shrinkage adds to quantities which sum it over several entries.

        The factor 1/(1 − df/n) undoes shrinkage only to a share 1/√(n − df), which gives Bellec and
        Zhang's term ⟨v, θ̂ − θ⟩²/(n − df). The steps' agreement beyond chance stands for that error.
        """
        agreement = self.step.square() - self.terms - _NOISE * variance
        return _ROUGHNESS * agreement.relu() / dof[..., None]

    def slack_variance(self, mix: Tensor | None) -> Tensor | float:
        """What `slack` adds to the variance of each entry, or of their combinations `mix`."""
        if self.slack is None:
            return 0.0
        slack = self.slack * self.adjusted
        if mix is None:
            return slack.square()
        return (slack.square() @ mix.square().T).lerp((slack @ mix.T).square(), _SAME_FACTOR)

    def covariance(self, variance: Tensor, dof: Tensor, mix: Tensor) -> Tensor:
        """What `shared` and `slack` add to the covariance of the combinations `mix`."""
        step = self.step
        shared = self.shared(variance, dof) / or_one(step.square())
        total = (shared.amax(-1, True) * step)[..., None] * step[..., None, :]
        if self.slack is None:
            return total
        loadings = mix * (self.slack * self.adjusted)[..., None, :]
        common = loadings.sum(-1, True)
        return total + (loadings @ loadings.mT).lerp(common * common.mT, _SAME_FACTOR)

    def crosstalk(self, scores: Tensor, mix: Tensor) -> Tensor:
        """B, such that a pilot's error h in the q combinations `mix` puts −Bh into their estimates.

        `scores`, `(*batch, q, n)`, are orthogonal but for chance, except within clusters such as a
        column's neighbours. Within those, B is the scores' overlap with the columns, less I.
        Between them the columns would mislead, since an untested twin can cancel an error. There,
        with C the scores' Gram matrix and Γ its blocks on the clusters, B = CΓ⁻¹ − I.
        """
        length = or_one(torch.linalg.vector_norm(scores, dim=-1, keepdim=True))
        unit = scores / length
        # The error in a combination is spread over its entries in their own units.
        lengths = self.lengths[..., None, :]
        size = torch.linalg.vector_norm(mix / lengths, dim=-1, keepdim=True)
        shares = torch.linalg.pinv(mix / lengths / size).mT / size / lengths
        columns = self.columns.combine(shares).scores
        gram, freed = unit @ unit.mT, (unit @ normalize(columns, dim=-1).mT).abs() < _PROJECTED
        eye, linked = identity(gram.shape[-1], gram), _clusters(unit, mix, freed)
        chance = gram * (1 - linked) @ torch.linalg.pinv(gram * linked, rtol=1e-12, hermitian=True)
        near = (scores @ columns.mT - eye) * linked * (linked.sum(-1, keepdim=True) > 1)
        return length * chance / length.mT + near


@torch.no_grad()
def _clusters(unit: Tensor, mix: Tensor, freed: Tensor) -> Tensor:
    """1 where a chain links two scores.

    A link is a shared entry, a correlation beyond chance, or one `freed` of the other's column.
    """
    eye = identity(unit.shape[-2], unit)
    # Many twins are each other's weak correlates, and show only in the partial correlations.
    dual = normalize(torch.linalg.solve(unit @ unit.mT + 1e-10 * eye, unit), dim=-1)
    linked = _correlated(unit) | _correlated(dual) | freed | freed.mT
    linked = linked.to(unit) + (mix.abs() @ mix.abs().T).sign()
    for _ in range(len(eye).bit_length()):
        linked = (linked @ linked).sign()
    return linked


def _correlated(unit: Tensor) -> Tensor:
    """Which pairs of unit rows agree beyond chance, by the delta method for a correlation."""
    correlation, squares, cubed = unit @ unit.mT, unit.square(), unit**3 @ unit.mT
    fourth = squares @ squares.mT
    own = fourth.diagonal(dim1=-2, dim2=-1)
    spread = (own[..., None] + own[..., None, :] + 2 * fourth) / 4
    variance = fourth - correlation * (cubed + cubed.mT) + correlation.square() * spread
    return correlation.square() > _LINKED**2 * variance
