"""A fit's σ, found only if it is read. At a given λ, its search takes several times the fit."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from torchgeo_inv.calibration import estimate_sigma
from torchgeo_inv.front.snapshot import snapshot
from torchgeo_inv.operators import Dense, Entries, Operator
from torchgeo_inv.operators.sparse import Sparse
from torchgeo_inv.precision import full_precision
from torchgeo_inv.programs import Problem

MOST_HELD = 2**24
"""The numbers that all waiting searches together may hold: 128 MB."""

_held: WeakKeyDictionary[PostponedSigma, int] = WeakKeyDictionary()


class PostponedSigma:
    """`estimate_sigma` of `problem`, over `inflation`. It holds a copy of the data until it is run.

    A pickle or a deep copy of it is the number itself.
    """

    def __init__(self, problem: Problem, inflation: float, size: int) -> None:
        self.problem, self.inflation = snapshot(replace(problem)), inflation
        _held[self] = size

    @classmethod
    def of(cls, problem: Problem, given: Operator, inflation: float) -> PostponedSigma | None:
        """None if there is no room for a copy, or the `given` design is not plain data.

        A user's own norm may rest on more than a copy holds.
        """
        if not type(problem.norm).__module__.startswith("torchgeo_inv."):
            return None
        match given:
            case Dense():
                size = given.n * given.p
            case Sparse():
                size = 6 * len(given.values)
            case Entries():
                size = 0
            case _:
                return None
        size += 8 * (given.n + given.p) + sum(v.numel() for v in problem.norm.buffers())
        return cls(problem, inflation, size) if size + sum(_held.values()) <= MOST_HELD else None

    @torch.no_grad()
    @full_precision()
    def __float__(self) -> float:
        # The search's caches go with this second problem.
        return float(estimate_sigma(replace(self.problem))) / self.inflation

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


class OnFirstRead:
    """A dataclass field that reads as a float, and may be given as a `PostponedSigma`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, record: object, value: float | PostponedSigma) -> None:
        vars(record)[self.name] = value

    def __get__(self, record: object, owner: Any = None) -> float:
        if record is None:
            raise AttributeError(f"{self.name} has no default")
        self.__set__(record, value := float(vars(record)[self.name]))
        return value
