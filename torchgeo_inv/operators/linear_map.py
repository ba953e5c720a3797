"""A design given by functions."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from torchgeo_inv.implicit import Map, linearise
from torchgeo_inv.operators.base import Operator
from torchgeo_inv.randomness import gaussian
from torchgeo_inv.validation import at_least, sizes


class LinearMap(Operator):
    """A matrix-free design. Gradients reach whatever tensors its functions use.

    The functions are called with the dtype and on the device of y. Each call of a layer first
    checks that they are adjoint to each other, on random vectors.

    Args:
        forward: From `(b, *shape)` to `(b, n)`: a function or an `nn.Module`, with no bias.
        adjoint: From `(b, n)` to `(b, *shape)`. None derives it by autograd, at twice the cost.
        n: The number of measurements.
        shape: The shape of θ.

    Example:
        >>> X = gi.LinearMap(lambda theta: theta.cumsum(-1), None, n=3, shape=(3,))
        >>> X.adjoint(torch.tensor([1.0, 1.0, 1.0]))
        tensor([3., 2., 1.])
    """

    matrix_free = True

    def __init__(
        self, forward: Map, adjoint: Map | None, n: int, shape: int | Sequence[int]
    ) -> None:
        self._forward, self._adjoint = forward, adjoint
        self.n, self.shape = at_least(n, 1, "n"), sizes(shape, "shape")

    def prepared(self, like: Tensor) -> Operator:
        bound = copy.copy(self)
        bound.dtype = like.dtype if like.is_floating_point() else torch.float64
        bound.given_dtype, bound.device = bound.dtype, like.device
        if not torch.compiler.is_compiling():
            bound.check(like.to(bound.dtype))
        return bound

    @torch.no_grad()
    def check(self, like: Tensor) -> None:
        """Raise unless ⟨Xθ, r⟩ = ⟨θ, Xᵀr⟩ for random θ and r like `like`."""
        theta, residual = gaussian((2, self.p), like, 0), gaussian((2, self.n), like, 1)
        try:
            image, back = self.matvec(theta).double(), self.rmatvec(residual).double()
        except RuntimeError as error:
            error.add_note(f"X's functions get a batch of vectors as rows, in y's {like.dtype}")
            raise
        if not (image.isfinite().all() and back.isfinite().all()):
            raise ValueError("X must be finite, but its functions return NaN or infinity")
        one, other = image @ residual.double().T, theta.double() @ back.T
        if (one - other).norm() > torch.finfo(like.dtype).eps ** 0.5 * (image.norm() + back.norm()):
            raise ValueError(
                f"X's adjoint does not match its forward map: ⟨Xθ, r⟩ = {one[0, 0]:.6g}, but "
                f"⟨θ, Xᵀr⟩ = {other[0, 0]:.6g}. The map must be linear, with no bias; "
                "adjoint=None derives the adjoint"
            )

    def matvec(self, theta: Tensor) -> Tensor:
        return self._run(self._forward, "forward", theta, self.shape, torch.Size([self.n]))

    def rmatvec(self, residual: Tensor) -> Tensor:
        adjoint = self._derived if self._adjoint is None else self._adjoint
        return self._run(adjoint, "adjoint", residual, torch.Size([self.n]), self.shape)

    def _derived(self, residual: Tensor) -> Tensor:
        origin = residual.new_zeros((len(residual), *self.shape))
        return linearise(self._forward, origin)[1](residual)

    def _run(
        self, function: Map, name: str, vectors: Tensor, source: torch.Size, target: torch.Size
    ) -> Tensor:
        given = vectors.reshape(-1, *source).to(self.dtype or vectors.dtype)
        result = function(given)
        if not isinstance(result, Tensor):
            raise TypeError(f"X's {name} must return a tensor, not a {type(result).__name__}")
        if result.shape != (len(given), *target) or result.is_complex():
            raise ValueError(
                f"X's {name} must map shape {tuple(given.shape)} to real values of shape "
                f"{(len(given), *target)}, but returned {result.dtype} of shape "
                f"{tuple(result.shape)}"
            )
        # The copy keeps solvers from writing into a tensor that the function may have kept.
        return result.reshape(*vectors.shape[:-1], target.numel()).to(vectors.dtype, copy=True)
