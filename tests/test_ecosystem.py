"""scikit-learn, and results that plot themselves."""

import numpy as np
import pytest
from problems import sparse_problem
from sklearn.linear_model import Lasso
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchgeo_inv as gi
from torchgeo_inv.sklearn import AtomicRegressor

X, Y, THETA = (v.numpy() for v in sparse_problem(50, 24))


@parametrize_with_checks([AtomicRegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline_equals_that_of_the_lasso():
    lams = [0.01, 0.1, 1.0]
    ours = GridSearchCV(
        make_pipeline(StandardScaler(), AtomicRegressor()), {"atomicregressor__lam": lams}, cv=3
    )
    theirs = GridSearchCV(
        make_pipeline(StandardScaler(), Lasso(tol=1e-12)), {"lasso__alpha": lams}, cv=3
    )
    scores = [search.fit(X, Y).cv_results_["mean_test_score"] for search in (ours, theirs)]
    np.testing.assert_allclose(*scores, rtol=1e-6)


def test_cv_none_is_five_folds():
    X, y, _ = (v.numpy() for v in sparse_problem(30, 8))
    assert AtomicRegressor(cv=None).fit(X, y).lam_ == AtomicRegressor(cv=5).fit(X, y).lam_


def test_a_search_over_norms_finds_the_structure():
    y = X @ np.outer([1, -1, 1, 2], [1, 1, -1, 1, -1, 1]).ravel() + Y - X @ THETA
    grid = [{"norm": [gi.L1(), gi.GroupL2(4)]}, {"norm": [gi.Nuclear()], "shape": [(4, 6)]}]
    search = GridSearchCV(AtomicRegressor(lam=0.1), grid, cv=2).fit(X[:44], y[:44])
    assert search.best_params_["shape"] == (4, 6) and search.best_estimator_.coef_.shape == (24,)


def test_the_path_and_the_curve_draw_their_own_values():
    path = gi.Dantzig(gi.L1()).path(X, np.stack([Y, -Y]), 0.3)
    lines = path.plot(item=1).lines
    assert {int(line.get_label()) for line in lines} == set(np.flatnonzero(THETA))
    np.testing.assert_allclose(lines[0].get_ydata(), path.thetas[1, :, int(lines[0].get_label())])
    with pytest.raises(ValueError, match="item must pick"):
        path.plot()
    fit = gi.fit(X, Y)
    assert fit.cv.plot().lines[1].get_xdata()[0] == fit.lam
