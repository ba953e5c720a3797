"""Atoms that X cannot see, such as a constant one once rows with one sum are centred.

θ could hold any amount of such an atom and keep its structure, so no pilot can make up for it.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.inference.identity import Flaw
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.lifted import Dictionary, SparsePlusLowRank
from torchgeo_inv.norms import Nuclear
from torchgeo_inv.programs import Problem

_FAINT = 4
"""An amount of an atom that moves y by one σ may move an entry by so many standard errors."""


@torch.no_grad()
def without_unseen(problem: Problem, rows: Rows, index: Tensor) -> Rows:
    """`rows` of the entries `index`, with those that such an atom moves marked as unidentified."""
    if (suspects := _suspects(problem)) is None:
        return rows
    atoms, images = suspects
    errors = torch.linalg.vector_norm(rows.weights, dim=-1, keepdim=True)
    moved = atoms.T[index].abs() > _FAINT * errors * images[..., None, :]
    moved &= (rows.identification.flaw == Flaw.NONE)[..., None]
    if not (unseen := moved.flatten(0, -2).any(0)).any():
        return rows
    drift = normalize(atoms[unseen]).T[index] * moved[..., unseen].any(-2, True)
    standing = rows.identification.joined(moved.any(-1) * Flaw.UNSEEN_ATOM, drift)
    return replace(rows, identification=standing)


def _suspects(problem: Problem) -> tuple[Tensor, Tensor] | None:
    """k flat atoms, and the lengths of their images, `(*designs, k)`.

    Under other norms, an unseen atom has few entries or a group's, and the scores find it.
    """
    norm, design, like = problem.norm, problem.design, problem.y
    if isinstance(norm, Dictionary):
        squares = problem.reduced.squares(like.new_ones(design.n))
        return norm.atoms.flatten(1).to(like), squares.sqrt()
    if isinstance(norm, Nuclear | SparsePlusLowRank):
        constant = like.new_ones(design.p)
        return constant[None], design.matvec(constant).norm(dim=-1, keepdim=True)
    return None
