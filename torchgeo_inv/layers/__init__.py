"""The estimators as `nn.Module`s."""

from torchgeo_inv.layers.altest import AltEst
from torchgeo_inv.layers.debias import Debias
from torchgeo_inv.layers.estimators import Dantzig, Estimator, Penalized
from torchgeo_inv.layers.regularisation import Lam

__all__ = ["AltEst", "Dantzig", "Debias", "Estimator", "Lam", "Penalized"]
