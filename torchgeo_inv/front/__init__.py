"""Front doors: arrays, data frames or tensors in; intercept, scaling and λ handled."""

from torchgeo_inv.front.fit import fit
from torchgeo_inv.front.fitted import Fit
from torchgeo_inv.front.infer import infer
from torchgeo_inv.front.tuning import SURE, Holdout, Tuned, tune

__all__ = ["SURE", "Fit", "Holdout", "Tuned", "fit", "infer", "tune"]
