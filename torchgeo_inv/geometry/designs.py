"""Designs as the geometry takes them: one that is given, or one that is still to be drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.norms import Norm, require_norm
from torchgeo_inv.operators import Design, Identity, SharedDesign, as_operator
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import at_least, sizes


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
