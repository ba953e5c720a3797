"""A design read into memory, with the factorisations that its scores and its pilot share."""

from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Span, inner_products
from torchgeo_inv.programs import Problem

LARGEST = 2**28
"""The most entries of a design whose columns are read into memory."""


class Columns:
    """The columns `raw`, `(p, n)`, of one design.

    Attributes:
        unit: The columns at unit length. A zero one stays zero.
        length: Their lengths, and 1 for a zero one.
    """

    def __init__(self, raw: Tensor) -> None:
        self.p, self.n = raw.shape
        self.length = or_one(torch.linalg.vector_norm(raw, dim=1))
        self.unit = raw / self.length[:, None]

    @staticmethod
    def each(problem: Problem) -> list[Columns]:
        """Those of each design of the batch, which a problem reads once."""
        design, mode = problem.design, (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        if design.n * design.p > LARGEST:
            raise ValueError(
                f"X has {design.n:,} × {design.p:,} entries, but inference reads its columns into "
                f"memory and takes at most {LARGEST:,}"
            )
        if mode not in problem.kept:
            matrices = design.dense(problem.y).reshape(-1, design.n, design.p)
            problem.kept[mode] = [Columns(matrix.T) for matrix in matrices]
        return problem.kept[mode]

    @cached_property
    def gram(self) -> Tensor:
        """The inner products of the unit columns, or of their rows if those are no more."""
        return inner_products(self.unit.T if self.n <= self.p else self.unit)

    @cached_property
    def spectrum(self) -> Tensor:
        """The eigenvalues of `gram`, rising."""
        return torch.linalg.eigvalsh(self.gram)

    @cached_property
    def span(self) -> Span:
        """That of the unit columns."""
        return Span.of(self.unit)
