"""Data frames: columns are matched by name, and rows by position."""

from typing import Any

from torchgeo_inv.validation import column_names, first_index, real_tensor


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
    return frame[list(names)]


def require_aligned(X: Any, **others: Any) -> None:
    """Rows are matched by position, so the same labels in another order would be a silent slip."""
    labels = getattr(X, "index", None)
    for name, other in others.items():
        theirs = getattr(other, "index", None)
        if labels is None or theirs is None or callable(labels) or callable(theirs):
            continue
        if len(labels) == len(theirs) and not labels.equals(theirs) and set(labels) == set(theirs):
            raise ValueError(
                f"X and {name} have the same row labels in different orders. Pass "
                f"{name}.loc[X.index] to match by label, or {name}.to_numpy() to match by position"
            )
