"""A fixed number of splitting steps, with autograd through all of them."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense, identity
from torchgeo_inv.programs import DantzigProgram, Point, Program
from torchgeo_inv.solvers.base import Solver
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.resolvent import factorisable
from torchgeo_inv.validation import at_least

_RELAXATION = 1.5
_POWER_STEPS = 20


class Unrolled(Solver):
    """A network of fixed depth: `steps` iterations, with no branch that depends on the data.

    A stored or diagonal design gets Douglas–Rachford steps. A large sparse or matrix-free one gets
    primal-dual or accelerated proximal gradient steps, which need only products. The answer is
    approximate: `solve` reports its gap, and nothing is raised. Memory grows with `steps`.

    Args:
        steps: The number of iterations.
        learn_steps: Add the parameters `log_step`, factors on the primal and dual step sizes, and
            `log_relaxation`, a factor on the length of each iteration.

    Example:
        >>> layer = gi.Dantzig(gi.L1(), 0.5, solver=gi.Unrolled(steps=50))
        >>> layer(torch.eye(4) * 2, torch.tensor([4.0, -3.0, 0.5, 0.0])).round(decimals=3)
        tensor([ 1.5000, -1.0000,  0.0000,  0.0000])
    """

    exact = False

    def __init__(self, steps: int = 50, *, learn_steps: bool = False) -> None:
        super().__init__()
        self.steps = at_least(steps, 1, "steps")
        self.log_step = nn.Parameter(torch.zeros(2)) if learn_steps else None
        self.log_relaxation = nn.Parameter(torch.zeros(steps)) if learn_steps else None

    def forward(self, program: Program, tol: float, start: Point | None) -> Point:
        b, blocks = program.b, 2 if isinstance(program, DantzigProgram) else 1
        stretch, lengths = b.new_ones(blocks), b.new_ones(self.steps)
        if self.log_step is not None and self.log_relaxation is not None:
            stretch = self.log_step[:blocks].to(b).div(2).exp()
            lengths = self.log_relaxation.to(b).exp()
        method = _douglas_rachford if factorisable(program.gram.design) else _product_steps
        inclusion, x = method(program, stretch[:, None, None], lengths, start)
        iterations = torch.full_like(b[:, 0], self.steps, dtype=torch.long)
        return Point(*inclusion.point(x), iterations)

    def extra_repr(self) -> str:
        return f"steps={self.steps}" + ("" if self.log_step is None else ", learn_steps=True")


def _douglas_rachford(
    program: Program, stretch: Tensor, lengths: Tensor, start: Point | None
) -> tuple[Inclusion, Tensor]:
    curvature, invert = _inverse(program, stretch[0, 0] * stretch[-1, 0], len(stretch))
    inclusion = Inclusion(program, Inclusion.balanced(program, curvature).root * stretch)
    z = torch.zeros_like(inclusion.offset) if start is None else inclusion.state(start)
    for length in (_RELAXATION * lengths).unbind():
        x = inclusion.prox(z)
        y = invert(2 * x - z + inclusion.offset)
        z = z + length * ((y - inclusion.couple(y) if inclusion.paired else y) - x)
    return inclusion, inclusion.prox(z)


def _inverse(program: Program, factor: Tensor, power: int) -> tuple[Tensor, Map]:
    """The mean eigenvalue of G, and (I + (σG)ᵖᵒʷᵉʳ)⁻¹ for σ = `factor` over that mean.

    It avoids the eigenvectors of G, whose derivative is not finite at repeated eigenvalues.
    """
    gram, design = program.gram, program.gram.design
    n, p = design.n, design.p
    if design.diagonal:
        values = gram.own(design.squares(program.b.new_ones(n)) / n, 1)
        mean = or_one(values.sum(1, keepdim=True)) / (values > 0).sum(1, keepdim=True).clamp(min=1)
        keep = (1 + (factor * values / mean) ** power).reciprocal()
        return mean, lambda v: keep * v
    X = design.dense(program.b)
    small = (X.mT @ X if p <= n else X @ X.mT) / n
    mean = or_one(small.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True))
    sigma = (factor / mean)[..., None]
    eye = identity(min(n, p), X)
    scaled = sigma * small
    shifted = eye + (scaled @ scaled if power == 2 else scaled)
    inverse = torch.cholesky_solve(eye, torch.linalg.cholesky_ex(shifted).L)
    if p <= n:
        return gram.own(mean, 1), replace(gram, design=Dense(inverse, 1)).matvec
    # Woodbury's identity keeps the factorisation at n × n.
    core = sigma / n * (scaled @ inverse if power == 2 else inverse)
    middle = replace(gram, design=Dense(core, 1))
    return gram.own(mean, 1), lambda v: v - gram.rmatvec(middle.matvec(gram.matvec(v)))


def _product_steps(
    program: Program, stretch: Tensor, lengths: Tensor, start: Point | None
) -> tuple[Inclusion, Tensor]:
    """Chambolle–Pock steps for two blocks, and FISTA for one."""
    # A chirp meets every eigenvector as noise would, and needs no generator in a compiled graph.
    places = torch.arange(1, program.b.shape[1] + 1, dtype=program.b.dtype, device=program.b.device)
    probe = places.square().sin().expand_as(program.b)
    for _ in range(_POWER_STEPS):
        top = or_one(probe.norm(dim=1, keepdim=True))
        probe = program.gram(probe / top)
    inclusion = Inclusion(program, Inclusion.balanced(program, 1.1 * top).root * stretch)
    x = torch.zeros_like(inclusion.offset) if start is None else inclusion.scaled(start)
    state, sigma = x, inclusion.sigma
    for i, length in enumerate(lengths.unbind()):
        if inclusion.paired:
            theta, dual = state
            ahead = program.prox(theta + sigma * program.gram(dual), inclusion.radius[0])
            pushed = dual + inclusion.offset[1] - sigma * program.gram(2 * ahead - theta)
            x = torch.stack([ahead, program.prox(pushed, inclusion.radius[1])])
            state = state + _RELAXATION * length * (x - state)
        else:
            x, previous = inclusion.prox(state - inclusion.couple(state) + inclusion.offset), x
            state = x + length * min(i / (i + 3), 0.95) * (x - previous)
    return inclusion, x
