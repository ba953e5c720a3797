"""A network that predicts λ for each item, where the noise differs from item to item.

It is trained through the layer on the error in θ, and never sees a noise level. The best single λ
and the best λ of each item are chosen on the test items themselves. --quick runs a small version.
"""

import sys

import torch
from matplotlib.figure import Figure
from pictures import save
from torch import nn

import torchgeo_inv as gi

steps, items = (30, 100) if "--quick" in sys.argv else (200, 500)
torch.manual_seed(0)
X, layer = torch.randn(60, 100), gi.Penalized(gi.L1())


def draw(count):
    """Responses, their θ with about four non-zeros, and their σ between 0.05 and 2."""
    theta = torch.randn(count, 100).sign() * (torch.rand(count, 100) < 0.04)
    sigma = 0.05 * 40 ** torch.rand(count)
    return theta @ X.T + sigma[:, None] * torch.randn(count, 60), theta, sigma


class Predictor(nn.Module):
    """λ from the residuals of three greedy least-squares fits, and from the size of y."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, y):
        residuals, chosen = [y], []
        for _ in range(3):
            chosen.append((residuals[-1] @ X).abs().topk(4).indices)
            basis = torch.linalg.qr(X.T[torch.cat(chosen, 1)].mT).Q
            residuals.append(y - (basis @ (basis.mT @ y[..., None]))[..., 0])
        return 0.1 * self.network(torch.stack(residuals, 1).std(2).log())[:, 0].exp()


def errors(y, theta, lam):
    return (layer(X, y, lam) - theta).square().sum(-1)


predictor = Predictor()
optimiser = torch.optim.Adam(predictor.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
for _ in range(steps):
    y, theta, _ = draw(64)
    optimiser.zero_grad()
    errors(y, theta, predictor(y)).mean().backward()
    optimiser.step()
    schedule.step()

y, theta, sigma = draw(items)
lam, grid = predictor(y).detach(), torch.logspace(0, -2.3, 50)
path = layer.path(X, y, grid[-1])
on_grid = torch.stack([(path.at(each) - theta).square().sum(-1) for each in grid])
for name, values in {
    "predicted λ": errors(y, theta, lam),
    "best single λ": on_grid.mean(1).min(),
    "gi.Calibrated()": errors(y, theta, gi.Calibrated()),
    "best λ of each item": on_grid.amin(0),
}.items():
    print(f"{name:<20} squared error {values.mean():.3f}")

figure = Figure(figsize=(5, 3.6), layout="constrained")
axes = figure.subplots()
axes.loglog(sigma, grid[on_grid.argmin(0)], ".", color="0.75", label="best for the item")
axes.loglog(sigma, lam, ".", markersize=3, label="predicted")
axes.axhline(grid[on_grid.mean(1).argmin()], color="C3", label="best single")
axes.set(xlabel="the item's σ", ylabel="λ")
axes.legend()
save(__file__, figure)
