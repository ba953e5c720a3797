"""The sweep's problems of 144 to 1,024 unknowns, which are too many for another solver.

An answer is judged by weak duality, with each norm written out again in NumPy. The bounds are
relative to λ and to the objective, so no large column can hide an error in the others.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from problems import DESIGNS, design
from scipy.optimize import linear_sum_assignment

import torchgeo_inv as gi

_SLACK = 200
"""In units of `tol`. The certificate's own unit is at most 101 λ."""

_FLOOR = 2e-7
"""Nor is that unit below 1e-7 λ_max. An answer that needs this allowance counts as unchecked."""


@dataclass(frozen=True)
class Gauge:
    """A `norm`, as its `value` and `dual` on a flat w, where θ = `center` + `lift` w."""

    norm: gi.Norm
    value: Callable
    dual: Callable
    lift: np.ndarray | None = None
    center: float = 0.0


def _entrywise(norm, weights, lift=None):
    return Gauge(norm, lambda w: (weights * abs(w)).sum(), lambda v: (abs(v) / weights).max(), lift)


def _weighted(side, rng):
    weights = rng.uniform(0.2, 3, side**2)
    return _entrywise(gi.L1(weights), weights)


def _dictionary(side, rng):
    atoms = rng.standard_normal((side**2 + 4 * side, side**2)) / side
    return _entrywise(gi.Dictionary(atoms), 1.0, atoms.T)


def _groups(side, size):
    groups = np.arange(0, side**2 - size + 1, 4)[:, None] + np.arange(size)
    # The copies that overlapping groups make of an entry lie side by side.
    order = np.argsort(groups.ravel(), kind="stable")

    def lengths(w):
        return np.sqrt(np.bincount(order // size, w**2))

    norm, lift = gi.GroupL2(groups, np.ones(len(groups))), np.eye(side**2)[:, groups.ravel()[order]]
    return Gauge(norm, lambda w: lengths(w).sum(), lambda v: lengths(v).max(), lift)


def _k_support(side, rng):
    k = int(rng.choice([2, 4, 20]))

    def value(w):
        # Argyriou, Foygel and Srebro (2012), Proposition 2.1.
        z = np.sort(abs(w))[::-1]
        head = max(h for h in range(k) if not h or z[h - 1] > z[h:].sum() / (k - h))
        return np.sqrt((z[:head] ** 2).sum() + z[head:].sum() ** 2 / (k - head))

    return Gauge(gi.KSupport(k), value, lambda v: np.linalg.norm(np.sort(abs(v))[-k:]))


def _matrix_norm(side, order):
    return lambda w: np.linalg.norm(w.reshape(side, side), order)


def _sparse_plus_low_rank(side, rng):
    p, gamma, nuclear, spectral = side**2, side**-0.5, *(_matrix_norm(side, o) for o in ("nuc", 2))
    return Gauge(
        gi.SparsePlusLowRank(),
        lambda w: gamma * abs(w[:p]).sum() + nuclear(w[p:]),
        lambda v: max(abs(v[:p]).max() / gamma, spectral(v[p:])),
        np.tile(np.eye(p), 2),
    )


def _permutation(side, rng):
    def dual(v):
        v = v.reshape(side, side)
        return v[linear_sum_assignment(v, maximize=True)].sum() - v.sum() / side

    def value(w):
        lines = np.r_[w.reshape(side, side).sum(0), w.reshape(side, side).sum(1)]
        return -side * w.min() if abs(lines).max() <= 1e-8 * abs(w).max() else np.inf

    return Gauge(gi.Birkhoff(), value, dual, center=1 / side)


NORMS = {
    "sparse": lambda side, rng: _entrywise(gi.L1(), 1.0),
    "weighted": _weighted,
    "signs": lambda side, rng: Gauge(gi.LInf(), lambda w: abs(w).max(), lambda v: abs(v).sum()),
    "low rank": lambda side, rng: Gauge(
        gi.Nuclear(), _matrix_norm(side, "nuc"), _matrix_norm(side, 2)
    ),
    "orthogonal": lambda side, rng: Gauge(
        gi.Spectral(), _matrix_norm(side, 2), _matrix_norm(side, "nuc")
    ),
    "groups": lambda side, rng: _groups(side, 4),
    "overlapping groups": lambda side, rng: _groups(side, 8),
    "k-support": _k_support,
    "dictionary": _dictionary,
    "sparse plus low rank": _sparse_plus_low_rank,
    "permutation": _permutation,
}


@dataclass(frozen=True)
class Trial:
    """A batch of `lams` on one X and y. One column of X is `outlier` times the size of the rest."""

    name: str
    gauge: Gauge
    layer: type
    kind: str
    outlier: float
    form: str
    X: np.ndarray
    y: np.ndarray
    lams: np.ndarray
    tol: float

    def __str__(self):
        data = f"{self.form} {self.kind} {self.X.shape}, one column times {self.outlier:g}"
        lams = ", ".join(f"{lam:.2g}" for lam in self.lams)
        return f"{self.layer.__name__}, {self.name}, {data}, at λ = {lams}, to {self.tol:g}"


def _reduced(gauge, X, y):
    """The design and the response of w."""
    return X if gauge.lift is None else X @ gauge.lift, y - gauge.center * X.sum(1)


def draw(seed, sides=(12, 18, 24, 32)):
    """λ is a share of the λ_max of X before one of its columns is scaled."""
    rng = np.random.default_rng([9, seed])
    name, kind, side = list(NORMS)[seed % len(NORMS)], rng.choice(DESIGNS), int(rng.choice(sides))
    gauge, p = NORMS[name](side, rng), side**2
    n = round(p * rng.choice([0.1, 0.25, 0.6, 1.5]))
    X = design(kind, n, p, rng)
    theta = rng.standard_normal(p) * (rng.random(p) < rng.choice([0.03, 0.1]))
    theta[:2] = 1
    noise = rng.choice([0, 0.3]) * rng.standard_normal(n)
    A, left = _reduced(gauge, X, X @ theta + noise)
    lams = gauge.dual(A.T @ left / n) * rng.choice([0.003, 0.03, 0.2], rng.choice([1, 1, 2]), False)
    outlier, column = rng.choice([1, 1, 1e-4, 1e3, 1e4]), rng.integers(p)
    X[:, column] *= outlier
    theta[column] = rng.choice([0, 1])
    layer, tol = rng.choice([gi.Dantzig, gi.Penalized]), rng.choice([1e-6, 1e-6, 1e-4])
    form = rng.choice(["dense", "dense", "matrix-free"])
    return Trial(name, gauge, layer, kind, outlier, form, X, X @ theta + noise, lams, tol)


def solve(trial, device="cpu"):
    """Our solution, and a gradient in y."""
    (n, p), norm, rows = trial.X.shape, trial.gauge.norm, torch.tensor(trial.X, device=device)
    shape = (p,) if norm.ndim == 1 else (round(p**0.5),) * 2
    X, y = rows.view(n, *shape), rows.new_tensor(trial.y).requires_grad_()
    if trial.form == "matrix-free":
        X = gi.LinearMap(
            lambda v: v.flatten(1) @ rows.T, lambda r: (r @ rows).view(-1, *shape), n, shape
        )
    solution = trial.layer(norm, tol=trial.tol).to(device).solve(X, y, trial.lams)
    (slope,) = torch.autograd.grad((solution.theta.flatten(1) @ rows.T).sin().sum(), y)
    return solution, slope


def points(solution):
    """Each item's θ, w and μ, as flat arrays."""
    fields = solution.theta, solution.latent, solution.dual
    return list(zip(*(v.flatten(1).numpy(force=True) for v in fields), strict=True))


def judge(trial, device="cpu"):
    """The outcome, and our seconds."""
    start = time.process_time()
    try:
        solution, slope = solve(trial, device)
    except gi.ConvergenceError:
        return "unsolved", time.process_time() - start
    seconds = time.process_time() - start
    pairs = zip(trial.lams, points(solution), strict=True)
    errors = np.array([error(trial, lam, *point) for lam, point in pairs]) / trial.tol
    A, y = _reduced(trial.gauge, trial.X, trial.y)
    floor = _FLOOR * trial.gauge.dual(A.T @ y / len(y)) / trial.lams
    if (errors > _SLACK + floor).any() or not slope.isfinite().all():
        return "wrong", seconds
    return "unchecked" if (errors > _SLACK).any() else "solved", seconds


def error(trial, lam, theta, w, mu):
    """The violation over λ or the duality gap over the objective, whichever is larger."""
    gauge, n = trial.gauge, len(trial.y)
    A, y = _reduced(gauge, trial.X, trial.y)
    if not np.allclose(gauge.center + (w if gauge.lift is None else gauge.lift @ w), theta):
        return np.inf
    left = y - A @ w
    reach = gauge.dual(A.T @ left / n) / lam
    if trial.layer is gi.Dantzig:
        steepness = max(1, gauge.dual(A.T @ (A @ mu) / n))
        ours, bound = gauge.value(w), ((A @ mu) @ y / n - lam * gauge.value(mu)) / steepness
    else:
        witness = left / max(1, reach)
        ours, bound = left @ left / (2 * n) + lam * gauge.value(w), witness @ (y - witness / 2) / n
    return np.nan_to_num(np.max([reach - 1, (ours - bound) / (ours or 1)]), nan=np.inf)
