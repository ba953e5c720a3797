"""Which quantities a user asks about: coordinates by position or name, or linear contrasts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgeo_inv.operators import identity
from torchgeo_inv.validation import Values, real_tensor, require_finite

type Contrasts = Values | Mapping[Any, float] | Sequence[Mapping[Any, float]]
type Coords = Contrasts | Iterable[Any] | slice | None


@dataclass(frozen=True)
class Labels:
    """The names of the entries of an array of quantities, by their flat position.

    Attributes:
        shape: The array's shape.
        names: A name for each entry. By default its index.
        whole: The array from which the entries were picked, if they were.
        picked: Their flat positions in that array.
        shared: Whether the names are pairs (column, response) on one design.
    """

    shape: torch.Size
    names: tuple[Any, ...] | None = None
    whole: Labels | None = None
    picked: tuple[int, ...] = ()
    shared: bool = False

    def __getitem__(self, position: int) -> Any:
        if self.names is not None:
            return self.names[position]
        return f"θ[{', '.join(str(i) for i in np.unravel_index(position, self.shape))}]"

    def position(self, key: Any, argument: str) -> int:
        """The flat position of a name or an index. An integer is always a position.

        Picked entries keep the indices that they had in the whole, as their names do.
        """
        if self.whole is not None and (
            isinstance(key, int | np.integer) or key not in (self.names or ())
        ):
            original = self.whole.position(key, argument)
            if original not in self.picked:
                raise ValueError(
                    f"{argument} holds {key!r}, but {self.whole[original]} is not among the "
                    "coords of this result. Positions refer to the whole of θ"
                )
            return self.picked.index(original)
        if isinstance(key, int | np.integer):
            if not -self.shape.numel() <= key < self.shape.numel():
                raise ValueError(
                    f"{argument} holds the position {key}, but there are {self.shape.numel()}"
                )
            return int(key) % self.shape.numel()
        count = 0 if self.names is None else self.names.count(key)
        if self.names is not None and count == 1:
            return self.names.index(key)
        index = isinstance(key, tuple) and all(isinstance(i, int | np.integer) for i in key)
        if index and len(key) == len(self.shape) and not count:
            if not all(-size <= i < size for i, size in zip(key, self.shape, strict=True)):
                raise ValueError(f"{argument} holds {key}, outside the shape {tuple(self.shape)}")
            return int(np.ravel_multi_index(key, self.shape, mode="wrap"))
        raise ValueError(f"{argument} holds {key!r}, which is the name of {count} columns")

    def positions(self, key: Any, argument: str) -> list[int]:
        """As `position`, but a shared column's name stands for its entry in every response."""
        alone = isinstance(key, str) and (self.whole or self).shared
        pairs = [name for name in self.names or () if name[0] == key] if alone else []
        return [self.position(name, argument) for name in pairs or [key]]

    def aligned(self, values: Any, argument: str) -> Any:
        """A pandas object in the order of the names, with zero for the rest; else `values`.

        A data frame is shaped like a matrix, and otherwise each of its rows is like a series.
        """
        if not hasattr(values, "iloc"):
            return values
        array = np.asarray(values)
        if values.ndim == 1:
            return self._placed(array, list(values.index), argument)
        if len(self.shape) != 2:
            return self._by_columns(array, list(values.columns), argument)
        array = self._axis(1)._by_columns(array, list(values.columns), argument)
        return self._axis(0)._by_columns(array.T, list(values.index), argument).T

    def _axis(self, axis: int) -> Labels:
        """The labels of a matrix's rows or columns, which it has if its names are pairs."""
        shape, names, width = self.shape[axis : axis + 1], self.names or (), self.shape[1]
        line = names[:width] if axis else names[::width]
        paired = line and all(isinstance(name, tuple) and len(name) == 2 for name in line)
        return Labels(shape, tuple(name[axis] for name in line) if paired else None)

    def _by_columns(self, array: NDArray[Any], keys: list[Any], argument: str) -> NDArray[Any]:
        """As `_placed`, but by position if no key is a name."""
        if set((self.whole or self).names or ()).isdisjoint(keys):
            return array
        return self._placed(array, keys, argument)

    def _placed(self, array: NDArray[Any], keys: list[Any], argument: str) -> NDArray[Any]:
        """`array`, whose last axis has the labels `keys`, as `(..., *shape)`."""
        names = [self[j] for j in range(self.shape.numel())]
        place = {name: j for j, name in enumerate(names)}
        named, shape = all(key in place for key in keys), (*array.shape[:-1], *self.shape)
        # As text, a NaN equals itself.
        if [*map(str, keys)] == [*map(str, names)] or (
            not named and keys == list(range(len(names)))
        ):
            return array.reshape(shape)
        if len(set(keys)) < len(keys) or (named and len(place) < len(names)):
            raise ValueError(f"{argument} cannot be matched by its index, since names repeat")
        dense = np.zeros((*array.shape[:-1], len(names)), array.dtype)
        dense[..., [place[key] if named else self.position(key, argument) for key in keys]] = array
        return dense.reshape(shape)


@dataclass(frozen=True)
class Targets:
    """Quantities that are linear in an array of others.

    Attributes:
        index: The flat positions on which they depend, `(k,)`.
        mix: Their weights on those, `(m, k)`. None if they are those entries themselves.
        labels: Their own shape and names.
    """

    index: Tensor
    mix: Tensor | None
    labels: Labels

    @classmethod
    def read(cls, coords: Coords, among: Labels, like: Tensor, argument: str = "coords") -> Targets:
        """All entries for None; else positions, names, index tuples, a mask, or contrasts."""
        every = torch.arange(among.shape.numel(), device=like.device)
        if coords is None:
            return cls(every, None, among)
        if isinstance(coords, Mapping):
            return cls.contrasts(coords, among, like, argument)
        given: Any = coords
        if isinstance(coords, slice):
            # A slice holds positions, so it too refers to the whole.
            given = np.arange((among.whole or among).shape.numel())[coords]
        if (
            isinstance(given, Iterable)
            and not isinstance(given, str)
            and not hasattr(given, "shape")
        ):
            given = given if isinstance(given, tuple) else list(given)
        if isinstance(given, list | tuple) and any(isinstance(v, Mapping) for v in given):
            return cls.contrasts(given, among, like, argument)
        if isinstance(given, list) and any(isinstance(key, str) for key in given):
            given = np.fromiter(given, object)  # NumPy would not stack a name with a pair.
        array = given.detach().cpu().numpy() if isinstance(given, Tensor) else np.asarray(given)
        if not array.size:
            raise ValueError(f"{argument} is empty")
        if array.dtype.kind in "fc" or (array.dtype.kind in "iu" and array.ndim > len(among.shape)):
            return cls.contrasts(given, among, like, argument)
        if array.dtype.kind == "b":
            array = np.asarray(among.aligned(given, argument)) if hasattr(given, "iloc") else array
            if array.shape != among.shape:
                raise ValueError(
                    f"{argument} as a mask must have shape {tuple(among.shape)}, "
                    f"but has shape {array.shape}"
                )
            if not array.any():
                raise ValueError(f"{argument} is empty")
            return cls._entries(np.flatnonzero(array).tolist(), False, among, every)
        single = array.ndim == 0 or (isinstance(given, tuple) and array.ndim < len(among.shape))
        keys = np.asarray(given if array.dtype.kind == "U" else array, dtype=object).tolist()
        positions = [
            j
            for key in ([keys] if single else keys)
            for j in among.positions(tuple(key) if isinstance(key, list) else key, argument)
        ]
        return cls._entries(positions, single and len(positions) == 1, among, every)

    @classmethod
    def _entries(cls, positions: list[int], single: bool, among: Labels, every: Tensor) -> Targets:
        shape = torch.Size(() if single else (len(positions),))
        names = tuple(among[j] for j in positions)
        return cls(every[positions], None, Labels(shape, names, among, tuple(positions)))

    @classmethod
    def contrasts(cls, v: Contrasts, among: Labels, like: Tensor, argument: str) -> Targets:
        """⟨v, θ⟩ for `v` shaped like θ, a mapping from names to weights, or a stack of those."""
        weights = real_tensor(_dense(v, among, argument), argument).to(like)
        require_finite(weights, argument)
        if among.shape not in (weights.shape, weights.shape[1:]):
            raise ValueError(
                f"{argument} as contrasts must have shape {tuple(among.shape)}, or one more axis "
                f"in front, but has shape {tuple(weights.shape)}; give positions as integers"
            )
        shape = torch.Size(() if weights.shape == among.shape else weights.shape[:1])
        mix = weights.reshape(shape.numel(), among.shape.numel())
        if not len(mix) or not mix.any(1).all():
            raise ValueError(f"{argument} must hold contrasts that each have a non-zero weight")
        index = (mix.any(0) | mix.requires_grad).nonzero()[:, 0]
        return cls(index, mix[:, index], Labels(shape, tuple(_spell(row, among) for row in mix)))

    def aligned(self, null: Any, coords: Any) -> Any:
        """A pandas `null` in the order of these quantities, which were read from `coords`.

        A data frame's rows label its contrasts. With no label in common, the order stays.
        """
        labels = self.labels
        if not hasattr(null, "iloc") or null.shape != labels.shape:
            return null
        if self.mix is not None and hasattr(coords, "iloc"):
            labels = Labels(labels.shape, tuple(coords.index))
        known = {*(labels.names or ()), *((labels.whole or labels).names or labels.picked)}
        return (
            null
            if null.ndim == 1 and known.isdisjoint(null.index)
            else labels.aligned(null, "null")
        )

    def matrix(self, size: int, like: Tensor) -> Tensor:
        """The weights on all `size` entries, `(m, size)`."""
        mix = identity(len(self.index), like) if self.mix is None else self.mix
        return mix.new_zeros(len(mix), size).index_add(1, self.index, mix)


def _dense(v: Any, among: Labels, argument: str) -> Any:
    """Contrasts with each weight in its place, wherever they give it a label."""
    if isinstance(v, Mapping):
        dense = np.zeros(among.shape)
        for key, weight in v.items():
            dense.flat[among.position(key, argument)] += weight
        return dense
    if isinstance(v, list | tuple) and any(
        isinstance(row, Mapping) or (hasattr(row, "iloc") and row.ndim == len(among.shape))
        for row in v
    ):
        # A series among them counts as the row of a data frame does.
        rows = (row.to_frame().T if hasattr(row, "to_frame") else row for row in v)
        return [np.reshape(_dense(row, among, argument), among.shape) for row in rows]
    return among.aligned(v, argument)


def _spell(weights: Tensor, among: Labels) -> str:
    used = weights.nonzero()[:, 0].tolist()
    terms = []
    for j, weight in zip(used[:3], weights[used[:3]].tolist(), strict=True):
        factor = "" if abs(weight) == 1 else f"{abs(weight):.3g}·"
        terms.append(f"{'-' if weight < 0 else '+'} {factor}{among[j]}")
    return " ".join(terms).removeprefix("+ ") + (" + …" if len(used) > 3 else "")
