"""Dense factorisations of a batch, by the routes on which torch is sound and quick."""

import torch
from torch import Tensor

_APART_FROM = 128


def lu_factor(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The factors and pivots of `(b, m, k)`. A singular matrix is not an error."""
    if len(matrices) < 2 or matrices.shape[-2] < _APART_FROM or not matrices.is_cpu:
        return torch.linalg.lu_factor_ex(matrices)[:2]
    # After torch.set_num_threads, MKL hangs or corrupts the pivots of a batch from k = 150 up:
    # https://github.com/pytorch/pytorch/issues/142815
    factors, pivots, _ = zip(*map(torch.linalg.lu_factor_ex, matrices), strict=True)
    return torch.stack([factor.mT for factor in factors]).mT, torch.stack(pivots)


def pivot_rows(matrices: Tensor) -> Tensor:
    """The k rows of each `(b, m, k)` on which elimination pivots, as a mask `(b, m)`."""
    # The permutation comes as a square matrix in the dtype of the factors, whose values go unread.
    blank = torch.empty_like(matrices, dtype=torch.uint8)
    order = torch.lu_unpack(blank, lu_factor(matrices)[1], unpack_data=False)[0]
    rows: Tensor = order[:, :, : matrices.shape[2]].amax(2) > 0
    return rows


def cholesky_solve(factor: Tensor, right: Tensor) -> Tensor:
    """`torch.cholesky_solve`, without its copy of the factor."""
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return solved
