"""The method of Cai, Liang and Rakhlin, as printed: (17), (18), (19) and (24)."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from torchgeo_inv.calibration import estimate_sigma, noise_level
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.fits import Fitter
from torchgeo_inv.inference.identity import Identification
from torchgeo_inv.inference.pilot import NORMAL, Pilot
from torchgeo_inv.inference.progress import tracked
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.inference.scores import least_squares_scores, projected_scores, standing_in_span
from torchgeo_inv.inference.targets import Labels
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import WORKSPACE, Dense
from torchgeo_inv.programs import DantzigProgram, PenalizedProgram, Problem
from torchgeo_inv.solvers import solve
from torchgeo_inv.solvers.dispatch import default_solver
from torchgeo_inv.validation import Values, real_tensor, require_finite

_TOL = 1e-6
_INSTEAD = "The default method does not need it"


@dataclass(frozen=True, eq=False)
class Geometric:
    """The paper's method: θ̃ = θ̂ + ΩXᵀ(y − Xθ̂)/n, with variance σ²ΩGΩᵀ/n. Pass it as `method`.

    Each row of Ω has R°(Gω − eⱼ) ≤ η, and θ̂ is the Dantzig selector. The intervals are valid as
    n grows, and miss large coefficients at practical sizes, which the default method does not.

    Args:
        eta: η in program (17), whose row of least variance is taken; or "least" for program
            (18). By default the mean of R°(Xᵀg/n), over the root mean square of X.
        omega: Ω, `(p, p)`, in place of either program.
        sigma: The noise's standard deviation. By default it is estimated.
        pilot: θ̂, shaped like θ, in place of the Dantzig selector.

    Example:
        >>> X, y = 2 * torch.eye(4), torch.tensor([4.0, -3.0, 0.5, 0.0])
        >>> inf = gi.Debias(gi.L1(), 0.5, method=gi.Geometric(eta=0.2, sigma=1.0))(X, y)
        >>> inf.estimate, inf.eta
        (tensor([ 1.9000, -1.4000,  0.2000,  0.0000]), tensor(0.2000))
    """

    eta: float | Literal["least"] | None = None
    omega: Values | None = None
    sigma: float | None = None
    pilot: Values | None = None

    def __post_init__(self) -> None:
        eta = self.eta
        if eta not in (None, "least") and (isinstance(eta, str) or not 0 <= (eta or 0) < math.inf):
            raise ValueError(f"eta must be a finite number from 0 up, or 'least', but is {eta!r}")
        if eta is not None and self.omega is not None:
            raise ValueError("eta chooses Ω, so it cannot be given together with omega")
        if self.sigma is not None and not 0 < self.sigma < math.inf:
            raise ValueError(f"sigma must be positive and finite, but is {self.sigma}")

    def scores(
        self, norm: Norm, read: Columns, index: Tensor, labels: Labels, progress: bool
    ) -> Rows:
        """The rows `index` of ΩXᵀ/n for one design, with the η that each achieves."""
        p, n, shape, columns = read.p, read.n, labels.shape, read.unit * read.length[:, None]
        design = Dense(columns.T.unflatten(1, shape), len(shape))
        problem = Problem(norm, design, columns.new_zeros(n))
        if problem.free is not None:
            raise ValueError(f"the paper's method needs every weight to be positive. {_INSTEAD}")
        empty = index[~columns.any(1)[index]]
        if len(empty) and self.omega is None:
            raise ValueError(
                f"the paper's method does not apply to {labels[int(empty[0])]}: its column is "
                "constant or zero, or the entry is not observed, so no row of Ω says anything of "
                "it. Leave it out of coords, or use the default method"
            )
        parts = []
        for part in tracked(index.split(max(1, WORKSPACE // (n * p) * 4)), "rows of Ω", progress):
            units = columns.new_zeros(len(part), p).scatter(1, part[:, None], 1.0)
            if self.omega is not None:
                weights = _given(self.omega, "omega", (p, p), columns)[part] @ columns / n
            elif self.eta == "least":
                weights = _least_eta(problem, columns, part)
            else:
                eta = self.eta
                if eta is None:
                    level = noise_level(problem) / columns.square().mean().sqrt()
                else:
                    level = columns.new_tensor(eta)
                weights = _least_variance(problem, columns, part, level, labels)
            achieved, trivial = _dual(problem, torch.stack([weights @ columns.T - units, units]))
            # Only a program's row can be no better than zero. A given one need just be non-zero.
            useless = achieved >= (1 - 10 * _TOL) * trivial if self.omega is None else False
            _refuse(useless | ~weights.any(1), part, achieved, trivial, labels)
            parts.append((weights, achieved))
        weights, achieved = (torch.cat(field) for field in zip(*parts, strict=True))
        if self.omega is not None:
            return Rows(weights, Identification(torch.zeros_like(index), index), achieved)
        return Rows(weights, _identification(Columns(columns.detach()), index), achieved)

    def fit(self, problem: Problem, fitter: Fitter, lam: Tensor | None, robust: bool) -> Pilot:
        """θ̂ and σ. With no `lam`, λ is σ times the mean of R°(Xᵀg/n): the first term of (20)."""
        design, y = problem.design, problem.y
        sigma = estimate_sigma(problem) if self.sigma is None else y.new_tensor(self.sigma)
        if self.pilot is None:
            lam = sigma * noise_level(problem) if lam is None else lam
            theta = fitter(problem, lam).theta
        else:
            theta = _given(self.pilot, "pilot", tuple(design.shape), y)
        residual = y - design(theta)
        sigma = sigma.expand(residual.shape[:-1])
        spread = residual.abs() if robust else sigma[..., None]
        flat = theta.flatten(-len(design.shape))
        return Pilot(flat, residual, spread, sigma, torch.full_like(sigma, NORMAL), lam)

    def rescaled(self, scale: Tensor, shape: torch.Size) -> Geometric:
        """The same method for the columns times `scale`, `(p,)`."""
        omega, pilot = self.omega, self.pilot
        if omega is not None:
            omega = _given(omega, "omega", (len(scale),) * 2, scale) / scale / scale[:, None]
        if pilot is not None:
            pilot = _given(pilot, "pilot", tuple(shape), scale) / scale.view(shape)
        return replace(self, omega=omega, pilot=pilot)


def _given(values: Values, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
    tensor = real_tensor(values, name).to(like)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {tuple(tensor.shape)}")
    require_finite(tensor, name)
    return tensor


@torch.no_grad()
def _identification(columns: Columns, index: Tensor) -> Identification:
    """The programs return a row for a duplicated column too, so the default scores judge it."""
    if columns.n > columns.p:
        return replace(standing_in_span(columns, index), drift=None)
    return projected_scores(columns, index, False).identification


def _lifted(problem: Problem, vectors: Tensor) -> Tensor:
    atoms = problem.lift.atoms
    return vectors if atoms is None else atoms.adjoint(vectors)


def _dual(problem: Problem, vectors: Tensor) -> Tensor:
    return problem.lift.norm.dual(_lifted(problem, vectors).unflatten(-1, problem.reduced.shape))


def _least_variance(
    problem: Problem, columns: Tensor, index: Tensor, eta: Tensor, labels: Labels
) -> Tensor:
    """Program (17). Its row of least variance solves the penalised program with b = eⱼ, λ = η."""
    p, n = columns.shape
    units = columns.new_zeros(len(index), p).scatter(1, index[:, None], 1.0)
    trivial = _dual(problem, units)
    _refuse(eta >= trivial, index, eta.expand_as(trivial), trivial, labels)
    program = problem.program(PenalizedProgram, eta.expand(len(index)))
    # The old b is zero. Solvers tell from b that X wants a gradient, so it stays in the sum.
    program = replace(program, b=program.b + _lifted(problem, units))
    # Below the least feasible η this program is unbounded, which a brief solve must first suggest.
    for brief in (True, False):
        point = default_solver(program, _TOL, brief=brief)(program, _TOL, None)
        with torch.no_grad():
            if not (missed := program.certify(point.theta, point.dual).error > _TOL).any():
                break
            j = index[missed][:1]
            least = _dual(problem, _least_eta(problem, columns, j) @ columns.T - units[missed][:1])
        if least > eta or not brief:
            raise ValueError(
                f"program (17) has no solution for {labels[int(j)]} at eta={float(eta):.4g}: that "
                f"row needs eta above {float(least):.4g}. Raise eta, or pass eta='least'"
            )
    return problem.reduced.matvec(point.theta) / n


def _least_eta(problem: Problem, columns: Tensor, index: Tensor) -> Tensor:
    """Program (18), row by row.

    By duality 1/η = min R(u) subject to Xu = 0 and uⱼ = 1. That is the Dantzig selector at λ = 0
    on X with the row eⱼ added, and its dual point is a multiple of ω.
    """
    if columns.requires_grad and torch.is_grad_enabled():
        raise ValueError("eta='least' has no gradient in X: detach X, or give eta as a number")
    p, shape = len(columns), problem.design.shape
    exact = least_squares_scores(Columns(columns), index)
    # A row in the span of X's rows has η = 0, and then no u exists.
    rest = exact.identification.flaw > 0
    if not rest.any() or exact.span is None:
        return exact.weights
    basis = exact.span.basis()[exact.span.mix.any(1)]
    frame = torch.linalg.qr(columns @ basis.T)
    units = columns.new_zeros(int(rest.sum()), 1, p).scatter(2, index[rest, None, None], 1.0)
    bordered = torch.cat([frame.Q.T.expand(len(units), -1, -1), units], 1)
    design = Dense(bordered.unflatten(2, shape), len(shape))
    target = columns.new_zeros(design.n)
    target[-1] = 1
    atoms, center = problem.lift.atoms, problem.lift.center
    lifted = Problem(problem.norm, design, target if center is None else target + bordered @ center)
    dual = solve(DantzigProgram, lifted, columns.new_zeros(()), tol=_TOL).dual.flatten(1)
    multipliers = design.matvec(dual if atoms is None else atoms.combine(dual))
    loadings = -multipliers[:, :-1] / multipliers[:, -1:]
    solved = torch.linalg.solve_triangular(frame.R.T, loadings, upper=False, left=False)
    return exact.weights.index_put((rest,), solved @ basis)


def _refuse(useless: Tensor, index: Tensor, eta: Tensor, trivial: Tensor, labels: Labels) -> None:
    if useless.any():
        i = int(useless.nonzero()[0])
        raise ValueError(
            f"the paper's method does not apply to {labels[int(index[i])]}: with η = {eta[i]:.4g} "
            f"and R°(eⱼ) = {trivial[i]:.4g}, a zero row of Ω meets (17), and its interval would "
            f"have no width. Lower eta if the design allows it. {_INSTEAD}"
        )
