"""The same programs through cvxpylayers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.norms import ConicForm
from torchgeo_inv.programs import DantzigProgram, Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.validation import at_least

_MOST_DESIGN_ENTRIES = 2_000_000
_MOST_CONE_ENTRIES = 120_000_000


class Conic(Solver):
    """A generic interior-point solver, through cvxpy, cvxpylayers and Moreau.

    It is a cross-check on the native solvers, and far slower. It works on the CPU in float64, and
    returns to the input's device. A shape is compiled once; the eight latest are kept. It refuses
    designs of more than 2 million entries, and matrix norms with rows + cols above 123.

    Args:
        max_iter: The most interior-point iterations.

    Example:
        >>> layer = gi.Dantzig(gi.L1(), 0.5, solver=gi.Conic())
        >>> layer(torch.eye(4) * 2, torch.tensor([4.0, -3.0, 0.5, 0.0]))
        tensor([ 1.5000, -1.0000,  0.0000,  0.0000])
    """

    advice = "Raise max_iter or tol, or use the native solver by leaving solver out."

    def __init__(self, max_iter: int = 200) -> None:
        super().__init__()
        self.max_iter = at_least(max_iter, 1, "max_iter")

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        design, paired = program.gram.design, isinstance(program, DantzigProgram)
        form = program.norm.conic(program.shape)
        if design.n * design.p > _MOST_DESIGN_ENTRIES or form.entries > _MOST_CONE_ENTRIES:
            raise ValueError(
                f"n = {design.n} with θ of shape {tuple(program.shape)} is too large for gi.Conic, "
                f"which takes up to {_MOST_DESIGN_ENTRIES:,} design entries, and matrices with "
                "rows + cols ≤ 123. Leave solver out to use the native one."
            )
        accuracy = max(1e-13, min(1e-10, 1e-4 * tol))
        key = (type(program.norm), form.key, program.shape)
        layer = _compile(_Layout(key, design.n, design.p, paired, self.max_iter, accuracy, form))
        # The solver's tolerances are absolute, so X, b and the weights are scaled to size 1.
        X = program.gram.own(design.dense(program.b), 2) / design.n**0.5
        size = _positive(X.detach().square().sum(1).mean(1, keepdim=True))
        reach = _positive(program.b.detach().abs().amax(1, keepdim=True))
        weights = form.weights.to(program.b)
        unit = weights.detach().amax()
        lam_max = program.dual_norm(program.b).detach()
        lam = torch.minimum(program.lam, 2 * lam_max)[:, None]
        data = [X / size[:, :, None].sqrt(), program.b / reach, lam * weights / reach]
        data += [weights[None] / unit] * paired
        solved = [
            layer(*(t[i if len(t) > 1 else 0].cpu() for t in data)) for i in range(len(program.b))
        ]
        theta, *dual = (torch.stack(field).to(program.b) for field in zip(*solved, strict=True))
        live = (program.lam < lam_max)[:, None]
        theta = theta * live * reach / size
        with torch.no_grad():
            slope = dual[0] * live * unit / size if paired else program.b - program.gram(theta)
            cleaned = _on_face(program, theta, slope, tol)
        iterations = torch.zeros_like(live[:, 0], dtype=torch.long)
        return Point(cleaned + (theta - theta.detach()), slope, iterations)

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"


def _positive(values: Tensor) -> Tensor:
    return values.where(values > 0, 1.0)


def _on_face(program: Program, theta: Tensor, dual: Tensor, tol: float) -> Tensor:
    """θ with the traces that an interior point leaves off its face set to exact zeros.

    An optimal θ is the prox of θ + t·(its subgradient) for every t. A small t removes traces and
    hardly moves the rest.
    """
    if program.norm.conic_only:
        return theta.detach()
    paired = isinstance(program, DantzigProgram)
    subgradient = program.gram(dual) if paired else dual
    cleaned = theta.detach()
    for share in (1e-7, 1e-5, 1e-3):
        step = share * theta.norm(dim=1) / _positive(subgradient.norm(dim=1))
        trial = program.prox(
            theta + step[:, None] * subgradient, step if paired else step * program.lam
        )
        cleaned = trial.where(program.certify(trial, dual).error[:, None] <= tol / 10, cleaned)
    return cleaned


@dataclass(frozen=True)
class _Layout:
    """All that a compiled layer depends on."""

    norm: Hashable
    n: int
    p: int
    paired: bool
    max_iter: int
    accuracy: float
    form: ConicForm = field(compare=False)


# Compiled layers cannot be copied or pickled, and would fill state_dict, so they live here.
@lru_cache(maxsize=8)
def _compile(layout: _Layout) -> Any:
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    n, p, form = layout.n, layout.p, layout.form
    X, b = cp.Parameter((n, p)), cp.Parameter(p)
    bound, weights = (cp.Parameter(len(form.weights), nonneg=True) for _ in range(2))
    # XᵀXθ is a product of parameters, which cvxpy cannot differentiate; Xθ gets its own variable.
    theta, fitted = cp.Variable(p), cp.Variable(n)
    if layout.paired:
        residual = cp.Variable(p)
        definition = b - X.T @ fitted - residual == 0
        objective, rules = form.value(theta, weights)
        rules += [definition, *form.ball(residual, bound)]
        parameters, outputs = [X, b, bound, weights], [theta, definition.dual_variables[0]]
    else:
        penalty, rules = form.value(theta, bound)
        objective = cp.sum_squares(fitted) / 2 - b @ theta + penalty
        parameters, outputs = [X, b, bound], [theta]
    problem = cp.Problem(cp.Minimize(objective), [fitted == X @ theta, *rules])
    accuracy = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], layout.accuracy)
    # cvxpylayers reads its options only here, and ignores those given with a call.
    options = {"solver": "ipm", "max_iter": layout.max_iter, "ipm_settings": accuracy}
    return CvxpyLayer(problem, parameters, outputs, solver="MOREAU", solver_args=options)
