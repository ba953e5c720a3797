"""A user's regression, checked, and its reduction to a program."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.norms import Lift, Norm
from torchgeo_inv.operators import (
    Composed,
    Design,
    Gram,
    GramCache,
    Kronecker,
    Operator,
    Selected,
    Sharded,
    Shards,
    as_operator,
    broadcast,
    rows_of,
)
from torchgeo_inv.programs.free import FreeCoordinates
from torchgeo_inv.programs.program import Program
from torchgeo_inv.validation import Values, real_tensor, require_finite, require_size


@dataclass(frozen=True)
class Problem:
    """The model y = Xθ + ε with a norm on θ. Build one for each call: it caches tensors.

    Attributes:
        norm: The norm on θ.
        design: X.
        y: `(*batch, n)`, in float64.
        dtype: The dtype in which the user gets results.
        spent: Degrees of freedom that the data have already lost, to an intercept for one.
        colour: L, `(*batch, m, m)`, if each m measurements in turn are known to have noise of
            covariance LLᵀ.
        effective: How many rows of one size each design's are worth, `(*designs,)`, if whitening
            has weighted them unequally.
        dropped: How many rows of each design, `(*designs,)`, are zero in place of a copy.
    """

    norm: Norm
    design: Operator
    y: Tensor
    dtype: torch.dtype = torch.float64
    spent: int = 0
    colour: Tensor | None = None
    effective: Tensor | None = None
    dropped: Tensor | int = 0

    @classmethod
    def checked(cls, norm: Norm, X: Design, y: Values) -> Problem:
        """The problem of a user's arguments, or an error that names the bad one."""
        response = real_tensor(y, "y")
        design = as_operator(X, norm.ndim, response)
        norm.check(design.shape)
        if design.device is not None and response.device != design.device:
            if isinstance(y, Tensor):
                raise ValueError(f"X is on {design.device}, but y is on {response.device}")
            response = response.to(design.device)
        if isinstance(X, Sharded) and isinstance(design, Shards):
            column = design.local.n > 1 and response.shape[-2:] == (design.local.n, 1)
            response = design.gather(response[..., 0] if column else response)
        if design.responses > 1:
            wanted = (design.n // design.responses, design.responses)
            if response.shape[-2:] != wanted:
                raise ValueError(
                    f"y must have shape (*batch, n, m), and X has (n, m) = {wanted}, "
                    f"but y has shape {tuple(response.shape)}"
                )
            response = response.flatten(-2)
        elif design.n > 1 and response.shape[-2:] == (design.n, 1):
            response = response[..., 0]
        if response.shape[-1:] != (design.n,):
            raise ValueError(
                f"y must have shape (*batch, n), and X has n = {design.n} rows, "
                f"but y has shape {tuple(response.shape)}"
            )
        require_finite(response, "y")
        _require_room(broadcast(X=design.batch_shape, y=response.shape[:-1]), design)
        given = [
            d for d in (design.given_dtype, response.dtype) if d is not None and d.is_floating_point
        ]
        result = torch.promote_types(given[0], given[-1]) if given else torch.float64
        return cls(norm, design, response.double(), result)

    @cached_property
    def batch_shape(self) -> torch.Size:
        """The batch axes of X and y together."""
        return broadcast(X=self.design.batch_shape, y=self.y.shape[:-1])

    @cached_property
    def rows(self) -> Tensor:
        """n less those `dropped`, `(*designs,)` or `()`."""
        return self.y.new_full((), self.design.n) - self.dropped

    @cached_property
    def lift(self) -> Lift:
        """The norm as the solvers take it."""
        return self.norm.lift(self.design.shape)

    @cached_property
    def free(self) -> FreeCoordinates | None:
        """The unpenalised coordinates, if there are any."""
        index = self.lift.free
        return None if index is None else FreeCoordinates(self.design, index.to(self.y.device))

    @cached_property
    def reduced(self) -> Operator:
        """The design on the variable that the solvers work on."""
        design = self.design if self.free is None else self.free.reduced
        atoms = self.lift.atoms
        return (
            design if atoms is None else Composed(design, atoms.shape, atoms.combine, atoms.adjoint)
        )

    @cached_property
    def b(self) -> Tensor:
        """Xᵀy/n for the reduced design, `(*batch, p)`."""
        center = self.lift.center
        y = self.y if center is None else self.y - self.design.matvec(center.to(self.y))
        if self.free is not None:
            # The design projects y again. Twice keeps b in its range even if little of y is left.
            y = self.free.remainder(y)
        return self.reduced.rmatvec(y) / self.design.n

    @cached_property
    def kept(self) -> dict[Any, Any]:
        """What several steps of inference derive from the design."""
        return {}

    @cached_property
    def _cache(self) -> GramCache:
        return GramCache()

    def samples(self, index: Tensor, m: int) -> Problem:
        """The problem on the samples `index`, each of `m` rows in turn."""
        design = self.design
        rows = (index[:, None] * m + torch.arange(m, device=index.device)).flatten()
        if isinstance(design, Kronecker):
            design = Kronecker(Selected(design.left, index), m, design.right)
        else:
            design = rows_of(design, rows) if m == 1 else Selected(design, rows)
            design.responses = self.design.responses
        return replace(self, design=design, y=self.y[..., rows])

    def gram(self) -> Gram:
        """That of the design itself. Where the solvers work on it too, they share its cache."""
        cache = self._cache if self.reduced is self.design else GramCache()
        return Gram(self.design, self.design.batch_shape, cache=cache)

    def lam_max(self) -> Tensor:
        """R°(Xᵀy/n), `(*batch,)`: the least λ at which the penalised part of θ is zero."""
        return self._dual_of_b() if torch.is_grad_enabled() else self._top

    @cached_property
    @torch.no_grad()
    def _top(self) -> Tensor:
        return self._dual_of_b()

    def _dual_of_b(self) -> Tensor:
        return self.lift.norm.dual(self.b.unflatten(-1, self.reduced.shape))

    def program(self, kind: type[Program], lam: Tensor, rough: bool = False) -> Program:
        """The program at `lam`, whose batch axes broadcast against the problem's."""
        batch = broadcast(data=self.batch_shape, lam=lam.shape)
        _require_room(batch, self.reduced)
        if isinstance(self.design, Shards):
            self.design.require_same(lam.to(self.y), "lam")
        b = self.b.expand(*batch, self.reduced.p).reshape(-1, self.reduced.p)
        gram = Gram(self.reduced, batch, cache=self._cache)
        program = kind(self.lift.norm, gram, b, lam.to(b).expand(batch).flatten(), rough)
        return program.knowing(self._top.expand(batch).flatten())

    def restore(self, latent: Tensor) -> Tensor:
        """θ, `(..., *shape)`, from the solvers' flat variable, `(..., *batch, p)`."""
        lift = self.lift
        theta = latent if lift.atoms is None else lift.atoms.combine(latent)
        if lift.center is not None:
            theta = theta + lift.center.to(theta)
        if self.free is not None:
            theta = self.free.complete(theta, self.y)
        return theta.unflatten(-1, self.design.shape)


def _require_room(batch: torch.Size, design: Operator) -> None:
    require_size(batch.numel() * max(design.n, design.p), "θ or y, over the whole batch,")
