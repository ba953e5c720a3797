"""Dantzig's forms for an ill-conditioned G, or an objective that is nearly flat along an edge.

Newton's matrix squares the condition of the constraints. A QR factorisation of them does not.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.devices import median, semidefinite_eigh
from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import identity
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.factors import cholesky_solve
from torchgeo_inv.solvers.interior.assignment import Assignment
from torchgeo_inv.solvers.interior.box import Box, squares
from torchgeo_inv.solvers.interior.form import Form, column_curvatures, times

_LOPSIDED, _BLANK = 1e5, 1e-14


@torch.no_grad()
def lopsided(program: Program) -> bool:
    """Whether a column is far above the rest.

    Centring spreads it over all of them, so no scaling helps the plain form of `Birkhoff`.
    """
    sizes = column_curvatures(program)
    return bool((sizes > _LOPSIDED * median(sizes)).any())


class Stiff(Form):
    """A form whose constraints do not yield, and are whitened where λ = 0."""

    # Its objective can be of any size, so every step is certified.
    refinements, give, near, goal = 4, 0.0, torch.inf, 1e-13

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        # G's largest direction sets the units, in which λ is tiny and the residual's prices large.
        self.first_price[:, self.bounds :] /= or_one(self.lam).clamp(max=1)
        self._unwhiten: Map = lambda v: v
        if (exact := self.lam == 0).any():
            self._whiten(program, exact)

    def _whiten(self, program: Program, exact: Tensor) -> None:
        """Multiply Gθ = b by G⁺ for the `exact` items, whose slacks would else sink in rounding."""
        values, vectors = semidefinite_eigh(self.gram)
        gains = values.where(values > _BLANK * values[:, -1:], torch.inf)
        left = self._centred(vectors.mT) / gains[:, :, None]
        # The eigenvectors again, but true to the small columns, which a large one has blurred.
        rows = self._centred(left @ program.gram.formed(self.b)) / self.curvature[:, :, None]
        self._unwhiten = lambda v: times(times(v, rows.mT), left).where(exact, v)
        self.gram = (rows.mT @ rows).where(exact[:, :, None], self.gram)
        sides = self.h[:, self.bounds : -1].unflatten(1, (-1, self.p))
        white = sides @ left.mT @ rows
        size = or_one(white.abs().amax((1, 2)))[:, None].where(exact, 1.0)
        sides[:] = white.where(exact[:, :, None], sides) / size[:, :, None]
        self.reach = self.reach * size

    def units(self, x: Tensor, price: Tensor) -> Tensor:
        # An ill-conditioned G puts θ's bound far above 1, and all slacks with it.
        return super().units(x, price) / x[:, self.p, None].clamp(min=1)

    def multiplier(self, y: Tensor) -> Tensor:
        return self._unwhiten(self.on_residual(y))


class StiffBox(Stiff, Box):
    def _head(
        self,
        top: Tensor,
        bottom: Tensor,
        ridge: Tensor | float,
        terms: tuple[Tensor, Tensor] | None,
    ) -> Map:
        assert terms is not None
        own, follow, corner = squares(top, bottom, ridge)
        own = own.sqrt()
        return _solver(
            [
                torch.cat([own.diag_embed(), -(own * follow)[:, :, None]], 2),
                pad(corner.sqrt()[:, None], (self.p, 0)),
                pad(terms[0][:, :, None] * self.gram, (0, 1)),
                pad(self.times_gram(terms[1])[:, None], (0, 1)),
            ]
        )


class StiffAssignment(Stiff, Assignment):
    def factorise(self, weight: Tensor, ridge: Tensor | float = 0.0) -> Map:
        p, prices, eye = self.p, len(self.lines), identity(self.p, weight)
        floor, covered, budget = weight.sqrt()[:, :, None].tensor_split([p, 2 * p], 1)
        rows = [
            floor * pad(pad(self._centred(eye), (0, 1), value=1), (0, prices)),
            covered * self.cover.mT,
            budget * pad(weight.new_ones(prices), (p + 1, 0)),
            floor.mean(1, keepdim=True) * pad(self.rest.T, (0, 1 + prices)),
        ]
        if isinstance(ridge, Tensor):
            rows.append(ridge.sqrt()[:, :, None] * pad(eye, (0, 1 + prices)))
        return _solver(rows)


def _solver(rows: list[Tensor]) -> Map:
    """A solver for UᵀU, where U is all the `rows`."""
    factor = torch.linalg.qr(torch.cat(rows, 1), mode="r").R.mT
    return lambda right: cholesky_solve(factor, right[:, :, None])[:, :, 0]
