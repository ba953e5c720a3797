"""The losses that tuning lowers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.calibration import (
    Calibrated,
    degrees_of_freedom,
    differenced_freedom,
    estimate_sigma,
    nudged,
)
from torchgeo_inv.front.folds import Folds, fold_weights
from torchgeo_inv.front.tuning.tasks import Fits, Layer, Tasks
from torchgeo_inv.inference import Inference
from torchgeo_inv.layers import AltEst, Dantzig, Debias, Penalized
from torchgeo_inv.operators import Design, broadcast, mix_rows
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.validation import Values, at_least

_LEAST_ROOM = 0.4


@dataclass(frozen=True)
class Holdout:
    """A validation set for `tune`: the loss is the mean of (y − Xθ̂)² on it.

    Args:
        X: As the layer takes it. Its batch axes broadcast against the training data's, and a data
            frame's columns are matched to theirs by name.
        y: The same.

    Example:
        >>> held = gi.Holdout(torch.eye(2), [2.0, -1.0])
        >>> tuned = gi.tune(gi.Penalized(gi.L1()), torch.eye(2), [3.0, 0.5], held)
        >>> round(float(tuned.lam), 1)
        0.5
    """

    X: Design
    y: Values


@dataclass(frozen=True)
class SURE:
    """Stein's estimate of the error on new responses, for `tune`: (‖y − Xθ̂‖² + 2σ²·df)/n.

    df = tr(∂Xθ̂/∂y) is taken by central differences along fixed probes, since on a polytope its
    exact derivative in λ is zero. There the loss has the exact df, and the slope the smoothed one.

    Args:
        sigma: The standard deviation of one noise term. By default it is estimated for each task;
            for `AltEst`, so is the covariance among the responses.
        probes: The number of probes. Each costs two solves a step.

    Example:
        >>> y = torch.randn(400, generator=torch.Generator().manual_seed(0))
        >>> y[:10] += 8
        >>> tuned = gi.tune(gi.Penalized(gi.L1()), torch.eye(400), y, gi.SURE(sigma=1.0))
        >>> 1 < 400 * float(tuned.lam) < 2  # The threshold, in units of σ.
        True
    """

    sigma: float | None = None
    probes: int = 8

    def __post_init__(self) -> None:
        Calibrated(self.sigma)  # It checks sigma.
        at_least(self.probes, 1, "probes")


@dataclass(frozen=True)
class Criterion:
    """A loss.

    Attributes:
        name: For a plot.
        training: What the layer is fitted to.
        loss: Its value at the layer's present parameters, as the mean over tasks.
    """

    name: str
    training: Tasks
    loss: Callable[[], Tensor]

    @classmethod
    def of(cls, layer: Layer, tasks: Tasks, cv: Folds | Holdout | SURE) -> Criterion:
        """The loss that a user's `cv` names."""
        if isinstance(layer, Debias):
            if cv is not None:
                raise ValueError("a Debias layer is tuned on its intervals' length: leave cv out")
            return _length(layer, tasks)
        if isinstance(cv, Holdout):
            return _holdout(layer, tasks, cv)
        if isinstance(cv, SURE):
            return _stein(layer, tasks, cv)
        return _folds(layer, tasks, cv)


def _holdout(layer: Dantzig | Penalized | AltEst, tasks: Tasks, given: Holdout) -> Criterion:
    problem = tasks.problem
    try:
        held = Tasks.checked(layer, given.X, given.y).problem
        broadcast(training=problem.batch_shape, validation=held.batch_shape)
        if held.design.shape != problem.design.shape:
            raise ValueError(
                f"X gives θ the shape {tuple(held.design.shape)}, "
                f"but the training data give it {tuple(problem.design.shape)}"
            )
        if held.y.device != problem.y.device:
            raise ValueError(f"it is on {held.y.device}, but X and y are on {problem.y.device}")
    except (TypeError, ValueError) as error:
        raise type(error)(f"in the Holdout, {error}") from None
    fits = Fits(layer, tasks)
    return Criterion(
        "validation error", tasks, lambda: (held.y - held.design(fits())).square().mean()
    )


def _folds(layer: Dantzig | Penalized | AltEst, tasks: Tasks, cv: Folds) -> Criterion:
    problem = tasks.problem
    weights = problem.y.new_ones(problem.design.n // tasks.m)
    try:
        train, test = fold_weights(cv, problem, tasks.m, weights)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{error}. In place of folds, cv may be gi.Holdout(X, y) or gi.SURE()"
        ) from None
    test = tasks.leading(test.repeat_interleave(tasks.m, 1))
    training, share = tasks.resampled(train), test / test.sum()
    fits = Fits(layer, training)

    def loss() -> Tensor:
        return (share * (problem.y - problem.design(fits())).square()).sum((0, -1)).mean()

    return Criterion("cross-validated error", training, loss)


def _stein(layer: Dantzig | Penalized | AltEst, tasks: Tasks, rule: SURE) -> Criterion:
    problem, n = tasks.problem, tasks.problem.design.n
    colour = _noise_root(layer, tasks, rule.sigma)
    signs = tasks.leading(gaussian((rule.probes, n), problem.y).sign())
    probes = mix_rows(signs.expand(-1, *problem.y.shape), colour[..., None, :, :])
    responses = torch.cat([problem.y[None], nudged(problem.y, probes)])
    fits = Fits(layer, replace(tasks, problem=replace(problem, y=responses)))

    def loss() -> Tensor:
        fitted = problem.design(fits())
        # tr(Σ ∂Xθ̂/∂y), which is σ²·df for white noise.
        optimism = differenced_freedom(fitted[1:], probes)[..., 0, 0]
        last = fits.last
        if last is not None and problem.lift.norm.dimension(last.latent) is not None:
            assert not isinstance(layer, AltEst)
            exact = colour[..., 0, 0] ** 2 * degrees_of_freedom(layer.program, problem, last)[0]
            optimism = optimism + (exact - optimism).detach()
        return ((problem.y - fitted[0]).square().sum(-1) + 2 * optimism.clamp(min=0)).mean() / n

    return Criterion("SURE", tasks, loss)


def _noise_root(layer: Layer, tasks: Tasks, sigma: float | None) -> Tensor:
    """L with LLᵀ the covariance of a sample's noise, `(*batch, m, m)`; m is 1 if it is white."""
    if sigma is not None:
        return tasks.problem.y.new_full((1, 1), sigma)
    if not isinstance(layer, AltEst):
        return estimate_sigma(tasks.problem)[..., None, None]
    solution = AltEst(layer.norm, covariance=layer.known).solve(*tasks.arguments(layer))
    return torch.linalg.cholesky(solution.covariance.double())


def _length(layer: Debias, tasks: Tasks) -> Criterion:
    X, y = tasks.arguments(layer)
    scores = layer.scores(X)

    def length(inference: Inference) -> Tensor:
        if not inference.identified.any():
            raise ValueError("X identifies no entry of θ, so there is no interval to shorten")
        # Near interpolation a length is short by luck, and the interval does not cover.
        if (inference.dof < _LEAST_ROOM * X.n).any():
            raise ValueError("the pilot leaves too few degrees of freedom: use more samples")
        low, high = inference.conf_int()
        return (high - low)[inference.identified].double().mean()

    def loss() -> Tensor:
        # The value has the exact df, and the slope the smoothed one, as in SURE.
        with torch.no_grad():
            exact = length(layer(X, y, layer.lam, scores=scores))
        smoothed = length(layer(X, y, scores=scores))
        return smoothed + (exact - smoothed).detach()

    return Criterion("mean length of the 95% intervals", tasks, loss)
