"""A sparse program cut down to the columns that any item of its batch may need."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeo_inv.norms import Blocks, KSupport, Norm
from torchgeo_inv.operators import Dense, Gram, Kronecker
from torchgeo_inv.programs import DantzigProgram, PenalizedProgram, Point, Program
from torchgeo_inv.solvers.active import Penalty, response, search
from torchgeo_inv.solvers.descent import descend

_ROUGH, _STEPS = 1e-2, 60
_NEAR = 0.85
_MOST_ENTRIES = 2**26


def screens(program: Program) -> bool:
    """Whether the solution is sparse, and columns of the design are worth reading."""
    design = program.gram.design
    structured = design.diagonal or design.sharded or isinstance(design, Kronecker)
    # A round that fails costs more under the k-support norm, which is slow to finish.
    fewest = {Blocks: 128, KSupport: 1024}.get(type(program.norm), math.inf)
    return design.p >= fewest and not structured


def guess(program: Program) -> Point:
    """A rough penalised fit, which nearly solves the Dantzig program too, with μ = −∂θ/∂λ."""
    level = program.lam.maximum(_ROUGH * program.lam_max)
    lasso = PenalizedProgram(program.norm, program.gram, program.b, level)
    if not Penalty.fits(program.norm):
        theta, _, _ = descend(lasso, None, _ROUGH, _STEPS)
        size = torch.linalg.vecdot(theta, program.gram(theta))
        return Point(theta, (theta * (program.value(theta) / size)[:, None]).nan_to_num_(0), level)
    penalty = Penalty.of(program)
    theta, _, _, solved = search(lasso, penalty, None, 1e-5, _ROUGH)
    exact = theta * solved[:, None]
    pull = penalty.directions(exact, penalty.lengths(exact)).mul_(penalty.weights)
    return Point(theta, response(lasso, exact, pull[None], _ROUGH)[0], level)


def wanted(program: Program, point: Point) -> Tensor:
    """The columns, as a mask `(p,)`, that are in use at `point` or nearly break a constraint."""
    linear = isinstance(program, DantzigProgram)
    used = torch.stack([point.theta, point.dual][: 1 + linear])
    pulls = program.gram(used)
    pulls[0] -= program.b
    bounds = torch.stack([program.lam, torch.ones_like(program.lam)][: 1 + linear])
    # Far from the solution, only the worst breaches count.
    near = program.prox(pulls, _NEAR * bounds.maximum(program.dual_norm(pulls) / 2))
    return near.logical_or(used).flatten(0, 1).any(0)


def restricted(program: Program, index: Tensor) -> Program | None:
    """`program` on the columns `index`; None if they are too many to gain anything."""
    gram, norm, design = program.gram, program.norm, program.gram.design
    batch = design.batch_shape
    if 2 * len(index) > design.p or batch.numel() * len(index) * design.n > _MOST_ENTRIES:
        return None
    part: Norm
    if isinstance(norm, KSupport):
        if len(index) < norm.k:
            return None
        part = KSupport(norm.k)
    else:
        assert isinstance(norm, Blocks)
        groups, labels = norm.labels.to(index.device)[index].unique(return_inverse=True)
        part = Blocks(labels, norm.weights.to(program.b)[groups])
    columns = Gram(design, batch).columns(index.expand(batch.numel(), -1))
    own = Gram(Dense(columns.mT.reshape(*batch, design.n, -1), 1), gram.batch_shape, gram.chosen)
    return replace(program, norm=part, gram=own, b=program.b[:, index])
