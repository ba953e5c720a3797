"""The contract of an atomic norm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchgeo_inv.implicit import Map


class Norm(nn.Module, ABC):
    """An atomic norm R on parameters with `ndim` axes.

    A subclass sets `ndim` and writes `forward`, `dual` and `project` in differentiable torch
    operations. All take any leading batch axes, and keep their argument's dtype and device. The
    other methods are optional. `gi.check_norm` tests a subclass.

    Attributes:
        ndim: The number of axes of θ.
        rescalable: Whether θ keeps its structure when each entry is given its own unit, as a
            support does and a rank does not. The front doors standardise columns only then.
        flat_faces: Whether the splitting solver should go beyond `tol`, lest it stop while sliding
            along a flat face of the unit ball. False is quicker on an ill-conditioned design.
        conic_only: Whether the norm has no `project`, which makes `gi.Conic` its default solver.
            It must then be polyhedral, and `face` must give a projector.
    """

    ndim: int = 1
    rescalable: bool = False
    flat_faces: bool = True
    conic_only: bool = False

    @abstractmethod
    def forward(self, theta: Tensor) -> Tensor:
        """R(θ), from `(*batch, *shape)` to `(*batch,)`."""

    @abstractmethod
    def dual(self, v: Tensor) -> Tensor:
        """R°(v), the largest ⟨a, v⟩ over the atoms a, from `(*batch, *shape)` to `(*batch,)`."""

    @abstractmethod
    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        """The point nearest to `v` with R° ≤ `radius`; that is `(*batch,)` or `()`, maybe 0."""

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        """argmin ½‖θ − v‖² + step·R(θ), by Moreau's identity."""
        return v - self.project(v, step)

    def check(self, shape: torch.Size) -> None:
        """Raise `ValueError` unless the norm, as it stands, suits parameters of this shape."""

    def lift(self, shape: torch.Size) -> Lift:
        """The form in which the solvers take this norm."""
        return Lift(self)

    def conic(self, shape: torch.Size) -> ConicForm:
        """The norm in cvxpy's terms, for `gi.Conic`."""
        raise TypeError(f"gi.Conic needs {type(self).__name__}.conic, which is not written")

    def face(self, theta: Tensor) -> Tensor | Map:
        """The subspace with θ's structure, for refits: a mask shaped like θ, or its projector."""
        raise TypeError(f"a refit needs {type(self).__name__}.face or .round; neither is written")

    def round(self, theta: Tensor) -> Tensor | None:
        """The atom nearest to θ, if the structure is to be one atom, and otherwise None."""
        return None

    def prox_jacobian(self, v: Tensor, x: Tensor, index: Tensor) -> Tensor | None:
        """For a sparse prox x of v, ∂x/∂v on the flat coordinates `index`, as `(..., b, m, m)`.

        `index`, `(b, m)`, covers the support of x, and v and x are `(..., b, m)`, taken there. With
        it the splitting solver finishes by Newton's method, and solves directly for the gradient.
        """
        return None

    def dimension(self, theta: Tensor) -> Tensor | None:
        """If the unit ball is a polytope, the dimension of the cone on θ's face, `(*batch,)`.

        It gives a fit's degrees of freedom exactly. With None they are estimated by probes.
        """
        return None


@dataclass(frozen=True)
class Atoms:
    """θ = Aw, for a latent w of shape `shape`. Both maps take and return flat vectors."""

    shape: torch.Size
    combine: Map
    adjoint: Map


@dataclass(frozen=True)
class Lift:
    """A norm restated for the solvers: R(θ) is the least `norm`(w) with θ = center + Aw.

    Attributes:
        norm: A norm whose dual is finite and whose projection is cheap.
        free: Flat positions of θ that carry no penalty. They are projected out of the design.
        atoms: The map A. By default the identity.
        center: The flat point at which R is zero. By default the origin.
    """

    norm: Norm
    free: Tensor | None = None
    atoms: Atoms | None = None
    center: Tensor | None = None


@dataclass(frozen=True)
class ConicForm:
    """A norm as cvxpy expressions, in a flat row-major variable x and a vector parameter w.

    R must be linear in its weights, so that w = λ·weights states λR within cvxpy's DPP rules.

    Attributes:
        key: Equal for two norms of one class whose expressions are the same.
        weights: The values of w. Gradients reach them.
        value: From (x, w) to R(x) and the constraints that it needs.
        ball: From (v, w) to constraints that say R°(v) ≤ 1.
        entries: The dense entries that its cones add to the solver's linear system.
    """

    key: Hashable
    weights: Tensor
    value: Callable[[Any, Any], tuple[Any, list[Any]]]
    ball: Callable[[Any, Any], list[Any]]
    entries: int = 0


def require_norm(norm: object) -> None:
    """Raise unless `norm` is one."""
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a Norm instance such as gi.L1(), but is {norm!r}")


def per_item(values: Tensor, ndim: int) -> Tensor:
    """`(*batch,)` with `ndim` axes of length 1 added, to broadcast against θ."""
    return values.reshape(values.shape + (1,) * ndim)


def may_branch() -> bool:
    """Whether a shortcut may look at values: nothing is being differentiated or compiled."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def or_one(sizes: Tensor) -> Tensor:
    """`sizes` with 1 in place of zero, to divide by."""
    return sizes.where(sizes > 0, 1.0)


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, not NaN. A NaN square stays one."""
    positive = ~(squares <= 0)
    return squares.where(positive, 1.0).sqrt() * positive
