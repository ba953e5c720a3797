"""The Jacobian of the inclusion's equation: ∂F/∂z = I − J + σMJ, where J is that of the prox."""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.implicit import linearise
from torchgeo_inv.operators import identity
from torchgeo_inv.solvers.factors import lu_factor
from torchgeo_inv.solvers.splitting.inclusion import Inclusion

_MOST_ACTIVE = 200
_ENTRIES = 2**22


class Jacobian:
    """∂F/∂z at `z`, by products. Vectors are `(blocks, b, p)`, or a stack of such."""

    def __init__(self, inclusion: Inclusion, z: Tensor) -> None:
        self.inclusion, self.z = inclusion, z
        # The Jacobian of a prox is symmetric, so `slope` gives Jv.
        self.x, self.slope = linearise(inclusion.prox, z)

    def select(self, items: Tensor) -> Jacobian:
        """The Jacobian of `items`."""
        return Jacobian(self.inclusion.select(items), self.z[:, items])

    def __call__(self, v: Tensor) -> Tensor:
        """(∂F/∂z)v."""
        moved = self.slope(v)
        return v - moved + self.inclusion.couple(moved)

    def transposed(self, v: Tensor) -> Tensor:
        """(∂F/∂z)ᵀv."""
        return v + self.slope(self.inclusion.couple(v, True) - v)


class Restricted:
    """Direct solves with ∂F/∂z + damping·J, on the support of x, outside which J is zero."""

    @staticmethod
    def takes(x: Tensor, effort: int) -> Tensor:
        """Which items have a support small enough for it.

        It may be larger once iterations have been spent in vain, of which `effort` is the number.
        """
        return x.any(0).sum(1) <= max(_MOST_ACTIVE, effort)

    @classmethod
    def of(
        cls, inclusion: Inclusion, z: Tensor, x: Tensor, damping: Tensor | float = 0.0
    ) -> Restricted | None:
        """The factorisation at `z`, whose prox is `x`; None if the norm or its size forbids it."""
        norm, support = inclusion.program.norm, x.any(0)
        size = max(1, int(support.sum(1).amax()))
        if len(support) * size**2 > room(_ENTRIES, z):
            return None
        index = support.byte().topk(size, sorted=False).indices
        spread = index.expand(len(z), -1, -1)
        slopes = norm.prox_jacobian(z.gather(2, spread), x.gather(2, spread), index)
        return None if slopes is None else cls(inclusion, z, index, slopes, damping)

    @classmethod
    def whole(cls, jacobian: Jacobian) -> Restricted:
        """The factorisation on all coordinates, for any norm: J is read off by p products."""
        z, p = jacobian.z, jacobian.z.shape[-1]
        slopes = jacobian.slope(identity(p, z)[:, None, None].expand(p, *z.shape))
        index = torch.arange(p, device=z.device).expand(z.shape[1], p)
        return cls(jacobian.inclusion, z, index, slopes.movedim(0, -1), 0.0)

    def __init__(
        self,
        inclusion: Inclusion,
        z: Tensor,
        index: Tensor,
        slopes: Tensor,
        damping: Tensor | float,
    ) -> None:
        self.inclusion, self.z, self.index, self.slopes = inclusion, z, index, slopes
        own = (damping - 1) * slopes
        own.diagonal(dim1=2, dim2=3).add_(1)
        gram = inclusion.program.gram.block(self.index)
        coupled = inclusion.gain[..., None] * (gram @ slopes.flip(0))
        if inclusion.paired:
            rows = [torch.cat([own[0], coupled[0]], 2), torch.cat([coupled[1], own[1]], 2)]
            matrix = torch.cat(rows, 1)
        else:
            matrix = own[0] + coupled[0]
        self.lu, self.order = lu_factor(matrix)

    def solve_transposed(self, right: Tensor) -> Tensor:
        """(∂F/∂z)⁻ᵀ `right`; not finite if the matrix is singular."""
        known = self._slope(self._gather(right - self.inclusion.couple(right, True)))
        return right + self._spread(self._solve(known, adjoint=True))

    def newton_step(self, x: Tensor) -> Tensor:
        """The next z of Newton's method on F; not finite if the matrix is singular."""
        inclusion = self.inclusion
        move = self._solve(self._gather(inclusion.residual(self.z, x)), adjoint=False)
        x = x - self._spread(self._slope(move))
        return x - inclusion.couple(x) + inclusion.offset

    def _slope(self, part: Tensor) -> Tensor:
        return torch.einsum("cbij,...cbj->...cbi", self.slopes, part)

    def _gather(self, v: Tensor) -> Tensor:
        return v.gather(-1, self.index.expand(*v.shape[:-1], -1))

    def _solve(self, part: Tensor, adjoint: bool) -> Tensor:
        columns = part.reshape(-1, *part.shape[-3:]).permute(2, 1, 3, 0)
        solved = torch.linalg.lu_solve(self.lu, self.order, columns.flatten(1, 2), adjoint=adjoint)
        return solved.reshape(columns.shape).permute(3, 1, 0, 2).reshape(part.shape)

    def _spread(self, part: Tensor) -> Tensor:
        whole = part.new_zeros((*part.shape[:-1], self.z.shape[-1]))
        return whole.scatter(-1, self.index.expand_as(part), part)
