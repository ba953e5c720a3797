"""The quick routes of inference on large designs, each beside its plain formula."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchgeo_inv as gi
from tests.problems import sparse_problem
from torchgeo_inv.inference import admm, selector
from torchgeo_inv.inference.factors import coded
from torchgeo_inv.inference.filter import Filter
from torchgeo_inv.inference.fits import relaxed_fit
from torchgeo_inv.inference.shared import shared_selection
from torchgeo_inv.operators import Dense, Span
from torchgeo_inv.programs import Problem
from torchgeo_inv.solvers.greedy import forward_residuals


@pytest.mark.parametrize("kind", ["gaussian", "ar"])
def test_screened_pilot_steps_equal_the_full_ones(kind, monkeypatch):
    X, y, theta = sparse_problem(40, 1500, kind=kind)
    data = X.requires_grad_(), torch.stack([y, X.detach() @ theta]).requires_grad_()

    def results():
        inf = gi.Debias(gi.L1())(*data, coords=[0, 1, 700])
        return inf.estimate, inf.stderr, *torch.autograd.grad(inf.conf_int()[0][0].sum(), data)

    full = results()
    monkeypatch.setattr(admm, "_LARGE", 0)
    with patch.object(admm.Steps, "_steps_on", autospec=True, wraps=admm.Steps._steps_on) as steps:
        assert_close(results(), full, rtol=1e-6, atol=1e-8)
    assert steps.call_count > 10


@pytest.mark.parametrize("top", [[1.0, 1.0], [40.0, 40.0], [30.0, 90.0]])
def test_the_filter_has_the_gradient_of_its_formula_at_tied_eigenvalues(top):
    generator = torch.Generator().manual_seed(0)
    turn = torch.linalg.qr(torch.randn(12, 12, generator=generator).double()).Q
    values = torch.tensor([1.0] * 10 + top).double()

    def kept(shift):
        damping = Filter.of(turn * values @ turn.T + shift + shift.T, values, 12, 24, False)
        return damping(torch.eye(12).double()) + 0 * shift

    zero = torch.zeros(12, 12, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(kept, zero, fast_mode=True)
    shares = (turn.T @ kept(zero) @ turn).detach()
    assert_close(shares, shares.diagonal().diag())
    assert_close(shares.diagonal()[:10], values[:10])
    assert bool((shares.diagonal()[10:] < 0.5).all()) == (top[0] > 1)


@pytest.mark.parametrize("gap", [1, 1e-2, 1e-4, 1e-7])
def test_least_squares_is_accurate_however_close_two_columns_are(gap):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 6)), rng.normal(size=200)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    span, coef = Span.of(torch.tensor(X.T)), np.linalg.lstsq(X, y)[0]
    np.testing.assert_allclose(span.coefficients(torch.tensor(y)), coef, rtol=1e-12 / gap)
    np.testing.assert_allclose(span.residual(torch.tensor(y)), y - X @ coef, atol=1e-13 / gap)


def test_some_coordinates_and_the_intercept_share_one_factorisation():
    X, y, _ = sparse_problem(100, 10)
    with patch.object(Span, "of", wraps=Span.of) as factorisations:
        picked = gi.infer(X + 3, y, coords=[4])
    assert factorisations.call_count == 1
    assert picked.intercept_stderr == pytest.approx(gi.infer(X + 3, y).intercept_stderr)


def test_a_column_rests_at_its_commonest_value_even_in_alternate_rows():
    codes = coded(torch.tensor([[0.0, -1, 0, 2, 0], [0, -1, 0.5, 2, 1]]))
    assert (codes >= 4).tolist() == [[False, True, False, True, False], [False] * 5]


def test_linked_genotypes_spare_their_neighbours_the_search_for_hubs(monkeypatch):
    rng, searched, select = np.random.default_rng(0), [], selector.forward_residuals
    blocks = [rng.random((5, 20))[rng.integers(5, size=400)] < 0.4 for _ in range(20)]
    X = (np.hstack(blocks) ^ (rng.random((400, 400)) < 0.003)).reshape(2, 200, -1).sum(0)
    monkeypatch.setattr(
        selector, "forward_residuals", lambda *args: searched.extend(args[1]) or select(*args)
    )
    gi.infer(X, rng.standard_normal(200), coords=range(5))
    assert 5 < len(searched) < 120


@pytest.mark.parametrize("reference", [0, 1])
def test_levels_that_share_their_projections_select_as_they_would_alone(reference):
    rng = np.random.default_rng(0)
    dummies = np.eye(40)[np.r_[:40, rng.integers(40, size=30)]][:, reference:]
    X = np.c_[dummies, rng.standard_normal((70, 10))]
    X = (X - X.mean(0)) / np.linalg.norm(X - X.mean(0), axis=0)
    levels = torch.tensor(rng.permutation(40 - reference))
    given = levels.where(levels != levels[:, None], -1)
    design = Dense(torch.tensor(X), 1)
    found, alone = (f(design, levels, given, 0.1, 3) for f in (shared_selection, forward_residuals))
    assert_close(found.residual, alone.residual)
    assert_close(found.nearest, alone.nearest)
    for j, chosen, residual in zip(levels, found.chosen.numpy(), found.residual, strict=True):
        others = X[:, chosen[chosen >= 0]]
        exact = X[:, j] - others @ np.linalg.lstsq(others, X[:, j])[0]
        np.testing.assert_allclose(residual, exact, atol=1e-10)


def test_a_level_among_many_has_the_interval_that_it_has_alone():
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(70)[np.r_[:70, :70]][:, 1:], rng.standard_normal((140, 70))]
    y, coords = X[:, -1] + rng.standard_normal(140), [0, 40, 100]
    every, few = (np.array(gi.infer(X, y, coords=v).conf_int()) for v in (None, coords))
    np.testing.assert_allclose(every[:, coords], few)


@pytest.mark.parametrize(("n", "p"), [(24, 30), (30, 12)])
def test_pilots_that_are_fitted_together_are_those_of_each_design(n, p):
    rng = np.random.default_rng(0)
    X, weights = rng.standard_normal((3, n, p)), np.r_[0, rng.uniform(1, 2, p - 1)]
    X[0, :2] *= 50
    X[1, :, 3] = X[1, :, 2]
    y = torch.tensor(X[..., :3] @ [3, -2, 1.0] + rng.standard_normal((3, n)))
    X, norm = torch.tensor(X, requires_grad=True), gi.L1(weights)

    def results(items):
        theta, df = relaxed_fit(Problem.checked(norm, X[items], y[items]), norm)
        return theta, df, torch.autograd.grad(theta.square().sum(), X)[0][items]

    alone = [torch.stack(field) for field in zip(*map(results, range(3)), strict=True)]
    assert_close(list(results(slice(None))), alone)
