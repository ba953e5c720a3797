"""The front doors' model of the noise in a response matrix."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from torchgeo_inv.alternation import Alternation, Noise, Responses, Round
from torchgeo_inv.calibration import Calibrated, copies
from torchgeo_inv.covariance import Covariance, Diagonal, Shrinkage
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.programs import PenalizedProgram, Problem, Solution
from torchgeo_inv.solvers import Solver, solve
from torchgeo_inv.validation import Values, covariance_matrix

type NoiseModel = Literal["correlated", "independent"] | Covariance | Values

_ROUNDS = 4
_TOL = 1e-4
_ROUGH = Calibrated(draws=16)
"""This γ serves only Σ̂, which hardly feels an error of a few percent in it."""


def require_noise(noise: NoiseModel) -> None:
    """Raise if `noise` is a name that is not known."""
    if isinstance(noise, str) and noise not in ("correlated", "independent"):
        raise ValueError(
            "noise must be 'correlated', 'independent', an estimator such as gi.CLIME(), or a "
            f"covariance matrix, but is {noise!r}"
        )


def read_noise(noise: NoiseModel, like: Tensor, m: int) -> Covariance | Tensor:
    """The estimator of Σ that `noise` names, or the matrix that it is."""
    if isinstance(noise, str):
        return Shrinkage() if noise == "correlated" else Diagonal()
    if isinstance(noise, Covariance):
        return noise
    matrix = covariance_matrix(noise, "noise", m).to(like)
    if matrix.ndim > 2:
        raise ValueError(f"noise must be one matrix, but has shape {tuple(matrix.shape)}")
    return matrix


def alternate(model: Responses, noise: Covariance | Tensor, solver: Solver | None) -> Round:
    """The last round of the alternation that estimates Σ. Its γ is calibrated to the noise."""

    def step(problem: Problem, start: Solution | None) -> Solution:
        lam = _ROUGH(problem)
        return solve(PenalizedProgram, problem, lam, solver=solver, tol=_TOL, start=start)

    estimator = noise if isinstance(noise, Covariance) else None
    # A given matrix counts only up to a factor, so the noise's level is estimated.
    known = None if isinstance(noise, Covariance) else Noise(noise, None)
    return Alternation(estimator, rounds=_ROUNDS, rescale=model.has_units, guarded=True)(
        model, step, known
    )[0][-1]


@dataclass(frozen=True)
class Whitening:
    """The change that makes the noise white, with its mean variance kept: λ keeps y's units.

    Attributes:
        model: The responses, as the user gave them.
        noise: The estimate of Σ.
        doubt: How far its correlations are cut, as in the alternation's last round.
    """

    model: Responses
    noise: Noise
    doubt: Tensor

    @classmethod
    def of(
        cls,
        model: Responses,
        weights: Tensor,
        noise: NoiseModel,
        intercept: bool,
        standardize: bool,
        solver: Solver | None,
    ) -> Whitening:
        """Estimate Σ from distinct samples of positive weight. `weights` are by measurement."""
        used, weights = _without(model, weights, weights == 0)
        used, weights = _without(used, weights, copies(used.problem.design, used.problem.y))
        ready = Standardized.of(used.problem, weights, intercept, standardize)
        given = read_noise(noise, weights, model.m)
        last = alternate(replace(used, problem=ready.problem), given, solver)
        return cls(model, last.noise, last.doubt)

    @property
    def shape(self) -> Tensor:
        """Σ over its mean variance."""
        return self.noise.covariance / self.noise.covariance.diagonal().mean()

    def __call__(self, ready: Standardized) -> Standardized:
        """`ready`, whitened."""
        model = replace(self.model, problem=ready.problem)
        sample, level = self.noise.sample, self.noise.covariance.diagonal().mean()
        working = self.noise.doubted(self.doubt) / level
        white = model.whitened(working, model.has_units, None if sample is None else sample / level)
        return replace(ready, problem=white.problem, units=ready.units * white.units)


def _without(model: Responses, weights: Tensor, idle: Tensor) -> tuple[Responses, Tensor]:
    """The samples that have a measurement which is not `idle`, and their `weights`."""
    kept = ~idle.view(-1, model.m).all(1)
    if kept.all():
        return model, weights
    return model.samples(kept.nonzero()[:, 0]), weights[kept.repeat_interleave(model.m)]
