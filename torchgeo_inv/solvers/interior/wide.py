"""Newton systems for a design with far fewer rows than columns, at a cost of pn².

With G = RᵀR, Newton's matrix is a diagonal plus UᵀU, where U has about as few rows as R.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.devices import semidefinite_eigh
from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import inner_products
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.factors import cholesky_solve
from torchgeo_inv.solvers.interior.assignment import Assignment
from torchgeo_inv.solvers.interior.box import Box, squares
from torchgeo_inv.solvers.interior.form import Form, times

_RATIO, _OVERHEAD = 2.5, 200
_LOSS, _MOST_KEPT = 1e6, 4
"""The most that Woodbury's identity may magnify rounding, and the unknowns exempt for each row."""
_HOLD = 300.0
"""The weight that keeps θ centred, over the largest other. More would exempt too many unknowns."""


def is_wide(program: Program) -> bool:
    """Whether these forms are the quicker ones for `program`."""
    design = program.gram.design
    return design.p >= _RATIO * design.n + _OVERHEAD and not design.sharded


class Wide(Form):
    """A form whose `gram` is R, `(b or 1, n, p)`."""

    def _scaled_gram(self, program: Program) -> tuple[Tensor, Tensor]:
        X = self._centred(program.gram.own(program.gram.design.dense(program.b), 2))
        # In this basis a large column is one large row, to which Cholesky's method is indifferent.
        root = semidefinite_eigh(inner_products(X))[1].mT @ X
        size = or_one(root.square().sum(1).mean(1, keepdim=True))
        return root / size.sqrt()[:, :, None], size / X.shape[1]

    def times_gram(self, v: Tensor) -> Tensor:
        return times(times(v, self.gram.mT), self.gram)


class WideBox(Wide, Box):
    def _head(
        self,
        top: Tensor,
        bottom: Tensor,
        ridge: Tensor | float,
        terms: tuple[Tensor, Tensor] | None,
    ) -> Map:
        rows = self.gram.expand(len(top), -1, -1)
        if terms is not None:
            tilt, middle = times(terms[1], self.gram.mT), inner_products(rows * terms[0][:, None])
            rows = _factor(middle.baddbmm_(tilt[:, :, None], tilt[:, None])).mT @ rows
        return _bounded(pad(rows, (0, 1)), top, bottom, ridge)


class WideAssignment(Wide, Assignment):
    def factorise(self, weight: Tensor, ridge: Tensor | float = 0.0) -> Map:
        p, n = self.p, self.gram.shape[1]
        floor, covered, budget = weight.tensor_split([p, 2 * p], 1)
        if self.linear:
            middle = inner_products(self.cover * covered.sqrt()[:, None])
            middle[:, n + 1 :, n + 1 :] += budget[:, :, None]
            factor = _factor(middle).mT
            rows = torch.cat([factor[:, :, :n] @ self.gram, factor[:, :, n:]], 2)
        else:
            rows = pad(self.gram.expand(len(weight), -1, -1), (0, 1))
        # Centring the floor's term would make it dense, so a penalty keeps θ centred instead.
        hold = (_HOLD * floor.amax(1)).sqrt()[:, None, None]
        rows = torch.cat([rows, hold * pad(self.rest.T, (0, rows.shape[2] - p))], 1)
        return _bounded(rows, torch.zeros_like(floor), floor, ridge)


def _bounded(rows: Tensor, top: Tensor, bottom: Tensor, ridge: Tensor | float) -> Map:
    """A solver for the quadratic form Σ top(θ − s)² + bottom(θ + s)² + ridge·θ² + ‖`rows` x‖².

    Measured from where s alone would put it, θ makes the sum diagonal. The column of s in `rows`,
    which is blank, takes up the change.
    """
    p = top.shape[1]
    own, follow, corner = squares(top, bottom, ridge)
    rows[:, :, p] = times(follow, rows[:, :, :p].mT)
    inner = _woodbury(pad(torch.cat([own, corner], 1), (0, rows.shape[2] - p - 1)), rows)

    def solve(right: Tensor) -> Tensor:
        right = right.clone()
        right[:, p] += torch.linalg.vecdot(follow, right[:, :p])
        x = inner(right)
        x[:, :p] += follow * x[:, p, None]
        return x

    return solve


def _woodbury(diagonal: Tensor, rows: Tensor) -> Map:
    """A solver for diag(`diagonal`) + UᵀU, where U is `rows`.

    The identity divides by the diagonal, which vanishes for the unknowns that end off their bounds.
    Those are about as many as the rows, and are kept for a dense Schur complement.
    """
    loss = rows.square().sum(1) / diagonal
    count = int((loss > _LOSS).sum(1).amax().clamp(1, _MOST_KEPT * rows.shape[1]))
    index = loss.topk(count, sorted=False).indices
    inverse = diagonal.reciprocal().scatter_(1, index, 0.0)
    outer = _factor(inner_products(rows * inverse.sqrt()[:, None]), 1.0)
    link = torch.linalg.solve_triangular(outer, rows.take_along_dim(index[:, None], 2), upper=False)
    head = _factor(inner_products(link.mT), diagonal.gather(1, index))

    def solve(right: Tensor) -> Tensor:
        seen = times(inverse * right, rows.mT)[:, :, None]
        seen = torch.linalg.solve_triangular(outer, seen, upper=False)
        kept = cholesky_solve(head, right.gather(1, index)[:, :, None] - link.mT @ seen)
        seen = torch.linalg.solve_triangular(outer.mT, seen + link @ kept, upper=True)
        return (inverse * (right - times(seen[:, :, 0], rows))).scatter_(1, index, kept[:, :, 0])

    return solve


def _factor(matrix: Tensor, ridge: Tensor | float = 1e-100) -> Tensor:
    """The Cholesky factor of a semidefinite `matrix`, with `ridge` and a margin for rounding."""
    matrix.diagonal(dim1=1, dim2=2).add_(ridge).mul_(1 + 1e-14)
    factor: Tensor = torch.linalg.cholesky_ex(matrix).L
    return factor
