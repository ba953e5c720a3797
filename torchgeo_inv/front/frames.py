"""Data frames: columns are matched by name, and rows by position."""

from collections.abc import Collection
from itertools import product
from typing import Any

from torchgeo_inv.norms import Norm, Weighted
from torchgeo_inv.operators import BlockDesign, SharedDesign
from torchgeo_inv.validation import column_names, first_index, is_arrow, real_tensor


def read_frame(frame: Any, argument: str, names: tuple[Any, ...] | None = None) -> Any:
    """A data frame as a finite tensor, as by `in_order`. Anything else is returned as it is."""
    frame = in_order(frame, argument, names)
    if (own := column_names(frame)) is None:
        return frame
    values = real_tensor(frame, argument)
    if (bad := ~values.isfinite()).any():
        row, column = first_index(bad)
        raise ValueError(
            f"{argument} must be finite, but column {own[column]!r} holds {values[row, column]} "
            f"in row {row}"
        )
    return values


def in_order(frame: Any, argument: str, names: tuple[Any, ...] | None) -> Any:
    """The columns `names` of a data frame, if it is one and there are names."""
    own = column_names(frame)
    if own is None or names is None or own == names:
        return frame
    present = set(own)
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"{argument} lacks the columns {missing[:5]}, which the fit was made with")
    if len(present) < len(own) or len(set(names)) < len(names):
        raise ValueError(
            f"{argument} has repeated column names, so its columns cannot be matched by name"
        )
    # An Arrow table is indexed by one name at a time.
    return frame.select(list(names)) if is_arrow(frame) else frame[list(names)]


def unshuffled(frame: Any, argument: str, names: tuple[Any, ...] | None) -> Any:
    """As `in_order` if the columns are just those `names`. Other labels count by position."""
    return in_order(frame, argument, names) if _same_labels(column_names(frame), names) else frame


def noise_in_order(noise: Any, names: tuple[Any, ...] | None) -> Any:
    """A data frame of the responses' covariance with both axes `unshuffled`."""
    if not hasattr(noise, "iloc") or noise.shape != (len(noise),) * 2:
        return noise
    if not _same_labels(noise.index, noise.columns):
        noise = noise.set_axis(noise.columns)
    return unshuffled(unshuffled(noise, "noise", names).T, "noise", names).T


def design_in_order(X: Any, argument: str, like: Any) -> Any:
    """`in_order` for each data frame of a design, by the columns of its counterpart in `like`."""
    if isinstance(X, SharedDesign) and isinstance(like, SharedDesign):
        return SharedDesign(in_order(X.X, argument, column_names(like.X)))
    if (
        isinstance(X, BlockDesign)
        and isinstance(like, BlockDesign)
        and X.responses == like.responses
    ):
        pairs = zip(X.given, like.given, strict=True)
        return BlockDesign([in_order(own, argument, column_names(other)) for own, other in pairs])
    return in_order(X, argument, column_names(like))


def require_aligned(X: Any, **others: Any) -> None:
    """Rows are matched by position, so the same labels in another order would be a silent slip."""
    X = X.X if isinstance(X, SharedDesign) else X
    for frame, name in product(X.given if isinstance(X, BlockDesign) else [X], others):
        other = others[name]
        if not hasattr(frame, "iloc") or not hasattr(other, "iloc"):
            continue
        if not frame.index.equals(other.index) and _same_labels(frame.index, other.index):
            raise ValueError(
                f"X and {name} have the same row labels in different orders. Pass "
                f"{name}.loc[X.index] to match by label, or {name}.to_numpy() to match by position"
            )


def require_ordered(norm: Norm | None, *axes: tuple[Any, ...] | None) -> None:
    """A norm is matched to θ by position, so its labels must not be `axes` in another order."""
    for own, names in zip(
        norm.axis_labels if isinstance(norm, Weighted) else (), axes, strict=False
    ):
        if own != names and _same_labels(own, names):
            raise ValueError(
                "the norm's weights or groups have the data's labels in a different order. Build "
                "it from values.loc[X.columns] to match by label, or values.to_numpy() to match "
                "by position"
            )


def _same_labels(own: Collection[Any] | None, names: Collection[Any] | None) -> bool:
    return (
        own is not None and names is not None and len(own) == len(names) and set(own) == set(names)
    )
