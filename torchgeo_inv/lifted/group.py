"""Group sparsity, with groups that may overlap."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.lifted.base import Lifted
from torchgeo_inv.norms import Atoms, Blocks, Lift, Weighted
from torchgeo_inv.validation import Values, at_least, axis_labels, integers


class GroupL2(Weighted, Lifted):
    """Few groups: R(θ) = min Σ w_g‖v_g‖₂ over θ = Σ v_g, where v_g is zero outside group g.

    For disjoint groups that is Σ w_g‖θ_g‖₂. The dual is R°(v) = max ‖v_g‖₂/w_g, and the support of
    an estimate is a union of groups.

    Args:
        groups: A size, for consecutive groups in row-major order; a label for each entry of θ; or
            a list of groups, each a list of flat positions. Every entry must lie in a group.
        weights: The w_g ≥ 0, in the order of the groups or of the sorted labels; all 1 by default.
            A pandas series is matched to the labels by its index. √size is usual for unequal
            sizes. A zero leaves the group unpenalised.
        ndim: The number of axes of θ. With more than one, give labels in row-major order.
        learn_weights: As for `L1`.

    Example:
        >>> float(gi.GroupL2(2)(torch.tensor([3.0, 4.0, 0.0, -1.0])))
        6.0
    """

    rescalable = True
    members: Tensor | None
    labels: Tensor | None

    def __init__(
        self,
        groups: int | Values | Sequence[Values],
        weights: Values | None = None,
        *,
        ndim: int = 1,
        learn_weights: bool = False,
    ) -> None:
        super().__init__(_by_group(weights, groups), learn_weights)
        self.ndim, self.size = at_least(ndim, 1, "ndim"), None
        members = labels = None
        if np.isscalar(groups):
            self.size = at_least(groups, 1, "groups")  # type: ignore[arg-type]
        else:
            members, labels = _memberships(groups)
            self.axis_labels = axis_labels(groups)
        self.register_buffer("members", members)
        self.register_buffer("labels", labels)

    @classmethod
    def hierarchy(cls, parents: Sequence[int]) -> GroupL2:
        """Groups under which an entry is non-zero only if its ancestors are.

        Each entry forms a group with its ancestors, of weight √size.

        Args:
            parents: The position of each entry's parent, or −1 for a root.
        """
        given = [at_least(parent, -1, "parents") for parent in np.asarray(parents).tolist()]
        groups = [[entry] for entry in range(len(given))]
        for group in groups:
            while (parent := given[group[-1]]) >= 0:
                if parent >= len(given) or len(group) == len(given):
                    raise ValueError(f"parents must form a forest, but {group[0]} reaches no root")
                group.append(parent)
        return cls(groups, [len(group) ** 0.5 for group in groups])

    def _layout(self, p: int) -> tuple[Tensor, Tensor]:
        """For each membership, its entry of θ and its group."""
        if self.size is not None:
            entries = torch.arange(p, device="cpu")
            return entries, entries // self.size
        assert self.members is not None and self.labels is not None
        return self.members, self.labels

    def check(self, shape: torch.Size) -> None:
        super().check(shape)
        p = shape.numel()
        if self.size is not None and p % self.size:
            raise ValueError(f"groups of {self.size} do not divide the {p} entries of θ")
        members, labels = self._layout(p)
        if torch.compiler.is_compiling():
            in_turn = (members.diff(prepend=members.new_full((1,), -1)) <= 1).all()
            torch._assert_async(in_turn & (members[-1] == p - 1), "groups must cover θ exactly")
            return
        covered = members.bincount(minlength=p)
        if len(covered) > p:
            raise ValueError(f"groups reach position {len(covered) - 1}, but θ has {p} entries")
        if not covered.all():
            raise ValueError(
                f"groups leave out entry {int(covered.argmin())} of the {p} in θ: give it a group, "
                "with weight 0 if it is to be unpenalised"
            )
        if self.base_weights is not None and self.base_weights.shape != (int(labels.max()) + 1,):
            raise ValueError(
                f"weights must hold one value for each of the {int(labels.max()) + 1} groups, "
                f"but have shape {tuple(self.base_weights.shape)}"
            )

    def lift(self, shape: torch.Size) -> Lift:
        p = shape.numel()
        members, labels = self._layout(p)
        weights, free = self.weights, None
        if weights is None:
            # A compiled graph cannot count the groups, and spare ones are harmless.
            count = len(labels) if torch.compiler.is_compiling() else int(labels.max()) + 1
            weights = torch.ones(count, dtype=torch.float64, device=labels.device)
        elif not self.penalises_all(weights):
            free = members[(weights == 0).to(labels.device)[labels]].unique()
            weights = self.positive(weights)
        if len(members) == p:
            return Lift(Blocks(labels, weights, self.ndim), free)

        def combine(copies: Tensor) -> Tensor:
            index = members.to(copies.device).expand_as(copies)
            return copies.new_zeros((*copies.shape[:-1], p)).scatter_add(-1, index, copies)

        def adjoint(v: Tensor) -> Tensor:
            return v.gather(-1, members.to(v.device).expand(*v.shape[:-1], -1))

        return Lift(Blocks(labels, weights), free, Atoms(members.shape, combine, adjoint))

    def _disjoint(self, v: Tensor) -> Blocks | None:
        """The norm itself, if it has a closed form."""
        shape = v.shape[-self.ndim :]
        self.check(shape)
        members, labels = self._layout(shape.numel())
        if len(members) > shape.numel():
            return None
        return Blocks(labels, self.weights_like(v).expand(int(labels.max()) + 1), self.ndim)

    def forward(self, theta: Tensor) -> Tensor:
        blocks = self._disjoint(theta)
        return super().forward(theta) if blocks is None else blocks(theta)

    def prox(self, v: Tensor, step: Tensor) -> Tensor:
        blocks = self._disjoint(v)
        return super().prox(v, step) if blocks is None else blocks.prox(v, step)

    def extra_repr(self) -> str:
        if self.labels is None:
            return f"groups of {self.size}"
        return f"{int(self.labels.max()) + 1} groups"


def _by_group(weights: Any, groups: Any) -> Any:
    """A series of weights in the order of the groups' sorted labels, if they are its index."""
    if not hasattr(weights, "iloc") or np.isscalar(groups):
        return weights
    given = _listed(groups)
    labelled = all(map(np.isscalar, given)) and set(given) == set(weights.index)
    return weights.loc[np.unique(given)] if labelled else weights


def _memberships(groups: Any) -> tuple[Tensor, Tensor]:
    """The entry and the group of each membership, sorted by entry."""
    given = _listed(groups)
    if not given:
        raise ValueError("groups is empty")
    if np.isscalar(given[0]):
        labels = np.unique(given, return_inverse=True)[1]
        return torch.from_numpy(np.arange(len(labels))), torch.from_numpy(labels)
    sets = [integers(_listed(group), "groups").flatten() for group in given]
    for number, group in enumerate(sets):
        if len(group.unique()) < max(1, len(group)):
            raise ValueError(
                f"group {number} is empty or repeats a position. Each inner list holds the "
                "positions of one group; labels go in one flat list"
            )
    members, order = torch.cat(sets).sort(stable=True)
    return members, torch.from_numpy(np.repeat(np.arange(len(sets)), [len(s) for s in sets]))[order]


def _listed(values: Any) -> list[Any]:
    if isinstance(values, Mapping):
        raise TypeError(
            "groups must not be a mapping. Pass a label for each entry, as in "
            "[groups[name] for name in X.columns], or a list of each group's positions"
        )
    return values.tolist() if hasattr(values, "tolist") else list(values)
