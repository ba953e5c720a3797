"""A finite set of atoms."""

import torch
from torch import Tensor, nn

from torchgeo_inv.lifted.base import Lifted
from torchgeo_inv.norms import L1, Atoms, Lift, hold
from torchgeo_inv.validation import Values, real_tensor, require_finite

_L1 = L1()


class Dictionary(Lifted):
    """Few atoms of a dictionary: R(θ) = min ‖w‖₁ over θ = Σ wₖaₖ, with R°(v) = max |⟨aₖ, v⟩|.

    A solution's `latent` holds w. The atoms are used as they are, without normalising.

    Args:
        atoms: `(count, *shape)`, one atom in each row. Gradients reach a tensor or parameter that
            asks for them.
        learn_atoms: Hold a copy of the atoms as a parameter.

    Example:
        >>> norm = gi.Dictionary([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
        >>> float(norm(torch.tensor([3.0, 2.0])))
        3.0
    """

    atoms: Tensor

    def __init__(self, atoms: Values, *, learn_atoms: bool = False) -> None:
        super().__init__()
        given = real_tensor(atoms, "atoms")
        given = given if given.is_floating_point() else given.double()
        if given.ndim < 2 or not given.numel():
            raise ValueError(
                f"atoms must have shape (count, *shape), but have {tuple(given.shape)}"
            )
        self.ndim = given.ndim - 1
        hold(self, "atoms", nn.Parameter(given.detach().clone()) if learn_atoms else given)
        self.check(given.shape[1:])

    def check(self, shape: torch.Size) -> None:
        require_finite(self.atoms, "atoms")
        if self.atoms.shape[1:] != shape:
            raise ValueError(
                f"atoms must have shape (count, *{tuple(shape)}) to suit X, with one atom in each "
                f"row, but have shape {tuple(self.atoms.shape)}"
            )

    def lift(self, shape: torch.Size) -> Lift:
        atoms = self.atoms.flatten(1).double()
        return Lift(
            _L1,
            atoms=Atoms(atoms.shape[:1], lambda w: w @ atoms.to(w), lambda v: v @ atoms.to(v).T),
        )

    def extra_repr(self) -> str:
        return f"{len(self.atoms)} atoms of shape {tuple(self.atoms.shape[1:])}"
