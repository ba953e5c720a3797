"""The layers as modules: copying, saving, memory, and the conic back end's cache."""

import copy
import gc
import io
import pickle
import subprocess
import sys

import pytest
import torch
from problems import pooled_problem, sparse_problem
from structures import STRUCTURES
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv.solvers import conic

X, Y, _ = sparse_problem(15, 24)
POOLED = pooled_problem(8, 2, 6)[:2]
SOLVERS = [None, gi.Conic(), gi.Splitting(), gi.Unrolled(5, learn_steps=True)]


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.parametrize("lam", [0.1, None])
def test_copies_and_saved_states_before_and_after_a_call(solver, lam):
    def build():
        norm = gi.L1(torch.linspace(0, 2, 24), learn_weights=True)
        return gi.Dantzig(norm, lam, learn_lam=True, solver=copy.deepcopy(solver))

    layer = build()
    for parameter in layer.parameters():
        parameter.data += 0.1
    keys = list(layer.state_dict())
    for _ in range(2):
        loaded = build()
        loaded.load_state_dict(layer.state_dict(), strict=True)
        copies = [
            loaded,
            copy.deepcopy(layer),
            pickle.loads(pickle.dumps(layer)),
            saved_and_loaded(layer),
        ]
        theta = layer(X, Y)
        theta.sum().backward()
        assert all(torch.equal(other(X, Y), theta) for other in copies)
        assert list(layer.state_dict()) == keys


@pytest.mark.parametrize("name", STRUCTURES)
def test_every_norm_survives_pickling_and_inference_mode(name):
    A, b, _ = STRUCTURES[name].problem()
    layer = gi.Penalized(STRUCTURES[name].make())
    expected = layer(A, b)
    with torch.inference_mode():
        assert_close(saved_and_loaded(layer)(A.clone(), b.clone()), expected)


def test_the_stored_format():
    """States that users have saved hold these keys, and must go on loading."""
    layer = gi.Dantzig(
        gi.GroupL2([[0, 1], [1, 2]], [1, 1], learn_weights=True),
        1.0,
        learn_lam=True,
        solver=gi.Unrolled(3, learn_steps=True),
    )
    state = {
        "norm.log_factor": torch.tensor([0.0, 1.0]),
        "norm.base_weights": torch.tensor([2.0, 3.0]),
        "norm.members": torch.tensor([0, 1, 1, 2]),
        "norm.labels": torch.tensor([0, 0, 1, 1]),
        "regularisation.log_factor": torch.tensor(-1.0),
        "regularisation.base": torch.tensor(0.5),
        "solver.log_step": torch.zeros(2),
        "solver.log_relaxation": torch.zeros(3),
    }
    layer.load_state_dict(state, strict=True)
    assert layer.lam.item() == pytest.approx(0.5 / torch.e)
    assert layer.norm.weights.tolist() == pytest.approx([2, 3 * torch.e])
    assert list(gi.Dictionary([[1.0]]).state_dict()) == ["atoms"]
    assert list(gi.SparsePlusLowRank(1.0).state_dict()) == ["gamma"]


def debias(solver=None):
    layer = gi.Debias(gi.L1(), 0.2, learn_lam=True, solver=solver)
    return layer, lambda layer: layer(X, Y, coords=[0]).stderr


def altest(solver=None):
    layer = gi.AltEst(gi.L1(), learn_gamma=True, rounds=2, solver=solver)
    return layer, lambda layer: layer(*POOLED)


def penalized(solver=None):
    return gi.Penalized(gi.L1(), 0.2, learn_lam=True, solver=solver), lambda layer: layer(X, Y)


@pytest.mark.parametrize("solver", SOLVERS[1:], ids=repr)
@pytest.mark.parametrize("build", [debias, altest])
def test_the_other_layers_are_copied_on_every_back_end(solver, build):
    (layer, call), (loaded, _) = build(copy.deepcopy(solver)), build(copy.deepcopy(solver))
    layer.regularisation.log_factor.data += 0.1
    expected = call(layer)
    expected.sum().backward()
    loaded.load_state_dict(layer.state_dict(), strict=True)
    for other in (loaded, copy.deepcopy(layer), saved_and_loaded(layer)):
        assert torch.equal(call(other), expected)


@pytest.mark.parametrize(
    ("build", "solver", "steps"),
    [
        (penalized, None, 200),
        (penalized, gi.Conic(), 40),
        (penalized, gi.Splitting(), 20),
        (debias, None, 10),
        (altest, None, 10),
    ],
)
def test_training_leaves_no_tensors_behind(build, solver, steps):
    def live_after(steps):
        for _ in range(steps):
            layer, call = build(solver)
            call(layer).sum().backward()
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    # The collector then passes over all that earlier tests have left.
    gc.freeze()
    try:
        assert live_after(3) >= live_after(steps)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_two_forward_passes_before_one_backward(solver):
    layer, y = gi.Dantzig(gi.L1(), 0.1, solver=solver), Y.clone().requires_grad_()
    apart = sum(torch.autograd.grad(layer(A, y).sum(), y)[0] for A in (X, X.flip(0)))
    (together,) = torch.autograd.grad(layer(X, y).sum() + layer(X.flip(0), y).sum(), y)
    assert_close(together, apart)


def test_conic_compiles_a_shape_once():
    conic._compile.cache_clear()
    for lam in (0.1, 0.2):
        gi.Dantzig(gi.L1(torch.full((24,), 10 * lam)), lam, solver=gi.Conic())(
            X, Y.expand(2, 2, -1)
        )
    assert conic._compile.cache_info().misses == 1


@pytest.mark.parametrize(
    ("norm", "design"),
    [(gi.L1(), torch.ones(2, 1_100_000)), (gi.Nuclear(), gi.Entries([0, 1], [0, 1], (100, 100)))],
)
def test_conic_refuses_what_is_too_large(norm, design):
    with pytest.raises(ValueError, match=r"too large for gi.Conic.*native"):
        gi.Dantzig(norm, 0.1, solver=gi.Conic())(design, torch.ones(2))


def test_a_fresh_process_survives_set_num_threads_and_loads_no_cvxpy():
    program = """
import sys, torch, torchgeo_inv as gi
torch.set_num_threads(2)
y = torch.randn(2, 200, generator=torch.Generator().manual_seed(0)).double()
X = torch.eye(200).double().expand(2, -1, -1) * 200**0.5
for solver in (None, gi.Unrolled(100), gi.Splitting()):
    theta = gi.Penalized(gi.L1(), 0.01, solver=solver)(X, y.requires_grad_())
    theta.sum().backward()
    print(torch.allclose(theta, torch.nn.functional.softshrink(y / 200**0.5, 0.01), atol=1e-6))
gi.fit(torch.eye(9), torch.arange(9.0))
print("cvxpy" not in sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert result.stdout.split() == ["True"] * 4, result.stderr
