"""Learn the step sizes of an unrolled solver, beside untrained steps and the exact solution.

Every layer has its λ tuned on the same training tasks. --quick runs a small version.
"""

import sys

import torch
from matplotlib.figure import Figure
from pictures import save

import torchgeo_inv as gi

depths, tasks, steps = ([4], 64, 30) if "--quick" in sys.argv else ([2, 4, 8, 16, 32], 256, 100)
torch.manual_seed(0)
X = torch.randn(50, 100)
theta = torch.randn(2, tasks, 100) * (torch.rand(2, tasks, 100) < 0.06)
y = theta @ X.T + 0.1 * torch.randn(2, tasks, 50)


def error(solver):
    """Tune on the first tasks, and test on the second. The identity makes the loss that in θ."""
    truth = gi.Holdout(torch.eye(100), theta[0])
    tuned = gi.tune(gi.Penalized(gi.L1(), solver=solver), X, y[0], truth, steps=steps)
    return float((tuned.layer(X, y[1]).detach() - theta[1]).norm() / theta[1].norm())


learned = [error(gi.Unrolled(depth, learn_steps=True)) for depth in depths]
untrained, exact = [error(gi.Unrolled(depth)) for depth in depths], error(None)
for depth, ours, theirs in zip(depths, learned, untrained, strict=True):
    print(f"{depth:2} steps: learned error {ours:.3f}, untrained error {theirs:.3f}")
print(f"exact solution: error {exact:.3f}")

figure = Figure(figsize=(5, 3.6), layout="constrained")
axes = figure.subplots()
axes.loglog(depths, untrained, "o-", color="0.6", label="untrained")
axes.loglog(depths, learned, "o-", label="learned")
axes.axhline(exact, color="C3", label="exact solution")
axes.set_xticks(depths, depths)
axes.set(xlabel="steps", ylabel="relative error in θ")
axes.tick_params("x", which="minor", bottom=False, labelbottom=False)
axes.legend()
save(__file__, figure)
