"""Atomic norms whose projections are cheap: one class for each structure."""

from torchgeo_inv.norms.base import Atoms, ConicForm, Lift, Norm, require_norm
from torchgeo_inv.norms.blocks import Blocks
from torchgeo_inv.norms.contract import check_norm
from torchgeo_inv.norms.ksupport import KSupport
from torchgeo_inv.norms.l1 import L1
from torchgeo_inv.norms.linf import LInf
from torchgeo_inv.norms.nuclear import Nuclear
from torchgeo_inv.norms.parts import Parts
from torchgeo_inv.norms.spectral import Spectral
from torchgeo_inv.norms.weighted import Weighted, hold

__all__ = [
    "L1",
    "Atoms",
    "Blocks",
    "ConicForm",
    "KSupport",
    "LInf",
    "Lift",
    "Norm",
    "Nuclear",
    "Parts",
    "Spectral",
    "Weighted",
    "check_norm",
    "hold",
    "require_norm",
]
