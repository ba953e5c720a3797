"""Each norm's value, dual, projection and derivatives."""

import inspect

import cvxpy as cp
import numpy as np
import pytest
import torch
from structures import STRUCTURES, ScaledL2
from torch.autograd import gradcheck
from torch.testing import assert_close

import torchgeo_inv as gi
from torchgeo_inv import devices


def test_every_public_norm_has_an_example():
    public = {c for _, c in inspect.getmembers(gi, inspect.isclass) if issubclass(c, gi.Norm)}
    assert public - {gi.Norm} <= {type(structure.make()) for structure in STRUCTURES.values()}


@pytest.mark.parametrize("name", STRUCTURES)
def test_contract_and_agreement_with_cvxpy(name):
    structure = STRUCTURES[name]
    norm = structure.make().requires_grad_(False)
    gi.check_norm(norm, structure.shape)
    v = np.random.default_rng(0).standard_normal(structure.shape)
    if name == "birkhoff":
        v = v - v.mean(0) - v.mean(1, keepdims=True) + v.mean() + 0.25
    size, rules = structure.value(cp.Constant(v.ravel()))
    expected = cp.Problem(cp.Minimize(size), rules).solve(cp.CLARABEL)
    assert float(norm(torch.tensor(v))) == pytest.approx(expected, rel=1e-6)
    expected = structure.dual(cp.Constant(v.ravel())).value
    assert float(norm.dual(torch.tensor(v))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("method", "wrong", "claim"),
    [
        ("dual", lambda self, v: v.abs().amax(-1), "boundary|nearest"),
        ("forward", lambda self, theta: theta.norm(dim=-1), "nearest"),
        ("forward", lambda self, theta: theta.norm(), "each batch item"),
        ("project", lambda self, v, r: v * (r / self.dual(v))[..., None], "inside the ball"),
        ("project", lambda self, v, r: ScaledL2.project(self, v, r.detach()), "finite differences"),
    ],
)
def test_contract_catches_mistakes(method, wrong, claim):
    with pytest.raises(AssertionError, match=claim):
        gi.check_norm(type("Broken", (ScaledL2,), {method: wrong})(2.0), 6)


def matrices():
    rng = np.random.default_rng(0)
    Q = np.linalg.qr(rng.standard_normal((4, 4)))[0]
    return {
        "zero": np.zeros((3, 4)),
        "rank one": np.outer(rng.standard_normal(4), rng.standard_normal(3)),
        "orthogonal": Q,
        "tall orthogonal": Q[:, :2],
        "repeated and zero": Q @ np.diag([2.0, 2.0, 0, 0]) @ Q.T,
    }


@pytest.mark.parametrize("norm", [gi.Nuclear(), gi.Spectral()], ids=repr)
@pytest.mark.parametrize("name", matrices())
@pytest.mark.parametrize("radius", [0.3, 9.0])
@pytest.mark.usefixtures("route")
def test_spectral_maps_have_correct_gradients_at_ties_and_zeros(norm, name, radius):
    inputs = [
        torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (matrices()[name], radius)
    ]
    assert gradcheck(norm.prox, inputs)


@pytest.mark.parametrize("norm", [gi.Nuclear(), gi.Spectral()], ids=repr)
@pytest.mark.parametrize("name", matrices())
@pytest.mark.parametrize("solver", [None, gi.Unrolled(150)], ids=repr)
def test_solvers_have_the_prox_gradient_at_ties_and_zeros(norm, name, solver):
    v = torch.tensor(matrices()[name], requires_grad=True)
    size, lam = v.numel(), torch.tensor(0.3, dtype=torch.float64)
    X = size**0.5 * torch.eye(size, dtype=v.dtype).view(size, *v.shape)
    weights = torch.tensor(np.random.default_rng(1).standard_normal(v.shape))
    theta = gi.Penalized(norm, lam, solver=solver)(X, size**0.5 * v.flatten())
    found, expected = (
        torch.autograd.grad((t * weights).sum(), v) for t in (theta, norm.prox(v, lam))
    )
    assert_close(found, expected, atol=1e-4, rtol=0)
    theta = gi.Dantzig(norm, lam, solver=solver)(X, size**0.5 * v.flatten())
    assert torch.autograd.grad((theta * weights).sum(), v)[0].isfinite().all()


@pytest.mark.parametrize("norm", [gi.GroupL2(2), gi.KSupport(3), gi.LInf()], ids=repr)
def test_gradients_with_zero_groups_and_entries(norm):
    v = torch.tensor([0, 0, 3, -1, 0, 0.0], dtype=torch.float64, requires_grad=True)
    assert gradcheck(norm.project, [v, torch.tensor(0.7, dtype=v.dtype, requires_grad=True)])
    assert all(g.isfinite().all() for g in torch.autograd.grad(norm(v) + norm.dual(0 * v), v))


def test_k_support_projection_is_optimal_on_ties_and_wide_ranges():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        p = int(rng.integers(1, 60))
        norm = gi.KSupport(int(rng.integers(1, p + 1)))
        v = torch.tensor(rng.standard_normal(p) * np.exp(rng.standard_normal(p) * (seed % 3)))
        v = (3 * v).round() if seed % 4 == 0 else v
        radius = norm.dual(v) * rng.choice([1e-6, 0.1, 0.5, 0.999])
        inside = norm.project(v, radius)
        assert_close(norm.dual(inside), radius)
        assert_close(inside @ (v - inside), radius * norm(v - inside))


def test_k_support_runs_from_l1_to_l2():
    v = torch.tensor([3.0, -1.0, 0.5, 2.0])
    assert_close(gi.KSupport(1)(v), v.abs().sum())
    assert_close(gi.KSupport(4)(v), v.norm())


def test_what_no_atom_reaches_has_infinite_norm():
    norm = gi.Dictionary([[1.0, 1.0, 0.0]])
    assert norm(torch.tensor([[2.0, 2.0, 0.0], [2.0, 2.0, 1.0]])).tolist() == [2.0, np.inf]


@pytest.mark.parametrize(
    "norm", [gi.L1(), gi.GroupL2(3), gi.KSupport(1), gi.KSupport(4), gi.KSupport(12)], ids=repr
)
def test_closed_form_prox_jacobian_equals_finite_differences(norm):
    simple, steps = norm.lift(torch.Size([12])).norm, 1e-6 * torch.eye(12, dtype=torch.float64)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        v = torch.tensor(rng.standard_normal(12) * np.exp(rng.standard_normal(12) * (seed % 3)))
        radius = simple.dual(v) * rng.choice([0, 0.05, 0.4, 0.9, 1.1])
        numeric = (simple.prox(v + steps, radius) - simple.prox(v - steps, radius)) / 2e-6
        index = torch.tensor(rng.permutation(12))[None]
        exact = simple.prox_jacobian(v[index], simple.prox(v, radius)[index], index)
        assert_close(exact[0], numeric[index[0]][:, index[0]], atol=1e-6, rtol=0)


@pytest.fixture(params=["svd", "squares"])
def route(request, monkeypatch):
    """Both decompositions behind a prox, of which a tiny matrix would take only the first."""
    if request.param == "squares":
        monkeypatch.setattr(devices, "_TINY", -1)


@pytest.mark.usefixtures("route")
def test_the_nuclear_prox_of_no_matrices():
    with torch.no_grad():
        assert gi.Nuclear().prox(torch.zeros(0, 64, 64).double(), torch.tensor(0.1)).shape[0] == 0


@pytest.mark.usefixtures("route")
def test_the_nuclear_prox_moves_every_singular_value_from_a_step_of_zero():
    turn = torch.tensor(np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0])
    matrix = turn * turn.new_tensor([1, 1e-9, 1e-10]) @ turn.T
    step = turn.new_zeros((), requires_grad=True)
    gi.Nuclear().prox(matrix, step).trace().backward()
    assert float(step.grad) == pytest.approx(-3)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("scale", [1e-170, 1e160])
@pytest.mark.usefixtures("route")
def test_a_singular_value_prox_at_a_scale_whose_square_is_no_float(scale, grad):
    matrix = torch.tensor([[3.0, 0.0], [0.0, -0.5], [0.0, 0.0]], dtype=torch.float64)
    with torch.set_grad_enabled(grad):
        shrunk = gi.Nuclear().prox(scale * matrix, matrix.new_tensor(scale)) / scale
    assert shrunk.flatten().tolist() == pytest.approx([2, 0, 0, 0, 0, 0])
