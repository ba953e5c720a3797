"""Solvers: they know the programs, and nothing of the statistics."""

from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.dispatch import solve
from torchgeo_inv.solvers.homotopy import Homotopy, trace_path

__all__ = ["Homotopy", "Solver", "solve", "trace_path"]
