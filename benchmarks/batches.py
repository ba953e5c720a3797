"""Batches, forward and backward, on a device and on two CPU threads."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import torchgeo_inv as gi
from benchmarks.cases import NORMS, Case, low_rank, orthogonal, sparse
from benchmarks.measure import SEEDS, duration, header, row, timed
from benchmarks.reproduce_altest import draw

_SPARSE = Case("l1", 200, sparse(500, 10))
_SINGLE = {
    "one sparse, 200 × 500": _SPARSE,
    "one sparse, 2000 × 10,000": Case("l1", 2000, sparse(10_000, 50)),
    "one of rank 3, 60 × 60, from 1,600 rows": Case("nuclear", 1600, low_rank(60, 3)),
}
_CASES = {
    "4,096 sparse, 200 × 500 (target on a GPU: 100 ms)": replace(_SPARSE, responses=4096),
    "256 of groups, 200 × 500": Case("groups", 200, sparse(500, 4, 5), responses=256),
    "256 of rank 2, 20 × 20": Case("nuclear", 250, low_rank(20, 2), responses=256),
    "32 of rank 2, 40 × 40": Case("nuclear", 800, low_rank(40, 2), responses=32),
    "256 orthogonal, 20 × 20": Case("spectral", 320, orthogonal(20), responses=256),
    "64 of signs, 240 × 300": Case("signs", 240, sparse(300, 300), responses=64),
}


class HostTraffic(TorchFunctionMode):
    """Counts torch's calls by name, to see which would wait for a GPU or copy from it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls[function.__name__] += 1
        return function(*args, **(kwargs or {}))

    @property
    def waits(self) -> int:
        """The calls that read a value, or a number of values, on the host."""
        reads = ("__bool__", "__int__", "__float__", "item", "tolist", "nonzero", "cpu")
        return sum(self.calls[name] for name in reads)


type Rows = Iterator[tuple[str, Callable[..., Tensor], list[Tensor]]]


def _dantzig(cases: dict[str, Case]) -> Rows:
    for name, case in cases.items():
        drawn = case.draw(SEEDS[0])
        yield f"`Dantzig`, {name}", gi.Dantzig(NORMS[case.kind]), [drawn.X, drawn.y, drawn.lam]


def _batches() -> Rows:
    yield from _dantzig(_CASES)
    drawn = replace(_SPARSE, responses=4096).draw(SEEDS[0])
    yield (
        "`Penalized`, 4,096 sparse, 200 × 500",
        gi.Penalized(gi.L1()),
        [drawn.X, drawn.y, drawn.lam],
    )
    drawn = replace(_SPARSE, responses=1024).draw(SEEDS[0])
    yield (
        "`Debias`, 1,024 sparse, 200 × 500",
        lambda X, y: gi.Debias(gi.L1())(X, y).stderr,
        [drawn.X, drawn.y],
    )
    data = zip(*(draw(60, 10, trial) for trial in range(32)), strict=True)
    yield (
        "`AltEst`, 32 data sets, m = 10, n = 60, p = 500",
        gi.AltEst(gi.L1()),
        [*map(torch.stack, data)],
    )


def _step(layer: Callable[..., Tensor], data: list[Tensor]) -> float:
    """Reading a gradient at the end waits for the device."""
    leaves = [value.detach().requires_grad_() for value in data]
    return float(torch.autograd.grad(layer(*leaves).square().sum(), leaves)[1].flatten()[0])


def rows(device: str | None) -> None:
    """All but `AltEst`'s items share one design."""
    torch.set_num_threads(2)
    _table("Batches", _batches(), device, "ratio (target 10×)")
    _table("Single problems", _dantzig(_SINGLE), device, "ratio")


def _table(title: str, cases: Rows, device: str | None, ratio: str) -> None:
    other = device not in (None, "cpu")
    card = torch.cuda.get_device_name(device) if str(device).startswith("cuda") else device
    more = (str(card), ratio) if other else ()
    header(
        f"{title}, forward + backward",
        "case",
        "waits for the host, forward",
        "2 CPU threads",
        *more,
    )
    for name, layer, data in cases:
        with HostTraffic() as traffic:
            layer(*data)
        seconds = timed(partial(_step, layer, data))[0]
        cells = [name, f"{traffic.waits:,}", duration(seconds)]
        if other:
            there = timed(partial(_step, layer, [value.to(device) for value in data]))[0]
            cells += [duration(there), f"{seconds / there:.1f}×"]
        row(*cells)
