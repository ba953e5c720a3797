"""The vertex of a basis: its point, its slope and its tableau."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.solvers.factors import lu_factor
from torchgeo_inv.solvers.homotopy.matrix import Matrix
from torchgeo_inv.solvers.homotopy.tableau import FAR, Side, Tableau
from torchgeo_inv.solvers.homotopy.working_set import Basis, WorkingSet

_SINGULAR = 1e-14

type Slope = Callable[[Tensor], Tensor]


class Vertex:
    """The primal and dual point of a basis: θ_S = G_TS⁻¹(b − λz)_T and μ_T = G_TS⁻ᵀ s.

    Its vectors are in slot order, with T first among the rows and S first among the columns. The
    first k slots are factorised; an item with a smaller basis pads them with the identity. An item
    whose basis is singular falls back to the empty one.
    """

    def __init__(self, work: WorkingSet, basis: Basis) -> None:
        self.work = work
        self._factorise(basis)
        sound = self.lu.diagonal(dim1=1, dim2=2).abs().amin(1, keepdim=True) > _SINGULAR
        if not sound.all():
            self._factorise(Basis(basis.primal * sound, basis.dual * sound))
        self.b = work.b.gather(1, self.rows)
        self.row_cost = work.cost.gather(1, self.rows)
        self.col_cost = work.cost.gather(1, self.cols)
        self.theta = self._solve(self.b - work.lam * self.row_cost * self.z)
        self.dual = self._solve(self.col_cost * self.s, adjoint=True)

    def _factorise(self, basis: Basis) -> None:
        self.basis = basis
        used, self.cols = basis.primal.abs().sort(dim=1, descending=True, stable=True)
        self.rows = basis.dual.abs().argsort(dim=1, descending=True, stable=True)
        self.s, self.z = basis.primal.gather(1, self.cols), basis.dual.gather(1, self.rows)
        self.used, self.k = used, max(1, int(used.any(0).sum()))
        block = self.work.block(self.rows[:, : self.k], self.cols[:, : self.k])
        head = used[:, : self.k]
        block.mul_(head[:, :, None]).mul_(head[:, None, :]).diagonal(dim1=1, dim2=2).add_(1 - head)
        self.lu, self.order = lu_factor(block)

    def _solve(self, right: Tensor, adjoint: bool = False) -> Tensor:
        head = (right * self.used)[:, : self.k, None]
        solved = torch.linalg.lu_solve(self.lu, self.order, head, adjoint=adjoint)[:, :, 0]
        return pad(solved, (0, right.shape[1] - self.k))

    def point(self, precision: Tensor | float) -> tuple[Tensor, Tensor]:
        """θ, μ and their signs, `(4, b, m)`, and whether either has a wrong sign, `(2, b)`."""
        values, signs = torch.stack([self.theta, self.dual]), torch.stack([self.s, self.z])
        noise = torch.stack(self._tolerances(precision))
        misplaced = (values * signs < -2 * noise).any(2)
        # A degenerate vertex has basic coefficients that are zero but for rounding.
        slots = torch.cat([values * (values.abs() > noise / 10), signs])
        point = torch.empty_like(slots).scatter_(2, torch.stack([self.cols, self.rows] * 2), slots)
        point[:2] *= self.work.scale
        return point, misplaced

    def faults(self, precision: Tensor | float, linear: bool) -> Tensor:
        """How many signs and constraints of the working set each item breaks, `(b,)`."""
        work, sides = self.work, 1 + linear
        slots = torch.stack([self.cols, self.rows][:sides], 1)
        values = torch.stack([self.theta, self.dual][:sides], 1)
        noise = torch.stack(self._tolerances(precision)[:sides], 1)
        image = torch.empty_like(values).scatter_(2, slots, values) @ work.gram
        image[:, 0] -= work.b
        bound = torch.stack([work.lam * work.cost, work.cost][:sides], 1)
        signs = torch.stack([self.s, self.z][:sides], 1)
        return (torch.maximum(image.abs_().sub_(bound), -values * signs) > noise).sum((1, 2))

    def slope(self) -> Slope:
        """G_TS⁻ᵀ as a map on `(b, p)`. It keeps only the factorisation alive."""
        work, lu, order = self.work, self.lu, self.order
        slots = torch.stack([self.cols, self.rows])[:, :, : self.k]
        support, tight = work.members.expand(2, -1, -1).gather(2, slots)
        before, after = work.scale.expand(2, -1, -1).gather(2, slots) * self.used[:, : self.k]

        def apply(grad: Tensor) -> Tensor:
            right = (grad.gather(1, support) * before)[:, :, None]
            solved = torch.linalg.lu_solve(lu, order, right, adjoint=True)[:, :, 0]
            return torch.zeros_like(grad).scatter(1, tight, solved * after)

        return apply

    def _tolerances(self, precision: Tensor | float) -> tuple[Tensor, Tensor]:
        primal = precision * self.b.abs().amax(1, keepdim=True)
        dual = precision * self.col_cost.amin(1, keepdim=True)
        return (
            primal.add_(self.theta.abs().sum(1, keepdim=True), alpha=1e-15).add_(1 / FAR),
            dual.add_(self.dual.abs().sum(1, keepdim=True), alpha=1e-15),
        )

    def tableau(self, precision: Tensor | float, along_path: bool = False) -> Tableau:
        """The tableau of this basis, driving the primal. On the path, t is the distance in λ."""
        work, k = self.work, self.k
        size = self.used.shape[1]
        gram = work.block(self.rows, self.cols)
        basic = self.used > 0
        residual = self.b - (self.theta[:, None] @ gram.mT)[:, 0]
        slope = (self.dual[:, None] @ gram)[:, 0]
        primal_tol, dual_tol = self._tolerances(precision)
        coefficient, constraint = self.cols, self.rows + size
        far = torch.full_like(work.cost, FAR)
        rows = _side(
            coefficient.where(basic, constraint),
            self.theta.where(basic, residual),
            self.s,
            work.lam * self.row_cost * ~basic,
            torch.cat([far, 2 * work.lam * work.cost], 1),
            primal_tol,
        )
        cols = _side(
            constraint.where(basic, coefficient),
            self.dual.where(basic, slope),
            self.z,
            self.col_cost * ~basic,
            torch.cat([2 * work.cost, far], 1),
            dual_tol,
        )
        if along_path:
            rate = self._solve(-self.row_cost * self.z)
            rate = rate.where(basic, -(rate[:, None] @ gram.mT)[:, 0])
            bound = self.row_cost * ~basic
            rows.slack[:, 1] = pad(torch.stack([bound - rate, bound + rate], 1), (0, 1)).flatten(1)
            rows.width[:, 1, size:-1] = 2 * work.cost
        # The block form of k exchanges: A = G − (G_·S − I) G_TS⁻¹ (G_T· + I).
        # In the rows that are tight for every item, that is G_TS⁻¹ (G_T· + I) − I.
        used, tight = self.used[:, :k], int(self.used.all(0).sum())
        left, right = gram[:, tight:, :k] * used[:, None], gram[:, :k] * used[:, :, None]
        left.diagonal(tight, dim1=1, dim2=2).sub_(used[:, tight:])
        right.diagonal(dim1=1, dim2=2).add_(used)
        right = torch.linalg.lu_solve(self.lu, self.order, right)
        gram[:, tight:].baddbmm_(left, right, alpha=-1)
        gram[:, :tight].copy_(right[:, :tight]).diagonal(dim1=1, dim2=2).sub_(1)
        del left, right
        return Tableau(
            Matrix(pad(gram, (0, 1, 0, 1))), rows, cols, torch.zeros_like(self.rows[:, :1])
        )


def _side(
    variable: Tensor, value: Tensor, sign: Tensor, bound: Tensor, width: Tensor, tol: Tensor
) -> Side:
    size = variable.shape[1]
    ends = torch.stack([sign, -sign], 1).clamp_(min=0).mul_(FAR).add_(bound[:, None])
    slack = pad(ends.add_(torch.stack([-value, value], 1))[:, None], (0, 1, 0, 0, 0, 1))
    return Side(
        pad(variable, (0, 1), value=2 * size),
        slack.flatten(2),
        pad(width[:, None], (0, 1, 0, 1)),
        pad(tol[:, None].expand(-1, 2, size), (0, 1)).flatten(1),
    )


def basis_of(tableau: Tableau, linear: bool) -> Basis:
    """The basis of a tableau that drives the primal. The Lasso's tight rows are its support."""
    size = tableau.size - 1
    primal = tableau.rows.signs()[:, :size]
    return Basis(primal, tableau.cols.signs()[:, size:-1] if linear else primal)
