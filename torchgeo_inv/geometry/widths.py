"""The Gaussian widths of the atoms, and of their image under a design."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.geometry.designs import GaussianDesign, read_design
from torchgeo_inv.geometry.forms import as_blocks, lifts, penalised, tally
from torchgeo_inv.geometry.quantity import Quantity, product, share
from torchgeo_inv.geometry.sampling import RTOL, mean, mean_length
from torchgeo_inv.norms import L1, Blocks, LInf, Norm
from torchgeo_inv.operators import Design
from torchgeo_inv.programs import Problem


@torch.no_grad()
def atom_width(
    norm: Norm, shape: int | Sequence[int], *, rtol: float = RTOL, seed: int = 0
) -> Quantity:
    """The Gaussian width of the norm's atoms A, at the length that they have.

    w(A) = E R°(g). It is exact for ℓ1, ℓ∞ and disjoint groups. Unpenalised coordinates are left
    out, as the layers leave them out.

    Args:
        norm: Any norm.
        shape: The shape of θ.
        rtol: The standard error to reach, relative to the value, within 32,768 draws.
        seed: Of the draws.

    Example:
        >>> gi.geometry.atom_width(gi.L1(), 1000)
        3.435 (exact: quadrature)
    """
    share(rtol, "rtol")
    problem = read_design(norm, GaussianDesign(1, shape))
    return _closed_form(problem) or _simulate(problem, 1.0, rtol, seed)


@torch.no_grad()
def design_width(
    norm: Norm,
    X: Design | GaussianDesign,
    *,
    responses: int | None = None,
    rtol: float = RTOL,
    seed: int = 0,
) -> Quantity:
    """The Gaussian width of the atoms' image under X/√n, which sets the size of the noise.

    w(XA) = E R°(Xᵀg)/√n, with unpenalised columns projected out.

    Args:
        norm: Any norm.
        X: One design `(n, *shape)`, an operator, or a `GaussianDesign` for the mean over those.
        responses: For a `gi.SharedDesign`, their number.
        rtol: The standard error to reach, relative to the value, within 32,768 draws.
        seed: Of the draws.

    Example:
        >>> round(float(gi.geometry.design_width(gi.L1(), 10 * torch.eye(100))), 1)
        2.7
    """
    return width_of(read_design(norm, X, None, responses), X, rtol, seed)


def width_of(problem: Problem, X: Design | GaussianDesign, rtol: float, seed: int) -> Quantity:
    """`design_width` of an X that is already read."""
    if not isinstance(X, GaussianDesign):
        return _simulate(problem, problem.design.n**-0.5, rtol, seed)
    width, left = atom_width(problem.norm, X.shape, rtol=rtol, seed=seed), rows_left(problem, X)
    return product(width.method, mean_length(left) / math.sqrt(X.n), (width, 1))


def rows_left(problem: Problem, X: GaussianDesign) -> int:
    """The measurements that the unpenalised coordinates leave."""
    free = 0 if problem.lift.free is None else len(problem.lift.free)
    if X.n <= free:
        raise ValueError(f"X has n={X.n} rows, and the {free} unpenalised coordinates use them all")
    return X.n - free


def _simulate(problem: Problem, scale: float, rtol: float, seed: int) -> Quantity:
    design = problem.reduced

    def statistic(g: Tensor) -> Tensor:
        return problem.lift.norm.dual(design.adjoint(g / g.norm(dim=1, keepdim=True)))[:, None]

    value, stderr = mean(statistic, problem.y, rtol, seed, max(design.n, design.p))
    scale *= mean_length(design.n)
    return Quantity(scale * value, "estimate", "Monte Carlo", scale * stderr)


def _closed_form(problem: Problem) -> Quantity | None:
    from scipy.integrate import quad
    from scipy.special import gammainc

    simple: Any = problem.lift.norm
    if type(simple) not in (L1, Blocks, LInf) or lifts(problem.lift, problem.y):
        return None
    if type(simple) is LInf:
        return Quantity(problem.design.p * math.sqrt(2 / math.pi), "exact", "closed form")
    flat, counts = as_blocks(simple, penalised(problem.lift, problem.y))
    w, k, times = tally(flat.weights[counts > 0], counts[counts > 0])
    if not len(w):
        return Quantity(0.0, "exact", "nothing is penalised")
    # The largest of the independent χ_k/w is positive, so its mean is the area under its tail.
    middle, end = (((k**0.5 + margin) / w).max() for margin in (0, 10))

    def tail(t: float) -> float:
        return float(1 - (gammainc(k / 2, (t * end * w) ** 2 / 2) ** times).prod())

    return Quantity(float(end * quad(tail, 0, 1, points=[middle / end])[0]), "exact", "quadrature")
