"""From a problem to its inference: the choice of method, and the steps that each takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchgeo_inv.calibration import Levelled, Unpenalised, distinct_samples, levelled
from torchgeo_inv.inference.atoms import without_unseen
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.completion import complete
from torchgeo_inv.inference.either import either
from torchgeo_inv.inference.errors import Weighted
from torchgeo_inv.inference.estimates import Estimates
from torchgeo_inv.inference.factors import Levels
from torchgeo_inv.inference.fits import Fitter, relaxed_pilot
from torchgeo_inv.inference.geometric import Geometric
from torchgeo_inv.inference.leakage import leakage
from torchgeo_inv.inference.pilot import Pilot
from torchgeo_inv.inference.result import Inference, Intercept, Provenance
from torchgeo_inv.inference.rows import Rows, Scores, fingerprint, for_each_design
from torchgeo_inv.inference.scores import least_squares_scores, projected_scores
from torchgeo_inv.inference.streamed import streamed_least_squares, streamed_scores
from torchgeo_inv.inference.tails import cumulants
from torchgeo_inv.inference.targets import Coords, Labels, Targets
from torchgeo_inv.lifted import GroupL2
from torchgeo_inv.norms import L1, Nuclear
from torchgeo_inv.operators import Entries, apply
from torchgeo_inv.programs import Problem, program_named
from torchgeo_inv.solvers import Solver, require_options
from torchgeo_inv.validation import require_items

type Method = Literal["auto", "adjusted", "least_squares", "geometric"] | Geometric
type Kin = Callable[[torch.Size, Tensor], list[Levels]]

_ENOUGH_RESIDUALS = 15
_FEWEST_RESIDUALS, _FEWEST_EXACT = 10, 6
"""With fewer, a switch to least squares favours a low σ̂ enough to cost several points."""
_DENSE, _NEARLY_ALL = 1 / 3, 0.9
_CROWDED = 0.2


def tall_from(p: int) -> float:
    """The n from which to take least squares: it is exact, and at most doubles an interval."""
    return min(2 * p, max(4 * p / 3, p + _ENOUGH_RESIDUALS))


@dataclass(frozen=True)
class Analysis:
    """The estimates of the coordinates that `scores` cover, and what led to them.

    With several responses, the noise's `covariance` and the first fit `theta` replace the `pilot`.
    """

    scores: Scores
    estimates: Estimates
    robust: bool
    pilot: Pilot | None
    lam: Tensor | None
    rank: Tensor | None = None
    covariance: Tensor | None = None
    theta: Tensor | None = None

    def result(
        self, labels: Labels, output: Callable[[Tensor], Any], intercept: Intercept | None = None
    ) -> Inference:
        """The inference for the targets, with θ's entries named by `labels`."""
        rows, targets, estimates = self.scores.rows, self.scores.targets, self.estimates
        eta = None if rows is None or rows.eta is None else rows.eta.amax(-1)
        n, method = estimates.errors.n, self.scores.method
        provenance = Provenance(
            method, n, labels, self.robust, self.lam, eta, self.rank, self.covariance
        )
        if targets.mix is not None:
            estimates = estimates.combine(targets.mix)
        return Inference(estimates, targets.labels, provenance, output, intercept)


@dataclass(frozen=True)
class Procedure:
    """The options of `Debias` and `infer`, which describe them.

    With `lagged` responses and under two rows to a column, least squares' residual shows too little
    of their bias. It is then taken only for a dense θ.
    """

    method: Method = "auto"
    robust: bool = False
    program: Literal["penalized", "dantzig"] | None = None
    smooth: bool | None = None
    solver: Solver | None = None
    tol: float | None = None
    progress: bool = True
    lagged: bool = False

    def __post_init__(self) -> None:
        named = ("auto", "adjusted", "least_squares", "geometric")
        if not isinstance(self.method, Geometric) and self.method not in named:
            raise ValueError(
                f"method must be one of {named} or a gi.Geometric, but is {self.method!r}"
            )
        if self.program is not None:
            program_named(self.program)
        require_options(self.solver, self.tol)

    @property
    def names_program(self) -> bool:
        """Whether the options ask for a program to be solved, in place of the default pilot."""
        chosen = (self.program, self.solver, self.tol)
        return bool(self.smooth) or any(option is not None for option in chosen)

    def counted(self, problem: Problem, m: int) -> Tensor | None:
        """The samples of `m` rows to infer from, or None for all. A copy brings no new noise."""
        return distinct_samples(problem, m) if self.method == "auto" and not self.lagged else None

    def route(self, problem: Problem, has_lam: bool) -> str:
        """The method for `problem`. Least squares is chosen only where it ignores no option."""
        if isinstance(self.method, Geometric):
            return "geometric"
        if self.method == "least_squares" and has_lam:
            raise ValueError("lam has no effect on method='least_squares'")
        completion = isinstance(problem.design, Entries) and isinstance(problem.norm, Nuclear)
        if completion and self.method in ("auto", "adjusted"):
            return "completion"
        if self.method != "auto":
            return self.method
        n, p = problem.design.n, problem.design.p
        tall = n >= (2 * p if self.lagged else tall_from(p))
        return "least_squares" if tall and not has_lam and not self.names_program else "adjusted"

    def scores(
        self,
        problem: Problem,
        has_lam: bool,
        coords: Coords,
        labels: Labels,
        kin: Kin | None = None,
    ) -> Scores:
        """All that the inference for `coords` takes from the design alone.

        `kin` maps the designs' batch and positions to the columns that each score must be free of.
        """
        targets = Targets.read(coords, labels, problem.y)
        return self.scores_for(problem, has_lam, targets, labels, kin)

    def scores_for(
        self,
        problem: Problem,
        has_lam: bool,
        targets: Targets,
        labels: Labels,
        kin: Kin | None = None,
    ) -> Scores:
        """`scores`, for `targets` that are already read."""
        route, design = self.route(problem, has_lam), problem.design
        require_items(design.batch_shape, "X holds")
        found = self._rows(problem, route, targets.index, labels, kin)
        if route == "adjusted" and found is not None:
            found = without_unseen(problem, found, targets.index)
        return Scores(found, targets, route, fingerprint(design, problem.y))

    def _rows(
        self,
        problem: Problem,
        route: str,
        index: Tensor,
        labels: Labels,
        kin: Kin | None = None,
        wary: bool = False,
    ) -> Rows | None:
        design = problem.design
        if design.sharded:
            return streamed_scores(problem, index, route, self.progress, wary)
        if route == "least_squares":
            return least_squares_scores(Columns.together(problem), index)

        given = iter(kin(design.batch_shape, index) if kin and route == "adjusted" else ())
        # Observed entries are orthogonal columns, however often each is seen.
        usual = Levels.none(index, design.n) if design.diagonal else None

        def rows(columns: Columns) -> Rows:
            if route == "geometric":
                return self._paper.scores(problem.norm, columns, index, labels, self.progress)
            m, levels = design.responses, next(given, usual)
            return projected_scores(columns, index, self.progress, m, levels, wary, problem.norm)

        return None if route == "completion" else for_each_design(problem, rows)

    def conclude(
        self,
        problem: Problem,
        scores: Scores,
        lam: Tensor | None,
        trained: bool,
        scale: Tensor | None = None,
        finish: Callable[[Analysis, Tensor], Estimates] | None = None,
    ) -> Analysis:
        """The estimates of the targets of `scores`, for θ times `scale`, `(p,)`.

        `trained` says that `lam` is being learned. A dense ℓ1 pilot's error gets past the scores of
        correlated columns, so it takes wary ones, or under "auto" least squares if there is room.
        So does any pilot that is `swamped`. `finish` amends each analysis for its items.
        """

        def finished(analysis: Analysis, items: Tensor) -> Analysis:
            return replace(analysis, estimates=finish(analysis, items)) if finish else analysis

        if scores.rows is None:
            return self._completion(problem, scores, lam)
        pilot = self.pilot(problem, scores, lam, trained)
        analysis = self._debiased(problem, scores, pilot, scale)
        if lam is not None or scores.rows.graded is None:
            return finished(analysis, torch.ones_like(pilot.dof, dtype=torch.bool))
        rows, sparse = problem.design.n - problem.spent, self._unsteered(problem)
        most = (_DENSE if sparse else _NEARLY_ALL) * problem.design.p
        dense = (rows - pilot.dof > most) & self._roomy(problem, _FEWEST_RESIDUALS)
        dense = dense if dense.all() else dense | self.swamped(problem, pilot.residual)
        crowded = self.crowded(problem, scores, (rows - pilot.dof) / rows) & ~dense
        analysis = finished(analysis, ~(crowded | dense))
        for items, route in ((crowded, "adjusted"), (dense, "least_squares")):
            if not items.any():
                continue
            new = replace(scores, rows=self._spare(problem, scores, route), method=route)
            fit = pilot if route == "adjusted" else self.pilot(problem, new)
            other = finished(self._debiased(problem, new, fit, scale), items)
            if items.all():
                return other
            mixed = either(items, other.estimates, analysis.estimates)
            analysis = replace(analysis, estimates=mixed)
        return analysis

    @torch.no_grad()
    def swamped(self, problem: Problem, residual: Tensor) -> Tensor:
        """Where a dense θ has passed for noise, so that least squares' intervals are far shorter.

        `residual` is that of an adjusted `Pilot`.
        """
        fewest = _FEWEST_RESIDUALS if self.robust else _FEWEST_EXACT
        if not (exact := self._roomy(problem, fewest) and Unpenalised.of(problem)):
            return residual.new_zeros(residual.shape[:-1], dtype=torch.bool)
        rows = problem.design.n - problem.spent
        # At this σ, both kinds of interval would have one length.
        even = torch.linalg.vector_norm(residual, dim=-1) * (rows - problem.design.p) ** 0.5 / rows
        return exact.rejects(even)

    def _roomy(self, problem: Problem, fewest: int) -> bool:
        """Whether least squares may take a pilot's place, if it must leave the `fewest` rows."""
        spare = problem.design.n - problem.spent - problem.design.p
        return self.method == "auto" and not self.names_program and spare >= fewest

    def crowded(self, problem: Problem, scores: Scores, used: Tensor, least: float = 0) -> Tensor:
        """Which items need wary scores, if their pilots have `used` this share of the rows.

        Their design must be more `graded` than `least`.
        """
        assert scores.rows is not None and scores.rows.graded is not None
        return (used > _CROWDED) & (scores.rows.graded > least) & self._unsteered(problem)

    def wary_rows(
        self, problem: Problem, scores: Scores, items: Tensor, kin: Kin | None = None
    ) -> Rows:
        """The rows of `scores`, and wary ones for the `items`."""
        rows = scores.rows
        assert rows is not None
        if not items.any():
            return rows
        wary = self._spare(problem, scores, "adjusted", kin)
        assert wary is not None and wary.muted is not None and rows.muted is not None
        each = items[..., None, None]
        weights, muted = wary.weights.where(each, rows.weights), wary.muted.where(each, rows.muted)
        return replace(rows, weights=weights, muted=muted)

    def cumulants(self, residual: Tensor) -> Tensor | None:
        """Those to allow for. Robust errors have few degrees of freedom where they would matter."""
        exact = self.method not in ("auto", "adjusted")
        return None if exact or self.robust else cumulants(residual)

    def _unsteered(self, problem: Problem) -> bool:
        return not self.names_program and isinstance(problem.norm, L1)

    def _spare(
        self, problem: Problem, scores: Scores, route: str, kin: Kin | None = None
    ) -> Rows | None:
        """The scores for a dense pilot. They are kept if those given are constant in X."""
        assert scores.rows is not None
        index, labels = scores.targets.index, Labels(problem.design.shape)
        compute = partial(self._rows, problem, route, index, labels, kin, wary=True)
        if scores.rows.weights.requires_grad:
            return compute()
        if route not in scores.spare:
            with torch.inference_mode(False), torch.no_grad():
                scores.spare[route] = compute()
        return scores.spare[route]

    def _debiased(
        self, problem: Problem, scores: Scores, pilot: Pilot, scale: Tensor | None
    ) -> Analysis:
        rows, index = scores.rows, scores.targets.index
        assert rows is not None
        factor = torch.ones_like(index) if scale is None else scale[index]
        weights = rows.weights * factor[:, None]
        step = apply(weights, pilot.residual)
        adjusted = scores.method == "adjusted"
        correction = rows.correction(step, pilot.residual, factor) if adjusted else None
        shape = self.cumulants(pilot.residual if pilot.sample is None else pilot.sample)
        estimates = Estimates(
            pilot.theta[..., index] * factor + step,
            Weighted(
                weights,
                pilot.spread * rows.loudness(pilot.residual, problem.spent),
                cumulants=shape,
                pooled=adjusted and not self.robust,
            ),
            rows.identification.scaled(factor),
            pilot.sigma,
            pilot.dof,
            correction,
        )
        if (bias := leakage(problem, rows, index, pilot.theta, pilot.residual)) is not None:
            estimates = estimates.freed(bias * factor)
        return Analysis(scores, estimates, self.robust, pilot, pilot.lam)

    def pilot(
        self, problem: Problem, scores: Scores, lam: Tensor | None = None, trained: bool = False
    ) -> Pilot:
        """The first fit of the method that `scores` serve."""
        if scores.rows is not None and scores.rows.span is not None:
            return Pilot.least_squares(problem, scores.rows.span, self.robust)
        if scores.method == "least_squares":
            return streamed_least_squares(problem, self.robust)
        if scores.method == "geometric":
            return self._paper.fit(problem, self._fitter("dantzig"), lam, self.robust)
        pilot, rows = self._adjusted(problem, lam, trained), scores.rows
        if rows is None or rows.groups is None or not isinstance(problem.norm, L1):
            return pilot
        assert rows.lengths is not None
        return rows.groups.apportioned(pilot, rows.lengths, self.robust)

    def _adjusted(self, problem: Problem, lam: Tensor | None, trained: bool) -> Pilot:
        usual = lam is None and not self.names_program and not problem.design.sharded
        if usual and isinstance(problem.norm, L1):
            return relaxed_pilot(problem, problem.norm, self.robust)
        fitter = self._fitter("penalized")
        # One λ cannot suit columns of very different lengths, unless weights make up for them.
        weighed = isinstance(problem.norm, GroupL2) and problem.norm.weights is not None
        plain = usual and not weighed and problem.design.responses == 1
        seen, restore = levelled(problem) if plain else Levelled(problem)
        solution = fitter.tuned(seen) if lam is None else fitter(seen, lam)
        smooth = self.smooth
        if smooth is None:
            # On a curved ball df moves with the data, and a gradient without it would be wrong.
            curved = problem.lift.norm.dimension(solution.latent) is None
            smooth = trained or (curved and solution.theta.requires_grad)
        theta = restore(solution.theta.flatten(solution.lam.ndim))
        df = fitter.df(seen, solution, smooth)
        return Pilot.adjusted(problem, theta, df, self.robust, solution.lam, lam is None)

    def _completion(self, problem: Problem, scores: Scores, lam: Tensor | None) -> Analysis:
        design, ranks = problem.design, None
        assert isinstance(design, Entries)
        y = problem.y.expand(*problem.batch_shape, -1)
        if lam is not None:
            with torch.no_grad():
                solution = self._fitter("penalized")(problem, lam)
                ranks, lam = torch.linalg.matrix_rank(solution.theta, rtol=1e-4), solution.lam
            y = y.expand(*ranks.shape, -1)
        index = scores.targets.index
        estimates, ranks = complete(design, y, index, ranks, self.robust, self.progress)
        return Analysis(scores, estimates, self.robust, None, lam, ranks)

    @property
    def _paper(self) -> Geometric:
        return self.method if isinstance(self.method, Geometric) else Geometric()

    def _fitter(self, default: str) -> Fitter:
        return Fitter(program_named(self.program or default), self.solver, self.tol)
