"""Designs: the linear maps that stand wherever X does."""

from torchgeo_inv.operators.base import (
    WORKSPACE,
    Operator,
    apply,
    broadcast,
    identity,
    inner_products,
    lower_products,
)
from torchgeo_inv.operators.composed import (
    Composed,
    Identity,
    Mixed,
    Residualized,
    Scaled,
    Selected,
    mix_rows,
    rows_of,
)
from torchgeo_inv.operators.convert import Design, as_operator
from torchgeo_inv.operators.copies import first_copies, originals
from torchgeo_inv.operators.dense import Dense
from torchgeo_inv.operators.entries import Entries
from torchgeo_inv.operators.gram import Gram, GramCache, principal
from torchgeo_inv.operators.kronecker import Kronecker, left_factor
from torchgeo_inv.operators.linear_map import LinearMap
from torchgeo_inv.operators.responses import BlockDesign, SharedDesign
from torchgeo_inv.operators.sharded import Sharded, Shards
from torchgeo_inv.operators.span import Span

__all__ = [
    "WORKSPACE",
    "BlockDesign",
    "Composed",
    "Dense",
    "Design",
    "Entries",
    "Gram",
    "GramCache",
    "Identity",
    "Kronecker",
    "LinearMap",
    "Mixed",
    "Operator",
    "Residualized",
    "Scaled",
    "Selected",
    "Sharded",
    "Shards",
    "SharedDesign",
    "Span",
    "apply",
    "as_operator",
    "broadcast",
    "first_copies",
    "identity",
    "inner_products",
    "left_factor",
    "lower_products",
    "mix_rows",
    "originals",
    "principal",
    "rows_of",
]
