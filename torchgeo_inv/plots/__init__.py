"""Plots of plain arrays. matplotlib is imported only when one is drawn."""

from torchgeo_inv.plots.intervals import forest
from torchgeo_inv.plots.paths import coefficient_paths, error_curve
from torchgeo_inv.plots.rounds import alternation
from torchgeo_inv.plots.tuning import descent

__all__ = ["alternation", "coefficient_paths", "descent", "error_curve", "forest"]
