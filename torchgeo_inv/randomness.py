"""Random draws that repeat from call to call and leave the global generator alone."""

import torch
from torch import Tensor


def gaussian(size: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Standard normal draws with the dtype and device of `like`, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(like)
