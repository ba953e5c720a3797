"""An ℓ1 program cut down to a few columns."""

from typing import NamedTuple

from torch import Tensor

from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.active import Penalty, require_columns


def weights_of(program: Program) -> Tensor:
    """The weights of the program's ℓ1 norm, `(p,)`."""
    return Penalty.of(program).weights


class Basis(NamedTuple):
    """The signs of θ on its support S, and of μ on the tight rows T, with zero elsewhere."""

    primal: Tensor
    dual: Tensor


class WorkingSet(NamedTuple):
    """Each item's program on its m columns `members`, which are scaled to unit length.

    It reads min Σ costⱼ|θⱼ| subject to |b − gram θ|ⱼ ≤ lam·costⱼ.
    """

    members: Tensor
    scale: Tensor
    gram: Tensor
    b: Tensor
    cost: Tensor
    lam: Tensor

    @classmethod
    def of(cls, program: Program, priority: Tensor, size: int) -> WorkingSet:
        """The `size` columns of highest `priority`, `(b, p)`."""
        index = priority.topk(min(size, priority.shape[1]), sorted=False).indices
        require_columns(index.shape[1])
        gram = program.gram.block(index)
        scale = gram.diagonal(dim1=1, dim2=2).rsqrt().nan_to_num_(posinf=1.0)
        gram.mul_(scale[:, :, None]).mul_(scale[:, None, :])
        b, cost = program.b.gather(1, index), weights_of(program)[index]
        return cls(index, scale, gram, b.mul_(scale), cost.mul_(scale), program.lam[:, None])

    def block(self, rows: Tensor, cols: Tensor) -> Tensor:
        """A copy of `gram` on `rows` and `cols`, each `(b, k)`."""
        top = self.gram.gather(1, rows[:, :, None].expand(-1, -1, self.gram.shape[2]))
        return top.gather(2, cols[:, None].expand(-1, rows.shape[1], -1))

    def restrict(self, basis: Basis) -> Basis:
        """A basis on all columns, as one on these."""
        return Basis(basis.primal.gather(1, self.members), basis.dual.gather(1, self.members))

    def extend(self, values: Tensor, p: int) -> Tensor:
        """`(..., b, m)` on these columns, as `(..., b, p)` with zeros elsewhere."""
        whole = values.new_zeros((*values.shape[:-1], p))
        return whole.scatter_(-1, self.members.expand_as(values), values)
