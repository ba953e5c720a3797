"""Cones, widths and dimensions against cvxpy, closed forms and published values.

The draws are seeded. A comparison within four standard errors fails by chance once in 15,000.
"""

import math
from functools import cache

import cvxpy as cp
import numpy as np
import pytest
import torch
from problems import DATA, needs_data
from scipy import integrate, stats
from structures import STRUCTURES, ScaledL2

import torchgeo_inv as gi
from torchgeo_inv import geometry as geo
from torchgeo_inv.geometry.cone import TangentCone

REFERENCE = DATA / "ref" / "phase_transition_computed.csv"


def disguised(norm):
    """The same norm as a user would write it, so that no closed form applies."""

    class Own(gi.Norm):
        ndim = norm.ndim

        def forward(self, theta):
            return norm(theta)

        def dual(self, v):
            return norm.dual(v)

        def project(self, v, radius):
            return norm.project(v, radius)

    return Own()


@cache
def example(name):
    """A norm, and a θ on one of its low faces."""
    structure = STRUCTURES[name]
    norm, (X, y, lam) = structure.make(), structure.problem()
    return norm, gi.Dantzig(norm, 2 * lam)(X, y).detach()


def agrees(quantity, truth, slack=0.0):
    return abs(quantity.value - truth) <= 4 * quantity.stderr + (slack + 1e-6) * truth


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", STRUCTURES)
@torch.no_grad()
def test_projection_on_the_cone_is_cvxpys(name):
    norm, theta = example(name)
    g = np.random.default_rng(0).standard_normal((2, theta.numel()))
    offset = theta.flatten().numpy() - (0.25 if name == "birkhoff" else 0)
    point, z = cp.Parameter(theta.numel()), cp.Variable(theta.numel())
    # The polar cone holds the z with ⟨z, θ⟩ = R°(z)·R(θ).
    polar = [(1 - 1e-6) * float(norm(theta)) * STRUCTURES[name].dual(z) <= z @ offset]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(point - z)), polar)
    for point.value, ours in zip(g, TangentCone(norm, theta).project(torch.tensor(g)), strict=True):
        problem.solve(cp.CLARABEL)
        assert np.linalg.norm(point.value - z.value - ours.numpy()) < 0.02


def test_deep_hierarchy_against_cvxpy():
    # Every group holds the root, which makes the projection badly conditioned.
    groups = [[j] for j in range(63)]
    for group in groups:
        while group[-1]:
            group.append((group[-1] - 1) // 2)
    norm = gi.GroupL2(groups, [len(group) ** 0.5 for group in groups])
    g, theta = np.random.default_rng(0).standard_normal((2, 63))
    theta[7:] = 0
    z, t = cp.Variable(63), cp.Variable()
    polar = [cp.norm2(z[group]) <= t * len(group) ** 0.5 for group in groups]
    polar.append((1 - 1e-6) * t * float(norm(torch.tensor(theta))) <= z @ theta)
    truth = cp.Problem(cp.Minimize(cp.sum_squares(g - z)), polar).solve(cp.CLARABEL)
    ours = TangentCone(norm, theta).project(torch.tensor(g[None]), 1e-3)
    assert float(ours.square().sum()) == pytest.approx(truth, rel=5e-3)


def test_rounding_does_not_add_atoms():
    atoms = torch.cat([torch.eye(9), _TURN.float()])
    theta, norm = atoms[0] + atoms[12] / 3, gi.Dictionary(atoms)
    clean = atoms[0].double() + atoms[12].double() / 3
    sizes = [geo.statistical_dimension(norm, v, rtol=0.05).value for v in (theta, clean)]
    assert sizes[0] == pytest.approx(sizes[1]) and sizes[0] < 7


@needs_data
@pytest.mark.parametrize("method", ["simulate", "formula"])
def test_dimension_has_the_reference_values(method):
    for share, sparse, low_rank in np.loadtxt(REFERENCE, delimiter=",", skiprows=1):
        theta = geo.Sparse(round(share * 10_000), 10_000)
        size = geo.statistical_dimension(gi.L1(), theta, method=method)
        assert size.value / 10_000 == pytest.approx(sparse, rel=0.02)
        if method == "formula" or share in (0.02, 0.1, 0.4):
            theta = geo.LowRank(round(share * 100), (100, 100))
            size = geo.statistical_dimension(gi.Nuclear(), theta, method=method)
            assert size.value / 10_000 == pytest.approx(low_rank, rel=0.02)


@pytest.mark.parametrize(
    ("norm", "theta", "truth"),
    [
        (gi.LInf(), torch.ones(60), 30),
        (gi.LInf(), [1.0, -1.0, 1.0, 0.5, 0.0], 3.5),
        (gi.Spectral(), geo.LowRank(12, (12, 12)).example().float(), (3 * 144 - 12) / 4),
        (gi.Spectral(), torch.eye(5)[:3], 12),
        (gi.L1(), [1.0, -2.0, 3.0], 2.5),
        (gi.Nuclear(), torch.eye(4)[:3], 11.5),
        (gi.KSupport(4), geo.Sparse(2, 9), 8.5),
    ],
)
def test_exact_dimensions_agree_with_simulation(norm, theta, truth):
    known = geo.statistical_dimension(norm, theta)
    assert (known.kind, float(known)) == ("exact", truth)
    simulated = geo.statistical_dimension(disguised(norm), theta)
    assert simulated.kind == "estimate" and 0 < simulated.stderr <= 0.005 * simulated.value
    assert agrees(simulated, truth)


@pytest.mark.simulation
@pytest.mark.parametrize(("norm", "truth"), [(gi.LInf(), 15), (gi.L1(), 29.5)])
def test_standard_error_is_the_spread_over_seeds(norm, truth):
    sizes = [
        geo.statistical_dimension(norm, torch.ones(30), method="simulate", rtol=0.02, seed=seed)
        for seed in range(100)
    ]
    scores = np.array([(size.value - truth) / size.stderr for size in sizes])
    assert abs(scores.mean()) < 0.4 and 0.75 < scores.std() < 1.3


@pytest.mark.parametrize("norm", [gi.L1(np.linspace(0.5, 2, 400)), gi.GroupL2(4)])
def test_formula_is_a_close_upper_bound(norm):
    theta = geo.Sparse(80, 400)
    bound = geo.statistical_dimension(norm, theta, method="formula")
    size = geo.statistical_dimension(norm, theta, rtol=0.002)
    assert bound.kind == "upper bound"
    assert size.value - 4 * size.stderr < bound.value < 1.02 * size.value


def test_dimension_at_ten_thousand_entries_takes_few_proxes():
    counts = []

    class Counting(gi.L1):
        def project(self, v, radius):
            counts.append(len(v))
            return super().project(v, radius)

    size = geo.statistical_dimension(Counting(), geo.Sparse(3, 10_000))
    assert size.stderr <= 0.005 * size.value
    assert 20 * len(counts) < sum(counts) <= 2000


def test_k_support_cone_keeps_small_entries():
    # With k = 1 the norm is ℓ1, and without zeros its cone is a half-space.
    theta = np.r_[1.0, -1.0, np.full(10, 1e-7), np.zeros(12)]
    size, plain = (geo.statistical_dimension(norm, theta) for norm in (gi.KSupport(1), gi.L1()))
    assert agrees(size, plain.value)
    assert agrees(geo.statistical_dimension(gi.KSupport(2), theta[:12], method="simulate"), 11.5)


def test_cone_ignores_the_sizes_of_the_nonzeros():
    theta = np.r_[1e7, -1.0, 0.5, np.zeros(20), 1e-11]
    plain = geo.statistical_dimension(gi.L1(), np.r_[1, -1, 1, np.zeros(21)])
    for scale in (1e-200, 1.0, 1e200):
        assert geo.statistical_dimension(gi.L1(), scale * theta) == plain


@pytest.mark.parametrize("wrap", [lambda norm: norm, disguised])
@pytest.mark.parametrize(
    ("weights", "truth"),
    [
        # In the limit: a half-space of the support; a half-space; a quadrant times three lines.
        ([1, 1, 1] + [1e8] * 9, 2.5),
        ([1e8] + [1] * 11, 11.5),
        ([1, 1e-9, 1e-9, 1, 1e-9] + [1e9] * 7, 4),
    ],
)
def test_weights_far_apart_give_the_limiting_cone(weights, truth, wrap):
    size = geo.statistical_dimension(wrap(gi.L1(weights)), geo.Sparse(3, 12), rtol=0.02)
    assert agrees(size, truth)


@pytest.mark.parametrize(
    ("with_free", "without"),
    [
        (gi.L1([1] * 9 + [0] * 3), gi.L1()),
        (gi.GroupL2(3, [1, 1, 1, 0]), gi.GroupL2(3)),
        (
            gi.GroupL2([range(4), range(3, 7), range(6, 10), range(9, 12)], [1, 1, 1, 0]),
            gi.GroupL2([range(4), range(3, 7), range(6, 9)]),
        ),
    ],
)
def test_unpenalised_coordinates_each_add_one_dimension(with_free, without):
    theta = np.r_[1.0, 2.0, np.zeros(7), 5.0, 0.0, -1.0]
    full = geo.statistical_dimension(with_free, theta, rtol=0.01)
    part = geo.statistical_dimension(without, theta[:9], rtol=0.01)
    assert abs(full.value - part.value - 3) < 4 * math.hypot(full.stderr, part.stderr)
    only_free = geo.statistical_dimension(with_free, theta * (np.arange(12) >= 9))
    assert (only_free.kind, only_free.value) == ("exact", 3)
    assert agrees(geo.atom_width(with_free, 12), geo.atom_width(without, 9).value, 0.02)


def test_width_of_an_orthant():
    lengths = np.r_[0, stats.chi(np.arange(1, 21)).mean()]
    truth = stats.binom(20, 0.5).pmf(np.arange(21)) @ lengths
    assert agrees(geo.cone_width(gi.LInf(), torch.ones(20)), truth)


@pytest.mark.parametrize("name", STRUCTURES)
def test_widths_are_the_mean_dual_norm(name):
    norm, shape = STRUCTURES[name].make(), STRUCTURES[name].shape
    rng = np.random.default_rng(1)
    X, g = (torch.tensor(rng.standard_normal(size)) for size in [(9, *shape), (4000, *shape)])
    image = torch.tensordot(torch.tensor(rng.standard_normal((4000, 9))), X, 1) / 3
    for width, draws in [(geo.atom_width(norm, shape), g), (geo.design_width(norm, X), image)]:
        assert agrees(width, norm.dual(draws).mean().item(), 0.02)
    averaged = geo.design_width(norm, geo.GaussianDesign(2, shape))
    assert averaged.value == pytest.approx(geo.atom_width(norm, shape).value * math.pi**0.5 / 2)


def test_exact_atom_widths():
    # These atoms map (1, 2) to itself. Their width is their hull's perimeter over 2√(2π).
    width = geo.atom_width(gi.Dictionary([[3, 2], [-1, 0]]), 2)
    assert agrees(width, (math.sqrt(20) + math.sqrt(8)) / math.sqrt(2 * math.pi))
    assert float(geo.atom_width(gi.L1(), 2)) == pytest.approx(2 / math.sqrt(math.pi))
    assert float(geo.atom_width(gi.L1([1e-6]), 1)) == pytest.approx(1e6 * stats.chi(1).mean())
    assert float(geo.atom_width(gi.GroupL2(200), 200)) == pytest.approx(stats.chi(200).mean())


@pytest.mark.parametrize(
    ("norm", "theta"),
    [
        (gi.L1(), geo.Sparse(3, 30)),
        (gi.L1(), geo.Sparse(20, 30)),
        (gi.L1(np.linspace(0.5, 2, 30)), geo.Sparse(4, 30)),
        (gi.GroupL2(3, np.arange(1, 7), ndim=2), geo.Sparse(5, (6, 3))),
        (gi.Nuclear(), geo.LowRank(1, (4, 6))),
        (gi.Nuclear(), geo.LowRank(3, (5, 4))),
        (gi.LInf(), torch.ones(7)),
        (gi.Spectral(), torch.eye(3)),
        (gi.KSupport(3), geo.Sparse(2, 12)),
    ],
)
def test_exact_asphericity_is_what_a_search_finds(norm, theta):
    known, own = geo.asphericity(norm, theta), disguised(norm)
    assert known.kind == "exact"
    assert float(geo.asphericity(own, theta, side="lower")) == pytest.approx(known.value, rel=2e-3)
    assert float(geo.asphericity(own, theta)) >= known.value * (1 - 1e-12)


@pytest.mark.parametrize("name", STRUCTURES)
def test_asphericity_is_bracketed_and_meets_lemma_5(name):
    norm, theta = example(name)
    low, high = (geo.asphericity(norm, theta, side=side).value for side in ("lower", "upper"))
    width = geo.cone_width(norm, theta, rtol=0.05).value
    assert 0.85 * width / geo.atom_width(norm, theta.shape).value < low <= high * (1 + 1e-6)


def test_k_support_asphericity_does_not_grow_with_p():
    norm, theta = gi.KSupport(3), np.r_[3.0, 2.0, 1.0, 1.0, 1.0, np.zeros(995)]
    low, high = (geo.asphericity(norm, theta, side=side).value for side in ("lower", "upper"))
    assert low < high < 1.5 * low


def sparse_share(p, s):
    """P(Σ|gⱼ| over the p − s zeros ≤ √s·g), by convolution."""
    x = np.arange(0.005, 15, 0.01)
    mass = total = 0.02 * stats.norm.pdf(x)
    for _ in range(p - s - 1):
        total = np.convolve(total, mass)[: len(x)]
    return total @ stats.norm.sf((x + 0.005 * (p - s - 1)) / math.sqrt(s))


_TURN = torch.linalg.qr(torch.tensor(np.random.default_rng(2).standard_normal((9, 9)))).Q


@pytest.mark.parametrize(
    ("norm", "theta", "span", "share"),
    [
        (gi.L1(), [-2.0], 1, 1 / 2),
        (gi.L1(), [1.0, 0.0], 2, 1 / 4),
        (gi.L1(), [1.0, 0.0, 0.0], 3, math.asin(1 / 3) / math.pi),
        (gi.L1(), geo.Sparse(3, 36), 36, sparse_share(36, 3)),
        # A thin cone spans every dimension: this one's base has the volume (2e-5)³/3!.
        (gi.L1([1] + [1e5] * 3), geo.Sparse(1, 4), 4, 8e-15 / 6 / (2 * math.pi**2)),
        (gi.Spectral(), np.diag([1.0] + [0.5] * 7), 64, 1 / 2),
        (gi.L1([1, 1, 0, 0]), [1.0, 0.0, 3.0, 0.0], 4, 1 / 4),
        (gi.LInf(), torch.ones(500), 500, 2.0**-500),
        (disguised(gi.LInf()), torch.ones(12), 12, 2.0**-12),
        (ScaledL2(2.0), torch.ones(5), 5, 1 / 2),
        # A symmetric Gaussian 2 × 2 matrix is definite with this chance.
        (gi.Spectral(), torch.eye(2), 4, (2 - math.sqrt(2)) / 4),
        (gi.Dictionary(_TURN[:6]), _TURN[:2].sum(0), 6, sparse_share(6, 2)),
        (gi.Birkhoff(), torch.eye(2), 1, 1 / 2),
    ],
)
def test_volume_ratio_of_known_cones(norm, theta, span, share):
    assert agrees(geo.volume_ratio(norm, theta), math.sqrt(span) * share ** (1 / span), 1e-3)


@pytest.mark.parametrize("nested", [[], [[1, 2, 3], [3, 4]]])
def test_volume_ratio_of_a_circular_cone(nested):
    # The cone is |h₀| ≥ 20‖the rest‖. Groups inside another of the same weight change nothing.
    norm = gi.GroupL2([[0], range(1, 8), *nested], [1] + [20] * (1 + len(nested)))
    theta = geo.Sparse(1, 8)
    cap, whole = (
        integrate.quad(lambda a: math.sin(a) ** 6, 0, end)[0] for end in (math.atan(0.05), math.pi)
    )
    assert agrees(geo.volume_ratio(norm, theta), math.sqrt(8) * (cap / whole) ** (1 / 8), 2e-3)


@pytest.mark.parametrize(
    ("theta", "radius"), [([1.0], 1 / 2), ([1.0, 0.0], 0.5**0.5), ([1.0, 1.0], 1.0)]
)
def test_sudakov_of_a_ray_a_quadrant_and_a_half_plane(theta, radius):
    # The supremum is where one ball just fails to cover the cone.
    truth = radius * math.sqrt(math.log(2))
    low, high = (geo.sudakov(gi.L1(), theta, side=side) for side in ("lower", "upper"))
    assert (low.kind, high.kind) == ("lower bound", "upper bound")
    assert low.value == pytest.approx(truth, rel=1e-3) and truth < high.value


def test_sudakov_and_minimax_rate_of_a_large_orthant():
    norm, theta = gi.LInf(), torch.ones(400)
    best = max(e * math.sqrt(400 * math.log(0.5 / e)) for e in np.linspace(0.01, 0.49, 999))
    assert float(geo.sudakov(norm, theta)) == pytest.approx(best, rel=1e-4)
    rate = geo.minimax_rate(norm, theta, 3 * 20 * torch.eye(400), sigma=2.0)
    assert rate.kind == "lower bound" and rate.value == pytest.approx(4 * 100 / (400 * 9))


@pytest.mark.parametrize("name", ["rows", "hierarchy", "k-support", "birkhoff"])
def test_volume_ratio_meets_urysohn(name):
    norm, theta = example(name)
    width = geo.cone_width(norm, theta, rtol=0.01).value
    assert 0.5 * width < geo.volume_ratio(norm, theta).value < width
