"""Operator splitting for any norm, and its implicit gradient."""

from torchgeo_inv.solvers.splitting.resolvent import spectrum_is_known
from torchgeo_inv.solvers.splitting.sensitivity import differentiable_at, response
from torchgeo_inv.solvers.splitting.solver import MOST_ITERATIONS, Splitting

__all__ = ["MOST_ITERATIONS", "Splitting", "differentiable_at", "response", "spectrum_is_known"]
