"""The forest plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchgeo_inv.plots.paths import own_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def forest(
    names: Sequence[str],
    estimate: NDArray[Any],
    low: NDArray[Any],
    high: NDArray[Any],
    label: str,
    ax: Axes | None = None,
) -> Axes:
    """One line for each interval, from the top down. An infinite one is named as such."""
    ax = own_axes(ax, 1 + 0.25 * len(names))
    rows, finite = np.arange(len(names)), np.isfinite(high - low)
    ax.axvline(0, color="0.7", linewidth=1)
    ax.hlines(rows[finite], low[finite], high[finite])
    ax.plot(estimate[finite], rows[finite], "o", markersize=4)
    across, ground = ax.get_yaxis_transform(), {"color": ax.get_facecolor(), "pad": 1}
    for row in rows[~finite]:
        ax.text(0.5, row, "not identified", transform=across, ha="center", va="center", bbox=ground)
    ax.set_yticks(rows, names)
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=label)
    return ax
