"""The layers under torch's modes and transforms give what plain calls and autograd give."""

import pytest
import torch
from problems import pooled_problem, sparse_problem
from structures import STRUCTURES, WITH_PROX, relative_error
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchgeo_inv as gi
from torchgeo_inv.operators import Operator


class Ends(torch.nn.Module):
    """A model that holds `Debias`."""

    def __init__(self, norm, lam):
        super().__init__()
        self.layer = gi.Debias(norm, lam, learn_lam=True)

    def forward(self, X, y):
        inference = self.layer(X, y, coords=[0, 2])
        return torch.cat([*inference.conf_int(), inference.pvalues], -1)


def structured(layer, name, **options):
    X, y, lam = STRUCTURES[name].problem()
    return layer(STRUCTURES[name].make(), lam, learn_lam=True, **options), X, y


CASES = {
    "dantzig": lambda: structured(gi.Dantzig, "l1"),
    "nuclear": lambda: structured(gi.Penalized, "nuclear", tol=1e-9),
    "own norm": lambda: structured(gi.Dantzig, "own", tol=1e-9),
    "signs": lambda: structured(gi.Dantzig, "signs"),
    "conic": lambda: structured(gi.Penalized, "l1", solver=gi.Conic()),
    "unrolled": lambda: structured(gi.Dantzig, "groups", solver=gi.Unrolled(5, learn_steps=True)),
    "calibrated": lambda: (gi.Penalized(gi.GroupL2(2), learn_lam=True), *sparse_problem(20, 8)[:2]),
    "debias": lambda: (Ends(gi.L1(), 0.3), *sparse_problem(20, 24)[:2]),
    "altest": lambda: (
        gi.AltEst(gi.L1(), rounds=2, learn_gamma=True),
        *pooled_problem(12, 2, 6)[:2],
    ),
}
cases = pytest.mark.parametrize("case", CASES)


def close(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


def by_autograd(function, layer, X, y):
    inputs = [X.clone().requires_grad_(), y.clone().requires_grad_()]
    return torch.autograd.grad(function(*inputs).square().sum(), [*inputs, *layer.parameters()])


@cases
def test_gradients_for_each_sample(case):
    layer, X, y = CASES[case]()
    ys = torch.stack([y, 0.8 * y.flip(0)], 1)
    state = {name: value.detach() for name, value in layer.named_parameters()}

    def loss(X, y, state):
        return functional_call(layer, state, (X, y)).square().sum()

    by_X, by_y, by_state = vmap(grad(loss, (0, 1, 2)), (None, 1, None))(X, ys, state)
    for k in range(2):
        found = [by_X[k], by_y[k], *(value[k] for value in by_state.values())]
        close(found, list(by_autograd(layer, layer, X, ys[:, k])))


@cases
def test_vmap_values_and_the_gradient_through_it(case):
    layer, X, y = CASES[case]()
    Xs, ys = torch.stack([X, 1.2 * X]), torch.stack([y, 0.9 * y, -y])
    nested = vmap(vmap(layer, (None, 0)), (0, None))

    def looped(Xs, ys):
        return torch.stack([torch.stack([layer(A, b) for b in ys]) for A in Xs])

    close(nested(Xs, ys), looped(Xs, ys))
    expected = by_autograd(looped, layer, Xs, ys)
    close(by_autograd(nested, layer, Xs, ys), expected)
    close(grad(lambda ys: nested(Xs, ys).square().sum())(ys), expected[1])


@cases
def test_jacrev(case):
    layer, X, y = CASES[case]()

    def first(y):
        return layer(X, y).flatten()[:6]

    close(jacrev(first)(y), torch.autograd.functional.jacobian(first, y))


def test_vmap_over_lambda_parameters_operators_and_beside_batch_axes():
    X, y, _ = sparse_problem(15, 20)
    lams, ys = torch.tensor([0.1, 0.2, 0.3]).double(), torch.stack([y, -2 * y])
    layer = gi.Dantzig(gi.L1(torch.ones(20).double()), 0.1)
    close(vmap(lambda lam: layer(X, ys, lam))(lams), layer(X, ys, lams[:, None]))
    close(vmap(lambda lam: layer.solve(X, y, lam).lam)(lams), lams)
    weights = lams[:, None].expand(3, 20) * 10
    each = vmap(lambda w: functional_call(layer, {"norm.base_weights": w}, (X, y)))(weights)
    close(each, layer(X, y, lams))
    for design in (X.to_sparse(), X.numpy(), gi.LinearMap(lambda t: t @ X.T, None, 15, 20)):
        close(vmap(lambda y, design=design: layer(design, y))(ys), layer(X, ys))
    close(vmap(layer, (None, 0))(X, ys[..., None]), layer(X, ys))
    shared = gi.Penalized(gi.L1(ndim=2), 0.1)
    expected = shared(gi.SharedDesign(X[None] * lams[:, None, None]), ys.T)
    close(vmap(lambda c: shared(gi.SharedDesign(c * X), ys.T))(lams), expected)


@pytest.mark.parametrize("norm", [gi.L1(), gi.GroupL2(2)], ids=repr)
def test_grad_reaches_what_a_linear_map_closes_over(norm):
    X, y, _ = sparse_problem(15, 20)
    layer = gi.Penalized(norm, 0.2)
    found = grad(lambda A: layer(gi.LinearMap(lambda t: t @ A.T, None, 15, 20), y).square().sum())(
        X
    )
    close(found, by_autograd(layer, layer, X, y)[0])


@cases
def test_second_derivatives_are_right_or_refused(case):
    layer, X, y = CASES[case]()

    def slope(c):
        return grad(lambda c: layer(X, c * y).square().sum())(c)

    def by_autograd_twice(c):
        return torch.autograd.functional.hessian(lambda c: layer(X, c * y).square().sum(), c)

    one = torch.ones((), dtype=torch.float64)
    for second in (grad(slope), by_autograd_twice):
        if case == "unrolled":
            close(second(one), (slope(one + 1e-6) - slope(one - 1e-6)) / 2e-6)
        else:
            with pytest.raises(NotImplementedError, match="second derivatives"):
                second(one)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jacfwd(lambda c: layer(X, c * y))(one)


@cases
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant):
    layer, X, y = CASES[case]()
    expected, y = by_autograd(layer, layer, X, y), y.requires_grad_()
    checkpoint(layer, X, y, use_reentrant=reentrant).square().sum().backward()
    close([y.grad, *(parameter.grad for parameter in layer.parameters())], list(expected[1:]))


@cases
def test_modes_without_gradients_and_dtypes(case):
    layer, X, y = CASES[case]()
    expected = layer(X, y)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = layer(X.clone(), y.clone())
        close(found, expected)
        assert not found.requires_grad
    assert {value.dtype for value in layer.float().parameters()} == {torch.float32}
    close(layer.double().to("cpu")(X, y), expected)


@pytest.mark.parametrize("case", ["dantzig", "unrolled", "debias", "altest"])
def test_autocast_solves_in_full_precision(case):
    layer, X, y = CASES[case]()
    X, y = X.bfloat16().requires_grad_(), y.float()
    with torch.autocast("cpu"):
        found = layer(X, y.bfloat16())
        found.sum().backward()
    assert torch.equal(found, layer(X.float(), y.bfloat16().float()))
    assert found.dtype == torch.float32 and X.grad.dtype == torch.bfloat16


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32",
    )
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def test_a_users_functions_run_in_full_precision(tf32):
    X, y, _ = sparse_problem(15, 20)
    seen = set()

    def forward(theta):
        seen.add(torch.backends.cuda.matmul.fp32_precision)
        return theta @ X.float().T

    layer, y = gi.Penalized(gi.GroupL2(2), 0.2), y.float().requires_grad_()
    with torch.autocast("cpu"):
        theta = layer(gi.LinearMap(forward, None, 15, 20), y)
    theta.sum().backward()
    assert relative_error(theta, layer(X.float(), y)) < 1e-3
    assert seen == {"ieee"} and torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("case", ["dantzig", "nuclear", "debias", "altest"])
def test_a_compiled_model_holds_a_layer(case):
    layer, X, y = CASES[case]()
    graphs = []

    def model(X, y):
        return layer(X * 1.5, y.tanh() + y).sin()

    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    close(by_autograd(compiled, layer, X, y), by_autograd(model, layer, X, y))
    assert 2 <= len(graphs) <= 20


@pytest.mark.parametrize("name", WITH_PROX)
def test_unrolled_compiles_as_one_graph(name):
    layer = gi.Penalized if WITH_PROX.index(name) % 2 else gi.Dantzig
    model, X, y = structured(layer, name, solver=gi.Unrolled(2, learn_steps=True))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    close(by_autograd(compiled, model, X, y), by_autograd(model, model, X, y))
    with pytest.raises(RuntimeError, match="y must be finite"):
        compiled(X.requires_grad_(), (y * torch.nan).requires_grad_())


class Own(Operator):
    """A user's own operator."""

    def __init__(self, X):
        self.X, self.n, self.shape = X, len(X), X.shape[1:]

    def matvec(self, theta):
        return theta @ self.X.T

    def rmatvec(self, residual):
        return residual @ self.X


def test_transforms_reach_into_a_users_operator_and_module():
    X, y, _ = sparse_problem(15, 20)
    layer, Xs = gi.Penalized(gi.L1(), 0.2), torch.stack([X, 2 * X])
    found = vmap(grad(lambda A: layer(Own(A), y).square().sum()))(Xs)
    close(found, by_autograd(layer, layer, Xs, y)[0])
    linear = weight_norm(torch.nn.Linear(20, 15, bias=False).double())
    design, ys = gi.LinearMap(linear, None, 15, 20), torch.stack([y, 2 * y])
    found = vmap(grad(lambda y: layer(design, y).square().sum()))(ys)
    close(found, by_autograd(layer, layer, linear.weight.detach(), ys)[1])


def test_dual_numbers_are_refused():
    layer, X, y = CASES["own norm"]()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(X, forward_ad.make_dual(y, y))


def test_an_inherited_precision_stays_inherited():
    layer, X, y = CASES["dantzig"]()
    with torch.backends.flags(fp32_precision="tf32"):
        layer(X, y)
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"
