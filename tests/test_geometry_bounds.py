"""The tuning rule, the bounds and the plans against what the layers really do."""

import math
import pickle
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats
from structures import STRUCTURES
from test_geometry import disguised, example

import torchgeo_inv as gi
from torchgeo_inv import geometry as geo
from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.programs import Problem

SIGNALS = {
    "sparse": (gi.L1(), geo.Sparse(5, 80).example()),
    "low rank": (gi.Nuclear(), geo.LowRank(1, (7, 7)).example()),
    "signs": (gi.LInf(), torch.ones(40, dtype=torch.float64)),
    "orthogonal": (gi.Spectral(), torch.eye(6, dtype=torch.float64)),
}


def normal(*size, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(size))


def errors(layer, theta, n, sigma, trials):
    X = normal(trials, n, *theta.shape, seed=n)
    y = X.flatten(2) @ theta.flatten() + sigma * normal(trials, n)
    return (layer(X, y) - theta).flatten(1).norm(dim=1)


def test_isometry_constants_of_a_plane_cone():
    X, angles = normal(5, 2), torch.linspace(0.75 * math.pi, 1.25 * math.pi, 10_001).double()
    stretch = (X @ torch.stack([angles.cos(), angles.sin()])).norm(dim=0) / math.sqrt(5)
    arguments = gi.L1(), [1.0, 0.0], X
    phi, psi = (
        geo.lower_isometry(*arguments, side="upper"),
        geo.upper_isometry(*arguments, side="lower"),
    )
    assert (phi.kind, psi.kind) == ("upper bound", "lower bound")
    assert (phi.value, psi.value) == pytest.approx([float(x) for x in stretch.aminmax()], rel=1e-3)
    proven = geo.upper_isometry(*arguments).value, geo.lower_isometry(*arguments).value
    assert proven == pytest.approx(np.linalg.svd(X.numpy())[1] / math.sqrt(5))


@pytest.mark.parametrize("name", ["sparse", "low rank"])
def test_lemma_4_brackets_what_a_search_finds(name):
    (norm, theta), n = SIGNALS[name], 75
    X, ahead = normal(n, *theta.shape), geo.GaussianDesign(n, theta.shape)
    phi, psi = geo.lower_isometry(norm, theta, ahead), geo.upper_isometry(norm, theta, ahead)
    assert (phi.kind, phi.probability) == ("lower bound", 0.99)
    assert 0 < phi.value < geo.lower_isometry(norm, theta, X, side="upper").value < 1
    assert 1 < geo.upper_isometry(norm, theta, X, side="lower").value < psi.value
    assert geo.lower_isometry(norm, theta, X[:8], side="upper").value < 0.02


@pytest.mark.parametrize("name", STRUCTURES)
@torch.no_grad()
def test_theorems_4_and_5_hold_at_the_least_lambda_that_meets_their_premise(name):
    (norm, theta), n = example(name), 100
    X, noise = normal(n, *theta.shape), 0.01 * normal(4, n, seed=1)
    flat = X.flatten(1)
    lam = norm.dual((noise @ flat).unflatten(1, theta.shape) / n)
    h = gi.Dantzig(norm, lam)(X, flat @ theta.flatten() + noise) - theta
    rest = flat.T @ flat / n - torch.eye(theta.numel())
    rows = torch.cat([rest, -rest]).unflatten(1, theta.shape)
    sizes = h.flatten(1).norm(dim=1), norm(h), (h.flatten(1) @ flat.T).norm(dim=1) / math.sqrt(n)
    for design in (X, geo.GaussianDesign(n, theta.shape)):
        unit = geo.error_bounds(norm, theta, design, 1.0)
        for size, bound in zip(sizes, (unit.l2, unit.atomic, unit.prediction), strict=True):
            assert bound.kind == "upper bound" and (size <= lam * bound.value).all()
            assert bound.value < math.inf
        bias = unit.bias(norm.dual(rows).max())
        assert ((h.flatten(1) @ rest).abs().amax(1) <= lam * bias.value).all()


def test_bounds_have_the_papers_form():
    X, theta = 3 * 10 * torch.eye(100), geo.Sparse(10, 100)
    bounds = geo.error_bounds(gi.L1(), theta, X, 0.5)
    values = [float(bounds), bounds.atomic.value, bounds.prediction.value, bounds.bias(0.1).value]
    assert values == pytest.approx([6 / 9, 36 / 9, 6 / 3, 3.6 / 9])
    assert float(geo.error_bounds(gi.L1(), theta, X[:5], 0.5, gamma=2, phi=0.5)) == 8
    ahead = geo.GaussianDesign(10_000, 100)
    first = geo.error_bounds(gi.L1(), theta, ahead, geo.tuning_rule(gi.L1(), ahead, 1.0)).l2
    assert (first.method, first.probability) == ("Theorem 1", pytest.approx(0.98))


def test_validity_ignores_the_units_of_the_design():
    X, theta = normal(400, 50), geo.Sparse(5, 50)
    ahead = geo.validity(gi.L1(), theta, geo.GaussianDesign(400, 50)).value
    assert geo.validity(gi.L1(), theta, X / 1000).value == pytest.approx(ahead, rel=0.05)


def test_validity_ignores_the_length_of_the_atoms():
    X = geo.GaussianDesign(10_000, 50)
    assert float(geo.validity(gi.LInf(), torch.ones(50), X)) == pytest.approx(50 / math.pi, 1e-3)
    plain, scaled = (geo.validity(gi.L1([w] * 50), geo.Sparse(5, 50), X) for w in (1, 7))
    assert plain.value == pytest.approx(scaled.value)


@pytest.mark.parametrize("name", STRUCTURES)
@torch.no_grad()
def test_rule_20_bounds_the_noise_and_serves_as_lambda(name):
    norm, shape, n = STRUCTURES[name].make(), STRUCTURES[name].shape, 30
    X, noise = normal(n, *shape), 2 * normal(2000, n, seed=1)
    quantile = norm.dual(torch.tensordot(noise, X, 1) / n).quantile(0.95)
    lam = geo.tuning_rule(norm, X, 2.0, probability=0.95)
    assert lam.kind == ("estimate" if name == "own" else "upper bound")
    assert quantile < lam.value < 2.2 * quantile
    layer = pickle.loads(pickle.dumps(gi.Dantzig(norm, geo.WidthRule(2.0, 0.95))))
    lams = layer.solve(torch.stack([X, 3 * X]), noise[0]).lam
    assert lams.tolist() == pytest.approx([lam.value, 3 * lam.value])
    # Before the design is drawn, Xᵀε is ‖ε‖ times a standard normal vector.
    sizes = noise.norm(dim=1) * norm.dual(normal(2000, *shape, seed=2)) / n
    ahead = geo.tuning_rule(norm, geo.GaussianDesign(n, shape), 2.0, probability=0.95)
    assert sizes.quantile(0.95) < ahead.value < 3 * sizes.quantile(0.95)


def test_rule_20_bounds_noise_of_a_known_covariance():
    X, colour = normal(40, 10), torch.tensor([[5.0, 0.0], [4.0, 3.0]]).double()
    problem = replace(Problem.checked(gi.L1(), X, torch.zeros(40)), colour=colour)
    noise = (normal(2000, 20, 2, seed=1) @ colour.T).flatten(1)
    quantile = (noise @ X / 40).abs().amax(1).quantile(0.95)
    assert quantile < geo.WidthRule(quantile=0.95)(problem) < 2.2 * quantile


def longest_image(norm, X):
    """sup‖Xa‖, from the rule at two values of δ."""
    lams = [geo.tuning_rule(norm, X, 1.0, probability=1 - math.exp(-d * d / 2)) for d in (1, 2)]
    return (lams[1].value - lams[0].value) * len(X) / math.sqrt(1 + 1 / 128)


def test_rule_20_finds_the_longest_image_of_an_atom():
    X, groups = normal(12, 6), [[0, 1, 2], [2, 3], [3, 4, 5]]
    weights = np.arange(1.0, 7.0)
    assert longest_image(gi.L1(weights), X) == pytest.approx(
        (X.norm(dim=0).numpy() / weights).max()
    )
    tops = [np.linalg.norm(X[:, g], 2) / w for g, w in zip(groups, [2, 1, 1.5], strict=True)]
    assert longest_image(gi.GroupL2(groups, [2, 1, 1.5]), X) == pytest.approx(max(tops))
    corners = (X @ torch.tensor(list(product([-1.0, 1.0], repeat=6))).double().T).norm(dim=0).max()
    assert longest_image(disguised(gi.LInf()), X) == pytest.approx(corners)
    assert corners <= longest_image(gi.LInf(), X)


def test_rule_20_in_the_front_door_and_under_autograd():
    X, y = normal(40, 10), normal(40, seed=1)
    fit = gi.fit(X, y, lam=geo.WidthRule(1.0), intercept=False, standardize=False)
    assert fit.lam == pytest.approx(geo.tuning_rule(gi.L1(), X, 1.0).value)
    for norm in (gi.L1(), gi.GroupL2(2), gi.LInf()):
        design = X.clone().requires_grad_()
        lam = gi.Penalized(norm, geo.WidthRule(1.0)).solve(design, y).lam
        # λ is homogeneous in X.
        assert (torch.autograd.grad(lam, design)[0] * X).sum().item() == pytest.approx(lam.item())


@pytest.mark.simulation
@pytest.mark.parametrize("name", SIGNALS)
def test_recovery_turns_at_the_planned_n(name):
    # 40 trials each: a right plan fails one of the three checks about once in 300.
    norm, theta = SIGNALS[name]
    layer = gi.Dantzig(norm, 0.0, tol=1e-5, strict=False)
    for chance, least, most in [(0.02, 0, 7), (0.5, 11, 33), (0.98, 36, 40)]:
        n = int(geo.plan_recovery(norm, theta, probability=chance))
        assert least <= (errors(layer, theta, n, 0.0, 40) < 1e-3 * theta.norm()).sum() <= most


def test_recovery_plan_of_signs_has_wendels_probability():
    for chance in (0.1, 0.5, 0.99):
        plan = geo.plan_recovery(gi.LInf(), torch.ones(400), probability=chance)
        assert abs(plan.value - 1 - stats.binom(399, 0.5).ppf(chance)) <= 1 + 3 * plan.stderr


def test_a_large_recovery_plan_is_precise_from_few_draws(monkeypatch):
    project, draws = TangentCone.project, []

    def counted(cone, g, tol):
        draws.append(len(g))
        return project(cone, g, tol)

    monkeypatch.setattr(TangentCone, "project", counted)
    plan = geo.plan_recovery(gi.LInf(), torch.ones(10_000))
    assert sum(draws) <= 128 and plan.stderr < 3
    assert abs(plan.value - 1 - stats.binom(9999, 0.5).ppf(0.95)) <= 1 + 3 * plan.stderr


@pytest.mark.simulation
@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize(
    ("program", "method", "error"), [("dantzig", "auto", 0.2), ("penalized", "formula", 0.1)]
)
def test_median_error_at_the_planned_n(name, program, method, error):
    norm, theta = SIGNALS[name]
    n = int(geo.plan_error(norm, theta, error, 0.1, program=program, method=method))
    layer = (gi.Dantzig if program == "dantzig" else gi.Penalized)(norm, gi.Calibrated(0.1))
    assert errors(layer, theta, n, 0.1, 60).median() == pytest.approx(error, rel=0.25)


@pytest.mark.parametrize(("error", "sigma"), [(0.2, 0.5), (1.0, 0.1)])
def test_standard_error_of_state_evolution_is_the_spread_over_seeds(error, sigma):
    arguments = gi.L1(), geo.Sparse(10, 60), error, sigma
    plans = [
        geo.plan_error(*arguments, program="penalized", method="formula", seed=seed)
        for seed in range(30)
    ]
    # Rounding up adds a variance of 1/12.
    stated = math.sqrt(np.mean([plan.stderr**2 for plan in plans]) + 1 / 12)
    assert 0.6 < np.std([plan.value for plan in plans]) / stated < 1.4


def test_plans_far_above_p_meet_least_squares():
    # With nothing penalised, the mean squared error is σ²p/(n − p − 1).
    norm = gi.L1(np.zeros(30))
    for method in ("simulate", "formula"):
        n = geo.plan_error(norm, np.ones(30), 1e-3, 1.0, program="penalized", method=method)
        assert n.value == pytest.approx(30e6, rel=0.2)


def test_error_factor_by_simulation():
    true = torch.tensor([[1.0, 0.8], [0.8, 1.0]]).double()
    theta, X = geo.Sparse(10, 50).example(), normal(40, 300, 2, 50)
    Y = X @ theta + normal(40, 300, 2, seed=1) @ torch.linalg.cholesky(true).T
    ratios = []
    for working in (torch.eye(2).double(), true, torch.tensor([[1.0, -0.3], [-0.3, 3.0]]).double()):
        white, factor = torch.linalg.cholesky(working).inverse(), geo.error_factor(working, true)
        layer = gi.Dantzig(gi.L1(), gi.Calibrated(factor.value * white.norm().item()))
        estimate = layer((white @ X).flatten(1, 2), (Y @ white.T).flatten(1))
        ratios.append((estimate - theta).norm(dim=1).mean().item() / factor.value)
    assert ratios[1:] == pytest.approx([ratios[0]] * 2, rel=0.07)
    blocks = torch.block_diag(*[true] * 5)
    plain = geo.error_factor(7 * np.eye(10), blocks).value
    assert geo.error_factor(blocks, blocks).value / plain == pytest.approx(0.6)


def test_a_large_plan_draws_nothing_and_errs_a_little_upwards():
    p = 2**17
    plan, exact = geo.plan_recovery(gi.LInf(), torch.ones(p)), p / 2 + 1.645 * p**0.5 / 2
    assert exact <= int(plan) <= 1.01 * exact and not plan.stderr
