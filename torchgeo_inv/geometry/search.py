"""A local search over the unit vectors of a tangent cone."""

import torch
from torch import Tensor

from torchgeo_inv.geometry.cone import TangentCone
from torchgeo_inv.geometry.sampling import normal
from torchgeo_inv.implicit import Map

STEPS = 500
_STARTS = 8
_PATIENCE = 10


def climb(cone: TangentCone, move: Map, score: Map, seed: int, steps: int = STEPS) -> float:
    """The best `score` met when `move` and the projection on the cone alternate, with momentum.

    Every point that is scored lies in the cone, so the supremum is at least this.
    """

    def unit(v: Tensor, follow: bool = True) -> Tensor:
        h = cone.project(v, 1e-12, follow=follow)
        size = h.norm(dim=1, keepdim=True)
        return (h / size).where(size > 1e-3 * v.norm(dim=1, keepdim=True), -cone.anchor)

    point = ahead = unit(normal((_STARTS, cone.p), cone.theta, seed), follow=False)
    value = score(point)
    age, history = torch.zeros_like(value), [float(value.max())]
    for step in range(steps):
        moved = unit(move(ahead))
        previous, value = value, score(moved)
        age = (age + 1) * (value >= previous)
        point, ahead = moved, moved + (age / (age + 3))[:, None] * (moved - point)
        history.append(max(history[-1], float(value.max())))
        if step >= _PATIENCE and history[-1] - history[-_PATIENCE] <= 1e-4 * abs(history[-1]):
            break
    return history[-1]
