"""Structured estimation and inference from few noisy linear measurements, in PyTorch."""

from torchgeo_inv import geometry
from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.front import Fit, fit, infer
from torchgeo_inv.inference import Geometric, Inference, Scores, WaldTest
from torchgeo_inv.layers import Dantzig, Debias, Penalized
from torchgeo_inv.lifted import Birkhoff, Dictionary, GroupL2, SparsePlusLowRank
from torchgeo_inv.norms import L1, ConicForm, KSupport, LInf, Norm, Nuclear, Spectral, check_norm
from torchgeo_inv.operators import BlockDesign, Entries, LinearMap, SharedDesign
from torchgeo_inv.programs import ConvergenceError, Path, Solution
from torchgeo_inv.solvers import Conic, Homotopy, InteriorPoint, Splitting, Unrolled

__all__ = [
    "L1",
    "Birkhoff",
    "BlockDesign",
    "Calibrated",
    "Conic",
    "ConicForm",
    "ConvergenceError",
    "Dantzig",
    "Debias",
    "Dictionary",
    "Entries",
    "Fit",
    "Geometric",
    "GroupL2",
    "Homotopy",
    "Inference",
    "InteriorPoint",
    "KSupport",
    "LInf",
    "LinearMap",
    "Norm",
    "Nuclear",
    "Path",
    "Penalized",
    "Scores",
    "SharedDesign",
    "Solution",
    "SparsePlusLowRank",
    "Spectral",
    "Splitting",
    "Unrolled",
    "WaldTest",
    "check_norm",
    "fit",
    "geometry",
    "infer",
]
