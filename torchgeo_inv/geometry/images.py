"""Projection on the tangent cones of the norms that have no cheap projection of their own."""

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.geometry.descent import Descent
from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.norms.permutations import centred
from torchgeo_inv.programs import ConvergenceError
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers.splitting.anderson import Anderson

_MOST_STEPS, _SLOPE_STEPS = 20_000, 400
_RELAXATION = 1.6
_ENTRIES, _FEW = 2**16, 16
"""The entries that are accelerated at once, and the items that are too few to thin out."""
_STEP = 1e-7
"""The squared step at which ADMM stops. Any sooner and it is biased; later digits come slowly."""


class Image:
    """The image under A of a descent cone: least squares for Aw ≈ v with w in that cone, by ADMM.

    Attributes:
        condition: The condition number of AAᵀ on its range.
        last: The state of the iteration for each item of the last call.
    """

    last: Tensor

    def __init__(self, descent: Descent, combine: Map, adjoint: Map, like: Tensor) -> None:
        self.descent, self.combine, self.adjoint = descent, combine, adjoint
        # For groups and for sums of parts, AAᵀ only counts the copies of each entry.
        probe, self.basis = gaussian(like.shape, like), None
        self.values = combine(adjoint(torch.ones_like(like)))
        if not torch.allclose(combine(adjoint(probe)), self.values * probe):
            square = combine(adjoint(torch.ones_like(like).diag()))
            self.values, self.basis = torch.linalg.eigh(square)
        spanned = self.values > 1e-12 * self.values.max()
        self.penalty = self.values[spanned].median() / 2
        self.condition = float(self.values.max() / self.values[spanned].min())
        self.values = self.values.where(spanned, torch.inf)

    def _solve(self, residual: Tensor, penalty: Tensor | float) -> Tensor:
        """Aᵀ(penalty + AAᵀ)⁺ applied to `residual`."""
        if self.basis is None:
            return self.adjoint(residual / (penalty + self.values))
        return self.adjoint(residual @ self.basis / (penalty + self.values) @ self.basis.T)

    def slopes(self, rays: Tensor) -> Tensor:
        """R's derivative along each unit vector u: the least derivative of S over Aw = u."""
        descent, state = self.descent, self._solve(rays, 0.0)
        # A long step also suits parts that can nearly cancel, whose best w is far out.
        t = 2 * (state.norm(dim=1) / descent.axis.norm()).mean()
        result, items = torch.zeros_like(rays[:, 0]), torch.arange(len(rays), device=rays.device)
        for _ in range(_SLOPE_STEPS):
            z = descent.nearest(state + descent.far, t.expand(len(items)))
            w = state - 2 * z
            w = w + self._solve(rays[items] - self.combine(w), 0.0)
            result[items], move = torch.linalg.vecdot(z, w) / t, w + z - state
            moving = move.norm(dim=1) > 3e-4 * t * descent.least
            items, state = items[moving], (state + _RELAXATION * move)[moving]
            if not len(items):
                break
        return result

    def __call__(self, v: Tensor, tol: float, *, follow: bool = False) -> Tensor:
        size = or_one(v.norm(dim=1, keepdim=True))
        v = v / size
        if not follow:
            self.last = self._solve(v, self.penalty)
            self.descent(self.last, 1.0)  # It leaves each item a start.
        parts = torch.arange(len(v), device=v.device).split(_ENTRIES // self.last.shape[1] + 1)
        h = torch.cat([self._settle(v, items) for items in parts])
        # Any iterate lies in the cone. On its ray, the nearest point errs to second order.
        return h * size * (h * v).sum(1, True).relu() / or_one(h.square().sum(1, True))

    def _settle(self, v: Tensor, part: Tensor) -> Tensor:
        """The projections of the items `part` of `v`."""
        items, state, waiting = part, self.last[part], torch.ones_like(part, dtype=torch.bool)
        anderson, latent = Anderson(state, 1), torch.empty_like(state)
        for _ in range(_MOST_STEPS):
            w = self.descent(state, _STEP / 1e4, follow=items)
            reflected = 2 * w - state
            move = reflected + self._solve(v[items] - self.combine(reflected), self.penalty) - w
            self.last[items[waiting]], latent[items[waiting] - part[0]] = state[waiting], w[waiting]
            waiting &= ~(self.penalty * move.square().sum(1) <= _STEP)
            if not waiting.any():
                return self.combine(latent)
            state = anderson(state, -_RELAXATION * move)
            # Dropping items costs the acceleration its memory, so it waits for most of them.
            if len(items) > _FEW and 3 * waiting.sum() <= len(items):
                items, state, waiting = items[waiting], state[waiting], waiting[waiting]
                anderson = Anderson(state, 1)
        raise _unsettled()


class Generated:
    """The cone that the rows of `edges` generate. Coherent atoms stall a first-order method."""

    def __init__(self, edges: Tensor) -> None:
        lengths = edges.norm(dim=1, keepdim=True)
        self.edges = (edges / lengths).where(lengths > 1e-9 * lengths.max(), 0.0)

    def __call__(self, v: Tensor, tol: float, *, follow: bool = False) -> Tensor:
        from scipy.optimize import nnls

        matrix, most = self.edges.T.cpu().numpy(), 30 * len(self.edges)
        mixes = np.array([nnls(matrix, row, maxiter=most)[0] for row in v.cpu().numpy()])
        return torch.from_numpy(mixes).to(v) @ self.edges


class Transport:
    """The matrices whose lines sum to zero, with no negative entry where `anchor` is least."""

    def __init__(self, anchor: Tensor) -> None:
        self.floor = anchor <= (1 - 1e-5) * anchor.min()

    def __call__(self, v: Tensor, tol: float, *, follow: bool = False) -> Tensor:
        # FISTA with restarts, on the multipliers that push those entries up.
        matrices, axes = v.unflatten(1, self.floor.shape), (1, 2)
        enough = tol / 1e4 * matrices.square().sum(axes, True)
        push = ahead = -matrices
        age = torch.zeros_like(enough)
        for _ in range(_MOST_STEPS):
            moved = (ahead - centred(matrices + ahead)).relu() * self.floor
            if ((moved - ahead).square().sum(axes, True) <= enough).all():
                return centred(matrices + moved).flatten(1)
            age = (age + 1) * (((ahead - moved) * (moved - push)).sum(axes, True) <= 0)
            push, ahead = moved, moved + age / (age + 3) * (moved - push)
        raise _unsettled()


def _unsettled() -> ConvergenceError:
    return ConvergenceError(
        f"the projection on the tangent cone did not settle in {_MOST_STEPS} steps. The norm's "
        "atoms are badly conditioned, or its `project` is wrong: try gi.check_norm"
    )
