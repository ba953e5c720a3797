"""Checks on arguments, with errors that name the argument and the cause."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

type Values = Tensor | ArrayLike

_MOST_ENTRIES = 2**30
"""A solve holds a dozen arrays of its largest size, which at this one take 96 GiB."""


def real_tensor(values: Values, name: str) -> Tensor:
    """Return `values` as a real tensor, sharing memory where torch can."""
    if isinstance(values, float) and torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    if not isinstance(values, Tensor):
        try:
            if np.ma.is_masked(values):
                raise ValueError("it has masked entries")
            if values is None:
                raise ValueError("it is None")
            array = np.asarray(values)
            if array.dtype.kind not in "biufc" and (labels := column_names(values)):
                _require_numbers(array, labels)
            if array.dtype.kind not in "biufcO":
                raise ValueError(f"its dtype is {array.dtype}")
            if array.dtype.char in "Og" or not array.dtype.isnative:
                array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of real numbers: {error}") from None
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.copy()
        with warnings.catch_warnings():
            # Inputs are never written to, so a read-only array needs no copy.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            values = torch.from_numpy(array)
    if values.is_complex():
        raise TypeError(f"{name} is complex; pass its real and imaginary parts as real data")
    return values


def is_arrow(values: Any) -> bool:
    """Whether it is an Arrow table. The type is asked, as pandas makes its columns attributes."""
    return hasattr(type(values), "column_names")


def column_names(values: Any) -> tuple[Any, ...] | None:
    """The names of a data frame's columns, or None for anything else."""
    # An Arrow table's `columns` are its data.
    columns = getattr(values, "column_names" if is_arrow(values) else "columns", None)
    return None if columns is None or callable(columns) else tuple(columns)


def axis_labels(values: Any) -> tuple[tuple[Any, ...], ...]:
    """The labels along each axis of a pandas object, and none for anything else."""
    return tuple(map(tuple, values.axes)) if hasattr(values, "iloc") else ()


def _require_numbers(table: NDArray[Any], labels: tuple[Any, ...]) -> None:
    """NumPy would read text such as "02134" as a number, and would not name the column."""
    for label, column in zip(labels, table.T, strict=True):
        for kind in dict.fromkeys(map(type, column)):
            if issubclass(kind, str | np.datetime64) or not hasattr(kind, "__float__"):
                row = list(map(type, column)).index(kind)
                raise ValueError(
                    f"column {label!r} holds {column[row]!r} in row {row}. Encode it as numbers, "
                    "or drop it"
                )


def require_finite(values: Tensor, name: str) -> None:
    """Raise unless every entry is finite."""
    if torch.compiler.is_compiling():
        torch._assert_async(values.isfinite().all(), f"{name} must be finite")
        return
    # A sum reads the data once and allocates nothing. It can overflow, so look again if it fails.
    if math.isfinite(values.detach().sum()):
        return
    bad = ~values.isfinite()
    if bad.any():
        index = first_index(bad)
        place = f" at index {index}" if index else ""
        raise ValueError(f"{name} must be finite, but holds {values[index].item()}{place}")


def nonnegative(values: Values, name: str) -> Tensor:
    """Return `values` as a floating tensor, checked to be finite and at least zero."""
    tensor = real_tensor(values, name)
    if not tensor.is_floating_point():
        tensor = tensor.double()
    require_finite(tensor, name)
    if torch.compiler.is_compiling():
        torch._assert_async((tensor >= 0).all(), f"{name} must be at least 0")
    elif (tensor < 0).any():
        raise ValueError(f"{name} must be at least 0, but holds {tensor.min().item():g}")
    return tensor


def one_lam(lam: Values) -> Tensor:
    """The λ of a front door, which takes no batch."""
    value = nonnegative(lam, "lam")
    if value.ndim:
        raise ValueError(f"lam must be one number, but has shape {tuple(value.shape)}")
    return value


def covariance_matrix(
    values: Values, name: str, m: int | None = None, *, singular: bool = False
) -> Tensor:
    """A user's Σ, `(*batch, m, m)`, in float64: symmetric, and definite unless `singular`."""
    matrix = real_tensor(values, name).double()
    side = m or (matrix.shape[-1] if matrix.ndim else 1) or 1
    if matrix.shape[-2:] != (side, side):
        raise ValueError(
            f"{name} must be an m × m matrix{f' with m = {m}' if m else ''}, "
            f"but has shape {tuple(matrix.shape)}"
        )
    require_finite(matrix, name)
    scale = matrix.detach().diagonal(dim1=-2, dim2=-1).abs().rsqrt().nan_to_num(posinf=1.0)
    unit = matrix.detach() * scale[..., :, None] * scale[..., None, :]
    least, kind = (-1e-6 * side, "semidefinite") if singular else (1e-12, "definite")
    if not ((unit - unit.mT).abs() < 1e-4).all():
        raise ValueError(f"{name} must be symmetric and positive {kind}, but is not symmetric")
    if (torch.linalg.eigvalsh(unit) < least).any():
        flaw = "a negative" if singular else "a zero or negative"
        raise ValueError(f"{name} must be positive {kind}, but has {flaw} eigenvalue")
    return (matrix + matrix.mT) / 2


def first_index(mask: Tensor) -> tuple[int, ...]:
    """The position of the first true entry."""
    flat = int(mask.flatten().byte().argmax())
    return tuple(int(i) for i in np.unravel_index(flat, mask.shape))


def require_size(entries: int, what: str) -> None:
    """Raise unless an array of so many `entries` can be worked with."""
    if entries > _MOST_ENTRIES:
        raise ValueError(
            f"{what} would take {entries:,} entries, and the limit is {_MOST_ENTRIES:,}"
        )


def require_item(item: int | tuple[int, ...], batch: torch.Size) -> None:
    """Raise unless `item` has an index for each axis of `batch`."""
    if np.size(item) != len(batch):
        raise ValueError(f"item must pick one of the batch {tuple(batch)}, but is {item}")


def at_least(value: int, least: int, name: str) -> int:
    """Return `value`, checked to be a whole number from `least` up."""
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, but is {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}")
    return int(value)


def require_items(batch: torch.Size, subject: str) -> None:
    """Raise if `batch` is empty. `subject` says what holds it, with its verb."""
    if not batch.numel():
        raise ValueError(f"{subject} an empty batch, of shape {tuple(batch)}")


def sizes(shape: int | Sequence[int], name: str) -> torch.Size:
    """Return `shape`, checked to have positive lengths."""
    return torch.Size([at_least(size, 1, name) for size in np.atleast_1d(shape).tolist()])


def integers(values: Values, name: str, bound: int | None = None) -> Tensor:
    """Return `values` as int64, checked to be positions: whole, at least 0, and below `bound`."""
    tensor = real_tensor(values, name)
    whole = tensor.long()
    if tensor.dtype == torch.bool or (whole != tensor).any():
        raise TypeError(f"{name} must hold whole numbers, but holds other {tensor.dtype} values")
    bad = (whole < 0) if bound is None else (whole < 0) | (whole >= bound)
    if bad.any():
        allowed = "be at least 0" if bound is None else f"lie between 0 and {bound - 1}"
        raise ValueError(f"{name} must {allowed}, but holds {whole[first_index(bad)]}")
    return whole
