"""First fits for several responses, whose degrees of freedom are an m × m matrix.

That is A, with Aₖₗ = tr ∂(Xθ̂)ₗ/∂Yₖ. Bellec and Romon's residuals R(I − A/n)⁻¹ stand where one
response has r/(1 − df/n).
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.alternation.errors import Unseen
from torchgeo_inv.alternation.responses import Responses, loose_root
from torchgeo_inv.inference import Procedure
from torchgeo_inv.inference.fits import Fitter, relaxed_fit
from torchgeo_inv.inference.pilot import require_room
from torchgeo_inv.norms import L1
from torchgeo_inv.operators import Gram, Kronecker, Span, identity, mix_rows
from torchgeo_inv.programs import Problem

_PROBES = 16
_SETTLED = 1e-13
_LOST = 1e-3
_FULLEST = 0.9
"""The share of the rows that any mix of the responses may use up."""
_UNEVEN, _PASSES = 16.0, 3
"""The ratio of the whitened residuals' variances beyond which a pilot is fitted again."""


def first_fit(problem: Problem, m: int, procedure: Procedure) -> tuple[Tensor, Tensor]:
    """θ̂, `(*batch, p)`, and A, `(*batch, m, m)`. The noise must be of about unit size."""
    if isinstance(problem.norm, L1) and not isinstance(problem.design, Kronecker):
        return _sparse_fit(problem, problem.norm, m)
    return _tuned_fit(problem, Fitter(solver=procedure.solver, tol=procedure.tol), m)


def nearly_full(problem: Problem, freedom: Tensor) -> Tensor:
    """Whether a fit with this A has used up most rows of some mix of the responses, `(*batch,)`."""
    most = _FULLEST * (problem.design.n - problem.spent) / freedom.shape[-1]
    return torch.linalg.eigvalsh(freedom.detach())[..., -1] > most


def adjusted_pilot(
    problem: Problem, theta: Tensor, freedom: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From `first_fit`: θ̂; adjusted residuals, `(*batch, n, m)`; and their dof, `(*batch, m)`."""
    m = freedom.shape[-1]
    room = _room(problem, freedom)
    residuals = (problem.y - problem.design.matvec(theta)).unflatten(-1, (-1, m))
    rows = (problem.design.n - problem.spent) / m
    adjusted = torch.cholesky_solve(residuals.mT, torch.linalg.cholesky(room)).mT
    return theta, rows * adjusted, _dof(room)


def tied_pilot(
    model: Responses, variances: Tensor, procedure: Procedure
) -> tuple[Tensor, Tensor, Tensor]:
    """`adjusted_pilot` in the user's units, under a norm that ties the responses together.

    The unit of each response is its noise, of these `variances`. If the fit misses far more of a
    quiet one, any error in A spills that into the others. Its unit is then what the fit misses.
    """
    for _ in range(_PASSES):
        white = model.whitened(variances.diag_embed(), model.has_units)
        theta, left, dof = adjusted_pilot(
            white.problem, *first_fit(white.problem, model.m, procedure)
        )
        missed, left = left.square().mean(-2), left * variances.sqrt()[..., None, :]
        least, most = missed.aminmax(dim=-1, keepdim=True)
        if not (uneven := most > _UNEVEN * least.clamp(min=1)).any():
            break
        # What the others miss may be only that spill.
        variances = variances * missed.where(uneven & (_UNEVEN * missed > most), 1.0)
    return (theta * white.units).unflatten(-1, model.problem.design.shape), left, dof


@dataclass(frozen=True)
class LeastSquares:
    """What least squares on `span` shows of the noise.

    Attributes:
        problem: One response's rows, or each sample's k rows in turn.
        span: That of its columns.
        k: 1 on one design, whose responses share their leverage, and otherwise m.
        raw: The residuals, `(*batch, n, m)`.
        intercepts: Their span, at right angles to `span`, unless they weigh all samples alike.
        wanted: The items that must leave a residual, if not all.
    """

    problem: Problem
    span: Span
    k: int
    raw: Tensor
    intercepts: Span | None = None
    wanted: Tensor | None = None

    @cached_property
    def pooled(self) -> Tensor:
        """The residuals, made up for the mean leverage."""
        return _times(_inverse_root(self._room / self.raw.shape[-2])[..., None, :, :], self.raw)

    @property
    def dof(self) -> Tensor:
        """Each response's degrees of freedom, `(*batch, m)`."""
        return _dof(self._room).expand_as(self.raw[..., 0, :])

    @cached_property
    def by_sample(self) -> tuple[Tensor, Unseen | None]:
        """The residuals made up for each sample's own leverage, and the noise that they miss.

        A direction that is fitted exactly says nothing of its own noise, and takes the pooled one.
        """
        eye, problem = identity(self.k, self.raw), self.problem
        constant = problem.spent / problem.design.n * eye
        if self.intercepts is not None:
            constant = _leverage(self.intercepts, self.k)
        left = eye - constant - self._leverage
        inverse = _inverse_root(left)
        exact = eye - inverse @ left @ inverse
        # McWeeny's step clears this projector of the rounding that the inverse has magnified.
        exact = exact @ exact @ (3 * eye - 2 * exact)
        lost = exact.detach().diagonal(dim1=-2, dim2=-1).sum(-1) > _LOST
        index, unseen = lost.reshape(-1, lost.shape[-1]).any(0).nonzero()[:, 0], None
        if len(index):
            usual = loose_root(self.pooled.mT @ self.pooled / self.raw.shape[-2])[..., None, :, :]
            exact = (exact * lost[..., None, None])[..., index, :, :]
            unseen = Unseen(index, exact * usual if self.k == 1 else exact @ usual)
        return _times(inverse, self.raw), unseen

    @cached_property
    def _leverage(self) -> Tensor:
        return _leverage(self.span, self.k)

    @cached_property
    def _room(self) -> Tensor:
        if self.k == 1:
            return _room(self.problem, self.span.rank.to(self.raw)[..., None, None])
        wanted = 1 if self.wanted is None else self.wanted[..., None, None]
        return _room(self.problem, self._leverage.sum(-3) * wanted)


def _leverage(span: Span, k: int) -> Tensor:
    """Each sample's block of the hat matrix, `(*batch, n, k, k)`."""
    parts = span.basis().unflatten(-1, (-1, k))
    return torch.einsum("...rik,...ril->...ikl", parts, parts)


def _times(matrices: Tensor, rows: Tensor) -> Tensor:
    """`rows`, `(*batch, n, m)`, each times its matrix, of which 1 × 1 is a multiple of I."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0] * rows
    return mix_rows(rows.flatten(-2), matrices).unflatten(-1, rows.shape[-2:])


def _inverse_root(matrix: Tensor) -> Tensor:
    """The symmetric inverse root of matrices with eigenvalues from 0 to 1, by Newton and Schulz.

    Unlike an eigendecomposition it has a gradient at ties. It stops growing at about 10⁴.
    """
    root, inverse = matrix, (eye := identity(matrix.shape[-1], matrix))
    for _ in range(24):
        step = 1.5 * eye - 0.5 * inverse @ root
        root, inverse = root @ step, step @ inverse
        if not ((step - eye).abs() > _SETTLED).any():
            break
    return inverse


def _tuned_fit(problem: Problem, fitter: Fitter, m: int) -> tuple[Tensor, Tensor]:
    """θ̂ and A at the tuned λ, doubled for as long as some mix of the responses is nearly full.

    The tuning counts all responses' freedom together, so a quiet one can use up its own rows.
    """
    fit = fitter.tuned(problem)
    while True:
        freedom = fitter.differenced(problem, fit, problem.y.new_ones(1), _PROBES, m)
        freedom = (freedom + freedom.mT) / 2
        if not (full := nearly_full(problem, freedom) & (fit.lam < problem.lam_max())).any():
            return fit.theta.flatten(fit.lam.ndim), freedom
        fit = fitter(problem, fit.lam * (1 + full), fit)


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
