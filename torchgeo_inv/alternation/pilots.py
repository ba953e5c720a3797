"""First fits for several responses, whose degrees of freedom are an m × m matrix.

That is A, with Aₖₗ = tr ∂(Xθ̂)ₗ/∂Yₖ. Bellec and Romon's residuals R(I − A/n)⁻¹ stand where one
response has r/(1 − df/n).
"""

import torch
from torch import Tensor

from torchgeo_inv.inference import Procedure
from torchgeo_inv.inference.fits import Fitter, relaxed_fit
from torchgeo_inv.inference.pilot import require_room
from torchgeo_inv.norms import L1
from torchgeo_inv.operators import Gram, Kronecker, Span, identity, mix_rows
from torchgeo_inv.programs import Problem

_PROBES = 16


def adjusted_pilot(problem: Problem, m: int, procedure: Procedure) -> tuple[Tensor, Tensor, Tensor]:
    """θ̂, `(*batch, p)`; adjusted residuals, `(*batch, n, m)`; and their freedom, `(*batch, m)`.

    The noise of `problem` must be of about unit size.
    """
    if isinstance(problem.norm, L1) and not isinstance(problem.design, Kronecker):
        theta, freedom = _sparse_fit(problem, problem.norm, m)
    else:
        fitter = Fitter(solver=procedure.solver, tol=procedure.tol)
        fit = fitter.tuned(problem)
        freedom = fitter.differenced(problem, fit, problem.y.new_ones(1), _PROBES, m)
        theta, freedom = fit.theta.flatten(fit.lam.ndim), (freedom + freedom.mT) / 2
    room = _room(problem, freedom)
    residuals = (problem.y - problem.design.matvec(theta)).unflatten(-1, (-1, m))
    rows = (problem.design.n - problem.spent) / m
    adjusted = torch.cholesky_solve(residuals.mT, torch.linalg.cholesky(room)).mT
    return theta, rows * adjusted, _dof(room)


def least_squares_residuals(
    problem: Problem, m: int, span: Span, by_sample: bool
) -> tuple[Tensor, Tensor]:
    """Residuals of the size of the noise, `(*batch, n, m)`, and their freedom, `(*batch, m)`.

    They are made up for the mean leverage, or `by_sample` for each sample's own.
    """
    n = problem.design.n // m
    residuals = span.residual(problem.y).unflatten(-1, (n, m))
    parts = span.basis().unflatten(-1, (n, m))
    leverage = torch.einsum("...rik,...ril->...ikl", parts, parts)
    room = _room(problem, leverage.sum(-3))
    left = room[..., None, :, :] / n
    if by_sample:
        left = (1 - problem.spent / (n * m)) * identity(m, parts) - leverage
    return mix_rows(residuals.flatten(-2), _inverse_root(left)).unflatten(-1, (n, m)), _dof(room)


def _inverse_root(matrix: Tensor) -> Tensor:
    """The symmetric inverse root of matrices with eigenvalues from 0 to 1, by Newton and Schulz.

    Unlike an eigendecomposition it has a gradient at ties. It stops growing at about 10⁴.
    """
    root, inverse = matrix, (eye := identity(matrix.shape[-1], matrix))
    for _ in range(24):
        step = 1.5 * eye - 0.5 * inverse @ root
        root, inverse = root @ step, step @ inverse
    return inverse


def _sparse_fit(problem: Problem, norm: L1, m: int) -> tuple[Tensor, Tensor]:
    """A is that of the projector on the selected columns, scaled to the fit's own count."""
    design, batch = problem.design, problem.batch_shape
    theta, df = relaxed_fit(problem, norm)
    count = (df - problem.spent).flatten()
    with torch.no_grad():
        size = (theta.abs() * design.dense(theta).norm(dim=-2)).view(len(count), -1)
        index = size.topk(min(design.p, max(1, int(count.amax())))).indices
        used = torch.arange(index.shape[1], device=index.device) < count[:, None]
    span = Span.of(Gram(design, batch).columns(index) * used[..., None])
    parts = span.basis().unflatten(-1, (-1, m)).flatten(1, 2)
    freedom = parts.mT @ parts * (count / span.rank.clamp(min=1))[:, None, None]
    return theta, freedom.view(*batch, m, m)


def _room(problem: Problem, freedom: Tensor) -> Tensor:
    """nI − A, less what an intercept has spent."""
    m, n = freedom.shape[-1], problem.design.n
    room = (n - problem.spent) / m * identity(m, freedom) - freedom
    require_room(torch.linalg.eigvalsh(room.detach())[..., 0], n // m, "Use more samples")
    return room


def _dof(room: Tensor) -> Tensor:
    """A variance may rest on any direction among the responses, so the fullest one counts."""
    return torch.linalg.eigvalsh(room.detach())[..., :1].round().expand(room.shape[:-1])
