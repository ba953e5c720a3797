"""Gradients of estimates, standard errors and interval ends."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import torchgeo_inv as gi
from tests.problems import sparse_problem


def fields(inf):
    return inf.estimate, inf.stderr, inf.conf_int()[0], inf.pvalues


@pytest.mark.parametrize(
    ("n", "options"),
    [
        (30, {}),
        (30, {"robust": True}),
        (60, {}),
        (30, {"lam": 0.2, "program": "dantzig"}),
        (100, {}),
        (100, {"robust": True}),
        (30, {"lam": 0.2, "method": gi.Geometric(eta=0.4)}),
    ],
    ids=str,
)
def test_gradients_in_the_data(n, options):
    X, y, _ = sparse_problem(n, 40, kind="ar")
    layer = gi.Debias(gi.L1(), **options)
    inputs = X.requires_grad_(), y.requires_grad_()
    with torch.random.fork_rng():
        assert gradcheck(lambda X, y: fields(layer(X, y)), inputs, eps=1e-7, fast_mode=True)


def test_gradients_in_lam_and_weights():
    X, y, _ = sparse_problem(30, 40)
    lam = torch.tensor([0.1, 0.2], dtype=X.dtype, requires_grad=True)
    assert gradcheck(lambda lam: fields(gi.Debias(gi.L1())(X, y, lam, coords=[0, 1])), lam)
    weights = torch.linspace(0.5, 2, 40, dtype=X.dtype, requires_grad=True)
    assert gradcheck(lambda w: fields(gi.Debias(gi.L1(w))(X, y)), weights, fast_mode=True)


def test_gradient_through_a_curved_norm_includes_its_degrees_of_freedom():
    X, y, _ = sparse_problem(20, 25)
    layer = gi.Debias(gi.Nuclear(), 0.3, tol=1e-11)
    inputs = X.view(20, 5, 5).requires_grad_(), y.requires_grad_()
    assert gradcheck(lambda X, y: fields(layer(X, y)), inputs, eps=1e-5, atol=1e-4, fast_mode=True)


def test_gradient_of_a_completion():
    rng = np.random.default_rng(0)
    X = gi.Entries(*(rng.random((14, 12)) < 0.8).nonzero(), (14, 12))
    y = X(torch.tensor(np.outer(rng.normal(2, 1, 14), rng.normal(2, 1, 12))))
    y = (y + 0.2 * torch.tensor(rng.standard_normal(X.n))).requires_grad_()
    assert gradcheck(lambda y: fields(gi.Debias(gi.Nuclear())(X, y))[:3], y, fast_mode=True)


@pytest.mark.parametrize("start", [0.03, 0.6])
def test_training_lam_on_length_reaches_the_minimum_of_a_grid(start):
    X, y, _ = sparse_problem(100, 150, s=8, sigma=1.0)
    layer = gi.Debias(gi.L1(), start, learn_lam=True)
    scores = layer.scores(X, range(10))

    def length(lam=None):
        low, high = layer(X, y, lam, scores=scores).conf_int()
        return (high - low).mean(-1)

    optimiser = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(60):
        optimiser.zero_grad()
        length().backward()
        optimiser.step()
    # The exact length jumps by 1% or so with each variable, and a grid picks a lucky dip.
    assert length(layer.lam.detach()) < 1.05 * length(torch.logspace(-1.7, 0, 40)).min()


def test_an_upstream_float32_network_gets_finite_gradients_past_unidentified_columns():
    X, y, _ = sparse_problem(40, 50)
    network = torch.nn.Linear(50, 50, bias=False)
    torch.nn.init.eye_(network.weight)
    features = network(X.float())
    inf = gi.Debias(gi.L1())(
        torch.cat([features, features[:, :1], 0 * features[:, :1]], 1), y.float()
    )
    low, high = inf.conf_int(simultaneous=True, draws=200)
    ((high - low)[inf.identified].mean() + inf.pvalues.sum()).backward()
    assert low.dtype == torch.float32 and int((~inf.identified).sum()) == 3
    assert network.weight.grad.isfinite().all() and network.weight.grad.any()


@pytest.mark.parametrize("n", [10, 50])
def test_a_zero_residual_has_finite_gradients(n):
    X = sparse_problem(n, 20)[0].requires_grad_()
    y = torch.zeros(n, dtype=X.dtype, requires_grad=True)
    inf = gi.Debias(gi.L1())(X, y)
    inf.conf_int()[1].sum().backward()
    assert X.grad.isfinite().all() and y.grad.isfinite().all() and (inf.pvalues == 1).all()


def test_gradient_of_a_thin_completion_with_weak_factors():
    rng = np.random.default_rng(0)
    X = gi.Entries(*(rng.random((24, 20)) < 0.5).nonzero(), (24, 20))
    truth = rng.standard_normal((24, 8)) / np.arange(1, 9) ** 1.5 @ rng.standard_normal((8, 20))
    y = (X(torch.tensor(truth)) + 0.2 * torch.tensor(rng.standard_normal(X.n))).requires_grad_()
    layer = gi.Debias(gi.Nuclear())
    assert gradcheck(lambda y: layer(X, y).stderr, y, rtol=0.01, fast_mode=True)


def test_the_solvers_steps_are_parameters_of_the_layer():
    X, y, _ = sparse_problem(30, 40)
    layer = gi.Debias(gi.L1(), 0.2, solver=gi.Unrolled(5, learn_steps=True))
    layer(X, y).stderr.sum().backward()
    assert [bool(v.grad.any()) for v in layer.parameters()] == [True, True]
    layer.load_state_dict(gi.Debias(gi.L1(), 0.2).state_dict())
