"""The errors of estimates, as a linear function of independent standard noise."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchgeo_inv.inference.tails import either_cumulants, tail_dof
from torchgeo_inv.operators import apply

_JOINT = "these items of vmap take different methods: pass contrasts as coords, or call each alone"


class Errors(ABC):
    """The joint law of the errors of k estimates, without their k × k covariance.

    Attributes:
        n: The number of noise terms.
    """

    n: int

    @abstractmethod
    def variance(self) -> Tensor:
        """`(*batch, k)`."""

    @abstractmethod
    def simulate(self, noise: Tensor) -> Tensor:
        """The errors `(draws, *batch, k)` that standard `noise`, `(draws, n)`, would cause.

        Each is scaled so that its ratio to the standard error is that draw's own t statistic.
        """

    @abstractmethod
    def combine(self, mix: Tensor) -> Weighted:
        """The errors of m linear combinations, with weights `(m, k)`."""

    def dof(self, pooled: Tensor) -> Tensor:
        """Each variance's degrees of freedom, `(*batch, k or 1)`, if σ's are `pooled`."""
        return pooled[..., None]

    def reference(self, pooled: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """c and ν, each `(*batch,)`, such that c·(Wald statistic)/rank follows F(rank, ν)."""
        dof = self.dof(pooled).amin(-1)
        return torch.ones_like(dof), dof


@dataclass
class Marginal(Errors):
    """Errors of which only each one's variance and degrees of freedom are kept, `(*batch, k)`."""

    variances: Tensor
    dofs: Tensor
    n: int

    def variance(self) -> Tensor:
        return self.variances

    def simulate(self, noise: Tensor) -> Tensor:
        raise NotImplementedError(_JOINT)

    def combine(self, mix: Tensor) -> Weighted:
        raise NotImplementedError(_JOINT)

    def dof(self, pooled: Tensor) -> Tensor:
        return self.dofs


@dataclass
class Weighted(Errors):
    """Errors Wε, with `weights` W, `(*designs, k, n)`, and ε of standard deviation `spread`.

    `spread` is `(*batch, 1)` where all rows share it, or `(*batch, n)`. A row's own is robust,
    unless it is `pooled` over a group. If it is not robust, ε may have the `cumulants` of `tails`.
    """

    weights: Tensor
    spread: Tensor
    cumulants: Tensor | None = field(default=None, kw_only=True)
    pooled: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.n = self.weights.shape[-1]

    @property
    def scores(self) -> Tensor:
        """The weights on the data, `(*designs, k, n)`."""
        return self.weights

    def variance(self) -> Tensor:
        if self.spread.shape[-1] == 1:
            return (torch.linalg.vector_norm(self.weights, dim=-1) * self.spread).square()
        return apply(self.weights.square(), self.spread.square())

    def simulate(self, noise: Tensor) -> Tensor:
        noise = noise.view(len(noise), *[1] * (self.spread.ndim - 1), self.n)
        if self.spread.shape[-1] == 1:
            return apply(self.weights, noise) * self.spread
        return apply(self.weights, noise * self.spread)

    def combine(self, mix: Tensor) -> Weighted:
        return replace(self, weights=mix @ self.weights)

    def where(self, chosen: Tensor, other: Weighted) -> Weighted:
        """These for the `chosen` items, `(*batch,)`, and `other` for the rest."""
        each = chosen[..., None]
        return Weighted(
            self.weights.where(each[..., None], other.weights),
            self.spread.where(each, other.spread),
            cumulants=either_cumulants(each, self.cumulants, other.cumulants),
            pooled=self.pooled or other.pooled,
        )

    @torch.no_grad()
    def dof(self, pooled: Tensor) -> Tensor:
        """A robust variance rests on (Σw²)²/Σw⁴ residuals, of which the estimate uses up one.

        That is Satterthwaite's count. It is rounded, since degrees of freedom carry no gradient.
        """
        if self.cumulants is not None:
            return tail_dof(self.weights, self.cumulants).minimum(pooled[..., None])
        if self.pooled or self.spread.shape[-1] == 1:
            return super().dof(pooled)
        shares = torch.nn.functional.normalize(self.weights, dim=-1, eps=1e-300).square()
        count = 1 / shares.square().sum(-1)
        return (count - 1).round().clamp(min=1).minimum(pooled[..., None])

    def covariance(self, departure: Tensor) -> Tensor:
        """That by which to judge a `departure` of the estimates from a null, `(*batch, k, k)`."""
        loadings = self.weights * self.spread[..., None, :]
        return loadings @ loadings.mT
