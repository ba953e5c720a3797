"""From whatever a user passes as X to an operator."""

import torch

from torchgeo_inv.operators.base import Operator
from torchgeo_inv.operators.dense import Dense
from torchgeo_inv.validation import Values, real_tensor, require_finite

Design = Operator | Values


def as_operator(X: Design, ndim: int) -> tuple[Operator, torch.dtype | None]:
    """Check `X`, and return it as an operator with the dtype that the user gave it in."""
    if isinstance(X, Operator):
        design, dtype = X, X.dtype
        if len(design.shape) != ndim:
            raise ValueError(
                f"X acts on parameters of shape {tuple(design.shape)}, "
                f"but the norm takes parameters with {ndim} axes"
            )
    else:
        tensor = real_tensor(X, "X")
        if tensor.ndim <= ndim:
            raise ValueError(
                f"X must have shape (*batch, n, *shape), where the norm's shape has {ndim} "
                f"{'axis' if ndim == 1 else 'axes'}, but has shape {tuple(tensor.shape)}"
            )
        require_finite(tensor, "X")
        design, dtype = Dense(tensor, ndim), tensor.dtype
    if design.n == 0:
        raise ValueError("X has no rows: n must be at least 1")
    if design.p == 0:
        raise ValueError(f"X has no columns: the parameter has shape {tuple(design.shape)}")
    return design, dtype
