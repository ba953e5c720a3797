"""Norms that the programs restate as a simpler norm on a latent variable."""

from torchgeo_inv.lifted.birkhoff import Birkhoff
from torchgeo_inv.lifted.dictionary import Dictionary
from torchgeo_inv.lifted.group import GroupL2
from torchgeo_inv.lifted.sparse_low_rank import SparsePlusLowRank

__all__ = ["Birkhoff", "Dictionary", "GroupL2", "SparsePlusLowRank"]
