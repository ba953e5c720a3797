"""The default pilot for ℓ1: a Lasso that sets its own λ, and stops shrinking what is beyond doubt.

Shrinkage of large coefficients is most of a Lasso's error, and the pilot's error sets the length
of every interval. Freeing a wrong column costs coverage, so only decisive ones are freed.

The de-biasing formula asks for a fit and its degrees of freedom, not for an optimum. So all
responses take a few dozen ADMM steps together on one factorisation, and autograd follows them.
"""

import copy
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.inference.admm import Steps
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.decisive import decisive
from torchgeo_inv.inference.unmasking import likely
from torchgeo_inv.operators import Span, first_copies
from torchgeo_inv.operators.dense import multiply
from torchgeo_inv.programs import ConvergenceError
from torchgeo_inv.randomness import gaussian

_SHARE = 0.55
"""λ as a share of the size of pure noise in the dual norm."""
_ROUNDS = 1000
_ROUGH = 0.2
_TOL = 0.04
_EXACT = 1e-11
_CANDIDATE = 1.0
_HOPEFUL = 2.0
_SPARE = 10
_PASSES = 4
_CASCADE = 1.4
"""Freeing one column can tip others over the threshold, which adds to its jump. By simulation."""
_STUCK, _BOLD, _CLEAR = 0.025, 0.7, 0.25
_BUSY, _WIDEST = 0.17, 10
"""A fit is tried again if it takes this share of the rows, and has fewer columns to a row."""
_EVEN, _PROMISING = 1.5, 2 / 3
_HALVED, _RARE = math.log(2), math.log(1e3)
_NEGLIGIBLE = 0.02
_CLOSE = 0.2
_RIVAL = 0.4


class _State(NamedTuple):
    """The items of a batch, in the units of unit columns.

    Attributes:
        theta: The sparse iterate, `(b, p)`.
        dual: The scaled dual iterate, `(b, p)`. The Douglas–Rachford variable is their sum.
        sigma: The noise level that sets λ, `(b, 1)`.
        residual: What the fit leaves of y, `(b, n)`.
        free: The columns that carry no penalty, `(b, p)`.
        search: The degrees of freedom that their choice has taken, `(b,)`.
    """

    theta: Tensor
    dual: Tensor
    sigma: Tensor
    residual: Tensor
    free: Tensor
    search: Tensor

    def take(self, items: Tensor) -> _State:
        return _State(*(field.index_select(0, items) for field in self))

    def put(self, items: Tensor, new: _State) -> _State:
        return _State(*(old.index_copy(0, items, v) for old, v in zip(self, new, strict=True)))

    def freeing(self, columns: Tensor) -> _State:
        """With no penalty on `columns` either."""
        theta, dual = self.theta + self.dual * columns, self.dual * ~columns
        return self._replace(theta=theta, dual=dual, free=self.free | columns)

    def shrunken(self) -> Tensor:
        """Whether large coefficients are still penalised: only they stand to gain from freedom."""
        return ((self.theta.abs() > _HOPEFUL * self.sigma) & ~self.free).any(1)


class RelaxedLasso:
    """The fit on `columns` that have already lost `spent` degrees of freedom.

    They are those of one design, or `stacked` with a design for each response. Without `weights`,
    `(p,)`, each column is penalised by its length, so units do not matter.
    """

    def __init__(self, columns: Columns, weights: Tensor | None, spent: int) -> None:
        p, n, unit = columns.p, columns.n, columns.unit
        self.length, self.gram, self.rows = columns.length, columns.gram.detach(), n - spent
        self.steps = Steps(columns)
        cost = torch.ones_like(self.length) if weights is None else weights / self.length
        noise = (gaussian((64, n), unit) @ unit.mT).movedim(-2, 0)
        level = (noise.abs() / cost.where(cost > 0, torch.inf)).amax(-1, True).mean(0)
        self.penalty = _SHARE * level * cost / self.steps.size
        # ADMM selects all m copies of a column, and they count as one.
        first = first_copies(noise[:3])
        copies = torch.zeros_like(first).scatter_add(-1, first, torch.ones_like(first))
        self.worth = (noise[0] != 0).to(noise) / copies.gather(-1, first)
        # A step moves a coefficient by about n/p of its way, so a small step proves less.
        self.pace = min(1.0, 2.5 * n / p)
        self.span = columns.span if self.rows >= p + _SPARE else None

    def __call__(self, y: Tensor, free: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """θ̂, `(b, p)`, and its degrees of freedom, `(b,)`, for responses `(b, n)`.

        The columns `free`, `(b, p)`, are already known to be decisive.
        """
        state = self._settle(y, self.released(y, free), 1.0, _TOL)
        df = (self._df(state.theta) + state.search).round()
        # This half of the iteration fits the stiff directions of X; the sparse half lags there.
        return self.steps.ridge(y, state.theta - state.dual) / self.length, df

    def released(self, y: Tensor, free: Tensor | None = None) -> _State:
        """A rough fit, whose decisive columns are free."""
        # Starting from too small a λ avoids the fixed point at which all signal counts as noise.
        sigma = 0.3 * torch.linalg.vector_norm(y, dim=1, keepdim=True) / y.shape[1] ** 0.5
        start = self.steps.ridge(y)
        unpenalised, search = (self.penalty == 0).expand_as(start), y.new_zeros(len(y))
        free = unpenalised if free is None else free | unpenalised
        state = _State(start, torch.zeros_like(start), sigma, torch.zeros_like(y), free, search)
        state = self._release(y, state, 1.0)
        # Near the limit of recovery, shrinkage swells σ̂ and leaves many columns on the threshold,
        # where the fit is erratic. A lower λ may get all of them clear of it, and counts only then.
        stuck = (state.search > _STUCK * self.rows).nonzero()[:, 0]
        if len(stuck):
            bold = self._take(stuck)._release(y[stuck], state.take(stuck), _BOLD)
            clear = (bold.search < _CLEAR * state.search[stuck]).nonzero()[:, 0]
            state = state.put(stuck[clear], bold.take(clear))
        return self._uncovered(y, state)

    def _uncovered(self, y: Tensor, state: _State) -> _State:
        """`state`, or where freeing the `likely` columns leads to far less noise, that one.

        Many coefficients of one size hide one another, and pass for noise until most are in.
        """
        p, free = state.theta.shape[1], state.free.sum(1)
        if self.span is not None or p >= _WIDEST * self.rows:
            return state
        # Strong factors leave the rest of each column short, so that fewer are selected.
        share = _BUSY * (_EVEN * self.steps.size[..., 0]).clamp(max=1).sqrt()
        busy = (self._df(state.theta) - free > share * (self.rows - free)).nonzero()[:, 0]
        if not len(busy):
            return state
        own, spread = self._take(busy), self._spread(state)[busy].detach()
        unit, seen = own.steps.unit.detach(), y[busy].detach()
        guess = likely(unit, own.gram, seen)
        spare = self.rows - guess.count_nonzero(1)
        misfit = (seen - multiply(guess, unit)).norm(dim=1)
        hopeful = (spare >= _SPARE) & (misfit < _PROMISING * spread * spare)
        if not len(more := hopeful.nonzero()[:, 0]):
            return state
        own, busy = self._take(busy[more]), busy[more]
        chosen, _ = decisive(own.steps.unit, y[busy], guess[more] != 0)
        bold = own._release(y[busy], state.take(busy).freeing(chosen), 1.0)
        gain, k = (spread[more] / own._spread(bold)).log(), bold.free.sum(1).to(y)
        # Among so many sets of k columns, one may fit a few rows by chance.
        sets = math.lgamma(p + 1) - (k + 1).lgamma() - (p - k + 1).lgamma()
        left = self.rows - own._df(bold.theta)
        clear = (gain > _HALVED) & (left >= _SPARE) & ((self.rows - k) * gain > sets + _RARE)
        return state.put(busy[clear], bold.take(clear.nonzero()[:, 0]))

    def _spread(self, state: _State) -> Tensor:
        """What the intervals' lengths are proportional to."""
        left = (self.rows - self._df(state.theta) - state.search).clamp(min=0)
        return torch.linalg.vector_norm(state.residual, dim=1) / left

    def _take(self, items: Tensor) -> RelaxedLasso:
        """That of the responses `items`, which rise."""
        if (steps := self.steps.take(items)) is self.steps:
            return self
        part, keep = copy.copy(self), partial(torch.index_select, dim=0, index=items)
        fields = self.length, self.gram, self.penalty, self.worth
        part.length, part.gram, part.penalty, part.worth = map(keep, fields)
        part.steps, part.span = steps, self.span and Span(*map(keep, vars(self.span).values()))
        return part

    def _release(self, y: Tensor, state: _State, share: float) -> _State:
        """Free the decisive columns, at `share` of λ. That sharpens the fit, and can make more."""
        items = torch.arange(len(y), device=y.device)
        for _ in range(_PASSES):
            own = self._take(items)
            part = own._settle(y[items], state.take(items), share, _ROUGH)
            freed, search = own._decisive(y[items], part)
            part = part.freeing(freed)._replace(search=search)
            state, items = state.put(items, part), items[freed.any(1) & part.shrunken()]
            if not len(items):
                break
        return state

    @torch.no_grad()
    def _decisive(self, y: Tensor, state: _State) -> tuple[Tensor, Tensor]:
        """The columns to free, and the degrees of freedom that the choice takes, `(b,)`."""
        free = state.free
        candidates = (state.theta.abs() > _CANDIDATE * state.sigma) | free
        hopeful = state.shrunken() & (candidates.sum(1) < self.rows)
        chosen, cost = decisive(self.steps.unit, y, candidates & hopeful[:, None])
        chosen = chosen & ~free
        cost = _CASCADE * cost * self.penalty * (self.steps.size * state.sigma)
        alone = ~self._crowded(state.theta, chosen | (cost > _NEGLIGIBLE))
        return chosen & alone, (cost * alone).sum(1)

    def _crowded(self, theta: Tensor, chosen: Tensor) -> Tensor:
        """The `chosen` columns that have a close relative with a coefficient of like size.

        The fit's split among such relatives is uncertain, and freeing some of them would move the
        others' shrinkage onto those.
        """
        size = theta.abs()
        least = size.where(chosen, torch.inf).amin(1, keepdim=True)
        values, index = size.topk(max(1, int((size > _RIVAL * least).sum(1).amax())))
        each = torch.arange(len(index), device=index.device)[:, None]
        columns = self.steps.unit.expand(len(index), -1, -1)[each, index]
        usual = self._usual(index)[:, :, None]
        close = (columns @ columns.mT).square() > usual + _CLOSE * (1 - usual)
        close.diagonal(dim1=1, dim2=2).fill_(False)
        # An item's answer must not depend on how far the others pad its list.
        listed = values > _RIVAL * least
        close &= listed[:, None] & listed[:, :, None]
        rivalled = (close & (values[:, None] > _RIVAL * values[:, :, None])).any(2)
        return torch.zeros_like(chosen).scatter(1, index, rivalled)

    def _usual(self, index: Tensor) -> Tensor:
        """The mean squared correlation of the columns `index` with all columns."""
        (p, n), (used, place) = self.steps.unit.shape[-2:], index.unique(return_inverse=True)
        if n > p:
            usual = self.gram[..., used, :].square().mean(-1)
        else:
            own = self.steps.unit[..., used, :]
            usual = (own @ self.gram * own).sum(-1) / p
        return usual.expand(len(index), -1).gather(1, place)

    def _df(self, theta: Tensor) -> Tensor:
        return ((theta != 0) * self.worth).sum(1)

    def _ceiling(self, y: Tensor) -> Tensor:
        """Least squares' σ̂, where there is one: unlike the Lasso's, it never includes signal."""
        if self.span is None:
            return y.new_full((len(y),), torch.inf)
        residual = self.span.residual(y)
        return torch.linalg.vector_norm(residual, dim=1) / (self.rows - self.span.rank).to(y).sqrt()

    def _settle(self, y: Tensor, state: _State, share: float, tol: float) -> _State:
        """Iterate each item until its fit and its λ = share·penalty·σ̂ are both at rest."""
        penalty = share * self.penalty * ~state.free
        own, items, done = self, torch.arange(len(y), device=y.device), []
        point, sigma, previous = state.theta + state.dual, state.sigma, state.residual
        gain, trend, image = torch.ones_like(sigma), torch.zeros_like(sigma), y[:, :0]
        floor, ceiling = _EXACT * y.detach().norm(dim=1), self._ceiling(y)
        tol *= self.pace
        for _ in range(_ROUNDS):
            high = penalty * sigma
            last = own.steps(y, point, image, high)
            theta, dual, residual = last.before - last.dual, last.dual, last.residual
            size = torch.linalg.vector_norm(residual, dim=1)
            room = (self.rows - own._df(theta)).clamp(min=0.2 * self.rows).clamp(min=1)
            change = (size / room.sqrt()).minimum(ceiling)[:, None] - sigma
            with torch.no_grad():
                moving = (residual - previous).norm(dim=1) > tol * size
                moving |= own.steps.size[..., 0] * last.move.abs().amax(1) > 2.5 * tol * sigma[:, 0]
                moving &= size > floor
                # σ̂ jumps with the support, and would cycle if each reversal did not damp it.
                gain, trend = gain.where(change * trend >= 0, gain * 0.7), change.sign()
            rest = (~moving).nonzero()[:, 0]
            if len(rest):
                fields = (items, theta, dual, sigma, residual)
                done.append([v.index_select(0, rest) for v in fields])
            if len(rest) == len(items):
                order, *joined = (torch.cat(field) for field in zip(*done, strict=True))
                order = order.argsort()
                theta, dual, sigma, residual = (field.index_select(0, order) for field in joined)
                return state._replace(theta=theta, dual=dual, sigma=sigma, residual=residual)
            step = gain * change / sigma.where(sigma > 0, 1.0)
            point, image = own.steps.rescaled(last, high, step)
            sigma, previous = sigma * (1 + step), residual
            if len(rest):
                going = moving.nonzero()[:, 0]
                own, keep = own._take(going), partial(torch.index_select, dim=0, index=going)
                items, y, floor, ceiling = map(keep, (items, y, floor, ceiling))
                point, image, sigma, previous = map(keep, (point, image, sigma, previous))
                gain, trend, penalty = map(keep, (gain, trend, penalty))
        raise ConvergenceError(
            f"the pilot fit of response {int(items[0])} did not settle. Give lam, for instance "
            "gi.Calibrated(), to take the exact Lasso as the pilot"
        )
