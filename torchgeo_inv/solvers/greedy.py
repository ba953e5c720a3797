"""Forward selection: what is left of each of many columns once a few others explain it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.implicit import tracked
from torchgeo_inv.operators import Operator
from torchgeo_inv.solvers.factors import cholesky_solve

DEPENDENT = 1e-12
"""A unit column lies in a span when projection leaves less than this of its square."""

ANY = torch.inf
"""The bound on a squared correlation that passes over no column."""

_BUSY, _NEAREST = 0.8, 41


class Selection(NamedTuple):
    """What forward selection finds for k targets.

    Attributes:
        residual: What the chosen columns leave of each, `(k, n)`.
        chosen: Those columns, `(k, any)`, padded with −1.
        marginal: Their correlations with the target, and 0 for the padding.
        nearest: The few columns that are most correlated with it, the closest first.
        closeness: Their squared correlations with it.
    """

    residual: Tensor
    chosen: Tensor
    marginal: Tensor
    nearest: Tensor
    closeness: Tensor

    @classmethod
    def joined(cls, parts: list[Selection]) -> Selection:
        """Those of several sets of targets as one."""
        width = max(part.chosen.shape[1] for part in parts)

        def padded(part: Selection) -> Selection:
            extra = 0, width - part.chosen.shape[1]
            chosen, marginal = pad(part.chosen, extra, value=-1), pad(part.marginal, extra)
            return part._replace(chosen=chosen, marginal=marginal)

        return cls(*map(torch.cat, zip(*map(padded, parts), strict=True)))


def forward_residuals(
    design: Operator,
    targets: Tensor,
    given: Tensor,
    threshold: float,
    most: int,
    closest: float = ANY,
) -> Selection:
    """The columns selected for each target, and its residual on them.

    A step selects the column of largest squared partial correlation with the target, for as long
    as that exceeds `threshold`. The residuals are differentiable for a fixed selection.

    Args:
        design: One design, whose columns have unit length or are zero.
        targets: `(k,)` positions among them.
        given: `(k, m)`, columns that are selected first, regardless, padded with −1.
        threshold: Between 0 and 1.
        most: The most columns to select for one target, beyond those given.
        closest: Columns whose squared correlation with the target exceeds this are passed over.
    """
    own = design.columns(targets[None], ())[0]
    found = _select(design, own, targets, given, threshold, most, closest)
    if not tracked(own):
        return found
    chosen = found.chosen
    # Autograd would keep the basis of every step. Targets of like counts share one projection.
    counts = (chosen >= 0).sum(1)
    moving, octave = own, torch.frexp(counts.float()).exponent
    for group in octave[counts > 0].unique():
        items = (octave == group).nonzero()[:, 0]
        index = chosen[items].sort(descending=True).values[:, : int(counts[items].amax())]
        moving = moving.index_copy(0, items, _residuals(design, own[items], index))
    return found._replace(residual=found.residual + (moving - moving.detach()))


@torch.no_grad()
def _select(
    design: Operator,
    own: Tensor,
    targets: Tensor,
    given: Tensor,
    threshold: float,
    most: int,
    closest: float,
) -> Selection:
    """That for the columns `own`."""
    result, residual, inner = own.clone(), own, design.rmatvec(own)
    # What the selection leaves of each column's square. Infinity takes a column out of the running.
    left = torch.ones_like(inner).scatter_(1, targets[:, None], torch.inf)
    active, basis = torch.arange(len(targets), device=targets.device), own[:, None][:, :0]
    going = active >= 0
    # A target's selection must not depend on how far the other targets pad its given columns.
    given, widest = given.gather(1, (given < 0).argsort(dim=1, stable=True)), given.shape[1]
    allowed, chosen = (given >= 0).sum(1) + most, given.new_full((len(given), widest + most), -1)
    # Binary columns tie exactly. The first of them wins, and not the one that rounding favours.
    tilt = torch.linspace(1, 1 - 1e-8, design.p, dtype=inner.dtype, device=inner.device)
    first = inner * tilt
    if closest < ANY:
        left.masked_fill_(first.square() > closest, torch.inf)
    sizes, nearest = first.abs().scatter_(1, targets[:, None], -1).topk(min(_NEAREST, design.p))
    # Those that tie with the last would depend on the columns' order, so the first stands in.
    nearest = nearest.where(sizes > sizes[:, -1:] + 1e-7, nearest[:, :1])
    for step in range(widest + most):
        gain, best = (inner * tilt).square_().div_(left).max(1)
        size = residual.square().sum(1)
        if step < widest:
            due = given[active, step]
            best, gain = due.where(due >= 0, best), gain.masked_fill(due >= 0, torch.inf)
        useful = (gain > threshold * size) & (size > DEPENDENT)
        going = going & useful & (allowed[active] > step)
        if not (count := int(going.sum())):
            break
        # Copying the bases costs as much as a step, so finished targets idle until many can leave.
        if step == basis.shape[1] or count < _BUSY * len(active):
            kept = going.nonzero()[:, 0]
            active, going, best, residual, inner, left = (
                v[kept] for v in (active, going, best, residual, inner, left)
            )
            basis, before = own.new_empty(count, step + 1 + step // 2, design.n), basis[:, :step]
            torch.index_select(before, 0, kept, out=basis[:, :step])
        new, before = design.columns(best[None], ()).transpose(0, 1), basis[:, :step]
        # One pass would lose the orthogonality of a smooth run of columns.
        for _ in range(2):
            new = new.baddbmm(new @ before.mT, before, alpha=-1)
        # A given column may add nothing to those before it.
        square = new.square().sum(2, keepdim=True)
        adds = (square > DEPENDENT) & going[:, None, None]
        new, chosen[active, step] = (
            new * square.rsqrt().where(adds, 0),
            best.where(adds[:, 0, 0], -1),
        )
        basis[:, step] = new = new[:, 0]
        share = (new * residual).sum(1, keepdim=True)
        result[active] = residual = residual - share * new
        overlap = design.rmatvec(new)
        inner.addcmul_(overlap, share, value=-1)
        left.addcmul_(overlap, overlap, value=-1).masked_fill_(left < DEPENDENT, torch.inf)
    chosen = chosen[:, : step + 1]
    marginal = first.gather(1, chosen.clamp(min=0)) * (chosen >= 0)
    return Selection(result, chosen, marginal, nearest, sizes.relu_().square_())


def _residuals(design: Operator, own: Tensor, index: Tensor) -> Tensor:
    """What is left of `own`, `(k, n)`, off the independent columns `index`, which −1 ends."""
    columns = design.columns(index.clamp(min=0).view(1, -1), ())[0].unflatten(0, index.shape)
    columns, padding = columns * (index >= 0)[:, :, None], torch.diag_embed(index < 0)
    # A constant change of basis leaves the span and its derivatives, and mends the conditioning.
    triangle = torch.linalg.qr(columns.detach().mT, mode="r").R + padding
    basis = torch.linalg.solve_triangular(triangle.mT, columns, upper=False)
    factor = torch.linalg.cholesky(basis @ basis.mT + padding)
    return own - (cholesky_solve(factor, basis @ own[:, :, None]).mT @ basis)[:, 0]
