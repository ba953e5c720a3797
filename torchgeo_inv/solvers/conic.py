"""The same programs through cvxpylayers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from threading import Lock
from typing import cast

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map, attach, linearise
from torchgeo_inv.norms import ConicForm
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import identity
from torchgeo_inv.programs import DantzigProgram, Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.splitting import differentiable_at
from torchgeo_inv.validation import at_least

_MOST_DESIGN_ENTRIES = 2_000_000
_MOST_CONE_ENTRIES = 120_000_000
_OTHER_UNITS = (0.03, 10.0)


class Conic(Solver):
    """A generic interior-point solver, through cvxpy, cvxpylayers and Moreau.

    It is a cross-check on the native solvers, and far slower. It works on the CPU in float64, and
    returns to the input's device. A shape is compiled once; the eight latest are kept. It refuses
    designs of more than 2 million entries, and matrix norms with rows + cols above 123. Ctrl-C
    returns at once, and the item in progress runs to its end in the background.

    The gradient is that of the optimality conditions at its answer. The backward pass of
    cvxpylayers is not used: it is regularised, and silently far off on uncentred columns.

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
        with torch.no_grad():
            point = self._solve(program, tol, 1.0)
            # Moreau can stall on an ill-conditioned problem that it solves in other units.
            for unit in _OTHER_UNITS:
                lost = (program.certify(point.theta, point.dual).error > tol).nonzero()[:, 0]
                if not len(lost):
                    break
                point = point.updated(lost, self._solve(program.select(lost), tol, unit))
        if not program.tracked:
            return point
        if program.norm.conic_only:
            return point._replace(theta=_along_faces(program, point))
        return point._replace(theta=differentiable_at(program, point, tol))

    def _solve(self, program: Program, tol: float, gram_unit: float) -> Point:
        design, paired = program.gram.design, isinstance(program, DantzigProgram)
        form = program.norm.conic(program.shape)
        if design.n * design.p > _MOST_DESIGN_ENTRIES or form.entries > _MOST_CONE_ENTRIES:
            raise ValueError(
                f"n = {design.n} with θ of shape {tuple(program.shape)} is too large for gi.Conic, "
                f"which takes up to {_MOST_DESIGN_ENTRIES:,} design entries, and matrices with "
                "rows + cols ≤ 123. Leave solver out to use the native one, if the norm has one."
            )
        accuracy = max(1e-13, min(1e-10, 1e-4 * tol))
        key = (type(program.norm), form.key, program.shape)
        layer = _compile(_Layout(key, design.n, design.p, paired, self.max_iter, accuracy, form))
        # The solver's tolerances are absolute, so X, b and the weights are scaled to size 1.
        X = program.gram.own(design.dense(program.b), 2) / design.n**0.5
        size = gram_unit * or_one(X.square().sum(1).mean(1, keepdim=True))
        reach = or_one(program.b.abs().amax(1, keepdim=True))
        weights, lam_max = form.weights.to(program.b), program.dual_norm(program.b)
        lam, unit = torch.minimum(program.lam, 2 * lam_max)[:, None], weights.amax()
        data = [X / size[:, :, None].sqrt(), program.b / reach, lam * weights / reach]
        data += [weights[None] / unit] * paired
        data = [values.cpu() for values in data]
        # Moreau heeds no signal, so it runs in a thread: waiting for one can be interrupted.
        with ThreadPool(1) as pool:
            solved = [pool.apply(layer, [t[i % len(t)] for t in data]) for i in range(len(reach))]
        theta, *dual = (torch.stack(field).to(program.b) for field in zip(*solved, strict=True))
        live = program.live[:, None]
        theta = theta * live * reach / size
        slope = dual[0] * live * unit / size if paired else program.b - program.gram(theta)
        # cvxpylayers does not say how many iterations it took.
        iterations = torch.zeros_like(live[:, 0], dtype=torch.long)
        return Point(_on_face(program, theta, slope, tol), slope, iterations)

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"


def _on_face(program: Program, theta: Tensor, dual: Tensor, tol: float) -> Tensor:
    """θ with the traces that an interior point leaves off its face set to exact zeros.

    An optimal θ is the prox of θ + t·(its subgradient) for every t. A small t removes traces and
    hardly moves the rest.
    """
    if program.norm.conic_only:
        return theta
    paired = isinstance(program, DantzigProgram)
    subgradient = program.gram(dual) if paired else dual
    cleaned = theta
    for share in (1e-7, 1e-5, 1e-3):
        step = share * theta.norm(dim=1) / or_one(subgradient.norm(dim=1))
        trial = program.prox(
            theta + step[:, None] * subgradient, step if paired else step * program.lam
        )
        cleaned = trial.where(program.certify(trial, dual).error[:, None] <= tol / 10, cleaned)
    return cleaned


def _along_faces(program: Program, point: Point) -> Tensor:
    """θ with its gradient, for a polyhedral norm that has faces but no prox.

    θ stays on its face, and the residual stays tight along the face of μ (of θ, if penalised).
    """
    theta, shape = point.theta, program.shape
    dual = point.dual if isinstance(program, DantzigProgram) else theta
    eye = identity(theta.shape[1], theta)
    faces = cast(Map, program.norm.face(torch.stack([theta, dual]).unflatten(-1, shape)))
    free, tight = faces(eye.view(-1, 1, 1, *shape)).flatten(3).movedim(0, 2)
    inverse = torch.linalg.pinv(tight @ program.gram.formed(theta) @ free, rtol=1e-11)
    normal = linearise(program.value, dual)[1](torch.ones_like(program.lam))
    residual = program.b - program.gram(theta) - program.lam[:, None] * normal
    return attach(theta, [residual], lambda grad: [(grad[:, None] @ inverse)[:, 0]])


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
def _compile(layout: _Layout) -> Callable[..., tuple[Tensor, ...]]:
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    n, p, form = layout.n, layout.p, layout.form
    X, b = cp.Parameter((n, p)), cp.Parameter(p)
    bound, weights = (cp.Parameter(len(form.weights), nonneg=True) for _ in range(2))
    # XᵀXθ is a product of parameters, which cvxpy cannot compile; Xθ gets its own variable.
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
    layer = CvxpyLayer(problem, parameters, outputs, solver="MOREAU", solver_args=options)
    busy = Lock()

    def run(*data: Tensor) -> tuple[Tensor, ...]:
        # The layer holds the data, and may still be at work on an item that was interrupted.
        with busy:
            return layer(*data)

    return run
