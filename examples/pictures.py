"""The picture that each example ends with."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def compare(script, **panels):
    """Save vectors or matrices side by side, on one scale, as <script's name>.png."""
    arrays = {title.replace("_", " "): np.asarray(values) for title, values in panels.items()}
    limit = 1.05 * max(np.nanmax(np.abs(values)) for values in arrays.values())
    figure = Figure(figsize=(3.2 * len(arrays), 3), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(arrays)), arrays.items(), strict=True):
        if values.ndim == 1:
            axes.vlines(range(len(values)), 0, values, linewidth=0.8)
            axes.set_ylim(-limit, limit)
        else:
            axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
            axes.set(xticks=[], yticks=[], facecolor="gray")
        axes.set_title(title)
    save(script, figure)


def save(script, figure):
    """Save `figure` as <script's name>.png."""
    name = Path(script).with_suffix(".png").name
    figure.savefig(name, dpi=80)
    print(f"saved {name}")


def error(estimate, truth):
    """The relative error, as text."""
    return f"{np.linalg.norm(np.asarray(estimate) - truth) / np.linalg.norm(truth):.1%}"
