"""Independent responses."""

from torch import Tensor

from torchgeo_inv.covariance.base import Covariance
from torchgeo_inv.operators import identity


class Diagonal(Covariance):
    """A variance for each response, and no correlation.

    Example:
        >>> gi.Diagonal()(torch.tensor([[2.0, 1.0], [0.0, 1.0]]))
        tensor([[2., 0.],
                [0., 1.]])
    """

    def correlation(self, sample: Tensor, n: int) -> Tensor:
        return identity(sample.shape[-1], sample).expand_as(sample)
