"""Operators give the answers of the arrays that they stand for."""

import numpy as np
import pytest
import scipy.sparse
import torch
from problems import sparse_problem
from scipy.sparse.linalg import aslinearoperator
from structures import LAYERS, STRUCTURES, relative_error
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv.operators import Dense, Residualized, as_operator


def matrix_free(X, adjoint=True):
    flat = X.flatten(1)
    back = (lambda r: (r @ flat).unflatten(1, X.shape[1:])) if adjoint else None
    return gi.LinearMap(lambda theta: theta.flatten(1) @ flat.T, back, len(X), X.shape[1:])


FORMS = {
    "coo": lambda X: X.to_sparse(),
    "functions": matrix_free,
    "derived adjoint": lambda X: matrix_free(X, adjoint=False),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["l1", "signs", "nuclear", "overlap", "dictionary", "birkhoff"])
def test_value_and_gradient_equal_the_dense_ones(form, name):
    X, y, lam = STRUCTURES[name].problem()
    X, layer = X.requires_grad_(), gi.Dantzig(STRUCTURES[name].make(), lam)
    found, expected = layer(FORMS[form](X), y), layer(X, y)
    assert relative_error(found, expected) < 1e-5
    grads = [torch.autograd.grad(t.square().sum(), X)[0] for t in (found, expected)]
    assert relative_error(*grads) < 1e-3


@pytest.mark.parametrize(
    "form",
    [
        scipy.sparse.csr_array,
        scipy.sparse.csc_matrix,
        lambda X: scipy.sparse.lil_array(X.numpy()),
        torch.Tensor.to_sparse_csr,
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_formats_in_layers_and_fit(form):
    X, y, _ = sparse_problem(40, 90, 3, "binary")
    layer = gi.Penalized(gi.L1([0] + [1] * 89), 0.02)
    assert_close(layer(form(X), y), layer(X, y))
    sparse, dense = gi.fit(form(X), y), gi.fit(X, y)
    assert_close(sparse.predict(form(X)), dense.predict(X))
    assert sparse.sigma == pytest.approx(dense.sigma)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("norm", [gi.GroupL2(5), gi.L1()], ids=repr)
def test_a_large_matrix_free_design_is_never_formed(layer, norm):
    X, y, _ = sparse_problem(400, 700, 5)
    y, model = y.requires_grad_(), layer(norm, 0.3)
    operator = matrix_free(X)
    operator.dense = None
    found, expected = model(operator, y), model(X, y)
    assert relative_error(found, expected) < 1e-4
    assert relative_error(*(torch.autograd.grad(t.sum(), y)[0] for t in (found, expected))) < 1e-3
    with torch.no_grad():
        unrolled = layer(norm, 0.3, solver=gi.Unrolled(600))(operator, y)
    assert relative_error(unrolled, expected) < 1e-2


def test_a_float32_module_as_the_design():
    X, y, _ = sparse_problem(30, 60)
    linear = torch.nn.Linear(60, 30, bias=False)
    linear.weight.data = X.float()
    layer, X = gi.Dantzig(gi.L1(), 0.2), X.requires_grad_()
    theta = layer(gi.LinearMap(linear, None, 30, 60), y.float())
    (theta.sum() + layer(X, y).sum()).backward()
    assert theta.dtype == torch.float32 and relative_error(linear.weight.grad, X.grad) < 1e-4


@pytest.mark.parametrize(
    ("forward", "adjoint", "message"),
    [
        (lambda t: t.cumsum(1), lambda r: r.cumsum(1), "adjoint does not match"),
        (lambda t: t + 1, None, "no bias"),
        (lambda t: t[:, 1:], None, "forward must map shape"),
        (lambda t: t * np.nan, None, "must be finite"),
    ],
)
def test_a_wrong_linear_map_is_caught(forward, adjoint, message):
    with pytest.raises(ValueError, match=message):
        gi.Dantzig(gi.L1(), 0.1)(gi.LinearMap(forward, adjoint, 5, 5), torch.ones(5))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("solver", [None, gi.Conic(), gi.Unrolled(400)], ids=repr)
def test_batched_entries_with_repeats_equal_indicator_matrices(layer, solver):
    rng = np.random.default_rng(0)
    rows, cols = rng.integers(4, size=(2, 25)), rng.integers(5, size=(2, 25))
    X = torch.tensor(np.eye(20)[5 * rows + cols]).view(2, 25, 4, 5)
    y = torch.tensor(rng.standard_normal(25), requires_grad=True)
    found = layer(gi.Nuclear(), 0.05, solver=solver)(gi.Entries(rows, cols, (4, 5)), y)
    expected = layer(gi.Nuclear(), 0.05)(X, y)
    assert relative_error(found, expected) < 1e-3
    assert relative_error(*(torch.autograd.grad(t.sum(), y)[0] for t in (found, expected))) < 1e-2


@pytest.mark.parametrize(
    ("rows", "cols", "message"),
    [
        ([0, 2], [0, 0], "rows must lie"),
        ([0], [-1], "cols must lie"),
        ([0.5], [0], "whole"),
        ([0, 1], [0], "both"),
    ],
)
def test_bad_entries_are_named(rows, cols, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gi.Entries(rows, cols, (2, 2))


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(4)], ids=repr)
def test_a_design_shared_along_an_axis_is_not_copied(norm):
    rng = np.random.default_rng(0)
    X = torch.tensor(rng.standard_normal((2, 1, 300, 2000)))
    y = X[..., :4].sum(-1) + torch.tensor(0.1 * rng.standard_normal((2, 24, 300)))
    with torch.profiler.profile(profile_memory=True) as profile:
        gi.Penalized(norm, 0.8, tol=1e-2)(X, y)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 8 * X.nbytes


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("norm", [gi.L1(ndim=2), gi.Nuclear(), gi.GroupL2(3, ndim=2)], ids=repr)
def test_a_shared_design_equals_its_kronecker_product(layer, norm):
    rng = np.random.default_rng(0)
    X = torch.tensor(rng.standard_normal((2, 9, 5)), requires_grad=True)
    Y = torch.tensor(rng.standard_normal((9, 3)))
    product = torch.kron(X, torch.eye(3, dtype=X.dtype)[None]).view(2, 27, 5, 3)
    found, expected = (
        layer(norm, 0.05)(gi.SharedDesign(X), Y),
        layer(norm, 0.05)(product, Y.ravel()),
    )
    assert relative_error(found, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(t.sum(), X)[0] for t in (found, expected))) < 1e-3
    with pytest.raises(ValueError, match="y must have shape"):
        layer(norm, 0.05)(gi.SharedDesign(X), Y[1:])


@pytest.mark.parametrize("layer", LAYERS)
def test_l1_on_a_block_design_solves_each_response_apart(layer):
    blocks, ys = zip(*(sparse_problem(15, p, seed=p)[:2] for p in (4, 20, 9)), strict=True)
    expected = torch.cat([layer(gi.L1(), 0.3)(X, y) for X, y in zip(blocks, ys, strict=True)])
    mixed = gi.BlockDesign([blocks[0], blocks[1].to_sparse(), blocks[2].expand(2, -1, -1)])
    assert_close(layer(gi.L1(), 0.1)(mixed, torch.stack(ys, 1)), expected.expand(2, -1))


@pytest.mark.parametrize("layer", [gi.Dantzig, gi.Penalized])
def test_a_map_too_large_to_factorise_gives_the_stored_answer_and_gradient(layer):
    rng = np.random.default_rng(0)
    X = torch.tensor(rng.normal(size=(460, 24, 24)))
    y = X[:, :3, :2].sum((1, 2)) + torch.tensor(rng.normal(size=460))
    model, found = layer(gi.Nuclear(), 0.6), []
    for design in (X, gi.LinearMap(lambda t: t.flatten(1) @ X.flatten(1).T, None, 460, (24, 24))):
        theta = model(design, y.requires_grad_())
        found.append(torch.cat([theta.flatten(), *torch.autograd.grad(theta.sin().sum(), y)]))
    assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("norm", "solver"), [(gi.GroupL2(4), None), (gi.L1(), gi.Splitting())], ids=repr
)
def test_a_matrix_free_blur_gives_the_stored_answer_and_gradient(norm, solver):
    rng, places = np.random.default_rng(0), torch.arange(520).double()
    X = 9 * (-((places[:, None] - places) ** 2) / 32).exp()
    truth = torch.tensor(rng.normal(size=520) * (rng.random(520) < 0.15))
    y = (X @ truth + 0.1 * torch.tensor(rng.normal(size=520))).requires_grad_()
    layer, found = gi.Penalized(norm, 2e-4, solver=solver), []
    for design in (X, gi.LinearMap(lambda t: t @ X, lambda r: r @ X, 520, 520)):
        theta = layer(design, y)
        found.append(torch.cat([theta, *torch.autograd.grad(theta @ truth, y)]))
    assert (found[0] - found[1]).norm() < 1e-3 * found[0].norm()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_large_products_in_any_layout(order, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng = np.random.default_rng(0)
    X = np.asarray(rng.standard_normal((701, 803)), order=order)
    design, theta, residual = Dense(torch.from_numpy(X), 1), rng.random(803), rng.random((1, 701))
    for v in (theta, theta * (theta > 0.99), 0 * theta):
        np.testing.assert_allclose(design.matvec(torch.tensor(v)), X @ v, atol=1e-11)
    np.testing.assert_allclose(design.rmatvec(torch.tensor(residual)), residual @ X, atol=1e-11)
    np.testing.assert_array_equal(design.columns(torch.tensor([[5, 2]]), ())[0], X.T[[5, 2]])


def test_a_small_map_is_fitted_as_its_array_and_its_constant_column_is_no_feature():
    rng = np.random.default_rng(0)
    A = torch.tensor(rng.standard_normal((40, 60)), dtype=torch.float32)
    A[:, 3], A[:, 4] = 1, 2000 + A[:, 4]
    y, rounded = A[:, 0] + A[:, 4], A.clone()
    rounded[:, 3] += 1e-7 * A[:, 0].sign()
    X = gi.LinearMap(lambda v: v @ rounded.T, None, 40, 60)
    torch.testing.assert_close(gi.fit(X, y).coef, gi.fit(A, y).coef)
    assert gi.infer(X, y).stderr[3].isinf()


def test_a_large_float32_map_refuses_to_centre_a_column_that_it_would_lose(monkeypatch):
    monkeypatch.setattr("torchgeo_inv.front.data.WORKSPACE", 0)
    A = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
    X, y = gi.LinearMap(lambda v: v @ A.T, lambda r: r @ A, 40, 5), A[:, 0].clone()
    A[:, 3] = 2000
    assert gi.fit(X, y, lam=0.1).coef[3] == 0
    A[:, 3] += 10 * y
    with pytest.raises(ValueError, match="column 3 of X has a mean of over 90"):
        gi.fit(X, y, lam=0.1)


def test_foreign_maps_get_errors_that_say_what_is_wanted():
    layer, y = gi.Penalized(gi.L1(), 0.1), torch.ones(3, dtype=torch.float64)
    with pytest.raises(TypeError, match="must return a tensor, not a ndarray"):
        layer(gi.LinearMap(np.asarray, np.asarray, 3, 3), y)
    with pytest.raises(RuntimeError, match=r"as rows, in y's torch\.float64"):
        layer(gi.LinearMap(lambda v: v @ torch.eye(3), None, 3, 3), y)
    with pytest.raises(TypeError, match=r"gi\.LinearMap"):
        layer(aslinearoperator(np.eye(3)), y)


@pytest.mark.parametrize(("n", "p"), [(300, 4), (4, 300)])
def test_column_lengths_take_a_product_for_each_of_the_shorter_side(n, p):
    rng, used = np.random.default_rng(0), []
    X, weights = torch.tensor(rng.standard_normal((n, p))), torch.tensor(rng.random((2, n)))

    def times(matrix):
        return lambda v: used.append(v[..., 0].numel()) or v @ matrix

    design = gi.LinearMap(times(X.T), times(X), n, (p,)).prepared(weights)
    used.clear()
    torch.testing.assert_close(design.squares(weights), weights @ X.square())
    assert sum(used) == 4
    basis = torch.linalg.qr(torch.tensor(rng.standard_normal((3, 1, n, 2)))).Q
    centred = Residualized(as_operator(X, 1, X), basis.mT)
    expected = (weights[..., None] * (X - basis @ basis.mT @ X).square()).sum(-2)
    torch.testing.assert_close(centred.squares(weights), expected)
