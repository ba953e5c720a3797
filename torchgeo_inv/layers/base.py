"""What the layers share."""

from typing import Any

import torch
from torch import Tensor, nn

from torchgeo_inv.boundary import Batchable
from torchgeo_inv.layers.regularisation import Lam, Regularisation
from torchgeo_inv.norms import Norm, require_norm
from torchgeo_inv.operators import SharedDesign


class Layer(nn.Module):
    """A norm and its λ."""

    def __init__(self, norm: Norm, lam: Lam, learn: bool, name: str = "lam") -> None:
        super().__init__()
        require_norm(norm)
        self.norm = norm
        self.regularisation = Regularisation(lam, learn, name)

    def _batchable(self, X: Any, y: Any, lam: Any, axes: int) -> Batchable:
        """For a y with `axes` axes of its own, which X has before those of θ."""
        data = (
            [(X.X, 2), (y, 2)]
            if isinstance(X, SharedDesign)
            else [(X, axes + self.norm.ndim), (y, axes)]
        )
        dense = all(isinstance(v, Tensor) and v.layout == torch.strided for v, _ in data)
        # A last axis of length 1 may be a column, which is not a batch axis.
        if not dense or y.shape[-1:] == (1,) or not isinstance(lam, Tensor | float | int | None):
            return []
        own = self.regularisation
        return data + [(v, 0) for v in ((own.base, own.log_factor) if lam is None else (lam,))]


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Real `values` in `dtype`."""
    return values.to(dtype) if values.is_floating_point() else values
