"""λ as one factor on a base, and the range in which to look for that factor."""

import math

import torch
from torch import Tensor, nn

from torchgeo_inv.alternation import Responses
from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.front.tuning.search import Search
from torchgeo_inv.front.tuning.spread import spread
from torchgeo_inv.front.tuning.tasks import Layer, Tasks
from torchgeo_inv.layers import AltEst
from torchgeo_inv.layers.regularisation import Regularisation
from torchgeo_inv.norms import LInf, Spectral
from torchgeo_inv.norms.base import or_one

_USUAL, _LOWEST = 0.1, 1e-6
"""Shares of λ_max."""
_FAR = 1.0
_EVEN = 2.0
"""Up to this spread of the columns' scales, ordinary steps pass over a plateau."""
_TIED = 3.0
"""ℓ∞ and the spectral norm tie all parts to one size at first, which acts like this spread."""
_HEADROOM = 30.0


class Scale:
    """Gives `layer` a λ = base · exp(`place`), with one `place` for all tasks.

    The base is the layer's own λ, or 1 if it has none. `AltEst` must calibrate γ anew in each
    round, so it keeps its rule as the base.
    """

    def __init__(self, layer: Layer, like: Tensor) -> None:
        self.layer, self.given = layer, layer.regularisation
        value, rule = self.given.value, self.given.rule if isinstance(layer, AltEst) else None
        self.has_start = rule is not None or (value is not None and bool(value.all()))
        if value is not None and value.ndim and not self.has_start:
            raise ValueError(f"{self.given.name} holds a zero, which no factor can tune")
        self.base = like.new_ones(())
        if value is not None and self.has_start:
            self.base = value.detach()
        elif rule is not None and self.given.log_factor is not None:
            self.base = self.given.log_factor.detach().exp()
        self.calibrated = rule is not None
        self.place = nn.Parameter(self.base.new_zeros((), dtype=torch.float64))
        self.start = 0.0
        if self.calibrated:
            self.start, self.base = float(self.base.log()), torch.ones_like(self.base)
        layer.regularisation = Regularisation(rule or self.base, True, self.given.name)
        layer.regularisation.log_factor = self.place

    @property
    def value(self) -> Tensor:
        """λ, or the multiplier on a calibrated γ."""
        return self.base * self.place.detach().exp()

    def search(self, tasks: Tasks, training: Tasks) -> Search:
        """Where to look: from the layer's own λ if it is in range, and from a tenth of λ_max."""
        layer = self.layer
        if self.calibrated:
            reach = self.base / _USUAL
        else:
            top = _top(layer, tasks, training)
            reach = top / self.base.to(top)
        reach = reach[reach > 0] if reach.any() else or_one(reach)
        # Σ moves with γ, so AltEst's limit is known only roughly.
        high = math.log(reach.amax() * (_HEADROOM if isinstance(layer, AltEst) else 1))
        low, usual = math.log(_LOWEST * reach.amin()), math.log(_USUAL * reach.mean())
        plateau, depth = 0.0, spread(tasks.problem)
        depth += _TIED * isinstance(layer.norm, LInf | Spectral)
        if depth > _EVEN:
            # The loss turns flat once shrinkage is below the noise, at √n times the λ it needs.
            low, plateau = low - depth, depth + math.log(tasks.problem.design.n) / 2
        own = (max(self.start, low),) if self.has_start and self.start < high else ()
        starts = own if own and abs(own[0] - usual) < _FAR else (*own, usual)
        return Search(starts, low, high, plateau)

    def settle(self) -> None:
        """Leave the layer with the present λ, held and learned as its own was."""
        given = self.given
        if self.calibrated:
            self.place.requires_grad_(given.log_factor is not None)
            return
        value = nn.Parameter(self.value) if isinstance(given.base, nn.Parameter) else self.value
        self.layer.regularisation = Regularisation(value, given.log_factor is not None, given.name)


def _top(layer: Layer, tasks: Tasks, training: Tasks) -> Tensor:
    """The least λ with θ = 0; for `AltEst` the least γ, under the Σ that a calibrated γ finds."""
    if not isinstance(layer, AltEst):
        return training.problem.lam_max()
    arguments = tasks.arguments(layer)
    covariance = layer.solve(*arguments, Calibrated()).covariance.double()
    white = Responses.checked(layer.norm, *arguments).whitened(covariance, bool(layer.rescale))
    return tasks.m * white.problem.lam_max()
