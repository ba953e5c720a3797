"""`gi.Dantzig` beside cvxpylayers, forward and backward."""

from dataclasses import replace
from functools import partial

import torchgeo_inv as gi
from benchmarks.cases import NORMS, Case, Instance, low_rank, orthogonal, sparse
from benchmarks.generic_layer import Result, fastest
from benchmarks.measure import SEEDS, duration, header, row, timed

SPARSE = Case("l1", 200, sparse(500, 10))
NUCLEAR = Case("nuclear", 250, low_rank(20, 2))

# Name, problem, target ratio, and how many of the seeds the peer has time for.
STRUCTURES = [
    ("nuclear, n = 250, 20 × 20, rank 2", NUCLEAR, 30, 3),
    ("nuclear, n = 600, 30 × 30, rank 3", Case("nuclear", 600, low_rank(30, 3)), 100, 1),
    ("spectral, n = 320, 20 × 20", Case("spectral", 320, orthogonal(20)), 15, 3),
    ("signs, 240 × 300", Case("signs", 240, sparse(300, 300)), 20, 3),
    ("4 groups of 5, 200 × 500", Case("groups", 200, sparse(500, 4, 5)), 20, 3),
    ("k-support, k = 5, 10 non-zeros, 200 × 500", replace(SPARSE, kind="k-support"), 20, 3),
    ("completion, 60 × 60, rank 3, 40% seen", Case("completion", 1440, low_rank(60, 3)), 50, 1),
]


def ours(instances: list[Instance]) -> tuple[float, list[float]]:
    """Our mean seconds, and R(θ) for each instance's first response."""
    layer = gi.Dantzig(NORMS[instances[0].kind])
    runs = [timed(partial(instance.step, layer)) for instance in instances]
    sizes = [float(layer.norm(theta).flatten()[0]) for _, theta in runs]
    return sum(seconds for seconds, _ in runs) / len(runs), sizes


def _header(title: str) -> None:
    header(title, "case", "ours", "cvxpylayers", "R(θ) differs by", "ratio", "target")


def _row(name: str, seconds: float, peer: Result, target: int) -> None:
    over, difference = ("over ", "") if peer.difference is None else ("", f"{peer.difference:.0e}")
    theirs = f"{over}{duration(peer.seconds)} ({peer.route})"
    ratio = f"{over}{peer.seconds / seconds:,.0f}×"
    row(name, duration(seconds), theirs, difference, ratio, f"{target:,}×")


def _compare(name: str, case: Case, target: int, count: int = 3) -> Result:
    instances = [case.draw(seed) for seed in SEEDS[:count]]
    seconds, sizes = ours(instances)
    peer = fastest(instances, sizes)
    _row(name, seconds, peer, target)
    return peer


def sparse_rows() -> None:
    """The ℓ1 rows."""
    _header("ℓ1, forward + backward in X, y and λ")
    peer = _compare("200 × 500", SPARSE, 150)
    _compare("200 × 500, AR(0.9)", replace(SPARSE, correlation=0.9), 50)
    seconds, _ = ours([replace(SPARSE, responses=256).draw(seed) for seed in SEEDS])
    _row("256 responses on one 200 × 500 design, per item", seconds / 256, peer, 1000)


def structure_rows() -> None:
    """The other norms."""
    _header("Other norms, forward + backward in X, y and λ")
    for name, case, target, count in STRUCTURES:
        _compare(name, case, target, count)
    batch = replace(NUCLEAR, responses=64).draw(SEEDS[0])
    apart, _ = ours([replace(batch, y=batch.y[i], truth=batch.truth[i]) for i in range(0, 64, 8)])
    together = ours([batch])[0] / 64
    header(
        "64 nuclear problems on one design, per item", "batched", "one at a time", "ratio", "target"
    )
    row(duration(together), duration(apart), f"{apart / together:.1f}×", "2×")
