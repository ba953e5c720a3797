"""The forms that the geometry's arguments may take, and those that it refuses."""

import numpy as np
import pytest
import scipy.sparse
import torch
from structures import STRUCTURES
from test_geometry import disguised, example

import torchgeo_inv as gi
from torchgeo_inv import geometry as geo

L1, THETA, AHEAD = gi.L1(), [1.0, 0.0, 0.0, 0.0], geo.GaussianDesign(100, 4)
X = np.random.default_rng(0).standard_normal((30, 4))


def everything(norm, theta, X):
    return [
        geo.statistical_dimension(norm, theta, rtol=0.1),
        geo.atom_width(norm, np.shape(theta), rtol=0.1),
        geo.asphericity(norm, theta, side="lower"),
        geo.lower_isometry(norm, theta, X, side="upper"),
        geo.error_bounds(norm, theta, X, geo.tuning_rule(norm, X, 1.0)).l2,
        geo.validity(norm, theta, X),
        geo.minimax_rate(norm, theta, X, 1.0),
        geo.plan_recovery(norm, theta),
        geo.plan_error(norm, theta, 0.01, 0.1, program="penalized", method="formula"),
    ]


def test_any_form_of_the_data_gives_the_same_numbers():
    clean = [float(q) for q in everything(L1, torch.tensor(THETA).double(), torch.tensor(X))]
    tracked = [torch.tensor(v, dtype=torch.float32, requires_grad=True) for v in (THETA, X)]
    matrix = torch.tensor(X)
    free = gi.LinearMap(lambda v: v @ matrix.T, lambda r: r @ matrix, 30, (4,))
    forms = [
        ([1, 0, 0, 0], X.tolist()),
        tracked,
        (np.array(THETA, bool), scipy.sparse.csr_array(X)),
    ]
    for theta, design in [*forms, (THETA, free)]:
        assert [float(q) for q in everything(L1, theta, design)] == pytest.approx(clean, rel=1e-4)


@pytest.mark.parametrize("norm", [L1, disguised(L1), gi.GroupL2(2), gi.Dictionary(np.eye(4) + 0.1)])
def test_calls_repeat_and_leave_global_state_alone(norm):
    state = torch.get_rng_state()
    first = everything(norm, THETA, X)
    assert torch.equal(state, torch.get_rng_state())
    with torch.inference_mode():
        assert everything(norm, THETA, X) == first
    assert geo.statistical_dimension(norm, THETA, rtol=0.1, seed=1) != first[0]


def test_observed_entries_and_large_designs():
    rows, cols = np.divmod(np.r_[np.arange(12), 0, 0, 5], 4)
    entries, theta = gi.Entries(rows, cols, (3, 4)), geo.LowRank(1, (3, 4))
    assert float(geo.lower_isometry(gi.Nuclear(), theta, entries)) == pytest.approx(15**-0.5)
    assert float(geo.upper_isometry(gi.Nuclear(), theta, entries)) == pytest.approx(5**-0.5)
    large = np.random.default_rng(1).standard_normal((520, 600))
    top = geo.upper_isometry(L1, geo.Sparse(3, 600), large)
    assert top.value == pytest.approx(np.linalg.norm(large, 2) / 520**0.5)


@pytest.mark.parametrize("norm", [gi.Nuclear(), gi.GroupL2(2, ndim=2), gi.L1(ndim=2)])
def test_a_shared_design_is_its_kronecker_product(norm):
    theta = geo.Sparse(2, (4, 2))

    def results(design, **responses):
        lam = geo.tuning_rule(norm, design, 1.0, **responses)
        return [
            geo.design_width(norm, design, **responses).value,
            geo.error_bounds(norm, theta, design, lam).l2.value,
            geo.validity(norm, theta, design).value,
            geo.upper_isometry(norm, theta, design).value,
            geo.lower_isometry(norm, theta, design, side="upper").value,
        ]

    dense = results(np.kron(X, np.eye(2)).reshape(60, 4, 2))
    assert results(gi.SharedDesign(X), responses=2) == pytest.approx(dense)


def test_a_float32_module_as_the_design():
    linear = torch.nn.Linear(4, 30, bias=False)
    linear.weight.data = torch.tensor(X).float()
    lam = geo.tuning_rule(L1, gi.LinearMap(linear, None, 30, 4), 1.0)
    assert lam.value == pytest.approx(geo.tuning_rule(L1, X, 1.0).value, rel=1e-5)


@pytest.mark.parametrize("name", STRUCTURES)
def test_tensors_are_made_on_the_inputs_device(name):
    norm, theta = example(name)
    design = torch.tensor(np.random.default_rng(0).standard_normal((30, *theta.shape)))

    def results():
        lam = geo.tuning_rule(norm, design, 1.0)
        size = geo.statistical_dimension(norm, theta, method="simulate", rtol=0.5)
        return size, geo.error_bounds(norm, theta, design, lam), geo.validity(norm, theta, design)

    with torch.device("meta"):
        elsewhere = results()
    assert elsewhere == results()


def test_a_quantity_reads_as_a_number():
    size = geo.Quantity(327.84, "estimate", "Monte Carlo", 1.62)
    assert (float(size), int(size), f"{size:.1f}") == (327.84, 327, "327.8")
    assert f"{size}" == "327.8 ± 1.6 (estimate: Monte Carlo)"
    assert float(gi.Dantzig(L1, size).lam) == 327.84


REFUSALS = [
    (lambda: geo.cone_width(gi.L1, THETA), TypeError, "norm must be a Norm"),
    (lambda: geo.cone_width(L1, [1.0, np.nan]), ValueError, "theta must be finite"),
    (lambda: geo.cone_width(L1, [1j]), TypeError, "theta is complex"),
    (lambda: geo.cone_width(L1, np.eye(3)), ValueError, "theta must be one parameter"),
    (lambda: geo.cone_width(L1, []), ValueError, "not empty"),
    (lambda: geo.cone_width(L1, THETA, rtol=0), ValueError, "rtol"),
    (lambda: geo.cone_width(L1, THETA, seed=0.5), TypeError, "seed"),
    (lambda: geo.cone_width(gi.Birkhoff(), np.ones((3, 3))), ValueError, "sum to 1"),
    (lambda: geo.cone_width(gi.Dictionary(np.eye(4)[1:]), THETA), ValueError, "no combination"),
    (lambda: geo.statistical_dimension(L1, THETA, method="mc"), ValueError, "method must"),
    (
        lambda: geo.statistical_dimension(disguised(L1), THETA, method="formula"),
        ValueError,
        "knows none for Own",
    ),
    (lambda: geo.Sparse(5, 4), ValueError, "nonzeros=5"),
    (lambda: geo.LowRank(3, (2, 5)), ValueError, "rank=3"),
    (lambda: geo.LowRank(1, 5), ValueError, "that of a matrix"),
    (lambda: geo.GaussianDesign(0, 5), ValueError, "n must"),
    (lambda: geo.atom_width(gi.Nuclear(), 5), ValueError, "shape must have the norm's ndim=2"),
    (lambda: geo.design_width(L1, np.ones((2, 3, 4))), ValueError, "X must be one design"),
    (lambda: geo.design_width(gi.L1([0, 0, 1]), geo.GaussianDesign(2, 3)), ValueError, "use them"),
    (lambda: geo.design_width(gi.Nuclear(), gi.SharedDesign(X)), ValueError, "pass responses"),
    (lambda: geo.design_width(L1, X, responses=2), ValueError, "only for a SharedDesign"),
    (lambda: geo.asphericity(L1, np.zeros(4)), ValueError, r"R\(θ\) = 0"),
    (lambda: geo.asphericity(L1, THETA, side="both"), ValueError, "side must"),
    (lambda: geo.lower_isometry(L1, THETA, X[:, :3]), ValueError, "theta has shape"),
    (lambda: geo.lower_isometry(L1, THETA, AHEAD, side="upper"), ValueError, "a given X"),
    (lambda: geo.tuning_rule(L1, X, -1.0), ValueError, "sigma"),
    (lambda: geo.tuning_rule(L1, X, 1.0, probability=1), ValueError, "probability"),
    (lambda: geo.WidthRule(quantile=None), TypeError, "quantile"),
    (lambda: geo.error_bounds(L1, THETA, X[:3], 0.1), ValueError, "pass a GaussianDesign"),
    (lambda: geo.error_bounds(L1, THETA, X[:, [0, 0, 1, 2]], 0.1), ValueError, "dependent"),
    (lambda: geo.error_bounds(L1, THETA, geo.GaussianDesign(9, 4), 0.1), ValueError, "from n=2"),
    (lambda: geo.error_bounds(gi.L1([1, 1, 1, 0]), THETA, X, 0.1), ValueError, "unpenalised"),
    (lambda: geo.error_bounds(L1, THETA, X, [0.1, 0.2]), ValueError, "lam must be one number"),
    (
        lambda: geo.error_bounds(
            L1, THETA, X, 0.1, phi=geo.lower_isometry(L1, THETA, X, side="upper")
        ),
        ValueError,
        "phi must be exact or its lower bound",
    ),
    (lambda: geo.volume_ratio(L1, geo.Sparse(3, 37)), ValueError, "only up to 36"),
    (lambda: geo.sudakov(L1, geo.Sparse(3, 37)), ValueError, "only up to 36"),
    (lambda: geo.minimax_rate(L1, THETA, 0 * X, 1.0), ValueError, "X is zero"),
    (lambda: geo.plan_error(L1, THETA, 0.1, 0.0), ValueError, "plan_recovery"),
    (lambda: geo.plan_error(L1, THETA, 2.0, 1.0), ValueError, "needs no measurement"),
    (lambda: geo.plan_error(L1, THETA, 0.1, 1.0, method="formula"), ValueError, "'penalized'"),
    (lambda: geo.plan_error(L1, geo.Sparse(50, 50_000), 0.1, 1.0), ValueError, "any size"),
    (lambda: geo.error_factor(np.ones((2, 2)), np.eye(2)), ValueError, "working must be positive"),
    (lambda: geo.error_factor(np.eye(2), [[1, 2], [2, 1]]), ValueError, "true.*negative"),
    (lambda: geo.error_factor(np.eye(2), [[1, 0], [0.5, 1]]), ValueError, "true.*symmetric"),
    (lambda: geo.error_factor(np.eye(2), np.eye(3)), ValueError, "one shape"),
]


@pytest.mark.parametrize(("call", "error", "words"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusal_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()
