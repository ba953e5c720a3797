"""Alternating estimation of θ and the noise's covariance, as a module."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchgeo_inv.alternation import (
    Alternation,
    AltEstSolution,
    Debiasing,
    History,
    Lags,
    Noise,
    Responses,
    Round,
)
from torchgeo_inv.boundary import Batchable, entry_point
from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.covariance import Covariance, Empirical, Shrinkage
from torchgeo_inv.inference import Coords, Inference, Labels, Procedure
from torchgeo_inv.layers.base import Layer, cast
from torchgeo_inv.layers.regularisation import Lam
from torchgeo_inv.norms import Norm, hold
from torchgeo_inv.operators import Design, Kronecker
from torchgeo_inv.programs import ConvergenceError, Problem, Solution, program_named
from torchgeo_inv.solvers import Solver, refit, require_options, solve
from torchgeo_inv.validation import (
    Values,
    at_least,
    covariance_matrix,
    first_index,
    real_tensor,
    require_items,
)

_ROUNDS, _ROUNDS_TO_REST = 5, 200


class AltEst(Layer):
    """Chen and Banerjee's estimator for yᵢ = Xᵢθ + ηᵢ, whose m noise terms have a covariance Σ.

    Each round takes a θ step and then estimates Σ from residuals. The θ step is

        min R(θ)  subject to  R°((1/n) Σᵢ Xᵢᵀ Σ⁻¹ (yᵢ − Xᵢθ)) ≤ γ.

    There is no intercept. Gradients pass through all rounds to X, Y, γ, a given Σ and the norm.

    Args:
        norm: The atomic norm R.
        gamma: γ ≥ 0, `()` or `(*batch,)`. By default, or with a `Calibrated` rule, it is set from
            the noise anew in each round.
        learn_gamma: Learn a multiplier on γ, in log space.
        covariance: The Σ step, by default `Shrinkage()`. "plain" is the paper's: it starts from
            Σ = I, and takes the empirical covariance of the shrunken θ's residuals. A known Σ,
            `(*batch, m, m)`, or "identity" is not estimated.
        rounds: 5 by default. With `rtol` it is a limit, 200 by default.
        rtol: Stop each item once its θ is within this share of one of the last eight rounds'.
        program: "penalized" takes min (1/2n) Σᵢ ‖Σ^(-½)(yᵢ − Xᵢθ)‖² + γR(θ) as the θ step: AltMin.
        refit: Return θ stepped back to its structure, as `Dantzig.refit` does.
        resample: Split the samples into 2·`rounds` parts, and give each step its own.
        rescale: Where responses have their own coefficients, apply R to those divided by
            (Σ⁻¹)ₖₖ^(-½), so that one γ suits responses of any scale. By default that is done if γ
            is calibrated, the Σ step is not "plain", and the structure allows it.
        solver: As for `Dantzig`.
        tol: As for `Dantzig`.
        strict: Whether an item that misses `tol` or `rtol` raises `ConvergenceError`.

    Example:
        >>> draw = torch.Generator().manual_seed(0)
        >>> X = torch.randn(60, 4, 100, generator=draw)
        >>> noise = torch.randn(60, 1, generator=draw) + 0.3 * torch.randn(60, 4, generator=draw)
        >>> solution = gi.AltEst(gi.L1()).solve(X, 2 * X[..., 7] + noise)
        >>> round(float(solution.theta[7])), bool(solution.covariance[0, 1] > 0.5)
        (2, True)
    """

    known: Tensor | None

    def __init__(
        self,
        norm: Norm,
        gamma: Lam = None,
        *,
        learn_gamma: bool = False,
        covariance: Covariance | Literal["plain", "identity"] | Values | None = None,
        rounds: int | None = None,
        rtol: float | None = None,
        program: Literal["dantzig", "penalized"] = "dantzig",
        refit: bool = False,
        resample: bool = False,
        rescale: bool | None = None,
        solver: Solver | None = None,
        tol: float | None = None,
        strict: bool = True,
    ) -> None:
        super().__init__(norm, gamma, learn_gamma, "gamma")
        require_options(solver, tol)
        program_named(program)
        named = covariance if isinstance(covariance, str) else None
        if named not in (None, "plain", "identity"):
            raise ValueError(
                "covariance must be an estimator such as gi.Shrinkage(), a matrix, 'plain' or "
                f"'identity', but is {covariance!r}"
            )
        self.plain, given = named == "plain", None
        self.covariance: Covariance | None = Empirical() if self.plain else None
        if covariance is None or isinstance(covariance, Covariance):
            self.covariance = Shrinkage() if covariance is None else covariance
        elif named is None:
            given = real_tensor(covariance, "covariance")
            given = given if given.is_floating_point() else given.double()
            covariance_matrix(given, "covariance")
        hold(self, "known", given)
        if rtol is not None and not 0 < rtol < 1:
            raise ValueError(f"rtol must lie between 0 and 1, but is {rtol}")
        if resample and (rtol is not None or self.covariance is None):
            raise ValueError(
                "resample needs an estimated covariance, and fixed rounds without rtol"
            )
        usual = _ROUNDS if rtol is None else _ROUNDS_TO_REST
        self.rounds = at_least(
            usual if rounds is None else rounds, 1 + (rtol is not None), "rounds"
        )
        self.rtol, self.program, self.refit, self.resample = rtol, program, refit, resample
        self.rescale, self.solver, self.tol, self.strict = rescale, solver, tol, strict

    @property
    def gamma(self) -> Tensor | None:
        """The layer's γ. None if it is calibrated: `solve(X, Y).gamma` then has it."""
        return self.regularisation.value

    def _solve_batchable(
        self, X: Any, Y: Any, gamma: Any = None, *, strict: Any = None
    ) -> Batchable:
        listed = self._batchable(X, Y, gamma, 2)
        return listed and [*listed, (self.known, 2)]

    @entry_point(_solve_batchable)
    def forward(self, X: Design, Y: Values, gamma: Lam = None) -> Tensor:
        """The estimate θ, `(*batch, *shape)`. The arguments are those of `solve`."""
        model = Responses.checked(self.norm, X, Y)
        rounds, _ = self._alternate(model, gamma, self.strict)
        return self._estimate(rounds[-1]).to(model.problem.dtype)

    @entry_point(_solve_batchable)
    def solve(
        self, X: Design, Y: Values, gamma: Lam = None, *, strict: bool | None = None
    ) -> AltEstSolution:
        """The estimate with its certificate, Σ and the history of the rounds.

        Args:
            X: `(*batch, n, m, *shape)`, a `SharedDesign`, a `BlockDesign`, or another operator
                whose n·m rows run sample by sample.
            Y: `(*batch, n, m)`. Batch axes broadcast.
            gamma: γ for this call, in place of the layer's.
            strict: For this call, in place of the layer's.
        """
        model = Responses.checked(self.norm, X, Y)
        rounds, converged = self._alternate(model, gamma, self.strict if strict is None else strict)
        dtype, m, batch = model.problem.dtype, model.m, converged.shape
        results = [
            (
                self._estimate(each),
                each.noise.covariance.expand(*batch, m, m),
                m * each.solution.lam,
            )
            for each in rounds
        ]
        theta, covariance, gamma = (field.to(dtype) for field in results[-1])
        history = History(
            *(torch.stack(f, len(batch)).to(dtype) for f in zip(*results, strict=True))
        )
        last = vars(rounds[-1].solution.to(dtype)) | {"theta": theta, "converged": converged}
        return AltEstSolution(**last, covariance=covariance, gamma=gamma, history=history)

    @entry_point(stackable=Inference._marginal)
    def infer(
        self,
        X: Design,
        Y: Values,
        *,
        coords: Coords = None,
        robust: bool = False,
        method: Literal["auto", "adjusted", "least_squares"] = "auto",
        progress: bool = True,
    ) -> Inference:
        """De-biased intervals under the Σ that the layer estimates, with gradients.

        `X` and `Y` are as for `solve`, and the options are those of `Debias`.
        """
        if self.resample:
            raise ValueError("intervals use all samples in each step: leave resample out")
        model = Responses.checked(self.norm, X, Y)
        problem = model.problem
        plain = isinstance(problem.design, Kronecker) and not problem.batch_shape
        lags = Lags.of(problem, method) if plain else None
        procedure = Procedure(method, robust, progress=progress, lagged=lags is not None)
        require_items(problem.batch_shape, "X and Y hold")
        if (kept := procedure.counted(problem, model.m)) is not None:
            model = model.samples(kept)

        def last(part: Responses) -> Round:
            return self._alternate(part, None, self.strict, guarded=True)[0][-1]

        labels, units = Labels(problem.design.shape), problem.y.new_ones(problem.design.p)
        analysis = Debiasing(procedure, model, last, labels, units, self.covariance)(coords)
        if lags:
            remedy = lags.remedy(problem, analysis)
            analysis = replace(analysis, estimates=remedy(analysis.estimates))
        return analysis.result(labels, partial(cast, dtype=problem.dtype))

    def _alternate(
        self, model: Responses, gamma: Lam, strict: bool, guarded: bool = False
    ) -> tuple[list[Round], Tensor]:
        """The rounds, and whether each item met its tolerances in all of them."""
        fixed = self.gamma is not None if gamma is None else not isinstance(gamma, Calibrated)
        if self.rescale and not model.has_units:
            raise ValueError(
                "rescale needs coefficients for each response, under a norm whose structure "
                "survives it: sparse, grouped or low-rank"
            )
        rescale = model.has_units and not (fixed or self.plain)
        rescale = rescale if self.rescale is None else self.rescale
        guarded = guarded or (rescale and not (fixed or self.resample))
        plan = Alternation(
            self.covariance, self.plain, self.rounds, self.rtol, self.resample, rescale, guarded
        )
        if not model.problem.batch_shape.numel():
            # There are no fits to judge, and the plain rounds give results of the same shapes.
            plan = replace(plan, plain=True, guarded=False)

        def step(problem: Problem, start: Solution | None) -> Solution:
            # The whitened program divides by n·m, where γ's divides by n.
            lam = self.regularisation(problem, gamma) / (model.m if fixed else 1)
            kind = program_named(self.program)
            return solve(
                kind, problem, lam, solver=self.solver, tol=self.tol, strict=strict, start=start
            )

        known = None
        if self.known is not None:
            matrix = covariance_matrix(self.known, "covariance", model.m).to(model.Y)
            known = Noise(matrix, matrix)
        rounds, change = plan(model, step, known)
        converged = torch.stack([each.solution.converged for each in rounds]).all(0)
        if self.rtol is None or self.covariance is None:
            return rounds, converged
        if strict and not (change <= self.rtol).all():
            item = f" of batch item {first_index(~(change <= self.rtol))}" if change.ndim else ""
            raise ConvergenceError(
                f"after {self.rounds} rounds, θ{item} still moves by up to {change.amax():.1e} of "
                f"its size, above rtol={self.rtol:g}. Raise rounds or rtol, or leave rtol out."
            )
        return rounds, converged & (change <= self.rtol)

    def _estimate(self, result: Round) -> Tensor:
        if not self.refit:
            return result.theta
        return result.white.restore(refit(result.white.problem, result.solution)[0])

    def extra_repr(self) -> str:
        shown = [f"rounds={self.rounds}"]
        if self.covariance is None:
            shown = ["covariance='identity'" if self.known is None else "known covariance"]
        shown += ["covariance='plain'"] * self.plain
        default = {"rtol": None, "program": "dantzig", "refit": False, "resample": False}
        default |= {"rescale": None, "tol": None, "strict": True}
        changed = (name for name, value in default.items() if getattr(self, name) != value)
        return ", ".join(shown + [f"{name}={getattr(self, name)!r}" for name in changed])
