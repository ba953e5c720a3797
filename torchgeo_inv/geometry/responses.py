"""What the correlation of the noise is worth, for several responses."""

import torch
from torch import Tensor

from torchgeo_inv.geometry.quantity import Quantity
from torchgeo_inv.validation import Values, real_tensor, require_finite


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
    used, actual = _covariance(working, "working"), _covariance(true, "true")
    if used.shape != actual.shape:
        raise ValueError(
            f"working and true must have one shape, but have {tuple(used.shape)} and "
            f"{tuple(actual.shape)}"
        )
    factor, failed = torch.linalg.cholesky_ex(used)
    if failed or (factor.diagonal().square() <= 1e-13 * used.diagonal()).any():
        raise ValueError("working must be positive definite, but is singular")
    weights = torch.cholesky_inverse(factor)
    weights = weights / weights.trace()
    variance = (weights @ actual.to(used) @ weights).trace()
    return Quantity(float(variance.relu().sqrt()), "exact", "closed form")


def _covariance(values: Values, name: str) -> Tensor:
    matrix = real_tensor(values, name).double()
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not len(matrix):
        raise ValueError(f"{name} must be a square matrix, but has shape {tuple(matrix.shape)}")
    require_finite(matrix, name)
    slack = 1e-6 * matrix.abs().max()
    if (matrix - matrix.T).abs().max() > slack:
        raise ValueError(f"{name} must be a covariance, but is not symmetric")
    if torch.linalg.eigvalsh(matrix)[0] < -slack:
        raise ValueError(f"{name} must be a covariance, but has a negative eigenvalue")
    return matrix
