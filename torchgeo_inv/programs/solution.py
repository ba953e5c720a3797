"""What a solve returns, and how it fails."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchgeo_inv.operators import broadcast
from torchgeo_inv.plots import coefficient_paths
from torchgeo_inv.validation import Values, nonnegative, require_item

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ConvergenceError(RuntimeError):
    """An answer missed its certificate. The message names the item and says what to change."""


@dataclass(frozen=True)
class Solution:
    """An estimate with its certificate, for each batch item.

    Attributes:
        theta: The estimate, `(*batch, *shape)`. It carries gradients.
        dual: μ for `Dantzig`, and Xᵀ(y − Xθ)/n for `Penalized`, shaped like `latent`.
        gap: The relative duality gap, `(*batch,)`.
        violation: The relative violation of R°(Xᵀ(y − Xθ)/n) ≤ λ, `(*batch,)`.
        iterations: The solver's iterations or pivots, `(*batch,)`.
        converged: Whether gap and violation are both within the tolerance, `(*batch,)`.
        lam: The λ that was used, `(*batch,)`.
        latent: The variable that the solver worked on: the penalised part of θ, or its
            coefficients on the norm's atoms or parts. It carries gradients.
    """

    theta: Tensor
    dual: Tensor
    gap: Tensor
    violation: Tensor
    iterations: Tensor
    converged: Tensor
    lam: Tensor
    latent: Tensor

    def to(self, dtype: torch.dtype) -> Solution:
        """The same solution with its real fields in `dtype`."""
        if dtype == self.theta.dtype:
            return self
        cast = {k: v.to(dtype) for k, v in vars(self).items() if v.is_floating_point()}
        return replace(self, **cast)


def require_solution(solution: object, name: str) -> None:
    """Raise unless `solution` is one."""
    if not isinstance(solution, Solution):
        raise TypeError(
            f"{name} must be the Solution that layer.solve returns, not a {type(solution).__name__}"
        )


@dataclass(frozen=True)
class Path:
    """The piecewise linear solution path of an ℓ1 program, by its breakpoints.

    Attributes:
        lams: `(*batch, k)`, falling from λ_max. A shorter path repeats its last point.
        thetas: The solutions there, `(*batch, k, *shape)`.
    """

    lams: Tensor
    thetas: Tensor

    def at(self, lam: Values) -> Tensor:
        """The solutions `(*batch, *shape)` at `lam`, which broadcasts against the path's batch."""
        wanted, axis = nonnegative(lam, "lam").to(self.lams), self.lams.ndim - 1
        batch = broadcast(path=self.lams.shape[:-1], lam=wanted.shape)
        lams, wanted = self.lams.expand(*batch, -1), wanted.expand(batch)[..., None]
        if (wanted < lams[..., -1:]).any():
            raise ValueError(
                f"lam lies below the end of the path, at lam_min={lams[..., -1].amax():.3g}"
            )
        below = (lams > wanted).sum(-1, keepdim=True)
        ends = torch.cat([(below - 1).clamp(min=0), below], -1)
        high, low = lams.gather(-1, ends).unbind(-1)
        share = (wanted[..., 0] - low) / (high - low).where(high > low, 1.0)
        thetas = self.thetas.flatten(axis + 1).expand(*batch, -1, -1)
        pair = thetas.take_along_dim(ends[..., None], -2)
        theta = torch.lerp(pair[..., 1, :], pair[..., 0, :], share[..., None])
        return theta.unflatten(-1, self.thetas.shape[axis + 1 :])

    def plot(self, item: int | tuple[int, ...] = (), ax: Axes | None = None) -> Axes:
        """Each coefficient against λ, for one `item` of a batch. It needs matplotlib."""
        require_item(item, self.lams.shape[:-1])
        lams, thetas = (values[item].cpu().double().numpy() for values in (self.lams, self.thetas))
        return coefficient_paths(lams, thetas.reshape(len(lams), -1), ax)
