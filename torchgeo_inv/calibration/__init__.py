"""λ, the noise level and degrees of freedom."""

from torchgeo_inv.calibration.deeper import deepened
from torchgeo_inv.calibration.distinct import copies, distinct_samples, first_samples
from torchgeo_inv.calibration.freedom import degrees_of_freedom, differenced_freedom, nudged
from torchgeo_inv.calibration.hidden import Hidden
from torchgeo_inv.calibration.levels import Levelled, levelled
from torchgeo_inv.calibration.noise import noise_level
from torchgeo_inv.calibration.rule import Calibrated
from torchgeo_inv.calibration.search import (
    FULLEST,
    best_fit,
    estimate_sigma,
    sigma_at,
)
from torchgeo_inv.calibration.unpenalised import AMPLE, Unpenalised

__all__ = [
    "AMPLE",
    "FULLEST",
    "Calibrated",
    "Hidden",
    "Levelled",
    "Unpenalised",
    "best_fit",
    "copies",
    "deepened",
    "degrees_of_freedom",
    "differenced_freedom",
    "distinct_samples",
    "estimate_sigma",
    "first_samples",
    "levelled",
    "noise_level",
    "nudged",
    "sigma_at",
]
