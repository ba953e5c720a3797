"""Dummy-coded factors: columns that explain one another only all together."""

import numpy as np
import torch
from torch import Tensor


@torch.no_grad()
def factor_bounds(columns: Tensor) -> Tensor:
    """For each of `columns`, `(p, n)`, where its factor starts and stops, as `(p, 2)`.

    A factor is a run of neighbouring two-valued columns of which at most one is high in any row.
    That survives centring and scaling. Any other column is a factor of its own.
    """
    low, high = columns.aminmax(dim=1, keepdim=True)
    margin = 1e-9 * (high - low)
    on = columns > high - margin
    binary = (on | (columns < low + margin)).all(1)
    follows = binary[1:] & binary[:-1] & ~(on[1:] & on[:-1]).any(1)
    starts = np.arange(len(columns))
    if follows.any():
        rows, taken = on.cpu().numpy(), np.zeros(columns.shape[1], dtype=bool)
        for j in follows.nonzero()[:, 0].tolist():
            taken = rows[j] if starts[j] == j else taken | rows[j]
            if not (taken & rows[j + 1]).any():
                starts[j + 1] = starts[j]
    stops = np.searchsorted(starts, starts, side="right")
    return torch.from_numpy(np.stack([starts, stops], 1)).to(columns.device)
