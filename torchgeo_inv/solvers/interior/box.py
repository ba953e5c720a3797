"""The ℓ∞ programs in inequality form, and their Newton systems.

    Dantzig:    min s  subject to  ±θ ≤ s,  ±(b − Gθ) ≤ u,  Σu ≤ λ
    Penalized:  min ½θᵀGθ − bᵀθ + λs  subject to  ±θ ≤ s

Eliminating u leaves one Cholesky factorisation of side p + 1 for each step.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.implicit import Map
from torchgeo_inv.operators import lower_products
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.interior.form import SLACK, Form

_ROUNDING = 1e-14
"""The error that rounding may leave, for each entry of θ."""


class Box(Form):
    """x is (θ, s) or (θ, s, u)."""

    # Trading one of two like columns for the other follows an edge of the box, and costs little.
    harmless = 0.0

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.n, self.h = program.gram.design.n, torch.zeros_like(self.b).repeat(1, 2)
        if self.linear:
            self.q = pad(self.q, (0, self.p))
            self.h = torch.cat([self.h, -self.b, self.b, self.lam], 1)
        self.first_price = torch.ones_like(self.h)
        # The budget's is the sum of two others.
        self.first_price[:, 2 * self.p :], self.first_price[:, 4 * self.p :] = 3, 6

    @cached_property
    def _room(self) -> Tensor:
        return self.gram.new_empty(2 * len(self.b) * (self.p + 1) ** 2)

    @cached_property
    def single(self) -> Tensor:
        return self.gram.float()

    def on_residual(self, y: Tensor) -> Tensor:
        _, _, over, under, _ = self.rows(y)
        return over - under

    def apply(self, x: Tensor) -> Tensor:
        theta, s, u = x.tensor_split([self.p, self.p + 1], 1)
        rows = [theta - s, -theta - s]
        if self.linear:
            fitted = self.times_gram(theta)
            rows += [-fitted - u, fitted - u, u.sum(1, keepdim=True)]
        return torch.cat(rows, 1)

    def adjoint(self, y: Tensor) -> Tensor:
        top, bottom, *rest = self.rows(y)
        theta, s = top - bottom, -(top + bottom).sum(1, keepdim=True)
        if not self.linear:
            return torch.cat([theta, s], 1)
        over, under, budget = rest
        return torch.cat([theta + self.times_gram(under - over), s, budget - over - under], 1)

    def settled(self, error: Tensor, x: Tensor, slack: Tensor, price: Tensor) -> Tensor:
        """Short of a vertex, only rounding may be left: an edge can be flatter than the goal."""
        reached = super().settled(error, x, slack, price)
        if not (self.linear and reached.any()):
            return reached
        binds = price > SLACK * self.units(x, price) * slack
        bounds, others = (v.sum(1, keepdim=True) for v in binds.tensor_split([self.bounds], 1))
        # Of the residual's constraints, p fix u, and no more than n can fix θ.
        vertex = bounds + (others - self.p).clamp(max=self.n) > self.p
        return reached & (vertex | (error <= _ROUNDING * self.p))

    def rows(self, y: Tensor) -> tuple[Tensor, ...]:
        """One value for each constraint, split by kind."""
        return y.tensor_split([self.p * k for k in range(1, 5 if self.linear else 2)], 1)

    def factorise(self, weight: Tensor, ridge: Tensor | float = 0.0) -> Map:
        p = self.p
        top, bottom, *rest = self.rows(weight)
        if not self.linear:
            return self._head(top, bottom, ridge, None)
        over, under, budget = rest
        loose, lean = (over + under).reciprocal(), over - under
        share = (budget.reciprocal() + loose.sum(1, keepdim=True)).reciprocal()
        tilt, pull = lean * loose * share.sqrt(), 4 * over * under * loose

        solve_head = self._head(top, bottom, ridge, (pull.sqrt(), tilt))

        def solve_tail(right: Tensor) -> Tensor:
            return loose * (right - share * (loose * right).sum(1, keepdim=True))

        def solve(right: Tensor) -> Tensor:
            head, tail = right[:, : p + 1].clone(), right[:, p + 1 :]
            head[:, :p] -= self.times_gram(lean * solve_tail(tail))
            head = solve_head(head)
            return torch.cat([head, solve_tail(tail - lean * self.times_gram(head[:, :p]))], 1)

        return solve

    def _head(
        self,
        top: Tensor,
        bottom: Tensor,
        ridge: Tensor | float,
        terms: tuple[Tensor, Tensor] | None,
    ) -> Map:
        """A solver for the rows of θ and s. With `terms` (d, t), G(d² + ttᵀ)G stands in place of G.

        It serves until the next is made, since fresh memory would cost a quarter of the time.
        """
        p, gram = self.p, self.single if self.rough else self.gram
        rows, matrix = self._room.view(gram.dtype)[: self._room.numel()].view(2, -1, p + 1, p + 1)
        matrix, rows = matrix.mT, rows[:, :, :p]
        if terms is None:
            matrix[:, :p, :p] = gram.mT
        else:
            torch.mul(gram, terms[0].to(gram)[:, :, None], out=rows[:, :p])
            rows[:, p] = self.times_gram(terms[1])
            lower_products(rows.mT, matrix[:, :p, :p])
        matrix[:, p, :p] = bottom - top
        matrix[:, p, p] = (top + bottom).sum(1)
        matrix.diagonal(dim1=1, dim2=2)[:, :p] += top + bottom + ridge
        return self._cholesky(matrix) or self._head(top, bottom, ridge, terms)


def squares(top: Tensor, bottom: Tensor, ridge: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """Σ top(θ − s)² + bottom(θ + s)² + ridge·θ², as Σ own(θ − follow·s)² + corner·s²."""
    own = top + bottom + ridge
    corner = ((4 * top * bottom + ridge * (top + bottom)) / own).sum(1, keepdim=True)
    return own, (top - bottom) / own, corner
