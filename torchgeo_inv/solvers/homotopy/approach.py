"""A basis close to the linear program's optimal one, by splitting steps on working sets.

Between the Lasso's vertex and the Dantzig selector's lie about as many pivots as there are
non-zeros, or ten times as many on correlated columns. Some 200 steps save most of them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.implicit import unrecorded
from torchgeo_inv.operators import inner_products
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.active import lowest_level
from torchgeo_inv.solvers.factors import pivot_rows
from torchgeo_inv.solvers.homotopy.screening import priorities
from torchgeo_inv.solvers.homotopy.working_set import Basis, WorkingSet

_ROUNDS, _RUNS, _STEPS = 8, 5, 30
_GAIN = 2.0
"""The geometric mean of the primal and the dual step, on columns of unit length."""

_STIFF = 6.0
"""The length of a row of G from which float32 cannot hold the inverse, and the steps diverge."""

_ADAPTATION = 0.3
_LEAST_PIVOT = 1e-7


def approach(program: Program, point: Tensor, priority: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From θ and μ, `(2, b, p)`: the signs of a basis, priorities, and which items found one."""
    p, missing, settled = priority.shape[1], 0, False
    ratio = lowest_level(program)[:, None]
    for attempt in range(_ROUNDS):
        held = int(priority.isinf().sum(1).amax())
        work = WorkingSet.of(program, priority, held + held // 8 + 32 + min(missing, held // 2))
        start = point.gather(2, work.members.expand(2, -1, -1)) / work.scale
        with unrecorded():
            sparse, smooth, ratio = _split(work, start, ratio, _RUNS if settled else 1)
        point = work.extend(sparse * work.scale, p)
        # What the prox cuts off would show in every correlated column as a broken constraint.
        smooth = work.extend(smooth * work.scale, p)
        priority, broken = priorities(program, smooth, Basis(*point), True)
        missing = int(broken.scatter_(1, work.members, False).sum(1).amax())
        if settled and missing <= 8 + held // 50:
            break
        settled = missing <= held // 4 or attempt + 3 >= _ROUNDS
    signs = work.extend(_basis_near(work, sparse, ratio), p)
    # At the optimum θ and μ have as many non-zeros. Far from that, the steps have told nothing.
    fewer, more = sparse.count_nonzero(2).aminmax(dim=0)
    return signs, priority, (fewer > 0) & (more <= 16 + 1.5 * fewer)


def _split(
    work: WorkingSet, start: Tensor, ratio: Tensor, runs: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs of Peaceman–Rachford steps, each with Halpern's pull to its start.

    They solve the equation of `splitting.Inclusion`. `ratio`, `(b, 1)`, is the size of a change in
    θ over that of one in μ. It sets the two steps, whose product is fixed, so that one inverse
    serves throughout.

    Returns:
        θ and μ, `(2, b, m)`, after the prox and after the linear solve; and the adapted `ratio`.
        An item that overflows gets zeros.
    """
    stiff = bool((work.gram.norm(dim=2) > _STIFF).any())
    gram = work.gram.to(torch.float64 if stiff else torch.float32, copy=True).mul_(_GAIN)
    system = inner_products(gram)
    system.diagonal(dim1=1, dim2=2).add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(system).L).mT
    del system
    # Blocks lie along the middle axis, in units that make their changes of size 1.
    unit = work.cost.amin(1, keepdim=True)[:, None] * torch.stack([ratio, ratio**0], 1)
    x = (start.transpose(0, 1) / unit).to(gram)
    radius = (torch.stack([work.cost, work.lam * work.cost], 1) / unit.flip(1)).to(gram)
    offset = (torch.stack([0 * work.b, work.b], 1) / unit.flip(1)).to(gram)
    turn, tilt = (
        1 - 2 * torch.arange(2, device=x.device)[:, None].to(x),
        torch.ones_like(x[..., :1]),
    )
    slope = offset.addcmul((x @ gram).flip(1), turn / _GAIN).clamp(-radius, radius)
    for _ in range(runs):
        root = _GAIN**0.5 * tilt
        high, low, pull = root * radius, -root * radius, root * offset
        anchor = z = x / root + slope * root
        for i in range(1, _STEPS + 1):
            reflected = z.sub(z.clamp(low, high), alpha=2)
            right = reflected + pull
            right.addcmul_(torch.bmm(right, gram).flip(1), turn)
            image = torch.baddbmm(reflected, right, inverse, beta=-1, alpha=2)
            z = anchor.lerp(image, i / (i + 1)) if i < _STEPS else z.lerp(image, 0.5)
        cut = z.clamp(low, high)
        before, (x, slope) = (x, slope), ((z - cut) * root, cut / root)
        moved = torch.cat([x - before[0], _GAIN * (slope - before[1]).flip(1)], 2)
        moved = moved.norm(dim=2, keepdim=True) / tilt
        tilt = tilt * (moved / moved.flip(1)).nan_to_num_(1.0).clamp_(1e-3, 1e3) ** (
            _ADAPTATION / 2
        )
    points = torch.stack([x, (image + reflected) / 2 * root]).nan_to_num_(0, 0, 0) * unit
    sparse, smooth = points.transpose(1, 2)
    return sparse, smooth, ratio * tilt[:, 0].square()


def _basis_near(work: WorkingSet, point: Tensor, ratio: Tensor) -> Tensor:
    """The signs, `(2, b, m)`, of a regular basis among the large entries of θ and μ.

    Elimination takes as many rows as θ has non-zeros, the large ones first, from the rows of G
    weighted by μ and from faint rows that each set an entry of θ to zero.
    """
    sizes = point.abs() / (torch.stack([ratio, ratio**0]) * work.cost)
    k = max(1, int(sizes.count_nonzero(2).amax()))
    (primal, dual), index = sizes.topk(k)
    block = work.block(index[1], index[0]).mul_(dual[:, :, None]).mul_(primal.sign()[:, None])
    block = pad(block, (0, 0, 0, k))
    block.diagonal(-k, 1, 2).copy_((_LEAST_PIVOT / primal).clamp_(max=1))
    tight, dropped = pivot_rows(block).chunk(2, 1)
    kept = torch.stack([~dropped, tight]).to(point)
    return torch.zeros_like(point).scatter_(2, index, kept).mul_(point.sign())
