"""Solvers: they know the programs, and nothing of the statistics."""

from torchgeo_inv.solvers.active_set import ActiveSet
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.conic import Conic
from torchgeo_inv.solvers.dispatch import default_solver, require_options, response, solve
from torchgeo_inv.solvers.homotopy import Homotopy, trace_path
from torchgeo_inv.solvers.interior import InteriorPoint
from torchgeo_inv.solvers.refit import refit
from torchgeo_inv.solvers.splitting import Splitting
from torchgeo_inv.solvers.unrolled import Unrolled

__all__ = [
    "ActiveSet",
    "Conic",
    "Homotopy",
    "InteriorPoint",
    "Solver",
    "Splitting",
    "Unrolled",
    "default_solver",
    "refit",
    "require_options",
    "response",
    "solve",
    "trace_path",
]
