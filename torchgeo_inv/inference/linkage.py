"""The exact variance of a completed entry, which depends on how well the whole sample is linked."""

import torch
from torch import Tensor

from torchgeo_inv.inference.lowrank import outer, row_solver
from torchgeo_inv.operators import identity

_ENTRIES = 2**22
_RIDGE = 1e-10


def exact_leverage(counts: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """Each entry's variance when unit noise is regressed on {AVᵀ + UBᵀ}; None if too large.

    The rows of A are eliminated, which leaves one dense system for B, on the shorter side.

    Args:
        counts: How often each entry is observed, `(rows, cols)`.
        left: U, `(rows, r)`, with orthonormal columns.
        right: V, `(cols, r)`, likewise.
    """
    (height, rank), width = left.shape, len(right)
    if width > height:
        turned = exact_leverage(counts.T, right, left)
        return None if turned is None else turned.T
    if not 0 < height * width * rank**2 <= _ENTRIES:
        return None
    rows, eye = row_solver(counts, right), identity(rank, left)
    # Row i of A meets row j of B in countsᵢⱼ vⱼuᵢᵀ, and follows a change in B by `carried`.
    coupling = ((counts[:, None] * right.T)[..., None] * left[:, None, None]).flatten(2)
    carried = rows @ coupling
    own = torch.block_diag(*(counts.T @ outer(left)).view(width, rank, rank))
    # B = VG can be traded against A and moves no entry, so any weight on it will do.
    gauge = torch.kron(right @ right.T, eye) + _RIDGE * identity(width * rank, left)
    system = own - coupling.flatten(0, 1).T @ carried.flatten(0, 1) + own.diagonal().mean() * gauge
    covariance = torch.linalg.inv(system)
    crossed = carried @ covariance
    blocks = covariance.view(width, rank, width, rank).diagonal(dim1=0, dim2=2).flatten(0, 1)
    of_rows = (rows + crossed @ carried.mT).flatten(1) @ outer(right).T
    shared = ((crossed.unflatten(2, (width, rank)) * left[:, None, None]).sum(3) * right.T).sum(1)
    return of_rows - 2 * shared + outer(left) @ blocks
