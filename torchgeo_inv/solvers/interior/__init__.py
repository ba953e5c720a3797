"""A primal-dual interior-point method for the ℓ∞ norm and the permutations' gauge."""

from torchgeo_inv.solvers.interior.solver import MOST_UNKNOWNS, InteriorPoint

__all__ = ["MOST_UNKNOWNS", "InteriorPoint"]
