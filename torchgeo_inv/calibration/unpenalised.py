"""Least squares as a check on σ̂. It assumes no structure, so a dense θ cannot pass for noise."""

import torch
from torch import Tensor

from torchgeo_inv.operators import WORKSPACE, Kronecker, Span
from torchgeo_inv.programs import Problem

_LEVEL = 0.005
"""The chance that a right σ̂ is overruled."""
_SPARE_SHARE, _SPARE = 0.5, 100
"""With this share of p and this many rows to spare, the search over λ finds a dense θ itself."""
_FEWEST = 3
"""With fewer rows to spare, an estimate that wins by chance is a hundred times too low."""
_FLOOR = 1e-6
"""A share of y's size. It keeps λ above rounding error where there is no noise."""


def overruled(problem: Problem, sigma: Tensor) -> Tensor:
    """`sigma`, or the estimate of least squares where its residual is too small for that noise.

    On a nearly square design, a dense θ gains nothing along the path until it is almost all in.
    """
    design, y = problem.design, problem.y
    X, m = (design.left, design.responses) if isinstance(design, Kronecker) else (design, 1)
    spare = X.n - X.p - problem.spent / m
    nearly_square = _FEWEST / m <= spare <= _SPARE_SHARE * X.p + _SPARE
    if not nearly_square or X.sharded or X.n * X.p > WORKSPACE:
        return sigma
    span = Span.of(X.dense(y).mT)
    each = y.expand(*problem.batch_shape, -1).unflatten(-1, (-1, m)).movedim(-1, 0)
    free = (design.n - problem.spent - m * span.rank).to(y)
    other = torch.linalg.vector_norm(span.residual(each), dim=(0, -1)) / free.sqrt()
    other = other.maximum(_FLOOR * torch.linalg.vector_norm(y, dim=-1) / design.n**0.5)
    wrong = torch.special.gammainc(free / 2, free / 2 * (other / sigma).detach() ** 2) < _LEVEL
    return other.where(wrong, sigma) if wrong.any() else sigma
