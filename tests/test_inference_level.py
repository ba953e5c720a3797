"""Small simulations of the level. scripts/coverage has the full ones.

Each bound lies at least 3.5 standard errors from the level that long runs give, so that a correct
method would fail a test on fewer than 1 seed in 1,000.
"""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchgeo_inv as gi
from tests.problems import design, sparse_problem

pytestmark = pytest.mark.simulation


def covered(inference, truth, simultaneous=False):
    low, high = inference.conf_int(0.05, simultaneous=simultaneous, draws=500)
    return ((low <= truth) & (truth <= high)).double()


def responses(X, theta, draws, level=1.0):
    noise = torch.randn(draws, len(X), generator=torch.Generator().manual_seed(0), dtype=X.dtype)
    return X.flatten(1) @ theta.flatten() + level * noise


@pytest.mark.parametrize("kind", ["gaussian", "ar", "equicorrelated"])
def test_sparse_intervals_and_joint_tests(kind):
    X, _, theta = sparse_problem(150, 300, s=8, kind=kind)
    inf, support = gi.Debias(gi.L1())(X, responses(X, theta, 300)), theta.nonzero()[:, 0]
    hits = covered(inf, theta)
    assert 0.93 < hits.mean() < 0.975 and hits[:, support].mean() > 0.9
    assert (inf.adjusted_pvalues()[:, theta == 0] < 0.05).any(1).double().mean() < 0.1
    assert covered(inf, theta, simultaneous=True).amin(1).mean() > 0.89
    assert (inf.wald(support[:3], theta[support[:3]]).pvalue > 0.05).double().mean() > 0.87


def test_clear_signals_get_intervals_near_the_oracle_length():
    X, _, theta = sparse_problem(200, 500, s=20)
    low, high = gi.Debias(gi.L1())(X, responses(X, theta, 20)).conf_int()
    assert (high - low).mean() < 1.15 * 2 * 1.96 / np.sqrt(200 - 20)


@pytest.mark.parametrize("twins", [1, 9])
@pytest.mark.parametrize("rho", [0.99, 0.999])
def test_twins_widen_the_interval_and_are_not_called_significant(twins, rho):
    X, block = sparse_problem(120, 200)[0], slice(twins + 1)
    X[:, block] = rho**0.5 * X[:, -1:].roll(1, 0) + (1 - rho) ** 0.5 * X[:, block]
    theta = torch.zeros(200, dtype=X.dtype).index_fill(0, torch.tensor([0, 50, 60]), 1.0)
    inf = gi.Debias(gi.L1())(X, responses(X, theta, 400))
    assert covered(inf, theta)[:, block].mean() > 0.9
    assert inf.stderr[:, 0].mean() > 5 * inf.stderr[:, 50].mean()
    assert (inf.adjusted_pvalues()[:, 1 : twins + 1] < 0.05).double().mean() < 0.02
    total = inf.contrast(dict.fromkeys(range(twins + 1), 1))
    assert covered(total, 1).mean() > 0.88


def test_robust_errors_cover_where_plain_ones_do_not():
    X, _, theta = sparse_problem(200, 250, s=4)
    j = int(theta.abs().argmax())
    Y = responses(X, theta, 400, X[:, j].abs())
    plain, robust = (gi.Debias(gi.L1(), robust=on)(X, Y, coords=j) for on in (False, True))
    assert covered(plain, theta[j]).mean() < 0.85 < 0.89 < covered(robust, theta[j]).mean()


def structured(name, rng):
    sparse = np.r_[rng.choice([-1.0, 1.0], 6), np.zeros(94)]
    low_rank = np.outer(*rng.standard_normal((2, 10)))
    return {
        "rank": (gi.Nuclear(), low_rank),
        "orthogonal": (gi.Spectral(), np.linalg.qr(rng.standard_normal((10, 10)))[0]),
        "signs": (gi.LInf(), rng.choice([-1.0, 1.0], 100)),
        "groups": (gi.GroupL2(2), sparse),
        "k-support": (gi.KSupport(6), sparse),
        "both": (gi.SparsePlusLowRank(), low_rank + 3 * np.diag(sparse[3:13])),
        "permutation": (gi.Birkhoff(), rng.permutation(np.eye(10))),
        "dictionary": (
            gi.Dictionary(np.tri(100).T / np.sqrt(np.arange(100, 0, -1))[:, None]),
            np.repeat([0.0, 1, -1, 0], 25),
        ),
    }[name]


@pytest.mark.parametrize(
    "name",
    ["rank", "orthogonal", "signs", "groups", "k-support", "both", "permutation", "dictionary"],
)
def test_every_structure_is_covered_with_fewer_rows_than_unknowns(name):
    rng = np.random.default_rng(0)
    norm, theta = structured(name, rng)
    X, theta = torch.tensor(design("gaussian", 90, 100, rng)), torch.tensor(theta)
    inf = gi.Debias(norm)(X.view(90, *theta.shape), responses(X, theta, 8, 0.5))
    assert 0.88 < covered(inf, theta).mean() < 0.995


def test_completion_covers_under_uneven_sampling():
    rng = np.random.default_rng(0)
    truth = torch.tensor(rng.standard_normal((60, 2)) @ rng.standard_normal((2, 50)))
    X = gi.Entries(*(rng.random((60, 50)) < np.linspace(0.3, 0.8, 60)[:, None]).nonzero(), (60, 50))
    inf = gi.Debias(gi.Nuclear())(X, X(truth) + 0.5 * torch.tensor(rng.standard_normal((20, X.n))))
    assert (inf.rank == 2).all() and 0.93 < covered(inf, truth).mean() < 0.975


def test_the_support_is_covered_near_the_limit_of_recovery():
    # Long runs give 0.94, and 0.90 if the choice of freed columns is not counted as freedom.
    rng, theta = np.random.default_rng(0), torch.tensor((np.arange(500) < 40) * 1.0)
    X = torch.tensor(rng.standard_normal((80, 200, 500)))
    y = X @ theta + torch.tensor(rng.standard_normal((80, 200)))
    assert covered(gi.Debias(gi.L1())(X, y, coords=range(40)), 1).mean() > 0.92


@pytest.mark.parametrize("size", [0.4, 1.0])
def test_joint_procedures_hold_near_the_limit_of_recovery(size):
    # Long runs give 0.96, 0.98 and 0.94. With the scores' covariance alone: 0.91, 0.75 and 0.90.
    rng, theta = np.random.default_rng(0), torch.tensor((np.arange(100) < 12) * size)
    X = torch.tensor(rng.standard_normal((60, 1, 70, 100)))
    y = X @ theta + torch.tensor(rng.standard_normal((60, 10, 70)))
    inf = gi.Debias(gi.L1())(X, y, coords=range(12))
    assert 0.925 < (inf.wald(range(5), size).pvalue > 0.05).double().mean() < 0.995
    assert (inf.wald(null=size).pvalue > 0.05).double().mean() > 0.93
    assert covered(inf.contrast(np.ones(12)), 12 * size).mean() > 0.89
    assert (inf.wald(range(5)).pvalue < 0.05).double().mean() > 0.7


def test_twins_are_significant_together_though_neither_is_alone():
    X = sparse_problem(120, 200)[0]
    X[:, :2] = 0.999**0.5 * X[:, -1:].roll(1, 0) + 0.001**0.5 * X[:, :2]
    inf = gi.Debias(gi.L1())(X, responses(X, torch.eye(200).double()[0], 20))
    assert inf.wald([0, 1, 7]).pvalue.amax() < 1e-4 and inf.pvalues[:, 0].median() > 0.1


def test_forty_clear_signals_are_all_found():
    # A pilot that stays shrunken here makes the intervals three times as long.
    X, _, theta = sparse_problem(200, 500, s=40)
    stderr = gi.Debias(gi.L1())(X, responses(X, theta.sign(), 10)).stderr
    assert stderr.median() < 1.3 / np.sqrt(200 - 40)


@pytest.mark.parametrize("n", [3, 4, 5])
def test_a_handful_of_rows_gives_wide_intervals(n):
    rng, theta = np.random.default_rng(n), 3 * np.eye(30)[0]
    designs = rng.standard_normal((10, n, 30))
    ends = [gi.infer(X, X @ theta + rng.standard_normal(n)).conf_int() for X in designs]
    assert np.isfinite(ends).all()
    assert np.mean([(low < theta) & (theta < high) for low, high in ends]) > 0.9


def test_a_dense_signal_along_a_common_factor_is_covered():
    X, theta = sparse_problem(100, 250, kind="equicorrelated")[0], torch.ones(250).double()
    inf = gi.Debias(gi.L1())(X, responses(X, theta, 2))
    assert (inf.dof >= 20).all() and covered(inf, theta).mean() > 0.9


def test_completion_allows_for_factors_too_weak_to_find():
    # Long runs give 0.93, and 0.80 with no allowance.
    rng, shares = np.random.default_rng(0), []
    for _ in range(8):
        truth = rng.standard_normal((100, 40)) / np.arange(1, 41) @ rng.standard_normal((40, 100))
        Y = np.where(rng.random((100, 100)) < 0.4, rng.normal(truth, 0.5), np.nan)
        inf = gi.infer(torch.tensor(Y), norm=gi.Nuclear())
        shares.append(covered(inf, torch.tensor(truth)).mean())
    assert 0.88 < np.mean(shares) < 0.98


def test_a_thin_completion_covers_the_entries_of_least_leverage():
    # Long runs give 0.95, and 0.90 if the factors not found only scale the errors.
    rng, shares = np.random.default_rng(0), []
    for _ in range(16):
        truth = rng.standard_normal((100, 3)) @ rng.standard_normal((3, 100)) / 3**0.5
        Y = np.where(rng.random((100, 100)) < 0.085, rng.normal(truth, 0.5), np.nan)
        inf = gi.infer(torch.tensor(Y), norm=gi.Nuclear())
        shares.append(covered(inf, torch.tensor(truth))[inf.identified].mean())
    assert np.mean(shares) > 0.915


def test_noisy_rows_do_not_raise_a_robust_completions_rank():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((80, 2)) @ rng.standard_normal((2, 80))
    noisy = truth + np.linspace(0.1, 1, 80)[:, None] ** 2 * rng.standard_normal(truth.shape)
    inference = gi.infer(
        np.where(rng.random(truth.shape) < 0.5, noisy, np.nan), norm=gi.Nuclear(), robust=True
    )
    low, high = inference.conf_int()
    assert inference.rank == 2 and 0.92 < np.mean((low <= truth) & (truth <= high)) < 0.98


def test_neighbours_on_the_support_keep_a_joint_test_at_its_level():
    # Long runs give a mean statistic of 5.2, and 5.7 if their leaks stay in. Its error is 0.09.
    rng, theta = np.random.default_rng(0), torch.tensor((np.arange(300) < 5) * 1.0)
    X = torch.tensor(np.stack([design("ar", 200, 300, rng) for _ in range(10)]))[:, None]
    y = X @ theta + torch.tensor(rng.standard_normal((10, 150, 200)))
    inf = gi.Debias(gi.L1())(X, y, coords=range(5))
    assert 4.7 < inf.wald(null=1.0).statistic.mean() < 5.55
    assert_close(inf.wald([2], 1.0).pvalue, inf.contrast({2: 1}, 1.0).pvalues)


def test_a_dense_signal_on_nearly_as_many_factors_as_rows():
    # Long runs give 0.96, and 0.91 if the scores are those of a sparse pilot.
    rng, shares = np.random.default_rng(0), []
    for _ in range(8):
        X = rng.standard_normal((200, 110)) @ rng.standard_normal((110, 500)) / 110**0.5
        X = torch.tensor(X + 0.3 * rng.standard_normal(X.shape))
        theta = torch.tensor(0.2 * rng.standard_normal(500))
        Y = torch.cat(
            [responses(X, theta, 2), responses(X, 5.0 * (theta == theta.max()).double(), 1)]
        )
        inf = gi.Debias(gi.L1())(X, Y)
        shares.append(covered(inf, theta)[:2].mean())
    assert np.mean(shares) > 0.935
    for item in (0, 2):
        alone = gi.Debias(gi.L1())(X, Y[item])
        assert_close(alone.stderr, inf.stderr[item])
        assert_close(alone.wald(range(4)).statistic, inf.wald(range(4)).statistic[item])


def test_a_block_of_a_completion_can_be_tested_jointly():
    # Four entries of a matrix of rank 1 have only three degrees of freedom. Long runs give 0.96.
    rng = np.random.default_rng(0)
    truth = torch.tensor(np.outer(rng.normal(2, 0.5, 30), rng.normal(2, 0.5, 30)))
    X = gi.Entries(*(rng.random((30, 30)) < 0.5).nonzero(), (30, 30))
    inf = gi.Debias(gi.Nuclear())(X, X(truth) + torch.tensor(rng.standard_normal((40, X.n))))
    block, values = [0, 1, 30, 31], truth[:2, :2].flatten()
    assert (inf.wald(block, values).pvalue > 0.05).double().mean() > 0.8
    assert (inf.wald(block, values + 3).pvalue < 0.05).all()


@pytest.mark.parametrize("responses", [(), (3,)])
def test_a_wald_test_of_linked_contrasts_ignores_the_units_of_the_columns(responses):
    rng = np.random.default_rng(0)
    X, V = rng.standard_normal((100, 200)), np.zeros((2, 200, *responses))
    y = (X[:, :3].sum(1) + rng.standard_normal((*responses, 100))).T
    V[:, 0], V[0, 1], V[1, 2] = 1, -1, -1
    units = np.r_[1000.0, np.ones(199)]
    plain = gi.infer(X, y).wald(V)
    scaled = gi.infer(X * units, y).wald(V * units.reshape(-1, *[1] * len(responses)))
    assert scaled.statistic == pytest.approx(plain.statistic, rel=1e-3)


def test_wary_scores_are_kept_and_change_nothing():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100, 300))
    for j in range(1, 300):
        X[:, j] = 0.9 * X[:, j - 1] + 0.19**0.5 * X[:, j]
    y, layer = torch.tensor(X[:, ::10].sum(1) + rng.standard_normal(100)), gi.Debias(gi.L1())
    scores = layer.scores(X)
    with torch.inference_mode():
        layer(X, y, scores=scores)
    assert list(scores.spare) == ["adjusted"]
    again, fresh = (layer(X, y.requires_grad_(), scores=own).stderr for own in (scores, None))
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), y)[0] for v in (again, fresh)))


@pytest.mark.parametrize("pooled", [False, True])
def test_several_responses_with_a_dense_signal_on_many_factors(pooled):
    # Long runs give 0.96, and 0.91 if the scores are those of a sparse pilot.
    rng, shares = np.random.default_rng(0), []
    for _ in range(4):
        X = rng.standard_normal((200, 130)) @ rng.standard_normal((130, 500)) / 130**0.5
        X = torch.tensor(X + 0.3 * rng.standard_normal(X.shape))
        X = X.view(100, 2, 500) if pooled else X
        theta = torch.tensor(0.2 * rng.standard_normal(500 if pooled else (500, 2)))
        Y = X @ theta + torch.tensor(rng.standard_normal((len(X), 2)))
        shares.append(covered(gi.infer(X, Y), theta).mean())
    assert np.mean(shares) > 0.935
