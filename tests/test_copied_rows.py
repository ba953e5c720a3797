"""Rows that repeat in both X and y, as in a bootstrap resample."""

import numpy as np
import pytest
import torch

import torchgeo_inv as gi
from torchgeo_inv.calibration import estimate_sigma
from torchgeo_inv.front.tuning.criteria import Criterion
from torchgeo_inv.front.tuning.tasks import Tasks
from torchgeo_inv.programs import Problem


def draw(n, p):
    rng = np.random.default_rng(4)
    X = rng.standard_normal((n, p))
    return X, X[:, :3] @ [1, -2, 3.0] + rng.standard_normal(n), rng


def sigma(X, y):
    return estimate_sigma(Problem.checked(gi.L1(), X, y))


def least_squares_sigma(X, y):
    return (np.linalg.lstsq(X, y)[1][0] / (len(X) - X.shape[1])) ** 0.5


@pytest.mark.parametrize(
    ("p", "rows", "lam"),
    [(50, np.r_[:50, :5], "noise"), (100, np.r_[:50, :50], "noise"), (45, np.r_[:50, :50], 0.1)],
)
def test_copies_do_not_pass_for_rows_without_noise(p, rows, lam):
    X, y, _ = draw(50, p)
    assert gi.fit(X[rows], y[rows], lam=lam).sigma == pytest.approx(1, rel=0.35)


def test_each_resample_of_a_batch_has_the_sigma_of_its_distinct_rows():
    X, y, rng = draw(50, 60)
    resamples = np.r_[rng.integers(50, size=(2, 50)), [np.arange(50)]]
    alone = [float(sigma(X[rows], y[rows])) for rows in map(np.unique, resamples)]
    assert sigma(X[resamples], y[resamples]).tolist() == pytest.approx(alone, rel=1e-3)


def test_a_tall_resample_has_the_sigma_of_least_squares_on_its_distinct_rows():
    X, y, rng = draw(80, 10)
    rows = rng.integers(80, size=80)
    exact = least_squares_sigma(X[np.unique(rows)], y[np.unique(rows)])
    assert float(sigma(X[rows], y[rows])) == pytest.approx(exact)


def test_the_gradient_passes_through_a_resample():
    X, y = (torch.tensor(v, requires_grad=True) for v in draw(20, 4)[:2])
    rows = np.r_[:20, :15]
    found, exact = sigma(X[rows], y[rows]), (y - X @ X.pinverse() @ y).norm() / 16**0.5
    torch.testing.assert_close(*(torch.autograd.grad(v, (X, y)) for v in (found, exact)))


def test_replicates_that_agree_by_chance_all_count():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(400, 3)).astype(float)
    y = (X @ [1, -2, 3.0] + rng.standard_normal(400)).round()
    assert float(sigma(X, y)) == pytest.approx(least_squares_sigma(X, y), rel=0.02)


def test_a_few_cells_without_noise_are_fitted_exactly():
    X, theta = np.eye(4).repeat(10, 0), np.array([1, 2, 3, 4.0])
    fit = gi.fit(X, X @ theta, lam="noise", intercept=False)
    np.testing.assert_allclose(fit.coef, theta, atol=1e-5)


@pytest.mark.parametrize("lam", ["cv", "noise"])
def test_many_cells_whose_rounded_responses_agree_are_fitted_exactly(lam):
    X, y = np.eye(14)[:, 1:].repeat(5, 0), (np.arange(14.0) * 3 % 14).repeat(5)
    np.testing.assert_allclose(gi.fit(X, y, lam=lam).predict(X), y, atol=0.01)


def test_an_item_on_a_shared_design_decides_on_its_copies_alone():
    X, y, _ = draw(30, 40)
    X, Y = np.r_[X, X], np.tile(y, (2, 2))
    Y[1, -1] += 1
    assert float(sigma(X, Y)[0]) == pytest.approx(float(sigma(X[:30], y)), rel=1e-3)


def test_copies_beside_rows_of_zero_weight():
    X, y, _ = draw(80, 10)
    rows, weights = np.r_[:80, :60], np.r_[np.ones(60), np.zeros(20), np.ones(60)]
    fit = gi.fit(X[rows], y[rows], lam="noise", sample_weight=weights, intercept=False)
    assert fit.sigma == pytest.approx(least_squares_sigma(X[:60], y[:60]))


@pytest.mark.parametrize("p", [5, 30, 48, 80])
def test_intervals_are_those_without_the_copies(p):
    X, y, _ = draw(50, p)
    twice, once = gi.infer(np.r_[X, X], np.r_[y, y]), gi.infer(X, y)
    np.testing.assert_allclose(twice.conf_int(), once.conf_int())
    assert twice.sigma == pytest.approx(1, rel=0.35)


def test_replicates_of_a_rare_outcome_all_count():
    X, y = np.r_[20.0:60, 20:30][:, None], np.isin(np.arange(50), [15, 25, 31]) * 1.0
    assert gi.infer(X, y, intercept=False).sigma == pytest.approx(least_squares_sigma(X, y))


def test_a_few_rounded_replicates_with_little_noise_all_count():
    X = np.r_[1.0:31, 4:8][:, None]
    y = np.round(1.3 * X[:, 0])
    assert gi.infer(X, y, intercept=False).sigma == pytest.approx(least_squares_sigma(X, y))


def test_an_odd_function_on_a_symmetric_grid_keeps_both_halves():
    x = np.arange(-30, 31) / 10
    assert gi.infer(x[:, None], np.sin(x)).estimate[0] == pytest.approx(
        np.polyfit(x, np.sin(x), 1)[0]
    )


def test_vmap_takes_each_resample_without_its_own_copies():
    X, y, rng = draw(40, 4)
    X, y, layer = torch.tensor(X), torch.tensor(y), gi.Debias(gi.L1())
    resamples = rng.integers(40, size=(3, 40))

    def upper(X, y):
        return layer(X, y).conf_int()[1]

    def slope(X, y):
        return torch.func.grad(lambda y: upper(X, y)[0])(y) @ y

    alone = torch.stack([upper(X[rows], y[rows]) for rows in map(np.unique, resamples)])
    torch.testing.assert_close(torch.func.vmap(upper)(X[resamples], y[resamples]), alone)
    # An end is of degree 1 in y.
    torch.testing.assert_close(torch.func.vmap(slope)(X[resamples], y[resamples]), alone[:, 0])


def test_a_chance_copy_among_many_rows_counts_as_in_the_textbook():
    X, y, _ = draw(150, 4)
    X, y = np.r_[X, X[:1]], np.r_[y, y[:1]]
    assert gi.infer(X, y, intercept=False).sigma == pytest.approx(least_squares_sigma(X, y))


@pytest.mark.parametrize(("p", "designs", "scored"), [(4, 1, True), (50, 2, False), (50, 1, True)])
def test_a_layer_on_a_minibatch_drawn_with_replacement(p, designs, scored):
    generator = torch.Generator().manual_seed(0)
    X, y = (torch.randn(*s, generator=generator).double() for s in ((designs, 30, p), (2, 30)))
    X, y, layer = X.squeeze(0).requires_grad_(), y.requires_grad_(), gi.Debias(gi.L1())
    rows = np.r_[:30, 5:25]
    options = {"scores": layer.scores(X[..., rows, :], [1, 2])} if scored else {"coords": [1, 2]}
    found, exact = layer(X[..., rows, :], y[:, rows], **options), layer(X, y, coords=[1, 2])
    torch.testing.assert_close(found.conf_int(), exact.conf_int())
    torch.testing.assert_close(
        *(torch.autograd.grad(v.stderr.sum(), (X, y)) for v in (found, exact))
    )


@pytest.mark.parametrize("p", [3, 30])
@pytest.mark.parametrize("kind", ["shared", "blocks", "pooled", "layer", "stacked"])
def test_intervals_of_several_responses_are_those_without_the_copies(kind, p):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((25, 2, p))
    Y = X[..., 0] + rng.standard_normal((25, 2))

    def ends(rows):
        blocks = gi.BlockDesign([X[rows, 0], X[rows, 1]])
        infer, design = {
            "shared": (gi.infer, X[rows, 0]),
            "blocks": (gi.infer, blocks),
            "pooled": (gi.infer, X[rows]),
            "layer": (gi.AltEst(gi.L1(), rounds=2).infer, X[rows]),
            "stacked": (gi.Debias(gi.L1()), blocks),
        }[kind]
        found = infer(design, Y[rows])
        return np.r_[*(np.ravel(v) for v in (*found.conf_int(), found.intercept) if v is not None)]

    np.testing.assert_allclose(ends(np.r_[:25, 5:20]), ends(np.r_[:25]), atol=1e-6)


def test_least_squares_by_name_takes_every_row():
    X, y, _ = draw(50, 30)
    X, y = np.r_[X, X[:20]], np.r_[y, y[:20]]
    found = gi.infer(X, y, method="least_squares", intercept=False)
    assert found.sigma == pytest.approx(least_squares_sigma(X, y))


def test_several_responses_have_the_covariance_of_their_distinct_samples():
    X, y, rng = draw(40, 38)
    Y = np.c_[y, X[:, 5] + rng.standard_normal(40)]
    twice, once = gi.fit(np.r_[X, X], np.r_[Y, Y], lam="noise"), gi.fit(X, Y, lam="noise")
    np.testing.assert_allclose(twice.covariance, once.covariance)
    assert twice.sigma == pytest.approx(1, rel=0.35)


def shuffled(n, count=5):
    """A fold label for each of n rows, by the seeded shuffle."""
    labels = np.empty(n, dtype=int)
    for fold, part in enumerate(np.array_split(np.random.default_rng(0).permutation(n), count)):
        labels[part] = fold
    return labels


@pytest.mark.parametrize("m", [1, 2])
def test_copies_share_a_fold(m):
    X, y, rng = draw(20, 6)
    Y, rows = np.c_[y, rng.standard_normal(20)][:, :m], np.r_[:20, rng.integers(20, size=15)]
    found, exact = (gi.fit(X[rows], Y[rows], cv=cv).cv for cv in (5, shuffled(20)[rows]))
    np.testing.assert_allclose(found.errors, exact.errors)


def test_rows_of_zero_weight_do_not_part_the_copies():
    X, y, _ = draw(20, 6)
    rows, weights = np.r_[0, :20, :20], np.r_[0, np.ones(40)]
    X, y = X[rows], y[rows] + (weights == 0)
    found, exact = (gi.fit(X, y, sample_weight=weights, cv=cv).cv for cv in (5, shuffled(20)[rows]))
    np.testing.assert_allclose(found.errors, exact.errors)


@pytest.mark.parametrize("replicated", [False, True])
def test_ties_in_y_leave_the_folds_alone(replicated):
    X, y, _ = draw(40, 4)
    X, y = (X > 0) * 1.0 if replicated else X, (y > 0) * 1.0
    np.testing.assert_allclose(*(gi.fit(X, y, cv=cv).cv.errors for cv in (5, shuffled(40))))


@pytest.mark.parametrize("everywhere", [False, True])
def test_tuning_keeps_together_what_every_task_copies(everywhere):
    X, y, rng = draw(12, 4)
    rows = np.r_[:12, :12]
    Y = np.stack([y[rows], rng.standard_normal(24)[rows if everywhere else slice(None)]])
    labels = shuffled(12)[rows] if everywhere else shuffled(24)
    layer = gi.Penalized(gi.L1(), 0.1)
    tasks = Tasks.checked(layer, X[rows], Y)
    found, exact = (Criterion.of(layer, tasks, cv).loss() for cv in (None, labels))
    torch.testing.assert_close(found, exact)
