"""One round of a search: each team of items is fitted on the columns that it shares."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.implicit import unrecorded
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.active.penalty import Penalty
from torchgeo_inv.solvers.active.working_set import WorkingSet, pieces

_MOST_COLUMNS = 2**14
"""The largest working set. Its few square arrays take 2 GiB each."""
_SHARING = 3
"""Items on one design share a working set if that is at most so many times their own."""
_ROUGH, _FINE = 5e-2, 1e-2


class Plan(NamedTuple):
    """How far a round goes.

    Attributes:
        effort: A factor on the gradient steps, which come first. At 0 there are none.
        patience: The most Newton steps.
        precision: What those are to reach. Without it, none are taken.
        slack: As for a `WorkingSet`, `(b, 1)`.
    """

    effort: int
    patience: int
    precision: float | None
    slack: Tensor | None


def require_columns(size: int) -> None:
    """Raise unless a working set of `size` columns can be held."""
    if size > _MOST_COLUMNS:
        raise ValueError(
            f"the solution needs more than {_MOST_COLUMNS} working columns, which is the limit: "
            "raise lam"
        )


def teams_for(program: Program, urgency: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The items of each team, `(d, r)`, and the columns that it works on, `(d, m)`."""
    count, p = urgency.shape
    require_columns(size)
    members = urgency.topk(size, sorted=False).indices.sort().values
    items, period = torch.arange(count, device=urgency.device), program.gram.period(count)
    if period < count:
        marks = torch.zeros_like(urgency, dtype=torch.bool).scatter_(1, members, True)
        marks = marks.view(-1, period, p).any(0)
        shared = int(marks.sum(1).amax())
        if shared <= min(_MOST_COLUMNS, min(_SHARING, (count // period) ** 0.5) * size):
            return items.view(-1, period).T, marks.byte().topk(
                shared, sorted=False
            ).indices.sort().values
    return items[:, None], members


def fit_round(
    program: Program,
    penalty: Penalty,
    theta: Tensor,
    level: Tensor,
    teams: tuple[Tensor, Tensor],
    plan: Plan,
) -> tuple[Tensor, Tensor, Tensor]:
    """θ at λ = `level` on the teams' columns, whether it is optimal there, and the Newton steps."""
    effort, patience, precision, slack = plan
    (count, p), m = theta.shape, teams[1].shape[1]
    result, steps = theta.new_zeros(count, p), torch.zeros_like(program.lam)
    solved = steps < 0
    for items, members in zip(pieces(teams[0], m), pieces(teams[1], m), strict=True):
        gram = program.gram if len(items) == count else program.gram.select(items[:, 0])
        block = gram.block(members)
        with unrecorded():
            members, items = members[:, None], items[:, :, None]
            own, places = penalty.on(members), members.add(items, alpha=p)
            scale = own.balance(block.diagonal(dim1=1, dim2=2)[:, None])
            work = WorkingSet(
                block.mul_(scale).mul_(scale.mT),
                program.b.take(places).mul_(scale),
                Penalty(level.take(items) * own.weights.mul_(scale), own.labels),
                program.gram.design.n,
                None if slack is None else slack.take(items) * own.weights,
            )
            fit, tol = theta.take(places).div_(scale), _ROUGH if precision is None else _FINE
            if effort:
                fit = work.approach(fit, effort * (4 + m // 4), tol / effort)
            if precision is not None:
                fit, optimal, taken = work.finish(fit, precision, patience)
                solved[items], steps[items] = optimal, taken
            result.view(-1)[places] = fit.mul_(scale)
    return result, solved, steps
