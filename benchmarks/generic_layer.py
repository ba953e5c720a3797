"""The peer: the Dantzig selector written directly in cvxpylayers."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.cases import NORMS, Instance
from benchmarks.measure import in_child

ROUTES: dict[str, dict[str, Any]] = {
    "MOREAU": {
        "solver": "ipm",
        "ipm_settings": {"tol_gap_abs": 1e-6, "tol_gap_rel": 1e-6, "tol_feas": 1e-6},
    },
    "DIFFCP": {"eps": 1e-6},
}
_FIRST_LIMIT = 150.0


@dataclass(frozen=True)
class Result:
    """The faster route, its mean seconds, and the largest relative difference from our R(θ)."""

    route: str
    seconds: float
    difference: float | None


def fastest(instances: list[Instance], sizes: list[float]) -> Result:
    """Forward and backward on each route. A route is stopped once it cannot be the faster."""
    best = Result("both stopped", _FIRST_LIMIT, None)
    for route in ROUTES:
        limit = min(_FIRST_LIMIT, 3 * best.seconds + 2)
        runs = in_child(_run, route, instances, limit=limit)[1:]
        if len(runs) == len(instances):
            seconds = sum(elapsed for elapsed, _ in runs) / len(runs)
            difference = max(abs(run[1] / size - 1) for run, size in zip(runs, sizes, strict=True))
            if seconds < best.seconds:
                best = Result(route, seconds, difference)
    return best


def _run(route: str, instances: list[Instance]) -> Iterator[Any]:
    """The first instance is solved twice, since a first call also sets up the solver."""
    layer = _layer(route, instances[0])
    yield None
    for instance in [instances[0], *instances]:
        start = time.perf_counter()
        theta = instance.step(lambda *data, instance=instance: layer(instance, *data))
        yield time.perf_counter() - start, float(NORMS[instance.kind](theta))


def _layer(route: str, example: Instance) -> Any:
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    shape, n = tuple(example.truth.shape), len(example.y)
    p, observed = example.truth.numel(), example.kind == "completion"
    theta, lam = cp.Variable(p), cp.Parameter(nonneg=True)
    if observed:
        # With each entry seen at most once, Xᵀ(y − Xθ) is mask ∘ (Y − θ).
        X, y = cp.Parameter(p), cp.Parameter(p)
        correlation, rules = (y - cp.multiply(X, theta)) / n, []
    else:
        # The residual variable keeps the problem DPP, and avoids a p × p parameter. The second
        # variable makes Xᵀ appear once, however often the dual norm uses it.
        X, y = cp.Parameter((n, p)), cp.Parameter(n)
        residual, correlation = cp.Variable(n), cp.Variable(p)
        rules = [residual == y - X @ theta, correlation == X.T @ residual / n]
    x, v = theta.reshape(shape, order="C"), correlation.reshape(shape, order="C")
    size, more = _norm_and_ball(example.kind, x, v, lam)
    problem = cp.Problem(cp.Minimize(size), rules + more)
    compiled = CvxpyLayer(problem, [X, y, lam], [theta], solver=route, solver_args=ROUTES[route])

    def call(instance: Instance, X: Any, y: torch.Tensor, lam: torch.Tensor) -> torch.Tensor:
        data = (X.rmatvec(torch.ones_like(y)), X.rmatvec(y)) if observed else (X.flatten(1), y)
        return compiled(*data, lam)[0].view(shape)

    return call


def _norm_and_ball(kind: str, x: Any, v: Any, lam: Any) -> tuple[Any, list[Any]]:
    import cvxpy as cp

    if kind == "l1":
        return cp.norm1(x), [v <= lam, -v <= lam]
    if kind == "signs":
        return cp.norm_inf(x), [cp.norm1(v) <= lam]
    if kind == "spectral":
        return cp.sigma_max(x), [cp.normNuc(v) <= lam]
    if kind == "groups":
        x, v = (cp.norm(u.reshape((-1, 5), order="C"), 2, axis=1) for u in (x, v))
        return cp.sum(x), [v <= lam]
    if kind == "k-support":
        form = NORMS[kind].conic(torch.Size(x.shape))
        size, rules = form.value(x, [1.0])
        return size, rules + form.ball(v, [lam])
    return cp.normNuc(x), [cp.sigma_max(v) <= lam]
