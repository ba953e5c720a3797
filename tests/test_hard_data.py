"""Hard data, put to every entry point."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from problems import pooled_problem, shared_problem, sparse_problem
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv import geometry as geo
from torchgeo_inv.sklearn import AtomicRegressor

X, Y, _ = (values.numpy() for values in sparse_problem(16, 20))
FRAME = pd.DataFrame(X).add_prefix("x")


def tuned(layer, X, y, cv):
    return gi.tune(layer, X, y, cv, trials=3).layer(X, y)


def altest(X, y, lam):
    column = y if np.ndim(y) == 2 else np.asarray(y)[:, None]
    return gi.AltEst(gi.L1(ndim=2), lam, rounds=2)(gi.SharedDesign(X), column)[:, 0]


# From X, y and a λ or None, to θ.
ESTIMATES = {
    "fit": lambda X, y, lam: gi.fit(X, y, lam="cv" if lam is None else lam).coef,
    "regressor": lambda X, y, lam: AtomicRegressor(lam=lam or "noise").fit(X, y).coef_.ravel(),
    "infer": lambda X, y, lam: gi.infer(X, y, lam=lam).estimate,
    "folds": lambda X, y, lam: tuned(gi.Penalized(gi.L1(), lam), X, y, 2),
    "SURE": lambda X, y, lam: tuned(gi.Dantzig(gi.L1(), lam), X, y, gi.SURE(probes=2)),
    "Dantzig": lambda X, y, lam: gi.Dantzig(gi.L1())(X, y, lam),
    "Penalized": lambda X, y, lam: gi.Penalized(gi.L1())(X, y, lam),
    "Debias": lambda X, y, lam: gi.Debias(gi.L1())(X, y, lam).estimate,
    "AltEst": altest,
}
CENTRING = ["fit", "regressor", "infer"]
ENTRIES = ESTIMATES | {
    "width": lambda X, y, lam: geo.design_width(gi.L1(), X, rtol=0.1).value,
    "rule": lambda X, y, lam: geo.tuning_rule(gi.GroupL2(2), X, 1.0).value,
    "isometry": lambda X, y, lam: geo.upper_isometry(gi.L1(), geo.Sparse(1, 20), X).value,
}


def run(entry, X, y, lam=None):
    return torch.as_tensor(ENTRIES[entry](X, y, lam)).detach().double()


def poisoned(array, value):
    array = array.copy()
    array.flat[3] = value
    return array


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_bad_design_is_named(entry):
    for bad, message in [
        (poisoned(X, np.nan), "X must be finite|X contains NaN"),
        (poisoned(X, np.inf), "X must be finite|X contains inf"),
        (X[:0], "X has no rows|0 sample"),
        (X + 0j, "X is complex|Complex data"),
        (FRAME.assign(x3="a"), "X .*column 'x3' holds 'a'"),
        (FRAME.assign(x3=pd.array([1] * 15 + [None], "Int64")), "X .*column 'x3'.*row 15"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            run(entry, bad, Y[: len(bad)])


@pytest.mark.parametrize("entry", ESTIMATES)
def test_a_bad_response_or_lambda_is_named(entry):
    for y, lam, message in [
        (poisoned(Y, np.nan), None, "[yY] must be finite|y contains NaN"),
        (Y + 1j, None, "[yY] is complex|Complex data"),
        (Y[:-1], None, "[yY] .*shape|Y has n = 15|inconsistent numbers"),
        (Y, np.nan, "(lam|gamma) must be finite"),
        (Y, np.inf, "(lam|gamma) must be finite"),
        (Y, -0.1, "(lam|gamma) must be at least 0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            run(entry, X, y, lam)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "integers": lambda a: a.astype(int),
    "booleans": lambda a: a.astype(bool),
    "unsigned": lambda a: a.astype(np.uint16),
    "big-endian": lambda a: a.astype(">f8"),
    "objects": lambda a: a.astype(object),
    "lists": lambda a: a.tolist(),
    "reversed": lambda a: a[::-1].copy()[::-1],
    "a column": lambda a: a.reshape(16, -1),
    "a tensor": lambda a: torch.tensor(a).bool(),
    "Fortran": np.asfortranarray,
    "read-only": read_only,
    "a mixed frame": lambda a: pd.DataFrame(a).astype("Int64").astype({0: bool}),
    "sparse": lambda a: scipy.sparse.csr_array(a.astype(bool)) if a.ndim == 2 else a,
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.filterwarnings("error")
def test_data_in_any_form_gives_the_same_answer(entry):
    A, b = (X > 0.3).astype(float), (Y > 0).astype(float)
    expected = run(entry, A, b, 0.04)
    assert expected.any()
    for name, form in FORMS.items():
        assert_close(run(entry, form(A), form(b), 0.04), expected, msg=name)
    assert_close(run(entry, A, b, torch.tensor(0.04, dtype=torch.float64)), expected)
    assert_close(run(entry, A.astype("f4"), b.astype("f4"), 0.04), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_new_rows_in_any_form(form):
    A, fit = (X > 0).astype(float), gi.fit(X, Y, lam=0.1)
    np.testing.assert_allclose(fit.predict(form(A)), A @ fit.coef + fit.intercept)


@pytest.mark.parametrize("entry", ESTIMATES)
def test_units_do_not_matter(entry):
    expected = run(entry, X, Y)
    for c in (1e-6, 1e6):
        assert_close(run(entry, X, c * Y) / c, expected)
        assert_close(run(entry, c * X, Y) * c, expected)
    if entry in CENTRING:
        scale = np.logspace(-8, 8, 20)
        assert_close(run(entry, (X + 1e3) * scale, Y + 1e3) * torch.tensor(scale), expected)


@pytest.mark.parametrize("entry", ESTIMATES)
def test_duplicate_constant_and_nearly_empty_columns(entry):
    theta = run(entry, np.c_[np.zeros(16), np.ones(16), np.eye(16)[0], X, X], Y)
    assert theta.isfinite().all() and not theta[: 2 if entry in CENTRING else 1].any()
    for A, b in [(0 * X, Y), (X, 0 * Y)]:
        assert not run(entry, A, b).any()


def test_one_column_and_one_row_have_closed_forms():
    x = X[:, :1]
    slope = np.cov(x[:, 0], Y, bias=True)[0, 1] / x.std()
    shrunken = (slope - np.sign(slope) * 0.01) / x.std()
    for entry in ("fit", "regressor"):
        assert run(entry, x, Y, 0.01).item() == pytest.approx(shrunken)
        assert run(entry, x[:1], Y[:1], 0.01).item() == 0
    assert run("infer", x, Y).item() == pytest.approx(slope / x.std())
    assert run("Debias", x, Y).item() == pytest.approx(x[:, 0] @ Y / (x**2).sum())
    # θ = (6 − λ)/4, so the validation point is met at λ = 2.
    result = gi.tune(gi.Dantzig(gi.L1()), [[2.0]], [3.0], gi.Holdout([[1.0]], [1.0]))
    assert float(result.lam) == pytest.approx(2, rel=0.05)


def test_columns_are_matched_by_name_and_shuffled_rows_refused():
    turned, layer = FRAME.iloc[:, ::-1], gi.Penalized(gi.L1())
    model = AtomicRegressor(lam=0.1).fit(FRAME, Y)
    np.testing.assert_allclose(model.predict(turned), X @ model.coef_ + model.intercept_)
    named, plain = (
        gi.tune(layer, A[:10], Y[:10], gi.Holdout(B[10:], Y[10:]), trials=3).loss
        for A, B in [(FRAME, turned), (X, X)]
    )
    assert named == pytest.approx(plain)
    for call, message in [
        (lambda: model.predict(FRAME.iloc[:, 1:]), r"lacks the columns \['x0'\]"),
        (lambda: model.predict(FRAME.assign(x3="a")), "column 'x3'"),
        (lambda: gi.tune(layer, FRAME, Y, gi.Holdout(FRAME.iloc[:, 1:], Y)), "Holdout's X lacks"),
        (lambda: gi.fit(FRAME.assign(x3="02134"), norm=gi.Nuclear()), "column 'x3'"),
        (lambda: gi.tune(layer, FRAME, pd.Series(Y)[::-1]), "different orders"),
        (lambda: model.fit(FRAME, pd.Series(Y)[::-1]), "different orders"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("case", ["m > n", "identical", "no noise"])
def test_degenerate_responses_in_the_front_doors(shared, case):
    A, B, theta, _ = (shared_problem if shared else pooled_problem)(
        8, 9 if case == "m > n" else 3, 6
    )
    if case == "identical":
        A, B = A if shared else A[:, [0, 0, 1]], B[:, [0, 0, 1]]
    B = A @ theta if case == "no noise" else B
    fit = gi.fit(A, B, lam="noise")
    assert fit.coef.isfinite().all() and torch.linalg.eigvalsh(fit.covariance)[0] > 0
    assert gi.infer(A, B).stderr.isfinite().all()
    layer = gi.AltEst(gi.L1(ndim=1 + shared), rounds=2)
    assert 0 < gi.tune(layer, gi.SharedDesign(A) if shared else A, B, 2, trials=2).lam < np.inf


@pytest.mark.parametrize(
    ("result", "read"),
    [
        (lambda: gi.fit(FRAME, Y), lambda fit: fit.predict(FRAME)),
        (lambda: gi.infer(FRAME, Y), lambda inference: inference.conf_int()),
        (lambda: gi.tune(gi.Dantzig(gi.L1()), X, Y, trials=2), lambda tuned: tuned.layer(X, Y)),
    ],
)
def test_results_can_be_copied_and_stored(result, read):
    result = result()
    for other in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert_close(read(other), read(result))
