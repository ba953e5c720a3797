"""Full precision for a solve, whatever the model around it runs in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_DEVICE_TYPES = ("cpu", "cuda")
_BACKENDS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
)


def autocasting() -> list[str]:
    """The types of device on which autocast is switched on."""
    return [kind for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)]


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch autocast off, and keep float32 products from running in TF32 or bfloat16.

    Solvers work in float64, but a large float32 design and a user's functions keep their dtype.
    """
    with ExitStack() as stack:
        for kind in autocasting():
            stack.enter_context(torch.autocast(kind, enabled=False))
        for backend in () if torch.compiler.is_compiling() else _BACKENDS:
            if (setting := backend.fp32_precision) in ("tf32", "bf16"):
                stack.callback(_restore, backend, setting)
                backend.fp32_precision = "ieee"
        yield


def _restore(backend: Any, setting: str) -> None:
    """A setting that was inherited from a more general one goes on following it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != setting:
        backend.fp32_precision = setting
