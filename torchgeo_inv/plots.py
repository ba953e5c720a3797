"""Plots of plain arrays. matplotlib is imported only when one is drawn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NAMED, _MOST_LINES = 8, 200
_TANGENT = np.array([[-0.04], [0.04]])


def forest(
    names: Sequence[str],
    estimate: NDArray[Any],
    low: NDArray[Any],
    high: NDArray[Any],
    label: str,
    ax: Axes | None = None,
) -> Axes:
    """One line for each interval, from the top down. An infinite one is named as such."""
    ax = ax or _panels(1, 6, 1 + 0.25 * len(names))[1]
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


def coefficient_paths(lams: NDArray[Any], thetas: NDArray[Any], ax: Axes | None = None) -> Axes:
    """A line for each column of `thetas`, `(k, p)`, that leaves zero. The largest are numbered."""
    ax = ax or _panels(1, 6, 3.6)[1]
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
    ax = ax or _panels(1, 6, 3.6)[1]
    ax.plot(lams, errors, ".-")
    ax.axvline(lams[errors.argmin()], color="0.6", linestyle="--", linewidth=1)
    ax.set(xlabel="λ", ylabel="held-out squared error", xscale="log" if lams.all() else "linear")
    return ax


def alternation(theta: NDArray[Any], covariance: NDArray[Any]) -> Figure:
    """Three panels, from θ, `(rounds, p)`, and Σ, `(rounds, m, m)`."""
    figure, (left, middle, right) = _panels(3, 11, 3.2)
    rounds, size = np.arange(1, len(theta) + 1), np.abs(theta).max(0)
    spread = np.sqrt(np.einsum("tkk->tk", covariance))
    left.plot(rounds, theta[:, np.argsort(-size)[:_MOST_LINES]], ".-", linewidth=0.8)
    middle.plot(rounds, spread, ".-", linewidth=0.8)
    middle.set_yscale("log" if spread.max() > 30 * spread.min() else "linear")
    for axes, title in ((left, "coefficients"), (middle, "noise deviation of each response")):
        axes.set(xlabel="round", title=title)
        axes.locator_params("x", integer=True)
    correlation = covariance[-1] / np.outer(spread[-1], spread[-1])
    figure.colorbar(right.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1))
    right.set(xlabel="response", title="last noise correlation")
    right.locator_params(integer=True)
    return figure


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
    from matplotlib import ticker

    figure, (left, right) = _panels(2, 9, 3.4)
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


def _panels(count: int, width: float, height: float) -> tuple[Figure, Any]:
    from matplotlib import pyplot

    return pyplot.subplots(1, count, figsize=(width, height), layout="constrained")
