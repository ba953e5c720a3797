"""Batches, single problems and the front doors, on a device and on two CPU threads."""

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
type Step = Callable[[Callable[..., Tensor], list[Tensor]], float]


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


def _doors() -> Rows:
    wide, tall, matrix = (
        [drawn.X, drawn.y]
        for case in (
            Case("l1", 1000, sparse(4000, 50)),
            Case("l1", 50_000, sparse(1000, 50)),
            Case("nuclear", 800, low_rank(40, 2)),
        )
        if (drawn := case.draw(SEEDS[0]))
    )
    many = Case("l1", 500, sparse(1000, 10), responses=20).draw(SEEDS[0])
    seen = Case("completion", 27_000, low_rank(300, 5)).draw(SEEDS[0])
    holed = seen.X.adjoint(seen.y) / seen.X.adjoint(torch.ones_like(seen.y))
    nuclear, lasso = gi.Nuclear(), gi.Penalized(gi.L1())
    infer, tune = partial(gi.infer, progress=False), partial(gi.tune, lasso, progress=False)
    yield "`gi.fit`, 1000 × 4000", lambda X, y: gi.fit(X, y).coef, wide
    yield "`gi.infer`, the same", lambda X, y: infer(X, y).stderr, wide
    yield "`gi.tune`, the same", lambda X, y: tune(X, y).lam, wide
    yield "`gi.fit`, 50,000 × 1000", lambda X, y: gi.fit(X, y).coef, tall
    yield "`gi.infer`, the same", lambda X, y: infer(X, y).stderr, tall
    yield (
        "`gi.fit`, rank 2, 40 × 40, from 800 rows",
        lambda X, y: gi.fit(X, y, nuclear).coef,
        matrix,
    )
    yield "`gi.infer`, the same", lambda X, y: infer(X, y, nuclear).stderr, matrix
    yield "`gi.fit`, rank 5, 300 × 300, 30% seen", lambda M: gi.fit(M, norm=nuclear).coef, [holed]
    yield "`gi.infer`, the same", lambda M: infer(M, norm=nuclear).stderr, [holed]
    yield "`gi.fit`, 20 responses, 500 × 1000", lambda X, Y: gi.fit(X, Y).coef, [many.X, many.y.T]


def _call(door: Callable[..., Tensor], data: list[Tensor]) -> float:
    return float(torch.as_tensor(door(*data)).sum())


def _step(layer: Callable[..., Tensor], data: list[Tensor]) -> float:
    """Reading a gradient at the end waits for the device."""
    leaves = [value.detach().requires_grad_() for value in data]
    return float(torch.autograd.grad(layer(*leaves).square().sum(), leaves)[1].flatten()[0])


def rows(device: str | None) -> None:
    """All but `AltEst`'s items share one design."""
    torch.set_num_threads(2)
    _table("Batches, forward + backward", _batches(), _step, device, "ratio (target 10×)")
    _table("Single problems, forward + backward", _dantzig(_SINGLE), _step, device, "ratio")


def door_rows(device: str | None) -> None:
    """With their defaults, on data that is already on the device."""
    torch.set_num_threads(2)
    _table("Front doors", _doors(), _call, device, "ratio")


def _table(title: str, cases: Rows, step: Step, device: str | None, ratio: str) -> None:
    other = device not in (None, "cpu")
    card = torch.cuda.get_device_name(device) if str(device).startswith("cuda") else device
    more = (str(card), ratio) if other else ()
    header(title, "case", "waits for the host, forward", "2 CPU threads", *more)
    for name, layer, data in cases:
        with HostTraffic() as traffic:
            layer(*data)
        seconds = timed(partial(step, layer, data))[0]
        cells = [name, f"{traffic.waits:,}", duration(seconds)]
        if other:
            there = timed(partial(step, layer, [value.to(device) for value in data]))[0]
            cells += [duration(there), f"{seconds / there:.1f}×"]
        row(*cells)
