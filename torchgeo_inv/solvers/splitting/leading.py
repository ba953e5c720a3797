"""The nuclear norm's prox along a sequence of large matrices, from their leading subspaces."""

import torch
from torch import Tensor

from torchgeo_inv.devices import semidefinite_eigh
from torchgeo_inv.norms import Nuclear
from torchgeo_inv.norms.sizes import LARGE
from torchgeo_inv.operators import identity
from torchgeo_inv.programs import Program
from torchgeo_inv.randomness import gaussian

_SPARE, _MARGIN = 10, 1.3
WIDEST, REACH = 0.5, 1e5
"""The share of the side up to which a basis saves work, and the most σ₁ over the threshold."""


class Leading:
    """Each call takes one step of subspace iteration, so it is exact only as the matrices settle.

    Attributes:
        basis: Nearly the leading singular vectors on the shorter side, `(blocks, b, side, k)`.
        shift: Half of the least squared singular value among them, which speeds the next step.
    """

    def __init__(self, shape: torch.Size, z: Tensor) -> None:
        self.shape, self.side = shape, min(shape)
        self.basis = identity(self.side, z).expand(*z.shape[:-1], -1, -1)
        self.shift = z.new_zeros(*z.shape[:-1], 1, 1)

    @staticmethod
    def fits(program: Program) -> bool:
        """Whether `program` has this prox, on large matrices."""
        return type(program.norm) is Nuclear and Leading.gains(program.shape, program.b)

    @staticmethod
    def gains(shape: torch.Size, like: Tensor) -> bool:
        """Whether it beats a decomposition. A GPU takes a batch of small ones at once."""
        return min(shape) >= (LARGE // 3 if like.is_cpu else LARGE)

    def select(self, items: Tensor) -> None:
        """Go on with `items`."""
        self.basis, self.shift = self.basis[:, items], self.shift[:, items]

    def __call__(self, z: Tensor, radius: Tensor) -> Tensor | None:
        """The prox of `radius`·R at `z`, `(blocks, b, p)`; None if squaring would blur it."""
        matrix, wide = z.unflatten(-1, self.shape), self.shape[0] < self.shape[1]
        matrix = matrix.mT if wide else matrix
        while True:
            image, basis = matrix, None
            if self.basis.shape[-1] <= WIDEST * self.side:
                moved = matrix.mT @ (matrix @ self.basis)
                basis = torch.linalg.qr(moved.addcmul_(self.basis, self.shift, value=-1)).Q
                image = matrix @ basis
            values, turn, shares = spectrum(image, radius)
            rank, basis = (
                int(shares.count_nonzero(-1).amax()),
                turn if basis is None else basis @ turn,
            )
            self._resize(basis, values, rank)
            if rank < basis.shape[-1] or rank == self.side:
                break
        if (values[..., 0] > REACH * radius).any():
            return None
        left, right = image @ (turn * shares[..., None, :])[..., :rank], basis[..., :rank]
        return (right @ left.mT if wide else left @ right.mT).flatten(-2)

    def _resize(self, basis: Tensor, values: Tensor, rank: int) -> None:
        held = basis.shape[-1]
        k = min(self.side, 2 * held if rank == held else int(_MARGIN * rank) + _SPARE)
        self.basis = padded(basis, k)
        self.shift = values[..., k - 1, None, None].square() / 2 if k <= held else 0 * self.shift


def spectrum(image: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The falling singular values, their right vectors, and the share of each above `radius`."""
    squares, turn = (v.flip(-1) for v in semidefinite_eigh(image.mT @ image))
    values = squares.clamp_(min=0).sqrt_()
    return values, turn, (1 - radius[..., None] / values).nan_to_num_(0).clamp_(min=0)


def padded(basis: Tensor, k: int) -> Tensor:
    """The first `k` of the orthonormal columns of `basis`, with random ones added if need be."""
    side, held = basis.shape[-2:]
    if k <= held:
        return basis[..., :k]
    fresh = gaussian((side, k - held), basis, held).expand(*basis.shape[:-1], -1)
    return torch.cat([basis, torch.linalg.qr(fresh - basis @ (basis.mT @ fresh)).Q], -1)
