"""The tangent cone of any norm at θ, and the projection on it."""

from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.geometry.descent import Descent
from torchgeo_inv.geometry.faces import Face, face_of
from torchgeo_inv.geometry.forms import lifts, penalised
from torchgeo_inv.geometry.images import Generated, Image, Transport
from torchgeo_inv.geometry.structures import Structure, read_theta
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.norms.permutations import CentredPermutations, centred
from torchgeo_inv.operators import Identity
from torchgeo_inv.programs import DantzigProgram, Problem, Solution
from torchgeo_inv.solvers import solve

_ZERO = 1e-9
"""Entries and groups under this share of the largest count as zero."""

_SOLVED_ZERO = 1e-4
"""The same for latent weights, which carry a solver's error and θ's rounding."""

_SMALL, _WORST_CONDITION = 2**15, 100
"""A dictionary of so few entries, or with AAᵀ so badly conditioned, is quicker solved exactly."""


class TangentCone:
    """T = cone{h: R(θ + h) ≤ R(θ)}, closed, on flat vectors. Use it without autograd.

    Unpenalised coordinates lie in it whole. If R(θ) is the least S(w) over θ = Aw, then T is the
    image under A of the cone of S at any best w.

    Attributes:
        theta: θ in float64, in its own shape.
        kept: `(p,)`, true for the penalised coordinates.
        free: The number of the others.
        lifted: Whether A does more than flatten θ.
        face: The face of the solvers' norm S. None if R(θ) = 0, where T has only the unpenalised
            coordinates.
    """

    def __init__(self, norm: Norm, theta: Structure) -> None:
        self.norm, self.theta = norm, read_theta(norm, theta)
        self.shape, self.p = self.theta.shape, self.theta.numel()
        self.lift = lift = norm.lift(self.shape)
        flat = self.theta.flatten()
        self.kept, self.lifted = penalised(lift, flat), lifts(lift, flat)
        self.free = int((~self.kept).sum())
        self.permutations = isinstance(lift.norm, CentredPermutations)
        if lift.norm.conic_only and not self.permutations:
            raise TypeError(f"a tangent cone needs {type(norm).__name__}.project, which it lacks")
        self.center = 0 * flat if lift.center is None else lift.center.to(flat)
        offset = (flat - self.center) * self.kept
        self.face: Face | None = None
        if offset.abs().max() > 1e-6 * self.center.abs().max():
            self.face = self._face(offset / offset.abs().max())

    def _face(self, offset: Tensor) -> Face:
        simple, atoms, point = self.lift.norm, self.lift.atoms, offset.view(self.shape)
        if self.permutations and (centred(point) - point).abs().max() > 1e-4:
            raise ValueError("theta must have rows and columns that sum to 1, for Birkhoff")
        if not self.lifted:
            shape = self.shape if atoms is None else atoms.shape
            return face_of(simple, offset.view(shape), self.kept.view(shape), _ZERO)
        latent = self._decompose(offset, _SOLVED_ZERO / 10, strict=True).latent
        if (self.combine(latent.flatten()) - offset).norm() > 1e-3 * offset.norm():
            raise ValueError("theta is no combination of the norm's atoms, so it has no cone")
        return Face(face_of(simple, latent, latent.isfinite(), _SOLVED_ZERO).anchor)

    def _decompose(self, points: Tensor, tol: float, *, strict: bool) -> Solution:
        problem = Problem.checked(self.norm, Identity(self.shape), points)
        return solve(DantzigProgram, problem, points.new_zeros(()), tol=tol, strict=strict)

    def require_face(self) -> Face:
        """The face, or an error if there is none."""
        if self.face is None:
            raise ValueError("theta has R(θ) = 0, so no direction lowers the norm: pass another")
        return self.face

    def combine(self, latent: Tensor) -> Tensor:
        """Aw on the penalised coordinates."""
        return self.kept * (latent if self.lift.atoms is None else self.lift.atoms.combine(latent))

    def adjoint(self, v: Tensor) -> Tensor:
        """The adjoint of `combine`."""
        return self.kept * v if self.lift.atoms is None else self.lift.atoms.adjoint(self.kept * v)

    def atoms(self) -> Tensor:
        """If S is an ℓ1 norm, the atoms up to their sign, one in each row."""
        latent = self.require_face().anchor
        units = torch.ones_like(latent).flatten().diag()
        return self.combine(units) / self.lift.norm(units.unflatten(1, latent.shape))[:, None]

    @cached_property
    def anchor(self) -> Tensor:
        """A unit vector, from the norm's centre, at which the cone is T."""
        point = self.combine(self.require_face().anchor.flatten())
        return point / point.norm()

    def value(self, h: Tensor) -> Tensor:
        """R of the directions `(b, p)`."""
        return self.norm(h.unflatten(-1, self.shape))

    def subgradient(self, h: Tensor) -> Tensor:
        """For each of the unit vectors `(b, p)`, a z with R°(z) = 1 and ⟨z, h⟩ close to R(h)."""
        if self.lifted:
            tol = 1e-6 if type(self.lift.norm) is L1 else 1e-2  # The homotopy costs no more for it.
            z = self.combine(self._decompose(h, tol, strict=False).dual.flatten(1))
        elif self.permutations:
            z = -centred((h == h.amin(1, keepdim=True)).to(h).unflatten(1, self.shape)).flatten(1)
        else:
            far = (1e5 * self.p**0.5 * h * self.kept).unflatten(1, self.require_face().anchor.shape)
            z = self.lift.norm.project(far, 1 / self.value(self.anchor[None])[0]).flatten(1)
        return (z / self.norm.dual(z.unflatten(1, self.shape))[:, None]).nan_to_num(0, 0, 0)

    def depths(self, rays: Tensor) -> Tensor:
        """For each of the unit vectors u, `(b, p)`, the least τ that puts u − τ·anchor in T."""
        height = self.value(self.anchor[None])
        if self._image is not None:
            return self._image.slopes(rays) / height
        return (self.value(self.anchor + 1e-6 * rays) / height - 1) / 1e-6

    @cached_property
    def _image(self) -> Image | None:
        """The first-order method for a lifted norm, unless a dictionary would stall it."""
        if not self.lifted:
            return None
        simple, latent = self.lift.norm, self.require_face().anchor
        image = Image(Descent(simple, latent), self.combine, self.adjoint, self.center)
        return None if type(simple) is L1 and image.condition > _WORST_CONDITION else image

    @cached_property
    def _projector(self) -> Descent | Image | Generated | Transport:
        simple, latent = self.lift.norm, self.require_face().anchor
        if self.permutations:
            return Transport(latent)
        if not self.lifted:
            return Descent(simple, latent)
        if self._image is not None and (type(simple) is not L1 or latent.numel() * self.p > _SMALL):
            return self._image
        # Finitely many atoms a generate T as a − θ/R(θ).
        atoms, point = self.atoms(), self.combine(latent.flatten()) / simple(latent)
        return Generated(torch.cat([atoms, -atoms]) - point)

    def project(self, v: Tensor, tol: float = 1e-10, *, follow: bool = False) -> Tensor:
        """The nearest points of T to `(b, p)`, with squared lengths right to about `tol`.

        With `follow`, each item is close to the one of the last call, and starts from its answer.
        """
        if self.face is None:
            return v * ~self.kept
        if not self.free:
            return self._projector(v, tol, follow=follow)
        return self._projector(v * self.kept, tol, follow=follow).where(self.kept, v)
