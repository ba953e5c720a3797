"""Atoms of a dictionary that X cannot see, as a constant one if X's rows have a constant sum.

θ could hold any amount of such an atom and keep its structure, so no pilot can make up for it.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.inference.identity import Flaw
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.lifted import Dictionary
from torchgeo_inv.programs import Problem

_FAINT = 4
"""An amount of an atom that moves y by one σ may move an entry by so many standard errors."""


@torch.no_grad()
def without_unseen(problem: Problem, rows: Rows, index: Tensor) -> Rows:
    """`rows` of the entries `index`, with those that such an atom moves marked as unidentified."""
    if not isinstance(problem.norm, Dictionary):
        return rows
    atoms = problem.norm.atoms.flatten(1).to(problem.y)
    images = problem.reduced.squares(problem.y.new_ones(problem.design.n)).sqrt()
    errors = torch.linalg.vector_norm(rows.weights, dim=-1, keepdim=True)
    moved = atoms.T[index].abs() > _FAINT * errors * images[..., None, :]
    moved &= (rows.identification.flaw == Flaw.NONE)[..., None]
    if not (unseen := moved.flatten(0, -2).any(0)).any():
        return rows
    drift = normalize(atoms[unseen]).T[index] * moved[..., unseen].any(-2, True)
    standing = rows.identification.joined(moved.any(-1) * Flaw.UNSEEN_ATOM, drift)
    return replace(rows, identification=standing)
