"""λ from the noise, the noise level, and degrees of freedom."""

import numpy as np
import pytest
import torch
from problems import sparse_problem
from scipy.stats import norm as normal
from structures import LAYERS, STRUCTURES
from torch.autograd import gradcheck

import torchgeo_inv as gi
from torchgeo_inv.calibration import degrees_of_freedom, estimate_sigma
from torchgeo_inv.programs import PenalizedProgram, Problem
from torchgeo_inv.solvers import solve


def test_quantile_has_its_closed_form_on_an_orthogonal_design():
    # The estimate has a standard error near 0.5%, so 2% fails by chance less than once in 1,000.
    rule = gi.Calibrated(sigma=2.0, quantile=0.9, draws=4000)
    lam = gi.Dantzig(gi.L1(), rule).solve(10 * torch.eye(100), torch.zeros(100)).lam
    assert float(lam) == pytest.approx(2 * normal.ppf((1 + 0.9**0.01) / 2) / 10, rel=0.02)


def test_the_mean_is_that_of_the_norm_in_use():
    # The mean of ‖g‖₁/√n is p·√(2/π)/√n; its estimate has a standard error of 0.7%.
    lam = gi.Dantzig(gi.LInf(), gi.Calibrated(1.0)).solve(10 * torch.eye(100), torch.zeros(100)).lam
    assert float(lam) == pytest.approx(10 * np.sqrt(2 / np.pi), rel=0.03)


@pytest.mark.parametrize(
    ("kind", "sigma"), [("gaussian", 1.0), ("ar", 1.0), ("equicorrelated", 0.01)]
)
def test_sigma_is_nearly_unbiased_with_a_strong_signal(kind, sigma):
    # One estimate spreads by 0.15σ, so the mean of 32 leaves ±0.12σ less than once in 1,000.
    X, _, theta = sparse_problem(120, 250, 8, kind)
    y = X @ theta + sigma * torch.tensor(np.random.default_rng(1).standard_normal((32, 120)))
    assert float(estimate_sigma(Problem.checked(gi.L1(), X, y)).mean()) == pytest.approx(
        sigma, rel=0.12
    )


def test_sigma_for_a_low_rank_signal():
    rng = np.random.default_rng(0)
    X, theta = rng.standard_normal((110, 12, 12)), np.outer(*rng.standard_normal((2, 12)))
    y = np.tensordot(X, theta) + 0.5 * rng.standard_normal((12, 110))
    assert float(estimate_sigma(Problem.checked(gi.Nuclear(), X, y)).mean()) == pytest.approx(
        0.5, rel=0.2
    )


def test_a_calibrated_layer_passes_gradcheck():
    X, y, _ = sparse_problem(20, 10)
    assert gradcheck(gi.Dantzig(gi.L1()), [X.requires_grad_(), y.requires_grad_()], fast_mode=True)


def test_back_ends_share_the_support_and_the_noise_estimate():
    X, y, _ = sparse_problem(40, 70, kind="ar")
    native, conic = (gi.fit(X, y, lam="noise", solver=solver) for solver in (None, gi.Conic()))
    assert native.sigma == conic.sigma and native.coef.any()
    assert torch.equal(native.coef != 0, conic.coef != 0)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", STRUCTURES)
def test_degrees_of_freedom_are_the_trace_of_the_jacobian(name, layer):
    X, y, lam = STRUCTURES[name].problem(n=24)
    model = layer(STRUCTURES[name].make(), lam)
    with torch.no_grad():
        steps = 1e-3 * torch.eye(24, dtype=y.dtype)
        ahead, behind = (model(X, y + h).flatten(1) @ X.flatten(1).T for h in (steps, -steps))
        jacobian = (ahead - behind) / 2e-3
    df = degrees_of_freedom(layer.program, Problem.checked(model.norm, X, y), model.solve(X, y))
    # Four standard errors of the 24 probes: a false alarm less than once in 10,000.
    allowed = 4 * (2 / 24) ** 0.5 * float(jacobian.norm())
    exact = name in ("l1", "weighted image", "signs", "dictionary", "birkhoff")
    assert float(df) == pytest.approx(float(jacobian.trace()), abs=0.05 if exact else allowed)


def quiet(norm, theta, sigmas):
    """Responses on one design of 90 rows, with noise of these sizes."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((90, *theta.shape))
    noise = np.outer(sigmas, rng.standard_normal(90))
    return norm, X, X.reshape(90, -1) @ theta.ravel() + noise


def test_a_rough_fit_far_below_the_top_has_the_freedom_of_the_exact_one():
    problem = Problem.checked(*quiet(gi.KSupport(3), np.r_[[1.0, -1] * 3, np.zeros(114)], [1e-3]))
    lam = 5e-5 * problem.lam_max()
    rough, exact = (solve(PenalizedProgram, problem, lam, tol=t, rough=True) for t in (1e-3, 1e-8))
    df, true = (degrees_of_freedom(PenalizedProgram, problem, v, True) for v in (rough, exact))
    assert float(df) == pytest.approx(float(true), abs=2)


def uneven_units():
    """14 rows for a 4 × 4 θ of rank 1, on columns whose units run from 0.01 to 100, with σ = 10."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((14, 16)) * rng.permutation(np.geomspace(0.01, 100, 16))
    y = X @ np.outer(*rng.standard_normal((2, 4))).ravel() + 10 * rng.standard_normal(14)
    return Problem.checked(gi.Nuclear(), X.reshape(14, 4, 4), y)


def test_weak_directions_count_in_the_freedom_of_each_item():
    problem = uneven_units()
    lams = problem.lam_max() * torch.tensor([0.1, 1e-8])
    both, alone = (
        degrees_of_freedom(PenalizedProgram, problem, solve(PenalizedProgram, problem, v), True)
        for v in (lams, lams[0])
    )
    assert float(both[0]) == pytest.approx(float(alone))
    # So low a λ interpolates.
    assert float(both[1]) == pytest.approx(14, abs=0.5)


def test_sigma_of_a_matrix_on_columns_of_uneven_units():
    assert 5 < float(estimate_sigma(uneven_units())) < 20


def test_a_quiet_response_leaves_the_sigma_of_another_item_alone():
    theta = np.outer(*np.random.default_rng(2).standard_normal((2, 11)))
    norm, X, Y = quiet(gi.Nuclear(), theta, [0.1, 1e-3])
    alone = [float(estimate_sigma(Problem.checked(norm, X, y))) for y in Y]
    assert estimate_sigma(Problem.checked(norm, X, Y)).tolist() == pytest.approx(alone, rel=5e-3)


def test_simulated_noise_is_unrelated_to_data_from_a_common_seed():
    # With one column, g = x would give a level of 1. Independent noise gives about 0.03.
    X = torch.randn(1024, 1, generator=torch.Generator().manual_seed(0))
    assert gi.Dantzig(gi.L1(), gi.Calibrated(1.0, draws=1)).solve(X, X[:, 0]).lam < 0.2


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["birkhoff", "rows", "k-support"])
def test_a_calibrated_lambda_does_not_depend_on_rounding(layer, name):
    # The search for σ starts at λ_max, whose last bit depends on the order of a sum.
    X, y, _ = STRUCTURES[name].problem()
    model = layer(STRUCTURES[name].make(), gi.Calibrated())
    orders = [np.random.default_rng(seed).permutation(X[0].numel()) for seed in range(8)]
    wobble = [
        1 + 2e-16 * torch.tensor(order % 3 - 1).view(X.shape[1:]).double() for order in orders
    ]
    lams = [float(model.solve(X * factor, y).lam) for factor in wobble]
    assert max(lams) == pytest.approx(min(lams), rel=1e-4)


def test_a_rough_unit_follows_lambda_down_in_float32_too():
    A = torch.eye(3)
    problem = Problem.checked(gi.L1(), gi.LinearMap(lambda v: v @ A, None, 3, 3), A[0])
    lam = 1e-4 * problem.lam_max()
    assert problem.program(PenalizedProgram, lam, rough=True).unit <= 4.01 * lam
