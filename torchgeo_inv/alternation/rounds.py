"""Chen and Banerjee's alternation between θ and Σ."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.alternation.residuals import (
    Leftover,
    can_judge,
    freedom,
    pilot,
    unshrunken,
)
from torchgeo_inv.alternation.responses import Responses, Whitened
from torchgeo_inv.covariance import Covariance, Diagonal
from torchgeo_inv.norms.base import or_one, root
from torchgeo_inv.operators import identity
from torchgeo_inv.programs import Problem, Solution

type ThetaStep = Callable[[Problem, Solution | None], Solution]
"""From a whitened problem and the last round's solution to this round's."""

_TRUST = (1.0, 0.7, 0.35, 0.0)
_LONGEST_CYCLE = 8
_DOUBTFUL = 1.4
_MOST_CONTRAST = 1e-3
_LEAST_NOISE = 1e-8


@dataclass(frozen=True)
class Noise:
    """What is believed of the noise.

    Attributes:
        covariance: The working Σ, by which the data are whitened, `(*batch, m, m)`.
        sample: The covariance from which γ is calibrated. None to estimate one σ for all.
    """

    covariance: Tensor
    sample: Tensor | None

    def doubted(self, doubt: Tensor) -> Tensor:
        """Σ with its correlations cut by `doubt`, `(*batch,)`, a place in a list of shares."""
        trust = self.covariance.new_tensor(_TRUST)[doubt, None, None]
        return self.covariance.diagonal(dim1=-2, dim2=-1).diag_embed().lerp(self.covariance, trust)

    def where(self, chosen: Tensor, other: Noise) -> Noise:
        """This for the `chosen` batch items, and `other` for the rest."""
        assert self.sample is not None and other.sample is not None
        chosen = chosen[..., None, None]
        return Noise(
            self.covariance.where(chosen, other.covariance), self.sample.where(chosen, other.sample)
        )


@dataclass(frozen=True)
class Round:
    """A θ step, and the Σ step that follows it. That is taken only when it is asked for.

    Attributes:
        plan: The options.
        model: The data of the θ step.
        later: The data of the Σ step.
        given: The noise under which θ was estimated.
        doubt: How far its correlations were cut.
        white: `model`, whitened.
        solution: The solution of `white`.
        first: What the pilot left of the first round's data, if there was one.
        wary: The responses for which an earlier round's Σ step took that, `(*batch, m)`.
    """

    plan: Alternation
    model: Responses
    later: Responses
    given: Noise
    doubt: Tensor
    white: Whitened
    solution: Solution
    first: Leftover | None
    wary: Tensor

    @property
    def theta(self) -> Tensor:
        """The estimate, in the user's units."""
        return self.white.restore(self.solution.theta)

    @cached_property
    @torch.no_grad()
    def risk(self) -> Tensor:
        """The sum over responses of the log of θ's generalised cross-validation score."""
        df = freedom(self.model, self.white.problem, self.solution)
        score = self.model.residuals(self.theta).norm(dim=-2) / (self.model.n - df).clamp(min=1)
        return score.clamp(min=1e-150).log().sum(-1)

    @cached_property
    def _own(self) -> Leftover:
        theta, df = unshrunken(self.model, self.white, self.solution)
        # Fresh samples have lost no freedom to θ.
        return Leftover.of(self.later, theta, df * (not self.plan.resample))

    @cached_property
    def _rival(self) -> Leftover | None:
        """What a pilot leaves of the Σ step's data."""
        if self.first is None or not self.plan.resample:
            return self.first
        # That fit is dear, and the first part of the samples shows where it could matter.
        doubtful = self._own.size > _DOUBTFUL * self.first.size
        if not doubtful.any():
            return self._own
        return pilot(self.later, _sizes(self.later.Y)).where(doubtful, self._own)

    @cached_property
    def underfitted(self) -> Tensor:
        """The responses that keep the pilot's residuals, `(*batch, m)`.

        A γ at the noise's level drops a response's small coefficients. If they are many, they pass
        for noise and raise γ, which drops more. Where that has begun, no margin is left for luck.
        """
        if self._rival is None:
            return self.wary
        below = self.wary & (self._rival.size < self._own.size)
        return below | self._rival.clearly_below(self._own)

    @cached_property
    def residuals(self) -> Tensor:
        """What the Σ step takes for noise, `(*batch, n, m)`."""
        if self._rival is not None:
            return self._rival.where(self.underfitted, self._own).residuals
        if self.plan.plain:
            return self.later.residuals(self.theta)
        return self.later.residuals(unshrunken(self.model, self.white, self.solution)[0])

    @cached_property
    def noise(self) -> Noise:
        """The result of the Σ step."""
        if self.plan.estimator is None:
            return self.given
        return estimate_noise(self.plan.estimator, self.residuals, self.later.Y)


@dataclass(frozen=True)
class Alternation:
    """The options of `AltEst` that shape its loop.

    Attributes:
        estimator: The Σ step. None keeps the first Σ, and so takes one round, or two if guarded.
        plain: Whether to follow the paper: start from Σ = I, and take the shrunken residuals.
        rounds: The most rounds.
        rtol: An item stops once its θ is within this share of a recent round's.
        resample: Whether each step takes a fresh part of the samples.
        rescale: As for `Responses.whitened`.
        guarded: Whether to cut the correlations while they make θ predict worse than in the first
            round. They do where responses share their signal as well as their noise: whitening
            then cancels the signal, and the norm takes what is left for noise.
    """

    estimator: Covariance | None
    plain: bool = False
    rounds: int = 5
    rtol: float | None = None
    resample: bool = False
    rescale: bool = False
    guarded: bool = False

    def __call__(
        self, model: Responses, step: ThetaStep, known: Noise | None = None
    ) -> tuple[list[Round], Tensor]:
        """The rounds, and the share by which each item's θ moved in its last one."""
        parts, guarded = self._parts(model), self.guarded and can_judge(model)
        noise, first = (known, None) if known else self._first_noise(parts[0])
        history = list[Round]()
        change, doubt = model.Y.new_full((), torch.inf), model.Y.new_zeros((), dtype=torch.long)
        wary = model.Y.new_zeros((), dtype=torch.bool)
        count = self.rounds if self.estimator is not None else 1 + (guarded and known is not None)
        for number in range(count):
            own, later = (parts[(2 * number + i) % len(parts)] for i in (0, 1))
            start = history[-1].solution if history else None
            while True:
                # The guard's first round is the one that ignores the correlation.
                cut = doubt + (len(_TRUST) - 1) * (guarded and not history)
                white = own.whitened(noise.doubted(cut), self.rescale, noise.sample)
                solution = step(white.problem, start)
                result = Round(self, own, later, noise, doubt, white, solution, first, wary)
                if not (guarded and history):
                    break
                worse = (result.risk > history[0].risk) & (doubt < len(_TRUST) - 1)
                if not worse.any():
                    break
                doubt = doubt + worse
            if history and self.rtol is not None:
                change = _change(history[-_LONGEST_CYCLE:], result)
            history.append(result)
            moving = change > (self.rtol or 0)
            if not moving.any() or number + 1 == count:
                break
            # An item that is at rest keeps its Σ, and so its θ, whatever the batch goes on to.
            noise = result.noise if moving.all() else result.noise.where(moving, noise)
            wary = wary | result.underfitted
        return history, change

    def _parts(self, model: Responses) -> list[Responses]:
        if not self.resample:
            return [model]
        count = 2 * self.rounds
        if model.n < count:
            raise ValueError(
                f"resample needs a sample for each of the {count} steps, but n = {model.n}"
            )
        # Interleaved parts stay alike even if the samples are sorted.
        index = torch.arange(model.n, device=model.Y.device)
        return [model.samples(index[part::count]) for part in range(count)]

    def _first_noise(self, model: Responses) -> tuple[Noise, Leftover | None]:
        """Σ₀: the identity, or each response's variance about a pilot fit, with what that left."""
        Y = model.Y
        if self.plain or self.estimator is None:
            return Noise(identity(model.m, Y), None), None
        first = pilot(model, _sizes(Y))
        return estimate_noise(Diagonal(), first.residuals, Y), first


def estimate_noise(estimator: Covariance, residuals: Tensor, Y: Tensor) -> Noise:
    """The Σ step.

    A response that is fitted exactly would get an infinite weight. So as a share of its own size,
    none counts as a thousand times less noisy than the noisiest.
    """
    size = _sizes(Y)
    noisiest = (root(residuals.square().mean(-2)) / size).amax(-1, keepdim=True)
    least = size * (_MOST_CONTRAST * noisiest).clamp(min=_LEAST_NOISE)
    sample = residuals.mT @ residuals / residuals.shape[-2]
    return Noise(estimator.with_deviations(residuals, least), sample)


def _sizes(Y: Tensor) -> Tensor:
    """Each response's root mean square, or the largest of them for one that is all zero."""
    size = root(Y.square().mean(-2))
    return size.where(size > 0, or_one(size.amax(-1, keepdim=True)))


@torch.no_grad()
def _change(earlier: list[Round], after: Round) -> Tensor:
    """The distance to the nearest `earlier` θ, since a column on the margin can come and go.

    It is taken in the whitened problem's units, so that responses of every scale count.
    """
    new, axes = after.solution.theta, after.solution.lam.ndim
    moved = (after.theta - torch.stack([each.theta for each in earlier])).flatten(axes + 1)
    return (moved / after.white.units).norm(dim=-1).amin(0) / or_one(new.flatten(axes).norm(dim=-1))
