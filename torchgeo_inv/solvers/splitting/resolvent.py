"""The linear half of the splitting: solving with I + σM, which projects on the graph of G."""

import torch
from torch import Tensor

from torchgeo_inv.devices import median
from torchgeo_inv.operators import Gram, Operator, left_factor
from torchgeo_inv.programs import PenalizedProgram, Program
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers.krylov import dot, shifted_lanczos
from torchgeo_inv.solvers.splitting.inclusion import Inclusion

_FACTORISE_UP_TO = 4096
_SMALL, _FORMED = 2**18, 2**25
_STIFF = 1e4
"""The σ·eigenvalue above which rounding in the eigenvectors would move the fixed point."""

_FEWEST_STEPS, _DESCENT_STEPS = 120, 300
_SINGLE_TOL, _PAIRED_TOL = 3e-3, 2e-2
_INNER_LIMIT = 200


def spectrum_is_known(program: Program) -> bool:
    """Whether G is factorised, or it or each of its Kronecker factors is `factorisable`."""
    design = program.gram.design
    if design.sharded:
        return design.p <= min(design.n, _FACTORISE_UP_TO)
    return program.gram.factorised or factorisable(left_factor(design))


def _worth_forming(gram: Gram, steps: int) -> bool:
    """Whether products, the last `steps` of them in one solve, have cost more than X would."""
    side = left_factor(gram.design)
    entries, rank = side.batch_shape.numel() * side.n * side.p, min(side.n, side.p)
    dear = steps == _INNER_LIMIT or gram.cache.lanczos_steps > 4 * rank
    return dear and not side.sharded and rank <= _FACTORISE_UP_TO and entries <= _FORMED


def factorisable(design: Operator) -> bool:
    """Whether G is diagonal, or X may be read and is small enough to factorise."""
    if design.diagonal or (design.n * design.p <= _SMALL and not design.sharded):
        return True
    return design.stored and min(design.n, design.p) <= _FACTORISE_UP_TO


def descent_budget(program: Program) -> int:
    """How many plain gradient steps cost as much as setting up the resolvent; 0 if too few."""
    design, count = program.gram.design, len(program.b) // program.gram.design.batch_shape.numel()
    if not isinstance(program, PenalizedProgram) or design.diagonal or program.gram.factorised:
        return 0
    if not spectrum_is_known(program):
        return _DESCENT_STEPS
    side = left_factor(design)
    steps = 3 * min(side.n, side.p) // (10 + count * design.responses)
    return steps if steps >= _FEWEST_STEPS and design.p > design.n // 4 else 0


def eigenvalues(program: Program) -> Tensor:
    """The eigenvalues of G, `(b or 1, k)`, if `spectrum_is_known`."""
    gram = program.gram
    return gram.diagonal(program.b) if gram.design.diagonal else gram.eigen(program.b)[0]


def curvature(program: Program, rough: bool = False) -> Tensor:
    """A typical non-zero eigenvalue of G, `(b or 1, 1)`. A `rough` one takes two products."""
    if spectrum_is_known(program) and not rough:
        values = eigenvalues(program)
        typical = median(values.where(values > 0, torch.nan))
        if program.gram.design.diagonal:
            # A structured θ spreads over the unobserved entries too, which have no curvature.
            typical = typical * values.sign().mean(-1, keepdim=True).sqrt()
    else:
        # One large column, or a mean that all share, would swamp a probe. The first finds it.
        first, second = gaussian((2, 1, program.b.shape[1]), program.b).expand(2, *program.b.shape)
        top = program.gram(first)
        second = _across(second, top)
        rest = _across(program.gram(second), top)
        whole, typical = dot(top, top) / dot(first, top), dot(rest, rest) / dot(second, rest)
        typical = typical.where(typical > 1e6 * program.gram.eps * whole, whole)
    return typical.nan_to_num(1.0)


def _across(v: Tensor, direction: Tensor) -> Tensor:
    return v - direction * (dot(v, direction) / dot(direction, direction)).nan_to_num_(0)


class Resolvent:
    """(I + σM)⁻¹: on the eigenvectors of G where they are known, and else by Lanczos steps.

    Applied to the residual F, an inexact solve costs iterations and not accuracy.
    """

    def __init__(self, inclusion: Inclusion) -> None:
        self.inclusion, self.direct, self.stiff = inclusion, False, True
        self.basis: Gram | None = None
        if spectrum_is_known(inclusion.program):
            self._factorise()

    def _factorise(self) -> None:
        inclusion, program = self.inclusion, self.inclusion.program
        values = eigenvalues(program)
        scaled = inclusion.sigma * values
        self.direct, self.stiff = True, bool((scaled > _STIFF).any())
        # For two blocks, (I + σM)⁻¹ = (I − σM)/(I + σ²G²).
        self.keep = (1 + (scaled.square() if inclusion.paired else scaled)).reciprocal()
        self.cross = values * self.keep
        if not program.gram.design.diagonal:
            self.basis = program.gram.eigen(program.b)[1]
            self.keep = self.keep - 1

    def __call__(self, right: Tensor, transposed: bool = False) -> Tensor:
        inclusion = self.inclusion
        if not self.direct:
            solved, steps = self._by_products(right, transposed)
            inclusion.program.gram.cache.lanczos_steps += steps
            if not _worth_forming(inclusion.program.gram, steps):
                return solved
            self._factorise()
        coordinates = right if self.basis is None else self.basis.matvec(right)
        solved = self.keep * coordinates
        if inclusion.paired:
            solved -= inclusion.turn(self.cross * coordinates, transposed)
        return solved if self.basis is None else right + self.basis.rmatvec(solved)

    def step(self, z: Tensor, x: Tensor) -> Tensor:
        """The Douglas–Rachford step (I + σM)⁻¹F(z), given the prox x of z.

        Unless it is stiff, known eigenvectors stand in for G, which halves the products.
        """
        if not self.stiff:
            return self(z.sub(x, alpha=2).sub_(self.inclusion.offset)).add_(x)
        return self(self.inclusion.residual(z, x))

    def _by_products(self, right: Tensor, transposed: bool) -> tuple[Tensor, int]:
        gram, sigma = self.inclusion.program.gram, self.inclusion.sigma
        if not self.inclusion.paired:
            return shifted_lanczos(gram, sigma, right, _SINGLE_TOL, _INNER_LIMIT)
        # On two blocks taken as one complex vector, M is iG.
        gain = sigma * (-1j if transposed else 1j)
        solved, steps = shifted_lanczos(
            lambda w: _joined(gram(_parted(w))), gain, _joined(right), _PAIRED_TOL, _INNER_LIMIT
        )
        return _parted(solved), steps


def _joined(x: Tensor) -> Tensor:
    return torch.complex(*x.unbind(-3))


def _parted(w: Tensor) -> Tensor:
    return torch.stack([w.real, w.imag], -3)
