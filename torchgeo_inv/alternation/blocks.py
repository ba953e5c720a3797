"""A design for each response, whitened. One small Gram matrix serves every whitening."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgeo_inv.operators import WORKSPACE, Mixed, Operator, inner_products

_WIDEST, _MOST_ENTRIES = 2048, 2**24


class MixedBlocks(Mixed):
    """`base`, in which column j is zero outside the response `owner[j]`, under one `mix`.

    With W for that `(*batch, m, m)`, XᵀX is `products()` times WᵀW at the owners.
    """

    def __init__(
        self, base: Operator, mix: Tensor, owner: Tensor, products: Callable[[], Tensor]
    ) -> None:
        super().__init__(base, mix[..., None, :, :])
        self.owner, self.products = owner, products
        entries = base.n // mix.shape[-1] * base.p
        self.summarised = base.p <= min(base.n, _WIDEST) and entries <= _MOST_ENTRIES

    @torch.no_grad()
    def normal(self, like: Tensor) -> Tensor | None:
        if not self.summarised:
            return None
        mix = self.mix[..., 0, :, :]
        return self.products() * (mix.mT @ mix)[..., self.owner, :][..., self.owner]


@torch.no_grad()
def side_by_side(design: Operator, owner: Tensor, m: int, like: Tensor) -> Tensor:
    """The inner products of the columns of all blocks, as if they had the same rows.

    One product with X reads a column of every block.
    """
    place = torch.arange(len(owner), device=owner.device) - torch.searchsorted(owner, owner)
    units = (place.unique()[:, None] == place).to(like)[:, *[None] * len(design.batch_shape)]
    parts = units.split(max(1, WORKSPACE // design.n))
    images = torch.cat([design.matvec(part) for part in parts]).unflatten(-1, (-1, m))
    return inner_products(images[place, ..., owner].movedim(0, -2))
