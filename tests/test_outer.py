"""The gradient of a large dense design, gathered from its products with a few vectors."""

import pytest
import torch
from problems import pooled_problem, sparse_problem
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchgeo_inv as gi
from torchgeo_inv.operators import Dense, dense, outer


@pytest.fixture
def products(monkeypatch):
    """Makes every design count as large, and lists the products that were gathered."""
    taken, product = [], outer.product
    monkeypatch.setattr(dense, "_LARGE", 1)
    monkeypatch.setattr(outer, "product", lambda *args: taken.append(1) or product(*args))
    return taken


def power(X, v, steps=2):
    design = Dense(X, 1)
    for _ in range(steps):
        v = design.rmatvec(design.matvec(v)).tanh()
    return v


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, generator=generator, dtype=dtype).div(2).requires_grad_() for s in shapes
    ]


@pytest.mark.parametrize(("batch", "leading"), [((), ()), ((), (3,)), ((2,), (2,)), ((2,), (3, 2))])
def test_two_derivatives_equal_finite_differences(products, batch, leading):
    inputs = leaves((*batch, 3, 4), (*leading, 4))
    assert gradcheck(power, inputs, check_batched_grad=True)
    assert gradgradcheck(power, inputs, fast_mode=True)
    assert products


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_more_products_than_tokens_with_and_without_checkpoints(products, reentrant, dtype):
    X, v = leaves((3, 4), (5, 4), dtype=dtype)
    plain = v
    for _ in range(10):
        plain = (plain @ X.T @ X).tanh()
    expected = torch.autograd.grad(plain.sum(), (X, v))
    found = (
        power(X, v, 10)
        if reentrant is None
        else checkpoint(power, X, v, 10, use_reentrant=reentrant)
    )
    found.sum().backward()
    assert_close((X.grad, v.grad), expected, rtol=1e-3, atol=1e-6)
    assert 5 * len(products) > outer._TOKENS


def test_a_design_that_outlives_a_backward_pass(products):
    X, v = leaves((3, 4), (4,))
    design = Dense(X, 1)
    for _ in range(2):
        assert_close(torch.autograd.grad(design.matvec(v).sum(), X)[0], v.detach().expand(3, 4))
    assert len(products) == 2


@pytest.mark.parametrize(
    ("layer", "data"),
    [
        (gi.Dantzig(gi.L1(), 0.1), sparse_problem(20, 30)),
        (gi.Penalized(gi.GroupL2(3), 0.1), sparse_problem(20, 30)),
        (gi.Dantzig(gi.L1(), 0.1, solver=gi.Unrolled(20)), sparse_problem(20, 30)),
        (gi.AltEst(gi.L1(), rounds=2), pooled_problem()),
    ],
)
def test_a_layers_gradient_is_that_of_plain_autograd(request, layer, data):
    X, y = data[0].clone().requires_grad_(), data[1]
    expected = torch.autograd.grad(layer(X, y).square().sum(), X)
    products = request.getfixturevalue("products")
    assert_close(torch.autograd.grad(layer(X, y).square().sum(), X), expected)
    assert products
