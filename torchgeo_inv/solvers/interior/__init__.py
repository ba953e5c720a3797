"""A primal-dual interior-point method for the ℓ∞ norm and the permutations' gauge."""

from torchgeo_inv.solvers.interior.solver import InteriorPoint
from torchgeo_inv.solvers.interior.wide import is_wide

__all__ = ["InteriorPoint", "is_wide"]
