"""Every call follows its input's device.

Calls run with `meta` as the default device, so a tensor that is made without saying where cannot
meet the data, with or without a GPU. Values and gradients must equal those of a plain CPU call.
"""

import copy

import numpy as np
import pytest
import torch
from problems import pooled_problem, shared_problem, sparse_problem
from structures import LAYERS, STRUCTURES
from test_completion import sample
from torch.testing import assert_close

import torchgeo_inv as gi
from benchmarks.batches import HostTraffic
from torchgeo_inv import devices


def follows(device, module, call, *data, gradient=True):
    """`call(module, *data)` gives tensors on the inputs' device, equal to the CPU's."""

    def run(module, inputs):
        outputs = list(call(module, *inputs))
        if not gradient:
            return outputs
        sources = [*inputs, *module.parameters()]
        return outputs + list(torch.autograd.grad(outputs[0].square().sum(), sources))

    expected = run(module, [value.clone().requires_grad_(gradient) for value in data])
    moved = copy.deepcopy(module).to(device)
    inputs = [value.to(device, copy=True).requires_grad_(gradient) for value in data]
    with torch.device("meta"):
        found = run(moved, inputs)
    assert {value.device.type for value in found} == {device.type}
    assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


def solved(layer, X, y):
    solution = layer.solve(X, y)
    return solution.theta, solution.lam, solution.converged


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", STRUCTURES)
def test_every_norm(device, layer, name):
    X, y, lam = STRUCTURES[name].problem()
    model = layer(STRUCTURES[name].make(), lam, learn_lam=True)
    follows(device, model, solved, torch.stack([X, 2 * X]), y)
    if name != "own":
        follows(device, model, lambda m, X, y: [m.refit(X, y, m.solve(X, y))], X, y, gradient=False)


@pytest.mark.parametrize("solver", [None, gi.Conic(), gi.Splitting(), gi.Unrolled(9)], ids=repr)
def test_every_solver_with_free_coordinates_and_a_calibrated_lambda(device, solver):
    layer = gi.Dantzig(gi.L1([0.0] + [1.0] * 29), solver=solver)
    follows(device, layer, solved, *sparse_problem(25, 30)[:2])


@pytest.mark.parametrize("norm", [gi.L1(ndim=2), gi.Nuclear()], ids=repr)
@pytest.mark.parametrize(
    "form",
    [
        lambda X: X.to_sparse(),
        lambda X: gi.LinearMap(lambda t: t.flatten(1) @ X.flatten(1).T, None, 12, (4, 5)),
        lambda X: gi.Entries([0, 1, 2, 3] * 3, [0, 1, 2] * 4, (4, 5)),
    ],
)
def test_operators(device, norm, form):
    X, y, _ = STRUCTURES["nuclear"].problem()
    call = lambda layer, X, y: solved(layer, form(X), y * X[0, 0, 0])  # noqa: E731
    follows(device, gi.Penalized(norm, 0.01), call, X, y)


def test_a_large_support(device):
    follows(device, gi.Dantzig(gi.L1(), 0.01), solved, *sparse_problem(60, 120, 10)[:2])


def test_the_path(device):
    call = lambda layer, X, y: [layer.path(X, y, 0.05).at(0.1)]  # noqa: E731
    follows(device, gi.Dantzig(gi.L1()), call, *sparse_problem(20, 30)[:2], gradient=False)


def inferred(inference):
    pair = inference.contrast({0: 1, 1: -1})
    return (
        inference.conf_int(simultaneous=True, draws=100)[0],
        inference.adjusted_pvalues("bh"),
        pair.pvalues,
        inference.wald([0, 1]).pvalue,
    )


@pytest.mark.parametrize(
    ("layer", "p"),
    [
        (gi.Debias(gi.L1()), 50),
        (gi.Debias(gi.L1(), robust=True), 6),
        (gi.Debias(gi.GroupL2(5), 0.2, learn_lam=True), 50),
        (gi.Debias(gi.L1(), method="geometric"), 20),
    ],
)
def test_debias(device, layer, p):
    follows(device, layer, lambda m, X, y: inferred(m(X, y)), *sparse_problem(40, p)[:2])


@pytest.mark.parametrize("covariance", [None, gi.CLIME(), "plain", torch.eye(4)], ids=str)
def test_altest(device, covariance):
    layer = gi.AltEst(gi.L1(), covariance=covariance, rounds=2, learn_gamma=True)
    X, Y, _, _ = pooled_problem()
    follows(device, layer, solved, X, Y)
    follows(device, layer, lambda m, X, Y: solved(m, gi.BlockDesign(X.unbind(1)), Y), X, Y)


@pytest.mark.parametrize("door", ["fit", "infer"])
@pytest.mark.parametrize("model", ["one", "shared", "rows", "pooled", "completion"])
def test_front_doors(device, door, model):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.outer(torch.arange(1.0, 13), torch.arange(1.0, 11)).double()
    holes = (matrix + torch.randn(12, 10, generator=generator)).where(matrix % 7 != 1, torch.nan)
    data, norm = {
        "one": (sparse_problem(30, 40)[:2], gi.L1()),
        "shared": (shared_problem()[:2], gi.L1()),
        "rows": (shared_problem(p=45)[:2], gi.GroupL2(3, ndim=2)),
        "pooled": (pooled_problem(15, 2, 30)[:2], gi.L1()),
        "completion": ((holes,), gi.Nuclear()),
    }[model]

    def call(norm, *data):
        if door == "infer":
            return inferred(gi.infer(*data, norm=norm))
        fit = gi.fit(*data, norm=norm)
        return [fit.coef, fit.cv.errors]

    follows(device, norm, call, *data, gradient=False)


def _on_the_cpu(step):
    def stepped(*args):
        with torch.device("cpu"):
            return step(*args)

    return stepped


@pytest.mark.parametrize("cv", [3, gi.SURE()], ids=str)
def test_tune(device, cv, monkeypatch):
    # In torch 2.11, Adam makes its count of steps on the default device.
    monkeypatch.setattr(torch.optim.Adam, "step", _on_the_cpu(torch.optim.Adam.step))

    def call(layer, X, y):
        tuned = gi.tune(layer, X, y, cv, trials=3, steps=2)
        return [tuned.layer.norm.weights.detach(), tuned.layer(X, y).detach()]

    layer = gi.Penalized(gi.L1(torch.ones(20), learn_weights=True))
    follows(device, layer, call, *sparse_problem(24, 20)[:2], gradient=False)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["l1", "signs", "nuclear", "groups"])
def test_nothing_goes_to_the_host_and_a_batch_waits_no_more_than_one_item(layer, name):
    X, y, lam = STRUCTURES[name].problem()
    waits = []
    for count in (1, 32):
        with HostTraffic() as traffic:
            layer(STRUCTURES[name].make(), lam)(
                X, y.expand(count, -1).clone().requires_grad_()
            ).sum().backward()
        assert not {"cpu", "numpy", "__array__"} & set(traffic.calls)
        waits.append(traffic.waits)
    assert 0 < waits[1] <= 1.5 * waits[0]


def test_a_completion_with_weak_factors(device):
    X, y, _ = sample(np.random.default_rng(1), 0.35, 0.5, (30, 24), 2)
    follows(device, gi.Debias(gi.Nuclear()), lambda layer, y: [layer(X, y).estimate], y)


def test_groups_given_as_tensors_on_the_device(device):
    groups = [torch.tensor(group, device=device) for group in ([0, 1], [1, 2])]
    v = torch.tensor([3.0, 4.0, 0.0], device=device)
    assert float(gi.GroupL2(groups, [1.0, 1.0]).dual(v)) == 5


@pytest.mark.parametrize("name", STRUCTURES)
def test_deterministic_mode_repeats_every_bit(device, name, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    X, y, lam = (value.to(device) for value in STRUCTURES[name].problem())
    layer = gi.Dantzig(STRUCTURES[name].make(), lam).to(device)
    thetas = [layer(X, y.requires_grad_()) for _ in range(2)]
    slopes = [torch.autograd.grad(theta.square().sum(), y)[0] for theta in thetas]
    assert torch.equal(*thetas)
    assert torch.equal(*slopes)


@pytest.fixture
def gpu_routes(monkeypatch):
    """The routines of a GPU, on any device."""
    monkeypatch.setattr(devices, "_on_gpu", lambda tensor: True)


@pytest.mark.usefixtures("gpu_routes")
@pytest.mark.parametrize("scale", [1e-100, 1.0, 1e100])
def test_a_gpus_decompositions_find_a_known_spectrum(device, scale):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((rows, 40)))[0] for rows in (50, 40))
    spectra = [rng.random(40), np.arange(40) < 2, np.ones(40), np.logspace(0, -12, 40), [0] * 40]
    values = torch.tensor(np.sort(spectra), device=device)
    matrices = values.new_tensor(left) * values[:, None] @ values.new_tensor(right)
    with torch.no_grad():
        assert_close(gi.Nuclear()(scale * matrices) / scale, values.sum(1), rtol=1e-10, atol=0)
        assert_close(gi.Spectral()(scale * matrices.mT) / scale, values[:, -1], rtol=1e-10, atol=0)
    squares, vectors = devices.semidefinite_eigh(scale**2 * matrices.mT @ matrices)
    assert_close(squares / scale**2, values.square(), rtol=0, atol=1e-12)
    assert_close(
        matrices.mT @ matrices @ vectors, vectors * values[:, None] ** 2, rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("as_gpu", [False, True])
@pytest.mark.parametrize("level", [3e-3, 1e-4, 1e-6, 1e-9])
def test_a_threshold_far_below_the_top_singular_value(device, as_gpu, level, monkeypatch):
    monkeypatch.setattr(devices, "_on_gpu", lambda tensor: as_gpu)
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((rows, 40)))[0] for rows in (50, 40))
    gap = np.r_[1, 0.7, 2 * level * rng.random(38)]
    values = np.array([gap, np.geomspace(1, level / 10, 40), np.ones(40), np.zeros(40)])[:, None]
    matrices, shrunk, slope = (
        torch.tensor(left * v @ right, device=device)
        for v in (values, (values - level).clip(0), values * (values > level))
    )

    def prox(matrices):
        return gi.Nuclear().prox(matrices, matrices.new_tensor(level))

    with torch.no_grad():
        assert_close(prox(matrices), shrunk, rtol=0, atol=1e-12)
    found = torch.autograd.functional.vjp(prox, matrices, matrices)
    assert_close(found, (shrunk, slope), rtol=0, atol=1e-11)


@pytest.mark.parametrize("norm", [gi.Nuclear(), gi.Spectral()], ids=repr)
def test_a_batch_of_large_matrices_by_a_gpus_routines(device, norm, request):
    rng = np.random.default_rng(0)
    X = gi.Entries(*np.divmod(rng.choice(34 * 36, 900, replace=False), 36), (34, 36))
    y = X(torch.tensor(rng.standard_normal((2, 34, 2)) @ rng.standard_normal((2, 2, 36))))
    layer = gi.Penalized(norm, 0.2 * gi.Penalized(norm).lam_max(X, y).min())

    def run(y):
        theta = layer(X, y.requires_grad_())
        return theta, torch.autograd.grad(X(theta).square().sum(), y)[0]

    expected = run(y)
    request.getfixturevalue("gpu_routes")
    assert_close(run(y.detach().to(device)), expected, rtol=1e-3, atol=1e-3, check_device=False)
