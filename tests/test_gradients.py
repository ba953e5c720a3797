"""Implicit gradients of the ℓ1 layers."""

import numpy as np
import pytest
import torch
from problems import sparse_problem
from structures import LAYERS, gradients, relative_error, slopes
from torch.autograd import gradcheck
from torch.testing import assert_close

import torchgeo_inv as gi

BACK_ENDS = [None, gi.Conic(), gi.Splitting(), gi.Unrolled(200)]


def leaves(*values):
    return [
        torch.as_tensor(value, dtype=torch.float64).clone().requires_grad_() for value in values
    ]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kind", ["gaussian", "ar"])
def test_gradcheck_in_x_y_lam_and_weights(layer, kind):
    X, y, _ = sparse_problem(8, 12, kind=kind)
    weights = np.random.default_rng(0).uniform(0.5, 2, 12)
    inputs = leaves(X, y, 0.05, weights)
    assert gradcheck(lambda X, y, lam, w: layer(gi.L1(w))(X, y, lam), inputs)


@pytest.mark.parametrize("layer", LAYERS)
def test_gradcheck_with_unpenalised_coordinates_and_broadcast_batches(layer):
    rng = np.random.default_rng(0)
    inputs = leaves(rng.normal(size=(2, 1, 7, 6)), rng.normal(size=(2, 7)), [[0.05], [0.1]])
    assert gradcheck(layer(gi.L1([0, 1, 1, 0, 2, 1])), inputs, fast_mode=True)


@pytest.mark.parametrize("layer", LAYERS)
def test_gradient_at_100_by_1000_equals_finite_differences(layer):
    X, y, _ = sparse_problem(100, 1000, 4)
    exact, numeric = slopes(layer(gi.L1()), X, y, torch.tensor(0.15, dtype=torch.float64))
    assert exact == pytest.approx(numeric, rel=1e-5)


@pytest.mark.parametrize("layer", LAYERS)
def test_back_ends_agree_on_the_gradient_in_every_input(layer):
    X, y, _ = sparse_problem(25, 40, kind="ar")
    weights, lam = np.linspace(0.5, 1.5, 40), torch.tensor(0.1, dtype=torch.float64)
    native, conic = (
        gradients(layer(gi.L1(weights, learn_weights=True), solver=solver), X, y, lam)
        for solver in (None, gi.Conic())
    )
    assert relative_error(conic, native) < 1e-3


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("solver", BACK_ENDS, ids=repr)
def test_orthogonal_design_is_soft_thresholding(layer, solver):
    b = torch.tensor([2.0, -1.0, 0.2, 0.0], dtype=torch.float64)
    X, model = 2 * torch.eye(4, dtype=torch.float64), layer(gi.L1(), solver=solver)
    lam = torch.tensor(0.5, dtype=torch.float64)
    assert_close(model(X, 2 * b, lam), b.new_tensor([1.5, -0.5, 0, 0]), atol=1e-5, rtol=0)
    slope = torch.autograd.functional.jacobian(lambda lam: model(X, 2 * b, lam), lam)
    assert_close(slope, b.new_tensor([-1, 1, 0, 0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layer", LAYERS)
def test_one_column_and_one_row_have_closed_forms(layer):
    def column(X, y, lam):
        return ((X[:, 0] @ y / 3 - lam) / X.square().mean())[None]

    def row(X, y, lam):
        return torch.eye(3, dtype=X.dtype)[1] * (X[0, 1] * y[0] + lam) / X[0, 1] ** 2

    for formula, X, y in [(column, [[1], [2], [-1]], [2, 3, 0]), (row, [[1, -3, 2]], [2])]:
        inputs = leaves(X, y, 0.4)
        theta, expected = layer(gi.L1())(*inputs), formula(*inputs)
        assert_close(theta, expected)
        assert_close(*(torch.autograd.grad(t.sum(), inputs) for t in (theta, expected)))


@pytest.mark.parametrize("layer", LAYERS)
def test_gradient_is_zero_above_lam_max_and_finite_at_an_exact_fit(layer):
    X, y, _ = sparse_problem(20, 30, sigma=0)
    assert not gradients(layer(gi.L1()), X, y, torch.tensor(50.0)).any()
    assert gradients(layer(gi.L1()), X, y, torch.tensor(0.0)).isfinite().all()
    assert gradients(layer(gi.L1()), X, 0 * y, torch.tensor(0.0)).isfinite().all()


def test_learned_lam_reaches_the_minimum_of_a_validation_loss():
    X, y, _ = sparse_problem(160, 100, 5)
    layer = gi.Dantzig(gi.L1(), 0.6, learn_lam=True)

    def loss(lam=None):
        return (layer(X[:80], y[:80], lam) @ X[80:].T - y[80:]).square().mean(-1)

    optimiser = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(120):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    assert loss() <= 1.03 * loss(torch.logspace(-2, 0, 60)).min()


def test_second_derivatives_are_refused():
    X, y, _ = sparse_problem(10, 15)
    (X,) = leaves(X)
    (grad,) = torch.autograd.grad(gi.Dantzig(gi.L1(), 0.1)(X, y).sum(), X, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.square().sum().backward()


class Unbatched(torch.autograd.Function):
    """The identity, with a backward pass that takes no stack of gradients."""

    @staticmethod
    def forward(ctx, v):
        return v.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.detach().numpy().copy())


class ThroughNumPy(gi.Norm):
    def forward(self, theta):
        return theta.norm(dim=-1)

    dual = forward

    def project(self, v, radius):
        return Unbatched.apply(v) * (radius / self.dual(v).clamp(min=1e-30)).clamp(max=1)[..., None]


def test_a_users_norm_needs_no_batched_backward_pass():
    X, y, _ = sparse_problem(4, 6)
    layer = gi.Penalized(ThroughNumPy(), 0.1, tol=1e-10)
    assert gradcheck(lambda y: layer(X, y), leaves(y))
