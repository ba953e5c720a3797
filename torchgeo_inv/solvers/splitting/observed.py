"""A completion under the nuclear norm, restated on its observed entries."""

from dataclasses import replace

import torch
from torch import Tensor

from torchgeo_inv.norms import Nuclear
from torchgeo_inv.operators import Entries, Gram, Scaled
from torchgeo_inv.operators.compressed import Pattern
from torchgeo_inv.programs import Certificate, Program
from torchgeo_inv.solvers.splitting.inclusion import Inclusion


class Observed:
    """The entries at which the G of the one program `whole` is not zero.

    Attributes:
        pattern: Where they are.
        program: G, b and λ there. Its vectors alone do not give their norms.
    """

    def __init__(self, whole: Program) -> None:
        weights = whole.gram.diagonal(whole.b).view(whole.shape)
        self.whole, self.pattern = whole, Pattern(weights > 0)
        count = len(places := self.pattern.places)
        line = Entries(0 * places, torch.arange(count, device=places.device), (1, count))
        design = Scaled(line, (weights.take(places) * count).sqrt(), weights.new_ones(count))
        program = replace(whole, gram=Gram(design, whole.lam.shape), b=whole.b[:, places])
        self.program = program.knowing(whole.lam_max)

    def subgradients(self, root: Tensor, x: Tensor) -> Tensor:
        """Gμ, if there is a μ, and b − Gθ, `(blocks, places)`, at the state `x`."""
        inclusion = Inclusion(self.program, root)
        return ((inclusion.offset - inclusion.couple(x)) / root)[:, 0]

    def certify(self, root: Tensor, x: Tensor, sizes: Tensor, reach: Tensor) -> Certificate:
        """The certificate, given the norms of x's blocks and the dual norms of the subgradients."""
        program = replace(self.program, norm=_Known(root.flatten() * sizes, reach))
        point = Inclusion(program, root).point(x)
        return program.knowing(self.whole.lam_max).certify(*point)


class _Known(Nuclear):
    """The nuclear norm, where a certificate calls it on a point whose values are known."""

    def __init__(self, sizes: Tensor, reach: Tensor) -> None:
        super().__init__()
        self.sizes, self.reach = sizes, reach

    def forward(self, theta: Tensor) -> Tensor:
        return self.sizes.view(theta.shape[:-2])

    def dual(self, v: Tensor) -> Tensor:
        # It asks first for b − Gθ, which belongs to the last block.
        return self.reach.flip(0).view(v.shape[:-2])
