"""Iterative linear solvers for batches of flat vectors."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map

_TINY = 1e-300


def conjugate_gradients(
    apply: Map, right: Tensor, tol: float, limit: int, most: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Solve a positive semidefinite system along the last axis; also say which items met `tol`.

    ⟨right, solution⟩ grows with each step. An item is given up once that is beyond `most`.
    """
    solution, residual, direction = torch.zeros_like(right), right.clone(), right
    size = dot(right, right)
    goal = size * tol**2
    for _ in range(limit):
        going = size > goal if most is None else (size > goal) & (dot(right, solution) <= most)
        if not going.any():
            break
        image = apply(direction)
        step = (size / dot(direction, image).clamp_(min=_TINY)).mul_(going)
        solution.addcmul_(step, direction)
        residual.addcmul_(step, image, value=-1)
        size, previous = dot(residual, residual), size
        direction = residual.addcmul(size / previous.clamp(min=_TINY), direction)
    return solution, (size <= goal)[..., 0]


def shifted_lanczos(
    apply: Map, gain: Tensor, right: Tensor, tol: float, limit: int
) -> tuple[Tensor, int]:
    """(I + gain·G)⁻¹ `right`, and the steps taken. `apply` multiplies by a semidefinite G.

    For a positive gain these are the iterates of conjugate gradients. An imaginary one takes
    about as many steps, where the normal equations would square the condition number.
    """
    length = right.norm(dim=-1, keepdim=True)
    solution = before = direction = torch.zeros_like(right)
    goal, left, basis = tol * length, length, right / length.clamp(min=_TINY)
    link, pivot = torch.zeros_like(length), torch.ones_like(length)
    for i in range(limit):
        if not (left.abs() > goal).any():
            return solution, i
        image = apply(basis) - link * before
        diagonal = dot(basis, image).real
        image -= diagonal * basis
        pivot = 1 + gain * diagonal - (gain * link).square() / pivot
        direction = (basis - gain * link * direction) / pivot
        solution = solution + left * direction
        link = image.norm(dim=-1, keepdim=True)
        left = -gain * link * left / pivot
        before, basis = basis, image / link.clamp(min=_TINY)
    return solution, limit


def conjugate_residuals(
    apply: Map,
    search: Callable[[Tensor], tuple[Tensor, Tensor]],
    right: Tensor,
    start: Tensor,
    tol: float,
    limit: int,
    memory: int,
) -> tuple[Tensor, Tensor]:
    """Solve a nonsymmetric system for `(b, size)`; also give each item's relative residual.

    `search` maps a residual to a preconditioned direction and its image under `apply`.
    While the directions fit in `memory` these are the iterates of GMRES. After that the oldest is
    dropped at each step, so there is no restart.
    """
    solution, residual = start[:, None].clone(), (right - apply(start))[:, None]
    directions, images = right.new_empty((2, len(right), memory, right.shape[1]))
    unit = right.norm(dim=1).clamp_(min=_TINY)
    for i in range(limit):
        waiting = residual[:, 0].norm(dim=1) > tol * unit
        if not waiting.any():
            break
        direction, image = (v[:, None] for v in search(residual[:, 0]))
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


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product along the last axis, which stays with length 1."""
    return torch.linalg.vecdot(a, b)[..., None]
