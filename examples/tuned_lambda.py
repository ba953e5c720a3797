"""λ by gradient beside two grids, on correlated columns. --quick runs a small version."""

import sys

import numpy as np
import torch
from pictures import save

import torchgeo_inv as gi

n, p = (60, 100) if "--quick" in sys.argv else (200, 500)
rng = np.random.default_rng(0)
correlation = 0.9 ** np.abs(np.subtract.outer(range(p), range(p)))
X = torch.tensor(rng.standard_normal((2 * n, p)) @ np.linalg.cholesky(correlation).T)
y = X[:, :: p // 5].sum(1) + 0.5 * torch.tensor(rng.standard_normal(2 * n))

layer = gi.Dantzig(gi.L1())
tuned = gi.tune(layer, X[:n], y[:n], gi.Holdout(X[n:], y[n:]))
print(f"gradient, {len(tuned.history):3} solves: λ = {tuned.lam:.4f}, error {tuned.loss:.4f}")

for size in (12, 100):
    grid = layer.lam_max(X[:n], y[:n]) * torch.logspace(0, -3, size)
    errors = (layer(X[:n], y[:n], grid) @ X[n:].T - y[n:]).square().mean(1)
    print(f"grid,     {size:3} solves: λ = {grid[errors.argmin()]:.4f}, error {errors.min():.4f}")

figure = tuned.history.plot()
axes = figure.axes[0]
axes.set_xlim(axes.get_xlim())
axes.plot(grid, errors, "0.7", zorder=0, label="100-point grid")
axes.legend()
save(__file__, figure)
