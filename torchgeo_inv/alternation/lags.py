"""A response's own past among the columns, as in an autoregression.

A score is a column less what the others explain of it, and with many columns that mixes in its
later rows. Those hold the noise that the score is to be multiplied by, so the estimate is biased.
The scores' products with the lagged residual measure that feedback, whichever columns carry it.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchgeo_inv.alternation.errors import Separable
from torchgeo_inv.implicit import Map
from torchgeo_inv.inference import Analysis, Method
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.either import either
from torchgeo_inv.inference.errors import Weighted
from torchgeo_inv.inference.estimates import Estimates
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.operators import Operator, left_factor, rows_of
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

type Remedy = Callable[[Estimates], Estimates]

_WINDOW, _CHANGES = 33, 8
"""The first rows, in which a lag is looked for, and how often the response must change there."""
_SAME = 1 - 1e-7
_NEGLIGIBLE = 0.05
"""With fewer columns than this times √n, the bias is a small part of a standard error."""
_LAGS, _FULLEST = 6, 0.8
_PROBES, _PROBE_ENTRIES = 64, 2**20
_SELECTION, _GAIN, _DOUBT = 1.5, 1.6, 0.5
"""Set by simulation: the pilot's weight, the factor on the bias, and the share of it in doubt."""


@dataclass(frozen=True)
class Lags:
    """The rows are a time series.

    Attributes:
        direction: 1 if it runs down the rows, and −1 if up.
        own: The responses whose own lag is a column, `(*batch, m)`.
    """

    direction: int
    own: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, problem: Problem, method: Method) -> Lags | None:
        """None unless a column repeats a response one row later or earlier, up to its units."""
        design, Y = _single(problem)
        plain = design.responses == 1 and not (design.diagonal or design.sharded)
        if method not in ("auto", "adjusted") or not plain or design.batch_shape:
            return None
        if not 2 * _CHANGES < design.n < (design.p / _NEGLIGIBLE) ** 2:
            return None
        Y = Y[..., :_WINDOW]
        index = torch.arange(Y.shape[-1], device=Y.device)[None]
        past, present = _shapes(Y)
        columns = _shapes(rows_of(design, index).dense(Y)[0].T)
        later, earlier = (
            (own @ other.T).abs_().amax(-1) > _SAME
            for own, other in ((past, columns[1]), (present, columns[0]))
        )
        if not (later | earlier).any():
            return None
        # A trend is its own lag, and a response that seldom changes can match by chance.
        lively = (Y.diff().count_nonzero(-1) >= _CHANGES) & ((past * present).sum(-1).abs() < _SAME)
        found = (cls(way, own & lively) for way, own in ((1, later), (-1, earlier)))
        return next((lags for lags in found if lags.own.any()), None)

    def remedy(self, problem: Problem, analysis: Analysis, items: Tensor | None = None) -> Remedy:
        """What takes the bias out of estimates like those of `analysis`, and leaves some doubt.

        It suits the mean df of the responses that have their `own` lag, among any `items` given.
        """
        (design, Y), rows, own = _single(problem), analysis.scores.rows, analysis.estimates
        theta = analysis.theta if analysis.pilot is None else analysis.pilot.theta
        assert rows is not None and theta is not None
        residual = Y - design.matvec(theta.unflatten(-1, (design.p, -1)).mT)
        centred = bool(problem.spent)
        dof = own.errors.noise.dof if isinstance(own.errors, Separable) else own.dof
        counted = self.own if items is None else self.own & items[..., None]
        dof, counted = torch.broadcast_tensors(dof if items is None else dof[..., None], counted)
        scoring, fitting = _maps(
            rows, design, design.n - centred - float(dof.detach()[counted].mean())
        )

        def centre(v: Tensor) -> Tensor:
            return v - v.mean(-1, True) * centred

        with torch.no_grad():
            shares = self._shares(lambda v: scoring(centre(v)), lambda v: fitting(centre(v)), Y)

        def remedied(estimates: Estimates) -> Estimates:
            errors = copy(estimates.errors)
            assert isinstance(errors, Weighted | Separable)
            leads = torch.zeros_like(errors.weights)
            for k, share in enumerate(shares, 1):
                leads.addcmul_(self._shifted(errors.weights, -k), share, value=-_GAIN)
            # Least squares' scores stay orthogonal to all other columns.
            change = centre(leads if rows.span is None else fitting(leads))
            errors.weights, step = errors.weights + change, change @ residual.mT
            step = (
                step[errors.row, errors.response] if isinstance(errors, Separable) else step[..., 0]
            )
            return replace(estimates.freed(-step, _DOUBT), errors=errors)

        return remedied

    def corrected(self, problem: Problem, analysis: Analysis, items: Tensor) -> Estimates:
        """The estimates of a batch of single responses, for the `items` that take `analysis`."""
        own, plain = self.own[..., 0], analysis.estimates
        if not (own & items).any():
            return plain
        remedied = self.remedy(problem, analysis, items)(plain)
        return remedied if own.all() else either(own.expand_as(plain.dof), remedied, plain)

    def _shares(self, scoring: Map, fitting: Map, like: Tensor) -> Tensor:
        """g, such that Σ gₖ wᵀLᵏr has the mean of wᵀr under any feedback within `_LAGS` rows.

        With the lag L, w = Ax and r = Nε, that is Σₖ gₖ⟨ALᵐ, LᵏN⟩ = ⟨ALᵐ, N⟩ for each lag m.
        """
        n, lags = like.shape[-1], range(1, _LAGS + 1)
        probes = gaussian((min(_PROBES, 4 + _PROBE_ENTRIES // n), n), like)
        probes = probes if self.direction > 0 else probes.flip(1)
        lagged, residual = torch.stack([self._shifted(probes, m) for m in lags]), fitting(probes)
        scores = scoring(lagged).flatten(1)
        measures = torch.stack([self._shifted(residual, k).flatten() for k in lags], 1)
        # The second term has mean 0, and cancels most of the probes' noise.
        bias = scores @ residual.flatten() - lagged.flatten(1) @ probes.flatten()
        return torch.linalg.solve(scores @ measures, bias)

    def _shifted(self, series: Tensor, steps: int) -> Tensor:
        return pad(series, (steps * self.direction, -steps * self.direction))


def _shapes(series: Tensor) -> Tensor:
    """`series` without their last step, and without their first, each centred and of length 1."""
    parts = torch.stack([series[..., :-1], series[..., 1:]])
    return normalize(parts - parts.mean(-1, True), dim=-1, eps=1e-300)


def _single(problem: Problem) -> tuple[Operator, Tensor]:
    """The design of one response, and the responses on it, `(*batch, m, n)`."""
    design = left_factor(problem.design)
    return design, problem.y.unflatten(-1, (design.n, problem.design.n // design.n)).mT


@torch.no_grad()
def _maps(rows: Rows, design: Operator, used: float) -> tuple[Map, Map]:
    """What makes a score of a column, and what a fit with `used` df leaves of the noise."""
    if rows.span is not None:
        return rows.span.residual, rows.span.residual
    muted = rows.muted
    assert muted is not None
    columns = Columns(design.dense(muted).T)
    frame = columns.span.basis() if columns.n > columns.p else None

    def damped(v: Tensor) -> Tensor:
        return v - (v @ muted.T if frame is None else v @ muted.T @ frame)

    # The pilot is taken to fit a random share of the columns, beyond the factors that they share.
    _, values, vectors = torch.linalg.svd(normalize(damped(columns.unit)), full_matrices=False)
    fitted = (_SELECTION * used / columns.p * values.square()).clamp(max=_FULLEST)
    return lambda v: damped(damped(v)), lambda v: v - (v @ vectors.T * fitted) @ vectors
