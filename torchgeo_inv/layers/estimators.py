"""The two estimators as modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torchgeo_inv.boundary import Batchable, entry_point
from torchgeo_inv.layers.base import Layer
from torchgeo_inv.layers.regularisation import Lam
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import Design, Sharded
from torchgeo_inv.programs import (
    DantzigProgram,
    Path,
    PenalizedProgram,
    Problem,
    Program,
    Solution,
)
from torchgeo_inv.solvers import Solver, Unrolled, refit, require_options, solve, trace_path
from torchgeo_inv.validation import Values, nonnegative, require_items


class Estimator(Layer):
    """What `Dantzig` and `Penalized` share: they differ only in their program.

    Args:
        norm: The atomic norm R.
        lam: λ ≥ 0, `()` or `(*batch,)`, or a `Calibrated` rule. None means `Calibrated()`.
        learn_lam: Learn a factor on λ, in log space.
        solver: By default the native solver that suits the norm.
        tol: The bound on each item's gap and violation: 1e-6 in float64, and 1e-4 otherwise.
        strict: Whether an item that misses `tol` raises `ConvergenceError`.
    """

    program: ClassVar[type[Program]]

    def __init__(
        self,
        norm: Norm,
        lam: Lam = None,
        *,
        learn_lam: bool = False,
        solver: Solver | None = None,
        tol: float | None = None,
        strict: bool = True,
    ) -> None:
        super().__init__(norm, lam, learn_lam)
        require_options(solver, tol)
        self.solver = solver
        self.tol = tol
        self.strict = strict

    @property
    def lam(self) -> Tensor | None:
        """The layer's λ. None if it is calibrated: `solve(X, y).lam` then has it."""
        return self.regularisation.value

    def forward(
        self, X: Design, y: Values, lam: Lam = None, *, start: Solution | None = None
    ) -> Tensor:
        """The estimate θ, `(*batch, *shape)`. The arguments are those of `solve`."""
        return self.solve(X, y, lam, start=start).theta

    def _solve_batchable(
        self, X: Any, y: Any, lam: Any = None, *, start: Any = None, strict: Any = None
    ) -> Batchable:
        return self._batchable(X, y, lam, 1) if start is None else []

    def _solve_traceable(
        self, X: Any, y: Any, lam: Any = None, *, start: Any = None, strict: Any = None
    ) -> bool:
        given = self.regularisation.base if lam is None else lam
        opaque = X.layout != torch.strided if isinstance(X, Tensor) else isinstance(X, Sharded)
        return (
            isinstance(self.solver, Unrolled)
            and isinstance(given, Tensor | float | int)
            and not opaque
        )

    @entry_point(_solve_batchable, _solve_traceable)
    def solve(
        self,
        X: Design,
        y: Values,
        lam: Lam = None,
        *,
        start: Solution | None = None,
        strict: bool | None = None,
    ) -> Solution:
        """The estimate with its certificate.

        Args:
            X: `(*batch, n, *shape)`, or an operator.
            y: `(*batch, n)`. Batch axes broadcast.
            lam: λ for this call, in place of the layer's.
            start: An earlier solution of a nearby problem, to start from.
            strict: For this call, in place of the layer's.
        """
        problem = Problem.checked(self.norm, X, y)
        solution = solve(
            self.program,
            problem,
            self.regularisation(problem, lam),
            solver=self.solver,
            tol=self.tol,
            strict=self.strict if strict is None else strict,
            start=start,
        )
        return solution.to(problem.dtype)

    @entry_point()
    def refit(self, X: Design, y: Values, solution: Solution) -> Tensor:
        """The step from `solution` back to its structure, `(*batch, *shape)`.

        Signs, orthogonal matrices and permutations are rounded, without gradient. Any other θ is
        fitted by least squares on its support or tangent space, which undoes the shrinkage.
        """
        problem = Problem.checked(self.norm, X, y)
        return refit(problem, solution)[0].to(problem.dtype)

    @entry_point()
    def lam_max(self, X: Design, y: Values) -> Tensor:
        """R°(Xᵀy/n), `(*batch,)`: the least λ at which the penalised part of θ is zero."""
        problem = Problem.checked(self.norm, X, y)
        return problem.lam_max().to(problem.dtype)

    @entry_point()
    @torch.no_grad()
    def path(self, X: Design, y: Values, lam_min: Values | None = None) -> Path:
        """Every breakpoint of the exact ℓ1 path from λ_max down to `lam_min`, without gradient.

        By default it runs to zero, or as far as X's conditioning lets float64 follow it.
        """
        problem = Problem.checked(self.norm, X, y)
        end = nonnegative(0.0 if lam_min is None else lam_min, "lam_min")
        require_items(problem.batch_shape, "X and y hold")
        path = trace_path(self.program, problem, end, strict=lam_min is not None)
        return Path(path.lams.to(problem.dtype), path.thetas.to(problem.dtype))

    def extra_repr(self) -> str:
        changed = [f"tol={self.tol:g}"] if self.tol is not None else []
        return ", ".join(changed if self.strict else [*changed, "strict=False"])


class Dantzig(Estimator):
    """The generalised Dantzig selector: min R(θ) subject to R°(Xᵀ(y − Xθ)/n) ≤ λ.

    It solves the program as stated, with no centring or scaling. θ is differentiable in X, y, λ
    and the norm's parameters. `Estimator` lists the arguments.

    Example:
        >>> layer = gi.Dantzig(gi.L1(), lam=0.5, learn_lam=True)
        >>> theta = layer(torch.eye(4) * 2, torch.tensor([4.0, -3.0, 0.5, 0.0]))
        >>> theta.detach()
        tensor([ 1.5000, -1.0000,  0.0000,  0.0000])
    """

    program = DantzigProgram


class Penalized(Estimator):
    """The Lasso form: min ‖y − Xθ‖²/2n + λR(θ), with the interface of `Dantzig`.

    Example:
        >>> gi.Penalized(gi.L1(), 0.5)(torch.eye(4) * 2, torch.tensor([4.0, -3.0, 0.5, 0.0]))
        tensor([ 1.5000, -1.0000,  0.0000,  0.0000])
    """

    program = PenalizedProgram
