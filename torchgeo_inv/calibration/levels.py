"""The same problem on columns of one length."""

from dataclasses import replace

from torchgeo_inv.lifted import Dictionary
from torchgeo_inv.norms import L1
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense, Kronecker, Operator, Scaled, left_factor
from torchgeo_inv.programs import Problem

_UNEVEN, _EMPTY = 1 / 9, 1e-24
"""Shares of the longest column's square."""
_MOST_ENTRIES = 2**22


def levelled(problem: Problem) -> Problem:
    """With the columns of each uneven design at one length, where θ then keeps its structure.

    Under a dictionary they are the images of its atoms. It is `problem` itself if nothing changes.
    """
    design, norm = problem.design, problem.norm
    if isinstance(norm, Dictionary) and _readable(problem.reduced):
        design, norm = Dense(problem.reduced.dense(problem.y), 1), L1()
    X = left_factor(design)
    if not norm.rescalable or X.matrix_free:
        return problem
    rows = problem.y.new_ones(X.n)
    squares = X.squares(rows)
    top = squares.amax(-1, True)
    shares = squares / or_one(top)
    # What rounding leaves of an empty column stays small.
    shares = shares.where(shares > _EMPTY, 1.0)
    uneven = shares.amin(-1, True) < _UNEVEN
    if not uneven.any():
        return problem
    X = Scaled(X, rows, shares.rsqrt().where(uneven, 1.0))
    if isinstance(design, Kronecker):
        X = Kronecker(X, design.responses, design.right)
    return replace(problem, norm=norm, design=X)


def _readable(design: Operator) -> bool:
    """Whether its columns are cheap to hold, beside a solve."""
    return not (design.matrix_free or design.sharded) and design.n * design.p <= _MOST_ENTRIES
