"""A structure: a θ itself, or a description that stands for one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.norms import Norm, require_norm
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.validation import Values, at_least, real_tensor, require_finite, sizes


@dataclass(frozen=True)
class Sparse:
    """Stands for a θ whose first `nonzeros` entries, in row-major order, are well above the noise.

    Example:
        >>> gi.geometry.Sparse(2, 4).example()
        tensor([1., 1., 0., 0.], dtype=torch.float64)
    """

    nonzeros: int
    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        p = sizes(self.shape, "shape").numel()
        if at_least(self.nonzeros, 1, "nonzeros") > p:
            raise ValueError(f"nonzeros={self.nonzeros} is more than the {p} entries of θ")

    def example(self) -> Tensor:
        """Such a θ, with non-zeros of 1."""
        shape = sizes(self.shape, "shape")
        return (torch.arange(shape.numel(), device="cpu") < self.nonzeros).double().view(shape)


@dataclass(frozen=True)
class LowRank:
    """Stands for a matrix with `rank` singular values, all well above the noise.

    Example:
        >>> int(torch.linalg.matrix_rank(gi.geometry.LowRank(2, (5, 4)).example()))
        2
    """

    rank: int
    shape: Sequence[int]

    def __post_init__(self) -> None:
        shape = sizes(self.shape, "shape")
        if len(shape) != 2:
            raise ValueError(f"shape must be that of a matrix, but is {tuple(shape)}")
        if at_least(self.rank, 1, "rank") > min(shape):
            raise ValueError(f"rank={self.rank} is more than a {tuple(shape)} matrix can have")

    def example(self) -> Tensor:
        """Such a θ, with singular values of 1 and seeded random singular vectors."""
        like = torch.zeros((), dtype=torch.float64, device="cpu")
        factors = gaussian((sum(self.shape), self.rank), like).split(list(self.shape))
        left, right = (torch.linalg.qr(factor).Q for factor in factors)
        return left @ right.T


type Structure = Values | Sparse | LowRank


def read_theta(norm: Norm, theta: Structure) -> Tensor:
    """One θ that suits `norm`, in float64 and without gradient."""
    require_norm(norm)
    given = theta.example() if isinstance(theta, Sparse | LowRank) else real_tensor(theta, "theta")
    if given.ndim != norm.ndim or not given.numel():
        raise ValueError(
            f"theta must be one parameter, not empty and with the norm's ndim={norm.ndim} axes, "
            f"but has shape {tuple(given.shape)}. The vector norms take ndim, as in gi.L1(ndim=2)"
        )
    require_finite(given, "theta")
    norm.check(given.shape)
    return given.detach().double()
