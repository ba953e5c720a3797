"""The geometry of a structure: how many measurements it needs, and how large its error can be."""

from torchgeo_inv.geometry.bounds import ErrorBounds, error_bounds, validity
from torchgeo_inv.geometry.designs import GaussianDesign
from torchgeo_inv.geometry.dimension import cone_width, statistical_dimension
from torchgeo_inv.geometry.entropy import minimax_rate, sudakov
from torchgeo_inv.geometry.gamma import asphericity
from torchgeo_inv.geometry.isometry import lower_isometry, upper_isometry
from torchgeo_inv.geometry.planner import plan_error, plan_recovery
from torchgeo_inv.geometry.quantity import Quantity
from torchgeo_inv.geometry.responses import error_factor
from torchgeo_inv.geometry.structures import LowRank, Sparse
from torchgeo_inv.geometry.tuning import WidthRule, tuning_rule
from torchgeo_inv.geometry.volume import volume_ratio
from torchgeo_inv.geometry.widths import atom_width, design_width

__all__ = [
    "ErrorBounds",
    "GaussianDesign",
    "LowRank",
    "Quantity",
    "Sparse",
    "WidthRule",
    "asphericity",
    "atom_width",
    "cone_width",
    "design_width",
    "error_bounds",
    "error_factor",
    "lower_isometry",
    "minimax_rate",
    "plan_error",
    "plan_recovery",
    "statistical_dimension",
    "sudakov",
    "tuning_rule",
    "upper_isometry",
    "validity",
    "volume_ratio",
]
