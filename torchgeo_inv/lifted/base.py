"""Norms that are defined by a minimisation."""

import torch
from torch import Tensor

from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import Identity
from torchgeo_inv.programs import DantzigProgram, PenalizedProgram, Problem, Program, Solution
from torchgeo_inv.solvers import solve

_FINE, _COARSE = 1e-8, 1e-5


class Lifted(Norm):
    """R(θ) = min S(w) over θ = Aw, where a subclass's `lift` gives the simple norm S and A.

    The layers solve for w, and never need more than that. The dual is S°(Aᵀv). The value and the
    prox have no closed form: they are themselves programs, on the identity design.
    """

    def forward(self, theta: Tensor) -> Tensor:
        problem, solution = self._solve(DantzigProgram, theta, theta.new_zeros(()))
        value = problem.lift.norm(solution.latent)
        # What is orthogonal to every atom cannot be reached at any cost.
        missed = (solution.theta - theta).flatten(-self.ndim).norm(dim=-1)
        reached = missed <= 1e-5 * theta.flatten(-self.ndim).norm(dim=-1)
        return value.where(reached, torch.inf).to(theta.dtype)

    def dual(self, v: Tensor) -> Tensor:
        shape = v.shape[-self.ndim :]
        self.check(shape)
        lift, flat = self.lift(shape), v.flatten(-self.ndim)
        size = lift.norm.dual(
            flat.unflatten(-1, shape)
            if lift.atoms is None
            else lift.atoms.adjoint(flat).unflatten(-1, lift.atoms.shape)
        )
        if lift.free is None:
            return size
        return size.masked_fill(flat[..., lift.free].any(-1), torch.inf)

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        return v - self.prox(v, radius)

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        size = v.shape[-self.ndim :].numel()
        return self._solve(PenalizedProgram, v, step / size)[1].theta.to(v.dtype)

    def _solve(self, kind: type[Program], v: Tensor, lam: Tensor) -> tuple[Problem, Solution]:
        problem = Problem.checked(
            self, Identity(v.shape[-self.ndim :]), v.flatten(-self.ndim).double()
        )
        # A structure that holds only up to rounding is too nearly degenerate for the finer tol.
        if v.dtype == torch.float64:
            fine = solve(kind, problem, lam, tol=_FINE, strict=False)
            if fine.converged.all():
                return problem, fine
        return problem, solve(kind, problem, lam, tol=_COARSE)
