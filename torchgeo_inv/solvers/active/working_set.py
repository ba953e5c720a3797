"""A penalised program cut down to a few columns, and its solution there."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.operators import identity, principal
from torchgeo_inv.solvers.active.penalty import Penalty
from torchgeo_inv.solvers.factors import cholesky_solve

_BOLD_STEPS, _CHECK_EVERY = 8, 8
_FINISHING_STEPS = 200
_DAMPING, _NEAR = 0.04, 1e-3
_TEAMS, _SAMPLE, _DISTINCT = 4, 48, 0.022
"""The teams and columns that show smoothness, and how far a distinct one stands out of a span."""
_SINGULAR = 2e-3
"""A column that stands out less than this does so mostly by the ridge."""
_UNGATHERED = 112**2
"""Up to so many entries of G, masking the columns off the support is quicker than gathering."""


def pieces(items: Tensor, size: int) -> tuple[Tensor, ...]:
    """`items` in parts whose square arrays of side `size` fit a CPU's cache, or a GPU."""
    most = max(1, room(2**21, items) // size**2)
    return (items,) if len(items) <= most else items.split(most)


class WorkingSet(NamedTuple):
    """min ½θᵀGθ − bᵀθ + penalty(θ) on m columns, for d teams of r items that share their G.

    Attributes:
        gram: `(d, m, m)`, with a mean diagonal of 1 in each group.
        b: `(d, r, m)`.
        penalty: With weights `(d, r, m)` that include λ.
        rank: A bound on the rank of G.
        slack: The error that each column's optimality may keep, if gradient steps are to finish.
    """

    gram: Tensor
    b: Tensor
    penalty: Penalty
    rank: int
    slack: Tensor | None

    def approach(self, theta: Tensor, steps: int, tol: float) -> Tensor:
        """`theta` after accelerated proximal steps in float32, until optimal to `tol` times λ."""
        unit = self.b.abs().amax(2, keepdim=True)
        b, weights, start = (torch.stack([self.b, self.penalty.weights, theta]) / unit).float()

        gram = self.gram.float()
        # FISTA is stable up to 4/3 of the step that the top eigenvalue allows, so a rough one does.
        probe = gram[:, :1].sign().add_(0.5).mul_(gram.norm(dim=2)[:, None])
        for _ in range(5):
            probe, previous = torch.bmm(probe, gram), probe
        step = (previous.norm(dim=2, keepdim=True) / probe.norm(dim=2, keepdim=True)).mul_(0.9)
        gram.mul_(-step).diagonal(dim1=1, dim2=2).add_(1)
        offset, prox = b * step, Penalty(weights * step, self.penalty.labels).prox(b)
        fit = ahead = start
        enough = weights.amax(2, keepdim=True).add_(1e-3).mul_(step * tol)
        if self.slack is not None:
            enough, steps = (self.slack / unit).float().mul_(step / 2), steps + _FINISHING_STEPS
        for i in range(steps):
            moved = prox(torch.baddbmm(offset, ahead, gram))
            if i % _CHECK_EVERY == _CHECK_EVERY - 1 and not ((moved - ahead).abs_() > enough).any():
                fit = moved
                break
            if self.slack is None:
                fit, ahead = moved, fit.lerp(moved, 1 + i / (i + 3))
                continue
            # Full momentum, dropped on going uphill, is quicker but takes more operations.
            move = moved - fit
            onwards = (moved - ahead).mul_(move).sum(2, keepdim=True) >= 0
            fit, ahead = moved, move.mul_(onwards).add_(moved)
        return (fit * unit).nan_to_num_(0, 0, 0)

    def finish(self, start: Tensor, precision: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
        """Up to `limit` Newton steps from `start`: θ, and which items are optimal, and their steps.

        A step solves on the support with the directions held. The groups that it turns round then
        leave, and those whose constraint it breaks enter. An item that fails keeps its start, and
        so does one that is within the `slack`.
        """
        b, penalty, theta = self.b, self.penalty, start
        noise = b.abs().amax(2, keepdim=True).mul_(precision)
        waiting, steps = torch.ones_like(noise, dtype=torch.bool), torch.zeros_like(noise)
        prox = Penalty(penalty.weights.add(noise, alpha=0.5), penalty.labels).prox(b)
        if self.slack is not None:
            moved = prox(torch.baddbmm(b, theta, self.gram, alpha=-1).add_(theta))
            waiting = ~((moved - theta).abs_() <= self.slack).all(2, keepdim=True)
            if not waiting.any():
                return start, ~waiting, steps
        for i in range(limit):
            steps += waiting
            fitted, damped = self._step(theta, waiting, i >= _BOLD_STEPS)
            moved = prox(torch.baddbmm(b, fitted, self.gram, alpha=-1).add_(fitted))
            error = (moved - fitted).abs_().amax(2, keepdim=True)
            waiting &= error > noise if damped is None else (error > noise).logical_or_(damped)
            if not waiting.any() or (not i and self._smooth()):
                break
            kept = fitted * (penalty.totals(fitted * theta) > 0)
            theta = kept.where(penalty.lengths(fitted) > 0, moved).where(waiting, fitted)
        # A degenerate solution has coefficients that are zero but for rounding.
        fitted *= penalty.lengths(fitted) > noise / 10
        solved = (error <= noise).logical_and_(~waiting).logical_or_(steps == 0)
        return fitted.where(solved, start), solved, steps

    def _smooth(self) -> bool:
        """Whether most of a sample of a Lasso's columns nearly repeat earlier ones, as spectra do.

        Gradient steps then spread over them all. Newton's steps cost much and find nothing, while
        pivots soon find a small support. A column whose small difference pulls harder than λ, as
        beside a strong factor, is no repeat while the rows leave room for it.
        """
        if self.penalty.labels is not None:
            return False
        m = self.b.shape[2]
        k = min(_SAMPLE, self.rank, m)
        block = self.gram[:_TEAMS, :k, :k] + _DISTINCT**4 * identity(k, self.gram)
        lower = torch.linalg.cholesky_ex(block).L
        pivots, b = lower.diagonal(dim1=1, dim2=2), self.b[:_TEAMS, 0, :k, None]
        pull = torch.linalg.solve_triangular(lower, b, upper=False)[..., 0].abs() * pivots
        wanted = (pull > self.penalty.weights[:_TEAMS, 0, :k]) & (pivots > _SINGULAR)
        repeated = (pivots < _DISTINCT) & ~(wanted & (m < self.rank))
        return 2 * int(repeated.sum()) > pivots.numel()

    def _step(self, theta: Tensor, waiting: Tensor, careful: bool) -> tuple[Tensor, Tensor | None]:
        """The Newton point of each item that is `waiting`, and whether its step was damped."""
        (_, team, m), (weights, labels) = theta.shape, self.penalty
        lengths, crowd = self.penalty.lengths(theta), m if labels is not None else 0.7 * self.rank
        if theta.numel() * m <= _UNGATHERED and m <= crowd:
            block = self.gram[:, None].repeat(1, team, 1, 1)
            solved, damped = _newton(block, self.b, self.penalty, theta, lengths, careful)
            return solved.where(waiting, theta), damped
        lengths = lengths.where(waiting, 0.0).view(-1, m)
        k = max(1, int(lengths.count_nonzero(1).amax()))
        result, damped = theta.masked_fill(waiting, 0.0), torch.zeros_like(waiting)
        for items in pieces(waiting.view(-1).nonzero(), k):
            size, index = lengths.index_select(0, items[:, 0]).topk(k, sorted=False)
            places, teams = index.add(items, alpha=m), items // team
            groups = None if labels is None else labels.take(index.add(teams, alpha=m))
            block, own = (
                principal(self.gram, teams[:, 0], index),
                Penalty(weights.take(places), groups),
            )
            b, point = self.b.take(places), theta.take(places)
            solved, slowed = _newton(block, b, own, point, size, careful or k > crowd)
            result.view(-1)[places] = solved
            if slowed is not None:
                damped.view(-1)[items] = slowed
        return result, damped


def _newton(
    block: Tensor, b: Tensor, penalty: Penalty, theta: Tensor, lengths: Tensor, careful: bool
) -> tuple[Tensor, Tensor | None]:
    """The Newton point from `theta`, `(..., k)`, and if `careful`, whether it was damped.

    Near the rank of G an undamped step swings wildly. The damping fades with the gradient.
    """
    directions, used, damped = penalty.directions(theta, lengths), lengths.sign(), None
    right = b.addcmul(penalty.weights, directions, value=-1)
    if careful:
        slope = (right - (theta.unsqueeze(-2) @ block).squeeze(-2)).mul_(used)
        ratio = slope.abs_().amax(-1, keepdim=True) / penalty.weights.amax(-1, keepdim=True)
        damping = (ratio * _DAMPING).clamp_(max=1).where(ratio.isfinite() & (ratio > _NEAR), 0.0)
        block.diagonal(dim1=-2, dim2=-1).add_(damping)
        right, damped = right.addcmul_(damping, theta), damping > 0
    solved = cholesky_solve(penalty.factorise(block, lengths, directions), right.unsqueeze(-1))
    return solved.squeeze(-1).mul_(used), damped
