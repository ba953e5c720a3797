"""Atomic norms: one class for each structure."""

from torchgeo_inv.norms.base import Lift, Norm
from torchgeo_inv.norms.l1 import L1

__all__ = ["L1", "Lift", "Norm"]
