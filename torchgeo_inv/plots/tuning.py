"""The steps of a tuning."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TANGENT = np.array([[-0.04], [0.04]])


def descent(
    lam: NDArray[Any],
    loss: NDArray[Any],
    slope: NDArray[Any],
    searched: int,
    labels: tuple[str, str],
) -> Figure:
    """The first `searched` losses against λ, with their slopes in log λ, and all against the step.

    `labels` names λ and the loss. An infinite loss is marked as a failed solve.
    """
    from matplotlib import pyplot, ticker

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    steps, least = np.arange(1, len(loss) + 1), np.minimum.accumulate(loss)
    right.step(steps, least, "0.6", where="post", linewidth=1, label="least so far")
    for axes, across, values in ((left, lam[:searched], loss[:searched]), (right, steps, loss)):
        solved, best = values[np.isfinite(values)], values.argmin()
        # The first steps are far above the rest, and would flatten the minimum.
        span = min(np.ptp(solved), 3 * (np.quantile(solved, 0.7) - values[best]))
        span = span or values[best] or 1.0
        axes.set_ylim(values[best] - 0.1 * span, values[best] + 1.15 * span)
        top = values[best] + 1.1 * span
        axes.plot(across[values <= top], values[values <= top], "o", markersize=3.5)
        axes.plot(
            across[best], values[best], "C3*", markersize=11, label=f"best: {values[best]:.4g}"
        )
        higher = across[np.isfinite(values) & (values > top)], "C0^", "higher still"
        for places, style, label in (higher, (across[np.isinf(values)], "kx", "solve failed")):
            if places.size:
                axes.plot(places, np.full(places.size, top), style, markersize=5, label=label)
    left.set(xscale="log", xlabel=labels[0], ylabel=labels[1], title="line search, with slopes")
    # Steep and flat tangents get about one length on the page.
    extent = np.ptp(np.log(lam[:searched])) or 1.0
    shown = np.hypot(1 / extent, slope[:searched] / np.ptp(left.get_ylim()))
    reach = _TANGENT / shown
    left.plot(
        lam[:searched] * np.exp(reach), loss[:searched] + reach * slope[:searched], "C0", lw=1
    )
    left.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if extent < 5 else (1,)))
    left.xaxis.set_major_formatter("{x:g}")
    left.xaxis.set_minor_formatter(ticker.NullFormatter())
    if searched < len(loss):
        right.axvline(searched + 0.5, color="0.6", linestyle=":", label="Adam starts")
    right.set(xlabel="step", title="all steps")
    right.locator_params("x", integer=True)
    left.legend()
    right.legend()
    return figure
