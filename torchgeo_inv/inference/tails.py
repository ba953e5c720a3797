"""Skewed or heavy-tailed noise, which an estimate that rests on a few rows does not average out."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_CLEAR = 4.5
"""The standard errors by which the skewness must show. The kurtosis is noisier, and needs more."""
_SKEW, _TAIL = 2.3, 8.0
"""They match Student's quantile to the Cornish–Fisher one at z = 3.8, where Holm's test works."""
_FEWEST, _MOST = 3, 80


@torch.no_grad()
def cumulants(residual: Tensor) -> Tensor | None:
    """The skewness and excess kurtosis of `(*batch, n)`, as `(*batch, 2)`.

    They are zero for an item that could be normal, and None if all could.
    """
    n, unit = residual.shape[-1], normalize(residual, dim=-1, eps=1e-300)
    square = unit.square()
    skewness, kurtosis = (square * unit).sum(-1) * n**0.5, square.square_().sum(-1) * n - 3
    clear = (skewness.abs() > _CLEAR * (6 / n) ** 0.5) | (kurtosis > 2 * _CLEAR * (24 / n) ** 0.5)
    return torch.stack([skewness, kurtosis], -1) * clear[..., None] if clear.any() else None


@torch.no_grad()
def tail_dof(weights: Tensor, cumulants: Tensor) -> Tensor:
    """Degrees of freedom whose law has the far tails of `weights`, `(..., k, n)`, times the noise.

    They are infinite where that differs little from the normal law. Weights as even as Gaussian
    ones count as even, since dividing by the estimate of σ then tames any outlier.
    """
    unit, (skewness, kurtosis) = normalize(weights, dim=-1, eps=1e-300), cumulants.split(1, -1)
    fourth = (unit**4).sum(-1) - 3 / unit.shape[-1]
    excess = kurtosis.relu() * fourth + _SKEW * (skewness * (unit**3).sum(-1)).square()
    dof = (_TAIL / excess.relu()).round().clamp(min=_FEWEST)
    return dof.where(dof < _MOST, torch.inf)


def either_cumulants(chosen: Tensor, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """`first` where `chosen` and `second` elsewhere. None stands for those of normal noise."""
    if first is None and second is None:
        return None
    return torch.where(chosen, 0 if first is None else first, 0 if second is None else second)
