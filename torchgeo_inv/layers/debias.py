"""Intervals and tests as a module."""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from torchgeo_inv.alternation import Lags
from torchgeo_inv.boundary import entry_point
from torchgeo_inv.inference import Coords, Inference, Labels, Method, Procedure, Scores
from torchgeo_inv.layers.altest import AltEst
from torchgeo_inv.layers.base import Layer, cast
from torchgeo_inv.layers.regularisation import Lam
from torchgeo_inv.lifted import GroupL2
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.operators import Design, Kronecker, SharedDesign, as_operator
from torchgeo_inv.programs import Problem
from torchgeo_inv.solvers import Solver
from torchgeo_inv.validation import Values


class Debias(Layer):
    """De-biased estimates of θ with standard errors, for y = Xθ + ε with σ unknown.

    With a pilot fit θ̂, its residual r, its degrees of freedom df and a score vector zⱼ,

        θ̃ⱼ = θ̂ⱼ + zⱼᵀr / (zⱼᵀxⱼ(1 − df/n)),    seⱼ = ‖zⱼ‖‖r‖ / (√n zⱼᵀxⱼ(1 − df/n)).

    ‖r‖/√n is taken off the factors that many columns share, as the scores are.
    There is no intercept. Results carry gradients in X, y, λ and the norm's parameters.

    Args:
        norm: The structure of θ.
        lam: The pilot's λ, as for `Penalized`. By default the pilot tunes itself.
        learn_lam: Learn a factor on λ, in log space; on `Calibrated()` if no `lam` is given.
        method: "adjusted" for the formula above, "least_squares", or the paper's method as
            "geometric" or a `Geometric`. "auto" is least squares if no option sets the pilot
            and n ≥ 2p or n − p ≥ max(n/4, 15), or n − p ≥ 6 and the pilot finds θ dense.
            Otherwise it is adjusted. `Entries` under `Nuclear` take a low-rank refit.
        robust: Allow the noise's variance to differ from row to row.
        program: The pilot's program. By default "penalized", but "dantzig" in the paper's method.
        smooth: Take df by finite differences, so that its gradient says what freedom costs. By
            default that is done if λ is trained, or a gradient passes through a curved norm.
        solver: As for `Penalized`.
        tol: As for `Penalized`.
        progress: Show a progress bar once a step has taken two seconds.

    Example:
        >>> X = torch.randn(80, 120, generator=torch.Generator().manual_seed(0))
        >>> y = 2 * X[:, 3] + torch.randn(80, generator=torch.Generator().manual_seed(1))
        >>> layer = gi.Debias(gi.L1(), lam=0.2, learn_lam=True)
        >>> low, high = layer(X, y, coords=[3, 4]).conf_int(0.05)
        >>> low > 0
        tensor([ True, False])
        >>> (high - low).mean().backward()
    """

    def __init__(
        self,
        norm: Norm,
        lam: Lam = None,
        *,
        learn_lam: bool = False,
        method: Method = "auto",
        robust: bool = False,
        program: Literal["penalized", "dantzig"] | None = None,
        smooth: bool | None = None,
        solver: Solver | None = None,
        tol: float | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__(norm, lam, learn_lam)
        self.procedure = Procedure(method, robust, program, smooth, solver, tol, progress)
        # As a child, a solver's parameters are trained and moved with the layer's.
        self.solver = solver
        self.register_load_state_dict_pre_hook(_keep_solver)

    @property
    def lam(self) -> Tensor | None:
        """The layer's λ. None if it depends on the data: the result's `lam` then has it."""
        return self.regularisation.value

    @entry_point(stackable=Inference._marginal)
    def forward(
        self,
        X: Design,
        y: Values,
        lam: Lam = None,
        *,
        coords: Coords = None,
        scores: Scores | None = None,
    ) -> Inference:
        """The inference for each batch item.

        Args:
            X: `(*batch, n, *shape)`, or an operator.
            y: `(*batch, n)`. Responses on one design share its scores.
            lam: λ for this call, in place of the layer's.
            coords: The quantities wanted, by default all of θ: flat positions, index tuples, a
                mask, or contrasts, which are floats shaped like θ or a stack of such.
            scores: From `scores(X, coords)`, to save computing them again. They fix `coords`.
                A default pilot that finds θ dense may still need others. So may lagged
                responses and copied rows, on each call.
        """
        if scores is not None and coords is not None:
            raise ValueError("scores fix the coordinates: pass coords to scores(), not here too")
        problem = Problem.checked(self.norm, X, y)
        own, labels = self.regularisation, Labels(problem.design.shape)
        sources = (own.base, own.log_factor) if lam is None else (lam,)
        trained = any(isinstance(source, Tensor) and source.requires_grad for source in sources)
        has_lam = own.is_set or lam is not None
        if self._ties_responses(problem, has_lam):
            return self._jointly(X, y, coords, has_lam or scores is not None)
        if scores is not None:
            scores.require_fit(problem.design, self.procedure.route(problem, has_lam))
        m = problem.design.responses
        lags = Lags.of(problem, self.procedure.method) if m == 1 else None
        procedure = replace(self.procedure, lagged=lags is not None)
        if (kept := procedure.counted(problem, m)) is not None:
            problem = problem.samples(kept, m)
        if scores is None:
            scores = procedure.scores(problem, has_lam, coords, labels)
        elif kept is not None or scores.method != procedure.route(problem, has_lam):
            scores = procedure.scores_for(problem, has_lam, scores.targets, labels)
        given = own(problem, lam) if has_lam else None
        finish = partial(lags.corrected, problem) if lags else None
        analysis = procedure.conclude(problem, scores, given, trained, finish=finish)
        return analysis.result(labels, partial(cast, dtype=problem.dtype))

    def _ties_responses(self, problem: Problem, has_lam: bool) -> bool:
        """Whether the pilot spends its freedom on a few mixes of responses, which one df hides."""
        shared = isinstance(problem.design, Kronecker) and problem.design.responses > 1
        even = isinstance(self.norm, L1 | GroupL2)
        return shared and not even and self.procedure.route(problem, has_lam) == "adjusted"

    def _jointly(self, X: Design, y: Values, coords: Coords, fixed: bool) -> Inference:
        """With a matrix of df. That pilot tunes itself, so it cannot be `fixed`."""
        own = self.procedure
        if fixed or own.names_program:
            raise ValueError(
                f"on a SharedDesign under {type(self.norm).__name__}, the pilot must tune itself: "
                "leave out lam, learn_lam, program, solver, tol, smooth and scores"
            )
        method: Literal["auto", "adjusted"] = "auto" if own.method == "auto" else "adjusted"
        return AltEst(self.norm).infer(
            X, y, coords=coords, robust=own.robust, method=method, progress=own.progress
        )

    @entry_point()
    def scores(self, X: Design, coords: Coords = None) -> Scores:
        """What the inference for `coords` takes from X alone, for use with many responses."""
        if isinstance(X, SharedDesign):
            raise TypeError("a SharedDesign's scores depend on y's shape: call the layer itself")
        like = X if isinstance(X, Tensor) else torch.zeros((), device="cpu")
        design = as_operator(X, self.norm.ndim, like)
        silence = torch.zeros(design.n, dtype=torch.float64, device=design.device or like.device)
        problem = Problem.checked(self.norm, design, silence)
        return self.procedure.scores(
            problem, self.regularisation.is_set, coords, Labels(design.shape)
        )

    def extra_repr(self) -> str:
        default = vars(Procedure())
        return ", ".join(f"{k}={v!r}" for k, v in vars(self.procedure).items() if v != default[k])


def _keep_solver(layer: Debias, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A state that holds none of the solver's parameters leaves them as they are."""
    own = {} if layer.solver is None else layer.solver.state_dict(prefix=f"{prefix}solver.")
    if not own.keys() & state.keys():
        state.update(own)
