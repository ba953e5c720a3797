"""Curves against λ."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED = 8


def coefficient_paths(lams: NDArray[Any], thetas: NDArray[Any], ax: Axes | None = None) -> Axes:
    """A line for each column of `thetas`, `(k, p)`, that leaves zero. The largest are numbered."""
    ax = own_axes(ax)
    size = np.abs(thetas).max(0)
    order = np.argsort(-size)[: np.count_nonzero(size)]
    ax.plot(lams, thetas[:, order[_NAMED:]], color="0.7", linewidth=0.7)
    for position in order[:_NAMED]:
        ax.plot(lams, thetas[:, position], label=str(position))
    ax.set(xlabel="λ", ylabel="coefficient")
    if len(order):
        ax.legend(title="entry", fontsize=8, frameon=False, ncols=2)
    return ax


def error_curve(lams: NDArray[Any], errors: NDArray[Any], ax: Axes | None = None) -> Axes:
    """Held-out `errors` against `lams`, with the least marked."""
    ax = own_axes(ax)
    ax.plot(lams, errors, ".-")
    ax.axvline(lams[errors.argmin()], color="0.6", linestyle="--", linewidth=1)
    ax.set(xlabel="λ", ylabel="held-out squared error", xscale="log" if lams.all() else "linear")
    return ax


def own_axes(ax: Axes | None, height: float = 3.6) -> Axes:
    """`ax`, or those of a new figure."""
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(6, height), layout="constrained")[1] if ax is None else ax
