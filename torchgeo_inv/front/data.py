"""Data as users hold it: arrays, lists, tensors and data frames."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgeo_inv.alternation import Responses
from torchgeo_inv.front.frames import read_frame, require_aligned, require_ordered, unshuffled
from torchgeo_inv.norms import L1, Norm, require_norm
from torchgeo_inv.operators import (
    WORKSPACE,
    BlockDesign,
    Dense,
    Design,
    Entries,
    LinearMap,
    Operator,
    Sharded,
    SharedDesign,
)
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import Values, axis_labels, column_names, nonnegative, real_tensor

type Array = Tensor | NDArray[Any]
type BlockNames = tuple[tuple[Any, ...] | None, ...]

_QUICK_GRAM = 2**30
"""From so many multiplications for its Gram matrix, an array is slower than a quick map."""


@dataclass(frozen=True)
class Output:
    """The kind of array in which a user gets results: that of the input."""

    dtype: torch.dtype
    numpy: bool

    def __call__(self, values: Tensor) -> Array:
        """`values` as that kind. NumPy gives a scalar for a tensor with no axes."""
        values = values.to(self.dtype) if values.is_floating_point() else values
        return values.detach().cpu().numpy()[()] if self.numpy else values


@dataclass(frozen=True)
class Dataset:
    """One checked regression on the user's scale, with samples on axis 0.

    Attributes:
        problem: The norm, X and y.
        weights: The weight of each measurement, `(n,)`.
        names: The columns' names, if X was a data frame.
        output: The kind of array to return.
        responses: The model of a response matrix, and None for one response.
        targets: The responses' names, if they were a data frame.
        blocks: For a `BlockDesign`, the names of each block that was a data frame.
    """

    problem: Problem
    weights: Tensor
    names: tuple[Any, ...] | None
    output: Output
    responses: Responses | None = None
    targets: tuple[Any, ...] | None = None
    blocks: BlockNames | None = None

    @classmethod
    def read(
        cls,
        X: Design,
        y: Values | None,
        norm: Norm,
        sample_weight: Values | None,
    ) -> Dataset:
        """Check a front door's arguments. Without y, X is a matrix with NaN holes."""
        require_norm(norm)
        if isinstance(X, Sharded) and sample_weight is not None:
            raise ValueError("sample_weight is not offered with a sharded X")
        shared = isinstance(X, SharedDesign)
        X = X.X if isinstance(X, SharedDesign) else X
        tensors = isinstance(X, Tensor) or isinstance(y, Tensor)
        if y is None:
            require_ordered(norm, *axis_labels(X))
            X, y, sample_weight = _observed(X, norm, sample_weight)
        require_aligned(X, y=y, sample_weight=sample_weight)
        names = column_names(X.X if isinstance(X, Sharded) else X)
        targets, blocks = column_names(y), None
        response = real_tensor(read_frame(y, "y"), "y")
        if isinstance(X, BlockDesign):
            blocks = tuple(column_names(block) for block in X.given)
            X = read_blocks(BlockDesign([_stored(v, response) for v in X.given]), blocks)
        if response.ndim not in (1, 2):
            raise ValueError(f"y must have shape (n,) or (n, m), but has {tuple(response.shape)}")
        wide = response.ndim == 2 and response.shape[1] != 1
        features = read_features(_stored(X, response), 1 if wide or shared else norm.ndim, names)
        if not isinstance(y, Tensor) and isinstance(X, Tensor):
            response = response.to(X.device)
        elif not isinstance(X, Tensor) and isinstance(features, Tensor):
            features = features.to(response.device)
        leading = getattr(features, "shape", ())[: -norm.ndim]
        pooled = response.ndim == 2 and leading == response.shape
        if wide or shared or pooled or isinstance(X, BlockDesign):
            responses = _several(features, response.reshape(len(response), -1), norm, shared)
            problem = responses.problem
        else:
            responses, problem = None, Problem.checked(norm, features, response.flatten())
        if problem.batch_shape:
            raise ValueError(
                f"X must have shape (n, *shape) with {norm.ndim} axes in shape, but has the "
                f"further axes {tuple(problem.batch_shape)}. Set the norm's ndim, or use a layer "
                "for a batch"
            )
        m = problem.design.responses
        if isinstance(problem.design, BlockDesign) and blocks is not None and any(blocks):
            each = zip(blocks, problem.design.blocks, targets or range(m), strict=True)
            names = tuple((j, k) for own, block, k in each for j in own or range(block.p))
        require_ordered(norm, names, targets)
        return cls(
            problem,
            _weights(sample_weight, problem.y[::m]).repeat_interleave(m),
            names,
            Output(problem.dtype, not tensors),
            responses if m > 1 else None,
            targets,
            blocks,
        )

    def samples(self, index: Tensor) -> Dataset:
        """That of the samples `index`."""
        m = self.problem.design.responses
        problem, weights = self.problem.samples(index, m), self.weights.view(-1, m)[index].flatten()
        responses = self.responses and replace(self.responses, problem=problem)
        return replace(self, problem=problem, weights=weights, responses=responses)


def _several(X: Any, Y: Tensor, norm: Norm, shared: bool) -> Responses:
    """The model of a response matrix. An `(n, p)` design has coefficients for each response."""
    if isinstance(X, Operator):
        plain = not isinstance(X, BlockDesign | Sharded)
        shared = shared or (plain and len(X.shape) == 1 and X.n == len(Y))
    if shared or (not isinstance(X, Operator) and X.ndim == 2):
        if type(norm) is L1 and norm.ndim == 1:
            weights = norm.weights
            norm = L1(None if weights is None else weights[:, None].expand(-1, Y.shape[1]), ndim=2)
        if norm.ndim != 2:
            raise ValueError(
                f"with an (n, p) design and {Y.shape[1]} responses θ is a (p, m) matrix, but the "
                "norm has ndim=1: use gi.L1(), gi.GroupL2(m, ndim=2) for rows, or gi.Nuclear()"
            )
        X = SharedDesign(X)
    model = Responses.checked(norm, X, Y)
    design = copy.copy(model.problem.design)
    design.responses = model.m
    return replace(model, problem=replace(model.problem, design=design))


def _stored(X: Any, like: Tensor) -> Any:
    """A small `LinearMap` as an array. Reading it takes fewer products than a search over λ."""
    if not isinstance(X, LinearMap) or X.n * X.p > min(WORKSPACE, _QUICK_GRAM / min(X.n, X.p)):
        return X
    design = X.prepared(like)
    matrix = design.dense(like.to(design.dtype))
    # Standardising would blow the rounding error of a constant column up to a feature.
    low, high = matrix.detach().aminmax(dim=0)
    matrix = matrix.where(high - low > 100 * design.eps * high.abs(), matrix[:1])
    return Dense(matrix.unflatten(-1, X.shape), len(X.shape))


def read_features(X: Any, ndim: int, names: tuple[Any, ...] | None) -> Design:
    """X as a layer takes it. A data frame's columns are put in the order of `names`."""
    if isinstance(X, Operator) or hasattr(X, "tocoo"):
        return X
    features = real_tensor(read_frame(X, "X", names), "X")
    return features[:, None] if features.ndim == ndim == 1 else features


def read_blocks(X: BlockDesign, names: BlockNames) -> BlockDesign:
    """`X` with each block read as by `read_features`."""
    if len(X.given) != len(names):
        raise ValueError(f"X must have {len(names)} blocks, as in the fit, but has {len(X.given)}")
    return BlockDesign(
        [read_features(block, 1, own) for block, own in zip(X.given, names, strict=True)]
    )


def _observed(
    matrix: Any, norm: Norm, weights: Values | None
) -> tuple[Entries, Tensor, Tensor | None]:
    """The entries of a matrix that are not NaN or masked: where, their values and their weights."""
    if norm.ndim != 2 or isinstance(matrix, Operator) or hasattr(matrix, "tocoo"):
        raise ValueError(
            "y is missing. Leave it out only to complete a dense matrix with NaN holes, under a "
            "matrix norm such as norm=gi.Nuclear()"
        )
    if isinstance(matrix, np.ma.MaskedArray):
        matrix = np.where(np.ma.getmaskarray(matrix), np.nan, matrix.data)
    elif hasattr(matrix, "isna") and np.asarray(matrix).dtype == object:
        matrix = matrix.astype(object).mask(matrix.isna(), np.nan)
    values = real_tensor(matrix, "X")
    if values.ndim != 2 or values.isnan().all() or values.isinf().any():
        raise ValueError(
            "to be completed, X must be a matrix of finite values and NaN holes, with at least one "
            f"value; it has shape {tuple(values.shape)} and {int(values.isinf().sum())} infinities"
        )
    seen = ~values.isnan()
    if weights is not None:
        require_aligned(matrix, sample_weight=weights)
        weights = unshuffled(weights, "sample_weight", column_names(matrix))
        weights = real_tensor(weights, "sample_weight").to(seen.device)
        weights = weights[seen] if weights.shape == seen.shape else weights
    rows, cols = seen.nonzero().T
    return Entries(rows, cols, values.shape), values[seen], weights


def _weights(given: Values | None, rows: Tensor) -> Tensor:
    if given is None:
        return torch.ones_like(rows)
    weights = nonnegative(given, "sample_weight")
    if weights.shape not in (rows.shape, (len(rows), 1)) or not weights.any():
        raise ValueError(
            f"sample_weight must hold {len(rows)} values, not all zero, but has shape "
            f"{tuple(weights.shape)} and sum {weights.sum():g}"
        )
    return weights.flatten().to(rows)
