"""Plots of plain arrays. matplotlib is imported only when one is drawn."""

from torchgeo_inv.plots.intervals import forest

__all__ = ["forest"]
