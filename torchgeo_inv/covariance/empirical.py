"""The sample covariance."""

import torch
from torch import Tensor

from torchgeo_inv.covariance.base import Covariance


class Empirical(Covariance):
    """Σ̂ = RᵀR/n. It needs n well above m, and refuses residuals that make it singular.

    Example:
        >>> gi.Empirical()(torch.tensor([[2.0, 1.0], [0.0, 1.0]]))
        tensor([[2., 1.],
                [1., 1.]])
    """

    def correlation(self, sample: Tensor, n: int) -> Tensor:
        if (torch.linalg.eigvalsh(sample.detach())[..., 0] < 1e-10).any():
            raise ValueError(
                f"the empirical covariance of {sample.shape[-1]} responses from {n} samples is "
                "singular: there are too few samples, or some responses repeat others. Use the "
                "default, gi.Shrinkage()"
            )
        return sample
