"""λ and a layer's other parameters, by gradient."""

from torchgeo_inv.front.tuning.criteria import SURE, Holdout
from torchgeo_inv.front.tuning.result import Tuned
from torchgeo_inv.front.tuning.tune import tune

__all__ = ["SURE", "Holdout", "Tuned", "tune"]
