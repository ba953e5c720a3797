"""The default pilot for ℓ1: a Lasso that sets its own λ, and stops shrinking what is beyond doubt.

Shrinkage of large coefficients is most of a Lasso's error, and the pilot's error sets the length
of every interval. Freeing a wrong column costs coverage, so only decisive ones are freed.

The de-biasing formula asks for a fit and its degrees of freedom, not for an optimum. So all
responses take a few dozen ADMM steps together on one factorisation, and autograd follows them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.inference.decisive import decisive
from torchgeo_inv.inference.scores import unit_columns
from torchgeo_inv.programs import ConvergenceError
from torchgeo_inv.randomness import gaussian

_SHARE = 0.55
"""λ as a share of the size of pure noise in the dual norm."""
_STEPS = 5
_ROUNDS = 1000
_TOL = 0.02
_EXACT = 1e-11
_CANDIDATE = 1.0
_HOPEFUL = 2.0
_PASSES = 3


class _State(NamedTuple):
    """The items of a batch, in the units of unit columns.

    Attributes:
        theta: The sparse iterate, `(b, p)`.
        dual: The scaled dual iterate, `(b, p)`. The Douglas–Rachford variable is their sum.
        sigma: The noise level that sets λ, `(b, 1)`.
    """

    theta: Tensor
    dual: Tensor
    sigma: Tensor


class RelaxedLasso:
    """The fit for one design, `columns` `(p, n)`, that has already lost `spent` degrees of freedom.

    Without `weights`, `(p,)`, each column is penalised by its length, so units do not matter.
    """

    def __init__(self, columns: Tensor, weights: Tensor | None, spent: int) -> None:
        p, n = columns.shape
        self.unit, self.length = unit_columns(columns)
        self.rows, unit = n - spent, self.unit
        gram = unit.T @ unit if n <= p else unit @ unit.T
        self.step = _bulk(gram) * min(1, n / p)
        shifted = gram + self.step * torch.eye(len(gram)).to(gram)
        factor = torch.linalg.cholesky(shifted)
        # (UᵀU + ρI)⁻¹Uᵀ, transposed, from the smaller of the two Gram matrices.
        solved = torch.cholesky_solve(unit.T if n <= p else unit, factor)
        self.ridge = solved if n <= p else solved.T
        cost = torch.ones_like(self.length) if weights is None else weights / self.length
        noise = gaussian((64, n), unit) @ unit.T
        level = (noise.abs() / cost.where(cost > 0, torch.inf)).amax(1).mean()
        self.penalty = _SHARE * level * cost / self.step
        self.worth = _worth(noise[0].detach())

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """θ̂, `(b, p)`, and its degrees of freedom, `(b,)`, for responses `(b, n)`."""
        # Starting from too small a λ avoids the fixed point at which all signal counts as noise.
        sigma = 0.3 * torch.linalg.vector_norm(y, dim=1, keepdim=True) / y.shape[1] ** 0.5
        start = y @ self.ridge
        penalty = self.penalty.expand_as(start)
        state = self._settle(y, _State(start, torch.zeros_like(start), sigma), penalty)
        state = self._relax(y, state, penalty, _PASSES)
        return self._fit(y, state.theta - state.dual) / self.length, self._df(state.theta).round()

    def _relax(self, y: Tensor, state: _State, penalty: Tensor, passes: int) -> _State:
        """Free the decisive columns and settle again. That can make further columns decisive."""
        free = penalty == 0
        candidates = (state.theta.abs() > _CANDIDATE * state.sigma) | free
        # Only an item with a large coefficient still shrunken has anything to gain.
        hopeful = ((state.theta.abs() > _HOPEFUL * state.sigma) & ~free).any(1)
        items = (hopeful & (candidates.sum(1) < self.rows)).nonzero()[:, 0]
        if not passes or not len(items):
            return state
        freed = decisive(self.unit, y[items], candidates[items]) & ~free[items]
        items, freed = items[freed.any(1)], freed[freed.any(1)]
        if not len(items):
            return state
        theta, dual, sigma = (field[items] for field in state)
        y, penalty = y[items], penalty[items] * ~freed
        settled = self._settle(y, _State(theta + dual * freed, dual * ~freed, sigma), penalty)
        parts = zip(state, self._relax(y, settled, penalty, passes - 1), strict=True)
        return _State(*(whole.index_copy(0, items, part) for whole, part in parts))

    def _fit(self, y: Tensor, center: Tensor) -> Tensor:
        # This half of the iteration fits the stiff directions of X; the sparse half lags there.
        return torch.addmm(center, torch.addmm(y, center, self.unit, alpha=-1), self.ridge)

    def _df(self, theta: Tensor) -> Tensor:
        return (theta != 0).to(theta) @ self.worth

    def _settle(self, y: Tensor, state: _State, penalty: Tensor) -> _State:
        """Iterate each item until its fit and its λ = penalty·σ̂ are both at rest."""
        items, done = torch.arange(len(y), device=y.device), []
        point, sigma, previous = state.theta + state.dual, state.sigma, torch.zeros_like(y)
        gain, trend = torch.ones_like(sigma), torch.zeros_like(sigma)
        floor = _EXACT * y.detach().norm(dim=1)
        for _ in range(_ROUNDS):
            high = penalty * sigma
            low = -high
            for _ in range(_STEPS):
                dual = point.clamp(low, high)
                misfit = torch.addmm(y, point.add(dual, alpha=-2), self.unit, alpha=-1)
                move = torch.addmm(dual, misfit, self.ridge, beta=-1)
                before, point = point, point.add(move, alpha=1.7)
            theta = before - dual
            residual = torch.addmm(y, theta + move, self.unit, alpha=-1)
            size = torch.linalg.vector_norm(residual, dim=1)
            room = (self.rows - self._df(theta)).clamp(min=0.2 * self.rows).clamp(min=1)
            change = (size / room.sqrt())[:, None] - sigma
            with torch.no_grad():
                moving = (residual - previous).norm(dim=1) > _TOL * size
                moving |= self.step * move.abs().amax(1) > 2.5 * _TOL * sigma[:, 0]
                moving &= size > floor
                # σ̂ jumps with the support, and would cycle if each reversal did not damp it.
                gain, trend = gain.where(change * trend >= 0, gain * 0.7), change.sign()
            done.append([v[~moving] for v in (items, theta, dual, sigma)])
            if not moving.any():
                order, *fields = (torch.cat(field) for field in zip(*done, strict=True))
                return _State(*(field[order.argsort()] for field in fields))
            step = gain * change / sigma.where(sigma > 0, 1.0)
            dual = point.clamp(low, high)
            point, sigma, previous = point + step * dual, sigma * (1 + step), residual
            if not moving.all():
                items, y, point, sigma, previous, gain, trend, floor, penalty = (
                    v[moving]
                    for v in (items, y, point, sigma, previous, gain, trend, floor, penalty)
                )
        raise ConvergenceError(
            f"the pilot fit of response {int(items[0])} did not settle. Give lam, for instance "
            "gi.Calibrated(), to take the exact Lasso as the pilot"
        )


@torch.no_grad()
def _bulk(gram: Tensor) -> float:
    """The median non-zero eigenvalue, rounded so that it is locally constant in X."""
    values = torch.linalg.eigvalsh(gram)
    values = values[values > 1e-9 * values[-1]]
    return float(2 ** ((2 * values.median().log2()).round() / 2)) if len(values) else 1.0


def _worth(signature: Tensor) -> Tensor:
    """1/m for each of m copies of one column: ADMM selects them all, and they count as one."""
    values, order = signature.abs().sort()
    group = torch.cat([values.new_zeros(1), values.diff() > 1e-12]).cumsum(0).long()
    copies = group.bincount()[group].to(signature)
    return torch.empty_like(copies).scatter(0, order, (values > 0) / copies)
