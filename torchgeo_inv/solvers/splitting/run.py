"""The Douglas–Rachford iteration on the items that are still being solved."""

import torch
from torch import Tensor

from torchgeo_inv.programs import Certificate, PenalizedProgram
from torchgeo_inv.solvers.splitting.anderson import Anderson
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.leading import Leading
from torchgeo_inv.solvers.splitting.newton import polish
from torchgeo_inv.solvers.splitting.resolvent import Resolvent, eigenvalues

_HARD_FROM = 400
"""From this iteration on, steps use G itself, and extrapolation is rarer."""

_HARD_PERIOD = 10
_OVERSHOOT, _RELAXED_UP_TO = 1.7, 100
"""On large matrices, such steps do as well as extrapolation, whose history is dear to hold."""
_MOST_DRIFT = 2.0**13
"""A block that stands still, as the residual does at λ = 0, would have its step grow for ever."""
_DEEP = 1e-2
"""A tiny λ needs steps of 1/λ, so that limit rises once its unit is below this share of λ_max."""
_MOST_GAIN = 1e12
"""The largest σ·eigenvalue. Beyond it, eigenvalues that were taken for zero make steps diverge."""


class Run:
    """The state z of an inclusion and its prox x, after `iteration` steps."""

    def __init__(self, inclusion: Inclusion, z: Tensor) -> None:
        self.inclusion, self.resolvent = inclusion, Resolvent(inclusion)
        self.iteration, self.drift = 0, torch.ones_like(inclusion.root)
        self.marked: tuple[Tensor, Tensor] | None = None
        program = inclusion.program
        self.leading = Leading(program.shape, z) if Leading.fits(program) else None
        self._restart(z)

    def _prox(self, z: Tensor) -> Tensor:
        if self.leading is not None and self.iteration < _HARD_FROM:
            x = self.leading(z, self.inclusion.radius)
            if x is not None:
                return x
        self.leading = None
        return self.inclusion.prox(z)

    def _restart(self, z: Tensor, x: Tensor | None = None) -> None:
        self.z, self.x = z, self._prox(z) if x is None else x
        period = 1 if self.iteration < _HARD_FROM else _HARD_PERIOD
        self.anderson = Anderson(self.inclusion.flat(z), period)
        self.misfit: tuple[Tensor, Tensor] | None = None

    def _step(self) -> Tensor:
        """The Douglas–Rachford step.

        Long steps magnify the rounding in σMx − ρc, and what of it X cannot see is not damped. So
        that term is carried along by the changes in x, whose rounding fades as they do.
        """
        z, x, inclusion = self.z, self.x, self.inclusion
        if not self.resolvent.stiff and self.iteration < _HARD_FROM:
            return self.resolvent.step(z, x)
        if self.misfit is None:
            misfit = inclusion.couple(x).sub_(inclusion.offset)
        else:
            misfit = inclusion.couple(x - self.misfit[0]).add_(self.misfit[1])
        self.misfit = x, misfit
        return self.resolvent((z - x).add_(misfit))

    def advance(self, until: int) -> None:
        """Iterate up to the count `until`."""
        inclusion = self.inclusion
        while self.iteration < until:
            if self.iteration == _HARD_FROM:
                self._restart(self.z, self.x)
            step = self._step()
            if self.leading is not None and self.iteration < _RELAXED_UP_TO:
                self.z = self.z.sub(step, alpha=_OVERSHOOT)
            else:
                ahead = self.anderson(inclusion.flat(self.z), inclusion.flat(step))
                self.z = inclusion.blocks(ahead, self.z)
            self.x = self._prox(self.z)
            self.iteration += 1

    def error(self, tol: float) -> Tensor:
        """Each item's certificate, or its cheaper part if that already puts all above `tol`."""
        program, (theta, dual) = self.inclusion.program, self.inclusion.point(self.x)
        if not isinstance(program, PenalizedProgram):
            return program.certify(theta, dual).error
        if self.leading is None:
            return program.judge(theta, dual).error
        # z − x is a subgradient at x, so it gives the norm without a decomposition.
        size = torch.linalg.vecdot(theta, self.z[0] - self.x[0]) / self.inclusion.radius[0]
        gap = program.gap(theta, dual, size)
        if (gap > tol).all():
            return gap
        return Certificate(gap, program.violation(dual)).error

    def polish(self, aim: Tensor) -> bool:
        """Try Newton's method down to each item's `aim`, and say whether it applied."""
        z = polish(self.resolvent, self.z, self.x, aim, self.iteration)
        if z is self.z:
            return False
        self._restart(z)
        return True

    def rebalance(self, kept: Tensor) -> None:
        """Adjust the steps to the motion since the last call, and go on with the items `kept`."""
        x, z, inclusion = self.x, self.z, self.inclusion
        factor = torch.ones_like(inclusion.root)
        if self.marked is not None:
            moves = x - self.marked[0], z - x - self.marked[1] + self.marked[0]
            factor = imbalance(*(move.norm(dim=2, keepdim=True) for move in moves))
        factor = self._bounded(factor)
        self.drift = (self.drift * factor)[:, kept]
        whole = len(kept) == z.shape[1]
        if not whole or (factor != 1).any():
            x, z = (x / factor)[:, kept], (x / factor + (z - x) * factor)[:, kept]
            program = inclusion.program if whole else inclusion.program.select(kept)
            self.inclusion = Inclusion(program, (inclusion.root * factor)[:, kept])
            self.resolvent = Resolvent(self.inclusion)
            if self.leading is not None:
                self.leading.select(kept)
            self._restart(z, x)
        elif self.iteration > _HARD_FROM:
            self.misfit = None  # It may hold the rounding of a long leap.
        self.marked = x, z

    def _bounded(self, factor: Tensor) -> Tensor:
        """`factor` on the roots, within the limits on their drift and on their product."""
        program, most = self.inclusion.program, torch.full_like(factor, _MOST_DRIFT)
        if not self.resolvent.direct:
            return factor.clamp(1 / (most * self.drift), most / self.drift)
        depth = (_DEEP * program.lam_max / program.unit).nan_to_num(1.0).clamp(min=1)
        most *= depth.sqrt()[:, None]
        factor = factor.clamp(1 / (most * self.drift), most / self.drift)
        gain = self.inclusion.sigma * factor[0] * factor[-1] * eigenvalues(program).amax(-1, True)
        return factor / (gain / _MOST_GAIN).where(gain > 2 * _MOST_GAIN, 1.0).sqrt()


def imbalance(own: Tensor, other: Tensor) -> Tensor:
    """A factor on each block's root that evens out its `own` move and its subgradient's."""
    # The floor and the power damp the change. A small one is not worth Anderson's history.
    floor = 0.005 * (own + other)
    factor = ((own + floor) / (other + floor)).nan_to_num_(1.0).pow_(0.35)
    return factor.where((factor.log().abs() > 0.2).any(0), 1.0)
