"""The splits of a cross-validation."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchgeo_inv.calibration import first_samples
from torchgeo_inv.programs import Problem
from torchgeo_inv.validation import require_size


class Splitter(Protocol):
    """A scikit-learn cross-validator, such as `KFold`."""

    def split(self, X: Any, y: Any) -> Iterable[tuple[ArrayLike, ArrayLike]]:
        """The training and the test rows of each fold."""


type Folds = int | Splitter | Iterable[tuple[ArrayLike, ArrayLike]] | ArrayLike | None

_USUAL = 5


def counted(cv: Folds) -> bool:
    """Whether `cv` gives only the number of folds, and so says nothing of how rows depend."""
    return cv is None or isinstance(cv, int | np.integer)


def fold_weights(cv: Folds, problem: Problem, m: int, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each fold's weights on its training samples and on its test samples, both `(folds, n)`.

    A sample is `m` rows of `problem`, and has one of the `weights`.
    """
    # A stratified splitter reads the first response of the first task.
    y = problem.y[(0,) * (problem.y.ndim - 1)][::m]
    n, cv = len(y), _USUAL if cv is None else cv
    if hasattr(cv, "to_pylist"):
        cv = np.asarray(cv)  # Arrow's own scalars cannot be sorted.
    if getattr(cv, "shape", ())[1:] == (1,):
        cv = cv[:, 0] if isinstance(cv, Tensor) else np.asarray(cv)[:, 0]
    if isinstance(cv, int | np.integer):
        used = weights.nonzero()[:, 0]
        if cv < 2 or len(used) < 2:
            raise ValueError(
                f"cross-validation needs at least 2 folds and 2 samples, but cv={cv} and "
                f"n={len(used)}; with one sample, give lam as a number"
            )
        require_size(min(int(cv), len(used)) * n, "the folds' weights")
        # A fit that has seen a copy of a held-out sample would be rewarded for fitting its noise.
        splits = _shuffled(
            int(cv), used.cpu().numpy(), first_samples(problem, m, used).cpu().numpy()
        )
    elif isinstance(cv, Iterable) and not isinstance(cv, str):
        splits = cv.tolist() if isinstance(cv, Tensor) else list(cv)
    elif hasattr(cv, "split") and not isinstance(cv, str):
        try:
            splits = list(cv.split(np.zeros((n, 1)), y.cpu().numpy()))
        except ValueError as error:
            raise ValueError(
                f"cv cannot split these rows: {error} A splitter that needs groups goes in as "
                "cv=splitter.split(X, y, groups)"
            ) from None
    else:
        raise TypeError(
            f"cv must be a count, fold labels, (train, test) pairs or a splitter: {cv!r}"
        )
    if splits and not isinstance(splits[0], tuple | list | np.ndarray):
        if len(splits) != n:
            raise ValueError(
                f"cv must hold a fold label for each of {n} rows, but has {len(splits)}"
            )
        labels = np.unique(splits, return_inverse=True)[1]
        splits = [(labels != fold, labels == fold) for fold in range(labels.max() + 1)]
    if not splits:
        raise ValueError("cv holds no folds")
    counts = np.array([[_counts(rows, n) for rows in (train, test)] for train, test in splits])
    train, test = (torch.from_numpy(counts).to(weights) * weights).unbind(1)
    if not (train.any(1).all() and test.any()):
        raise ValueError(
            "cv must leave weighted rows to train on in each fold, and some to test on"
        )
    return train, test


def _shuffled(count: int, used: NDArray[Any], groups: NDArray[Any]) -> list[Any]:
    """Up to `count` splits of the samples `used`, which keep each of their `groups` whole."""
    order = np.random.default_rng(0).permutation(np.unique(groups))
    held = (np.isin(groups, part) for part in np.array_split(order, min(count, len(order))))
    return [(used[~test], used[test]) for test in held]


def _counts(rows: ArrayLike, n: int) -> Any:
    try:
        return np.bincount(np.arange(n)[np.asarray(rows) if np.size(rows) else []], minlength=n)
    except IndexError as error:
        raise ValueError(f"cv must give positions or masks of the {n} rows: {error}") from None
