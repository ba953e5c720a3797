"""Structured estimation and inference from few noisy linear measurements, in PyTorch."""

from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.front import Fit, fit
from torchgeo_inv.layers import Dantzig, Penalized
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.programs import ConvergenceError, Path, Solution
from torchgeo_inv.solvers import Homotopy

__all__ = [
    "L1",
    "Calibrated",
    "ConvergenceError",
    "Dantzig",
    "Fit",
    "Homotopy",
    "Norm",
    "Path",
    "Penalized",
    "Solution",
    "fit",
]
