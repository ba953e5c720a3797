"""The ℓ∞ programs in inequality form, and their Newton systems.

    Dantzig:    min s  subject to  ±θ ≤ s,  ±(b − Gθ) ≤ u,  Σu ≤ λ
    Penalized:  min ½θᵀGθ − bᵀθ + λs  subject to  ±θ ≤ s

Both read min ½xᵀPx + qᵀx subject to Ax ≤ h. Eliminating s and u leaves one p × p Cholesky
factorisation for each step.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.implicit import Map
from torchgeo_inv.operators import lower_products
from torchgeo_inv.programs import DantzigProgram, Program
from torchgeo_inv.solvers.factors import cholesky_solve

_SINGLE_FROM = 100
_KEPT = 1e-4
"""The share of a diagonal entry that elimination must leave, for float32 to do."""


class Box:
    """A program with G and b scaled to size 1. x is (θ, s) or (θ, s, u).

    Attributes:
        single: G in float32, for as long as factorisations in that precision keep enough digits.
    """

    def __init__(self, program: Program, rough: bool) -> None:
        count, self.p = program.b.shape
        self.linear = isinstance(program, DantzigProgram)
        gram = program.gram.formed(program.b)
        size = gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
        self.curvature = size.where(size > 0, 1.0)
        self.gram = gram / self.curvature[:, :, None]
        self.single = self.gram.float() if rough and self.p >= _SINGLE_FROM else None
        self._room = gram.new_empty(2 * count * (self.p + 1) ** 2)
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

    def factorise(self, weight: Tensor, ridge: Tensor | float = 0.0) -> Map:
        """A solver for P + Aᵀ diag(weight) A, with `ridge` added on θ."""
        p = self.p
        top, bottom, *rest = self.rows(weight)
        if not self.linear:
            return self._head(top, bottom, ridge, None)
        over, under, budget = rest
        loose, lean = (over + under).reciprocal(), over - under
        share = (budget.reciprocal() + loose.sum(1, keepdim=True)).reciprocal()
        tilt, pull = self.times_gram(lean * loose) * share.sqrt(), 4 * over * under * loose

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
        """A solver for the rows of θ and s. With `terms` (d, t), Gd²G + ttᵀ stands in place of G.

        It serves until the next is made, since fresh memory would cost a quarter of the time.
        """
        p, gram = self.p, self.gram if self.single is None else self.single
        rows, matrix = self._room.view(gram.dtype)[: self._room.numel()].view(2, -1, p + 1, p + 1)
        matrix, rows = matrix.mT, rows[:, :, :p]
        if terms is None:
            matrix[:, :p, :p] = gram.mT
        else:
            torch.mul(gram, terms[0].to(gram)[:, :, None], out=rows[:, :p])
            rows[:, p] = terms[1]
            lower_products(rows.mT, matrix[:, :p, :p])
        matrix[:, p, :p] = bottom - top
        matrix[:, p, p] = (top + bottom).sum(1)
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal[:, :p] += top + bottom + ridge
        # Near the solution rounding alone can make the matrix indefinite.
        before = diagonal.mul_(1 + 1e-14).clone()
        _, failed = torch.linalg.cholesky_ex(
            matrix, out=(matrix, top.new_empty(0, dtype=torch.int))
        )
        if self.single is not None and (failed.any() or not (diagonal**2 > _KEPT * before).all()):
            self.single = None
            return self._head(top, bottom, ridge, terms)
        return lambda right: cholesky_solve(matrix, right.to(matrix)[:, :, None])[:, :, 0].to(right)

    def point(self, x: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
        """θ and the dual point in the program's units."""
        theta = x[:, : self.p] * self.live
        if self.linear:
            _, _, over, under, _ = self.rows(price)
            dual = (over - under) * self.live / (self.p * self.curvature)
        else:
            dual = (-self.q[:, :-1] - self.times_gram(theta)) * self.reach
        return theta * self.reach / self.curvature, dual
