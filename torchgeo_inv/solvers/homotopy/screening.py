"""A cheap guess at the optimal basis, from which the homotopy has only a short way to go."""

import torch
from torch import Tensor

from torchgeo_inv.programs import PenalizedProgram, Point, Program
from torchgeo_inv.solvers.homotopy.working_set import Basis, WorkingSet, pieces, weights_of
from torchgeo_inv.solvers.proximal import lasso_steps
from torchgeo_inv.solvers.splitting import Splitting

_ROUNDS = 12
_MOST_PRODUCTS = 256
_DESCENT = 0.1
_LOWEST_LEVEL = 1e-3
_PRUNINGS = 4
_DEPENDENT = 3e-3


def room_for(support: int) -> int:
    """A working set's size that leaves a support room to change."""
    return 32 + support + support // 2


def screen(program: Program) -> tuple[Tensor, Tensor]:
    """A rough Lasso fit on growing working sets, and each column's priority; both `(b, p)`.

    The Lasso meets the Dantzig constraint with equality on its support, so its support is a nearly
    feasible basis of either program.
    """
    weights = weights_of(program)
    theta, priority = torch.zeros_like(program.b), program.b.abs() / weights
    reach = priority.amax(1)
    goal = torch.maximum(program.lam, _LOWEST_LEVEL * reach)
    size, support = 48, torch.zeros_like(reach, dtype=torch.long)
    for _ in range(_ROUNDS):
        # Without stored columns, a large working set costs more products than a first-order method.
        by_products = size > _MOST_PRODUCTS and not program.gram.design.stored
        if by_products:
            lasso = PenalizedProgram(program.norm, program.gram, program.b, goal)
            theta = Splitting(max_iter=200)(lasso, 1e-3, Point(theta, theta, support)).theta
        else:
            # Lowering λ by stages keeps each fit sparse.
            _improve(program, theta, priority, torch.maximum(goal, _DESCENT * reach), size)
        priority = (program.b - program.gram(theta)).abs_().div_(weights)
        reach, selected = priority.amax(1), theta != 0
        priority.masked_fill_(selected, torch.inf)
        support = selected.sum(1)
        missing = (priority > goal[:, None]).sum(1) - support
        counts = torch.stack([support, missing, missing - support // 16])
        most, most_missing, excess = counts.amax(1).tolist()
        if by_products or excess <= 2 or most > program.gram.design.n:
            break
        size = max(size, room_for(most) + min(most_missing, most) // 2)
    return theta, priority


def _improve(program: Program, theta: Tensor, priority: Tensor, lam: Tensor, size: int) -> None:
    """Take `theta`, in place, towards the Lasso at `lam` on the `size` most urgent columns."""
    count, p = theta.shape
    for items in pieces(torch.arange(count, device=theta.device), min(size, p)):
        part = program if len(items) == count else program.select(items)
        work = WorkingSet.of(part, priority[items], size)
        start = theta[items].gather(1, work.members) / work.scale
        bound = lam[items, None] * work.cost
        steps = 12 + work.members.shape[1] // 4
        # A guess needs only single precision, once it is in units that suit it.
        unit = work.b.abs().amax(1, keepdim=True)
        b, bound, start = (torch.stack([work.b, bound, start]) / unit).float()[:, :, None]
        fit = lasso_steps(work.gram.float(), b, bound, start, steps)
        theta[items] = work.extend(fit[:, 0].nan_to_num_(0, 0, 0) * (work.scale * unit), p)


def independent_support(work: WorkingSet, theta: Tensor, rank: int) -> Basis:
    """A basis from the support of `theta`, `(b, m)`, less columns that larger ones span.

    It has at most `rank` columns.
    """
    size, order = (theta / work.scale).abs().sort(dim=1, descending=True)
    k = min(rank, max(1, int((size > 0).any(0).sum())))
    order = order[:, :k]
    block = work.gram.gather(1, order[:, :, None].expand(-1, -1, theta.shape[1]))
    block = block.gather(2, order[:, None, :].expand(-1, k, -1))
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
        exact = torch.cholesky_solve(right, torch.linalg.cholesky_ex(system).L)[:, :, 0]
        wrong = exact * own < 0
        if not wrong.any():
            break
        own = own * ~wrong
    signs = torch.zeros_like(theta).scatter_(1, order, own)
    return Basis(signs, signs)


def resume(program: Program, start: Point, linear: bool) -> tuple[Basis, Tensor]:
    """The basis of an earlier solution, and each column's priority."""
    primal = start.theta.sign()
    dual = start.dual.sign() if linear else primal
    square = primal.abs().sum(1, keepdim=True) == dual.abs().sum(1, keepdim=True)
    basis = Basis(primal, dual.where(square, primal))
    return basis, priorities(program, torch.stack([start.theta, start.dual]), basis, linear)[0]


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
