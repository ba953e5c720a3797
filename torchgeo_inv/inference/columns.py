"""A design read into memory, with the factorisations that its scores and its pilot share."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map
from torchgeo_inv.inference.common import Common
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Dense, Span, inner_products
from torchgeo_inv.programs import Problem

LARGEST = 2**28
"""The most entries of a design whose columns are read into memory."""
LOPSIDED = 0.7
"""Effective rows below this share of all show that one response outweighs the others."""
_SAMPLE, _TWIN, _MANY = 16, 0.9, 0.15
_UNEVEN, _TRIM = 50, 4
"""Multiples of the median: of a dwarfing row's square, and of a trimmed eigenvalue."""


def _median_eigenvalue(values: Tensor) -> Tensor:
    """That of the rising `values` which are not rounding error, or 1 if there are none."""
    return values[values > 1e-13 * values[-1]].median().nan_to_num(1.0)


class Columns:
    """The columns `raw`, `(p, n)`, of one design.

    Attributes:
        unit: The columns at unit length. A zero one stays zero.
        length: Their lengths, and 1 for a zero one.
        effective: As in `Problem`, and otherwise n.
    """

    def __init__(self, raw: Tensor, effective: int = 0) -> None:
        self.p, self.n = raw.shape[-2:]
        self.effective = effective or self.n
        self.length = or_one(torch.linalg.vector_norm(raw, dim=-1))
        self.unit = raw / self.length[..., None]

    @staticmethod
    def each(problem: Problem) -> list[Columns]:
        """Those of each design of the batch, which a problem reads once."""
        design, mode = problem.design, _mode()
        if mode not in problem.kept:
            matrices = _read(problem).reshape(-1, design.p, design.n)
            rows = problem.effective
            counts = [0] * len(matrices) if rows is None else rows.round().long().flatten().tolist()
            problem.kept[mode] = [*map(Columns, matrices, counts, strict=True)]
        return problem.kept[mode]

    @staticmethod
    def together(problem: Problem) -> Columns:
        """Those of all designs, with their batch axes in front. They have a `span` and no more."""
        return Columns(_read(problem)) if problem.design.batch_shape else Columns.each(problem)[0]

    @staticmethod
    def stacked(parts: list[Columns]) -> Columns:
        """Several as one, with an axis in front. They have a `gram`, a `bulk` and a `span`."""
        unit, length = (
            torch.stack(v) for v in zip(*((c.unit, c.length) for c in parts), strict=True)
        )
        columns = Columns(unit * length[..., None])
        columns.bulk = torch.stack([part.bulk for part in parts])
        return columns

    @cached_property
    def gram(self) -> Tensor:
        """The inner products of the unit columns, or of their rows if those are no more."""
        return inner_products(self.unit.mT if self.n <= self.p else self.unit)

    @cached_property
    def spectrum(self) -> Tensor:
        """The eigenvalues of `gram`, rising: one for each effective row, or for each column.

        Beside those of the light rows, the heavy rows' would pass for factors.
        """
        return torch.linalg.eigvalsh(self.gram)[-self.effective :]

    @cached_property
    def bulk(self) -> Tensor:
        """The median non-zero eigenvalue, rounded so that it is locally constant in X."""
        return 2 ** ((2 * _median_eigenvalue(self.spectrum.detach()).log2()).round() / 2)

    @torch.no_grad()
    def levelling(self) -> Map | None:
        """If some rows dwarf the others, a map on `(k, n)` that trims the leading directions."""
        if self._even:
            return None
        values, vectors = torch.linalg.eigh(self.gram)
        cap = _TRIM * _median_eigenvalue(values)
        values, top = values[values > cap], vectors[:, values > cap]
        top = top if self.n <= self.p else self.unit.T @ top * values.rsqrt()
        return lambda rows: rows - rows @ top * (1 - (cap / values).sqrt()) @ top.T

    @cached_property
    def common(self) -> Common | None:
        """The directions that drown many columns, unless they are only large rows."""
        found = Common.of(self.unit, self.length, self.gram, self.spectrum)
        return found if found and self._even else None

    @cached_property
    def trimmed(self) -> Columns:
        """These columns with their `common` directions trimmed, if they have some."""
        assert self.common is not None
        return Columns(self.common.trimmed(self.unit) * self.length[:, None], self.effective)

    @cached_property
    def _even(self) -> bool:
        """Whether no rows dwarf the others."""
        sizes = self.unit.detach().square().sum(0)
        lopsided = self.effective <= LOPSIDED * self.n
        return not (lopsided or sizes.max() > _UNEVEN * sizes[sizes > 0].median())

    @cached_property
    def twinned(self) -> bool:
        """Whether many of a sample of the columns nearly repeat another."""
        unit = self.unit.detach()
        close = (unit[:: -(-self.p // _SAMPLE)] @ unit.T).square_() > _TWIN
        return bool((close.sum(1) > 1).float().mean() > _MANY)

    @cached_property
    def span(self) -> Span:
        """That of the unit columns."""
        return Span.of(self.unit)


def trimmed(problem: Problem) -> tuple[Problem, Common | None]:
    """`problem` with any directions that drown its columns trimmed from X and y, and those."""
    each, design = Columns.each(problem), problem.design
    if not any(columns.common for columns in each):
        return problem, None
    common = Common.stacked([columns.common for columns in each], design.batch_shape)
    each = [columns.trimmed if columns.common else columns for columns in each]
    X = torch.stack([columns.unit.T * columns.length for columns in each])
    X = X.view(*design.batch_shape, design.n, *design.shape)
    new = replace(problem, design=Dense(X, len(design.shape)), y=common.trimmed(problem.y))
    new.kept[_mode()] = each
    return new, common


def _read(problem: Problem) -> Tensor:
    design = problem.design
    if design.n * design.p > LARGEST:
        raise ValueError(
            f"X has {design.n:,} × {design.p:,} entries, but inference reads its columns into "
            f"memory and takes at most {LARGEST:,}"
        )
    return design.dense(problem.y).mT


def _mode() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()
