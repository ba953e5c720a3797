"""The front door for inference."""

import torch

from torchgeo_inv.front.data import Dataset
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.inference import Inference, adjusted
from torchgeo_inv.norms import L1, Norm
from torchgeo_inv.operators import Design
from torchgeo_inv.validation import Values


@torch.no_grad()
def infer(X: Design, y: Values, norm: Norm | None = None) -> Inference:
    """Intervals and tests for a structured θ in y = Xθ + intercept + noise."""
    data = Dataset.read(X, y, L1() if norm is None else norm, None)
    whole = Standardized.of(data.problem, data.weights, True, True)
    value, error = adjusted(whole.problem)
    scale = whole.scale.view_as(value)
    return Inference(value * scale, error * scale.where(scale > 0, 1.0), data.output, data.names)
