"""Forward selection: the few columns that explain each of many targets."""

import torch
from torch import Tensor

DEPENDENT = 1e-12
"""A column lies in a span when projection leaves less than this share of its square."""


@torch.no_grad()
def forward_selection(columns: Tensor, targets: Tensor, threshold: float, most: int) -> Tensor:
    """For each target column, the others that explain it, as `(k, m)` positions padded with −1.

    Each step takes the column of largest partial correlation with the target, given those
    already taken, for as long as that correlation exceeds `threshold` in size.

    Args:
        columns: `(p, n)`, each of unit length or zero.
        targets: `(k,)` positions among them.
        threshold: Between 0 and 1.
        most: The largest m.
    """
    chosen = targets.new_full((len(targets), most), -1)
    active = torch.arange(len(targets), device=targets.device)
    residual = columns[targets]
    inner = residual @ columns.T
    left = torch.ones_like(inner).scatter_(1, targets[:, None], torch.inf)
    basis = residual.new_zeros(len(targets), 0, columns.shape[1])
    for step in range(most):
        gain, best = inner.square().div_(left).max(1)
        size = residual.square().sum(1)
        going = ((gain > threshold**2 * size) & (size > DEPENDENT)).nonzero()[:, 0]
        if not len(going):
            return chosen[:, :step]
        if len(going) < len(active):
            active, best, residual, inner, left, basis = (
                v[going] for v in (active, best, residual, inner, left, basis)
            )
        chosen[active, step] = best
        new = columns[best, None]
        new = torch.nn.functional.normalize(new - new @ basis.mT @ basis, dim=2)
        basis, new = torch.cat([basis, new], 1), new[:, 0]
        overlap, share = new @ columns.T, (new * residual).sum(1, keepdim=True)
        residual = residual - share * new
        inner.addcmul_(overlap, share, value=-1)
        left.addcmul_(overlap, overlap, value=-1).masked_fill_(left < DEPENDENT, torch.inf)
    return chosen
