"""The largest singular value and the sum of all, which large matrices give without an SVD."""

import torch
from torch import Tensor

from torchgeo_inv.devices import singular_values, squarable, upright
from torchgeo_inv.implicit import transforming
from torchgeo_inv.randomness import gaussian

LARGE = 96
"""The shorter side from which a few thin products are far quicker than a decomposition."""
_PARTS = (16, 5, 2)
"""Each projection that is tried keeps one such part of the shorter side."""
_LOST = 1e-13
_FEWEST_SPARE, _SPARE = 3, 8


def largest(matrices: Tensor) -> Tensor:
    """σ₁ of each matrix. Squaring blurs only the small values."""
    if not (_plain(matrices) and matrices.is_cpu):
        return singular_values(matrices).max(-1).values
    tall, size = upright(matrices)
    return torch.linalg.eigvalsh((tall.mT @ tall).nan_to_num_(0))[..., -1].sqrt() * size


def total(matrices: Tensor) -> Tensor:
    """Σσⱼ of each matrix. If all have a low rank, a random projection holds them whole."""
    if _plain(matrices):
        tall, size = upright(matrices)
        if (basis := column_space(tall)) is not None:
            core = basis.mT @ tall
            lost = torch.linalg.matrix_norm((basis @ core).sub_(tall))
            if (lost <= _LOST * torch.linalg.matrix_norm(core)).all():
                return singular_values(core).sum(-1) * size
    return singular_values(matrices).sum(-1)


def column_space(matrices: Tensor) -> Tensor | None:
    """Orthonormal columns that span each matrix's, with a few to spare; None if a rank is high."""
    for k in (min(matrices.shape[-2:]) // part for part in _PARTS):
        basis, triangle = torch.linalg.qr(matrices @ gaussian((matrices.shape[-1], k), matrices))
        pivots = triangle.diagonal(dim1=-2, dim2=-1).abs()
        rank = int((pivots > _LOST * pivots[..., :1]).sum(-1).amax())
        if rank + _FEWEST_SPARE <= k:
            return basis[..., : rank + _SPARE]
    return None


def _plain(matrices: Tensor) -> bool:
    large = min(matrices.shape[-2:]) >= LARGE and matrices.numel() > 0
    return large and squarable(matrices) and not transforming()
