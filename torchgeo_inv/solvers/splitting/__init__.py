"""Operator splitting for any norm, and its implicit gradient."""

from torchgeo_inv.solvers.splitting.resolvent import spectrum_is_known
from torchgeo_inv.solvers.splitting.sensitivity import differentiable_at, response
from torchgeo_inv.solvers.splitting.solver import Splitting

__all__ = ["Splitting", "differentiable_at", "response", "spectrum_is_known"]
