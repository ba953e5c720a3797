"""The factors of a matrix that are too weak to find, whose absence biases a completion.

No single one can be told from noise. But a spectrum that runs down to the limit of detection is
unlikely to end just there, and many weak factors together leave a trace in the residuals.
"""

import math

import torch
from torch import Tensor

from torchgeo_inv.inference.lowrank import Factors, balanced, row_solver
from torchgeo_inv.operators import Entries
from torchgeo_inv.randomness import gaussian

_LIMIT = 1.45
"""The strongest factor that goes unnoticed, over the one that noise hides. Set by simulation."""
_NEAR, _CLEAR = 1.5, 2.5
"""Between these multiples of that limit, a next factor that was not found becomes implausible."""
_DRAWS = 16
_SWEEPS = 8


def remainder_share(design: Entries, fit: Factors, residual: Tensor, sigma: Tensor) -> Tensor:
    """The energy of the factors left out, as a share of that of the fit's error from noise.

    The fit's singular values are continued as a power law. If the next one would have been found,
    the spectrum ends in a gap, and the share is exactly 0.
    """
    rank, counts, dof = fit.rank, fit.sample.counts, fit.sample.dof
    if not rank or not sigma > 0:
        return torch.zeros_like(sigma)
    height, width = (int(counts.any(axis).sum()) for axis in (1, 0))
    n = counts.sum()
    # In these units, noise gives the fit an error of energy 1 for each of its parameters.
    values = torch.linalg.svdvals(fit.left) / (sigma * (height * width / n).sqrt())
    limit = _LIMIT * (height * width) ** 0.25 * (n / dof).sqrt()
    middle, decay = (rank + 1) // 2, values.new_ones(())
    if rank > 1:
        decay = (values[middle - 1] / values[-1]).log() / math.log(rank / middle)
    following = values[-1] * (rank / (rank + 1)) ** decay
    belief = ((_CLEAR - following / limit) / (_CLEAR - _NEAR)).clamp(0, 1)
    if not belief > 0:
        return torch.zeros_like(sigma)
    places = torch.arange(rank + 1, min(height, width) + 1, device=counts.device).to(values)
    # A slower decay would put so many factors near the limit that some would have been found.
    hidden = following.minimum(limit) * ((rank + 1) / places) ** decay.clamp(min=1)
    # Each factor at the limit raises the trace by about one standard deviation.
    most = (1 + _trace(design, fit, residual)).clamp(min=0) * limit.square()
    return belief * hidden.square().sum().minimum(most).minimum(n) / (n - dof)


def spread_over(share: Tensor, leverage: Tensor) -> tuple[Tensor, Tensor]:
    """The factor on each `leverage`, `(*batch, k)`, and the term beside it, that add `share`.

    A missing factor disturbs the fit as noise does, and is itself an error in every entry, however
    small its leverage. Each way gets half of the energy.
    """
    half = share[..., None] / 2
    return 1 + half, half * leverage.median(-1, keepdim=True).values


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
            b = cols @ (design.adjoint(noise).T @ left)[..., None]
            noise = noise - design(left @ b[..., 0].T) * fit.sample.used
        return noise

    draws = gaussian((_DRAWS, design.n), counts) * fit.sample.used
    null = torch.stack([_cycles(balanced(design, fit.sample, remains(g))) for g in draws])
    score = (_cycles(balanced(design, fit.sample, residual)) - null.mean()) / null.std()
    return (2 * score.nan_to_num(0, 0, 0)).round() / 2


def _cycles(matrix: Tensor) -> Tensor:
    """ΣMᵢⱼMᵢₗMₖₗMₖⱼ over i ≠ k and j ≠ l, for M of unit size: Σσ⁴, less what noise adds to it."""
    squares = matrix.square()
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    repeats = squares.sum(0).square().sum() + squares.sum(1).square().sum() - squares.square().sum()
    return (gram.square().sum() - repeats) / squares.sum().square()
