"""Structured estimation and inference from few noisy linear measurements, in PyTorch."""

from torchgeo_inv import geometry
from torchgeo_inv.alternation import AltEstSolution
from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.covariance import CLIME, Covariance, Diagonal, Empirical, Shrinkage
from torchgeo_inv.front import SURE, Fit, Holdout, Tuned, fit, infer, tune
from torchgeo_inv.inference import Geometric, Inference, Scores, WaldTest
from torchgeo_inv.layers import AltEst, Dantzig, Debias, Penalized
from torchgeo_inv.lifted import Birkhoff, Dictionary, GroupL2, SparsePlusLowRank
from torchgeo_inv.norms import L1, ConicForm, KSupport, LInf, Norm, Nuclear, Spectral, check_norm
from torchgeo_inv.operators import BlockDesign, Entries, LinearMap, Sharded, SharedDesign
from torchgeo_inv.programs import ConvergenceError, Path, Solution
from torchgeo_inv.solvers import ActiveSet, Conic, Homotopy, InteriorPoint, Splitting, Unrolled

__all__ = [
    "CLIME",
    "L1",
    "SURE",
    "ActiveSet",
    "AltEst",
    "AltEstSolution",
    "Birkhoff",
    "BlockDesign",
    "Calibrated",
    "Conic",
    "ConicForm",
    "ConvergenceError",
    "Covariance",
    "Dantzig",
    "Debias",
    "Diagonal",
    "Dictionary",
    "Empirical",
    "Entries",
    "Fit",
    "Geometric",
    "GroupL2",
    "Holdout",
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
    "Sharded",
    "SharedDesign",
    "Shrinkage",
    "Solution",
    "SparsePlusLowRank",
    "Spectral",
    "Splitting",
    "Tuned",
    "Unrolled",
    "WaldTest",
    "check_norm",
    "fit",
    "geometry",
    "infer",
    "tune",
]
