"""The factors of a matrix that are too weak to find, whose absence biases a completion.

The data cannot tell them from noise. The factors that were found do say whether to expect any: a
spectrum that runs down to the limit of detection is unlikely to end just there.
"""

import math

import torch
from torch import Tensor

from torchgeo_inv.inference.lowrank import Factors

_LIMIT = 1.45
"""The strongest factor that goes unnoticed, over the one that noise hides. Set by simulation."""
_NEAR, _CLEAR = 1.25, 2.0
"""Between these multiples of that limit, a next factor that was not found becomes implausible."""
_LONE_DECAY = 1.5


def remainder_factor(fit: Factors, sigma: Tensor) -> Tensor:
    """The factor on the standard errors that adds the energy of the factors left out.

    The fit's singular values are continued as a power law. If the next one would have been found,
    the spectrum ends in a gap, and the factor is exactly 1.
    """
    rank, counts, dof = fit.rank, fit.sample.counts, fit.sample.dof
    if not rank or not sigma > 0:
        return torch.ones_like(sigma)
    height, width = (int(counts.any(axis).sum()) for axis in (1, 0))
    n = counts.sum()
    # In these units, noise gives the fit an error of energy 1 for each of its parameters.
    values = torch.linalg.svdvals(fit.left) / (sigma * (height * width / n).sqrt())
    limit = _LIMIT * (height * width) ** 0.25 * (n / dof).sqrt()
    middle, decay = (rank + 1) // 2, values.new_tensor(_LONE_DECAY)
    if rank > 1:
        decay = (values[middle - 1] / values[-1]).log() / math.log(rank / middle)
    following = values[-1] * (rank / (rank + 1)) ** decay
    belief = ((_CLEAR - following / limit) / (_CLEAR - _NEAR)).clamp(0, 1)
    places = torch.arange(rank + 1, min(height, width) + 1, device=counts.device).to(values)
    # A slower decay would put so many factors near the limit that some would have been found.
    hidden = following.minimum(limit) * ((rank + 1) / places) ** decay.clamp(min=1)
    return (1 + belief * hidden.square().sum().minimum(n) / (n - dof)).sqrt()
