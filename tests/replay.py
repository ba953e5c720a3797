"""A pytest plugin that repeats each test's first call of the library on another device.

Run it with `scripts/test -p tests.replay`. It skips matrix-free, sharded and SciPy designs.
Values and gradients must be near the CPU's. The bound is loose, since a search can branch on
rounding.
"""

import copy
from dataclasses import replace
from functools import wraps

import numpy as np
import pytest
import scipy.sparse
import torch

import torchgeo_inv as gi
from torchgeo_inv.implicit import transforming

_ENTRIES = [
    (gi, "fit", ["coef"]),
    (gi, "infer", ["estimate", "stderr"]),
    (gi.Dantzig, "solve", ["theta"]),
    (gi.Penalized, "solve", ["theta"]),
    (gi.Debias, "forward", ["estimate", "stderr"]),
    (gi.AltEst, "solve", ["theta", "covariance"]),
    (gi.AltEst, "infer", ["estimate", "stderr"]),
]
_NEAR = 0.02


def pytest_addoption(parser):
    parser.addoption("--replay-on", default="cuda")


def _moved(value, device, leaves):
    """A copy on `device`. Those of its tensors that want a gradient join `leaves`."""
    match value:
        case np.ndarray() if type(value) is np.ndarray and value.dtype.kind in "fib":
            return torch.tensor(value.copy(), device=device)
        case torch.Tensor():
            leaf = value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
            leaves += [leaf] * leaf.requires_grad
            return leaf
        case torch.nn.Module():
            return copy.deepcopy(value).to(device)
        case gi.SharedDesign():
            return gi.SharedDesign(_moved(value.X, device, leaves))
        case gi.BlockDesign():
            return gi.BlockDesign([_moved(block, device, leaves) for block in value.given])
        case gi.Solution():
            return replace(value, **{k: v.detach().to(device) for k, v in vars(value).items()})
    return value


def _results(function, fields, args, kwargs, device):
    leaves = []
    args = [_moved(value, device, leaves) for value in args]
    result = function(*args, **{k: _moved(v, device, leaves) for k, v in kwargs.items()})
    values = [torch.as_tensor(getattr(result, field)) for field in fields]
    if leaves and values[0].requires_grad:
        loss = values[0].nan_to_num(0, 0, 0).square().sum()
        values += torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [value.detach().to_dense().double().cpu().nan_to_num(0, 0, 0) for value in values]


def _movable(value):
    return not (isinstance(value, gi.LinearMap | gi.Sharded) or scipy.sparse.issparse(value))


@pytest.fixture(autouse=True)
def _replayed(request):
    calls = []

    def noted(function, fields):
        @wraps(function)
        def call(*args, **kwargs):
            first = not (calls or transforming()) and all(map(_movable, args))
            calls.extend([None] * first)
            result = function(*args, **kwargs)
            if first:
                calls[0] = function, fields, args, kwargs
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name, fields in _ENTRIES:
            patch.setattr(owner, name, noted(getattr(owner, name), fields))
        yield
    if calls and calls[0]:
        there, here = (_results(*calls[0], d) for d in (request.config.option.replay_on, "cpu"))
        for found, expected in zip(there, here, strict=True):
            assert (found - expected).norm() <= _NEAR * expected.norm() + 1e-9 * here[0].norm()
