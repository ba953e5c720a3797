"""From whatever a user passes as X to an operator."""

import torch
from torch import Tensor

from torchgeo_inv.operators.base import Operator
from torchgeo_inv.operators.dense import Dense
from torchgeo_inv.operators.sparse import Sparse, from_scipy, require_sides
from torchgeo_inv.validation import Values, real_tensor, require_finite

type Design = Operator | Values


def as_operator(X: Design, ndim: int, like: Tensor) -> Operator:
    """Check `X`, and return it as an operator.

    Args:
        X: The design.
        ndim: The number of axes of θ.
        like: The data that it will meet. A design that is not a tensor follows it to its device.
    """
    if isinstance(X, Operator):
        design = X.prepared(like)
    elif hasattr(X, "rmatvec"):
        raise TypeError("X is another library's operator: give its products to gi.LinearMap")
    else:
        tensor = from_scipy(X) if hasattr(X, "tocoo") else real_tensor(X, "X")
        if not isinstance(X, Tensor):
            tensor = tensor.to(like.device)
        if tensor.ndim <= ndim:
            raise ValueError(
                f"X must have shape (*batch, n, *shape), where the norm's shape has {ndim} "
                f"{'axis' if ndim == 1 else 'axes'}, but has shape {tuple(tensor.shape)}"
            )
        if tensor.layout == torch.strided:
            require_finite(tensor, "X")
            design = Dense(tensor, ndim)
        else:
            require_sides(tensor.shape)
            design = Sparse(tensor)
            require_finite(design.values, "X's stored values")
    if len(design.shape) != ndim:
        raise ValueError(
            f"X acts on parameters of shape {tuple(design.shape)}, but the norm has ndim={ndim}"
        )
    if design.n == 0:
        raise ValueError("X has no rows: n must be at least 1")
    if design.p == 0:
        raise ValueError(f"X has no columns: the parameter has shape {tuple(design.shape)}")
    return design
