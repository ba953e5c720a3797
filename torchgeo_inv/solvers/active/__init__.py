"""The Lasso and the group Lasso on screened columns, by Newton's method."""

from torchgeo_inv.solvers.active.penalty import Penalty
from torchgeo_inv.solvers.active.search import (
    by_products,
    lowest_level,
    precision,
    room_for,
    search,
)
from torchgeo_inv.solvers.active.slope import differentiable, response
from torchgeo_inv.solvers.active.teams import require_columns
from torchgeo_inv.solvers.active.working_set import pieces

__all__ = [
    "Penalty",
    "by_products",
    "differentiable",
    "lowest_level",
    "pieces",
    "precision",
    "require_columns",
    "response",
    "room_for",
    "search",
]
