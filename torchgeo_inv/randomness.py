"""Random draws that repeat from call to call and leave the global generator alone."""

import torch
from torch import Tensor

_OFFSET = 0x9E3779B9
"""Keeps the draws apart from data that a user makes after `torch.manual_seed(0)`."""


def gaussian(size: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Standard normal draws with the dtype and device of `like`, the same on every device."""
    generator = torch.Generator().manual_seed(_OFFSET + seed)
    return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(like)
