"""What `AltEst.solve` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from torchgeo_inv.plots import alternation
from torchgeo_inv.programs import Solution
from torchgeo_inv.validation import require_item

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class History:
    """The result of each round. The axis of the rounds follows the batch axes.

    Attributes:
        theta: `(*batch, rounds, *shape)`.
        covariance: The Σ estimated from that θ, `(*batch, rounds, m, m)`.
        gamma: `(*batch, rounds)`.
    """

    theta: Tensor
    covariance: Tensor
    gamma: Tensor

    def __len__(self) -> int:
        return self.gamma.shape[-1]

    def plot(self, item: int | tuple[int, ...] = ()) -> Figure:
        """θ and the noise levels by round, and the last correlations. It needs matplotlib."""
        require_item(item, self.gamma.shape[:-1])
        theta, covariance = (
            values[item].detach().cpu().double().numpy() for values in (self.theta, self.covariance)
        )
        return alternation(theta.reshape(len(self), -1), covariance)


@dataclass(frozen=True)
class AltEstSolution(Solution):
    """The last round's `Solution`, whose certificate is that of the whitened program.

    Attributes:
        covariance: Σ, `(*batch, m, m)`: the one given, or else estimated from the last θ.
        gamma: The last round's γ, `(*batch,)`. It is m times `lam`.
        history: All rounds. Like θ, Σ and γ, it carries gradients.
    """

    covariance: Tensor
    gamma: Tensor
    history: History
