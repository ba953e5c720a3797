"""A table of estimates, as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

_LISTED = 5


def table(names: Sequence[Any], columns: Mapping[str, NDArray[Any]]) -> list[str]:
    """Aligned lines: a header, and one for each name."""
    width = max((len(str(name)) for name in names), default=0)
    lines = [" " * width + "".join(f"{title:>11}" for title in columns)]
    for row, name in enumerate(names):
        cells = (
            f"{values[row]:>11.{2 if 'p' in title.split() else 4}g}"
            for title, values in columns.items()
        )
        lines.append(f"{name!s:<{width}}{''.join(cells)}")
    return lines


def numbers(values: Any) -> str:
    """A number, or the first entries of a vector."""
    listed = values if getattr(values, "ndim", 0) else [values]
    return ", ".join(
        [f"{value:.4g}" for value in listed[:_LISTED]] + ["…"] * (len(listed) > _LISTED)
    )


def unidentified(reasons: Sequence[tuple[Any, str]]) -> list[str]:
    """Lines that say why quantities have no interval, from (name, reason) pairs."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons:
        groups.setdefault(reason, []).append(str(name))
    lines = [f"Not identified, so without a finite interval ({len(reasons)}):"] if reasons else []
    for reason, names in list(groups.items())[: 2 * _LISTED]:
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        lines.append(f"  {', '.join(names[:_LISTED])}{more}: {reason}")
    if len(groups) > 2 * _LISTED:
        lines.append("  reasons() lists the rest")
    return lines
