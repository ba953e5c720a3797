"""A regression with several responses, and its whitening."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchgeo_inv.alternation.blocks import MixedBlocks, side_by_side
from torchgeo_inv.calibration import levelled
from torchgeo_inv.lifted import SparsePlusLowRank
from torchgeo_inv.norms import Norm, Nuclear
from torchgeo_inv.operators import (
    BlockDesign,
    Design,
    Kronecker,
    Mixed,
    Operator,
    Sharded,
    SharedDesign,
    as_operator,
    broadcast,
    identity,
    mix_rows,
)
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import Values, real_tensor, require_finite, require_size


@dataclass(frozen=True)
class Whitened:
    """A problem whose noise is white, in the variable θ/`units`.

    Attributes:
        problem: Each sample's rows are times W, where WᵀW = Σ⁻¹.
        units: `(*batch, p)`, or 1.
    """

    problem: Problem
    units: Tensor

    def restore(self, theta: Tensor) -> Tensor:
        """The θ that a solution of `problem` stands for."""
        shape = self.problem.design.shape
        return (theta.flatten(-len(shape)) * self.units).unflatten(-1, shape)


@dataclass(frozen=True)
class Responses:
    """yᵢ = Xᵢθ + ηᵢ, with m responses in each sample i.

    Attributes:
        problem: All measurements, sample by sample.
        m: The number of responses.
        owner: The response that each entry of θ belongs to, `(p,)`. None if they share θ.
    """

    problem: Problem
    m: int
    owner: Tensor | None

    @classmethod
    def checked(cls, norm: Norm, X: Design, Y: Values) -> Responses:
        """The model of a user's arguments, or an error that names the bad one."""
        values = real_tensor(Y, "Y")
        if isinstance(X.X if isinstance(X, SharedDesign) else X, Sharded):
            raise ValueError("a sharded X takes one response, not a response matrix")
        if values.ndim < 2 or not values.shape[-1]:
            raise ValueError(f"Y must have shape (*batch, n, m), but has {tuple(values.shape)}")
        require_finite(values, "Y")
        n, m = values.shape[-2:]
        require_size(values.shape[:-2].numel() * m * m, f"the covariance of {m:,} responses")
        if not isinstance(X, Operator) and not hasattr(X, "tocoo"):
            given = real_tensor(X, "X")
            given = given if isinstance(X, Tensor) else given.to(values.device)
            if given.layout == torch.strided:
                if given.shape[-norm.ndim - 2 : -norm.ndim] != (n, m):
                    raise ValueError(
                        f"X must have shape (*batch, n, m, *shape) with (n, m) = {(n, m)} as in Y, "
                        f"but has shape {tuple(given.shape)}. For one (n, p) design with "
                        "coefficients for each response, pass gi.SharedDesign(X) and a matrix "
                        "norm such as gi.L1(ndim=2)"
                    )
                X = given.flatten(-norm.ndim - 2, -norm.ndim - 1)
        if isinstance(X, Tensor) and not isinstance(Y, Tensor):
            values = values.to(X.device)
        design = as_operator(X, norm.ndim, values)
        if design.n != n * m:
            per_sample = isinstance(X, SharedDesign | BlockDesign)
            raise ValueError(
                f"Y has n = {n} samples of m = {m} responses, but X has "
                + (
                    f"{design.n // design.responses} of {design.responses}"
                    if per_sample
                    else f"{design.n} rows in place of n·m"
                )
            )
        flat = values if design.responses > 1 else values.flatten(-2)
        return cls(Problem.checked(norm, design, flat), m, _owner(design, values.device))

    @property
    def n(self) -> int:
        """The number of samples."""
        return self.problem.design.n // self.m

    @property
    def Y(self) -> Tensor:
        """The responses, `(*batch, n, m)`."""
        return self.problem.y.unflatten(-1, (self.n, self.m))

    @property
    def has_units(self) -> bool:
        """Whether θ keeps its structure when each response's coefficients get their own unit."""
        norm = self.problem.norm
        by_column = isinstance(norm, Nuclear | SparsePlusLowRank)
        return self.owner is not None and (norm.rescalable or by_column)

    def residuals(self, theta: Tensor) -> Tensor:
        """Y − Xθ, `(*batch, n, m)`."""
        return self.Y - self.problem.design(theta).unflatten(-1, (self.n, self.m))

    def samples(self, index: Tensor) -> Responses:
        """The model on the samples `index`."""
        return replace(self, problem=self.problem.samples(index, self.m))

    def levelled(self) -> Responses:
        """The model with columns of one length, if theirs are uneven; otherwise this one."""
        problem = levelled(self.problem).problem
        return self if problem is self.problem else replace(self, problem=problem)

    def whitened(self, covariance: Tensor, rescale: bool, sample: Tensor | None = None) -> Whitened:
        """The problem under the working `covariance`, `(*batch, m, m)`.

        Args:
            covariance: Σ.
            rescale: Whether to measure each response's coefficients in the unit that gives their
                whitened columns one length, so that one λ suits all responses.
            sample: The covariance that the noise is believed to have, for calibrating λ.
        """
        problem, design = self.problem, self.problem.design
        broadcast(data=problem.batch_shape, covariance=covariance.shape[:-2])
        mix = whitener(covariance)
        unit = torch.linalg.vector_norm(mix, dim=-2).reciprocal()
        units = unit[..., self.owner] if rescale else unit.new_ones(())
        right = mix * unit[..., None, :] if rescale else mix
        if isinstance(design, Kronecker):
            design = Kronecker(design.left, self.m, right, design.kept)
        elif self.owner is None:
            design = Mixed(design, mix[..., None, :, :])
        else:
            design = MixedBlocks(design, right, self.owner, lambda: self._products)
        y = mix_rows(problem.y, mix[..., None, :, :])
        colour = None if sample is None else loose_root(mix @ sample @ mix.mT)
        return Whitened(replace(problem, design=design, y=y, colour=colour), units)

    @cached_property
    def _products(self) -> Tensor:
        assert self.owner is not None
        return side_by_side(self.problem.design, self.owner, self.m, self.problem.y)


def whitener(covariance: Tensor) -> Tensor:
    """W with WᵀW = Σ⁻¹. Cholesky's factor, unlike the symmetric root, is smooth at Σ = I."""
    factor = torch.linalg.cholesky(covariance)
    return torch.linalg.solve_triangular(factor, identity(factor.shape[-1], factor), upper=False)


def loose_root(matrix: Tensor) -> Tensor:
    """L with LLᵀ within 10⁻¹⁰ of a positive semidefinite `matrix`, which may be singular."""
    own = matrix.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.cholesky(matrix + (1e-10 * own + 1e-200).diag_embed())


def _owner(design: Operator, device: torch.device) -> Tensor | None:
    if isinstance(design, Kronecker):
        return torch.arange(design.p, device=device) % design.responses
    if isinstance(design, BlockDesign):
        return torch.repeat_interleave(torch.tensor([X.p for X in design.blocks], device=device))
    return None
