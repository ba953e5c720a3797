"""The front door for tuning."""

import math

import numpy as np
import torch

from torchgeo_inv.front.folds import Folds
from torchgeo_inv.front.frames import design_in_order, in_order, require_aligned, require_ordered
from torchgeo_inv.front.snapshot import snapshot
from torchgeo_inv.front.tuning.criteria import SURE, Criterion, Holdout
from torchgeo_inv.front.tuning.descent import Descent
from torchgeo_inv.front.tuning.result import Steps, Tuned
from torchgeo_inv.front.tuning.scale import Scale
from torchgeo_inv.front.tuning.tasks import Layer, Tasks
from torchgeo_inv.inference.progress import DELAY
from torchgeo_inv.operators import Design, SharedDesign
from torchgeo_inv.precision import full_precision
from torchgeo_inv.validation import Values, at_least, column_names


def tune[L: Layer](
    layer: L,
    X: Design,
    y: Values,
    cv: Folds | Holdout | SURE = None,
    *,
    trials: int = 12,
    steps: int = 50,
    lr: float = 0.1,
    progress: bool = True,
) -> Tuned[L]:
    """Tune a copy of a layer by gradient: min over λ, and all it learns, of a loss L(θ̂(λ)).

    A line search on log λ comes first. If the layer has other parameters that ask for a gradient,
    such as a norm's weights, Adam then moves them and λ together. Like the layer, it neither
    centres nor scales. Batch axes are tasks that share the parameters; their losses are averaged.

    Args:
        layer: A `Dantzig`, `Penalized`, `AltEst` or `Debias`. Its λ, if it has one, is the start.
        X: As the layer takes it.
        y: The same.
        cv: The loss. Folds as for `fit`, by default 5; a `Holdout`; or `SURE`. Leave it out for
            `Debias`, whose loss is the mean length of its intervals.
        trials: The most values of λ that the line search tries.
        steps: Adam's steps.
        lr: Adam's first rate: about the share by which a parameter moves in a step.
        progress: Show a progress bar once tuning has taken two seconds.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> X = rng.standard_normal((100, 300))
        >>> y = 2 * X[:, 7] + 0.1 * rng.standard_normal(100)
        >>> tuned = gi.tune(gi.Dantzig(gi.L1()), X, y)
        >>> round(float(tuned.layer(X, y)[7]), 1), len(tuned.history) <= 12
        (2.0, True)
    """
    from tqdm import tqdm

    if not isinstance(layer, Layer):
        raise TypeError(
            "layer must be a Dantzig, Penalized, AltEst or Debias instance such as "
            f"gi.Dantzig(gi.L1()), but is a {type(layer).__name__}"
        )
    trials, steps = at_least(trials, 1, "trials"), at_least(steps, 0, "steps")
    if not (isinstance(lr, int | float | np.floating) and 0 < lr < math.inf):
        raise ValueError(f"lr must be positive and finite, but is {lr!r}")
    require_aligned(X, cv=cv)
    names = column_names(X.X if isinstance(X, SharedDesign) else X)
    require_ordered(layer.norm, names, column_names(y))
    if isinstance(cv, Holdout):
        held = design_in_order(cv.X, "the Holdout's X", X)
        cv = Holdout(held, in_order(cv.y, "the Holdout's y", column_names(y)))
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        layer = snapshot(layer)
        tasks = Tasks.checked(layer, X, y)
        scale = Scale(layer, tasks.problem.y)
        criterion = Criterion.of(layer, tasks, cv)
        search = scale.search(tasks, criterion.training)
        steps *= sum(value.requires_grad for value in layer.parameters()) > 1
        with tqdm(
            desc="tuning", total=trials + steps, delay=DELAY, leave=False, disable=not progress
        ) as bar:

            def report(least: float) -> None:
                bar.set_postfix(loss=least, refresh=False)
                bar.update()

            descent = Descent(scale, criterion.loss, report)
            descent.search(search, trials)
            searched = len(descent.steps)
            bar.total = searched + steps
            if steps:
                descent.train(steps, lr)
        scale.settle()
    name = "multiplier on γ" if scale.calibrated else {"lam": "λ", "gamma": "γ"}[scale.given.name]
    lams, losses, slopes = np.array(descent.steps).T
    history = Steps(lams, losses, slopes, searched, criterion.name, name)
    return Tuned(layer, scale.value, descent.least, history)
