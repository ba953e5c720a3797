"""The cost of the statistical dimension at 10,000 unknowns, in evaluations of the prox."""

from unittest.mock import patch

import torch

import torchgeo_inv as gi
from benchmarks.measure import duration, header, row, timed
from torchgeo_inv.geometry import LowRank, Sparse, statistical_dimension

P, SQUARE = 10_000, (100, 100)
BUDGET, BATCH = 2000, 32
CASES = {
    **{f"ℓ1, s = {s}": (gi.L1(), Sparse(s, P).example()) for s in (1, 2, 10, 100, 1000)},
    "signs": (gi.LInf(), torch.ones(P, dtype=torch.float64)),
    "1 group of 10": (gi.GroupL2(10), Sparse(10, P).example()),
    "k-support, k = 10, s = 50": (gi.KSupport(10), Sparse(50, P).example()),
    **{f"nuclear, rank {r}": (gi.Nuclear(), LowRank(r, SQUARE).example()) for r in (1, 10)},
    "orthogonal": (gi.Spectral(), torch.eye(100, dtype=torch.float64)),
}


def evaluations(norm: gi.Norm, theta: torch.Tensor) -> tuple[int, int]:
    """The points that one simulation projects, and the batches in which it does."""
    kind = type(norm.lift(theta.shape).norm)
    with patch.object(kind, "project", autospec=True, side_effect=kind.project) as project:
        statistical_dimension(norm, theta, method="simulate")
    return sum(len(call.args[1]) for call in project.call_args_list), project.call_count


@torch.no_grad()
def rows() -> None:
    """Simulate each case to a standard error of 0.5%, even where a closed form is known."""
    columns = ("δ(T)", "standard error", "prox evaluations", "batches", "time")
    header("Statistical dimension", "case", *columns, f"in proxes of {BATCH}", "target")
    for name, (norm, theta) in CASES.items():
        count, batches = evaluations(norm, theta)
        seconds, size = timed(
            lambda norm=norm, theta=theta: statistical_dimension(norm, theta, method="simulate")
        )
        v = torch.randn(BATCH, *theta.shape, dtype=torch.float64)
        step = norm.dual(v) / 2
        unit, _ = timed(lambda norm=norm, v=v, step=step: norm.prox(v, step), 0.3)
        met = count <= BUDGET and size.stderr <= 0.005 * size.value
        row(
            name,
            f"{size:.1f}",
            f"{size.stderr / size.value:.2%}",
            f"{count:,}",
            str(batches),
            duration(seconds),
            f"{seconds / unit:.0f}×",
            f"{BUDGET:,}" if met else f"{BUDGET:,}: missed",
        )
