"""The same problem on columns of one length."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map
from torchgeo_inv.lifted import Dictionary, SparsePlusLowRank
from torchgeo_inv.norms import L1, Nuclear
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense, Kronecker, Operator, Scaled, left_factor
from torchgeo_inv.programs import Problem

_UNEVEN, _EMPTY = 1 / 9, 1e-24
"""Shares of the longest column's square."""
_MOST_ENTRIES = 2**22


class Levelled(NamedTuple):
    """A problem, and the map from its flat θ to that of the problem that it stands for."""

    problem: Problem
    restore: Map = lambda theta: theta


def levelled(problem: Problem) -> Levelled:
    """With the columns of each uneven design as near to one length as θ's structure allows.

    Under a dictionary they are the images of its atoms. It holds `problem` itself if nothing
    changes.
    """
    design, norm = problem.design, problem.norm
    if isinstance(norm, Dictionary) and _readable(problem.reduced):
        design, norm = Dense(problem.reduced.dense(problem.y), 1), L1()
    X = left_factor(design)
    ranked = isinstance(norm, Nuclear | SparsePlusLowRank) and not design.diagonal
    if not (norm.rescalable or ranked) or X.matrix_free:
        return Levelled(problem)
    rows = problem.y.new_ones(X.n)
    units = _units(X.squares(rows), X.shape if ranked and X is design else None)
    if (units == 1).all():
        return Levelled(problem)
    X = Scaled(X, rows, units)
    if isinstance(design, Kronecker):
        X = Kronecker(X, design.responses, design.right)
        units = units.repeat_interleave(design.responses, -1)
    atoms = None if norm is problem.norm else problem.lift.atoms
    return Levelled(
        replace(problem, norm=norm, design=X),
        lambda theta: atoms.combine(theta * units) if atoms else theta * units,
    )


def _units(squares: Tensor, lines: torch.Size | None) -> Tensor:
    """The factors that level columns with these `squares`, `(*batch, p)`; ones if they are even.

    Their geometric mean is 1. With `lines`, they keep the rank of a θ of that shape.
    """
    shares = squares / or_one(squares.amax(-1, True))
    # What rounding leaves of an empty column stays small.
    filled = shares > _EMPTY
    shares = shares.where(filled, 1.0)
    if lines is not None and shares.numel():
        shares = _by_lines(shares.log().where(filled, torch.nan).unflatten(-1, lines))
    uneven = shares.amin(-1, True) < _UNEVEN * shares.amax(-1, True)
    return (shares.log().mean(-1, True).exp() / shares).sqrt().where(uneven, 1.0)


def _by_lines(logs: Tensor) -> Tensor:
    """Flat sizes near those with these `logs`, `(..., r, c)`, which may have NaN holes.

    A matrix keeps its rank only if each entry's unit is that of its row times that of its column.
    """
    rows = logs.nanquantile(0.5, -1, True).nan_to_num(0)
    columns = (logs - rows).nanquantile(0.5, -2, True).nan_to_num(0)
    return (rows + columns).exp().flatten(-2)


def _readable(design: Operator) -> bool:
    """Whether its columns are cheap to hold, beside a solve."""
    return not (design.matrix_free or design.sharded) and design.n * design.p <= _MOST_ENTRIES
