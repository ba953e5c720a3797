"""Structured estimation and inference from few noisy linear measurements, in PyTorch."""

from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.front import Fit, fit, infer
from torchgeo_inv.inference import Inference
from torchgeo_inv.layers import Dantzig, Debias, Penalized
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.programs import ConvergenceError, Path, Solution
from torchgeo_inv.solvers import Homotopy

__all__ = [
    "L1",
    "Calibrated",
    "ConvergenceError",
    "Dantzig",
    "Debias",
    "Fit",
    "Homotopy",
    "Inference",
    "Norm",
    "Path",
    "Penalized",
    "Solution",
    "fit",
    "infer",
]
