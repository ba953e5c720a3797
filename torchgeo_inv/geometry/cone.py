"""The tangent cone of any norm at θ, and the projection on it."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.geometry.descent import Descent
from torchgeo_inv.geometry.faces import Face, face_of
from torchgeo_inv.geometry.structures import Structure, read_theta
from torchgeo_inv.implicit import Map
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.norms.permutations import CentredPermutations, centred
from torchgeo_inv.operators import Identity
from torchgeo_inv.programs import ConvergenceError, DantzigProgram, Problem, Solution
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.solvers import solve

_TOL = 1e-8
_MOST_STEPS = 20_000


class TangentCone:
    """T = cone{h: R(θ + h) ≤ R(θ)}, closed, on flat vectors. Use it without autograd.

    Unpenalised coordinates lie in it whole. If R(θ) is the least S(w) over θ = Aw, then T is the
    image under A of the cone of S at any best w.

    Attributes:
        theta: θ in float64, in its own shape.
        kept: `(p,)`, true for the penalised coordinates.
        face: The face of the solvers' norm S. None if R(θ) = 0, where T has only the unpenalised
            coordinates.
    """

    _latent: Tensor

    def __init__(self, norm: Norm, theta: Structure) -> None:
        self.norm, self.theta = norm, read_theta(norm, theta)
        self.shape, self.p = self.theta.shape, self.theta.numel()
        self.lift = lift = norm.lift(self.shape)
        self.kept = torch.ones(self.p, dtype=torch.bool, device=self.theta.device)
        if lift.free is not None:
            self.kept[lift.free.to(self.kept.device)] = False
        self.free = int((~self.kept).sum())
        self.permutations = isinstance(lift.norm, CentredPermutations)
        if lift.norm.conic_only and not self.permutations:
            raise TypeError(f"a tangent cone needs {type(norm).__name__}.project, which it lacks")
        offset = self.theta.flatten() - (0 if lift.center is None else lift.center.to(self.theta))
        offset = offset * self.kept
        self.face: Face | None = None
        if offset.abs().max() > 1e-12 * self.theta.abs().max():
            self.face = self._face(offset / offset.abs().max())

    def _face(self, offset: Tensor) -> Face:
        simple, atoms, point = self.lift.norm, self.lift.atoms, offset.view(self.shape)
        if self.permutations and (centred(point) - point).abs().max() > 1e-4:
            raise ValueError("theta must have rows and columns that sum to 1, for Birkhoff")
        if atoms is None:
            return face_of(simple, point, self.kept.view(self.shape))
        latent = self._decompose(offset).latent
        if (self.combine(latent.flatten()) - offset).norm() > 1e-4 * offset.norm():
            raise ValueError("theta is no combination of the norm's atoms, so it has no cone")
        reached = self.adjoint(self.kept.to(offset)).view(atoms.shape) != 0
        known = face_of(simple, latent, reached | (latent != 0))
        if latent.numel() == self.p and self._reorders():
            return known
        return Face(known.anchor)

    def _reorders(self) -> bool:
        """Whether A only renames coordinates, so that the closed forms of S are those of R."""
        places = torch.arange(1, self.p + 1, device=self.kept.device).double()
        assert self.lift.atoms is not None
        return torch.equal(self.lift.atoms.combine(places).sort().values, places)

    def _decompose(self, points: Tensor) -> Solution:
        problem = Problem.checked(self.norm, Identity(self.shape), points)
        return solve(DantzigProgram, problem, points.new_zeros(()), tol=_TOL)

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

    @cached_property
    def anchor(self) -> Tensor:
        """A unit vector, from the norm's centre, at which the cone is T."""
        point = self.combine(self.require_face().anchor.flatten())
        return point / point.norm()

    def value(self, h: Tensor) -> Tensor:
        """R of the directions `(b, p)`."""
        return self.norm(h.unflatten(-1, self.shape))

    def subgradient(self, h: Tensor) -> Tensor:
        """A multiple of a subgradient of R at each of `(b, p)`."""
        if self.lift.atoms is not None:
            return self.combine(self._decompose(h).dual.flatten(1))
        if self.permutations:
            floor = h == h.amin(1, keepdim=True)
            return -centred(floor.to(h).unflatten(1, self.shape)).flatten(1)
        far = (1e5 * self.kept * h).unflatten(1, self.shape)
        return self.lift.norm.project(far, 1 / self.value(self.anchor[None])[0]).flatten(1)

    @cached_property
    def _descent(self) -> Descent:
        return Descent(self.lift.norm, self.require_face().anchor)

    def project(self, v: Tensor, tol: float = 1e-10, *, follow: bool = False) -> Tensor:
        """The nearest points of T to `(b, p)`, with squared lengths right to about `tol`.

        With `follow`, each item is close to the one of the last call, and starts from its answer.
        """
        if self.face is None:
            return v * ~self.kept
        if self.permutations:
            nearest = self._between_permutations(v, tol)
        elif self.lift.atoms is None:
            nearest = self._descent(v * self.kept, tol, follow=follow)
        elif type(self.lift.norm) is L1:
            nearest = self._on_generators(v * self.kept)
        else:
            nearest = self._through_atoms(v * self.kept, tol, follow)
        return nearest.where(self.kept, v)

    def _through_atoms(self, v: Tensor, tol: float, follow: bool) -> Tensor:
        """Least squares for Aw ≈ v, with w in the cone of S."""
        target = self.adjoint(v) / self._curvature
        start = self._latent if follow else target

        def step(w: Tensor) -> Tensor:
            nonlocal follow
            moved = w + self.adjoint(v - self.combine(w)) / self._curvature
            nearest, follow = self._descent(moved, max(tol / 1e4, 1e-13), follow=follow), True
            return nearest

        # Every iterate lies in the cone, and the last digits of the nearest one come slowly.
        self._latent = _accelerate(step, start, target, max(tol, 1e-6))
        return self.combine(self._latent)

    @cached_property
    def _curvature(self) -> Tensor:
        """‖A‖², with a margin for the power method."""
        probe = gaussian((self.p,), self.theta)
        for _ in range(50):
            probe = self.combine(self.adjoint(probe / probe.norm()))
        return 1.05 * probe.norm()

    def _between_permutations(self, v: Tensor, tol: float) -> Tensor:
        """T has lines that sum to zero, and no negative entry where θ is least. Solve its dual."""
        anchor, matrices = self.anchor.view(self.shape), v.unflatten(1, self.shape)
        floor = anchor <= (1 - 1e-5) * anchor.min()

        def step(push: Tensor) -> Tensor:
            return (push - centred(matrices + push)).relu() * floor

        return centred(matrices + _accelerate(step, -matrices, matrices, tol / 100)).flatten(1)

    def atoms(self) -> Tensor:
        """If S is an ℓ1 norm, the atoms up to their sign, one in each row."""
        latent = self.require_face().anchor
        units = torch.eye(latent.numel(), dtype=latent.dtype, device=latent.device)
        return self.combine(units) / self.lift.norm(units.unflatten(1, latent.shape))[:, None]

    def _on_generators(self, v: Tensor) -> Tensor:
        """Finitely many atoms a generate T as a − θ/R(θ). Coherent ones stall a gradient method."""
        from scipy.optimize import nnls

        simple, latent = self.lift.norm, self.require_face().anchor
        atoms = self.atoms()
        edges = torch.cat([atoms, -atoms]) - self.combine(latent.flatten()) / simple(latent)
        lengths = edges.norm(dim=1, keepdim=True)
        edges = (edges / lengths).where(lengths > 1e-9 * lengths.max(), 0.0)
        matrix = edges.T.cpu().numpy()
        mixes = [nnls(matrix, row, maxiter=30 * len(edges))[0] for row in v.cpu().numpy()]
        return torch.from_numpy(np.array(mixes)).to(v) @ edges


def _accelerate(step: Map, start: Tensor, target: Tensor, tol: float) -> Tensor:
    """The fixed points of a batch of projected gradient steps, by FISTA with restarts.

    It ends when each item's step is small beside its `target`.
    """
    point = ahead = start
    axes = tuple(range(1, start.ndim))
    unit = target.square().sum(axes, keepdim=True)
    age = torch.zeros_like(unit)
    for _ in range(_MOST_STEPS):
        moved = step(ahead)
        if ((moved - ahead).square().sum(axes, keepdim=True) <= tol / 100 * unit).all():
            return moved
        age = (age + 1) * (((ahead - moved) * (moved - point)).sum(axes, keepdim=True) <= 0)
        point, ahead = moved, moved + age / (age + 3) * (moved - point)
    raise ConvergenceError(
        f"the projection on the tangent cone did not settle in {_MOST_STEPS} steps. The norm's "
        "atoms are badly conditioned, or its `project` is wrong: try gi.check_norm"
    )
