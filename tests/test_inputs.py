"""What the layers accept and refuse, and how they fail."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse
import torch
from problems import sparse_problem
from structures import LAYERS, STRUCTURES, relative_error
from torch.testing import assert_close

import torchgeo_inv as gi

X, Y, _ = sparse_problem(12, 20)


def poisoned(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[3] = value
    return tensor


@pytest.mark.parametrize("solver", [None, gi.Conic(), gi.Splitting(), gi.Unrolled(3)], ids=repr)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((poisoned(X, np.nan), Y, 0.1), ValueError, r"X must be finite.*nan at index \(0, 3\)"),
        ((poisoned(X, np.inf), 0 * Y, 0.1), ValueError, "X must be finite"),
        ((scipy.sparse.csr_array(poisoned(X, np.nan)), Y, 0.1), ValueError, "X's stored values"),
        ((X, poisoned(Y, -np.inf), 0.1), ValueError, "y must be finite"),
        ((X, Y, np.nan), ValueError, "lam must be finite"),
        ((X, Y, np.inf), ValueError, "lam must be finite"),
        ((X, Y, -0.1), ValueError, "lam must be at least 0"),
        ((X, Y, "cv"), TypeError, "lam must be"),
        ((X[:0], Y[:0], 0.1), ValueError, "X has no rows"),
        ((X[:, :0], Y, 0.1), ValueError, "X has no columns"),
        ((X + 0j, Y, 0.1), TypeError, "X is complex"),
        ((X, Y.numpy() + 1j, 0.1), TypeError, "y is complex"),
        ((X, Y[:-1], 0.1), ValueError, "y must have shape"),
        ((X[0], Y, 0.1), ValueError, "X must have shape"),
        ((X.expand(2, -1, -1), Y.expand(3, -1), 0.1), ValueError, r"X \(2,\) and y \(3,\)"),
        ((X, Y.expand(3, -1), torch.ones(2)), ValueError, r"lam \(2,\)"),
        (([[1, 2], [3]], [1, 2], 0.1), TypeError, "X must be an array"),
        ((np.ma.masked_less(X.numpy(), -1), Y, 0.1), TypeError, "masked"),
    ],
)
def test_bad_arguments_are_named(solver, arguments, error, message):
    with pytest.raises(error, match=message):
        gi.Dantzig(gi.L1(), solver=solver)(*arguments)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gi.Dantzig(gi.L1), "norm must be"),
        (lambda: gi.Dantzig(gi.L1(), solver="conic"), "solver must be"),
        (lambda: gi.Dantzig(gi.L1(), 0.0, learn_lam=True), "positive to be learned"),
        (lambda: gi.Dantzig(gi.L1(), tol=0), "tol must"),
        (lambda: gi.L1([1, -1]), "weights must be at least 0"),
        (lambda: gi.Dantzig(gi.L1([1, 1]), 0.1)(X, Y), "weights have shape"),
        (lambda: gi.Dantzig(gi.KSupport(21), 0.1)(X, Y), "k=21"),
        (lambda: gi.Dantzig(gi.GroupL2(3), 0.1)(X, Y), "do not divide"),
        (lambda: gi.Dantzig(gi.GroupL2([[0, 1]]), 0.1)(X, Y), "leave out entry 2"),
        (lambda: gi.Dantzig(gi.GroupL2([range(21)]), 0.1)(X, Y), "reach position 20"),
        (lambda: gi.Dantzig(gi.GroupL2(5, [1, 1]), 0.1)(X, Y), "each of the 4 groups"),
        (lambda: gi.GroupL2([[0, 0, 1]]), "repeats"),
        (lambda: gi.GroupL2.hierarchy([1, 0]), "forest"),
        (lambda: gi.Dantzig(gi.Dictionary(np.ones((20, 3))), 0.1)(X, Y), "one atom in each row"),
        (lambda: gi.Dantzig(gi.Birkhoff(), 0.1)(X.view(12, 4, 5), Y), "square"),
        (lambda: gi.SparsePlusLowRank(0), "gamma must be"),
        (lambda: gi.Dantzig(gi.LInf(), 0.1, solver=gi.Homotopy())(X, Y), "need an ℓ1 norm"),
        (lambda: gi.Dantzig(gi.L1(), 0.1, solver=gi.InteriorPoint())(X, Y), "needs gi.LInf"),
        (lambda: gi.Dantzig(gi.LInf()).path(X, Y), "need an ℓ1 norm"),
        (lambda: gi.Dantzig(gi.L1(), 0.1)(X, Y, start=X[0]), "start must be the Solution"),
        (lambda: gi.Dantzig(gi.L1(), 0.1).refit(X, Y, X[0]), "solution must be the Solution"),
        (lambda: gi.fit(X, Y, solver="conic"), "solver must be"),
        (lambda: gi.fit(X, Y, lam=None), "lam must be.*None"),
        (lambda: gi.fit(X, Y).predict(X[0]), "one sample"),
        (lambda: gi.Calibrated(sigma=torch.ones(2)), "sigma must be one number"),
        (lambda: gi.Unrolled(0), "steps must be"),
        (lambda: gi.Calibrated(quantile=95), "quantile"),
        (lambda: gi.Dantzig(gi.L1(), 0.1, tol=1e-12)(X.float(), Y.float()), "pass float64"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("layer", LAYERS)
def test_units_of_x_and_y_do_not_matter(name, layer):
    A, b, lam = STRUCTURES[name].problem()
    model = layer(STRUCTURES[name].make())
    theta = model(A, b, lam)
    for c in (1e-6, 1e6):
        assert relative_error(model(c * A, c * b, c * c * lam), theta) < 1e-4
        if name != "birkhoff":
            assert relative_error(model(A, c * b, c * lam) / c, theta) < 1e-4


@pytest.mark.parametrize("layer", LAYERS)
def test_columns_on_very_different_scales(layer):
    A, b, _ = sparse_problem(40, 100, 5, "ar")
    scale = torch.logspace(-6, 6, 100, dtype=torch.float64)
    assert_close(layer(gi.L1(scale), 0.03)(A * scale, b) * scale, layer(gi.L1(), 0.03)(A, b))
    scale, tall = scale[20:80:3], A[:, ::5]
    assert_close(layer(gi.L1(), 0.0)(tall * scale, b) * scale, torch.linalg.lstsq(tall, b).solution)


@pytest.mark.parametrize("name", STRUCTURES)
def test_float32_from_a_linear_layer(name):
    A, b, lam = STRUCTURES[name].problem()
    linear = torch.nn.Linear(12, 12, bias=False)
    torch.nn.init.eye_(linear.weight)
    layer = gi.Dantzig(STRUCTURES[name].make(), float(lam), learn_lam=True)
    solution = layer.solve(A.float(), linear(b.float()))
    solution.theta.square().sum().backward()
    assert solution.theta.dtype == solution.gap.dtype == linear.weight.grad.dtype == torch.float32
    assert linear.weight.grad.isfinite().all() and linear.weight.grad.any()
    assert relative_error(solution.theta, layer(A, b)) < 1e-2


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("layer", LAYERS)
def test_degenerate_data_gives_the_origin(name, layer):
    A, b, lam = STRUCTURES[name].problem()
    origin = 0.25 if name == "birkhoff" else 0.0
    model, b = layer(STRUCTURES[name].make()), b.requires_grad_()
    at_origin = A.flatten(1).sum(1) * origin + 0 * b
    for arguments in [(A, b, 4 * lam), (0 * A, b, 0.0), (A, at_origin, lam)]:
        theta = model(*arguments)
        assert (theta == origin).all()
        assert torch.autograd.grad(theta.sum(), b)[0].isfinite().all()


def test_an_empty_batch():
    assert gi.Dantzig(gi.L1(), 0.1)(X, Y.expand(0, -1)).shape == (0, 20)


@pytest.mark.parametrize("designs", [(), (0,)])
@pytest.mark.parametrize("norm", [gi.L1(ndim=2), gi.Nuclear(), gi.LInf(ndim=2)], ids=repr)
def test_an_empty_batch_needs_no_lam(norm, designs):
    A, b = torch.ones(*designs, 8, 2, 4, 5), torch.ones(0, 8, 2)
    for layer in (gi.Dantzig(norm), gi.Penalized(norm)):
        solution = layer.solve(A[..., 0, :, :], b[..., 0])
        assert (solution.theta.shape, solution.lam.shape) == ((0, 4, 5), (0,))
    solution = gi.AltEst(norm).solve(A, b)
    assert (solution.theta.shape, solution.covariance.shape) == ((0, 4, 5), (0, 2, 2))


def test_an_empty_gamma_gives_no_matrices():
    A, b = X[:, :18].reshape(-1, 2, 3, 3), X[:, 18:]
    assert gi.AltEst(gi.Nuclear())(A, b, torch.ones(0)).shape == (0, 3, 3)


@pytest.mark.parametrize("lam", [None, 0.1])
def test_no_responses_give_no_intervals(lam):
    assert gi.Debias(gi.L1(), lam)(X, Y.expand(0, -1)).conf_int()[0].shape == (0, 20)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gi.Dantzig(gi.L1()).path(X, Y.expand(0, -1)),
        lambda: gi.Debias(gi.L1())(X.expand(0, -1, -1), Y),
        lambda: gi.AltEst(gi.L1()).infer(torch.ones(8, 2, 5), torch.ones(0, 8, 2)),
    ],
)
def test_an_empty_batch_is_named_where_it_is_refused(call):
    with pytest.raises(ValueError, match="empty batch"):
        call()


@pytest.mark.parametrize(
    ("norm", "solver"),
    [
        (gi.L1(), gi.Homotopy(0)),
        (gi.L1(), gi.Conic(2)),
        (gi.GroupL2(2), gi.Splitting(3)),
        (gi.LInf(), gi.InteriorPoint(2)),
    ],
    ids=repr,
)
def test_one_unconverged_item_is_named_and_spares_the_others(norm, solver):
    y = torch.stack([Y, Y, Y]).requires_grad_()
    lam = torch.tensor([1e3, 1e-3, 1e3])
    with pytest.raises(gi.ConvergenceError, match=r"item \(1,\).*max_iter.*strict=False"):
        gi.Dantzig(norm, solver=solver)(X, y, lam)
    solution = gi.Dantzig(norm, solver=solver, strict=False).solve(X, y, lam)
    assert solution.converged.tolist() == [True, False, True]
    assert not solution.theta[::2].any()
    assert torch.autograd.grad(solution.theta[::2].sum(), y)[0].isfinite().all()


@pytest.mark.parametrize("name", STRUCTURES)
def test_arguments_and_the_global_generator_are_left_alone(name):
    A, b, _ = STRUCTURES[name].problem()
    copies, state = (A.clone(), b.clone()), torch.get_rng_state()
    layer = gi.Dantzig(STRUCTURES[name].make())
    assert torch.equal(layer(A, b), layer(A, b))
    assert torch.equal(A, copies[0]) and torch.equal(b, copies[1])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "call",
    [
        lambda: gi.Dantzig(gi.Nuclear(), 0.1)(gi.Entries([0], [0], (10**6, 10**6)), [1.0]),
        lambda: gi.fit(scipy.sparse.coo_array(([1.0], ([0], [0])), (2, 10**11)), [1.0, 2.0]),
        lambda: gi.Dantzig(gi.L1())(torch.ones(2, 10**5), torch.ones(10**5, 2)),
        lambda: gi.Dantzig(gi.L1())(torch.ones(2, 10**5), torch.ones(2), torch.ones(10**5)),
        lambda: gi.AltEst(gi.L1())(torch.ones(2, 10**5, 1), torch.ones(2, 10**5)),
        lambda: gi.fit(torch.ones(10**5, 1), torch.ones(10**5), cv=10**5),
    ],
)
def test_sizes_that_cannot_fit_are_refused_with_the_limit(call):
    with pytest.raises(ValueError, match="the limit is 1,073,741,824"):
        call()


def test_complex_data_as_real_pairs():
    rng = np.random.default_rng(0)
    A, z = rng.normal(size=(12, 20, 2)) @ [1, 1j], rng.normal(size=(12, 2)) @ [1, 1j]
    X = np.kron(A.real, np.eye(2)) + np.kron(A.imag, [[0, -1], [1, 0]])
    theta = gi.Penalized(gi.GroupL2(2), 0.1)(X, z.view(float)).numpy().view(complex)
    x = cp.Variable(20, complex=True)
    cp.Problem(cp.Minimize(cp.sum_squares(z - A @ x) / 48 + 0.1 * cp.norm1(x))).solve(cp.CLARABEL)
    np.testing.assert_allclose(theta, x.value, atol=1e-3)
