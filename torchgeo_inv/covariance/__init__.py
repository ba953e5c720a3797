"""Estimators of the noise's covariance among responses."""

from torchgeo_inv.covariance.base import Covariance
from torchgeo_inv.covariance.clime import CLIME
from torchgeo_inv.covariance.diagonal import Diagonal
from torchgeo_inv.covariance.empirical import Empirical
from torchgeo_inv.covariance.shrinkage import Shrinkage

__all__ = ["CLIME", "Covariance", "Diagonal", "Empirical", "Shrinkage"]
