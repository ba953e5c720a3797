"""A cheap guess at the optimal basis, from which the homotopy has only a short way to go."""

import torch
from torch import Tensor

from torchgeo_inv.programs import PenalizedProgram, Point, Program
from torchgeo_inv.solvers.active import Penalty, lowest_level, search
from torchgeo_inv.solvers.factors import cholesky_solve
from torchgeo_inv.solvers.homotopy.working_set import Basis, WorkingSet, weights_of

_PRUNINGS = 4
_DEPENDENT = 3e-3


def screen(program: Program, start: Tensor | None) -> tuple[Tensor, Tensor, bool]:
    """A Lasso fit, or `start`; each column's priority; and whether the support is independent.

    The Lasso meets the Dantzig constraint with equality on its support, so its support is a
    feasible basis of either program.
    """
    penalty = Penalty.of(program)
    if start is None:
        lasso = PenalizedProgram(program.norm, program.gram, program.b, lowest_level(program))
        theta, residual, _, solved = search(lasso, penalty, None, 1e-6, 1e-3, guess=True)
        exact = bool(solved.all())
    else:
        theta, residual, exact = start, program.residual(start), False
    return theta, (residual.abs() / penalty.weights).masked_fill_(theta != 0, torch.inf), exact


def independent_support(work: WorkingSet, theta: Tensor, rank: int) -> Basis:
    """A basis from the support of `theta`, `(b, m)`, less columns that larger ones span.

    It has at most `rank` columns.
    """
    size, order = (theta / work.scale).abs().sort(dim=1, descending=True)
    k = min(rank, max(1, int((size > 0).any(0).sum())))
    order = order[:, :k]
    block = work.block(order, order)
    block.diagonal(dim1=1, dim2=2).add_(1e-12)
    factor, failed = torch.linalg.cholesky_ex(block)
    kept = (factor.diagonal(dim1=1, dim2=2).square() > _DEPENDENT) & (failed == 0)[:, None]
    own = theta.gather(1, order).sign() * kept
    # A rough fit spreads over correlated columns. The exact fit on them shows which have no place.
    b, bound = work.b.gather(1, order), work.lam * work.cost.gather(1, order)
    for _ in range(_PRUNINGS):
        used = own.abs()
        system = block * used[:, :, None] * used[:, None] + (1 - used).diag_embed()
        right = ((b - bound * own) * used)[:, :, None]
        exact = cholesky_solve(torch.linalg.cholesky_ex(system).L, right)[:, :, 0]
        wrong = exact * own < 0
        if not wrong.any():
            break
        own = own * ~wrong
    signs = torch.zeros_like(theta).scatter_(1, order, own)
    return Basis(signs, signs)


def resume(program: Program, start: Point) -> tuple[Basis, Tensor]:
    """The basis of an earlier solution of the linear program, and each column's priority."""
    primal, dual = start.theta.sign(), start.dual.sign()
    square = primal.abs().sum(1, keepdim=True) == dual.abs().sum(1, keepdim=True)
    basis = Basis(primal, dual.where(square, primal))
    return basis, priorities(program, torch.stack([start.theta, start.dual]), basis, True)[0]


def priorities(
    program: Program, point: Tensor, basis: Basis, linear: bool, precision: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """How near each column is to breaking a constraint at `point`, and whether it does.

    `point` holds θ and μ as `(2, ..., b, p)`. The columns of the basis come first.
    """
    weights = weights_of(program)
    products = program.gram(point if linear else point[:1])
    bound = program.lam[..., None] * weights
    residual = (program.b - products[0]).abs_()
    size = program.b.abs()
    rounding = precision * (bound + size + 1e-4 * size.amax(-1, keepdim=True))
    broken = residual > bound + rounding
    priority = residual.div_(weights)
    # With λ far below the residuals, the worst of them sets the scale for the dual's violations.
    unit = torch.maximum(program.lam[..., None], priority.amax(-1, keepdim=True) / 2)
    priority /= unit.clamp(min=torch.finfo(unit.dtype).tiny)
    if linear:
        slope = products[1].abs_().div_(weights)
        steepest = slope.amax(-1, keepdim=True)
        broken |= slope > 1 + 100 * precision
        priority = torch.maximum(priority, slope.div_((steepest / 2).clamp(min=1)))
    return priority.masked_fill_(basis.primal.logical_or(basis.dual), torch.inf), broken
