"""What `fit` returns."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchgeo_inv.front.crossval import Curve
from torchgeo_inv.front.data import Array, BlockNames, Output, read_blocks, read_features
from torchgeo_inv.front.postponed import OnFirstRead
from torchgeo_inv.operators import (
    BlockDesign,
    Design,
    Operator,
    Sharded,
    SharedDesign,
    as_operator,
)
from torchgeo_inv.validation import real_tensor


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A fitted model y ≈ X·coef + intercept, on the user's scale.

    Attributes:
        coef: The coefficients, shaped like θ. In a completed matrix, a row or column with no
            observation is not identified, and is NaN.
        intercept: Zero if none was fitted. With several responses, one for each.
        lam: The λ used. It applies to the centred columns, standardised if they were.
        sigma: The noise's standard deviation, for a sample of average weight. With several
            responses, the root of their mean variance. At a given λ, it is found when first read.
        covariance: The noise's covariance, `(m, m)`, if there are several responses; else None.
        latent: The coefficients on a `Dictionary`'s atoms, or the two parts of `SparsePlusLowRank`.
            None for other norms.
        names: The columns' names, if X was a data frame.
        cv: The cross-validation curve, if λ came from one.
    """

    coef: Array
    intercept: float | Array
    lam: float
    sigma: OnFirstRead = OnFirstRead()  # noqa: RUF009
    covariance: Array | None = field(repr=False)
    latent: Array | None = field(repr=False)
    names: tuple[Any, ...] | None = field(repr=False)
    cv: Curve | None = field(repr=False)
    _shared: bool = field(default=False, repr=False)
    _blocks: BlockNames | None = field(default=None, repr=False)
    _widths: list[int] | None = field(default=None, repr=False)

    def predict(self, X: Design) -> Array:
        """X·coef + intercept for new rows. A data frame's columns are matched by name."""
        coef = real_tensor(self.coef, "coef")
        X = X.X if isinstance(X, SharedDesign | Sharded) else X
        if self._blocks is not None and isinstance(X, BlockDesign):
            X = read_blocks(X, self._blocks)
        if (
            len(coef) > 1
            and not self._shared
            and getattr(X, "shape", None) == coef.shape
            and not isinstance(X, Operator)
        ):
            raise ValueError(f"X has the shape {tuple(coef.shape)} of one sample: pass X[None]")
        features = read_features(X, 1 if self._shared else coef.ndim, self.names)
        design = as_operator(SharedDesign(features) if self._shared else features, coef.ndim, coef)
        if design.shape != coef.shape:
            raise ValueError(
                f"each row of X must have shape {tuple(coef.shape)}, as in the fit, "
                f"but has shape {tuple(design.shape)}"
            )
        if isinstance(design, BlockDesign) and self._widths not in (None, block_widths(design)):
            raise ValueError(
                f"X's blocks must have the widths {self._widths}, as in the fit, "
                f"but have {block_widths(design)}"
            )
        tensors = isinstance(X, Tensor) or isinstance(self.coef, Tensor)
        values = design(coef.to(design.device, torch.float64))
        if design.responses > 1 or self._shared:
            values = values.unflatten(-1, (-1, design.responses))
        intercept = real_tensor(self.intercept, "intercept").to(values)
        if intercept.ndim and (values.ndim < 2 or values.shape[-1] != len(intercept)):
            raise ValueError(
                f"X must have a row for each of the {len(intercept)} responses of a sample"
            )
        return Output(coef.dtype, not tensors)(values + intercept)


def block_widths(design: Operator) -> list[int] | None:
    """The number of columns of each block, if there are blocks."""
    return [block.p for block in design.blocks] if isinstance(design, BlockDesign) else None
