"""The errors of estimates when each sample's m noise terms are correlated."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.alternation.responses import loose_root
from torchgeo_inv.inference.errors import Errors, Weighted
from torchgeo_inv.inference.pilot import ROUNDING, noise_floor
from torchgeo_inv.inference.tails import either_cumulants, tail_dof
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import identity
from torchgeo_inv.randomness import gaussian


@dataclass(frozen=True)
class Unseen:
    """Noise that the residuals miss, since some samples are fitted exactly in some directions.

    Attributes:
        index: Those samples, `(k,)`.
        roots: Each one's L, `(*batch, k, m, m)`, where LLᵀ is the covariance that is missed.
    """

    index: Tensor
    roots: Tensor


@dataclass(frozen=True)
class SampleNoise:
    """The noise, as effective `residuals`, `(*batch, n, m)`, show it.

    Attributes:
        residuals: Their covariance estimates the noise's.
        dof: Each response's residual degrees of freedom, `(*batch, m)`.
        robust: Whether each sample stands for its own covariance.
        folds: The number of interleaved folds that were each whitened by their own matrix.
        mix: Each sample's whitener, `(*batch, n or 1, m, m)`, if the data were whitened.
        unseen: What is to be added to the residuals' products.
        cumulants: Each response's, as `tails` gives them, `(*batch, m, 2)`.
    """

    residuals: Tensor
    dof: Tensor
    robust: bool
    folds: int = 1
    mix: Tensor | None = None
    unseen: Unseen | None = None
    cumulants: Tensor | None = None

    def __post_init__(self) -> None:
        if not self.residuals.isfinite().all():
            raise FloatingPointError("the residuals are not finite, so there is no standard error")

    def where(self, chosen: Tensor, other: SampleNoise) -> SampleNoise:
        """This for the `chosen` items, and `other`, which misses no noise, for the rest."""
        assert other.unseen is None
        each, unseen, mix = chosen[..., None, None], self.unseen, self.mix
        return replace(
            self,
            residuals=self.residuals.where(each, other.residuals),
            dof=self.dof.where(each[..., 0], other.dof),
            mix=None if mix is None or other.mix is None else mix.where(each[..., None], other.mix),
            unseen=unseen and Unseen(unseen.index, unseen.roots * each[..., None]),
            cumulants=either_cumulants(each, self.cumulants, other.cumulants),
        )

    def by_fold(self, values: Tensor) -> Tensor:
        """`(..., n, m)` as `(..., folds, size, m)`, padded with zeros."""
        padded = torch.nn.functional.pad(values, (0, 0, 0, -values.shape[-2] % self.folds))
        return padded.unflatten(-2, (-1, self.folds)).transpose(-3, -2)

    def fold_dof(self) -> Tensor:
        """The degrees of freedom of a fold's covariance, `(*batch,)`.

        Chance makes the folds' estimates look more unequal than they are, by about one apiece.
        """
        return (self.dof.amin(-1) + self.folds - 1) / self.folds

    def pooled(self) -> Tensor:
        """The root L of each sample's covariance, that of its fold, `(*batch, n or 1, m, m)`.

        A whitener weighs most where it has understated the noise, which one Σ for all would hide.
        """
        parts, n = self.by_fold(self.residuals), self.residuals.shape[-2]
        sizes = self.by_fold(parts.new_ones(n, 1)).sum(-2, keepdim=True)
        products = parts.mT @ parts
        if (unseen := self.unseen) is not None:
            missed = unseen.roots @ unseen.roots.mT
            products = products.index_add(-3, unseen.index % self.folds, missed)
        roots = loose_root(products / sizes)
        fold = torch.arange(n if self.folds > 1 else 1, device=roots.device) % self.folds
        return roots[..., fold, :, :]

    def roots(self) -> Tensor:
        """Sample i's noise is this, `(*batch, n or 1, m, m)`, times standard normal noise."""
        residuals, m = self.residuals, self.residuals.shape[-1]
        if not self.robust:
            return self.pooled()
        roots = residuals[..., None].expand(*residuals.shape, m) / m**0.5
        if (unseen := self.unseen) is None:
            return roots
        both = torch.cat([residuals[..., unseen.index, :, None], unseen.roots], -1)
        lost = unseen.roots.any((-2, -1), keepdim=True)
        whole = loose_root(both @ both.mT).where(lost, roots[..., unseen.index, :, :])
        return roots.index_copy(-3, unseen.index, whole)

    def squares(self) -> Tensor:
        """The variance of each sample's noise in each response, `(*batch, n, m)`."""
        squares = self.residuals.square()
        if (unseen := self.unseen) is not None:
            squares = squares.index_add(-2, unseen.index, unseen.roots.square().sum(-1))
        return squares if self.robust else squares.mean(-2, True).expand_as(squares)


def floored(residuals: Tensor, Y: Tensor, exact: bool) -> Tensor:
    """`residuals` plus noise at each response's floor, below which they are the fit's error."""
    floor = noise_floor(Y.mT, ROUNDING) if exact else noise_floor(Y.mT)
    return residuals + floor[..., None, :] * gaussian(Y.shape[-2:], Y)


class Joint(Weighted):
    """Errors Σᵢ uᵢᵀηᵢ, with `loadings` u, `(*batch, k, n, m)`."""

    def __init__(self, loadings: Tensor, noise: SampleNoise) -> None:
        self.loadings, self.noise = loadings, noise
        weights = _times(loadings, noise.roots()).flatten(-2)
        super().__init__(weights, weights.new_ones((*weights.shape[:-2], 1)))

    @property
    def scores(self) -> Tensor:
        return self.loadings.flatten(-2)

    def combine(self, mix: Tensor) -> Joint:
        return Joint(torch.einsum("qk,...kim->...qim", mix, self.loadings), self.noise)

    def where(self, chosen: Tensor, other: Weighted) -> Joint:
        assert isinstance(other, Joint)
        loadings = self.loadings.where(chosen[..., None, None, None], other.loadings)
        return Joint(loadings, self.noise.where(chosen, other.noise))

    def from_means(self) -> Joint:
        """The errors of each response's mean less one of these m estimates."""
        n, m = self.loadings.shape[-2:]
        mix = self.noise.mix
        unmix = identity(m, self.loadings)[None]
        if mix is not None:
            unmix = torch.linalg.solve_triangular(mix, unmix, upper=False)
        return Joint(unmix.transpose(-3, -2) / n - self.loadings, self.noise)

    @torch.no_grad()
    def dof(self, pooled: Tensor) -> Tensor:
        """Satterthwaite's count: a variance that draws on several responses is known better."""
        white, noise = self._white(), self.noise
        white = white / or_one(torch.linalg.matrix_norm(white, keepdim=True))
        parts = noise.by_fold(white)
        shares = (parts.mT @ parts).square().sum((-3, -2, -1))
        count = noise.fold_dof()[..., None] / shares.clamp(min=1e-9)
        if noise.robust:
            count = count.minimum(1 / white.square().sum(-1).square().sum(-1) - 1)
        if noise.cumulants is not None:
            # A sample counts as one term, with the shape of the responses that weigh most.
            loadings = self.loadings * noise.residuals.norm(dim=-2)[..., None, None, :]
            shape = normalize(loadings.square().sum(-2), 1, -1, 1e-300) @ noise.cumulants
            count = count.minimum(tail_dof(loadings.sum(-1)[..., None, :], shape)[..., 0])
        return count.round().clamp(min=1)

    @torch.no_grad()
    def reference(self, pooled: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        white = self._white()
        unit = normalize(white.flatten(-2), dim=-1)
        basis = torch.linalg.svd(unit, full_matrices=False).Vh[..., :rank, :]
        basis, noise = basis.unflatten(-1, white.shape[-2:]), self.noise
        if noise.robust:
            scale, dof = _hotelling(basis)
        else:
            scale, dof = _kenward_roger(noise.by_fold(basis), noise.fold_dof())
        if not ((dof > 0) & (scale > 0)).all():
            raise ValueError(f"too few samples are left to test {rank} constraints at once")
        return scale, dof

    def _white(self) -> Tensor:
        if self.noise.robust:
            return _times(self.loadings, self.noise.pooled())
        return self.weights.unflatten(-1, self.loadings.shape[-2:])


def _kenward_roger(basis: Tensor, dof: Tensor) -> tuple[Tensor, Tensor]:
    """Their law, which is exact for one response, and for Hotelling's test across all.

    `basis`, `(*batch, q, folds, size, m)`, holds orthonormal loadings on white noise, whose
    covariance is estimated in each fold with `dof` degrees of freedom.
    """
    q, blocks = basis.shape[-4], torch.einsum("...sfim,...tfir->...fmrst", basis, basis)
    # The variance of the trace of the covariance's relative error, and its expected square.
    a1 = 2 / dof * blocks.diagonal(dim1=-2, dim2=-1).sum(-1).square().flatten(-3).sum(-1)
    a2 = 2 / dof * ((blocks + blocks.mT) / 2).square().flatten(-5).sum(-1)
    b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
    c1, c2, c3 = (b * c / (3 * q + 2 * (1 - g)) for c in (g, q - g, q + 2 - g))
    shrink = 1 - a2 / q
    ratio = shrink.square() * (1 + c1) / ((1 - c2).square() * (1 - c3))
    dof = 4 + (q + 2) / (ratio - 1)
    return dof * shrink / (dof - 2), dof


def _hotelling(basis: Tensor) -> tuple[Tensor, Tensor]:
    """His law, for a Wishart matrix as variable as the sandwich on `basis`, `(*batch, q, n, m)`."""
    q, grams = basis.shape[-3], torch.einsum("...sim,...tim->...ist", basis, basis)
    variance = grams.square().sum((-3, -2, -1)) + basis.square().sum((-3, -1)).square().sum(-1)
    count = q * (q + 1) / variance
    return 1 - (q - 1) / count, count - q + 1


def _times(loadings: Tensor, roots: Tensor) -> Tensor:
    return torch.einsum("...kim,...imr->...kir", loadings, roots)


class Separable(Errors):
    """Errors wⱼᵀηₖ of entries (j, k) of Θ on one design, without their n·m loadings each.

    Args:
        weights: The scores w of the rows j in question, `(*batch, rows, n)`.
        row: Each entry's place among those rows, `(entries,)`.
        response: Each entry's k.
        noise: The noise.
    """

    def __init__(self, weights: Tensor, row: Tensor, response: Tensor, noise: SampleNoise) -> None:
        self.weights, self.row, self.response, self.noise = weights, row, response, noise
        self.n = noise.residuals.shape[-2:].numel()

    def variance(self) -> Tensor:
        return (self.weights.square() @ self.noise.squares())[..., self.row, self.response]

    def simulate(self, noise: Tensor) -> Tensor:
        residuals = self.noise.residuals
        draws = noise.view(len(noise), *[1] * (residuals.ndim - 2), *residuals.shape[-2:])
        coloured = torch.einsum("...imr,...ir->...im", self.noise.roots(), draws)
        return (self.weights @ coloured)[..., self.row, self.response]

    def combine(self, mix: Tensor) -> Joint:
        rows, m = self.weights.shape[-2], self.noise.residuals.shape[-1]
        grid = mix.new_zeros((*mix.shape[:-1], rows * m))
        grid = grid.index_add(-1, self.row * m + self.response, mix).unflatten(-1, (rows, m))
        loadings = torch.einsum("...qjm,...ji->...qim", grid, self.weights)
        return Joint(loadings, self.noise)

    def dof(self, pooled: Tensor) -> Tensor:
        own = self.noise.dof[..., self.response]
        if self.noise.cumulants is not None:
            tails = tail_dof(self.weights[..., None, :, :], self.noise.cumulants)
            return own.minimum(tails[..., self.response, self.row])
        if not self.noise.robust:
            return own
        count = Weighted(self.weights, self.weights[..., 0, :]).dof(own.amax(-1))
        return own.minimum(count[..., self.row])
