"""How the solvers' form of a norm stands to θ."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgeo_inv.norms import L1, Blocks, Lift
from torchgeo_inv.randomness import gaussian


def penalised(lift: Lift, like: Tensor) -> Tensor:
    """A mask of the coordinates that carry a penalty, shaped like the flat vector `like`."""
    kept = torch.ones_like(like, dtype=torch.bool)
    return kept if lift.free is None else kept.index_fill(0, lift.free.to(like.device), False)


def lifts(lift: Lift, like: Tensor) -> bool:
    """Whether the latent variable is anything but θ flattened, as the vector `like` is."""
    if lift.atoms is None or lift.atoms.shape.numel() != len(like):
        return lift.atoms is not None
    probe = gaussian(like.shape, like)
    return not torch.equal(lift.atoms.combine(probe), probe)


def as_blocks(norm: L1 | Blocks, kept: Tensor) -> tuple[Blocks, Tensor]:
    """`norm` on flat vectors, where ℓ1 has groups of one, and each group's entries in `kept`."""
    like = kept.double()
    if isinstance(norm, Blocks):
        flat = Blocks(norm.labels.to(kept.device), norm.weights.to(like))
    else:
        labels = torch.arange(len(kept), device=kept.device)
        flat = Blocks(labels, norm.weights_like(like).flatten().expand_as(like))
    return flat, flat.labels[kept].bincount(minlength=len(flat.weights))


def tally(weights: Tensor, counts: Tensor) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The distinct pairs of a group's weight and size, and how often each occurs."""
    pairs, times = np.unique((weights + 1j * counts).cpu().numpy(), return_counts=True)
    return pairs.real, pairs.imag, times
