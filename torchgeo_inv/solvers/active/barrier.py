"""A Lasso's support by about a dozen interior-point steps, whatever λ and the condition of G.

Newton's method on a support is far cheaper, but swings without end once that fills the rows.
"""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.implicit import Map, unrecorded
from torchgeo_inv.operators import inner_products
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.active.penalty import Penalty
from torchgeo_inv.solvers.factors import cholesky_solve

_PER_ROW, _FEW = 6, 512
"""It takes so many columns for each row, or so many in all."""
_MOST_ENTRIES, _AT_ONCE = 2**23, 2**19
_OVERHEAD = 160**3
"""A step's fixed cost, as the cube of the side of a factorisation that takes as long."""
_USUAL_STEPS, _MOST_STEPS = 11, 30
_START, _GOAL, _SHARE, _CUT = 0.3, 1e-9, 0.995, 0.1


def interior_tries(program: Program, penalty: Penalty) -> int:
    """How many `interior_fit`s are worth taking. A second has the columns that the first missed."""
    design, m = program.gram.design, _width(program)
    readable = not (design.sharded or design.matrix_free) and min(design.n, m) * m <= _MOST_ENTRIES
    return 1 + (m < design.p) if readable and penalty.labels is None else 0


def interior_cost(program: Program, count: int, support: int) -> int:
    """That of a fit of `count` items, in Newton steps on a support of this size."""
    n, m, fixed = program.gram.design.n, _width(program), room(_OVERHEAD, program.b)
    own = n * n * (n + 2 * m) if n < m else m**3
    return _USUAL_STEPS * (fixed + count * own) // (2 * fixed + count * min(support, n) ** 3)


def interior_fit(program: Program, penalty: Penalty, start: Tensor, urgency: Tensor) -> Tensor:
    """Nearly the fit on the columns of most `urgency`, with zeros off its support, `(b, p)`.

    `start` gives only a scale. At λ = 0 there is no interior, and it is returned.
    """
    n, m, theta = program.gram.design.n, _width(program), torch.zeros_like(start)
    members, most = urgency.topk(m, sorted=False).indices, room(_AT_ONCE, start) // (min(n, m) * m)
    for items in torch.arange(len(start), device=start.device).split(max(1, most)):
        gram, index = program.gram.select(items), members[items]
        if n < m:
            matrix = gram.columns(index).mT / n**0.5
            scale = penalty.balance(matrix.square().sum(1))
        else:
            matrix = gram.block(index)
            scale = penalty.balance(matrix.diagonal(dim1=1, dim2=2))
            matrix *= scale[:, :, None]
        with unrecorded():
            places, matrix = (items[:, None], index), matrix.mul_(scale[:, None])
            b, weights = program.b[places] * scale, penalty.weights[index] * scale
            size = (start[places] / scale).abs_().maximum(b.abs()).amax(1, keepdim=True)
            theta[places] = _mehrotra(matrix, b, program.lam[items, None] * weights, size) * scale
    return theta.where(program.lam[:, None] > 0, start)


def _width(program: Program) -> int:
    design = program.gram.design
    return min(design.p, max(_PER_ROW * design.n, _FEW))


def _mehrotra(matrix: Tensor, b: Tensor, weights: Tensor, size: Tensor) -> Tensor:
    """θ near the minimum of ½θᵀGθ − bᵀθ + Σ weightⱼ|θⱼ|.

    With θ = u − v, a `pair` holds u and v, and then their slacks. These tend to weights ∓ (b − Gθ),
    and each step lowers the products of the two.

    Args:
        matrix: G, `(k, m, m)`, or a root of it with fewer rows, `(k, n, m)`.
        b: `(k, m)`.
        weights: The same.
        size: A guess at θ's largest entry, `(k, 1)`.
    """
    sign, slack = b.new_tensor([[1.0], [-1.0]]), weights[:, None].expand(-1, 2, -1)
    mean = (_START * size * weights.amin(1, keepdim=True))[:, None]
    pair, missed, goal = torch.stack([mean / slack, slack]), sign * b[:, None], _GOAL * mean
    least = _CUT * pair[0] / slack
    for _ in range(_MOST_STEPS):
        change = _direction(matrix, sign, pair, missed, mean).nan_to_num_(0, 0, 0)
        length = _reach(pair, change).mul_(mean > goal)
        pair, missed = pair.addcmul(length, change), missed.addcmul(missed, length, value=-1)
        mean, before = pair.prod(0).mean((1, 2), keepdim=True), mean
        if not ((mean > goal) & (mean != before)).any():
            break
    return (sign * pair[0]).where(pair[0] > least * pair[1], 0.0).sum(1)


def _direction(matrix: Tensor, sign: Tensor, pair: Tensor, missed: Tensor, mean: Tensor) -> Tensor:
    """The change in the `pair`, whose slacks are `missed` too high: a predictor and a corrector."""
    x, slack = pair
    ratio = x / slack
    resisted = _resistance(matrix, ratio.sum(1, keepdim=True))

    def solved(free: Tensor) -> Tensor:
        rise = sign * resisted((sign * free).sum(1, keepdim=True))
        return torch.stack([free.addcmul(ratio, rise, value=-1), rise.sub_(missed)])

    change = solved(free := (ratio * missed).sub_(x))
    ahead = pair.addcmul(_reach(pair, change), change).prod(0).mean((1, 2), keepdim=True)
    centre = ahead.div_(mean).pow_(3).mul_(mean)
    return solved(free.addcdiv_(centre - change.prod(0), slack))


def _resistance(matrix: Tensor, give: Tensor) -> Map:
    """G(I + DG)⁻¹ on rows `(k, 1, m)`, for a diagonal D that holds `give`."""
    wide = matrix.shape[1] < matrix.shape[2]
    system = inner_products(matrix * give.sqrt()) if wide else matrix.clone()
    system.diagonal(dim1=1, dim2=2).add_(1 if wide else give[:, 0].reciprocal())
    factor = torch.linalg.cholesky_ex(system).L
    return lambda v: cholesky_solve(factor, (v @ matrix.mT if wide else v / give).mT).mT @ matrix


def _reach(pair: Tensor, change: Tensor) -> Tensor:
    """The share of `change`, up to 1, that goes nearly all the way to a bound."""
    return (change / pair).amin((0, 2, 3)).div_(-_SHARE).clamp_(min=1).reciprocal_()[:, None, None]
