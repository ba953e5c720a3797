"""The checks that every norm must pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchgeo_inv.norms.base import Norm, per_item
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.validation import sizes


def check_norm(norm: Norm, shape: int | Sequence[int], tol: float = 1e-6) -> None:
    """Test that a norm's value, dual and projection fit together, on seeded random points.

    Args:
        norm: The norm, on the CPU, with no unpenalised coordinates.
        shape: A small shape of θ to test it on.
        tol: The relative error allowed.

    Raises:
        AssertionError: Naming the first property that fails.

    Example:
        >>> gi.check_norm(gi.Nuclear(), (4, 3))
    """
    size = sizes(shape, "shape")
    if len(size) != norm.ndim:
        raise ValueError(f"shape must have ndim={norm.ndim} axes, but is {tuple(size)}")
    v, other, direction = gaussian((3, 2, 3, *size), torch.zeros((), dtype=torch.float64))
    original = v.clone()

    def require(holds: Tensor | bool, claim: str) -> None:
        if not torch.as_tensor(holds).all():
            raise AssertionError(f"{type(norm).__name__} fails the check that {claim}")

    def close(a: Tensor, b: Tensor, tol: float = tol) -> bool:
        return a.shape == b.shape and bool((a - b).norm() <= tol * (1 + b.norm()))

    def inner(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).flatten(2).sum(-1)

    for name, gauge in (("forward", norm.forward), ("dual", norm.dual)):
        require(gauge(v).shape == (2, 3), f"{name} gives one value for each batch item")
        require(close(gauge(v[1, 2]), gauge(v)[1, 2]), f"{name} treats batch items apart")
        require((gauge(v) > 0) & (gauge(0 * v) == 0), f"{name} is positive, and zero at zero")
        require(close(gauge(2.5 * v), 2.5 * gauge(v)), f"{name} is homogeneous")
        require(gauge(v + other) <= (1 + tol) * (gauge(v) + gauge(other)), f"{name} is convex")
        require(gauge(v.float()).dtype == torch.float32, f"{name} keeps the dtype")

    reach = norm.dual(v)
    radius = reach * torch.linspace(0.1, 0.9, 6, dtype=v.dtype).view(2, 3)
    inside, rest = norm.project(v, radius), norm.prox(v, radius)
    require(inside.shape == v.shape, "project keeps the shape")
    require(close(norm.project(v[1, 2], radius[1, 2]), inside[1, 2]), "project treats items apart")
    require(
        norm.project(v.float(), radius.float()).dtype == torch.float32, "project keeps the dtype"
    )
    require(close(norm.project(v, 1.5 * reach), v), "project leaves a point inside the ball alone")
    require(close(norm.dual(norm.project(v, 0 * reach)), 0 * reach), "project takes a radius of 0")
    require(close(norm.dual(inside), radius), "project lands on the boundary of the dual ball")
    require(close(inside + rest, v), "prox and project add up to their argument (Moreau)")
    # Together with the next check, this makes `inside` the nearest point and `dual` the dual.
    require(close(inner(inside, rest), radius * norm(rest)), "project gives the nearest point")
    bound = norm(rest) * norm.dual(other) * (1 + tol)
    require(inner(rest, other) <= bound, "⟨θ, v⟩ ≤ R(θ)·R°(v)")

    def pulled(v: Tensor, radius: Tensor) -> tuple[Tensor, ...]:
        inputs = [t.detach().requires_grad_() for t in (v, radius)]
        with torch.enable_grad():
            return torch.autograd.grad(norm.project(*inputs), inputs, other, materialize_grads=True)

    step = tol**0.5 / 100
    ahead, behind = (norm.project(v + h * direction, radius + h) for h in (step, -step))
    by_point, by_radius = pulled(v, radius)
    slope = inner(ahead - behind, other) / (2 * step)
    claim = "the gradient of project equals finite differences"
    require(close(inner(by_point, direction) + by_radius, slope, tol**0.5), claim)
    half = v * per_item(torch.tensor([[0.0], [1.0]], dtype=v.dtype), norm.ndim)
    require(pulled(half, radius)[0].isfinite(), "the gradient of project is finite at zero")
    require(torch.equal(v, original), "its argument is left unchanged")
