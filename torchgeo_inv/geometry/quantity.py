"""A number that says how it is known."""

import math
from dataclasses import dataclass
from typing import Literal

from torchgeo_inv.validation import Values, nonnegative

type Kind = Literal["exact", "estimate", "lower bound", "upper bound"]
type Side = Literal["lower", "upper"]


@dataclass(frozen=True, repr=False)
class Quantity:
    """A result of `gi.geometry`. `float()` gives its value.

    Attributes:
        value: The number.
        kind: "exact", "estimate", "lower bound" or "upper bound".
        method: How it was found.
        stderr: The standard error of its Monte Carlo part; 0 if it has none.
        probability: For a bound, the least chance that it holds over the design and the noise.
    """

    value: float
    kind: Kind
    method: str
    stderr: float = 0.0
    probability: float = 1.0

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __repr__(self) -> str:
        value = f"{self.value:.0f}" if 1e4 <= self.value < 1e12 else f"{self.value:.4g}"
        spread = f" ± {float(f'{self.stderr:.2g}'):g}" if self.stderr else ""
        chance = f" with probability {self.probability:.6g}" if self.probability < 1 else ""
        return f"{value}{spread} ({self.kind}{chance}: {self.method})"


def product(method: str, constant: float, *factors: tuple[Quantity, float]) -> Quantity:
    """constant·Π qᵏ over independent `factors` (q, k), which must not bound it from both sides."""
    value = constant * math.prod(q.value**power for q, power in factors)
    kinds = {q.kind for q, _ in factors}
    kind: Kind = "estimate" if "estimate" in kinds else "exact"
    for q, power in factors:
        if q.kind.endswith("bound"):
            kind = "upper bound" if (q.kind == "upper bound") == (power > 0) else "lower bound"
    spread = math.hypot(*(power * q.stderr / q.value for q, power in factors if q.value))
    chance = max(0.0, 1 - sum(1 - q.probability for q, _ in factors))
    return Quantity(value, kind, method, value * spread, chance)


def number(value: Quantity | Values, name: str) -> float:
    """`value`, checked to be one finite number that is at least 0."""
    tensor = nonnegative(value.value if isinstance(value, Quantity) else value, name)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must be one number, but has shape {tuple(tensor.shape)}")
    return float(tensor.detach())


def share(value: float, name: str) -> float:
    """`value`, checked to lie strictly between 0 and 1."""
    if not 0 < number(value, name) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, but is {value}")
    return float(value)


def deviation(probability: float) -> float:
    """The paper's δ, at which 1 − exp(−δ²/2) equals `probability`."""
    return math.sqrt(-2 * math.log1p(-share(probability, "probability")))


def require_choice(value: str, name: str, *choices: str) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}")
