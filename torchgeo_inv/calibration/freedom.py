"""Degrees of freedom of a fit: tr(∂Xθ̂/∂y)."""

import torch
from torch import Tensor

from torchgeo_inv.norms import LInf
from torchgeo_inv.operators import Operator, originals
from torchgeo_inv.programs import Point, Problem, Program, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import response

_FINE, _ROUGH = (4000, 1e-3), (800, 3e-3)
"""The rows that all probes together should have, and the tolerance of their solve."""
_RESOLVED = 1e-2
"""Down to this share of the mean eigenvalue, directions need no finer tolerance."""
_SINGLE, _DOUBLE = 2, 4
"""The most digits that a tolerance gains, by the precision of the products."""
_NUDGE = 0.25


@torch.no_grad()
def degrees_of_freedom(
    kind: type[Program], problem: Problem, solution: Solution, rough: bool = False
) -> Tensor:
    """tr(∂Xθ̂/∂y), `(*batch,)`, with unpenalised coordinates and `problem.spent`; no gradient.

    For a polyhedral norm it is the dimension of θ̂'s face. For others it is Hutchinson's estimate,
    from the solution's own Jacobian along up to 24 fixed vectors of random signs. A `rough` one
    takes fewer, which serves to compare fits, since the same probes err alike for all.
    """
    count = problem.lift.norm.dimension(solution.latent)
    # ℓ1's solvers choose one of several copies, but under ℓ∞ they all move.
    doubled = isinstance(problem.norm, LInf) and not originals(problem.design, problem.y).all()
    if count is None or doubled:
        trace = _probed(kind, problem, solution, *(_ROUGH if rough else _FINE))
        count = trace.clamp(0, problem.design.n - problem.spent)
    count = count.to(problem.y.dtype) + problem.spent
    return count if problem.free is None else count + problem.free.span.rank


def _probed(
    kind: type[Program], problem: Problem, solution: Solution, rows: int, tol: float
) -> Tensor:
    program, n = problem.program(kind, solution.lam), problem.design.n
    theta, dual = (v.reshape_as(program.b).double() for v in (solution.latent, solution.dual))
    # At λ = λ_max, which is 0 for a constant y, the solution has a kink and no Jacobian.
    trace, live = torch.zeros_like(program.lam), program.live
    if not live.any():
        return trace.view(solution.lam.shape)
    signs = gaussian((min(24, 1 + rows // n), 1, n), theta).sign()
    probes = program.gram.rmatvec(signs.expand(-1, len(theta), n))
    digits = _extra_digits(problem.design, program, theta, probes)
    for extra in digits[live].unique().tolist():
        items = (live & (digits == extra)).nonzero()[:, 0]
        part = program if len(items) == len(theta) else program.select(items)
        point, own = Point(theta[items], dual[items], items), probes[:, items]
        trace[items] = (own * response(part, point, own, tol * 0.1**extra)).sum(-1).mean(0) / n
    return trace.view(solution.lam.shape)


def _extra_digits(design: Operator, program: Program, theta: Tensor, probes: Tensor) -> Tensor:
    """Those that each item's solve needs, `(b,)`, so as not to miss the weak directions of X.

    A direction is a degree of freedom if G curves more along it than the penalty does. But it shows
    in the solve's residual with only the root of its share of G's mean eigenvalue.
    """
    if design.diagonal:
        return torch.zeros_like(program.lam)  # Each entry is either seen or not.
    penalty = program.lam * program.value(theta) / theta.square().sum(1)
    share = (penalty * design.n / probes.square().mean((0, 2))).nan_to_num(1.0)
    most = _SINGLE if design.dtype == torch.float32 else _DOUBLE
    return ((_RESOLVED / share).log10() / 2).ceil().clamp(0, most)


def nudged(y: Tensor, probes: Tensor) -> Tensor:
    """y moved up along each of the k `probes`, `(k, *batch, n)`, and then down: `(2k, *batch, n)`.

    The probes should be of the noise's size.
    """
    return y + _NUDGE * torch.cat([probes, -probes])


def differenced_freedom(fitted: Tensor, probes: Tensor, m: int = 1) -> Tensor:
    """The mean of gᵀ(∂Xθ̂/∂y)g over the `probes` g, from the values `fitted` to `nudged` responses.

    On a polytope the exact df is a step function of λ. Its derivative, zero, would tell a training
    loop that freedom costs nothing. These differences see the steps, and carry a gradient.

    Returns:
        `(*batch, m, m)`, by pairs of the m responses whose measurements take turns.
    """
    up, down = fitted.unflatten(-1, (-1, m)).chunk(2)
    return (probes.unflatten(-1, (-1, m)).mT @ (up - down)).mean(0) / (2 * _NUDGE)
