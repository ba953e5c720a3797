"""Both programs as one monotone inclusion, which every norm reaches through its prox alone.

    Dantzig:    Gμ ∈ ∂R(θ)  and  b − Gθ ∈ λ∂R(μ)        two blocks, θ and μ
    Penalized:  b − Gθ ∈ λ∂R(θ)                         one block

Block k has a step ρₖ², and is held as xₖ, its value over ρₖ. With zₖ = xₖ + ρₖ·(its subgradient),
x is the prox of z, and the inclusion is the equation F(z) = z − x + σMx − ρc = 0. Here σ = ρ₁ρ₂,
M = [0 −G; G 0] and c = (0, b), or for one block σ = ρ², M = G and c = b.
"""

import torch
from torch import Tensor

from torchgeo_inv.programs import DantzigProgram, Point, Program

_TEMPER_LONG, _TEMPER_SHORT = 0.75, 0.3


class Inclusion:
    """`program` with the roots ρ of its steps, `(blocks, b, 1)`. States are `(blocks, b, p)`."""

    def __init__(self, program: Program, root: Tensor) -> None:
        self.program, self.root = program, root
        self.paired = len(root) == 2
        self.sigma = root[0] * root[-1]
        self.radius = root[..., 0] * program.lam
        self.offset = (root[-1] * program.b)[None]
        self.gain = self.sigma[None]
        if self.paired:
            self.radius = torch.stack([root[0, :, 0], self.radius[1]])
            self.offset = torch.cat([torch.zeros_like(self.offset), self.offset])
            self.gain = torch.stack([-self.sigma, self.sigma])

    @classmethod
    def balanced(cls, program: Program, curvature: Tensor) -> Inclusion:
        """With steps in the problem's own units, given a typical eigenvalue of G, `(b or 1, 1)`."""
        sigma = curvature.reciprocal().expand(len(program.b), 1)
        if not isinstance(program, DantzigProgram):
            return cls(program, sigma.sqrt()[None])
        # θ is of the size of b/curvature, and its subgradient has dual norm 1.
        reach = program.dual_norm(program.b)[:, None]
        primal = (0.1 * reach.where(reach > 0, 1.0) * sigma).sqrt()
        return cls(program, torch.stack([primal, sigma / primal]))

    def matched(self, point: Point) -> Inclusion:
        """With steps that bring each block of `point` and its subgradient near one size."""
        x = self.scaled(point)
        ratio = x.norm(dim=2, keepdim=True) / (self.state(point) - x).norm(dim=2, keepdim=True)
        factor = ratio.where(ratio > 0, 1.0).clamp(1e-4, 1e4).sqrt()
        return Inclusion(self.program, self.root * factor)

    def tempered(self, point: Point) -> Inclusion:
        """With the ratio of the `matched` steps, but a product that stays nearer to this one's.

        Matched steps grow as λ falls. Long ones slow a solve, and hide error from its residual.
        """
        root = self.matched(point).root
        stretch = (root / self.root).log().mean(0)
        excess = (_TEMPER_LONG * stretch).where(stretch > 0, _TEMPER_SHORT * stretch)
        return Inclusion(self.program, root / excess.exp())

    def select(self, items: Tensor) -> Inclusion:
        """The inclusion of `items`."""
        return Inclusion(self.program.select(items), self.root[:, items])

    def prox(self, z: Tensor) -> Tensor:
        """x, for any leading axes."""
        return self.program.prox(z, self.radius)

    def couple(self, x: Tensor, transposed: bool = False) -> Tensor:
        """σMx, or σMᵀx."""
        return self.turn(self.program.gram(x), transposed)

    def turn(self, x: Tensor, transposed: bool = False) -> Tensor:
        """σM with the identity in place of G."""
        if not self.paired:
            return self.gain * x
        return x.flip(-3) * (-self.gain if transposed else self.gain)

    def residual(self, z: Tensor, x: Tensor) -> Tensor:
        """F(z), given its prox x."""
        return z - x + self.couple(x) - self.offset

    def scaled(self, point: Point) -> Tensor:
        """The x of a primal and dual point."""
        return torch.stack([point.theta, point.dual][: len(self.root)]) / self.root

    def state(self, point: Point) -> Tensor:
        """The z of a primal and dual point. If the point is optimal, it is the root of F."""
        x = self.scaled(point)
        return x - self.couple(x) + self.offset

    def point(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """θ and the dual point."""
        theta = self.root[0] * x[0]
        if self.paired:
            return theta, self.root[1] * x[1]
        return theta, self.program.b - self.program.gram(theta)

    def flat(self, z: Tensor) -> Tensor:
        """`(..., blocks, b, p)` as a row for each item."""
        return z.transpose(-3, -2).reshape(-1, len(self.root) * z.shape[-1])

    def blocks(self, rows: Tensor, like: Tensor) -> Tensor:
        """The inverse of `flat`."""
        return rows.view(like.transpose(-3, -2).shape).transpose(-3, -2)
