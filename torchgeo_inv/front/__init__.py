"""Front doors: arrays, data frames or tensors in; intercept, scaling and λ handled."""

from torchgeo_inv.front.fit import Fit, fit
from torchgeo_inv.front.infer import infer

__all__ = ["Fit", "fit", "infer"]
