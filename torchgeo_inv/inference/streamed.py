"""The scores of a design that may not be read whole, from its products and a few columns.

They are the scores of `scores`, up to rounding. The memory that they take is a square of side p
for least squares and n otherwise, and 2n numbers for each coordinate asked for.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchgeo_inv.inference.columns import LARGEST
from torchgeo_inv.inference.factors import Levels, coded, find_levels
from torchgeo_inv.inference.filter import Filter
from torchgeo_inv.inference.pilot import Pilot
from torchgeo_inv.inference.rows import Rows
from torchgeo_inv.inference.scores import identified_by_least_squares, selected_scores
from torchgeo_inv.norms.base import or_one, root
from torchgeo_inv.operators import WORKSPACE, Mixed, Operator, Scaled, identity
from torchgeo_inv.programs import Problem

_RANK_TOL = 1e-12
_PARTS = 16


def streamed_scores(
    problem: Problem, index: Tensor, route: str, progress: bool, wary: bool
) -> Rows:
    """The scores of the coordinates `index` under the method `route`; `wary` as for `Filter`."""
    design, like = problem.design, problem.y
    side = design.p if route == "least_squares" else design.n
    if route == "geometric" or design.batch_shape:
        raise ValueError("inference on a sharded X takes neither batch axes in X nor 'geometric'")
    if max(side**2, len(index) * design.n) > LARGEST:
        raise ValueError(
            f"inference on a sharded X holds {side:,}² numbers, and {design.n:,} for each of "
            f"{len(index):,} coords, but takes at most {LARGEST:,} of either"
        )
    unit, length = _unit(design, like)
    own = unit.columns(index[None], ())[0]
    if route == "least_squares":
        mix = _orthonormaliser(unit, like)
        weights = unit.matvec(mix[index] @ mix.T)
        standing = identified_by_least_squares(unit.rmatvec(weights), index, own, length)
        return Rows(weights / length[index, None], standing)
    gram = torch.cat(
        list(_in_parts(lambda v: unit.matvec(unit.rmatvec(v)), identity(design.n, like), unit))
    )
    damping = Filter.of(gram, torch.linalg.eigvalsh(gram), design.n, design.p, wary)
    matrix = identity(design.n, like) - damping.muted
    squares = sum(
        _in_parts(lambda v: unit.rmatvec(v).square().sum(0), matrix, unit),
        like.new_zeros(()),
    )
    filtered = Scaled(Mixed(unit, matrix[None]), like.new_ones(design.n), 1 / or_one(root(squares)))
    levels = Levels.none(index, design.n)
    if ((codes := coded(own)) != 1).all(1).any() or (codes > 2).any():
        levels = find_levels(_codes(unit, like), index)
    rows = selected_scores(own, filtered, damping, index, levels, progress, problem.norm)
    size = length[index, None]
    return replace(rows, weights=rows.weights / size, columns=own * size, lengths=length)


def streamed_least_squares(problem: Problem, robust: bool) -> Pilot:
    """The least-squares fit, as a pilot."""
    unit, length = _unit(problem.design, problem.y)
    mix = _orthonormaliser(unit, problem.y)
    theta = unit.rmatvec(problem.y) @ mix @ mix.T / length
    residual, leverage = problem.y - problem.design.matvec(theta), None
    if robust:
        leverage = sum(
            _in_parts(lambda v: unit.matvec(v).square().sum(0), mix.T, unit), length.new_zeros(())
        )
    rank = length.new_full((), mix.shape[1])
    return Pilot.fitted(problem, theta, residual, rank, leverage)


def _unit(design: Operator, like: Tensor) -> tuple[Operator, Tensor]:
    """The design with columns of unit length, and their lengths."""
    ones = like.new_ones(design.n)
    length = or_one(root(design.squares(ones)))
    return Scaled(design, ones, 1 / length), length


def _orthonormaliser(unit: Operator, like: Tensor) -> Tensor:
    """M, `(p, rank)`, such that XM is an orthonormal basis of the columns."""
    gram = torch.cat(
        list(_in_parts(lambda v: unit.rmatvec(unit.matvec(v)), identity(unit.p, like), unit))
    )
    # The eigenvectors only pick directions. Their own derivative is not finite at ties.
    values, vectors = torch.linalg.eigh(gram.detach())
    kept = values > max(_RANK_TOL, unit.eps) * values[-1]
    mix = vectors[:, kept] * values[kept].rsqrt()
    factor = torch.linalg.cholesky(mix.T @ gram @ mix)
    return torch.linalg.solve_triangular(factor, mix.T, upper=False).T


def _in_parts(
    function: Callable[[Tensor], Tensor], rows: Tensor, design: Operator
) -> Iterator[Tensor]:
    """`function` of a few `rows` at a time. The backward pass makes its products again."""
    for part in rows.split(_part(design, len(rows))):
        yield checkpoint(function, part, use_reentrant=False, preserve_rng_state=False)


def _part(design: Operator, count: int) -> int:
    return max(1, min(count // _PARTS, WORKSPACE // max(design.n, design.p)))


@torch.no_grad()
def _codes(design: Operator, like: Tensor) -> Tensor:
    """All that the search for dummy factors needs of each column, in a byte for each entry."""
    every = torch.arange(design.p, device=like.device).split(_part(design, design.p))
    return torch.cat([coded(design.columns(part[None], ())[0]) for part in every])
