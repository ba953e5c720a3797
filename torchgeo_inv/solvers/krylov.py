"""Iterative linear solvers and fixed-point acceleration, for batches of flat vectors."""

from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]

_TINY = 1e-300


def conjugate_gradients(apply: Map, right: Tensor, tol: float, limit: int) -> tuple[Tensor, Tensor]:
    """Solve a positive semidefinite system along the last axis; also say which items met `tol`."""
    solution, residual, direction = torch.zeros_like(right), right.clone(), right
    size = _dot(right, right)
    goal = size * tol**2
    for _ in range(limit):
        if not (size > goal).any():
            break
        image = apply(direction)
        step = (size / _dot(direction, image).clamp_(min=_TINY)).mul_(size > goal)
        solution.addcmul_(step, direction)
        residual.addcmul_(step, image, value=-1)
        size, previous = _dot(residual, residual), size
        direction = residual.addcmul(size / previous.clamp(min=_TINY), direction)
    return solution, (size <= goal)[..., 0]


def conjugate_residuals(
    apply: Map, precondition: Map, right: Tensor, tol: float, limit: int, memory: int
) -> tuple[Tensor, Tensor]:
    """Solve a nonsymmetric system for `(b, size)`; also give each item's relative residual.

    While the directions fit in `memory` these are the iterates of GMRES. After that the oldest is
    dropped at each step, so there is no restart.
    """
    solution, residual = torch.zeros_like(right)[:, None], right[:, None].clone()
    directions, images = right.new_empty((2, len(right), memory, right.shape[1]))
    unit = right.norm(dim=1).clamp_(min=_TINY)
    for i in range(limit):
        waiting = residual[:, 0].norm(dim=1) > tol * unit
        if not waiting.any():
            break
        direction = precondition(residual[:, 0])
        direction, image = direction[:, None], apply(direction)[:, None]
        if i:
            overlap = image @ images[:, :i].mT
            image = image.baddbmm(overlap, images[:, :i], alpha=-1)
            direction = direction.baddbmm(overlap, directions[:, :i], alpha=-1)
        scale = waiting[:, None, None] / image.norm(dim=2, keepdim=True).clamp_(min=_TINY)
        slot = slice(i % memory, i % memory + 1)
        images[:, slot], directions[:, slot] = image * scale, direction * scale
        step = residual @ images[:, slot].mT
        solution.addcmul_(step, directions[:, slot])
        residual.addcmul_(step, images[:, slot], value=-1)
    return solution[:, 0], (right - apply(solution[:, 0])).norm(dim=1) / unit


class Anderson:
    """Safeguarded Anderson acceleration of z ← z − step(z), for `(b, size)`."""

    def __init__(self, like: Tensor, memory: int) -> None:
        self.steps, self.images = like.new_zeros((2, len(like), memory, like.shape[1]))
        self.gram = like.new_zeros((len(like), memory, memory))
        self.last: tuple[Tensor, Tensor, Tensor] | None = None
        self.count = 0

    def __call__(self, z: Tensor, step: Tensor) -> Tensor:
        """The next point, given the plain step at `z`."""
        image, size = z - step, step.norm(dim=1, keepdim=True)
        if self.last is None:
            self.last = image, step, size
            return image
        last_image, last_step, last_size = self.last
        slot = self.count % self.gram.shape[1]
        self.count += 1
        change = step - last_step
        scale = change.norm(dim=1, keepdim=True).clamp_(min=_TINY).reciprocal_()
        torch.mul(change, scale, out=self.steps[:, slot])
        torch.mul(image - last_image, scale, out=self.images[:, slot])
        overlap = torch.stack([self.steps[:, slot], step], 1) @ self.steps.mT
        self.gram[:, slot] = self.gram[:, :, slot] = overlap[:, 0]
        self.gram[:, slot, slot] = 1
        system = self.gram.clone()
        system.diagonal(dim1=1, dim2=2).add_(RIDGE)
        mix = torch.linalg.solve_ex(system, overlap[:, 1]).result
        proposal = image[:, None].baddbmm(mix[:, None], self.images, alpha=-1)[:, 0]
        # A plain step never grows the residual much. Where the last extrapolation did, undo it.
        failed = ~(size <= SAFE * last_size)
        if failed.any():
            lost = failed[:, :, None]
            for history in (self.steps, self.images, self.gram):
                history.masked_fill_(lost, 0.0)
            proposal, image = last_image.where(failed, proposal), last_image.where(failed, image)
            step, size = last_step.where(failed, step), size.masked_fill(failed, torch.inf)
        self.last = image, step, size
        return proposal


RIDGE = 1e-8
SAFE = 1.5


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)[..., None]
