"""The two stages of a tuning: a line search on λ, then Adam on everything that is learned."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchgeo_inv.front.tuning.scale import Scale
from torchgeo_inv.front.tuning.search import Search, Trial
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.programs import ConvergenceError

_TINY = 1e-300
_POSITIVE = ("base_weights", "gamma")


class Descent:
    """Lowers `loss` in the parameters of the scale's layer, and remembers the best of them.

    It follows the gradient of the loss's logarithm, which has no units.

    Attributes:
        steps: For each step, the geometric mean of λ, the loss and its derivative in log λ.
        least: The least loss so far.
        failure: The latest error of a solve.
    """

    def __init__(
        self, scale: Scale, loss: Callable[[], Tensor], report: Callable[[float], None]
    ) -> None:
        self.scale, self.loss, self.report = scale, loss, report
        self.learned = {k: v for k, v in scale.layer.named_parameters() if v.requires_grad}
        self.steps: list[tuple[float, float, float]] = []
        self.least, self.best = math.inf, list[Tensor]()
        self.failure: Exception | None = None

    def search(self, search: Search, most: int) -> None:
        """Move λ alone, for at most `most` steps."""
        trials: list[Trial] = []
        while len(trials) < most and (place := search.following(trials)) is not None:
            self.scale.place.detach().fill_(place)
            trials.append(self._step())
        if not self.best:
            raise self.failure or ValueError("the loss overflows: rescale X and y")
        self._restore()

    def train(self, steps: int, lr: float) -> None:
        """Move all parameters by Adam, with a rate that falls along a cosine."""
        learned = self.learned
        optimiser = torch.optim.Adam([{"params": [v]} for v in learned.values()], betas=(0.8, 0.99))
        # A parameter that is not a logarithm has units, and moves by a share of its size.
        units = [
            1.0 if "log_" in name else float(or_one(value.detach().square().mean().sqrt()))
            for name, value in learned.items()
        ]
        positive = [value.detach() for name, value in learned.items() if name.endswith(_POSITIVE)]
        for step in range(steps):
            if not math.isfinite(self._step().slope):
                self._restore()
                optimiser.state.clear()
                lr /= 2
                continue
            for group, unit in zip(optimiser.param_groups, units, strict=True):
                group["lr"] = lr * unit * (1 + math.cos(math.pi * step / steps)) / 2
            floors = [value / 2 for value in positive]
            optimiser.step()
            for value, floor in zip(positive, floors, strict=True):
                value.clamp_(min=floor)
        self._restore()

    def _step(self) -> Trial:
        """The loss and its gradient at the present parameters."""
        place, parameters = self.scale.place, list(self.learned.values())
        loss, slope = math.inf, math.nan
        self.scale.layer.zero_grad()
        try:
            with torch.enable_grad():
                value = self.loss()
                loss, objective = value.item(), value.clamp(min=_TINY).log()
            if objective.requires_grad:
                objective.backward(inputs=parameters)
            grads = [v.grad for v in parameters if v.grad is not None]
            if all(grad.isfinite().all() for grad in grads):
                slope = 0.0 if place.grad is None else float(place.grad)
        except (ConvergenceError, ValueError) as error:
            # At too small a λ a solver may stall, or the fit may leave no residual.
            self.failure = error.with_traceback(None)
        loss = loss if math.isfinite(loss) else math.inf
        if loss < self.least:
            self.least, self.best = loss, [v.detach().clone() for v in parameters]
        self.steps.append((float(self.scale.value.log().mean().exp()), loss, slope * loss))
        self.report(self.least)
        return Trial(place.item(), math.log(max(loss, _TINY)), slope)

    def _restore(self) -> None:
        for value, best in zip(self.learned.values(), self.best, strict=True):
            value.detach().copy_(best)
            value.grad = None
