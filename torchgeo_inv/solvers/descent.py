"""Proximal gradient steps with Barzilai–Borwein lengths, which need nothing but products."""

import torch
from torch import Tensor

from torchgeo_inv.programs import PenalizedProgram

_MEMORY, _CHECK_EVERY, _GRACE = 5, 4, 32


def descend(
    program: PenalizedProgram, start: Tensor | None, tol: float, limit: int
) -> tuple[Tensor, Tensor, int]:
    """θ, b − Gθ and the steps taken, until all items meet `tol`, or will not within `limit` steps.

    A step stands unless its objective is the worst of the last few.
    """
    b, lam = program.b, program.lam
    theta, residual = (
        (torch.zeros_like(b), b) if start is None else (start, program.residual(start))
    )

    def objective(theta: Tensor, residual: Tensor) -> Tensor:
        return lam * program.value(theta) - torch.linalg.vecdot(theta, b + residual) / 2

    recent = objective(theta, residual).repeat(_MEMORY, 1)
    step = _length(b, program.gram(b)).nan_to_num_(1.0, 1.0)
    errors: list[float] = []
    for i in range(limit):
        if i % _CHECK_EVERY == 0:
            errors.append(float(program.judge(theta, residual).error.amax()))
            late = min(errors) > errors[0] ** (1 - i / limit) * tol ** (i / limit)
            if errors[-1] <= tol or (late and i >= max(_GRACE, limit // 6)):
                return theta, residual, i
        trial = program.prox(theta.addcmul(step[:, None], residual), step * lam)
        left = program.residual(trial)
        value, worst = objective(trial, left), recent.amax(0)
        taken = value <= worst + 1e-14 * worst.abs()
        length = _length(trial - theta, residual - left)
        step = length.where(taken & (length > 0) & length.isfinite(), step / 2)
        recent[i % _MEMORY] = value.where(taken, worst)
        theta, residual = trial.where(taken[:, None], theta), left.where(taken[:, None], residual)
    return theta, residual, limit


def _length(move: Tensor, image: Tensor) -> Tensor:
    """The inverse of G's curvature along `move`."""
    length: Tensor = torch.linalg.vecdot(move, move) / torch.linalg.vecdot(move, image)
    return length
