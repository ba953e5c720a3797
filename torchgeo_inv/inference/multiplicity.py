"""Many tests at once. A quantity that is not identified is not tested, and does not count."""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.inference.errors import Errors
from torchgeo_inv.norms.base import root
from torchgeo_inv.operators import WORKSPACE
from torchgeo_inv.randomness import gaussian


def adjust(pvalues: Tensor, tested: Tensor, method: str) -> Tensor:
    """Holm's or Benjamini and Hochberg's adjustment along the last axis."""
    if method not in ("holm", "bh"):
        raise ValueError(f"method must be 'holm' or 'bh', but is {method!r}")
    ordered, order = pvalues.sort(-1)
    count = tested.sum(-1, keepdim=True)
    rank = torch.arange(1, pvalues.shape[-1] + 1, device=pvalues.device)
    if method == "holm":
        raised = (ordered * (count - rank + 1).clamp(min=1)).cummax(-1).values
    else:
        raised = (ordered * count.maximum(rank) / rank).flip(-1).cummin(-1).values.flip(-1)
    return torch.empty_like(raised).scatter(-1, order, raised.clamp(max=1))


def bootstrap_critical_value(
    errors: Errors, tested: Tensor, dof: Tensor, alpha: float, draws: int
) -> Tensor:
    """The 1 − alpha quantile of max |error|/stderr under Gaussian multipliers, `(*batch,)`."""
    stderr = root(errors.variance())
    unit = stderr.where(tested & (stderr > 0), torch.inf)
    width = max(errors.n, unit.shape[-1]) * unit.shape[:-1].numel()
    # Blocks of a fixed size give an item the same multipliers in any batch.
    block, each = 100, max(1, room(WORKSPACE // 4, stderr) // width)
    maxima = []
    for start in range(0, draws, block):
        noise = gaussian((min(block, draws - start), errors.n), stderr, seed=start + 1)
        maxima += [(errors.simulate(part).abs() / unit).amax(-1) for part in noise.split(each)]
    # The standard errors are estimates too: √(χ²/dof), by Wilson and Hilferty's cube.
    normal, width_of_root = gaussian((draws, *[1] * dof.ndim), stderr), 2 / (9 * dof.detach())
    ratio = (1 - width_of_root + normal * width_of_root.sqrt()).clamp(min=1e-3) ** 1.5
    return (torch.cat(maxima) / ratio).quantile(1 - alpha, dim=0)
