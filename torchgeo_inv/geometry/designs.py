"""Designs as the geometry takes them: one that is given, or one that is still to be drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.norms import Norm, require_norm
from torchgeo_inv.norms.base import root
from torchgeo_inv.operators import Design, Identity, Kronecker, Operator, SharedDesign, as_operator
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.validation import at_least, sizes

_SVD_UP_TO = 512
_MOST_COLUMNS = 4096
_MOST_ENTRIES = 2**26


@dataclass(frozen=True)
class GaussianDesign:
    """Stands for `n` measurements with independent standard normal entries, not yet drawn.

    Pass it as X. Bounds then hold with a stated probability over the design.

    Example:
        >>> X = gi.geometry.GaussianDesign(n=10_000, shape=100)
        >>> round(float(gi.geometry.lower_isometry(gi.LInf(), torch.ones(100), X)), 2)
        0.9
    """

    n: int
    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        at_least(self.n, 1, "n")
        sizes(self.shape, "shape")


def read_design(
    norm: Norm,
    X: Design | GaussianDesign,
    theta: Tensor | None = None,
    responses: int | None = None,
) -> Problem:
    """The problem of one design, with y = 0. A `GaussianDesign` gives its mean, the identity.

    A `SharedDesign` has `responses` responses, or as many as `theta` has columns.
    """
    require_norm(norm)
    held = [theta, X, *norm.parameters(), *norm.buffers()]
    device = next((t.device for t in held if isinstance(t, Tensor)), torch.device("cpu"))
    like = torch.zeros((), dtype=torch.float64, device=device)
    if isinstance(X, GaussianDesign):
        shape = sizes(X.shape, "shape")
        if len(shape) != norm.ndim:
            raise ValueError(f"shape must have the norm's ndim={norm.ndim} axes, but is {X.shape}")
        X = Identity(shape)
    if isinstance(X, SharedDesign):
        m = responses if theta is None else theta.shape[-1]
        if m is None:
            raise ValueError("X is a SharedDesign, so pass responses=m, the columns of θ")
        like = like.new_zeros(1, at_least(m, 1, "responses"))
    elif responses is not None:
        raise ValueError("responses is only for a SharedDesign: any other X knows θ's shape")
    try:
        design = as_operator(X, norm.ndim, like)
    except RuntimeError:
        # A layer calls a LinearMap in y's dtype. There is no y here, so float32 is the second try.
        design = as_operator(X, norm.ndim, like.float())
    if design.batch_shape:
        raise ValueError(
            f"X must be one design, (n, *shape) with the norm's ndim={norm.ndim} axes in shape, "
            f"but has batch axes {tuple(design.batch_shape)}"
        )
    if theta is not None and theta.shape != design.shape:
        raise ValueError(
            f"X acts on parameters of shape {tuple(design.shape)}, "
            f"but theta has shape {tuple(theta.shape)}"
        )
    norm.check(design.shape)
    return Problem(norm, design, like.new_zeros(design.n, device=design.device or device))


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
