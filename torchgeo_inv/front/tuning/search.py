"""A line search on log λ, from the value and slope of the log of a loss.

It steps downhill until the loss has risen on both sides, and then goes to the minimum of the cubic
that fits two neighbouring trials. Slopes that no parabola explains show that the loss is rough.
They are then trusted less, and a wide gap between trials earns a visit, as a dip may hide in it.

Columns of unequal scale enter the fit at λ far apart, and between them the loss is flat or even
rises. There a dip proves nothing, so long strides first go down to where the smallest have entered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_SHORTEST, _LONGEST = 0.8, 1.2
"""A step outwards. A shorter one could end in the first dip of a rough loss."""
_STRIDE, _STRIDES = 2.4, 5
"""A plateau is crossed in strides of this length, or in this many if they must be longer."""
_FLAT = 0.5
"""A slope. It is 2 while the loss is all shrinkage."""
_SMOOTH, _ROUGHEST = 0.05, 0.1
_LEAST_TRUST = 0.2
_OPTIMISM = 5.0
_STEEPEST = 2.0
_GAIN = 1e-4
_DEEP = 0.5
"""A gap is halved if the tangent at the best trial falls by this much across it."""
_SHARES = np.linspace(0, 1, 41)[1:-1, None]


class Trial(NamedTuple):
    """A place, the log of the loss there (infinite if the solve failed), and its slope or NaN."""

    place: float
    value: float
    slope: float


@dataclass(frozen=True)
class Search:
    """The first places to try, the range of the others, and the longest plateau to expect."""

    starts: tuple[float, ...]
    low: float
    high: float
    plateau: float

    def following(self, trials: Sequence[Trial]) -> float | None:
        """The place to try after `trials`, or None if none promises a gain."""
        if len(trials) < len(self.starts):
            return self.starts[len(trials)]
        place, value, slope = np.array(sorted(trials)).T
        solved = np.isfinite(value)
        if not solved.any():
            # Solves fail where λ is too small.
            return min(place[-1] + _LONGEST, self.high) if place[-1] < self.high else None
        if self.plateau and (stride := self._across(place, slope, solved)) is not None:
            return stride
        value = np.where(solved, value, value[solved].max() + _ROUGHEST)
        # A start far from the usual place leaves a gap that no cubic describes.
        wide = (np.diff(place) > 1.5 * _LONGEST) & _beside_best(value)
        if wide.any():
            return float(place[:-1][wide][0] + place[1:][wide][0]) / 2
        # The step past each end: as long as the slope is steep, if it leads downhill.
        steps = np.nan_to_num([slope[0], -slope[-1]]).clip(_SHORTEST, _LONGEST)
        # Short steps would use up the trials on a long descent.
        if len(place) > 5 and (slope[:3] > _FLAT).all():
            steps[0] = _STRIDE
        beyond = {0: max(place[0] - steps[0], self.low), -1: min(place[-1] + steps[1], self.high)}
        ends = [end for end in ((-1, 0) if slope[0] < 0 else (0, -1)) if beyond[end] != place[end]]
        for end in ends:
            if value[end] == value.min():
                return float(beyond[end])
        if len(place) == 1:
            return None
        # In a deep valley the logarithm is far from any cubic, and steps by one would only creep.
        best = int(value.argmin())
        ahead = place[np.clip(best + (1 if slope[best] < 0 else -1), 0, len(place) - 1)]
        if slope[best] * (place[best] - ahead) > _DEEP:
            return float(place[best] + ahead) / 2
        bounds, spread = _lower_bounds(place, value, slope)
        share, gap = np.unravel_index(bounds.argmin(), bounds.shape)
        options = [(bounds.min(), place[gap] + _SHARES[share, 0] * (place[gap + 1] - place[gap]))]
        options += [(value[end] - spread / 2, beyond[end]) for end in ends if solved[end]]
        bound, chosen = min(options)
        return float(chosen) if bound < value.min() - _GAIN else None

    def _across(self, place: np.ndarray, slope: np.ndarray, solved: np.ndarray) -> float | None:
        """The next stride over the plateau that may lie below the highest flat trial."""
        top = place[slope < _FLAT].max(initial=place[0])
        floor = place[~solved].max(initial=max(top - self.plateau, self.low))
        longest = max(_STRIDE, self.plateau / _STRIDES)
        for upper, lower in pairwise([*place[::-1], -math.inf]):
            left = upper - max(lower, floor)
            if left > _SHORTEST and upper - lower > 1.01 * longest:
                return float(upper - left / math.ceil(left / longest))
        return None


def _beside_best(value: np.ndarray) -> np.ndarray:
    """Which gaps end at the least value."""
    return np.minimum(value[:-1], value[1:]) == value.min()


def _lower_bounds(
    place: np.ndarray, value: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, float]:
    """How low the value may be at `_SHARES` of each gap, and its spread over a unit of place."""
    width, rise = np.diff(place), np.diff(value)
    # On a parabola, the slopes at the two ends differ from the chord's by equal amounts.
    left, right = np.nan_to_num([rise / width - slope[:-1], slope[1:] - rise / width])
    roughness = float((np.abs(left - right) * np.sqrt(width))[_beside_best(value)].mean())
    trust = max(_LEAST_TRUST, math.hypot(1, roughness / _SMOOTH) ** -2)
    left, right = np.clip([left, right], -_STEEPEST, _STEEPEST)
    inside = width * _SHARES * (1 - _SHARES)
    cubic = value[:-1] + _SHARES * rise - trust * inside * (left + _SHARES * (right - left))
    # What the cubic leaves is taken for a Brownian bridge.
    spread = _OPTIMISM * min(roughness, _ROUGHEST)
    return cubic - spread * np.sqrt(inside), spread
