"""The linear half of the splitting: solving with I + σM, which projects on the graph of G."""

import torch
from torch import Tensor

from torchgeo_inv.operators import Kronecker, Operator
from torchgeo_inv.programs import PenalizedProgram, Program
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers.krylov import shifted_lanczos
from torchgeo_inv.solvers.splitting.inclusion import Inclusion

_FACTORISE_UP_TO = 4096
_SMALL = 2**18
_STIFF = 1e4
"""The σ·eigenvalue above which rounding in the eigenvectors would move the fixed point."""

_FEWEST_STEPS, _DESCENT_STEPS = 120, 300
_SINGLE_TOL, _PAIRED_TOL = 3e-3, 2e-2
_INNER_LIMIT = 200


def spectrum_is_known(program: Program) -> bool:
    """Whether G, or each of its Kronecker factors, is `factorisable`."""
    design = program.gram.design
    if design.sharded:
        return design.p <= min(design.n, _FACTORISE_UP_TO)
    return factorisable(design.left if isinstance(design, Kronecker) else design)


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
    side = design.left if isinstance(design, Kronecker) else design
    steps = 3 * min(side.n, side.p) // (10 + count * design.responses)
    return steps if steps >= _FEWEST_STEPS and design.p > design.n // 4 else 0


def eigenvalues(program: Program) -> Tensor:
    """The eigenvalues of G, `(b or 1, k)`, if `spectrum_is_known`."""
    gram, design = program.gram, program.gram.design
    if design.diagonal:
        return gram.own(design.squares(program.b.new_ones(design.n)).detach() / design.n, 1)
    return gram.eigen(program.b)[0]


def curvature(program: Program, rough: bool = False) -> Tensor:
    """A typical non-zero eigenvalue of G, `(b or 1, 1)`. A `rough` one takes a single product."""
    if spectrum_is_known(program) and not rough:
        values = eigenvalues(program)
        typical = values.where(values > 0, torch.nan).nanmedian(1, keepdim=True).values
    else:
        probe = gaussian((program.b.shape[1],), program.b).expand_as(program.b)
        image = program.gram(probe)
        typical = image.square().sum(1, keepdim=True) / (probe * image).sum(1, keepdim=True)
    return typical.nan_to_num(1.0)


class Resolvent:
    """(I + σM)⁻¹: on the eigenvectors of G where they are known, and else by Lanczos steps.

    Applied to the residual F, an inexact solve costs iterations and not accuracy.
    """

    def __init__(self, inclusion: Inclusion) -> None:
        program = inclusion.program
        self.inclusion, self.basis = inclusion, None
        self.direct, self.stiff = spectrum_is_known(program), True
        if not self.direct:
            return
        values = eigenvalues(program)
        scaled = inclusion.sigma * values
        self.stiff = bool((scaled > _STIFF).any())
        # For two blocks, (I + σM)⁻¹ = (I − σM)/(I + σ²G²).
        self.keep = (1 + (scaled.square() if inclusion.paired else scaled)).reciprocal()
        self.cross = values * self.keep
        if not program.gram.design.diagonal:
            self.basis = program.gram.eigen(program.b)[1]
            self.keep = self.keep - 1

    def __call__(self, right: Tensor, transposed: bool = False) -> Tensor:
        inclusion = self.inclusion
        if not self.direct:
            return self._by_products(right, transposed)
        coordinates = right if self.basis is None else self.basis.matvec(right)
        solved = self.keep * coordinates
        if inclusion.paired:
            solved -= inclusion.turn(self.cross * coordinates, transposed)
        return solved if self.basis is None else right + self.basis.rmatvec(solved)

    def step(self, z: Tensor, x: Tensor, careful: bool) -> Tensor:
        """The Douglas–Rachford step (I + σM)⁻¹F(z), given the prox x of z.

        Unless `careful` or stiff, known eigenvectors stand in for G, which halves the products.
        """
        if not (careful or self.stiff):
            return x - self(2 * x - z + self.inclusion.offset)
        return self(self.inclusion.residual(z, x))

    def _by_products(self, right: Tensor, transposed: bool) -> Tensor:
        gram, sigma = self.inclusion.program.gram, self.inclusion.sigma
        if not self.inclusion.paired:
            return shifted_lanczos(gram, sigma, right, _SINGLE_TOL, _INNER_LIMIT)

        # On two blocks taken as one complex vector, M is iG.
        def joined(x: Tensor) -> Tensor:
            return torch.complex(*x.unbind(-3))

        def parted(w: Tensor) -> Tensor:
            return torch.stack([w.real, w.imag], -3)

        gain = sigma * (-1j if transposed else 1j)
        return parted(
            shifted_lanczos(
                lambda w: joined(gram(parted(w))), gain, joined(right), _PAIRED_TOL, _INNER_LIMIT
            )
        )
