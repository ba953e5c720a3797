"""Intervals and front doors for a response matrix."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from problems import assert_slope, pooled_problem, shared_problem
from scipy import stats
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv.alternation import Debiasing
from torchgeo_inv.alternation.errors import Joint
from torchgeo_inv.inference import procedure

X, Y, THETA, SIGMA = (v.numpy() for v in shared_problem(n=50, m=3, p=6))
Y = Y + np.array([10, 0, -3])
close = np.testing.assert_allclose


def test_one_tall_design_gives_the_exact_t_and_hotelling_laws():
    A = np.c_[X + 2, np.ones(50)]
    coef, inverse = np.linalg.lstsq(A, Y)[0], np.linalg.inv(A.T @ A)
    S = (Y - A @ coef).T @ (Y - A @ coef) / 43
    stderr = np.sqrt(np.outer(inverse.diagonal(), S.diagonal()))
    inference = gi.infer(X + 2, Y)
    close(inference.estimate, coef[:6])
    close(inference.conf_int()[1], (coef + stats.t.ppf(0.975, 43) * stderr)[:6])
    close(inference.intercept, coef[6])
    close(inference.intercept_stderr, stderr[6], rtol=0.02)
    across = inference.contrast({(2, 0): 1, (2, 1): -1})
    close(across.stderr**2, inverse[2, 2] * (S[0, 0] + S[1, 1] - 2 * S[0, 1]))
    null = THETA[2]
    hotelling = (coef[2] - null) @ np.linalg.solve(S, coef[2] - null) / inverse[2, 2]
    found = inference.wald([(2, 0), (2, 1), (2, 2)], null).pvalue
    close(found, stats.f.sf(hotelling * 41 / (3 * 43), 3, 41), rtol=1e-6)
    down = inference.wald([(0, 1), (1, 1)], THETA[:2, 1]).pvalue
    close(down, gi.infer(X, Y[:, 1]).wald([0, 1], THETA[:2, 1]).pvalue, rtol=1e-6)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("p", [6, 80])
def test_sparse_intervals_on_one_design_are_those_of_each_response(p, robust):
    A, B, _, _ = (v.numpy() for v in shared_problem(50, 3, p))
    B = B * [1e-4, 1, 1e4]
    apart = np.stack([gi.infer(A, y, robust=robust).conf_int() for y in B.T], -1)
    close(gi.infer(A, B, robust=robust).conf_int(), apart, rtol=1e-5)
    close(
        gi.infer(A, B, robust=robust, coords=[(4, 2), (1, 0)]).conf_int(),
        apart[:, [4, 1], [2, 0]],
        rtol=1e-5,
    )


def test_a_known_covariance_gives_generalised_least_squares():
    A, B, _, sigma = pooled_problem(n=200, p=5)
    inverse = torch.linalg.inv(sigma)
    information = torch.einsum("ikp,kl,ilq->pq", A, inverse, A)
    expected = torch.linalg.solve(information, torch.einsum("ikp,kl,il->p", A, inverse, B))
    inference = gi.AltEst(gi.L1(), covariance=sigma).infer(A, B)
    assert_close(inference.estimate, expected)
    assert_close(inference.stderr, information.inverse().diagonal().sqrt(), rtol=0.1, atol=0)


@pytest.mark.simulation
def test_pooled_intervals_cover_and_are_shorter():
    covered, ratios = [], []
    for seed in range(6):
        A, B, theta, _ = pooled_problem(40, 4, 170, 5, rho=0.9, seed=seed)
        low, high = gi.infer(A, B + torch.arange(4)).conf_int()
        blind = gi.infer(A, B, noise=np.eye(4)).conf_int()
        covered.append((low <= theta) & (theta <= high))
        ratios.append((high - low).mean() / (blind[1] - blind[0]).mean())
    # With 1,020 intervals, 0.025 is over three standard errors.
    assert torch.stack(covered).double().mean().item() == pytest.approx(0.95, abs=0.025)
    assert np.mean(ratios) < 0.7


def test_few_samples_of_many_responses_get_few_degrees_of_freedom():
    # Each fold of 4 samples has its own whitener. In long runs the standard errors vary as under
    # 25 degrees of freedom, where one covariance for all samples would claim 70.
    inference = gi.infer(*pooled_problem(20, 10, 20)[:2])
    low, high = inference.conf_int()
    critical = float(((high - low) / (2 * inference.stderr)).median())
    assert stats.t.ppf(0.975, 40) < critical < stats.t.ppf(0.975, 12)


@pytest.mark.simulation
@pytest.mark.parametrize("norm", [gi.GroupL2(3, ndim=2), gi.Nuclear()], ids=repr)
def test_joint_structures_cover(norm):
    A = shared_problem(40, 3, 50)[0]
    theta = torch.zeros(50, 3).double().index_fill(0, torch.arange(3), 1.0)
    noise = torch.stack(
        [(b - a @ t) for a, b, t, _ in (shared_problem(40, seed=s) for s in range(1, 7))]
    )
    inference = gi.AltEst(norm, rounds=2).infer(gi.SharedDesign(A), A @ theta + noise)
    low, high = inference.conf_int()
    assert 0.91 < ((low <= theta) & (theta <= high)).double().mean() < 0.985
    assert (inference.conf_int(simultaneous=True, draws=200)[1] > high).all()


@pytest.mark.parametrize("p", [4, 60])
def test_interval_ends_carry_gradients(p):
    A, B, _, _ = pooled_problem(20, 2, p)
    layer = gi.AltEst(gi.L1(), rounds=2)
    assert_slope(lambda A, B: torch.cat(layer.infer(A, B, coords=[0, 3]).conf_int()), A, B)


def test_names_and_columns_that_cannot_be_told_apart():
    frame = pd.DataFrame(np.c_[X, X[:, 0], np.ones(50)], columns=list("abcdefgh"))
    inference = gi.infer(frame, pd.DataFrame(Y, columns=["u", "v", "w"]))
    assert set(inference.reasons()) == {(column, k) for column in "agh" for k in "uvw"}
    assert "('g', 'v')" in inference.reasons()["a", "v"]
    assert inference.contrast({("a", "u"): 1, ("g", "u"): 1}).identified
    assert not inference.contrast({("a", "u"): 1, ("g", "v"): 1}).identified
    assert "('b', 'u')" in inference.summary(rows=None) and inference.covariance.shape == (3, 3)


def test_fit_takes_a_response_matrix_in_every_layout():
    fit = gi.fit(X, Y)
    assert np.abs(fit.coef - THETA).max() < 0.5 and np.abs(fit.covariance - SIGMA).max() < 0.45
    close(fit.intercept, [10, 0, -3], atol=0.4)
    close(fit.predict(X[:6]), X[:6] @ fit.coef + fit.intercept)
    close(gi.fit(X, Y, lam=fit.lam).coef, fit.coef)
    frame = pd.DataFrame(X, columns=list("abcdef"))
    close(gi.fit(frame, pd.DataFrame(Y)).predict(frame.iloc[:, ::-1]), fit.predict(X))
    blocks = gi.BlockDesign([X] * 3)
    close(gi.fit(blocks, Y, lam=fit.lam).predict(blocks), fit.predict(X), atol=1e-4)
    A, B, theta, _ = (v.numpy() for v in pooled_problem(60))
    pooled = gi.fit(A + np.arange(4)[:, None], B + 5)
    assert np.abs(pooled.coef - theta).max() < 0.2
    close(pooled.predict(A), A @ pooled.coef + pooled.intercept)


def test_held_out_errors_count_in_each_responses_noise():
    variances, rows = np.array([0.25, 1, 9]), np.arange(50)
    options = {"noise": np.diag(variances), "cv": [(rows[:30], rows[30:])]}
    curve = gi.fit(X, Y, **options).cv
    best = curve.errors.argmin()
    missed = gi.fit(X[:30], Y[:30], lam=curve.lams[best], **options).predict(X[30:]) - Y[30:]
    close(curve.errors[best], np.mean(missed**2 / variances) * variances.mean(), rtol=1e-2)


@pytest.mark.parametrize("constant", [0.0, 5.3])
def test_a_constant_response_leaves_the_held_out_errors_their_scale(constant):
    plain, padded = (gi.fit(X, B).cv.errors.min() for B in (Y, np.c_[Y, np.full(50, constant)]))
    assert plain / 2 < padded < plain


@pytest.mark.parametrize("lam", ["cv", "noise"])
@pytest.mark.parametrize("noise", ["correlated", "independent", gi.CLIME()], ids=str)
def test_fit_ignores_units_and_rows_of_no_weight(lam, noise):
    scale, options = np.array([1e-5, 1, 1e5]), {"lam": lam, "noise": noise}
    plain = gi.fit(X, Y, **options)
    scaled = gi.fit(X * 7, Y * scale, **options)
    close(scaled.predict(X * 7) / scale, plain.predict(X), atol=1e-5)
    close(scaled.covariance / scale / scale[:, None], plain.covariance, atol=1e-5)
    padded = gi.fit(np.r_[X, X], np.r_[Y, 99 * Y], sample_weight=np.repeat([1, 0], 50), **options)
    close(padded.covariance, plain.covariance, atol=1e-6)
    close(padded.coef, plain.coef, atol=0.03)


@pytest.mark.simulation
def test_modelling_the_correlation_lowers_the_error():
    errors = np.zeros(2)
    for seed in range(3):
        A, B, theta, _ = shared_problem(50, 6, 40, rho=0.9, seed=seed)
        errors += [
            (gi.fit(A, B, noise=n).coef - theta).norm() for n in ("correlated", "independent")
        ]
    assert errors[0] < 0.75 * errors[1]


@pytest.mark.parametrize("door", [gi.fit, gi.infer])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise": "white"}, "noise must be"),
        ({"noise": np.eye(2)}, "m = 3"),
        ({"norm": gi.KSupport(2)}, r"θ is a \(p, m\) matrix"),
        ({"y": Y[1:]}, "n = 49 samples"),
        ({"y": pd.DataFrame({"u": Y[:, 0], "v": np.nan})}, "y must be finite, but column 'v'"),
    ],
)
def test_bad_input_is_named(door, arguments, message):
    with pytest.raises(ValueError, match=message):
        door(X, **{"y": Y} | arguments)


def shared_regressor(seed, size=2.0, n=30, p=40):
    """Three equations with one true regressor in common, and noise that is mostly common too."""
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((n, p))
    noise = 0.93 * rng.standard_normal((n, 1)) + 0.37 * rng.standard_normal((n, 3))
    return gi.BlockDesign([A, A[:, :3], A[:, :2]]), size * A[:, :1] + noise


@pytest.mark.simulation
@pytest.mark.parametrize(
    "noise", ["correlated", 0.14 * np.eye(3) + 0.86], ids=["estimated", "known"]
)
@pytest.mark.parametrize("size", [0.35, 2.0])
def test_equations_that_share_a_regressor_are_covered(noise, size):
    ends = [
        gi.infer(*shared_regressor(seed, size, p=80), noise=noise, coords=[0, 80, 83]).conf_int()
        for seed in range(4)
    ]
    assert np.mean([(low < size) & (high > size) for low, high in ends]) > 0.7


def test_a_known_covariance_does_not_cancel_a_shared_signal():
    design, B = shared_regressor(0, n=60, p=80)
    layer = gi.AltEst(gi.L1(), covariance=0.14 * np.eye(3) + 0.86)
    assert (layer(design, B)[[0, 80, 83]] > 1.3).all()


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(3, ndim=2)], ids=repr)
@pytest.mark.parametrize("exact", [0, 1])
def test_a_response_without_noise_leaves_the_others_theirs(norm, exact):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((60, 150))
    B = A[:, :1] * [2, exact, 2] + rng.standard_normal((60, 3)) * [1, 0, 1]
    close(np.diag(gi.fit(A, B, norm, lam="noise").covariance) ** 0.5, [1, 0, 1], atol=0.3)


@pytest.mark.parametrize("robust", [False, True])
def test_intercepts_have_the_errors_of_each_response(robust):
    B = (Y - X @ THETA) * np.c_[1 + X[:, 0] ** 2, np.ones(50), np.full(50, 1e-6)] + X @ THETA
    apart = [gi.infer(X + 1, y, robust=robust).intercept_stderr for y in B.T]
    close(gi.infer(X + 1, B, robust=robust).intercept_stderr, apart, rtol=1e-5)


def test_intercepts_on_one_design_take_no_contrast_for_each_response():
    rng = np.random.default_rng(0)
    A, B = np.c_[X + 3, 2 * X[:, 0] + 6], rng.standard_normal((50, 40))
    full = np.c_[np.ones(50), A[:, :-1]]
    coef, rss = np.linalg.lstsq(full, B)[:2]
    with patch.object(Joint, "__init__", side_effect=AssertionError):
        inference = gi.infer(A, B, coords=[(2, 1)])
    close(inference.intercept, coef[0])
    close(inference.intercept_stderr, np.sqrt(rss / 43 * np.linalg.inv(full.T @ full)[0, 0]), 1e-6)
    assert np.isinf(gi.infer(np.c_[X, X[:, 0] + 1], Y).intercept_stderr).all()


def test_blocks_as_data_frames_and_with_large_means():
    frames = [pd.DataFrame(X[:, :k] + 1e7, columns=list("abcdef")[:k]) for k in (6, 3, 2)]
    B = pd.DataFrame(Y, columns=list("uvw"))
    fit = gi.fit(gi.BlockDesign(frames), B, lam=0.05)
    close(fit.coef, gi.fit(gi.BlockDesign([X, X[:, :3], X[:, :2]]), Y, lam=0.05).coef, atol=1e-5)
    turned = gi.BlockDesign([frame.iloc[:, ::-1] for frame in frames])
    close(fit.predict(turned), fit.predict(gi.BlockDesign(frames)))
    assert gi.infer(gi.BlockDesign(frames), B).names[6] == ("a", "v")
    assert gi.infer(frames[0], B, coords="c").names == [("c", "u"), ("c", "v"), ("c", "w")]
    with pytest.raises(ValueError, match="widths"):
        fit.predict(gi.BlockDesign([X, X[:, :2], X[:, :3]]))
    with pytest.raises(ValueError, match="different orders"):
        gi.fit(gi.BlockDesign(frames), B[::-1])


def test_a_pooled_fit_checks_the_responses_of_new_rows():
    A, B, _, _ = pooled_problem()
    assert_close(gi.fit(A[:, :1], B[:, :1], lam=0.1).coef, gi.fit(A[:, 0], B[:, 0], lam=0.1).coef)
    with pytest.raises(ValueError, match="each of the 4 responses"):
        gi.fit(A, B, lam=0.1).predict(A[:4, 0])


def test_without_noise_rounding_is_not_significant():
    A, _, theta, _ = pooled_problem(40, 3, 20)
    assert torch.equal(gi.infer(A, A @ theta).pvalues < 0.05, theta != 0)
    assert np.array_equal(gi.infer(X, X @ THETA).pvalues < 0.05, THETA != 0)


@pytest.mark.parametrize("problem", [pooled_problem, shared_problem])
def test_least_squares_whitens_and_factorises_once(problem):
    A, B = problem()[:2]
    whitened = patch.object(Debiasing, "_whitened", autospec=True, side_effect=Debiasing._whitened)
    scores = patch.object(procedure, "least_squares_scores", wraps=procedure.least_squares_scores)
    with whitened as whitenings, scores as factorisations:
        picked = gi.infer(A, B, coords=[4, 1])
    assert whitenings.call_count <= 1 and factorisations.call_count == 1
    whole = gi.infer(A, B)
    assert_close(picked.stderr, whole.stderr.flatten()[[4, 1]])
    assert_close(picked.intercept_stderr, whole.intercept_stderr)


def test_a_joint_test_does_not_depend_on_how_its_contrasts_are_written():
    inference, entries = gi.infer(*shared_problem(p=50)[:2]), np.eye(150)[[0, 1]]
    mixed = (np.array([[1.0, -1.0], [2.0, 1.0]]) @ entries).reshape(2, 50, 3)
    assert_close(inference.wald(mixed).statistic, inference.wald([0, 1]).statistic)


@pytest.mark.parametrize("robust", [False, True])
def test_least_squares_reports_the_covariance_of_its_residuals(robust):
    rng = np.random.default_rng(0)
    X, Y = np.c_[np.eye(60, 15), rng.standard_normal((60, 5))], rng.standard_normal((60, 3))
    ones = np.c_[X, np.ones(60)]
    residuals = Y - ones @ np.linalg.lstsq(ones, Y)[0]
    found = gi.infer(X, Y, robust=robust, noise=gi.Empirical()).covariance
    np.testing.assert_allclose(found, residuals.T @ residuals / 39, rtol=1e-6)
