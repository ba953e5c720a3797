"""What the correlation of the noise is worth, for several responses."""

import torch

from torchgeo_inv.geometry.quantity import Quantity
from torchgeo_inv.validation import Values, covariance_matrix


@torch.no_grad()
def error_factor(working: Values, true: Values) -> Quantity:
    """How the error of θ̂ scales when responses are whitened by Σ and their noise has Σ*.

    √tr(Σ⁻¹Σ*Σ⁻¹)/tr(Σ⁻¹), for designs that are independent across responses and n well above the
    transition. It is least at Σ = Σ*, and does not depend on the scale of Σ. The error is that of
    one response whose noise has this standard deviation.

    Args:
        working: Σ, `(m, m)`, positive definite.
        true: Σ*, `(m, m)`, positive semidefinite.

    Example:
        >>> true = [[1.0, 0.8], [0.8, 1.0]]
        >>> oracle, plain = (gi.geometry.error_factor(used, true) for used in (true, np.eye(2)))
        >>> round(float(oracle) / float(plain), 6)
        0.6
    """
    used = covariance_matrix(working, "working")
    actual = covariance_matrix(true, "true", singular=True)
    if used.shape != actual.shape or used.ndim > 2:
        raise ValueError(
            f"working and true must be two matrices of one shape, but have {tuple(used.shape)} and "
            f"{tuple(actual.shape)}"
        )
    weights = torch.cholesky_inverse(torch.linalg.cholesky(used))
    weights = weights / weights.trace()
    variance = (weights @ actual.to(used) @ weights).trace()
    return Quantity(float(variance.relu().sqrt()), "exact", "closed form")
