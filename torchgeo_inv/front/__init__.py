"""Front doors: arrays, data frames or tensors in; intercept, scaling and λ handled."""

from torchgeo_inv.front.fit import Fit, fit

__all__ = ["Fit", "fit"]
