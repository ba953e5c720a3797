"""The formulas of inference against closed forms, NumPy and published values."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import linprog

import torchgeo_inv as gi
from tests.problems import DATA, needs_data, sparse_problem


def ordinary(X, y):
    """Least squares: coefficients, their covariance, HC2's, and the residual degrees of freedom."""
    inverse = np.linalg.pinv(X)
    residual, dof = y - X @ inverse @ y, len(y) - np.linalg.matrix_rank(X)
    power = residual**2 / (1 - np.diag(X @ inverse))
    return (
        inverse @ y,
        inverse @ inverse.T * (residual @ residual) / dof,
        inverse * power @ inverse.T,
        dof,
    )


@pytest.fixture
def tall():
    X, y, _ = sparse_problem(40, 6, kind="ar")
    X, y = X.numpy() * np.arange(1, 7) + 3, y.numpy() + 2
    return X, y, *ordinary(np.c_[X, np.ones(40)], y)


def test_tall_designs_get_exact_least_squares(tall):
    X, y, coef, covariance, sandwich, dof = tall
    inf, stderr = gi.infer(X, y), np.sqrt(np.diag(covariance))
    assert inf.method == "least_squares" and inf.dof == dof
    assert_allclose(np.r_[inf.estimate, inf.intercept], coef)
    assert_allclose(np.r_[inf.stderr, inf.intercept_stderr], stderr)
    assert_allclose(inf.pvalues, 2 * stats.t.sf(np.abs(coef / stderr), dof)[:6])
    assert_allclose(inf.conf_int(0.1), stats.t.interval(0.9, dof, coef[:6], stderr[:6]))
    robust = gi.infer(X, y, robust=True)
    assert_allclose(np.r_[robust.stderr, robust.intercept_stderr], np.sqrt(np.diag(sandwich)))


def test_contrasts_against_any_null(tall):
    X, y, coef, covariance, _, dof = tall
    v, null = np.array([[1, -1, 0, 0, 0, 0], [0, 2, 0, 1, 0, -3]]), np.array([0.5, -1])
    stderr = np.sqrt(np.diag(v @ covariance[:6, :6] @ v.T))
    found = gi.infer(X, y).contrast(v, null)
    assert_allclose([found.estimate, found.stderr], [v @ coef[:6], stderr])
    assert_allclose(found.pvalues, 2 * stats.t.sf(np.abs(v @ coef[:6] - null) / stderr, dof))
    assert_allclose(gi.infer(X, y, coords=v).stderr, stderr)
    assert found.names[0] == "θ[0] - θ[1]"


def test_wald_is_the_f_test_of_nested_models(tall):
    X, y, *_, dof = tall
    full, nested = (np.linalg.lstsq(np.c_[Z, np.ones(40)], y)[1][0] for Z in (X, X[:, 2:]))
    statistic, inf = (nested - full) / 2 / (full / dof), gi.infer(X, y)
    redundant = np.array([[1.0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0]])
    for test in (inf.wald([0, 1]), inf.wald(redundant)):
        assert test.constraints == 2
        assert_allclose(
            [test.statistic, test.pvalue], [2 * statistic, stats.f.sf(statistic, 2, dof)]
        )
    with pytest.raises(ValueError, match="null contradicts"):
        inf.wald(redundant, [0, 0, 1])


def test_holm_and_benjamini_hochberg():
    inf = gi.infer(*(v.numpy() for v in sparse_problem(60, 90, s=6)[:2]))
    p = inf.pvalues
    holm = [min(1, max(q * (p >= q).sum() for q in p[p <= own])) for own in p]
    assert_allclose(inf.adjusted_pvalues("holm"), holm)
    assert_allclose(inf.adjusted_pvalues("bh"), stats.false_discovery_control(p))


def test_simultaneous_intervals_of_independent_estimates_are_sidaks():
    X = torch.eye(20, dtype=torch.float64)
    inf = gi.Debias(gi.L1(), 0.1, method=gi.Geometric(eta=0.0, sigma=1.0))(X, X[0])
    high = inf.conf_int(0.05, simultaneous=True, draws=20_000)[1]
    # The quantile of 20,000 draws has a standard error of 0.01.
    assert_allclose(high - inf.estimate, stats.norm.isf((1 - 0.95 ** (1 / 20)) / 2), atol=0.04)


def test_tiny_pvalues_do_not_round_to_zero():
    X = torch.eye(2, dtype=torch.float64)
    inf = gi.Debias(gi.L1(), 0.1, method=gi.Geometric(omega=2 * X, sigma=1.0))(X, 20 * X[0])
    assert_allclose(inf.pvalues[0], 2 * stats.norm.sf(20), rtol=1e-3)


@pytest.mark.parametrize(
    ("program", "estimator"), [("penalized", gi.Penalized), ("dantzig", gi.Dantzig)]
)
@pytest.mark.parametrize("kind", ["gaussian", "ar"])
def test_adjusted_formula(program, estimator, kind):
    X, y, _ = sparse_problem(60, 90, kind=kind)
    layer = gi.Debias(gi.L1(), 0.1, program=program)
    pilot, w = estimator(gi.L1(), 0.1)(X, y), layer.scores(X).rows.weights
    r, room, inf = y - X @ pilot, 1 - (pilot != 0).double().mean() * 90 / 60, layer(X, y)
    assert_allclose((w * X.T).sum(1), 1)
    assert_allclose(inf.estimate, pilot + w @ r / room)
    # The noise is measured off the factors that the scores avoid, which independent columns lack.
    muted = layer.scores(X).rows.muted
    assert bool(muted.any()) == (kind == "ar")
    level = (r @ r - (muted @ r).square().sum()) / (60 - muted.square().sum())
    assert_allclose(inf.stderr, w.norm(dim=1) * level.sqrt() / room)


def test_smoothed_degrees_of_freedom_are_near_the_support_size():
    X, y, _ = sparse_problem(100, 150, s=10)
    size = int((gi.Penalized(gi.L1(), 0.08)(X, y) != 0).sum())
    assert abs(100 - gi.Debias(gi.L1(), 0.08, smooth=True)(X, y).dof - size) < 0.25 * size


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(3), gi.LInf()], ids=repr)
def test_paper_rows_have_least_variance_under_17(norm):
    import cvxpy as cp

    X, y, _ = sparse_problem(24, 30)
    layer = gi.Debias(norm, 0.1, method=gi.Geometric(eta=0.5, sigma=0.5))
    if isinstance(norm, gi.LInf):
        X, y = sparse_problem(40, 30)[:2]
    inf, weights = layer(X, y, coords=[4]), layer.scores(X, [4]).rows.weights[0]
    w = cp.Variable(len(X))
    miss = X.numpy().T @ w - np.eye(30)[4]
    if isinstance(norm, gi.GroupL2):
        scale = float(norm(torch.eye(30)[0]))
        dual = cp.max(cp.norm(miss.reshape((10, 3), order="C"), axis=1)) / scale
    else:
        dual = cp.norm(miss, "inf" if isinstance(norm, gi.L1) else 1)
    cp.Problem(cp.Minimize(cp.sum_squares(w)), [dual <= 0.5]).solve(solver="CLARABEL")
    pilot = gi.Dantzig(norm, 0.1)(X, y)
    assert_allclose(weights, w.value, atol=1e-5)
    assert_allclose(inf.estimate, pilot[4] + weights @ (y - X @ pilot), atol=1e-9)
    assert_allclose(inf.conf_int()[1] - inf.estimate, 1.959964 * 0.5 * weights.norm(), rtol=1e-6)
    assert_allclose(inf.eta, 0.5, rtol=1e-4)


def test_paper_program_18_is_the_linear_program():
    X, y, _ = sparse_problem(15, 25)
    layer = gi.Debias(gi.L1(), 0.1, method=gi.Geometric(eta="least", sigma=0.5))
    A, ones = X.numpy().T, np.ones((25, 1))
    least = [
        linprog(
            np.eye(16)[-1], np.block([[A, -ones], [-A, -ones]]), np.r_[e, -e], bounds=(None, None)
        ).fun
        for e in np.eye(25)
    ]
    assert_allclose(layer.scores(X).rows.eta, least, rtol=1e-6)
    assert_allclose(layer(X, y).eta, max(least), rtol=1e-6)
    with pytest.raises(
        ValueError, match=f"θ.3. at eta=0.01: that row needs eta above {least[3]:.4g}"
    ):
        gi.Debias(gi.L1(), method=gi.Geometric(eta=0.01))(X, y, coords=[3])


def test_paper_program_18_on_a_tall_design_is_least_squares(tall):
    X, y, coef, *_ = tall
    inf = gi.infer(X, y, method=gi.Geometric(eta="least"))
    assert_allclose(inf.estimate, coef[:6])
    assert inf.eta < 1e-10
    omega = np.linalg.inv(np.cov(X.T, ddof=0))
    assert_allclose(gi.infer(X, y, method=gi.Geometric(omega=omega)).estimate, coef[:6])


@pytest.mark.parametrize("eta", [None, "least"])
def test_paper_method_refuses_where_it_degenerates(eta):
    X, y, _ = sparse_problem(20, 40)
    with pytest.raises(ValueError, match="does not apply"):
        gi.Debias(gi.LInf(), 0.1, method=gi.Geometric(eta, sigma=1.0))(X, y, coords=[0, 1])
    X[:, 2] = 0
    with pytest.raises(ValueError, match=r"θ\[2\]"):
        gi.Debias(gi.L1(), 0.1, method=gi.Geometric(eta, sigma=1.0))(X, y, coords=[2])
    entries = gi.Entries([0, 0, 1], [0, 1, 0], (2, 2))
    with pytest.raises(ValueError, match=r"θ\[1, 1\]"):
        gi.Debias(gi.Nuclear(), 0.1, method=gi.Geometric(eta, sigma=1.0))(
            entries, y[:3], coords=(1, 1)
        )


@needs_data
def test_hdi_riboflavin_values_from_its_scores_and_pilot():
    data, run = np.load(DATA / "riboflavin.npz"), np.load(DATA / "ref/hdi_riboflavin16_rerun.npz")
    published = pd.read_csv(DATA / "ref/hdi_riboflavin16.csv")
    X = data["X"][:, :16] - data["X"][:, :16].mean(0)
    weights = run["Z"] / (run["Z"] * X).sum(0)
    omega = len(X) * np.linalg.lstsq(X, weights)[0].T
    method = gi.Geometric(omega=omega, sigma=float(run["sigmahat"][0]), pilot=run["betahat"])
    inf = gi.infer(data["X"][:, :16], data["y"], method=method)
    assert_allclose([inf.estimate, *inf.conf_int()], [run["bhat"], *run["ci"].T], atol=1e-6)
    assert_allclose(inf.pvalues, run["pval"], atol=1e-6)
    assert_allclose(inf.estimate, published["bhat"], atol=1e-4)


@pytest.mark.parametrize("robust", [False, True])
def test_completion_against_the_linearised_regression(robust):
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((40, 2)) @ rng.standard_normal((2, 30))
    seen = rng.random(truth.shape) < np.linspace(0.5, 0.9, 40)[:, None]
    Y = np.where(seen, truth + 0.1 * rng.standard_normal(truth.shape), np.nan)
    inf = gi.infer(Y, norm=gi.Nuclear(), robust=robust)
    U, _, Vt = np.linalg.svd(inf.estimate)
    tangent = np.c_[np.kron(np.eye(40), Vt[:2].T), np.kron(U[:, :2], np.eye(30))]
    influence = tangent @ np.linalg.pinv(tangent[seen.ravel()], rtol=1e-10)
    assert inf.rank == 2 and inf.dof == seen.sum() - 2 * (70 - 2)
    assert np.abs(influence @ (Y - inf.estimate)[seen]).max() < 0.01
    exact = inf.sigma * np.linalg.norm(influence, axis=1).reshape(40, 30)
    if robust:
        assert 0.9 < np.median(inf.stderr / exact) < 1.15
        return
    assert_allclose(inf.stderr, exact, rtol=0.08)
    v = rng.standard_normal(truth.shape)
    assert_allclose(
        inf.contrast(v).stderr, inf.sigma * np.linalg.norm(v.ravel() @ influence), rtol=1e-4
    )
    part = gi.infer(Y, norm=gi.Nuclear(), coords=[(3, 4), (39, 0)])
    assert_allclose(part.stderr, inf.stderr[[3, 39], [4, 0]])


def test_summary_frame_and_plot_carry_names():
    X, y, theta = sparse_problem(60, 80)
    frame = pd.DataFrame(X.numpy(), columns=[f"gene{j}" for j in range(80)]).assign(flat=1.0)
    inf, true = gi.infer(frame, y.numpy()), {f"gene{j}" for j in np.flatnonzero(theta)}
    lines = inf.summary(rows=3).splitlines()
    assert {line.split()[0] for line in lines[2:5]} == true
    assert "flat: its column is constant" in lines[-1]
    table = inf.to_frame(0.1)
    assert (
        list(table.index) == list(frame.columns) and set(table.index[table["holm"] < 0.01]) == true
    )
    assert_allclose(table[["low", "high"]].T, inf.conf_int(0.1))
    picked = gi.infer(frame, y.numpy(), coords=["gene7", "flat"])
    assert_allclose(picked.stderr, table["stderr"][["gene7", "flat"]])
    assert_allclose(inf.contrast({"gene1": 2}).estimate, 2 * inf.estimate[1])
    ax = picked.plot(ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["gene7", "flat"]
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], np.array(picked.conf_int())[:, 0])
    assert [text.get_text() for text in ax.texts] == ["not identified"]


def test_the_tuned_pilot_stops_short_of_the_dip_of_cross_validation():
    # On an orthogonal design the residual is the clipped response, and df counts what is clipped.
    z = np.r_[np.full(10, 6.0), np.zeros(190)] + np.random.default_rng(0).standard_normal(200)
    grid = np.abs(z).max() * 0.8 ** np.arange(14)
    size = np.linalg.norm(np.minimum(np.abs(z), grid[:, None]), axis=1)
    room = (np.abs(z) <= grid[:, None]).sum(1)
    inf = gi.Debias(gi.L1(), program="penalized")(200**0.5 * np.eye(200), 200**0.5 * z)
    assert_allclose(inf.lam, grid[np.argmin(size / room**1.5)])
    assert inf.lam > grid[np.argmin(size / room)]
