"""Seeded problems and independent oracles that the tests share."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are absent")

DESIGNS = ["gaussian", "ar", "equicorrelated", "signs", "binary", "duplicates", "twins", "scaled"]


def design(kind, n, p, rng):
    X = rng.standard_normal((n, p))
    if kind == "ar":
        for j in range(1, p):
            X[:, j] = 0.9 * X[:, j - 1] + np.sqrt(1 - 0.81) * X[:, j]
    elif kind == "equicorrelated":
        X = np.sqrt(0.2) * X + np.sqrt(0.8) * rng.standard_normal((n, 1))
    elif kind == "signs":
        X = np.sign(X)
    elif kind == "binary":
        X = (X > 0.5).astype(float)
    elif kind == "duplicates":
        X = X[:, rng.integers(max(1, p // 2), size=p)] * rng.choice([-1, 1], p)
    elif kind == "twins":
        X = X[:, rng.integers(max(1, p // 3), size=p)] + 0.03 * rng.standard_normal((n, p))
    elif kind == "scaled":
        X *= 10 ** rng.uniform(-1.5, 1.5, p)
    return X


def sparse_problem(n, p, s=3, kind="gaussian", sigma=0.5, seed=0):
    """X, y and θ as float64 tensors, with s non-zeros of ±1."""
    rng = np.random.default_rng(seed)
    X = design(kind, n, p, rng)
    theta = np.zeros(p)
    theta[rng.choice(p, min(s, p), replace=False)] = rng.choice([-1, 1], min(s, p))
    y = X @ theta + sigma * rng.standard_normal(n)
    return torch.tensor(X), torch.tensor(y), torch.tensor(theta)


def lam_max(X, y):
    return float((X.T @ y).abs().max() / len(y))


def dantzig_optimum(X, y, lam, weights=None):
    """The optimal value of the ℓ1 Dantzig selector, by SciPy's linear programming."""
    X, y = np.asarray(X), np.asarray(y)
    n, p = X.shape
    w = np.ones(p) if weights is None else np.asarray(weights)
    G, b = X.T @ X / n, X.T @ y / n
    result = linprog(
        np.r_[w, w],
        A_ub=np.block([[G, -G], [-G, G]]),
        b_ub=np.r_[lam * w + b, lam * w - b],
        options={
            "primal_feasibility_tolerance": 1e-10,
            "dual_feasibility_tolerance": 1e-10,
            "presolve": False,
        },
    )
    assert result.status == 0, result.message
    return result.fun


def pooled_problem(n=30, m=4, p=20, s=3, rho=0.8, seed=0):
    """X `(n, m, p)`, Y, θ, and the noise's covariance, which is AR(rho)."""
    rng = np.random.default_rng(seed)
    sigma = rho ** np.abs(np.subtract.outer(range(m), range(m)))
    X, theta = rng.standard_normal((n, m, p)), np.r_[np.ones(s), np.zeros(p - s)]
    Y = X @ theta + rng.standard_normal((n, m)) @ np.linalg.cholesky(sigma).T
    return tuple(map(torch.tensor, (X, Y, theta, sigma)))


def shared_problem(n=40, m=3, p=12, rho=0.8, seed=0):
    """X `(n, p)`, Y, a Θ with two non-zeros for each response, and the noise's covariance."""
    rng = np.random.default_rng(seed)
    sigma = rho ** np.abs(np.subtract.outer(range(m), range(m)))
    X, theta = rng.standard_normal((n, p)), np.zeros((p, m))
    for k in range(m):
        theta[rng.choice(p, 2, replace=False), k] = [1.5, -1.5]
    Y = X @ theta + rng.standard_normal((n, m)) @ np.linalg.cholesky(sigma).T
    return tuple(map(torch.tensor, (X, Y, theta, sigma)))


def grunfeld():
    """The five firms' designs and investments, in alphabetical order."""
    import pandas as pd

    firms = [firm for _, firm in pd.read_csv(DATA / "grunfeld_greene.csv").groupby("firm")]
    blocks = [np.c_[np.ones(20), firm["value"], firm["capital"]] for firm in firms]
    return blocks, np.column_stack([firm["invest"] for firm in firms])


def assert_slope(function, *inputs, step=1e-6, rtol=1e-4):
    """Autograd equals central differences, along a random direction in each input in turn."""
    rng = np.random.default_rng(5)
    leaves = [value.clone().requires_grad_() for value in inputs]
    output = function(*leaves)
    weights = torch.tensor(rng.standard_normal(output.shape))
    for k, grad in enumerate(torch.autograd.grad(output, leaves, weights)):
        move = step * torch.tensor(rng.standard_normal(grad.shape))
        up, down = (function(*inputs[:k], inputs[k] + h, *inputs[k + 1 :]) for h in (move, -move))
        expected = ((up - down) * weights).sum().item() / 2
        assert expected and (grad * move).sum().item() == pytest.approx(expected, rtol, abs=0)
