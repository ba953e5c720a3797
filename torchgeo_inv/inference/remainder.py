"""The factors of a matrix that are too weak to find, whose absence biases a completion.

No single one can be told from noise. But a spectrum that runs down to the limit of detection is
unlikely to end just there, and many weak factors together leave a trace in the residuals.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.inference.lowrank import Factors, Sample, balanced, row_solver
from torchgeo_inv.operators import Entries
from torchgeo_inv.randomness import gaussian

_LIMIT = 1.45
"""The strongest factor that goes unnoticed, over the one that noise hides. Set by simulation."""
_NEAR, _CLEAR = 1.5, 2.5
"""Between these multiples of that limit, a next factor that was not found becomes implausible."""
_MINOR, _MAJOR = 0.22, 260.0
"""From this share of the fit's energy up, what may hide gains so many times the excess squared."""
_PEAK = 9.0
"""The most times that it counts in a rich sample: enough for an entry of 6 times its mean size."""
_DRAWS, _ENTRIES = (16, 64), 2**20
"""The fewest and most draws of the trace under noise, and the entries that they may share."""
_SWEEPS = 8


@dataclass(frozen=True)
class Spectrum:
    """The singular `values` of a fit to `sample`, whose noise has the deviation `sigma`."""

    values: Tensor
    sigma: Tensor
    sample: Sample

    def ends_in_a_gap(self) -> bool:
        """Whether a next factor would have been found, were it in line with the others."""
        return not self.sigma > 0 or (len(self.values) > 0 and not self._next()[2] > 0)

    def remainder(self, design: Entries, fit: Factors, residual: Tensor) -> Tensor:
        """The energy of the factors left out, as a share of that of the fit's error from noise.

        If they may rival the fit, the largest entries are theirs, and the mean would miss those.
        """
        if not fit.rank or self.ends_in_a_gap():
            return torch.zeros_like(self.sigma)
        (following, decay, belief), n, limit = self._next(), self.sample.counts.sum(), self._limit()
        places = torch.arange(fit.rank + 1, min(self._shape()) + 1, device=n.device).to(n)
        # A slower decay would put so many factors near the limit that some would have been found.
        hidden = following.minimum(limit) * ((fit.rank + 1) / places) ** decay.clamp(min=1)
        # Each factor at the limit raises the trace by about one standard deviation.
        most = (0.5 + _trace(design, fit, residual)).clamp(min=0) * limit.square()
        energy, values = belief * hidden.square().sum().minimum(most).minimum(n), self._scaled()
        fitted, one = values.square().sum(), belief * values[-1].minimum(limit).square()
        share = (one + (energy - one).relu() / 2) / fitted
        peak = _PEAK * one.maximum(2 * energy) * (n / self.sample.dof) ** 3
        rival = (_MAJOR * (share - _MINOR).relu().square() * fitted).minimum(peak)
        return (energy + rival) / (n - self.sample.dof)

    @torch.no_grad()
    def surprise(self) -> Tensor:
        """Roughly, minus the log of the data's likelihood under Gaussian factors."""
        lines = sum(self._shape()) - len(self.values)
        factors = (self._scaled().square() / lines).log1p().sum() * lines / 2
        return len(self.sample.used) * self.sigma.log() + factors

    def _scaled(self) -> Tensor:
        """The values, in units in which noise gives the fit an error of energy 1 per parameter."""
        rate = self.sample.counts.sum() / math.prod(self._shape())
        return self.values * rate.sqrt() / self.sigma

    def _next(self) -> tuple[Tensor, Tensor, Tensor]:
        """The next value by a power law, its exponent, and the belief that there is one."""
        rank, values = len(self.values), self._scaled()
        middle, decay = (rank + 1) // 2, values.new_ones(())
        if rank > 1:
            decay = (values[middle - 1] / values[-1]).log() / math.log(rank / middle)
        following = values[-1] * (rank / (rank + 1)) ** decay
        belief = ((_CLEAR - following / self._limit()) / (_CLEAR - _NEAR)).clamp(0, 1)
        return following, decay, belief

    def _limit(self) -> Tensor:
        crowding = self.sample.counts.sum() / self.sample.dof
        return _LIMIT * math.prod(self._shape()) ** 0.25 * crowding.sqrt()

    def _shape(self) -> list[int]:
        return [int(self.sample.counts.any(axis).sum()) for axis in (1, 0)]


@torch.no_grad()
def _trace(design: Entries, fit: Factors, residual: Tensor) -> Tensor:
    """How much more structure `residual` has than the fit would leave of noise, as a z-score.

    It is rounded, so that it is locally constant in the data.
    """
    counts, left, right = fit.sample.counts, torch.linalg.qr(fit.left).Q, fit.right
    rows, cols = row_solver(counts, right), row_solver(counts.T, left)

    def remains(noise: Tensor) -> Tensor:
        for _ in range(_SWEEPS):
            a = rows @ (design.adjoint(noise) @ right)[..., None]
            noise = noise - design(a[..., 0] @ right.T) * fit.sample.used
            b = cols @ (design.adjoint(noise).mT @ left)[..., None]
            noise = noise - design(left @ b[..., 0].mT) * fit.sample.used
        return noise

    each = max(1, _ENTRIES // design.p)
    draws = gaussian((min(max(_DRAWS[0], each), _DRAWS[1]), design.n), counts) * fit.sample.used
    null = torch.cat([_cycles(balanced(design, fit.sample, remains(g))) for g in draws.split(each)])
    score = (_cycles(balanced(design, fit.sample, remains(residual))) - null.mean()) / null.std()
    return (8 * score.nan_to_num(0, 0, 0)).round() / 8


def _cycles(matrix: Tensor) -> Tensor:
    """ΣMᵢⱼMᵢₗMₖₗMₖⱼ over i ≠ k and j ≠ l, for M of unit size: Σσ⁴, less what noise adds to it."""
    squares = matrix.square()
    gram = matrix @ matrix.mT if matrix.shape[-2] <= matrix.shape[-1] else matrix.mT @ matrix
    lines = squares.sum(-2).square().sum(-1) + squares.sum(-1).square().sum(-1)
    repeats = lines - squares.square().sum((-2, -1))
    return (gram.square().sum((-2, -1)) - repeats) / squares.sum((-2, -1)).square()
