"""The exact ℓ1 solver against linear programming, closed forms and published values."""

import numpy as np
import pytest
import torch
from problems import DATA, DESIGNS, dantzig_optimum, lam_max, needs_data, sparse_problem
from scipy.optimize import linprog
from sklearn.linear_model import lars_path
from structures import LAYERS
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv.solvers.homotopy.search import Search

SIZES = [(10, 25), (30, 70), (40, 12), (25, 25), (5, 60), (50, 110)]
SHARES = [0.7, 0.3, 0.1, 0.03, 1e-2, 1e-4, 1e-7, 0.0]


@pytest.mark.parametrize("kind", DESIGNS)
def test_optimum_equals_linprog(kind):
    for seed in range(48):
        (n, p), share = SIZES[seed // 8], SHARES[seed % 8]
        X, y, _ = sparse_problem(n, p, 4, kind, seed=seed)
        lam = share * lam_max(X, y)
        theta = gi.Dantzig(gi.L1(), lam)(X, y)
        assert float(theta.abs().sum()) == pytest.approx(dantzig_optimum(X, y, lam), rel=1e-8), seed
        assert (X.T @ (y - X @ theta)).abs().max() / n <= lam + 1e-10 * lam_max(X, y), seed


@pytest.mark.parametrize("kind", ["gaussian", "ar", "duplicates"])
def test_weights_and_unpenalised_coordinates_match_linprog(kind):
    for seed in range(12):
        X, y, _ = sparse_problem(20, 40, 4, kind, seed=seed)
        rng = np.random.default_rng(seed)
        weights = rng.uniform(0.2, 3, 40) * (rng.random(40) > 0.1)
        lam = [0.2, 0.02, 0.0][seed % 3]
        theta = gi.Dantzig(gi.L1(weights), lam)(X, y).numpy()
        expected = dantzig_optimum(X, y, lam, weights)
        assert weights @ np.abs(theta) == pytest.approx(expected, rel=1e-8, abs=1e-10)
        assert (
            np.abs(X.numpy().T @ (y.numpy() - X.numpy() @ theta)) / 20 <= lam * weights + 1e-9
        ).all()


@pytest.mark.parametrize("layer", LAYERS)
def test_all_weights_zero_is_least_squares(layer):
    X, y, _ = sparse_problem(30, 5)
    assert_close(layer(gi.L1(np.zeros(5)), 0.3)(X, y), torch.linalg.lstsq(X, y).solution)


@pytest.mark.parametrize("kind", DESIGNS)
def test_lasso_meets_its_optimality_conditions(kind):
    for seed in range(48):
        (n, p), share = SIZES[seed // 8], SHARES[seed % 8]
        X, y, _ = sparse_problem(n, p, 4, kind, seed=seed)
        top = lam_max(X, y)
        theta = gi.Penalized(gi.L1(), share * top)(X, y)
        slope = X.T @ (y - X @ theta) / n / top
        assert slope.abs().max() <= share + 1e-9, seed
        assert ((slope - share * theta.sign())[theta != 0].abs() <= 1e-9).all(), seed


def test_correlated_columns_at_a_hundredth_of_lam_max():
    X, y, _ = sparse_problem(80, 200, 8, "ar")
    lam = 0.01 * lam_max(X, y)
    size = gi.Dantzig(gi.L1(), lam)(X, y).abs().sum()
    assert float(size) == pytest.approx(dantzig_optimum(X, y, lam), rel=1e-8)


@pytest.mark.parametrize("kind", ["gaussian", "ar", "duplicates", "scaled", "blocks"])
def test_splitting_steps_save_most_pivots_on_a_large_support(kind, monkeypatch):
    X, y, _ = sparse_problem(100, 160, 12, kind, seed=2)
    if kind == "blocks":
        X = torch.block_diag(*X.view(5, 20, 160)[:, :, :32])
    lam = 0.003
    solution = gi.Dantzig(gi.L1(), lam).solve(X, y)
    assert float(solution.theta.abs().sum()) == pytest.approx(dantzig_optimum(X, y, lam), rel=1e-8)
    monkeypatch.setattr(Search, "_far", lambda self, items, faults, support: faults < 0)
    assert 2 * solution.iterations < gi.Dantzig(gi.L1(), lam).solve(X, y).iterations


@needs_data
def test_eyedata_value_of_lpsolve():
    data = np.load(DATA / "eyedata.npz")
    X, y = data["X"], data["y"].ravel()
    X = (X - X.mean(0)) / X.std(0, ddof=1)
    theta = gi.Dantzig(gi.L1(), 0.05449297)(X, y - y.mean())
    assert float(theta.abs().sum()) == pytest.approx(0.06860392, abs=1e-8)


def test_dual_is_feasible_and_closes_the_gap():
    X, y, _ = sparse_problem(40, 90, 5, "ar")
    solution = gi.Dantzig(gi.L1(), 0.1).solve(X, y)
    mu = solution.dual
    assert (X.T @ X @ mu / 40).abs().max() <= 1 + 1e-10
    assert_close(mu @ X.T @ y / 40 - 0.1 * mu.abs().sum(), solution.theta.abs().sum())


@pytest.mark.parametrize("kind", ["gaussian", "ar", "signs", "binary", "duplicates"])
def test_dantzig_path_is_optimal_at_and_between_breakpoints(kind):
    X, y, _ = sparse_problem(25, 130, 4, kind, seed=3)
    path = gi.Dantzig(gi.L1()).path(X, y)
    assert float(path.lams[0]) == pytest.approx(lam_max(X, y)) and path.lams[-1] == 0
    assert (path.lams.diff() < 0).all()
    between = (path.lams[1:] + path.lams[:-1]) / 2
    for lam in torch.cat([path.lams, between])[:: len(between) // 5].tolist():
        expected = pytest.approx(dantzig_optimum(X, y, lam), rel=1e-8, abs=1e-12)
        assert float(path.at(lam).abs().sum()) == expected
        assert float(gi.Dantzig(gi.L1(), lam)(X, y).abs().sum()) == expected


def test_lasso_path_equals_lars():
    X, y, _ = sparse_problem(30, 150, 4, "ar")
    lams, _, thetas = lars_path(X.numpy(), y.numpy(), method="lasso", alpha_min=0.01)
    path = gi.Penalized(gi.L1()).path(X, y, 0.01)
    np.testing.assert_allclose(path.lams, lams, rtol=1e-8)
    np.testing.assert_allclose(path.thetas, thetas.T, atol=1e-8)
    with pytest.raises(ValueError, match="lam_min"):
        path.at(0.001)


@pytest.mark.parametrize("layer", LAYERS)
def test_batched_path_with_an_unpenalised_coordinate(layer):
    X = torch.stack([sparse_problem(15, 30, seed=seed)[0] for seed in range(2)])
    y = torch.stack([sparse_problem(15, 30, seed=seed)[1] for seed in range(3)])[:, None]
    model = layer(gi.L1([0.0] + [1.0] * 29))
    path = model.path(X, y, 0.02)
    lam = torch.tensor([[0.02, 0.1], [0.3, 9.0], [0.05, 0.2]], dtype=torch.float64)
    assert_close(path.at(lam), model(X, y, lam))


def test_a_path_broadcasts_against_lam():
    y, lams = torch.tensor([[3.0, -1.0], [0.5, 2.0]]), torch.tensor([0.1, 0.7, 9.0])
    layer, X = gi.Penalized(gi.L1()), torch.eye(2)
    shrunk = y.sign() * (y.abs() - 2 * lams[:, None, None]).clamp(min=0)
    assert_close(layer.path(X, y[0]).at(lams.tolist()), shrunk[:, 0])
    assert_close(layer.path(X, y).at(lams[:, None]), shrunk)
    with pytest.raises(ValueError, match=r"path \(2,\) and lam \(3,\) do not broadcast"):
        layer.path(X, y).at(lams)


@pytest.mark.parametrize("layer", LAYERS)
def test_warm_start_needs_no_pivot_at_the_solution_and_is_safe_anywhere(layer):
    X, y, _ = sparse_problem(50, 120, 6, "ar")
    model = layer(gi.L1(), 0.02)
    solution = model.solve(X, y)
    assert model.solve(X, y, start=solution).iterations == 0
    for kind in DESIGNS:
        other = model.solve(*sparse_problem(50, 120, 6, kind, seed=1)[:2])
        assert_close(model(X, y, start=other), solution.theta)
        data = sparse_problem(50, 120, 6, kind, seed=1)[:2]
        assert_close(model(*data, start=solution).abs().sum(), other.theta.abs().sum())


def test_a_batch_of_mixed_difficulty_equals_its_items():
    X = sparse_problem(40, 100, kind="ar")[0]
    y = torch.tensor(np.random.default_rng(0).standard_normal((40, 40)))
    lam = torch.logspace(0, -3, 40, dtype=torch.float64)
    for layer in LAYERS:
        model = layer(gi.L1())
        assert_close(model(X, y, lam), torch.stack([model(X, y[i], lam[i]) for i in range(40)]))


def test_a_large_float32_design_is_certified_without_widening():
    X, y, theta = sparse_problem(400, 42_000, 5)
    solution = gi.Dantzig(gi.L1(), 0.15).solve(X.float(), y.float())
    assert_close(solution.theta, gi.Dantzig(gi.L1(), 0.15)(X, y).float(), atol=1e-4, rtol=0)
    assert (solution.theta[theta != 0] != 0).all()


def test_a_numerically_singular_design_ends_promptly_and_keeps_its_path():
    x = np.linspace(0, 1, 80)
    X, y = (
        x[:, None] ** np.arange(20),
        np.sin(5 * x) + 0.1 * np.random.default_rng(0).normal(size=80),
    )
    layer = gi.Penalized(gi.L1(), strict=False)
    assert layer.solve(X, y, 0.0).iterations < 2500
    path = layer.path(X, y)
    assert 0 < path.lams[-1] < 1e-6
    assert_close(path.at(1e-4), layer(X, y, 1e-4), atol=1e-6, rtol=0)
    with pytest.raises(gi.ConvergenceError, match="raise lam_min"):
        layer.path(X, y, 0.0)


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("others", [[], [0.1]])
def test_basis_pursuit_equals_the_linear_program(noise, others):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((90, 300))
    y = X[:, :15].sum(1) + noise * rng.standard_normal(90)
    best = linprog(np.ones(600), A_eq=np.c_[X, -X], b_eq=y).x
    theta = gi.Dantzig(gi.L1())(X, y, torch.tensor([0.0, *others], dtype=torch.float64))[0]
    np.testing.assert_allclose(theta, best[:300] - best[300:], atol=1e-7)


@pytest.mark.parametrize("layer", [gi.Dantzig, gi.Penalized])
def test_a_tiny_lambda_gives_basis_pursuit(layer):
    X, y, _ = sparse_problem(40, 100, 4, "ar")
    theta = layer(gi.L1())(X, y, lam_max(X, y) * torch.tensor([1e-9, 1e-10, 1e-11, 1e-12]))
    assert theta.abs().sum(1).tolist() == pytest.approx([dantzig_optimum(X, y, 0)] * 4, rel=1e-5)
