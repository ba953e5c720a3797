"""The error of a program on Gaussian designs, by solving drawn problems."""

import math
from itertools import count

import torch
from torch import Tensor

from torchgeo_inv.calibration import noise_level
from torchgeo_inv.geometry.quantity import Quantity
from torchgeo_inv.geometry.sampling import normal
from torchgeo_inv.norms import Norm
from torchgeo_inv.operators import WORKSPACE
from torchgeo_inv.programs import ConvergenceError, Problem, Program
from torchgeo_inv.solvers import solve

MOST_ENTRIES = 2**25
_PRECISION = 0.03
"""The standard error to reach in the logarithm of the median error."""

_FEWEST_DRAWS = 6
_MOST_DRAWS = 128
_MOST_ROUNDS = 30


def fits(n: float, p: int, entries: int) -> bool:
    """Whether a drawn problem has at most `entries` entries in its design."""
    return min(n, p) * p <= entries


def rehearse(
    kind: type[Program],
    norm: Norm,
    truth: Tensor,
    error: float,
    sigma: float,
    transition: float,
    start: float,
    seed: int,
) -> Quantity:
    """The n at which the median error is `error`, by a bracketed secant search on log scales."""
    tol = min(1e-4, max(1e-9, 1e-2 * error / float(truth.norm().clamp(min=error))))
    n, low, high = math.ceil(start), 0, math.inf
    # Above the transition the squared error falls about as 1/(n − transition).
    slope, last = 0.6 * start / (start - transition), None
    for _ in range(_MOST_ROUNDS):
        miss, stderr = _log_median(kind, norm, truth, n, sigma, error, tol, seed)
        low, high = (n, high) if miss > 0 else (low, n)
        if last is not None and abs(last[1] - miss) > 4 * _PRECISION:
            slope = max(0.25, (last[1] - miss) / math.log(n / last[0]))
        guess = n * math.exp(max(-1.0, min(1.5, miss / slope)))
        if abs(miss) <= 2 * _PRECISION or high - low <= 1:
            best = min(high, max(low + 1, round(guess)))
            return Quantity(best, "estimate", "simulation", best * stderr / slope)
        if math.isfinite(high) and not low < guess < high:
            guess = (low + high) / 2
        last, n = (n, miss), int(min(high - 1, max(low + 1, round(guess))))
    raise ConvergenceError(f"the median error did not reach error={error:g}, up to n={n}")


def _log_median(
    kind: type[Program],
    norm: Norm,
    truth: Tensor,
    n: int,
    sigma: float,
    error: float,
    tol: float,
    seed: int,
) -> tuple[float, float]:
    """log(median error/`error`) at n, and its standard error. A clear miss ends it early."""
    p = truth.numel()
    if not fits(n, p, MOST_ENTRIES):
        raise ValueError(
            f"theta has {p} entries and needs about {n} measurements, but problems are simulated "
            f"only up to min(n, p)·p = {MOST_ENTRIES:,}. program='penalized' plans at any size"
        )
    size, logs, converged = min(16, max(1, WORKSPACE // (min(n, p) * p))), [], []
    for batch in count():
        X, noise = _draw(size, n, truth, seed, batch)
        scale = sigma * math.sqrt(X.shape[1] / n)
        y = X @ truth.flatten() + scale * noise
        problem = Problem.checked(norm, X.unflatten(2, truth.shape), y)
        lam = scale * noise_level(problem, draws=32, seed=batch)
        solution = solve(kind, problem, lam, tol=tol, strict=False)
        logs.append(((solution.theta - truth).flatten(1).norm(dim=1) / error).log())
        converged.append(solution.converged)
        sample = torch.cat(logs).nan_to_num(50.0, 50.0, -50.0)
        if len(sample) < _FEWEST_DRAWS:
            continue
        low, middle, high = sample.quantile(sample.new_tensor([0.25, 0.5, 0.75])).tolist()
        stderr = 0.93 * (high - low) / math.sqrt(len(sample))  # Of a normal sample's median.
        if stderr <= max(_PRECISION, abs(middle) / 5) or len(sample) >= _MOST_DRAWS:
            break
    if torch.cat(converged).double().mean() < 0.5:
        raise ConvergenceError(
            f"most simulated problems at n={n} missed their tolerance. Ask for a larger error, or "
            "take program='penalized' with method='formula'"
        )
    return middle, stderr


def _draw(size: int, n: int, truth: Tensor, seed: int, batch: int) -> tuple[Tensor, Tensor]:
    """Designs `(size, min(n, p), p)` whose XᵀX/rows is that of n Gaussian rows, and unit noise."""
    from scipy.stats import chi

    p = truth.numel()
    X, noise = normal((size, min(n, p), p + 1), truth, seed, batch).split([p, 1], 2)
    if n > p:
        # Bartlett's decomposition: the triangular factor of X, with χ variables on its diagonal.
        levels = torch.special.ndtr(X.diagonal(dim1=1, dim2=2)).cpu().numpy()
        lengths = torch.from_numpy(chi.ppf(levels, range(n, n - p, -1))).to(X)
        X = (X.triu(1) + lengths.diag_embed()) * math.sqrt(p / n)
    return X.contiguous(), noise[..., 0]
