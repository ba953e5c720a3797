"""The front door for estimation."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from problems import dantzig_optimum, sparse_problem
from sklearn.linear_model import Lasso, LinearRegression, MultiTaskLasso
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from structures import STRUCTURES

import torchgeo_inv as gi

X, Y, THETA = (t.numpy() for t in sparse_problem(60, 40, 4))
close = np.testing.assert_allclose


@pytest.mark.parametrize("intercept", [True, False])
def test_weighted_lasso_equals_scikit_learn(intercept):
    A, weights = X + 1, np.random.default_rng(0).integers(0, 4, 60)
    theirs = Lasso(0.05, fit_intercept=intercept, tol=1e-13, max_iter=100_000).fit(A, Y, weights)
    ours = gi.fit(
        A,
        Y,
        lam=0.05,
        program="penalized",
        intercept=intercept,
        standardize=False,
        sample_weight=weights,
    )
    close(ours.coef, theirs.coef_, atol=1e-8)
    close(ours.predict(A), theirs.predict(A), atol=1e-8)


def test_cross_validation_curve_equals_a_pipeline_refitted_in_each_fold():
    folds, A = KFold(3), X * np.arange(1, 41)
    fit = gi.fit(A, Y, program="penalized", cv=folds)
    for i in (0, 10, 25):
        model = make_pipeline(StandardScaler(), Lasso(fit.cv.lams[i], tol=1e-12, max_iter=100_000))
        close(fit.cv.errors[i], np.mean((cross_val_predict(model, A, Y, cv=folds) - Y) ** 2))
    assert fit.lam == fit.cv.lams[fit.cv.errors.argmin()]
    labels = np.repeat(["a", "b", "c"], 20)
    for same in (
        folds.split(A),
        labels,
        pd.Series(labels),
        [(labels != k, labels == k) for k in "abc"],
    ):
        close(gi.fit(A, Y, program="penalized", cv=same).cv.errors, fit.cv.errors)


def test_integer_weights_equal_repeated_rows():
    weights, labels = np.random.default_rng(0).integers(0, 3, 60), np.arange(60) % 4
    rows = np.repeat(np.arange(60), weights)
    for program in ("penalized", "dantzig"):
        weighted = gi.fit(X, Y, program=program, sample_weight=weights, cv=labels)
        repeated = gi.fit(X[rows], Y[rows], program=program, cv=labels[rows])
        close(weighted.coef, repeated.coef, atol=1e-9)


def test_the_dantzig_program_is_solved_on_standardised_columns():
    fit = gi.fit(3 * X + 1, Y, program="dantzig")
    expected = dantzig_optimum(StandardScaler().fit_transform(X), Y - Y.mean(), fit.lam)
    assert np.abs(fit.coef) @ (3 * X).std(0) == pytest.approx(expected, rel=1e-8)


def test_rows_of_zero_weight_are_as_if_absent():
    weights = np.r_[np.ones(45), np.zeros(15)]
    masked, dropped = gi.fit(X, Y, sample_weight=weights), gi.fit(X[:45], Y[:45])
    close(masked.coef, dropped.coef, atol=1e-9)
    assert masked.sigma == pytest.approx(dropped.sigma)


def test_results_are_on_the_users_scale():
    scale, shift = np.logspace(-6, 6, 40), np.logspace(-6, 6, 40) * 1e5
    plain, moved = gi.fit(X, Y), gi.fit(X * scale + shift, 1e6 * Y + 7)
    close(moved.coef * scale / 1e6, plain.coef, atol=1e-7)
    close(moved.predict(X * scale + shift), 1e6 * plain.predict(X) + 7, rtol=1e-6)
    assert moved.sigma / 1e6 == pytest.approx(plain.sigma) == pytest.approx(0.5, rel=0.35)
    assert np.linalg.norm(plain.coef - THETA) < 0.6


def test_constant_columns_and_a_column_that_is_zero_in_a_fold():
    rare = np.r_[1.0, np.zeros(59)]
    fit = gi.fit(np.c_[X, np.full(60, 0.1), np.zeros(60), rare], Y)
    assert (
        not fit.coef[40:42].any()
        and np.isfinite(fit.coef).all()
        and np.isfinite(fit.cv.errors).all()
    )
    close(gi.fit(np.c_[X, np.full(60, 0.1)], Y).coef[:40], gi.fit(X, Y).coef, atol=1e-9)


def test_a_constant_response_one_column_and_one_row():
    flat = gi.fit(X, np.full(60, 0.1))
    assert not flat.coef.any() and flat.intercept == pytest.approx(0.1) and flat.sigma == 0
    close(gi.fit(X[:, 0], Y, lam=0).coef, LinearRegression().fit(X[:, :1], Y).coef_)
    assert gi.fit(X[:1], Y[:1], lam=0.1).intercept == Y[0]
    with pytest.raises(ValueError, match="at least 2 folds and 2 samples"):
        gi.fit(X[:1], Y[:1])


def test_cross_validation_goes_deep_enough_for_little_noise():
    A, y, theta = sparse_problem(60, 120, 4, sigma=1e-4)
    assert (gi.fit(A, y).coef - theta).norm() < 1e-3


def test_data_frames_are_matched_by_name():
    frame = pd.DataFrame(X, columns=[f"gene {j}" for j in range(40)])
    frame["gene 0"] = (frame["gene 0"] > 0).astype("boolean")
    fit = gi.fit(frame, pd.Series(Y))
    assert fit.names == tuple(frame.columns)
    close(fit.predict(frame.iloc[:, ::-1].assign(note="x")), fit.predict(frame.to_numpy(float)))
    with pytest.raises(ValueError, match=r"lacks the columns.*gene 3"):
        fit.predict(frame.drop(columns="gene 3"))
    with pytest.raises(TypeError, match="column 'city'"):
        gi.fit(frame.assign(city="Oslo"), Y)
    with pytest.raises(ValueError, match="column 'gap'"):
        gi.fit(frame.assign(gap=np.nan), Y)
    with pytest.raises(ValueError, match="different orders"):
        gi.fit(frame, pd.Series(Y)[::-1])


def test_output_has_the_kind_and_dtype_of_the_input():
    single = gi.fit(X.astype(np.float32), Y.astype(np.float32))
    assert single.coef.dtype == single.predict(X).dtype == np.float32
    tensors = gi.fit(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    assert tensors.coef.dtype == torch.float64 and isinstance(tensors.predict(X), torch.Tensor)
    close(single.coef, tensors.coef, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": "best"}, "lam must be"),
        ({"lam": -1}, "lam must be at least 0"),
        ({"lam": [0.1, 0.2]}, "one number"),
        ({"program": "ridge"}, "program must be"),
        ({"sample_weight": -np.ones(60)}, "sample_weight must be at least 0"),
        ({"sample_weight": np.zeros(60)}, "not all zero"),
        ({"cv": 1}, "at least 2 folds"),
        ({"cv": np.zeros(60)}, "rows to train on"),
        ({"cv": [([0, 1], [60])]}, "positions or masks"),
        ({"cv": [0, 1]}, "label for each"),
        ({"y": None}, "y is missing"),
        ({"y": np.ones((60, 2, 2))}, "y must have shape"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gi.fit(X, **{"y": Y, **options})


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("program", ["penalized", "dantzig"])
def test_every_structure_is_fitted(name, program):
    structure, rng = STRUCTURES[name], np.random.default_rng(0)
    theta = gi.Penalized(structure.make())(*structure.problem()).detach().numpy()
    A = rng.standard_normal((80, *structure.shape)) + 1
    y = 3 + A.reshape(80, -1) @ theta.ravel() + 0.02 * rng.standard_normal(80)
    fit = gi.fit(A, y, structure.make(), program=program, cv=2)
    close(fit.coef, theta, atol=0.02)
    assert fit.intercept == pytest.approx(3, abs=0.1)
    assert fit.sigma == pytest.approx(0.02, rel=0.4)


def test_columns_are_scaled_only_where_that_keeps_the_structure():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((200, 5, 5)) * rng.uniform(0.5, 2, (5, 5))
    y = np.tensordot(A, np.outer(*rng.standard_normal((2, 5))))
    assert np.linalg.matrix_rank(gi.fit(A, y, gi.Nuclear(), lam=0.5).coef, 1e-8) == 1
    signs = np.sign(rng.standard_normal(25))
    close(gi.fit(A.reshape(200, 25), A.reshape(200, 25) @ signs, gi.LInf(), refit=True).coef, signs)


def test_completion_of_a_matrix_with_holes():
    rng = np.random.default_rng(0)
    truth = 5 + rng.standard_normal((30, 2)) @ rng.standard_normal((2, 25))
    holes = rng.random(truth.shape) < 0.4
    holes[7] = True
    seen = np.where(holes, np.nan, truth + 0.05 * rng.standard_normal(truth.shape))
    fit = gi.fit(seen, norm=gi.Nuclear())
    error = fit.coef + fit.intercept - truth
    assert np.isnan(error[7]).all() and np.isnan(error).sum() == 25
    assert np.nanmean(error[holes] ** 2) < 0.03
    for same in (
        np.ma.masked_array(np.nan_to_num(seen), holes),
        pd.DataFrame(seen).astype("Float64"),
    ):
        close(gi.fit(same, norm=gi.Nuclear(), lam=fit.lam).coef, fit.coef)
    close(fit.predict(gi.Entries([1], [2], truth.shape)), fit.coef[1, 2] + fit.intercept)


def test_several_responses_equal_scikit_learn_with_an_intercept_each():
    A, weights = X[:, :12] * np.arange(1, 13) + 3, np.arange(60) % 3
    Ys = np.c_[Y + 10, X[:, 0] - X[:, 1], X[:, 1] - 5]
    options = {"lam": 0.05, "noise": np.eye(3), "sample_weight": weights}
    scaled = StandardScaler().fit(A, sample_weight=weights).transform(A)
    theirs = MultiTaskLasso(0.15, tol=1e-12).fit(scaled, Ys, weights)
    ours = gi.fit(gi.SharedDesign(A), Ys, gi.GroupL2(3, ndim=2), **options)
    close(ours.predict(gi.SharedDesign(A)), theirs.predict(scaled), atol=1e-5)
    blocks = gi.BlockDesign([A] * 3)
    theirs = Lasso(0.15, tol=1e-12).fit(scaled, Ys, weights)
    close(gi.fit(blocks, Ys, **options).predict(blocks), theirs.predict(scaled), atol=1e-7)


def test_several_responses_keep_a_row_in_one_fold():
    twice = gi.fit(X, np.c_[Y, Y + 1], noise="independent", solver=gi.Homotopy())
    once = gi.fit(X, Y, solver=gi.Homotopy())
    close(twice.cv.errors, once.cv.errors)
    close(twice.intercept, [once.intercept, once.intercept + 1])


def test_a_fold_that_cannot_be_solved_is_named():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 4, 5))
    with pytest.raises(gi.ConvergenceError, match="could not solve a fold"):
        gi.fit(X, X[:, 0, 0], gi.Nuclear(), solver=gi.Splitting(max_iter=1))


def error_with_a_contrast(seed, p, apart, **options):
    """The error on new rows. Without the contrast of the first two columns it is above 1."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((2100, p))
    y = X[:, 1] + 2 * X[:, 2] + 0.3 * rng.standard_normal(2100)
    X[:, 1] = X[:, 0] + apart * X[:, 1]
    return np.mean((gi.fit(X[:100], y[:100], **options).predict(X[100:]) - y[100:]) ** 2)


@pytest.mark.parametrize(("p", "apart"), [(30, 0.1), (80, 0.2)])
def test_cross_validation_finds_a_contrast_that_enters_after_a_rise(p, apart):
    assert all(error_with_a_contrast(seed, p, apart) < 0.4 for seed in range(3))


@pytest.mark.parametrize("seed", [3, 5])
def test_the_dantzig_selector_finds_a_contrast_that_the_lasso_finds_sooner(seed):
    assert error_with_a_contrast(seed, 80, 0.2, program="dantzig") < 0.4


@pytest.mark.parametrize("norm", [gi.Dictionary(np.eye(6)), gi.LInf()])
def test_cross_validation_waits_for_small_columns_that_are_not_standardised(norm):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((150, 6))
    y = A.sum(1) + 0.3 * rng.standard_normal(150)
    # The large column alone leaves an error of 5.
    assert gi.fit(A * [1000, 1, 1, 1, 1, 1], y, norm).cv.errors.min() < 0.2


@pytest.mark.parametrize("year", [False, True])
def test_a_thin_sparse_design_fits_as_its_array_does(year):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((600, 90)) * (rng.random((600, 90)) < 0.01)
    A[:, 0] += year * (2000 + rng.random(600))
    y, weights = A[:, :5].sum(1) + 0.1 * rng.standard_normal(600), rng.random(600)
    thin, full = (gi.fit(X, y, sample_weight=weights) for X in (scipy.sparse.csr_array(A), A))
    close(thin.cv.errors, full.cv.errors, rtol=1e-6)
    close(thin.coef, full.coef, atol=1e-7)


def test_a_curve_with_large_supports_is_right_to_the_folds_tolerance():
    A, y, _ = (t.numpy() for t in sparse_problem(600, 240, 150))
    weights, folds = np.random.default_rng(0).random(600), KFold(3)
    fit = gi.fit(np.asfortranarray(A + 3), y, cv=folds, sample_weight=weights, standardize=False)
    assert np.count_nonzero(fit.coef) > 150
    for i in (20, fit.cv.errors.argmin(), -1):
        model = Lasso(fit.cv.lams[i], tol=1e-12, max_iter=100_000)
        held = cross_val_predict(model, A, y, cv=folds, params={"sample_weight": weights})
        close(fit.cv.errors[i], np.average((held - y) ** 2, weights=weights), rtol=1e-3)
    close(fit.coef, Lasso(fit.lam, tol=1e-13).fit(A, y, weights).coef_, atol=1e-8)


def test_an_exact_fit_is_not_slowed_by_a_start_at_a_far_higher_lambda():
    rng = np.random.default_rng(5)
    A = rng.standard_normal((45, 49)) * np.logspace(0, 2, 49)
    b = A @ np.outer(*rng.standard_normal((2, 7))).ravel() + 0.3 * rng.standard_normal(45)
    # A cold start takes 240 iterations. With steps set from this start, it would be 810.
    model = gi.Dantzig(gi.SparsePlusLowRank(), 0.0, solver=gi.Splitting(450))
    design = A.reshape(45, 7, 7)
    start = model.solve(design, b, lam=0.5 * model.lam_max(design, b))
    close(A @ model.solve(design, b, start=start).theta.numpy().ravel(), b, atol=1e-4 * b.std())


def test_an_outlier_in_one_fold_costs_the_others_no_digits():
    A, folds = X.copy(), KFold(3)
    A[0, 0] = 1e6
    fit = gi.fit(A, Y, cv=folds)
    model = make_pipeline(StandardScaler(), Lasso(fit.cv.lams[-1], tol=1e-12, max_iter=100_000))
    close(fit.cv.errors[-1], np.mean((cross_val_predict(model, A, Y, cv=folds) - Y) ** 2), 1e-5)


def test_a_dense_model_that_no_fold_determines_is_fitted_as_well_as_by_least_squares():
    rng = np.random.default_rng(3)
    X, theta = rng.normal(size=(60, 50)), rng.normal(size=50)
    y = X @ theta + 0.1 * rng.normal(size=60)
    exact = np.linalg.lstsq(X - X.mean(0), y - y.mean())[0]
    fit = gi.fit(X, y)
    assert np.linalg.norm(fit.coef - theta) < 1.5 * np.linalg.norm(exact - theta)
    assert fit.lam < fit.cv.lams[fit.cv.errors.argmin()]
    # Folds that are given may stand for groups of dependent rows, so they have the last word.
    given = gi.fit(X, y, cv=np.arange(60) % 5)
    assert given.lam == given.cv.lams[given.cv.errors.argmin()]
