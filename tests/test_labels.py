"""Pandas labels in another order, against the same call on arrays in the right one."""

import numpy as np
import pandas as pd
import pytest
import torch
from problems import shared_problem

import torchgeo_inv as gi
from torchgeo_inv.sklearn import AtomicRegressor

A, B, _, SIGMA = (v.numpy() for v in shared_problem(n=50, m=3, p=6))
X, Y = pd.DataFrame(A, columns=list("abcdef")), pd.DataFrame(B, columns=list("uvw"))
C = np.random.default_rng(0).standard_normal((3, 6))
close = np.testing.assert_allclose


def turned(values):
    """Each axis in another order, by a permutation that is not its own inverse."""
    return values.iloc[tuple(np.roll(np.arange(size), 1) for size in values.shape)]


def holed():
    rng = np.random.default_rng(0)
    full = np.outer(rng.standard_normal(12), A[0]) + 0.05 * rng.standard_normal((12, 6))
    return pd.DataFrame(full, range(2000, 2012), X.columns).mask(rng.random((12, 6)) < 0.15)


class Table:
    """What is read of a `pyarrow.Table`: its `columns` are data, and it takes no list as a key."""

    def __init__(self, frame):
        self.frame, self.columns = frame, list(frame.to_numpy().T)

    @property
    def column_names(self):
        return list(self.frame)

    def select(self, names):
        return Table(self.frame[names])

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy(dtype)


def test_an_arrow_table_is_matched_by_its_names():
    table, other = Table(X), Table(X[list("fabcde")])
    fit, expected = gi.fit(table, Y.u, lam=0.1), gi.fit(A, Y.u, lam=0.1).predict(A)
    assert fit.names == tuple("abcdef")
    close(fit.predict(other), expected)
    close(AtomicRegressor(lam=0.1).fit(table, Y.u).predict(other), expected)
    assert gi.infer(table, Y.u).summary() == gi.infer(X, Y.u).summary()
    assert gi.fit(X.rename(columns={"a": "column_names"}), Y.u, lam=0.1).names[1] == "b"


def test_a_frame_of_contrasts_is_matched_by_its_columns():
    inf, frame = gi.infer(X, Y.u), pd.DataFrame(C, columns=X.columns)
    for same in (frame[list("fabcde")], pd.DataFrame(C)):
        close(inf.contrast(same).estimate, C @ inf.estimate)
        close(inf.wald(same).statistic, inf.wald(C).statistic)
        close(gi.infer(X, Y.u, coords=same).estimate, C @ inf.estimate)
    close(inf.contrast(frame[["c", "a"]]).estimate, C[:, [2, 0]] @ inf.estimate[[2, 0]])
    for unnamed in (A, pd.DataFrame(A)):
        close(gi.infer(unnamed, Y.u).contrast(frame).estimate, C @ inf.estimate)
    with pytest.raises(ValueError, match="'z'"):
        inf.contrast(frame.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match=r"must have shape \(6,\)"):
        inf.contrast(pd.DataFrame(C[0]))


def test_a_frame_shaped_like_a_matrix_is_matched_on_both_axes():
    inf, frame = gi.infer(X, Y), pd.DataFrame(C.T, X.columns, Y.columns)
    for same in (turned(frame), frame.reset_index(drop=True)[list("wuv")], pd.DataFrame(C.T)):
        close(inf.contrast(same).estimate, (C.T * inf.estimate).sum())
    close(gi.infer(X, B).contrast(frame[::-1]).estimate, (C.T * inf.estimate).sum())
    close(inf.wald(null=turned(frame)).statistic, inf.wald(null=C.T).statistic)


def test_a_mask_of_a_completion_is_matched_on_both_axes():
    M = holed()
    plain = gi.infer(M.to_numpy(), norm=gi.Nuclear(), coords=M.isna().to_numpy())
    for matrix, mask in [(M, turned(M.isna())), (M.to_numpy(), M.isna())]:
        close(gi.infer(matrix, norm=gi.Nuclear(), coords=mask).estimate, plain.estimate)


def test_a_null_is_matched_by_its_index():
    inf, null, names = gi.infer(X, Y.u), [2.0, 0.0, -1.0], list("dab")
    expected = inf.wald(names, null).statistic
    for same in (turned(pd.Series(null, names)), pd.Series(null)):
        close(inf.wald(names, same).statistic, expected)
    for same in (turned(pd.Series(null, [3, 0, 1])), pd.Series(null), pd.Series(null, names)):
        close(gi.infer(A, Y.u).wald([3, 0, 1], same).statistic, expected)
    frame, plain = pd.DataFrame(C, list("xyz"), X.columns), inf.contrast(C, null)
    by_row = pd.Series(null, frame.index)
    for v, same in [
        (frame, turned(by_row)),
        (C, by_row),
        (C, turned(pd.Series(null, plain.names))),
    ]:
        close(inf.contrast(v, same).statistic, plain.statistic)
        close(inf.wald(v, same).statistic, plain.wald().statistic)
    for wrong in ("daz", "cef"):
        with pytest.raises(ValueError, match="null holds"):
            inf.wald(names, pd.Series(null, list(wrong)))


def test_a_column_stands_for_all_its_responses():
    plain = gi.infer(A, B)
    close(gi.infer(X, Y, coords=X.columns[:2]).estimate, plain.estimate[:2].ravel())
    mixed = gi.infer(X, Y, coords=["c", ("b", "v"), 0])
    close(mixed.estimate, plain.estimate.ravel()[[6, 7, 8, 4, 0]])
    for inf in (gi.infer(X, Y), mixed):
        close(inf.wald("c").statistic, plain.wald([6, 7, 8]).statistic)
    with pytest.raises(ValueError, match="'z'"):
        gi.infer(X, Y, coords=["a", "z"])


def test_a_list_of_mappings_or_series_is_a_stack_of_contrasts():
    inf, stack = gi.infer(X, Y.u), -np.diff(np.eye(6)[:3], axis=0)
    mappings = [{"a": 1, "b": -1}, {"b": 1, "c": -1}]
    for same in (mappings, [pd.Series(row) for row in mappings], [stack[0], mappings[1]]):
        close(inf.wald(same).statistic, inf.wald(stack).statistic)
        close(inf.contrast(same).estimate, stack @ inf.estimate)


@pytest.mark.parametrize("shared", [True, False])
def test_a_holdout_is_matched_inside_a_design_for_several_responses(shared):
    def loss(train, y, held, held_y):
        wrap = gi.SharedDesign if shared else lambda X: gi.BlockDesign([X] * 3)
        layer = gi.Penalized(gi.L1(ndim=1 + shared))
        return gi.tune(layer, wrap(train), y, gi.Holdout(wrap(held), held_y), trials=2).loss

    plain = loss(A[:30], B[:30], A[30:], B[30:])
    close(loss(X[:30], Y[:30], turned(X[30:]), turned(Y[30:])), plain)
    with pytest.raises(ValueError, match="different orders"):
        loss(X[:30], turned(Y[:30]), X[30:], Y[30:])


@pytest.mark.parametrize(
    "chosen",
    [
        lambda cv: gi.fit(X, Y.u, cv=cv).cv.errors,
        lambda cv: gi.fit(gi.SharedDesign(X), Y, cv=cv).cv.errors,
        lambda cv: gi.tune(gi.Penalized(gi.L1()), X, Y.u, cv, trials=2).loss,
        lambda cv: AtomicRegressor(cv=cv).fit(X, Y.u).result_.cv.errors,
    ],
)
def test_fold_labels_are_read_as_y_is(chosen):
    labels = np.arange(50) // 17
    series, expected = pd.Series(labels), chosen(labels)
    for same in (series, series.to_frame(), labels[:, None], torch.tensor(labels)[:, None]):
        close(chosen(same), expected)
    for wrong in (turned(series), turned(series.to_frame())):
        with pytest.raises(ValueError, match="X and cv have the same row labels"):
            chosen(wrong)


@pytest.mark.parametrize(
    "covariance",
    [
        lambda y, noise: gi.fit(X, y, lam=0.1, noise=noise).covariance,
        lambda y, noise: gi.infer(X, y, noise=noise).covariance,
        lambda y, noise: AtomicRegressor(lam=0.1, noise=noise).fit(X, y).result_.covariance,
    ],
)
def test_a_covariance_is_matched_to_the_responses(covariance):
    matrix = SIGMA * np.outer([1, 2, 5], [1, 2, 5])
    frame, expected = pd.DataFrame(matrix, Y.columns, Y.columns), covariance(B, matrix)
    moved = turned(frame)
    for same in (moved, moved.reset_index(drop=True), frame[::-1], pd.DataFrame(matrix)):
        close(covariance(Y, same), expected)
    close(covariance(B, frame), expected)


def test_the_weights_of_a_completion_are_matched_by_their_columns():
    def completed(weights):
        return gi.fit(M, norm=gi.Nuclear(), lam=0.01, sample_weight=weights).coef

    M, weights = holed(), A[:12] ** 2
    frame = pd.DataFrame(weights, M.index, M.columns)
    for same in (frame[list("fabcde")], pd.DataFrame(weights)):
        close(completed(same), completed(weights))
    with pytest.raises(ValueError, match="different orders"):
        completed(turned(frame))


@pytest.mark.parametrize("frame", [X, pd.DataFrame(A)])
@pytest.mark.parametrize("y", [B[:, 0], B])
def test_the_regressor_matches_names_of_any_type(frame, y):
    model, expected = AtomicRegressor(lam=0.1).fit(frame, y), gi.fit(A, y, lam=0.1).predict(A)
    assert model.result_.names == tuple(frame.columns)
    close(model.predict(frame.iloc[:, ::-1]), expected)
    close(model.result_.predict(frame.iloc[:, ::-1]), expected)


def test_the_regressor_refuses_a_shape_for_several_responses():
    with pytest.raises(ValueError, match="shape is for one response, but y has 2"):
        AtomicRegressor(shape=(2, 3)).fit(A, B[:, :2])
    assert AtomicRegressor(gi.Nuclear(), 0.1, shape=(2, 3)).fit(A, B[:, :1]).coef_.shape == (1, 6)


@pytest.mark.parametrize(
    "door",
    [
        lambda X, norm: gi.fit(X, Y.u, norm, 0.1).coef,
        lambda X, norm: gi.infer(X, Y.u, norm, lam=0.1).estimate,
        lambda X, norm: gi.tune(gi.Penalized(norm), X, Y.u, trials=2).loss,
        lambda X, norm: AtomicRegressor(norm, 0.1).fit(X, Y.u).coef_,
    ],
)
@pytest.mark.parametrize("kind", [gi.L1, gi.GroupL2])
def test_a_norm_with_the_columns_in_another_order_is_refused(door, kind):
    values = np.array([0.0, 0, 1, 1, 2, 2])
    series, expected = pd.Series(values, X.columns), door(A, kind(values))
    for design, same in [(X, series), (A, series), (X, pd.Series(values))]:
        close(door(design, kind(same)), expected)
    assert kind(series).state_dict().keys() == kind(values).state_dict().keys()
    with pytest.raises(ValueError, match="labels in a different order"):
        door(X, kind(turned(series)))


def test_a_frame_of_weights_is_checked_on_both_axes():
    weights, M = pd.DataFrame(C.T**2, X.columns, Y.columns), holed()
    close(gi.fit(X, Y, gi.L1(weights), 0.1).coef, gi.fit(A, B, gi.L1(C.T**2), 0.1).coef)
    for data, wrong in [((X, Y), weights[list("wuv")]), ((M,), M.isna()[::-1])]:
        with pytest.raises(ValueError, match="labels in a different order"):
            gi.fit(*data, norm=gi.L1(wrong))


def test_the_weights_of_groups_are_matched_to_their_labels():
    labels = pd.Series(list("yzzzxx"))
    assert gi.GroupL2(labels, labels.value_counts()).weights.tolist() == [2, 1, 3]
    assert gi.GroupL2(labels, pd.Series([3, 1, 2])).weights.tolist() == [3, 1, 2]


def test_groups_as_a_mapping_are_refused():
    with pytest.raises(TypeError, match="a label for each entry"):
        gi.GroupL2(dict(zip("abcdef", "xxxyyy", strict=True)))


def test_labels_that_name_nothing_count_by_position():
    inf, null = gi.infer(X, Y.u), pd.Series([1.0, 0.0, -1.0], index=[1, 2, 0])
    close(inf.wald(list("abc"), null).statistic, inf.wald(list("abc"), null.to_numpy()).statistic)
    rows = [pd.Series(row, index=list("ghijkl")) for row in C]
    for contrasts in (rows, pd.DataFrame(rows)):
        close(inf.contrast(contrasts).estimate, C @ inf.estimate)


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_a_regressor_fitted_on_default_columns_takes_named_ones_by_position():
    model = AtomicRegressor(lam=0.1).fit(pd.DataFrame(A), B[:, 0])
    close(model.predict(X), model.predict(A))
