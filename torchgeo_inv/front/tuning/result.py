"""What `tune` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchgeo_inv.front.tuning.tasks import Layer
from torchgeo_inv.plots import descent

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Steps:
    """The steps of a tuning, in order. Each is one forward and one backward pass.

    Attributes:
        lam: As `Tuned.lam`; the geometric mean if the tasks have their own.
        loss: Infinite where the solve failed.
        slope: The loss's derivative in log λ; NaN where it has none.
        searched: How many of the first steps moved λ alone.
        criterion: The name of the loss.
        parameter: The name of what `lam` holds.
    """

    lam: NDArray[np.float64]
    loss: NDArray[np.float64]
    slope: NDArray[np.float64]
    searched: int
    criterion: str
    parameter: str

    def __len__(self) -> int:
        return len(self.loss)

    def plot(self) -> Figure:
        """The loss against λ, with its slopes, and against the step. It needs matplotlib."""
        labels = self.parameter, self.criterion
        return descent(self.lam, self.loss, self.slope, self.searched, labels)


@dataclass(frozen=True)
class Tuned[L: Layer]:
    """A tuned layer.

    Attributes:
        layer: A copy of the layer, with the parameters of the best step.
        lam: Its λ or γ, `()` or `(*batch,)`. For an `AltEst` that calibrates γ, the multiplier.
        loss: The loss at that step.
        history: All steps.
    """

    layer: L = field(repr=False)
    lam: Tensor
    loss: float
    history: Steps = field(repr=False)
