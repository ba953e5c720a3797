"""Random problems across norms, scales, degeneracies and dtypes, against HiGHS, Clarabel or SCS.

`sweep_large` adds a tier of larger problems, which are judged by duality.
No answer that is marked converged may be wrong, none may hang, and 99.5% must be solved, or
98% of the large ones.
"""

import argparse
import contextlib
import signal
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, permutations

import cvxpy as cp
import numpy as np
import structures
import torch
from problems import DESIGNS, design

import torchgeo_inv as gi
from benchmarks import sweep_large
from benchmarks.measure import duration, header, row

_PATIENCE = 120
_SLACK = {torch.float64: 1e-4, torch.float32: 2e-3}


def _entrywise(rng):
    weights = rng.uniform(0.2, 3, rng.integers(1, 40))
    return structures.closed(
        lambda: gi.L1(weights),
        weights.shape,
        lambda x: weights @ cp.abs(x),
        lambda v: cp.max(cp.abs(v) / weights),
    )


def _groups(rng, overlap):
    size, count = rng.integers(1 + overlap, 5), rng.integers(1, 8)
    groups = [list(range(k * (size - overlap), k * (size - overlap) + size)) for k in range(count)]
    weights = rng.uniform(0.5, 2, count).tolist()
    return structures.union(
        lambda: gi.GroupL2(groups, weights), (groups[-1][-1] + 1,), groups, weights
    )


def _k_support(rng):
    p = int(rng.integers(1, 8))
    k = int(rng.integers(1, p + 1))
    return structures.union(lambda: gi.KSupport(k), (p,), list(combinations(range(p), k)))


def _dictionary(rng):
    p = int(rng.integers(1, 12))
    atoms = rng.standard_normal((p + rng.integers(12), p))
    return structures.hull(lambda: gi.Dictionary(atoms), (p,), np.r_[atoms, -atoms])


def _birkhoff(rng):
    m = int(rng.integers(2, 5))
    atoms = np.array([np.eye(m)[list(order)].ravel() for order in permutations(range(m))])
    return structures.hull(gi.Birkhoff, (m, m), atoms, 1 / m)


def _plain(make, value, dual, axes, most):
    return lambda rng: structures.closed(
        make, tuple(rng.integers(axes, most, axes).tolist()), value, dual
    )


NORMS = {
    "sparse": _plain(gi.L1, cp.norm1, cp.norm_inf, 1, 80),
    "weighted": _entrywise,
    "signs": _plain(gi.LInf, cp.norm_inf, cp.norm1, 1, 40),
    "low rank": _plain(gi.Nuclear, cp.normNuc, cp.sigma_max, 2, 7),
    "orthogonal": _plain(gi.Spectral, cp.sigma_max, cp.normNuc, 2, 7),
    "groups": lambda rng: _groups(rng, False),
    "overlapping groups": lambda rng: _groups(rng, True),
    "k-support": _k_support,
    "dictionary": _dictionary,
    "sparse plus low rank": lambda rng: structures.STRUCTURES["sparse plus low rank"],
    "permutation": _birkhoff,
}


@dataclass(frozen=True)
class Trial:
    """A problem at unit scale, which the layer gets with X and y times `units` and in `dtype`."""

    name: str
    structure: structures.Structure
    layer: type
    kind: str
    X: np.ndarray
    y: np.ndarray
    share: float
    units: tuple[float, float]
    dtype: torch.dtype

    def __str__(self):
        sizes = f"{len(self.y)} × {self.structure.shape}"
        data = f"{self.kind} {sizes} in {self.dtype}"
        return f"{self.layer.__name__}, {self.name}, {data}, at {self.share:.2g} λ_max"


def draw(seed):
    """Sizes from n = p = 1 up, λ from 0 to past λ_max, and now and then a degenerate part."""
    rng = np.random.default_rng([8, seed])
    name, kind = list(NORMS)[seed % len(NORMS)], rng.choice(DESIGNS)
    structure = NORMS[name](rng)
    p = int(np.prod(structure.shape))
    n = max(1, round(p * rng.choice([0.1, 0.5, 0.9, 1, 2, 6])))
    X = design(kind, n, p, rng)
    X[:, rng.integers(p)] *= rng.random() > 0.1
    X[rng.integers(n)] = X[rng.integers(n)]
    theta = rng.standard_normal(p) * (rng.random(p) < rng.choice([0.1, 0.3, 1]))
    theta = theta.round() if rng.random() < 0.3 else theta
    y = X @ theta + rng.choice([0, 0.1, 1]) * rng.standard_normal(n)
    dtype = torch.float32 if rng.random() < 0.3 else torch.float64
    if dtype == torch.float32:
        X, y = (v.astype(np.float32).astype(float) for v in (X, y))
    # Powers of two leave the data exact. A permutation's size is fixed, so X and y share a unit.
    units = 2.0 ** (rng.integers(-20, 21, 2) * (rng.random() < 0.5))
    units = units[[0, 0]] if name == "permutation" else units
    share = rng.choice(
        [0, 1e-3, 1e-2, 0.1, 0.3, 0.7, 1, 2], p=[0.1, 0.1, 0.2, 0.2, 0.2, 0.1, 0.05, 0.05]
    )
    layer = structures.LAYERS[rng.integers(2)]
    return Trial(name, structure, layer, str(kind), X, y, float(share), tuple(units), dtype)


def judge(trial, device="cpu"):
    """The outcome, which is "unchecked" if the other solvers fail, and our seconds."""
    structure, (across, up) = trial.structure, trial.units
    X = torch.tensor(trial.X * across, dtype=trial.dtype, device=device)
    X, y = X.view(-1, *structure.shape), X.new_tensor(trial.y * up)
    layer = trial.layer(structure.make(), 1.0).to(device)
    top = float(layer.lam_max(X.double(), y.double()))
    start = time.process_time()
    solution = layer.solve(X, y, trial.share * max(top, 0), strict=False)
    seconds = time.process_time() - start
    if not solution.converged:
        return "unsolved", seconds
    theta = solution.theta.double().flatten().numpy(force=True) * across / up
    return _check(trial, theta, max(top, 0) / (across * up)), seconds


def _check(trial, theta, top):
    """θ must meet the constraint, and be no worse in the objective than the other solver's."""
    X, y, structure, n = trial.X, trial.y, trial.structure, len(trial.y)
    lam, slack, x = trial.share * top, _SLACK[trial.dtype], cp.Variable(len(theta))
    size, rules = structure.value(x)
    # θ is rounded to its dtype, and the residual's correlations feel that.
    rounding = (
        10
        * torch.finfo(trial.dtype).eps
        * (np.abs(X.T) @ (np.abs(X) @ np.abs(theta) + np.abs(y))).sum()
        / n
    )
    reach = structure.dual(cp.Constant(X.T @ (y - X @ theta) / n)).value
    if not reach <= lam + slack * (lam + 0.01 * top) + rounding:
        return "wrong"
    near = cp.norm_inf(x - theta) <= 2 * torch.finfo(trial.dtype).eps * np.abs(theta).max() + 1e-9
    objective, bound = cp.sum_squares(y - X @ x) / (2 * n) + lam * size, []
    if trial.layer is gi.Dantzig:
        left = cp.Variable(n)
        # A ball of no radius has no interior. The permutations' is a subspace, and not a point.
        point = not lam and trial.name != "permutation"
        bound = [X.T @ left == 0 if point else structure.dual(X.T @ left / n) <= lam + 1e-12]
        objective, bound = size, [left == y - X @ x, *bound]
    own, best = (
        cp.Problem(cp.Minimize(size), [*rules, near]),
        cp.Problem(cp.Minimize(objective), rules + bound),
    )
    if not (_solved(own) and _solved(best)):
        return "unchecked"
    ours, unit = own.value, own.value + 1e-2
    if trial.layer is gi.Penalized:
        ours = np.mean((y - X @ theta) ** 2) / 2 + lam * own.value
        unit = ours + 0.01 * top * own.value + 1e-2
    return "solved" if ours <= best.value + slack * unit else "wrong"


def _solved(problem):
    """By the first solver that takes the problem and vouches for its answer. SciPy's is HiGHS."""
    for options in ({"solver": cp.SCIPY}, {"solver": cp.CLARABEL}, {"solver": cp.SCS, "eps": 1e-9}):
        with contextlib.suppress(cp.SolverError):
            problem.solve(**options)
        if problem.status == cp.OPTIMAL:
            return True
    return False


def _hang(number, frame):
    raise TimeoutError


def _tier(title, draw, judge, may_fail, seeds, device):
    """Print a line for each problem that is not solved, and a table by norm. True if it passes."""
    counts, slowest = {name: Counter() for name in NORMS}, Counter()
    for seed in seeds:
        trial = draw(seed)
        signal.alarm(_PATIENCE)
        try:
            outcome, seconds = judge(trial, device)
        except TimeoutError:
            outcome, seconds = "hung", _PATIENCE
        signal.alarm(0)
        counts[trial.name][outcome] += 1
        slowest[trial.name] = max(slowest[trial.name], seconds)
        if outcome != "solved":
            print(f"seed {seed}: {outcome} in {duration(seconds)}: {trial}", flush=True)
    outcomes, total = (
        ("solved", "unchecked", "unsolved", "wrong", "hung"),
        sum(counts.values(), Counter()),
    )
    header(f"{len(seeds):,} {title} problems", "norm", *outcomes, "slowest")
    slowest["all"] = max(slowest.values())
    for name, count in (counts | {"all": total}).items():
        row(name, *(str(count[outcome]) for outcome in outcomes), duration(slowest[name]))
    return not (total["wrong"] or total["hung"] or total["unsolved"] > may_fail * len(seeds))


def main():
    """Run the tiers that are asked for."""
    tiers = {
        "small": (draw, judge, 0.005, 5000),
        "large": (sweep_large.draw, sweep_large.judge, 0.02, 660),
    }
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    parser.add_argument("--tier", choices=list(tiers), help="by default, both")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="by default, 5,000 small and 660 large problems")
    parser.add_argument("--device", default="cpu", help="where our solvers run")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Solution may be inaccurate|invalid value")
    signal.signal(signal.SIGALRM, _hang)
    first = options.first
    passed = [
        _tier(title, *steps, range(first, first + (options.count or count)), options.device)
        for title, (*steps, count) in tiers.items()
        if options.tier in (None, title)
    ]
    if not all(passed):
        sys.exit("\nThe sweep misses its bounds.")


if __name__ == "__main__":
    main()
