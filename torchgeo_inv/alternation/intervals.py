"""De-biased estimates for several responses.

If they share θ or have their own designs, whitening shortens the intervals. On one design with
coefficients for each response it cannot, just as generalised least squares is then ordinary least
squares. There the correlation enters the contrasts and joint tests.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from torchgeo_inv.alternation.balance import effective_rows, levelled, row_moments, tempered
from torchgeo_inv.alternation.errors import Joint, SampleNoise, Separable, floored
from torchgeo_inv.alternation.pilots import (
    LeastSquares,
    adjusted_pilot,
    first_fit,
    nearly_full,
    tied_pilot,
)
from torchgeo_inv.alternation.relatives import relatives
from torchgeo_inv.alternation.responses import Responses, whitener
from torchgeo_inv.alternation.rounds import Noise, Round, estimate_noise
from torchgeo_inv.calibration import estimate_sigma
from torchgeo_inv.covariance import Covariance
from torchgeo_inv.inference import (
    Analysis,
    Coords,
    Labels,
    Procedure,
    Scores,
    Targets,
    without_unseen,
)
from torchgeo_inv.inference.columns import LOPSIDED
from torchgeo_inv.inference.correction import Correction
from torchgeo_inv.inference.either import either
from torchgeo_inv.inference.errors import Errors
from torchgeo_inv.inference.estimates import Estimates
from torchgeo_inv.inference.identity import Identification
from torchgeo_inv.inference.leakage import leakage
from torchgeo_inv.inference.procedure import tall_from
from torchgeo_inv.lifted import SparsePlusLowRank
from torchgeo_inv.norms import L1, Nuclear
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import (
    Kronecker,
    Mixed,
    Residualized,
    Scaled,
    Span,
    apply,
    mix_rows,
)
from torchgeo_inv.programs import Problem

_FOLDS, _BAND = 5, 2
_STEEP = 0.7
"""Wary scores undo much of the whitening, which only a design so `graded` is worth."""
_CLEAR, _AMPLE = 3, 7
"""Without 7 effective rows for each coefficient of 3 errors, the weights are tempered."""


@dataclass(frozen=True)
class Debiasing:
    """Inference on `model`.

    Attributes:
        alternate: From a model to the last round of the alternation on it.
        labels: The names of θ's entries.
        scale: Results are for θ times this, `(p,)`.
        estimator: The alternation's Σ step, if it has one.
    """

    procedure: Procedure
    model: Responses
    alternate: Callable[[Responses], Round]
    labels: Labels
    scale: Tensor
    estimator: Covariance | None

    def __call__(self, coords: Coords) -> Analysis:
        """The estimates for `coords`."""
        if self.procedure.route(self.model.problem, False) == "geometric":
            raise ValueError("method='geometric' takes one response, with independent noise")
        design = self.model.problem.design
        if isinstance(design, Kronecker):
            analysis = self._on_one_design(design, coords)
        else:
            analysis = self._stacked(coords)
        covariance = self._covariance if analysis.covariance is None else analysis.covariance
        sigma = covariance.diagonal(dim1=-2, dim2=-1).mean(-1).sqrt()
        estimates = replace(analysis.estimates, sigma=sigma.expand_as(analysis.estimates.dof))
        return replace(analysis, estimates=estimates, covariance=covariance)

    @cached_property
    def _last(self) -> Round:
        return self.alternate(self.model)

    @cached_property
    def _covariance(self) -> Tensor:
        noise = self._last.noise
        if noise.sample is not None:
            return noise.covariance
        # This Σ counts only up to a factor.
        return noise.covariance * estimate_sigma(self._last.white.problem)[..., None, None] ** 2

    @cached_property
    def _fold(self) -> Tensor | None:
        """Each sample's fold, if Σ is estimated."""
        if self._last.plan.estimator is None or self.model.n < _FOLDS:
            return None
        return torch.arange(self.model.n, device=self.model.Y.device) % _FOLDS

    @cached_property
    def _held_out(self) -> list[Round]:
        """The alternation without each fold.

        A Σ̂ that has seen a sample, even through θ̂ alone, makes its noise look smaller than it is.
        """
        fold = self._fold
        if fold is None:
            return [self._last]
        return [
            self.alternate(self.model.samples((fold != k).nonzero()[:, 0])) for k in range(_FOLDS)
        ]

    @cached_property
    def _units(self) -> Tensor:
        units = self._last.white.units
        return units.expand(*units.shape[:-1], self.model.problem.design.p)

    @cached_property
    def _trusted(self) -> tuple[Problem, Tensor]:
        return self._whitened(doubting=False)

    def _whitened(self, doubting: bool) -> tuple[Problem, Tensor]:
        """The problem, with each sample's whitener, `(*batch, n or 1, m, m)`."""
        fold = self._fold
        each = [
            (Noise(self._covariance, None) if fold is None else last.noise).doubted(
                doubting * last.doubt.maximum(self._last.doubt)
            )
            for last in self._held_out
        ]
        covariances = torch.stack(torch.broadcast_tensors(*each), -3)
        mix = whitener(covariances)
        if doubting:
            # Near the limit of recovery, one fold finds a response's signal where the next takes it
            # for noise. Their variances would weigh that response's samples very unequally.
            own = covariances.diagonal(dim1=-2, dim2=-1)
            whole = self._covariance.diagonal(dim1=-2, dim2=-1)[..., None, :]
            if self.model.owner is None:
                # A variance that has seen the sample understates the error, so it is only a bound.
                whole = own.clamp(whole / _BAND, whole * _BAND)
            mix = mix * (own / whole).sqrt()[..., None, :]
        mix = mix if fold is None else mix[..., fold, :, :]
        return self._mixed(mix), mix

    def _mixed(self, mix: Tensor) -> Problem:
        model = self.model
        ones = mix.new_ones(model.n * model.m)
        design = Scaled(Mixed(model.problem.design, mix), ones, self._units)
        design.responses = 1 if model.owner is None else model.m
        return replace(model.problem, design=design, y=mix_rows(model.problem.y, mix))

    @cached_property
    def _exact(self) -> tuple[Problem, Span | None]:
        """The whitened problem, freed of its intercepts, and their span.

        Centring has done that only if all samples have one whitener.
        """
        white, mix = self._trusted
        if self._fold is None or not white.spent:
            return white, None
        intercepts = Span.of(mix.flatten(-3, -2).mT)
        design = Residualized(white.design, intercepts.basis())
        return replace(white, design=design, y=intercepts.residual(white.y)), intercepts

    @cached_property
    def _apart(self) -> Problem:
        """On one design, the responses as a batch of single ones."""
        model, design = self.model, self.model.problem.design
        assert isinstance(design, Kronecker)
        Y = model.Y.expand(*model.problem.batch_shape, model.n, model.m)
        return Problem(L1(), design.left, Y.movedim(-1, 0), spent=model.problem.spent // model.m)

    @cached_property
    def exact_scores(self) -> Scores:
        """Those of least squares. One factorisation serves the coefficients and the intercepts."""
        shared = isinstance(self.model.problem.design, Kronecker)
        problem = self._apart if shared else self._exact[0]
        return Procedure("least_squares").scores(problem, False, None, Labels(problem.design.shape))

    def _piloted(self) -> tuple[Problem, Tensor, tuple[Tensor, Tensor]]:
        """The whitened problem of the adjusted method, its whiteners and its `first_fit`."""
        m = self.model.m
        # Where whitening cancels the signal, the pilot misses it and the scores let it through.
        white, mix = self._whitened(doubting=True)
        if self.model.owner is not None:
            return white, mix, first_fit(white, m, self.procedure)
        rows = effective_rows(white, m)
        white = replace(white, effective=rows)
        theta, freedom = first_fit(white, m, self.procedure)
        if not (lopsided := rows < LOPSIDED * white.design.n).any():
            return white, mix, (theta, freedom)
        # Scores that lean on one response fall short where its rows are few for the support.
        evidence = theta.square() * white.design.squares(mix.new_ones(white.design.n))
        short = (rows < _AMPLE * (evidence > _CLEAR**2).sum(-1)) | nearly_full(white, freedom)
        if not (strained := lopsided & short).any():
            return white, mix, (theta, freedom)
        mix = tempered(mix, row_moments(self.model.problem, m), strained)
        white = self._mixed(mix)
        white = replace(white, effective=effective_rows(white, m))
        return white, mix, first_fit(white, m, self.procedure)

    @cached_property
    def _tall(self) -> Tensor:
        """The items that take least squares. Whitening leaves each its own number of rows."""
        procedure, white = self.procedure, self._trusted[0]
        exact = white.y.new_tensor(procedure.route(white, False) == "least_squares").bool()
        if procedure.method != "auto":
            return exact
        return exact & (effective_rows(white, self.model.m) >= tall_from(white.design.p))

    @cached_property
    def _least_squares(self) -> LeastSquares:
        """That of the whitened data. It serves the coefficients and the intercepts."""
        (white, intercepts), rows, m = self._exact, self.exact_scores.rows, self.model.m
        assert rows is not None and rows.span is not None
        raw = rows.span.residual(white.y).unflatten(-1, (-1, m))
        return LeastSquares(white, rows.span, m, raw, intercepts, self._tall)

    def _stacked(self, coords: Coords) -> Analysis:
        """Each item by its own method."""
        if not self._tall.any():
            return self._by_method(coords, False)
        tall = self._by_method(coords, True)
        if self._tall.all():
            return tall
        wide, exact = self._by_method(coords, False), self._tall.expand_as(tall.estimates.dof)
        return replace(wide, estimates=either(exact, tall.estimates, wide.estimates))

    def _by_method(self, coords: Coords, exact: bool) -> Analysis:
        """Least squares if `exact`, valid for the `_tall` items, or else the adjusted method."""
        model, procedure = self.model, self.procedure
        n, m, p = model.n, model.m, model.problem.design.p
        units, (white, mix) = self._units, self._trusted
        kin = cache(partial(relatives, model))  # Wary scores ask for the same columns again.
        if exact:
            scores = self.exact_scores.only(Targets.read(coords, self.labels, white.y))
        else:
            procedure = replace(procedure, method="adjusted")
            white, mix, first = self._piloted()
            theta, left, dof = adjusted_pilot(white, *first)
            scores = procedure.scores(white, False, coords, self.labels, kin)
        rows, index = scores.rows, scores.targets.index
        assert rows is not None
        unseen = None
        if rows.span is not None:
            fit, white = self._least_squares, self._exact[0]
            theta, left = white.y.new_zeros(p), white.y.unflatten(-1, (n, m))
            apart, dof = procedure.robust or self._fold is not None, fit.dof
            residuals, unseen = fit.by_sample if apart else (fit.pooled, None)
        else:
            used = 1 - m * dof.mean(-1) / (n * m - white.spent)
            crowded = procedure.crowded(white, scores, used)
            if crowded.any():
                # Whitening widens the spectrum too, and the errors allow for that already.
                level = levelled(replace(white, design=model.problem.design, effective=None), m)
                plain = procedure.scores(level, False, [0], self.labels)
                crowded = crowded & procedure.crowded(level, plain, used, _STEEP)
            rows = procedure.wary_rows(white, scores, crowded, kin)
            loudness = rows.loudness(left.flatten(-2), white.spent)[..., None]
            residuals = left * loudness * (n * m / (n * m - white.spent)) ** 0.5
        residuals = floored(residuals, white.y.unflatten(-1, (n, m)), rows.span is not None)
        factor = (units * self.scale)[..., index]
        weights = rows.weights * factor[..., None]
        start, step = theta[..., index] * factor, apply(weights, left.flatten(-2))
        shape = procedure.cumulants(residuals.mT)
        errors = Joint(
            weights.unflatten(-1, (n, m)),
            SampleNoise(residuals, dof, procedure.robust, len(self._held_out), mix, unseen, shape),
        )
        standing = rows.identification.scaled(factor)
        correction = None
        if rows.span is None:
            correction = rows.correction(step, left.flatten(-2), factor)
        analysis = self._analysis(
            scores, theta * units, start + step, correction, errors, standing, dof
        )
        if (bias := leakage(white, rows, index, theta, left.flatten(-2))) is None:
            return analysis
        return replace(analysis, estimates=analysis.estimates.freed(bias * factor))

    def _analysis(
        self,
        scores: Scores,
        theta: Tensor,
        value: Tensor,
        correction: Correction | None,
        errors: Errors,
        standing: Identification,
        dof: Tensor,
    ) -> Analysis:
        least = dof.amin(-1).expand(value.shape[:-1])
        estimates = Estimates(value, errors, standing, least, least, correction)
        return Analysis(scores, estimates, self.procedure.robust, None, None, theta=theta)

    def _on_one_design(self, design: Kronecker, coords: Coords) -> Analysis:
        """Least squares also for an item most of whose responses have `swamped` their pilot."""
        exact = self.procedure.route(self._apart, False) == "least_squares"
        first, left = self._by_column(design, coords, exact)
        if exact:
            return first
        swamped = self.procedure.swamped(self._apart, left.movedim(-1, 0))
        if not (dense := 2 * swamped.sum(0) >= self.model.m).any():
            return first
        tall = self._by_column(design, coords, True)[0]
        if dense.all():
            return tall
        covariance = tall.covariance
        if covariance is not None:
            covariance = covariance.where(dense[..., None, None], self._covariance)
        estimates = either(dense, tall.estimates, first.estimates)
        return replace(first, estimates=estimates, covariance=covariance)

    def _by_column(self, design: Kronecker, coords: Coords, exact: bool) -> tuple[Analysis, Tensor]:
        """With the scores of X, by least squares if `exact`; and the residuals that they act on."""
        model, procedure, norm = self.model, self.procedure, self.model.problem.norm
        n, m, apart = model.n, model.m, self._apart
        Y = apart.y.movedim(0, -1)
        targets = Targets.read(coords, self.labels, Y)
        used, row = (targets.index // m).unique(return_inverse=True)
        response = targets.index % m
        columns = Labels(design.left.shape)
        if exact:
            scores = self.exact_scores.only(Targets(used, None, columns))
        else:
            scores = procedure.scores(apart, False, used.tolist(), columns)
        rows, robust = scores.rows, procedure.robust
        assert rows is not None
        fit, unseen, bias = None, None, None
        if rows.span is not None:
            fit = LeastSquares(apart, rows.span, 1, rows.span.residual(apart.y).movedim(0, -1))
            theta, left, dof = Y.new_zeros(design.shape), Y, fit.dof
            residuals, unseen = fit.by_sample if robust else (fit.pooled, None)
        else:
            if isinstance(norm, L1) and norm.weights is None:
                pilot = procedure.pilot(apart, scores)
                theta, left, dof = (
                    v.movedim(0, -1) for v in (pilot.theta, pilot.residual, pilot.dof)
                )
                crowded = procedure.crowded(apart, scores, 1 - dof.amin(-1) / (n - apart.spent))
                rows = procedure.wary_rows(apart, scores, crowded)
                bias = leakage(apart, rows, used, pilot.theta, pilot.residual)
            else:
                variances = self._covariance.diagonal(dim1=-2, dim2=-1)
                theta, left, dof = tied_pilot(model, variances, procedure)
                if isinstance(norm, Nuclear | SparsePlusLowRank):
                    # Each response's coefficients can hold a constant of their own.
                    rows = without_unseen(replace(apart, norm=norm), rows, used)
            loudness = rows.loudness(left.movedim(-1, 0), apart.spent).movedim(0, -1)
            residuals = left * loudness * (n / (n - apart.spent)) ** 0.5
        residuals = floored(residuals, Y, rows.span is not None)
        scale = self.scale.view(-1, m)[used, 0]
        weights = rows.weights * scale[:, None]
        start, step = (
            v[..., row, response] for v in (theta[..., used, :] * scale[:, None], weights @ left)
        )
        shape = procedure.cumulants(residuals.mT)
        errors = Separable(
            weights,
            row,
            response,
            SampleNoise(residuals, dof, robust, unseen=unseen, cumulants=shape),
        )
        standing = _by_entry(rows.identification.scaled(scale), row, response, m)
        scores = replace(scores, rows=rows, targets=targets)
        correction = None
        if rows.span is None:
            own = rows.scaled_columns(scale)
            noise = or_one(torch.linalg.vector_norm(residuals, dim=-2))[..., response]
            lengths = torch.linalg.vector_norm(own, dim=-1)[..., row] / noise
            slack = rows.slack(left.movedim(-1, 0), scale)
            slack = None if slack is None else slack.movedim(0, -1)[..., row, response]
            laid_out = Separable(own, row, response, errors.noise)
            correction = Correction.of(step, laid_out, lengths, slack)
        theta, value = theta.flatten(-2), start + step
        analysis = self._analysis(scores, theta, value, correction, errors, standing, dof)
        if bias is not None:
            bias = (bias * scale).movedim(0, -1)[..., row, response]
            return replace(analysis, estimates=analysis.estimates.freed(bias)), left
        if fit is None or self.estimator is None or (dof < m).any():
            return analysis, left
        # Least squares on one design needs no whitening, and so no alternation.
        covariance = estimate_noise(self.estimator, fit.pooled, Y).covariance
        return replace(analysis, covariance=covariance), left


def _by_entry(rows: Identification, row: Tensor, response: Tensor, m: int) -> Identification:
    """The standing of entries of Θ, from that of the columns of X."""
    drift = None
    if rows.drift is not None:
        unseen = rows.drift[..., rows.drift.flatten(0, -2).any(0)][..., row, :]
        own = response[:, None] == torch.arange(m, device=response.device)
        drift = (unseen[..., None] * own[:, None]).flatten(-2)
    return Identification(rows.flaw[..., row], rows.partner[..., row] * m + response, drift)
