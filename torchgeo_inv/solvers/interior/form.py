"""A polyhedral program as min ½xᵀPx + qᵀx subject to Ax ≤ h."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.devices import median
from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.programs import DantzigProgram, Program, below_top
from torchgeo_inv.solvers.factors import cholesky_solve

SLACK = 1e-3
"""The price over the slack, as a share of its unit, below which a constraint does not bind."""
_SINGLE_FROM = 100
_KEPT = 1e-4
"""The share of a diagonal entry that elimination must leave, for float32 to do."""
_FLATTEST = 1e-8


class Form(ABC):
    """A program with G and b scaled to size 1. x starts with θ, and a bound s with R(θ) ≤ height·s.

    For `Dantzig`, x goes on with what bounds the residual, and the last constraint is the budget λ.

    Attributes:
        q: The linear costs.
        h: The right-hand sides.
        first_price: The prices of the constraints at the start.
        refinements: The rounds of iterative refinement that even an early step needs.
        near: The mean product of slack and price below which steps are certified.
        goal: The error at which the search stops.
        harmless: The error up to which `Dantzig`'s search may stall, and be near its vertex.
        give: How far a constraint yields in a step, for each unit by which its price rises. It
            caps the weights, which at λ = 0 would grow until rounding swamps the dual equations.
        typical: The curvature of the median column, for `Penalized`. The mean one is 1.
        rough: Whether factorisations are still in float32, where they keep enough digits.
    """

    q: Tensor
    h: Tensor
    first_price: Tensor
    height, refinements = 1, 0
    near, goal, harmless = 1e-6, 1e-10, 1e-8
    give: Tensor | float = 1e-11
    typical: Tensor | float = 1.0

    def __init__(self, program: Program) -> None:
        b, height = self._centred(program.b), self.height
        self.p, self.rough = b.shape[1], b.shape[1] >= _SINGLE_FROM
        self.linear = isinstance(program, DantzigProgram)
        self.gram, self.curvature = self._scaled_gram(program)
        reach, width = program.dual_norm(b)[:, None], self.p / height
        self.live = below_top(program.lam[:, None], reach)
        self.reach = or_one(reach) / width
        self.b, self.lam = b / self.reach, (program.lam[:, None] / self.reach).clamp(max=2 * width)
        if self.linear:
            self.q = pad(torch.zeros_like(b), (0, 1), value=self.p)
        else:
            # At λ = 0 nothing would hold s down. This much changes no certified digit.
            self.q = torch.cat([-self.b, (height * self.lam).clamp(min=1e-11 * self.p)], 1)
            share = median(column_curvatures(program)) / self.curvature
            self.typical = share.nan_to_num(1.0).clamp(_FLATTEST, 1)
            self.give = self.give / self.typical

    def _scaled_gram(self, program: Program) -> tuple[Tensor, Tensor]:
        """G over its mean diagonal entry, and that mean, `(b or 1, 1)`."""
        gram = self._centred(self._centred(program.gram.formed(program.b).mT).mT)
        size = or_one(gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True))
        return gram / size[:, :, None], size

    @property
    def bounds(self) -> int:
        """How many of `Dantzig`'s constraints bound θ. Those on the residual follow them."""
        return self.h.shape[1] // 2

    def _centred(self, v: Tensor) -> Tensor:
        """The part of `(..., p)` that the norm sees."""
        return v

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """Ax."""

    @abstractmethod
    def adjoint(self, y: Tensor) -> Tensor:
        """Aᵀy."""

    @abstractmethod
    def factorise(self, weight: Tensor, ridge: Tensor | float = 0.0) -> Map:
        """A solver for P + Aᵀ diag(weight) A, with `ridge` added on θ."""

    @abstractmethod
    def on_residual(self, y: Tensor) -> Tensor:
        """What the prices `y` charge for each entry of Dantzig's residual."""

    def multiplier(self, y: Tensor) -> Tensor:
        """The same for b − Gθ itself, which differs if the form has restated the residual."""
        return self.on_residual(y)

    def _cholesky(self, matrix: Tensor) -> Map | None:
        """A solver for the lower triangle of `matrix`, which it overwrites.

        None if float32 has lost too many digits. The form is then no longer `rough`.
        """
        diagonal, failed = matrix.diagonal(dim1=1, dim2=2), matrix.new_empty(0, dtype=torch.int)
        # Near the solution rounding alone can make the matrix indefinite.
        before = diagonal.mul_(1 + 1e-14).clone()
        torch.linalg.cholesky_ex(matrix, out=(matrix, failed))
        if self.rough and (failed.any() or not (diagonal**2 > _KEPT * before).all()):
            self.rough = False
            return None
        return lambda right: cholesky_solve(matrix, right.to(matrix)[:, :, None])[:, :, 0].to(right)

    def times_gram(self, v: Tensor) -> Tensor:
        return times(v, self.gram)

    def curve(self, x: Tensor) -> Tensor:
        """Px."""
        if self.linear:
            return torch.zeros_like(x)
        return pad(self.times_gram(x[:, :-1]), (0, 1))

    def theta(self, x: Tensor) -> Tensor:
        """The part of x that is θ."""
        return self._centred(x[:, : self.p])

    def point(self, x: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
        """θ and the dual point in the program's units."""
        theta = self.theta(x) * self.live
        if self.linear:
            dual = self.multiplier(price) * self.live * self.height / (self.p * self.curvature)
        else:
            dual = (self.b - self.times_gram(theta)) * self.reach
        return theta * self.reach / self.curvature, dual

    def settled(self, error: Tensor, x: Tensor, slack: Tensor, price: Tensor) -> Tensor:
        """Which items need no further step, given their `error`. Both are `(b, 1)`."""
        return error <= self.goal

    def units(self, x: Tensor, price: Tensor) -> Tensor:
        """For each constraint, a price over a slack that is neither large nor small."""
        units, first = torch.ones_like(price), self.bounds
        if self.linear:
            # The flatter G is where θ moves, the dearer and the narrower the residual's bounds.
            units[:, first:] = price[:, first:-1].square().mean(1, keepdim=True).clamp(min=1)
            return units
        # On nearly dependent columns, G can be far flatter along θ than along any one of them.
        theta = self.theta(x)
        along = (theta * self.times_gram(theta)).sum(1, True) / theta.square().sum(1, True)
        return units * along.nan_to_num(1.0).clamp(min=_FLATTEST).clamp(max=self.typical)

    def gradients(self, move: Tensor, change: Tensor) -> list[Tensor]:
        """From the adjoint state of x and the prices, those of b − Gθ and λ."""
        move, change = move / self.curvature, change / self.curvature
        if not self.linear:
            return [self.theta(move), -self.height * move[:, -1]]
        return [-self.multiplier(change), change[:, -1]]


def column_curvatures(program: Program) -> Tensor:
    """G's diagonal, `(b or 1, p)`, with NaN for a blank column."""
    design = program.gram.design
    sizes = program.gram.own(design.squares(program.b.new_ones(design.n)), 1) / design.n
    return sizes.where(sizes > 0, torch.nan)


def times(v: Tensor, matrices: Tensor) -> Tensor:
    """Rows `(b, i)` times `(b or 1, i, j)`."""
    return v @ matrices[0] if len(matrices) == 1 else (v[:, None] @ matrices)[:, 0]
