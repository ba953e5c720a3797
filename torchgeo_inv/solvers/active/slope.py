"""The derivative of a penalised fit, from its optimality equation on the support."""

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map, attach
from torchgeo_inv.programs import ConvergenceError, Program
from torchgeo_inv.solvers.active.penalty import Penalty
from torchgeo_inv.solvers.active.search import by_products
from torchgeo_inv.solvers.active.teams import require_columns
from torchgeo_inv.solvers.active.working_set import pieces
from torchgeo_inv.solvers.factors import cholesky_solve
from torchgeo_inv.solvers.krylov import conjugate_gradients

_LIMIT = 2000


def response(program: Program, theta: Tensor, directions: Tensor, tol: float) -> Tensor:
    """∂θ/∂b times each of `directions`, `(k, b, p)`, with what X leaves undetermined held still."""
    penalty, result = Penalty.of(program), torch.zeros_like(directions)
    lengths = penalty.lengths(theta)
    k = max(1, int(lengths.count_nonzero(1).amax()))
    if by_products(program, k):
        # The direct solve takes k products on a matrix-free design.
        hessian = _hessian(program, penalty, theta)
        solved, met = conjugate_gradients(hessian, directions * lengths.sign(), tol, k // 2)
        if (met | ~directions.isfinite().all(2)).all():
            return solved
        require_columns(k)
    sizes, members = lengths.topk(k, sorted=False)
    for items in pieces(torch.arange(len(theta), device=theta.device), k):
        gram = program.gram if len(items) == len(theta) else program.gram.select(items)
        size, index = sizes[items], members[items]
        block, own = gram.block(index), penalty.on(index)
        scale = own.balance(block.diagonal(dim1=1, dim2=2))
        own = Penalty(program.lam[items, None] * own.weights * scale, own.labels)
        places = items[:, None], index
        factor = own.factorise(
            block.mul_(scale[:, None]).mul_(scale[:, :, None]),
            size / scale,
            own.directions(theta[places], size),
        )
        scale *= size.sign()
        solved = cholesky_solve(factor, (directions[:, *places] * scale).permute(1, 2, 0))
        result[:, *places] = solved.permute(2, 0, 1) * scale
    singular = (result.isnan().any(2) & directions.isfinite().all(2)).any(0).nonzero()[:, 0]
    if len(singular):
        part = program.select(singular)
        right = (directions * lengths.sign())[:, singular]
        result[:, singular] = _least_squares(_hessian(part, penalty, theta[singular]), right, tol)
    return result


def _hessian(program: Program, penalty: Penalty, theta: Tensor) -> Map:
    """The objective's Hessian on the support of `theta`."""
    inverse = penalty.lengths(theta).reciprocal_().nan_to_num_(posinf=0.0)
    used, unit = inverse.sign(), theta * inverse
    bend = program.lam[:, None] * penalty.weights * inverse

    def hessian(v: Tensor) -> Tensor:
        image = program.gram(v) * used
        if penalty.labels is None:
            return image
        return image.addcmul_(bend, v - unit * penalty.totals(unit * v))

    return hessian


def _least_squares(hessian: Map, right: Tensor, tol: float) -> Tensor:
    """The pseudo-inverse of `hessian` times `right`."""
    solved, met = conjugate_gradients(hessian, right, tol, _LIMIT)
    if met.all():
        return solved
    # A first solve finds the part of each direction that lies in the Hessian's range.
    inside = conjugate_gradients(hessian, hessian(right), tol**2, _LIMIT)[0]
    part, sound = conjugate_gradients(hessian, inside, tol, _LIMIT)
    if not (met | sound).all():
        raise ConvergenceError(
            "the backward solve did not converge, since the columns of the support are nearly "
            "dependent. Raise lam, or use gi.Unrolled."
        )
    return solved.where(met[..., None], part)


def differentiable(program: Program, theta: Tensor, tol: float) -> Tensor:
    """θ with the gradient of b − Gθ = λ·weights·(θ's directions), on its support."""
    penalty = Penalty.of(program)
    directions = penalty.directions(theta, penalty.lengths(theta))
    residual = program.residual(theta) - program.lam[:, None] * penalty.weights * directions
    if penalty.labels is None or not program.lam.requires_grad:
        return attach(theta, [residual], lambda g: [response(program, theta, g[None], tol)[0]])

    def pullback(grad: Tensor) -> list[Tensor]:
        slope = response(program, theta, grad[None], tol)[0]
        return [slope, program.missed_slope(theta, slope, residual)]

    return attach(theta, [residual, program.lam], pullback)
