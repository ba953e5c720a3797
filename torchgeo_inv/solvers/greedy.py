"""Forward selection: what is left of each of many columns once a few others explain it."""

import torch
from torch import Tensor

from torchgeo_inv.operators import Operator

DEPENDENT = 1e-12
"""A unit column lies in a span when projection leaves less than this of its square."""


def forward_residuals(
    design: Operator, targets: Tensor, given: Tensor, threshold: float, most: int
) -> tuple[Tensor, Tensor]:
    """Each target's residual on the columns selected for it, `(k, n)`, and the first of those.

    A step selects the column of largest squared partial correlation with the target, for as long
    as that exceeds `threshold`. The residuals are differentiable for a fixed selection.

    Args:
        design: One design, whose columns have unit length or are zero.
        targets: `(k,)` positions among them.
        given: `(k, m)`, columns that are selected first, regardless, padded with −1.
        threshold: Between 0 and 1.
        most: The most columns to select for one target, beyond those given.
    """
    overlaps = torch.no_grad()(design.rmatvec)
    result = residual = design.columns(targets[None], ())[0]
    inner = overlaps(residual)
    # What the selection leaves of each column's square. Infinity takes a column out of the running.
    left = torch.ones_like(inner).scatter_(1, targets[:, None], torch.inf)
    active, first = torch.arange(len(targets), device=targets.device), targets
    basis = residual.new_zeros(len(targets), 0, design.n)
    # A target's selection must not depend on how far the other targets pad its given columns.
    given, widest = given.gather(1, (given < 0).argsort(dim=1, stable=True)), given.shape[1]
    allowed = (given >= 0).sum(1) + most
    # Binary columns tie exactly. The first of them wins, and not the one that rounding favours.
    tilt = torch.linspace(1, 1 - 1e-8, design.p, dtype=inner.dtype, device=inner.device)
    for step in range(widest + most):
        gain, best = (inner * tilt).square_().div_(left).max(1)
        size = residual.detach().square().sum(1)
        if step < widest:
            due = given[active, step]
            best, gain = due.where(due >= 0, best), gain.masked_fill(due >= 0, torch.inf)
        first = best if step == 0 else first
        useful = (gain > threshold * size) & (size > DEPENDENT)
        going = (useful & (allowed[active] > step)).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(active):
            active, best, residual, inner, left, basis = (
                v[going] for v in (active, best, residual, inner, left, basis)
            )
        new = design.columns(best[None], ()).transpose(0, 1)
        new = torch.nn.functional.normalize(new - new @ basis.mT @ basis, dim=2)
        if step < widest:
            # A given column may add nothing to those before it.
            new = new * left.gather(1, best[:, None]).isfinite()[..., None]
        basis, new = torch.cat([basis, new], 1), new[:, 0]
        share = (new * residual).sum(1, keepdim=True)
        residual = residual - share * new
        result = result.index_copy(0, active, residual)
        overlap = overlaps(new)
        inner.addcmul_(overlap, share.detach(), value=-1)
        left.addcmul_(overlap, overlap, value=-1).masked_fill_(left < DEPENDENT, torch.inf)
    return result, first
