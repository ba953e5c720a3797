"""The sample correlation, drawn towards the identity."""

import torch
from torch import Tensor

from torchgeo_inv.covariance.base import Covariance
from torchgeo_inv.norms import Nuclear
from torchgeo_inv.operators import identity


class Shrinkage(Covariance):
    """The correlation (1 − ρ)C + ρI.

    By default ρ = m(m − 1)/(n‖C − I‖²), up to 1: the share of the observed correlation that
    independent responses would show by chance. That is at least 1/n. An eigenvalue c of C is then
    capped at 1/n + c/(1 − (√m + 1)/√n)², since chance hardly lowers one by more, and the
    diagonal is scaled back to 1. Where that cap acts, there is no second derivative.

    Args:
        intensity: A fixed ρ, above 0 and up to 1.

    Example:
        >>> gi.Shrinkage(0.5)(torch.tensor([[2.0, 1.0], [0.0, 1.0]]))
        tensor([[2.0000, 0.5000],
                [0.5000, 1.0000]])
    """

    def __init__(self, intensity: float | None = None) -> None:
        super().__init__()
        if intensity is not None and not 0 < intensity <= 1:
            raise ValueError(f"intensity must be above 0 and at most 1, but is {intensity}")
        self.intensity = intensity

    def correlation(self, sample: Tensor, n: int) -> Tensor:
        m = sample.shape[-1]
        eye = identity(m, sample)
        if self.intensity is not None:
            return sample.lerp(eye, self.intensity)
        chance = max(1, m * (m - 1)) / n
        seen = (sample - eye).square().sum((-2, -1), keepdim=True)
        intensity = chance / seen.clamp(min=chance)
        return _within_chance(sample.lerp(eye, intensity), sample, intensity, n)

    def extra_repr(self) -> str:
        return "" if self.intensity is None else f"intensity={self.intensity:g}"


def _within_chance(shrunk: Tensor, sample: Tensor, intensity: Tensor, n: int) -> Tensor:
    """`shrunk` with its eigenvalues capped, lest independent responses hide a close pair."""
    m = sample.shape[-1]
    if (edge := 1 - (m**0.5 + 1) / n**0.5) <= 0:
        return shrunk
    slope = edge**-2 - 1 + intensity
    crossing = (intensity - 1 / n) / slope
    if not (torch.linalg.eigvalsh(sample.detach()) < crossing[..., 0]).any():
        return shrunk
    below = crossing * identity(m, sample) - Nuclear().project(sample, crossing[..., 0, 0])
    capped = shrunk - slope * (below + below.mT) / 2
    units = capped.diagonal(dim1=-2, dim2=-1).rsqrt()
    return units[..., :, None] * capped * units[..., None, :]
