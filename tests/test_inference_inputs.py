"""Hard inputs, batches and the module's manners."""

import copy
import io
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

import torchgeo_inv as gi
from tests.problems import DESIGNS, sparse_problem
from torchgeo_inv.inference import progress


def both(inf):
    return np.array([np.asarray(inf.estimate), np.asarray(inf.stderr)])


def arrays(n=40, p=60, **options):
    return [v.numpy() for v in sparse_problem(n, p, **options)]


@pytest.mark.parametrize("n", [40, 200])
def test_duplicates_and_constants_get_no_finite_interval(n):
    X, y, _ = arrays(n)
    X[:, 1], X[:, 2], X[:, 3] = 5 - 3 * X[:, 0], 7.0, 0.0
    inf = gi.infer(X, y + X[:, 0])
    low, high = inf.conf_int(simultaneous=True)
    assert np.array_equal(np.flatnonzero(~inf.identified), range(4))
    assert (
        np.all(high[:4] == np.inf) and np.all(low[:4] == -np.inf) and np.all(inf.pvalues[:4] == 1)
    )
    assert np.isfinite([low[4:], high[4:]]).all() and np.all(inf.estimate[2:4] == 0)
    assert "θ[0]: it cannot be told apart from θ[1]" in inf.summary()
    assert "constant" in inf.reasons()["θ[2]"]
    assert inf.contrast({0: 1, 5: 1}).stderr == np.inf
    with pytest.raises(ValueError, match="not identified"):
        inf.wald([0, 5])


def test_least_squares_identifies_the_contrasts_of_a_full_set_of_dummies():
    level, y = np.arange(30) % 3, np.random.default_rng(0).standard_normal(30)
    inf = gi.infer(np.eye(3)[level], y)
    difference = inf.contrast([1, -1, 0])
    assert not inf.identified.any() and inf.intercept_stderr == np.inf
    assert_allclose(difference.estimate, y[level == 0].mean() - y[level == 1].mean())
    assert_allclose(difference.stderr, inf.sigma * np.sqrt(2 / 10))


def test_many_copies_of_a_true_column_count_once():
    X, y, theta = arrays()
    copies = np.repeat(X[:, [np.abs(theta).argmax()]], 60, 1)
    assert_allclose(gi.infer(np.c_[X, copies], y).sigma, gi.infer(X, y).sigma, rtol=0.2)


def test_completion_reports_what_it_cannot_identify():
    rng = np.random.default_rng(0)
    Y = np.outer(rng.normal(3, 1, 30), rng.normal(3, 1, 20)) + 0.1 * rng.standard_normal((30, 20))
    holed = Y.copy()
    holed[4], holed[1:, 7] = np.nan, np.nan
    inf = gi.infer(holed, norm=gi.Nuclear())
    assert np.array_equal(
        np.isinf(inf.stderr), (np.arange(30) == 4)[:, None] | (np.arange(20) == 7)
    )
    assert "observed too rarely" in inf.summary()
    apart = (np.arange(30) < 15)[:, None] != (np.arange(20) < 10)
    inf = gi.infer(np.where(apart, np.nan, Y), norm=gi.Nuclear())
    assert np.array_equal(np.isinf(inf.stderr), apart) and "links" in inf.summary()
    noise = gi.infer(rng.standard_normal((30, 20)), norm=gi.Nuclear())
    assert noise.rank == 0 and not noise.identified.any()


def test_a_noiseless_matrix_is_completed_exactly():
    rng = np.random.default_rng(0)
    Y = rng.standard_normal((30, 2)) @ rng.standard_normal((2, 30))
    inf = gi.infer(np.where(rng.random(Y.shape) < 0.6, Y, np.nan), norm=gi.Nuclear())
    assert inf.rank == 2
    assert_allclose(inf.estimate, Y, atol=1e-7)


@pytest.mark.parametrize("kind", DESIGNS)
@pytest.mark.parametrize("sigma", [0, 1e-4, 1])
def test_any_design_at_any_noise_level(kind, sigma):
    X, y, theta = arrays(60, 80, kind=kind, sigma=sigma)
    inf = gi.infer(X, y)
    known = inf.identified
    assert np.all(np.abs(inf.estimate - theta)[known] <= 5 * inf.stderr[known] + 1e-8)
    assert inf.sigma <= 3 * sigma + 1e-8 * y.std()


def test_no_room_for_the_noise_is_an_error():
    X, y, _ = sparse_problem(20, 50)
    with pytest.raises(ValueError, match="support as large as n = 20"):
        gi.Debias(gi.L1(), 1e-7)(X, y)
    with pytest.raises(ValueError, match=r"batch item \(1,\)"):
        gi.Debias(gi.L1())(X, y, [0.3, 1e-7])
    with pytest.raises(ValueError, match="more rows than columns"):
        gi.infer(X, y, method="least_squares")
    with pytest.raises(ValueError, match="no residual"):
        gi.infer(X[:1], y[:1])


class LargestArray(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.entries = max(self.entries, result.numel())
        return result


def test_three_coordinates_of_20000_make_no_square_array():
    X, y, theta = sparse_problem(100, 20_000)
    with LargestArray() as largest:
        low, high = gi.infer(X, y, coords=theta != 0).conf_int(0.001)
    assert largest.entries <= X.numel()
    assert ((low < theta[theta != 0]) & (theta[theta != 0] < high) & (high - low < 1)).all()


def test_a_design_too_large_to_read_is_refused():
    X = scipy.sparse.eye_array(20_000, 50_000)
    with pytest.raises(ValueError, match="takes at most"):
        gi.infer(X, np.ones(20_000))


def test_coords_scores_and_batches_agree_with_single_calls():
    problems = [sparse_problem(40, 60, kind="ar", seed=seed) for seed in range(2)]
    X, Y = torch.stack([v[0] for v in problems]), torch.stack([v[1] for v in problems])
    Y, layer = torch.stack([Y, 2 * Y, Y.flip(1)]), gi.Debias(gi.L1())
    batch, part = layer(X, Y), layer(X, Y, scores=layer.scores(X, [7, -1]))
    for i, j in np.ndindex(3, 2):
        single = layer(X[j], Y[i, j])
        assert_allclose(both(batch)[:, i, j], both(single), atol=1e-9)
        assert_allclose(both(part)[:, i, j], both(single)[:, [7, 59]], atol=1e-9)
    assert batch.summary(item=(2, 1)) == single.summary()
    assert_allclose(batch.wald([0, 1]).pvalue[2, 1], single.wald([0, 1]).pvalue)
    assert_allclose(
        *(inf.conf_int(simultaneous=True)[0].view(-1, 60)[-1] for inf in (batch, single))
    )
    with pytest.raises(ValueError, match="another X"):
        layer(X[1], Y[0, 0], scores=layer.scores(X[0]))


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_units_do_not_matter(factor):
    X, y, _ = arrays()
    units = 10 ** np.linspace(-6, 6, 60)
    for run in (gi.infer, gi.Debias(gi.L1())):
        assert_allclose(
            both(run(X * units, y * factor)) * units / factor, both(run(X, y)), atol=1e-8
        )
    assert_allclose(both(gi.infer(X + 100, y - 50)), both(gi.infer(X, y)), atol=1e-8)


def test_containers_and_operators_give_the_same_result():
    X, y, _ = arrays()
    X, y = X.round(), y.round()
    expected, frozen = both(gi.infer(X, y)), np.asfortranarray(X)
    frozen.flags.writeable = False
    for design, response in [
        (X.astype(int), y.astype(int)),
        (X.tolist(), y.tolist()),
        (frozen, y[:, None]),
        (X[::-1].copy()[::-1], y),
        (scipy.sparse.csr_array(X), y),
    ]:
        inf = gi.infer(design, response)
        assert isinstance(inf.estimate, np.ndarray)
        assert_allclose(both(inf), expected, atol=1e-8)
    single = gi.infer(X.astype(np.float32), y.astype(np.float32))
    assert single.stderr.dtype == single.conf_int()[0].dtype == single.pvalues.dtype == np.float32
    assert_allclose(both(single), expected, atol=1e-5)


def test_an_unpenalised_coordinate_is_not_shrunken():
    X, y, _ = sparse_problem(60, 90)
    weights = torch.ones(90).index_fill(0, torch.arange(10), 0)
    shift = torch.linspace(5, 50, 10, dtype=X.dtype)
    for lam in (None, 0.1):
        layer = gi.Debias(gi.L1(weights), lam)
        moved, inf = layer(X, y + X[:, :10] @ shift), layer(X, y)
        assert ((moved.estimate - inf.estimate)[:10] - shift).abs().max() < inf.stderr.mean()
        assert_allclose(moved.stderr, inf.stderr, rtol=0.1)


def test_the_module_copies_and_keeps_no_state():
    X, y, _ = sparse_problem(40, 60)
    layer, rng = gi.Debias(gi.L1(), 0.2, learn_lam=True), torch.get_rng_state()
    before = pickle.dumps(layer)
    inf = layer(X, y)
    expected = inf.conf_int(simultaneous=True)[0]
    saved, fresh = io.BytesIO(), gi.Debias(gi.L1(), 0.5, learn_lam=True)
    torch.save(layer.state_dict(), saved)
    fresh.load_state_dict(torch.load(io.BytesIO(saved.getvalue())), strict=True)
    assert len(pickle.dumps(layer)) == len(before) and torch.get_rng_state().equal(rng)
    for twin in (copy.deepcopy(layer), pickle.loads(before), fresh):
        assert twin(X, y).conf_int(simultaneous=True)[0].equal(expected)
    result = gi.infer(X.numpy(), y.numpy())
    assert pickle.loads(pickle.dumps(result)).summary() == result.summary()


def test_long_work_shows_a_bar(monkeypatch, capsys):
    X, y, _ = arrays(10, 1500)
    gi.infer(X, y, progress=False)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY", 0)
    gi.infer(X, y)
    assert "scores" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: gi.infer(X, y * np.nan), "y must be finite"),
        (lambda X, y: gi.infer(X, y, lam=-1), "lam must be at least 0"),
        (lambda X, y: gi.infer(X, y, method="lasso"), "method must be"),
        (lambda X, y: gi.infer(X, y, names=["a"]), "names must hold 60"),
        (lambda X, y: gi.infer(X, y, coords=[60]), "coords holds the position 60"),
        (lambda X, y: gi.infer(X, y, coords=["a"]), "coords holds 'a'"),
        (lambda X, y: gi.infer(X, y, coords=[]), "coords is empty"),
        (lambda X, y: gi.infer(X, y, coords=[1.0, 2.0]), "positions as integers"),
        (lambda X, y: gi.infer(X, y, coords=[True]), "mask must have shape"),
        (lambda X, y: gi.infer(X, y).conf_int(95), "alpha must lie"),
        (lambda X, y: gi.infer(X, y).contrast(np.zeros(60)), "non-zero weight"),
        (lambda X, y: gi.infer(X, y).contrast({0: 1}, [1, 2]), "null must be"),
        (lambda X, y: gi.infer(X, y).wald(), "more constraints"),
        (lambda X, y: gi.infer(X, y).adjusted_pvalues("fdr"), "method must be"),
        (lambda X, y: gi.infer(X, y, method=gi.Geometric(omega=np.eye(2))), "omega must have"),
        (lambda X, y: gi.Geometric(eta=-1), "eta must be"),
        (lambda X, y: gi.Debias(gi.L1())(X, np.stack([y, y])).summary(), "item must pick"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*arrays()[:2])
