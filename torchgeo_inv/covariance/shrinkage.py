"""The sample correlation, drawn towards the identity."""

from torch import Tensor

from torchgeo_inv.covariance.base import Covariance
from torchgeo_inv.operators import identity


class Shrinkage(Covariance):
    """The correlation (1 − ρ)C + ρI, whose least eigenvalue is at least ρ.

    By default ρ = m(m − 1)/(n‖C − I‖²), up to 1: the share of the observed correlation that
    independent responses would show by chance. That is at least 1/n.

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
        return sample.lerp(eye, chance / seen.clamp(min=chance))

    def extra_repr(self) -> str:
        return "" if self.intensity is None else f"intensity={self.intensity:g}"
