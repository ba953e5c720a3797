"""The σ̂ of least squares. It assumes no structure, so a dense θ cannot pass for noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Operator, apply, first_copies, identity, left_factor
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

_QUICK, _WIDEST, _MOST_ENTRIES = 512, 2048, 2**24
"""The p up to which it is quicker than a search over λ, and the most p and np in any case."""
_FEWEST, AMPLE = 3, 10
"""Rows to spare. With fewer than three, an estimate that wins by chance is far too low."""
_LEVEL = 0.005
"""The chance that a right σ̂ is overruled."""
_COPIED = 0.25
_RIDGE, _APART = 1e-11, 0.999
_FLOOR = 1e-8
"""A share of y's size. It keeps λ above rounding error where there is no noise."""


@dataclass(frozen=True)
class Unpenalised:
    """What least squares says of the noise.

    Attributes:
        residual: `(*batch, n)`.
        shares: Each column's share of the rank, `(*designs, p)`.
        dof: The residual's degrees of freedom, `(*designs,)`.
        sigma: Its length over their root, `(*batch,)`.
        fair: Where few of the rows to spare are copies or zero, and so leave no residual.
        ample: Where it is `fair`, far from rounding, and leaves half of the rows. No fit could then
            say much more.
    """

    residual: Tensor
    shares: Tensor
    dof: Tensor
    sigma: Tensor
    fair: Tensor
    ample: Tensor

    @classmethod
    def of(cls, problem: Problem) -> Unpenalised | None:
        """None if there are too few rows, if it is not worth its cost, or if rounding forbids it.

        On a nearly square design, a dense θ gains nothing along the path until it is almost all in.
        That is worth a slow check.
        """
        design, X, y = problem.design, left_factor(problem.design), problem.y
        m = design.n // X.n
        spare = (problem.rows - problem.spent - design.p) / m
        enough = spare >= _FEWEST / m
        if not (enough.any() and _affordable(X, float(spare.amin()))):
            return None
        gram = problem.gram().by_design(y)
        if (found := _inverse(gram, X)) is None:
            return None
        half, shares = found
        each = y.expand(*problem.batch_shape, -1).unflatten(-1, (-1, m)).movedim(-1, 0)
        idle = _copies(X, each) - (problem.spent + problem.dropped) / m
        fair = enough & (idle <= _COPIED * spare)
        # Each pass takes out more of the ridge, and makes one more derivative exact.
        for _ in range(3):
            each = each - X.matvec(apply(half.mT, apply(half, X.rmatvec(each))))
        residual = each.movedim(0, -1).flatten(-2)
        dof = (problem.rows - problem.spent - (m * shares.sum(-1)).round()).clamp(min=1)
        sigma = torch.linalg.vector_norm(residual, dim=-1) / dof.sqrt()
        floor = _FLOOR * torch.linalg.vector_norm(y, dim=-1) / design.n**0.5
        # Along nearly dependent columns, the ridge leaves signal in the residual.
        apart = ((shares > _APART) | (gram.diagonal(dim1=-2, dim2=-1) == 0)).all(-1)
        ample = fair & apart & (sigma > floor) & (spare >= max(X.p, AMPLE))
        shares = shares.repeat_interleave(m, -1)
        return cls(residual, shares, dof, sigma.maximum(floor), fair, ample)

    def rejects(self, sigma: Tensor) -> Tensor:
        """Where the residual is too small for noise of the level `sigma`."""
        half = self.dof / 2
        chance = torch.special.gammainc(half, half * (self.sigma / sigma).detach() ** 2)
        return (chance < _LEVEL) & self.fair


def _affordable(X: Operator, spare: float) -> bool:
    if X.summarised and X.batch_shape.numel() * X.p**2 <= _MOST_ENTRIES:
        return True
    widest = _WIDEST if 2 * spare <= X.p else _QUICK
    return X.p <= widest and X.n * X.p <= _MOST_ENTRIES and not X.diagonal


@torch.no_grad()
def _copies(X: Operator, responses: Tensor) -> Tensor:
    """How many rows repeat an earlier one, in X and in the first `responses`, `(m, *batch, n)`."""
    marks = torch.broadcast_tensors(X.matvec(gaussian((X.p,), responses)), *responses[:3])
    return (first_copies(torch.stack(marks)) != torch.arange(X.n, device=marks[0].device)).sum(-1)


def _inverse(gram: Tensor, X: Operator) -> tuple[Tensor, Tensor] | None:
    """H, such that HᵀH inverts XᵀX = n·`gram` on its range, and the columns' shares of its rank."""
    scale = or_one(gram.diagonal(dim1=-2, dim2=-1)).rsqrt()[..., None, :]
    eye, ridge = identity(X.p, gram), max(_RIDGE, 8 * X.eps * X.p**0.5)
    factor, failed = torch.linalg.cholesky_ex((gram * scale * scale.mT).add_(eye, alpha=ridge))
    if failed.any():
        return None
    half = torch.linalg.solve_triangular(factor, eye, upper=False)
    return half * (scale / X.n**0.5), 1 - ridge * half.square().sum(-2)
