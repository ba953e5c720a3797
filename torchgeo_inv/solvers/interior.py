"""A primal-dual interior-point method for the ℓ∞ norm, on the structure of its programs.

    Dantzig:    min s  subject to  ±θ ≤ s,  ±(b − Gθ) ≤ u,  Σu ≤ λ
    Penalized:  min ½θᵀGθ − bᵀθ + λs  subject to  ±θ ≤ s

Both read min ½xᵀPx + qᵀx subject to Ax ≤ h. Eliminating s and u leaves one p × p Cholesky
factorisation for each step.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.implicit import attach
from torchgeo_inv.norms import LInf
from torchgeo_inv.programs import DantzigProgram, Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.splitting import Splitting
from torchgeo_inv.validation import at_least

MOST_UNKNOWNS = 4096
_BATCH_ENTRIES = 2**22
_GOAL = 1e-10
_NEAR = 1e-6
_FULL_RUN = 100


class InteriorPoint(Solver):
    """Mehrotra's predictor-corrector method: the default for `LInf`, up to p = 4,096.

    An item too ill-conditioned for it is handed to `Splitting`.

    Args:
        max_iter: The most Newton steps. Below the default, nothing is handed over.

    Example:
        >>> layer = gi.Dantzig(gi.LInf(), 0.0, solver=gi.InteriorPoint())
        >>> layer(torch.tensor([[1.0, -2.0]]), torch.tensor([3.0]))
        tensor([ 1., -1.])
    """

    advice = "Raise max_iter or tol, or put the columns of X on similar scales."

    def __init__(self, max_iter: int = _FULL_RUN) -> None:
        super().__init__()
        self.max_iter = at_least(max_iter, 1, "max_iter")

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        count, p = program.b.shape
        if not isinstance(program.norm, LInf):
            raise TypeError("InteriorPoint needs gi.LInf as the norm")
        if p > MOST_UNKNOWNS:
            raise ValueError(f"InteriorPoint takes p ≤ {MOST_UNKNOWNS}, not {p}: use gi.Splitting")
        parts = torch.arange(count, device=program.b.device).split(max(1, _BATCH_ENTRIES // p**2))
        points = [self._solve(program.select(items), tol) for items in parts]
        return Point(*(torch.cat(field) for field in zip(*points, strict=True)))

    def _solve(self, program: Program, tol: float) -> Point:
        with torch.no_grad():
            box = _Box(program)
            x, slack, price, iterations, error = _mehrotra(program, box, self.max_iter)
            theta, dual = box.point(x, price)
        if program.tracked:
            theta = _differentiable(program, theta, dual, (price / slack).clamp(max=1e10))
        point = Point(theta, dual, iterations)
        # Newton's matrix has the condition of G², which can be past float64 when λ is near zero.
        lost = ((error > tol) & (self.max_iter >= _FULL_RUN)).nonzero()[:, 0]
        if not len(lost):
            return point
        return point.updated(lost, Splitting()(program.select(lost), tol, None))

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"


class _Box:
    """A program with G and b scaled to size 1. x is (θ, s) or (θ, s, u)."""

    def __init__(self, program: Program) -> None:
        count, self.p = program.b.shape
        self.linear = isinstance(program, DantzigProgram)
        gram = program.gram.formed(program.b)
        size = gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
        self.curvature = size.where(size > 0, 1.0)
        self.gram = gram / self.curvature[:, :, None]
        reach = program.dual_norm(program.b)[:, None]
        self.live = program.lam[:, None] < reach
        self.reach = reach.where(reach > 0, 1.0) / self.p
        b, lam = program.b / self.reach, (program.lam[:, None] / self.reach).clamp(max=2 * self.p)
        zero = torch.zeros_like(b)
        if self.linear:
            self.q = torch.cat([zero, b.new_full((count, 1), self.p), zero], 1)
            self.h = torch.cat([zero, zero, -b, b, lam], 1)
        else:
            # At λ = 0 nothing would hold s down. This much changes no certified digit.
            self.q = torch.cat([-b, lam.clamp(min=1e-11 * self.p)], 1)
            self.h = torch.cat([zero, zero], 1)

    def times_gram(self, v: Tensor) -> Tensor:
        return v @ self.gram[0] if len(self.gram) == 1 else (v[:, None] @ self.gram)[:, 0]

    def curve(self, x: Tensor) -> Tensor:
        """Px."""
        if self.linear:
            return torch.zeros_like(x)
        return pad(self.times_gram(x[:, :-1]), (0, 1))

    def apply(self, x: Tensor) -> Tensor:
        """Ax."""
        theta, s, u = x.tensor_split([self.p, self.p + 1], 1)
        rows = [theta - s, -theta - s]
        if self.linear:
            fitted = self.times_gram(theta)
            rows += [-fitted - u, fitted - u, u.sum(1, keepdim=True)]
        return torch.cat(rows, 1)

    def adjoint(self, y: Tensor) -> Tensor:
        """Aᵀy."""
        top, bottom, *rest = self.rows(y)
        theta, s = top - bottom, -(top + bottom).sum(1, keepdim=True)
        if not self.linear:
            return torch.cat([theta, s], 1)
        over, under, budget = rest
        return torch.cat([theta + self.times_gram(under - over), s, budget - over - under], 1)

    def rows(self, y: Tensor) -> tuple[Tensor, ...]:
        """One value for each constraint, split by kind."""
        return y.tensor_split([self.p * k for k in range(1, 5 if self.linear else 2)], 1)

    def factorise(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """A solver for P + Aᵀ diag(weight) A."""
        p = self.p
        top, bottom, *rest = self.rows(weight)
        if self.linear:
            over, under, budget = rest
            loose = (over + under).reciprocal()
            lean = (over - under) * loose
            share = (budget.reciprocal() + loose.sum(1, keepdim=True)).reciprocal()
            tilt = pad(self.times_gram(lean), (0, 1))
            matrix = (tilt * share)[:, :, None] * tilt[:, None]
            scaled = self.gram * (4 * over * under * loose)[:, :, None]
            # Cholesky reads the lower triangle, so the upper right quarter is left out.
            half = p // 2
            matrix[:, :half, :half] += self.gram[:, :half] @ scaled[:, :, :half]
            matrix[:, half:p, :p] += self.gram[:, half:] @ scaled
        else:
            matrix = pad(self.gram, (0, 1, 0, 1)).repeat(len(weight) // len(self.gram), 1, 1)
        matrix.diagonal(dim1=1, dim2=2)[:, :p].add_(top + bottom)
        matrix[:, p, :p] = bottom - top
        matrix[:, p, p] = (top + bottom).sum(1)
        # Near the solution rounding alone can make the matrix indefinite.
        matrix.diagonal(dim1=1, dim2=2).mul_(1 + 1e-14)
        factor = torch.linalg.cholesky_ex(matrix).L

        def solve_head(right: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, right[:, :, None], upper=False)
            return torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, :, 0]

        def solve_tail(right: Tensor) -> Tensor:
            return loose * (right - share * (loose * right).sum(1, keepdim=True))

        def solve(right: Tensor) -> Tensor:
            head, tail = right[:, : p + 1].clone(), right[:, p + 1 :]
            head[:, :p] -= self.times_gram((over - under) * solve_tail(tail))
            head = solve_head(head)
            return torch.cat(
                [head, solve_tail(tail - (over - under) * self.times_gram(head[:, :p]))], 1
            )

        return solve if self.linear else solve_head

    def point(self, x: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
        """θ and the dual point in the program's units."""
        theta = x[:, : self.p] * self.live
        if self.linear:
            _, _, over, under, _ = self.rows(price)
            dual = (over - under) * self.live / (self.p * self.curvature)
        else:
            dual = (-self.q[:, :-1] - self.times_gram(theta)) * self.reach
        return theta * self.reach / self.curvature, dual


def _mehrotra(program: Program, box: _Box, limit: int) -> tuple[Tensor, ...]:
    """Each item's best x, slacks and prices, the step at which it had them, and their error."""
    x = torch.zeros_like(box.q)
    slack, price = box.h.abs() + 1, torch.ones_like(box.h)
    best, least = [x, slack, price], torch.full_like(x[:, :1], torch.inf)
    found = torch.zeros_like(least, dtype=torch.long)
    for i in range(limit + 1):
        primal = box.apply(x) + slack - box.h
        dual = box.q + box.curve(x) + box.adjoint(price)
        product = slack * price
        mean = product.mean(1, keepdim=True)
        # Far from the solution there is nothing to certify or to refine.
        near = i == limit or not (mean > _NEAR).all()
        if near:
            error = program.certify(*box.point(x, price)).error[:, None]
            better = (error < least) & (least > _GOAL)
            best = [
                new.where(better, old) for new, old in zip((x, slack, price), best, strict=True)
            ]
            least, found = error.where(better, least), found.masked_fill(better, i)
            # Close to the solution, an item that has stopped gaining has met the limit of rounding.
            spent = ((least < 1e-8) & (i - found > 1)) | error.isinf()
            if i == limit or ((least <= _GOAL) | spent).all():
                break
        weight = price / slack
        solve = box.factorise(weight)
        target = product
        for corrected in (False, True):
            pull = weight * primal - target / slack
            move = solve(-dual - box.adjoint(pull))
            image = box.apply(move)
            d_slack, d_price = -primal - image, weight * image + pull
            if corrected and near:
                # One round of refinement recovers what forming the normal equations lost.
                left = box.q + box.curve(x + move) + box.adjoint(price + d_price)
                fix = solve(-left)
                image = box.apply(fix)
                move, d_slack, d_price = move + fix, d_slack - image, d_price + weight * image
            speeds = torch.stack([-d_slack / slack, -d_price / price]).amax(2, keepdim=True)
            speeds = speeds if box.linear else speeds.amax(0).expand_as(speeds)
            along, across = (speeds / (0.995 if corrected else 1)).clamp(min=1).reciprocal()
            ahead = slack + along * d_slack, price + across * d_price
            centring = ((ahead[0] * ahead[1]).mean(1, keepdim=True) / mean) ** 3
            target = product + d_slack * d_price - centring * mean
        x, (slack, price) = x + along * move, ahead
    return *best, found[:, 0], least[:, 0]


def _differentiable(program: Program, theta: Tensor, dual: Tensor, weight: Tensor) -> Tensor:
    """θ with the gradient of the optimality equations at the last point of the central path."""
    paired = isinstance(program, DantzigProgram)
    inputs = [program.b - program.gram(theta), program.lam]
    if paired:
        inputs.append(program.gram(dual))

    def pullback(grad: Tensor) -> list[Tensor]:
        box = _Box(program)
        right = torch.zeros_like(box.q)
        right[:, : box.p] = grad * box.live
        solve = box.factorise(weight)
        move, change = torch.zeros_like(right), torch.zeros_like(weight)
        for _ in range(4):
            fix = solve(right - box.curve(move) - box.adjoint(change))
            move, change = move + fix, change + weight * box.apply(fix)
        if not paired:
            return [move[:, :-1] / box.curvature, -(move[:, -1:] / box.curvature)[:, 0]]
        _, _, over, under, budget = box.rows(change / box.curvature)
        return [under - over, budget[:, 0], move[:, : box.p] * box.p * box.reach / box.curvature]

    # An item that was given up has no finite solve, and must not spoil the others' gradients.
    return attach(
        theta,
        inputs,
        lambda grad: [
            g.where(grad.any(1).view(-1, *[1] * (g.ndim - 1)), 0.0) for g in pullback(grad)
        ],
    )
