"""Accelerated proximal gradient for ℓ1-penalised quadratics, with no stopping test."""

import torch
from torch import Tensor


def lasso_steps(gram: Tensor, b: Tensor, bound: Tensor, start: Tensor, steps: int) -> Tensor:
    """Approach argmin ½θᵀGθ − bᵀθ + Σ boundⱼ|θⱼ| by FISTA, without gradient.

    Args:
        gram: G, `(d, m, m)`, best with a unit diagonal.
        b: `(d, r, m)`: each of the d matrices serves r problems.
        bound: The penalties, broadcast against `b`. Infinity leaves a coordinate out.
        start: `(d, r, m)`.
        steps: The number of iterations.
    """
    # FISTA is stable up to 4/3 of the step that the top eigenvalue allows, so a rough value does.
    probe = gram.square().sum(1, keepdim=True) * gram[:, :1].sign().add_(0.5)
    for _ in range(4):
        probe = previous = torch.bmm(probe, gram)
    probe = torch.bmm(previous, gram)
    step = (previous.norm(dim=2, keepdim=True) / probe.norm(dim=2, keepdim=True)).nan_to_num_(1.0)
    step *= 0.9
    update = gram * -step
    update.diagonal(dim1=1, dim2=2).add_(1)
    offset, high = b * step, bound * step
    low = -high
    theta = ahead = start
    for i in range(steps):
        moved = torch.baddbmm(offset, ahead, update)
        moved -= moved.clamp(low, high)
        theta, ahead = moved, theta.lerp(moved, 1 + i / (i + 3))
    return theta
