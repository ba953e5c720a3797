"""Noise that is not normal, on columns that few rows carry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchgeo_inv as gi
from benchmarks.inference_settings import rare_alleles


def draw(n, p, m):
    rng = np.random.default_rng(0)
    return rare_alleles(rng, n, p), rng.lognormal(size=(n, m))


@pytest.mark.parametrize(("n", "p"), [(150, 200), (400, 100)])
def test_holm_holds_under_skewed_noise(n, p):
    X, Y = draw(n, p, 80)
    inf = gi.Debias(gi.L1())(X, (Y - Y.mean(0)).T)
    assert (inf.adjusted_pvalues() < 0.05).any(1).double().mean() < 0.13
    assert (2 * stats.t.sf(inf.statistic.abs(), inf.dof[:, None]) < 0.05 / p).any(1).mean() > 0.25
    low, high = inf.conf_int(simultaneous=True, draws=300)
    assert ((low <= 0) & (high >= 0)).all(1).double().mean() > 0.85


def test_several_responses_and_contrasts_have_the_same_tails():
    X, Y = draw(400, 40, 2)
    alone, both = gi.infer(X, Y[:, 1]), gi.infer(X, Y)
    assert_allclose(both.pvalues[:, 1], alone.pvalues, rtol=1e-6)
    j = int(np.argmin(np.where(X.any(0), X.std(0), 1)))
    assert alone.contrast({j: 2.0}).pvalues == pytest.approx(alone.pvalues[j])
    assert both.contrast({(j, 1): 2.0}).pvalues == pytest.approx(alone.pvalues[j])
    assert alone.pvalues[j] == pytest.approx(2 * stats.t.sf(abs(alone.statistic[j]), 3))


def test_the_t_law_stays_by_name_for_normal_noise_and_on_even_columns():
    X, Y = draw(400, 40, 1)
    even = np.random.default_rng(1).standard_normal(X.shape)
    for inf in (
        gi.infer(X, Y, method="least_squares"),
        gi.infer(X, np.log(Y)),
        gi.infer(even.clip(-2, 2), Y),
    ):
        assert_allclose(inf.pvalues, 2 * stats.t.sf(abs(inf.statistic), inf.dof))
