"""The estimators as `nn.Module`s."""

from torchgeo_inv.layers.estimators import Dantzig, Estimator, Penalized
from torchgeo_inv.layers.regularisation import Lam

__all__ = ["Dantzig", "Estimator", "Lam", "Penalized"]
