"""What inference keeps of a design: its scores, for each design of a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.correction import Correction
from torchgeo_inv.inference.errors import Weighted
from torchgeo_inv.inference.groups import Groups
from torchgeo_inv.inference.identity import Identification
from torchgeo_inv.inference.targets import Targets
from torchgeo_inv.norms.base import or_one, root
from torchgeo_inv.operators import Operator, Span, apply
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

_SLACK = 1 / 3
"""Set by simulation."""


@dataclass(frozen=True)
class Rows:
    """The scores of one design, or of a batch of them.

    Attributes:
        weights: wⱼ = zⱼ/zⱼᵀxⱼ, `(*designs, k, n)`.
        identification: Which coordinates have none that is of use.
        eta: R°(Gω − eⱼ), `(*designs, k)`, for the paper's method.
        span: That of the columns at unit length, for least squares.
        muted: What the filter on factors takes from a vector of rows, `(*designs, r, n)`.
        columns: The coordinates' columns, `(*designs, k, n)`, for the adjusted method.
        graded: How much more a wary filter would damp, from 0 to 1, `(*designs,)`.
        stray: `Levels.stray`, `(*designs, k)`.
        lacking: `Levels.lacking`, `(*designs, n)`.
        lengths: Those of all columns, `(*designs, p)`, for the adjusted method.
        groups: Those of the rows, for the adjusted method.
    """

    weights: Tensor
    identification: Identification
    eta: Tensor | None = None
    span: Span | None = None
    muted: Tensor | None = None
    columns: Tensor | None = None
    graded: Tensor | None = None
    stray: Tensor | None = None
    lacking: Tensor | None = None
    lengths: Tensor | None = None
    groups: Groups | None = None

    def scaled_columns(self, factor: Tensor) -> Tensor:
        """The columns of the coordinates times `factor`, `(..., k)`."""
        assert self.columns is not None
        return self.columns / factor[..., None]

    def correction(self, step: Tensor, residual: Tensor, factor: Tensor) -> Correction:
        """That of the coordinates times `factor`, under noise of one level."""
        columns = self.scaled_columns(factor)
        lengths, errors = (
            torch.linalg.vector_norm(columns, dim=-1),
            Weighted(columns, step.new_ones(1)),
        )
        return Correction.of(step, errors, lengths, self.slack(residual, factor))

    def slack(self, residual: Tensor, factor: Tensor) -> Tensor | None:
        """The deviation to allow for the bias of `stray` dummies times `factor`, `(*batch, k)`.

        Their scores miss how far the reference level lies from the others. Its rows then stand out
        in `residual`, `(*batch, n)`, though by less the more the pilot has fitted them.
        """
        if self.stray is None or self.lacking is None or not self.stray.any():
            return None
        size = self.stray.amax(-1, True).clamp(min=1)
        ordered = (residual * self.lacking).sort().values
        first = torch.arange(residual.shape[-1], device=size.device) < size
        low, high = ((ends * first).sum(-1, True) / size for ends in (ordered, ordered.flip(-1)))
        level = or_one(root(residual.square().mean(-1, True)))
        height = or_one(self.scaled_columns(factor).abs().amax(-1))
        return _SLACK * high.maximum(-low).square() / level * (self.stray > 0) / height

    def loudness(self, residual: Tensor, spent: int) -> Tensor:
        """The size of `residual`, `(*batch, n)`, where the scores lie, over its size everywhere.

        The scores avoid the factors that many columns share. So does the residual of a pilot that
        has fitted them, which is then denser in the other directions.
        """
        if self.muted is None:
            return torch.ones_like(residual[..., :1])
        lost = apply(self.muted, normalize(residual, dim=-1, eps=1e-300)).square().sum(-1, True)
        room = self.muted.square().sum((-2, -1))[..., None] / (residual.shape[-1] - spent)
        return ((1 - lost) / (1 - room)).sqrt()


@dataclass(frozen=True)
class Scores:
    """All that inference takes from the design alone. `Debias.scores` makes it, for reuse.

    Attributes:
        rows: The scores; `rows.weights` holds one for each coordinate in `targets.index`.
            None for a completion, which has no scores.
        targets: The quantities that they serve.
        method: The method that they serve.
        fingerprint: A product with the design, by which another design is refused.
        spare: By method, those that a dense pilot has needed in place of `rows`.
    """

    rows: Rows | None
    targets: Targets
    method: str
    fingerprint: Tensor
    spare: dict[str, Rows | None] = field(default_factory=dict, repr=False)

    def only(self, targets: Targets) -> Scores:
        """Those that serve `targets`, out of the scores of all coordinates."""
        rows, index = self.rows, targets.index
        assert rows is not None
        standing = rows.identification.take(index)
        rows = replace(rows, weights=rows.weights[..., index, :], identification=standing)
        return replace(self, rows=rows, targets=targets, spare={})

    def require_fit(self, design: Operator, method: str) -> None:
        """Raise unless these are the scores of `design` under `method`."""
        own = self.fingerprint
        other = fingerprint(design, own)
        if own.shape != other.shape or (own - other).norm() > 1e-6 * own.norm():
            raise ValueError("scores were computed from another X")
        if method != self.method:
            raise ValueError(f"scores serve the method {self.method!r}, but this is {method!r}")


@torch.no_grad()
def fingerprint(design: Operator, like: Tensor) -> Tensor:
    """X times a fixed random vector."""
    return design.matvec(gaussian((design.p,), like))


def for_each_design(problem: Problem, scores: Callable[[Columns], Rows]) -> Rows:
    """`scores` of the columns of each design, with the design's batch axes in front."""
    parts = [scores(columns) for columns in Columns.each(problem)]
    batch = problem.design.batch_shape
    return _stacked(parts, batch) if batch else parts[0]


def _stacked(parts: list[Any], batch: torch.Size) -> Any:
    """Like records as one, whose tensors have the axes `batch` in front."""
    first = parts[0]
    if first is None or isinstance(first, Tensor):
        return None if first is None else torch.stack(parts).unflatten(0, batch)
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return type(first)(*(_stacked(list(values), batch) for values in fields))
