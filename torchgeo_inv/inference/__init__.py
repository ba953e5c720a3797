"""Intervals and tests."""

from torchgeo_inv.inference.result import Inference, adjusted

__all__ = ["Inference", "adjusted"]
