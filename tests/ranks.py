"""Run by `test_distributed` on two ranks. Each sets its results beside one process's own."""

import copy
import datetime
import os
import time

import pytest
import torch
from problems import pooled_problem, sparse_problem
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchgeo_inv as gi


def ends(inference):
    return torch.stack([*inference.conf_int(), inference.pvalues])


def sharded(rank, layer, n, p, read=lambda theta: theta, kind="gaussian", **options):
    """Values, and the gradient of the mean of two different losses, from uneven shards."""
    X, y, _ = sparse_problem(n, p, kind="gaussian" if kind == "factor" else kind)
    if kind == "factor":
        X[:, :4] = torch.eye(5)[torch.arange(n) % 5, :4]
    X = X.view(n, -1, 4) if layer.norm.ndim == 2 else X
    rows = slice(n // 3) if rank == 0 else slice(n // 3, None)
    whole = [X.requires_grad_(), y.requires_grad_()]
    own = [value.detach()[rows].requires_grad_() for value in whole]
    expected = read(layer(*whole, **options))
    found = read(layer(gi.Sharded(own[0], ndim=layer.norm.ndim), own[1], **options))
    assert_close(found, expected, atol=2e-5, rtol=1e-4)
    losses = (lambda v: v.square().sum(), lambda v: v.sin().sum())
    by_X, by_y, *rest = torch.autograd.grad(
        (losses[0](expected) + losses[1](expected)) / 2, [*whole, *layer.parameters()]
    )
    grads = torch.autograd.grad(losses[rank](found), [*own, *layer.parameters()])
    assert_close(list(grads), [by_X[rows], by_y[rows], *rest], atol=2e-4, rtol=1e-3)


def front_doors(rank):
    for n, p in ((30, 40), (40, 5)):
        X, y, _ = sparse_problem(n, p)
        own, options = (
            (gi.Sharded((X + 1e7).chunk(2)[rank]), y.chunk(2)[rank]),
            {"lam": 0.2} if p > n else {},
        )
        assert_close(ends(gi.infer(*own, **options)), ends(gi.infer(X + 1e7, y, **options)))
        assert_close(gi.fit(*own, lam="noise").coef, gi.fit(X + 1e7, y, lam="noise").coef)


def faults_are_raised_on_every_rank(rank):
    X, y, _ = sparse_problem(10, 12)
    layer = gi.Dantzig(gi.L1(), 0.1)
    with pytest.raises(ValueError, match="on rank 1: X must be finite"):
        layer(gi.Sharded(X / (1 - rank)), y)
    with pytest.raises(ValueError, match="on rank 1: X has 10 rows"):
        layer(gi.Sharded(X), y[rank:])
    with pytest.raises(ValueError, match=r"rank 1 has Dense rows, θ of shape \(11,\)"):
        layer(gi.Sharded(X[:, rank:]), y)
    with pytest.raises(ValueError, match="lam must be the same on every rank"):
        layer(gi.Sharded(X), y, 0.1 + rank)
    with pytest.raises(ValueError, match="reads it whole"):
        gi.Dantzig(gi.L1(), 0.1, solver=gi.Conic())(gi.Sharded(X), y)


class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.scale = layer, torch.nn.Parameter(torch.ones(20, dtype=torch.float64))

    def forward(self, X, y):
        result = self.layer(X * self.scale, y)
        return (ends(result) if isinstance(result, gi.Inference) else result).square().sum()


def data_parallel(rank, layer, data):
    """Two steps on one item for each rank equal two steps on both items."""
    alone = Model(layer)
    shared = DistributedDataParallel(copy.deepcopy(alone))
    steps = {
        alone: lambda: (alone(*data(0)) + alone(*data(1))) / 2,
        shared: lambda: shared(*data(rank)),
    }
    for model, loss in steps.items():
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            optimiser.zero_grad()
            loss().backward()
            optimiser.step()
    assert_close(shared.module.state_dict(), alone.state_dict())
    assert (alone.scale != 1).any() and alone.layer.regularisation.log_factor != 0


def main(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    free = gi.L1(torch.arange(40.0).clamp(max=1).double(), learn_weights=True)
    sharded(rank, gi.Dantzig(free, 0.2, learn_lam=True), 30, 40)
    sharded(rank, gi.Dantzig(gi.L1()), 30, 40)
    sharded(rank, gi.Dantzig(gi.Nuclear(), 0.2, learn_lam=True, tol=1e-8), 30, 12)
    sharded(rank, gi.Penalized(gi.GroupL2(4), 0.3, tol=1e-8), 15, 20)
    sharded(rank, gi.Dantzig(gi.LInf(), 0.3), 15, 20)
    sharded(rank, gi.Debias(gi.L1(), 0.2, learn_lam=True), 30, 40, ends, "ar", coords=[0, 5])
    sharded(rank, gi.Debias(gi.L1(), program="penalized"), 30, 40, ends, "factor")
    sharded(rank, gi.Debias(gi.L1(), robust=True), 30, 6, ends)
    front_doors(rank)
    faults_are_raised_on_every_rank(rank)
    for kind in (gi.Dantzig, gi.Penalized, gi.Debias):
        layer = kind(gi.L1(), 0.3, learn_lam=True)
        data_parallel(rank, layer, lambda seed: sparse_problem(15, 20, seed=seed)[:2])
    layer = gi.AltEst(gi.L1(), rounds=2, learn_gamma=True)
    data_parallel(rank, layer, lambda seed: pooled_problem(seed=seed)[:2])
    # Gloo's threads can outlive DistributedDataParallel and abort the interpreter's shutdown, so
    # the ranks leave without one, once neither is in a collective.
    store.with_name(f"done{rank}").touch()
    while not store.with_name(f"done{1 - rank}").exists():
        time.sleep(0.05)
    os._exit(0)
