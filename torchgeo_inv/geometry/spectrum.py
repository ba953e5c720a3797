"""How far a design stretches: its columns' lengths, and its extreme singular values."""

import torch
from torch import Tensor

from torchgeo_inv.norms.base import root
from torchgeo_inv.operators import Kronecker, Operator
from torchgeo_inv.randomness import gaussian

_SVD_UP_TO = 512
_MOST_COLUMNS = 4096
_MOST_ENTRIES = 2**26


def column_lengths(design: Operator, like: Tensor) -> Tensor:
    """The ℓ2 length of each column, `(*batch, p)`."""
    return root(design.squares(like.new_ones(design.n)))


def largest_singular_value(design: Operator, like: Tensor) -> Tensor:
    """‖X‖, `(*batch,)`, with its gradient."""
    design = _factor(design)
    n, p = design.n, design.p
    if design.diagonal:
        return column_lengths(design, like).amax(-1)
    if design.batch_shape or min(n, p) < 3 or (min(n, p) <= _SVD_UP_TO and n * p <= _MOST_ENTRIES):
        return torch.linalg.svdvals(design.dense(like))[..., 0]
    from scipy.sparse.linalg import LinearOperator, eigsh

    @torch.no_grad()
    def gram(v: Tensor) -> Tensor:
        return design.rmatvec(design.matvec(v.to(like).flatten())).cpu()

    start = gram(gaussian((p,), like))
    if not start.any():
        return like.new_zeros(())
    square = LinearOperator((p, p), lambda v: gram(torch.from_numpy(v)).numpy(), dtype=float)
    top = eigsh(square, 1, v0=start.numpy(), tol=max(1e-10, design.eps))[1][:, 0]
    return design.matvec(torch.from_numpy(top).to(like)).norm()


def least_singular_value(design: Operator, like: Tensor) -> Tensor:
    """The least ‖Xh‖ over all unit vectors h, with rounding error taken off."""
    design = _factor(design)
    n, p = design.n, design.p
    if n < p:
        return like.new_zeros(())
    if design.diagonal:
        return column_lengths(design, like).min()
    if p > _MOST_COLUMNS or n * p > _MOST_ENTRIES:
        raise ValueError(
            f"X is {n} × {p}, and its least singular value is taken only up to {_MOST_COLUMNS} "
            f"columns and {_MOST_ENTRIES:,} entries. If X is Gaussian, pass a GaussianDesign"
        )
    values = torch.linalg.svdvals(design.dense(like))
    return (values[-1] - 8 * p**0.5 * design.eps * values[0]).relu()


def _factor(design: Operator) -> Operator:
    """A smaller design with the same singular values, if responses share one."""
    return design.left if isinstance(design, Kronecker) and design.right is None else design
