"""Mehrotra's method on the polyhedral programs, and its gradient."""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.implicit import Map, attach
from torchgeo_inv.norms import LInf, Norm
from torchgeo_inv.norms.permutations import CentredPermutations
from torchgeo_inv.programs import DantzigProgram, Point, Program, joined
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.conic import Conic
from torchgeo_inv.solvers.interior.assignment import Assignment
from torchgeo_inv.solvers.interior.box import Box
from torchgeo_inv.solvers.interior.form import SLACK, Form
from torchgeo_inv.solvers.interior.stiff import StiffAssignment, StiffBox, lopsided
from torchgeo_inv.solvers.interior.wide import Wide, WideAssignment, WideBox, is_wide
from torchgeo_inv.solvers.splitting import Splitting
from torchgeo_inv.validation import at_least

_MOST_UNKNOWNS = 4096
_BATCH_ENTRIES, _WIDE_ARRAYS = 2**22, 3
_LEFT_OVER, _ROUGH = 1e-6, 1e-5
_FREE, _RIDGE = 1e6, 1e-7
_HEAVIEST, _ABOVE, _DECIDING = 1e10, 100, 6
_FULL_RUN = 100
_CORRECTORS, _UNKNOWNS_EACH = 4, 200
"""A corrector costs p² and a step p³, so a larger problem affords more of them."""

_FURTHER, _SPREAD = 0.3, 3.0

type _Kind = type[Form]
_STIFF: dict[_Kind, _Kind] = {Box: StiffBox, Assignment: StiffAssignment}


class InteriorPoint(Solver):
    """Mehrotra's predictor-corrector method: the default for `LInf` and `Birkhoff`.

    It takes p up to 4,096, and more if p ≥ 2.5n + 200 and n·p ≤ 4,096².
    An item too ill-conditioned for it is handed to `Splitting`, or for `Birkhoff` to `Conic`.

    Args:
        max_iter: The most Newton steps. Below the default, nothing is handed over.

    Example:
        >>> layer = gi.Dantzig(gi.LInf(), 0.0, solver=gi.InteriorPoint())
        >>> layer(torch.tensor([[1.0, -2.0]]), torch.tensor([3.0]))
        tensor([ 1., -1.])
    """

    advice = "Raise max_iter or tol, or put the columns of X on similar scales."

    def __init__(self, max_iter: int = _FULL_RUN) -> None:
        super().__init__()
        self.max_iter = at_least(max_iter, 1, "max_iter")

    @staticmethod
    def fits(norm: Norm) -> bool:
        """Whether it takes `norm`."""
        return isinstance(norm, LInf | CentredPermutations)

    @staticmethod
    def holds(program: Program) -> bool:
        """Whether the arrays of a step, p × p or else n × p, are small enough."""
        design = program.gram.design
        return (design.n if is_wide(program) else design.p) * design.p <= _MOST_UNKNOWNS**2

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        p = program.b.shape[1]
        if not self.fits(program.norm):
            raise TypeError("InteriorPoint needs gi.LInf or gi.Birkhoff as the norm")
        if not self.holds(program):
            raise ValueError(
                f"InteriorPoint takes p ≤ {_MOST_UNKNOWNS}, not {p}, unless n is far smaller: "
                "leave solver out"
            )
        box = isinstance(program.norm, LInf)
        kinds: list[_Kind] = [WideBox if box else WideAssignment] if is_wide(program) else []
        if p <= _MOST_UNKNOWNS:
            plain, linear = Box if box else Assignment, isinstance(program, DantzigProgram)
            if not (linear and not box and lopsided(program)):
                kinds.append(plain)
            if linear:
                kinds.append(_STIFF[plain])
        if self.max_iter < _FULL_RUN:
            return self._in_parts(kinds[:1], program, tol)[0]
        point, error = self._in_parts(kinds, program, tol)
        lost = (error > tol).nonzero()[:, 0]
        if not len(lost):
            return point
        other = Conic() if program.norm.conic_only else Splitting()
        return point.updated(lost, other(program.select(lost), tol, None))

    def _in_parts(self, kinds: list[_Kind], program: Program, tol: float) -> tuple[Point, Tensor]:
        count, p = program.b.shape
        side = _WIDE_ARRAYS * program.gram.design.n if issubclass(kinds[0], Wide) else p
        most = max(1, room(_BATCH_ENTRIES, program.b) // (side * p))
        parts = torch.arange(count, device=program.b.device).split(most)
        solved = [self._solve(kinds, program.select(items), tol) for items in parts]
        return joined([point for point, _ in solved]), torch.cat([error for _, error in solved])

    def _solve(self, kinds: list[_Kind], program: Program, tol: float) -> tuple[Point, Tensor]:
        """Points and their errors in the first of `kinds`. Items that stall go on to the next."""
        kind, *others = kinds
        with torch.no_grad():
            form = kind(program)
            x, slack, price, iterations, error, done = _mehrotra(program, form, self.max_iter)
            theta, dual = form.point(x, price)
        if program.tracked:
            weights = _weights(program, form, (x, slack, price), tol)
            theta = _differentiable(kind, program, theta, *weights)
        point = Point(theta, dual, iterations)
        # Newton's matrix has the condition of G², which can be past float64. A linear program may
        # then stall within `tol`, yet far from its vertex, on an edge that is nearly flat.
        stalled = ((error > tol) | (form.linear & ~done & (error > form.harmless))).nonzero()[:, 0]
        if not (others and len(stalled)):
            return point, error
        new, new_error = self._in_parts(others, program.select(stalled), tol)
        sound = new_error <= error[stalled].clamp(min=tol)
        items, new = stalled[sound], Point(*(v[sound] for v in new))
        return point.updated(items, new), error.index_copy(0, items, new_error[sound])

    def extra_repr(self) -> str:
        return f"max_iter={self.max_iter}"


def _mehrotra(program: Program, form: Form, limit: int) -> tuple[Tensor, ...]:
    """Each item's best x, slacks and prices, their step and error, and whether they are settled."""
    x = torch.zeros_like(form.q)
    slack, price = torch.ones_like(form.h), form.first_price
    best, least = [x, slack, price], torch.full_like(x[:, :1], torch.inf)
    found, done = (torch.zeros_like(least, dtype=kind) for kind in (torch.long, torch.bool))
    for i in range(limit + 1):
        mean = (slack * price).mean(1, keepdim=True)
        # Far from the solution there is nothing to certify or to refine.
        near = i == limit or not (mean > form.near).all()
        if near:
            error = program.certify(*form.point(x, price)).error[:, None]
            better = (error < least) & ~done
            best = [
                new.where(better, old) for new, old in zip((x, slack, price), best, strict=True)
            ]
            least, found = error.where(better, least), found.masked_fill(better, i)
            done = form.settled(least, *best)
            # Close to the solution, an item that has stopped gaining has met the limit of rounding.
            spent = ((least < 1e-8) & (i - found > 1)) | error.isinf()
            if i == limit or (done | spent).all():
                break
        form.rough = form.rough and bool((mean > _ROUGH).all())
        x, slack, price = _step(form, x, slack, price, near)
    return *best, found[:, 0], least[:, 0], done[:, 0]


def _step(form: Form, x: Tensor, slack: Tensor, price: Tensor, refine: bool) -> tuple[Tensor, ...]:
    """The next x, slacks and prices: a predictor, and then correctors."""
    primal, dual = form.apply(x) + slack - form.h, form.q + form.curve(x) + form.adjoint(price)
    soft = slack + form.give * price
    weight, product, pair = price / soft, slack * price, torch.stack([slack, price])
    solve, mean = form.factorise(weight), product.mean(1, keepdim=True)

    def direction(target: Tensor) -> tuple[Tensor, Tensor]:
        """The change in x, and in slacks and prices, that lowers their products by `target`."""
        pull = weight * primal - target / soft
        move = solve(-dual - form.adjoint(pull))
        image = form.apply(move)
        rise = pull.addcmul_(weight, image)
        return move, torch.stack([form.give * rise - primal - image, rise])

    def reach(change: Tensor, share: float = 0.999) -> Tensor:
        """The primal and the dual length, at most 1, that go `share` of the way to a bound."""
        speeds = (-change / pair).amax(2, keepdim=True)
        speeds = speeds if form.linear else speeds.amax(0).expand_as(speeds)
        return (speeds / share).clamp(min=1).reciprocal()

    _, change = direction(product)
    ahead = pair.addcmul(reach(change, 1), change).prod(0).mean(1, keepdim=True)
    centre = (ahead / mean) ** 3 * mean
    target = product + change.prod(0) - centre
    move, change = direction(target)
    lengths = reach(change)
    for _ in range(min(_CORRECTORS, form.p // _UNKNOWNS_EACH)):
        # Gondzio's corrector evens out the products that would block a longer step.
        trial = pair.addcmul((lengths + _FURTHER).clamp(max=1), change).prod(0)
        low, high = centre / _SPREAD, centre * _SPREAD
        other = target + (trial - trial.clamp(low, high)).minimum(high)
        new_move, new_change = direction(other)
        longer = reach(new_change)
        better = longer.sum(0) > lengths.sum(0) + 0.01
        if not better.any():
            break
        target, move = other.where(better, target), new_move.where(better, move)
        change, lengths = new_change.where(better, change), longer.where(better, lengths)
    left, fix, rise = -dual, move, change[1]
    for _ in range(max(refine, form.refinements)):
        # Refinement recovers what forming the normal equations lost. A residual that was computed
        # afresh would bring new rounding to each round.
        left = left - form.curve(fix) - form.adjoint(rise)
        fix = solve(left)
        image = form.apply(fix)
        rise = weight * image
        move, change = move + fix, change + torch.stack([form.give * rise - image, rise])
        lengths = reach(change)
    return x + lengths[0] * move, *pair.addcmul(lengths, change)


@torch.no_grad()
def _weights(
    program: Program, form: Form, state: tuple[Tensor, ...], tol: float
) -> tuple[Tensor, Tensor]:
    """Each price over its slack, as a share of its unit, and that unit.

    A large column ends the search while one may be undecided, so that calls for further steps.
    """
    unit = form.units(state[0], state[2])
    share, least = state[2] / state[1] / unit, (state[1] * state[2]).mean(1, keepdim=True)
    # Where G is flat along θ, a constraint that barely binds may not show yet.
    firm = (form.typical / unit).clamp(min=1) / SLACK**2
    for _ in range(_DECIDING):
        undecided = ((share > SLACK) & (share < firm)).any(1, keepdim=True)
        if not undecided.any():
            break
        form.rough = False
        x, slack, price = state = _step(form, state[0], state[1], state[2], True)
        # Past the limit of rounding, a step can fall back and still be within `tol`.
        mean = (slack * price).mean(1, keepdim=True)
        sound = (program.certify(*form.point(x, price)).error[:, None] <= tol) & (mean < 2 * least)
        share, least = (price / slack / unit).where(undecided & sound, share), mean.minimum(least)
    return share, unit


def _gradients(
    program: Program, form: Form, share: Tensor, unit: Tensor, right: Tensor
) -> list[Tensor]:
    """Those of b − Gθ and λ, from how x and the prices answer to a force `right` on x.

    The constraints that bind are held and the others removed, so nothing resists a force along a
    direction in which θ is free. That part is taken off.
    """

    def refined(solve: Map, right: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        move, change, weight = torch.zeros_like(right), torch.zeros_like(weight), weight * binds
        for _ in range(4):
            # The method of multipliers: against a large curvature, a finite weight would yield.
            pushed = change if form.linear else change + weight * form.apply(move)
            fix = solve(right - form.curve(move) - form.adjoint(pushed))
            move, change = move + fix, pushed + weight * form.apply(fix)
        return move, change, fix

    binds = share > SLACK
    weight = unit * share.clamp(max=_HEAVIEST).where(binds, share / _FREE)
    if not form.linear:
        # A weight must exceed the largest curvature, up to p, and its rounding not hide the least.
        most = (_FREE * unit / form.typical).clamp(min=_ABOVE * form.p)
        weight = weight.clamp(max=most.clamp(max=_FREE))
    move, change, fix = refined(form.factorise(weight), right, weight)
    size, last, force = (v[:, : form.p].norm(dim=1, keepdim=True) for v in (move, fix, right))
    # Along a free direction each round of refinement adds as much again.
    free = ~(last <= SLACK * size.maximum(force / form.typical))
    if form.linear:
        # A force is left over there too, and where rounding has spoilt the factor.
        left = (right - form.adjoint(change)).norm(dim=1, keepdim=True)
        if (stiff := _STIFF.get(type(form))) and not (left <= _LEFT_OVER * force).all():
            return _gradients(program, stiff(program), share, unit, right)
        free |= left > force
    if not free.any():
        return form.gradients(move, change)
    # The ridge must stand out from the rounding of the largest weights, yet not from a curvature.
    ridge = (SLACK if form.linear else _RIDGE) * form.typical * free.to(right)
    weight = weight.clamp(max=_FREE * (unit if form.linear else form.typical)).where(free, weight)
    solve = form.factorise(weight, ridge)

    def held(v: Tensor) -> Tensor:
        v, theta = v.clone(), torch.arange(v.shape[1], device=v.device) < form.p
        for _ in range(8):
            v -= ridge * solve(v * theta) * theta
        return v

    move, change, _ = refined(solve, held(right), weight)
    return form.gradients(held(move), change)


def _differentiable(
    kind: _Kind, program: Program, theta: Tensor, share: Tensor, unit: Tensor
) -> Tensor:
    """θ with the gradient of the optimality equations on its face.

    Those of `Dantzig` that hold μ do not move θ: the constraints that bind fix it alone.
    """
    inputs = [program.b - program.gram(theta), program.lam]

    def pullback(grad: Tensor) -> list[Tensor]:
        form = kind(program)
        form.rough, right = False, torch.zeros_like(form.q)
        right[:, : form.p] = form.theta(grad) * form.live
        return _gradients(program, form, share, unit, right)

    # An item that was given up has no finite solve, and must not spoil the others' gradients.
    return attach(
        theta,
        inputs,
        lambda grad: [
            g.where(grad.any(1).view(-1, *[1] * (g.ndim - 1)), 0.0) for g in pullback(grad)
        ],
    )
