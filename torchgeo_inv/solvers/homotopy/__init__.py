"""The primal-dual homotopy for the ℓ1 norm."""

from torchgeo_inv.solvers.homotopy.path import trace_path
from torchgeo_inv.solvers.homotopy.solver import Homotopy

__all__ = ["Homotopy", "trace_path"]
