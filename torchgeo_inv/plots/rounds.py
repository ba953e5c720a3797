"""The rounds of an alternating estimation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 200


def alternation(theta: NDArray[Any], covariance: NDArray[Any]) -> Figure:
    """Three panels, from θ, `(rounds, p)`, and Σ, `(rounds, m, m)`."""
    from matplotlib import pyplot

    figure, (left, middle, right) = pyplot.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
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
