"""A progress bar that appears only once the work has proved long."""

from collections.abc import Iterable, Sequence

DELAY = 2.0
"""Seconds of silence before the bar appears."""


def tracked[T](parts: Sequence[T], description: str, show: bool) -> Iterable[T]:
    """`parts`, with a bar on standard error."""
    if not show or len(parts) == 1:
        return parts
    from tqdm import tqdm

    return tqdm(parts, description, delay=DELAY, leave=False, unit="block")
