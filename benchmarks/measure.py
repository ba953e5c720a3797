"""Timing, memory and tables."""

import multiprocessing
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SEEDS = (1001, 1002, 1003)


def timed(call: Callable[[], Any], budget: float = 1.0) -> tuple[float, Any]:
    """The median seconds of `call` over about `budget` seconds after a warm-up, and its result."""
    call()
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def seconds_of(call: Callable[[], Any], budget: float = 0.05) -> float:
    """A call of over half a second is timed once, since a warm-up changes little."""
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    return first if first > 0.5 else timed(call, budget)[0]


def in_child(work: Callable[..., Iterator[Any]], *arguments: Any, limit: float) -> list[Any]:
    """What `work` yields in a fresh process, which is stopped if a yield takes over `limit` s.

    The first yield marks the end of the set-up. It has no limit and is left out.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_relay, args=(theirs, work, arguments))
    child.start()
    theirs.close()
    results = []
    try:
        ours.recv()
        while ours.poll(limit):
            results.append(ours.recv())
    except EOFError:
        child.join()
        # A child that the system kills for its memory counts as stopped.
        if child.exitcode not in (0, -signal.SIGKILL):
            raise RuntimeError(f"{work.__name__} failed with exit code {child.exitcode}") from None
    child.kill()
    return results


def _relay(pipe: Any, work: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
    for result in work(*arguments):
        pipe.send(result)


def megabytes(field: str) -> float:
    """This process's resident memory on Linux: "VmRSS" now, or "VmHWM" at its peak."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def duration(seconds: float) -> str:
    """Seconds to three digits, in ms below one."""
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def header(title: str, *columns: str) -> None:
    """Start a Markdown table."""
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: str) -> None:
    """Print a line of a Markdown table."""
    print("| " + " | ".join(cells) + " |", flush=True)
