"""Intervals and tests."""

from torchgeo_inv.inference.atoms import without_unseen
from torchgeo_inv.inference.geometric import Geometric
from torchgeo_inv.inference.procedure import Analysis, Method, Procedure
from torchgeo_inv.inference.result import Inference, Intercept, WaldTest
from torchgeo_inv.inference.rows import Scores
from torchgeo_inv.inference.targets import Coords, Labels, Targets

__all__ = [
    "Analysis",
    "Coords",
    "Geometric",
    "Inference",
    "Intercept",
    "Labels",
    "Method",
    "Procedure",
    "Scores",
    "Targets",
    "WaldTest",
    "without_unseen",
]
