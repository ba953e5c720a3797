"""What makes a layer behave as a built-in module under torch's modes and transforms."""

from torchgeo_inv.boundary.entry import Batchable, entry_point
from torchgeo_inv.boundary.transforms import elementwise

__all__ = ["Batchable", "elementwise", "entry_point"]
