"""De-biased estimates, and the intervals and tests that follow from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgeo_inv.inference import summary
from torchgeo_inv.inference.errors import Marginal
from torchgeo_inv.inference.estimates import Estimates
from torchgeo_inv.inference.identity import Identification, reason
from torchgeo_inv.inference.multiplicity import adjust, bootstrap_critical_value
from torchgeo_inv.inference.student import critical_value, matched, two_sided
from torchgeo_inv.inference.targets import Contrasts, Coords, Labels, Targets
from torchgeo_inv.inference.wald import wald_test
from torchgeo_inv.norms.base import root
from torchgeo_inv.plots import forest
from torchgeo_inv.validation import Values, real_tensor, require_finite, require_item

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

type Item = int | tuple[int, ...]


@dataclass(frozen=True)
class WaldTest:
    """A joint test, for each batch item.

    Attributes:
        statistic: The Wald statistic. Over `constraints`, it is referred to Fisher's F law.
        constraints: The number of independent constraints.
        pvalue: It carries no gradient.
    """

    statistic: Any
    constraints: int
    pvalue: Any


@dataclass(frozen=True)
class Intercept:
    """The intercept of a front door. Only least squares gives it a standard error."""

    value: Any = 0.0
    stderr: Any = None


@dataclass(frozen=True)
class Provenance:
    """How the estimates were made.

    Attributes:
        method: "adjusted", "least_squares", "completion" or "geometric".
        n: The number of samples.
        columns: The names of θ's entries.
        robust: Whether the errors allow for unequal noise.
        lam: The pilot's λ, if a program was solved.
        eta: The largest R°(Gω − eⱼ), for the paper's method.
        rank: The rank of a completed matrix.
        covariance: The noise's covariance among several responses.
    """

    method: str
    n: int
    columns: Labels
    robust: bool
    lam: Tensor | None = None
    eta: Tensor | None = None
    rank: Tensor | None = None
    covariance: Tensor | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Inference:
    """Estimates with their standard errors, as `Debias` and `infer` return them.

    Arrays are `(*batch, *shape)`, where `shape` is that of θ, or of the `coords` asked for. From
    a layer they carry gradients. A quantity that is not identified has an infinite standard
    error and a p-value of 1.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> X = rng.standard_normal((100, 200))
        >>> inf = gi.infer(X, X[:, 0] + X[:, 1] + rng.standard_normal(100))
        >>> np.flatnonzero(inf.adjusted_pvalues("holm") < 0.05)
        array([0, 1])
        >>> bool(inf.contrast({0: 1, 1: -1}).pvalues > 0.05), bool(inf.wald([0, 1]).pvalue < 1e-9)
        (True, True)
    """

    _estimates: Estimates
    _labels: Labels
    _provenance: Provenance
    _output: Callable[[Tensor], Any]
    _intercept: Intercept | None = None
    _null: Tensor | float = 0.0

    @property
    def estimate(self) -> Any:
        """The de-biased estimates."""
        return self._shaped(self._estimates.value)

    @property
    def stderr(self) -> Any:
        """Their standard errors."""
        return self._shaped(self._stderr())

    @property
    def statistic(self) -> Any:
        """(estimate − null)/stderr. The null value is zero unless `contrast` was given one."""
        return self._shaped(self._statistic())

    @property
    def pvalues(self) -> Any:
        """Two-sided p-values, one test at a time."""
        return self._shaped(self._pvalues())

    @property
    def identified(self) -> Any:
        """Whether each quantity has a finite interval. `reasons` says why not."""
        return self._shaped(self._identified())

    @property
    def names(self) -> list[Any]:
        """The name of each quantity, in row-major order."""
        return [self._labels[j] for j in range(self._labels.shape.numel())]

    @property
    def method(self) -> str:
        """One of "adjusted", "least_squares", "completion" and "geometric"."""
        return self._provenance.method

    @property
    def sigma(self) -> Any:
        """The noise's standard deviation, `(*batch,)`."""
        return self._output(self._estimates.sigma)

    @property
    def dof(self) -> Any:
        """n − df, `(*batch,)`: the degrees of freedom of the t law behind intervals and tests.

        An error that rests on few rows has fewer, if it is robust or the noise is not normal.
        """
        return self._output(self._estimates.dof)

    @property
    def lam(self) -> Any:
        """The pilot's λ, or None if no program was solved or Σ was estimated.

        If the pilot tuned itself on uneven columns, it applies to those columns once levelled.
        """
        return self._optional(self._provenance.lam)

    @property
    def eta(self) -> Any:
        """The η that the paper's method achieved over the rows of Ω, and otherwise None."""
        return self._optional(self._provenance.eta)

    @property
    def rank(self) -> Any:
        """The rank of a completed matrix, and otherwise None."""
        return self._optional(self._provenance.rank)

    @property
    def covariance(self) -> Any:
        """The noise's covariance among several responses, `(*batch, m, m)`, and otherwise None."""
        return self._optional(self._provenance.covariance)

    @property
    def intercept(self) -> Any:
        """The intercept that `infer` fitted, one for each of several responses; otherwise zero."""
        return (self._intercept or Intercept()).value

    @property
    def intercept_stderr(self) -> Any:
        """Its standard error under least squares, and otherwise None."""
        return (self._intercept or Intercept()).stderr

    def conf_int(
        self, alpha: float = 0.05, *, simultaneous: bool = False, draws: int = 2000
    ) -> tuple[Any, Any]:
        """The lower and upper ends of the 1 − alpha intervals, each shaped like `estimate`.

        Args:
            alpha: The chance of a miss.
            simultaneous: Make that the chance of any miss, by the multiplier bootstrap.
            draws: The bootstrap's draws.
        """
        low, high = self._ends(alpha, draws if simultaneous else None)
        return self._shaped(low), self._shaped(high)

    def adjusted_pvalues(self, method: Literal["holm", "bh"] = "holm") -> Any:
        """P-values that bound the family-wise error ("holm") or false discovery rate ("bh")."""
        return self._shaped(adjust(self._pvalues(), self._identified(), method))

    def contrast(self, v: Contrasts, null: Values = 0.0) -> Inference:
        """Inference for ⟨v, θ⟩, with p-values against the value `null`.

        Args:
            v: Weights shaped like one item of `estimate`, a mapping from names or positions in θ
                to weights, or a stack of m such. A pandas object is matched by its labels.
            null: One value, or one for each contrast.
        """
        targets = Targets.contrasts(v, self._labels, self._estimates.value, "v")
        return self._derive(targets, targets.aligned(null, v))

    def wald(self, coords: Coords = None, null: Values | None = None) -> WaldTest:
        """The joint test that several quantities equal `null`.

        Under the adjusted method, `null` tells the pilot's error in each of them, and what that
        leaks into the others is taken out. A completion's covariance depends on `null` too.

        Args:
            coords: Positions, names, a mask or contrasts, as for `Debias`. By default all.
            null: One value, or one for each quantity. By default that of `statistic`.
        """
        like, n = self._estimates.value, self._provenance.n
        targets = Targets.read(coords, self._labels, like)
        if targets.labels.shape.numel() > n:
            raise ValueError(f"coords holds more constraints than the {n} samples can test at once")
        mix = targets.matrix(like.shape[-1], like)
        if null is None:
            null = (mix * self._null).sum(-1).view(targets.labels.shape)
        joint = self._derive(targets, targets.aligned(null, coords))
        if not joint._identified().all():
            raise ValueError("coords holds a quantity that is not identified: see reasons()")
        statistic, rank, pvalue = wald_test(joint._estimates, joint._null)
        return WaldTest(self._output(statistic), rank, self._output(pvalue))

    def reasons(self, item: Item = ()) -> dict[Any, str]:
        """Why each quantity that is not identified has no finite interval, by its name."""
        return {self._labels[j]: text for j, text in self._reasons(item).items()}

    def summary(self, alpha: float = 0.05, rows: int | None = 20, item: Item = ()) -> str:
        """A table with names: all quantities if they fit in `rows`, else the most significant.

        `item` picks one item of a batch, here as in `to_frame`, `plot` and `reasons`.
        """
        made, count = self._provenance, self._labels.shape.numel()
        columns, reasons = self._columns(alpha, item), self._reasons(item)
        shown = self._leading(columns, rows)
        facts = [f"n = {made.n}", f"p = {made.columns.shape.numel()}"]
        scalars = {"σ": self._estimates.sigma, "λ": made.lam, "η": made.eta, "rank": made.rank}
        for name, value in scalars.items():
            if value is not None:
                facts.append(f"{name} = {self._pick(value[..., None], item)[0]:.4g}")
        facts += ["robust errors"] * made.robust
        level = f"{100 * (1 - alpha):g}%"
        titles = ["estimate", "stderr", f"{level} low", f"{level} high", "p", "Holm p"]
        cells = dict(zip(titles, (values[shown] for values in columns.values()), strict=True))
        lines = [f"Inference ({made.method.replace('_', ' ')}): {', '.join(facts)}"]
        lines += summary.table([self._labels[j] for j in shown], cells)
        if len(shown) < count:
            lines.append(f"The {len(shown)} most significant of {count} are shown.")
        significant = int((columns["holm"] <= alpha).sum())
        lines.append(f"Significant at a family-wise error of {100 * alpha:g}%: {significant}.")
        if self._intercept is not None:
            stderr = self._intercept.stderr
            note = "of the pilot fit" if stderr is None else f"stderr {summary.numbers(stderr)}"
            lines.append(f"Intercept: {summary.numbers(self._intercept.value)} ({note}).")
        named = [(self._labels[j], text) for j, text in reasons.items()]
        return "\n".join(lines + summary.unidentified(named))

    def to_frame(self, alpha: float = 0.05, item: Item = ()) -> DataFrame:
        """A pandas data frame with a row for each quantity. It needs pandas."""
        from pandas import DataFrame

        reasons, names = self._reasons(item), self.names
        frame = DataFrame(self._columns(alpha, item), index=names)
        return frame.assign(
            bh=self._pick(adjust(self._pvalues(), self._identified(), "bh"), item),
            reason=[reasons.get(j, "") for j in range(len(names))],
        )

    def plot(
        self, alpha: float = 0.05, rows: int | None = 20, item: Item = (), ax: Axes | None = None
    ) -> Axes:
        """A forest plot of the rows that `summary` shows. It needs matplotlib."""
        columns = self._columns(alpha, item)
        shown = self._leading(columns, rows)
        estimate, low, high = (columns[key][shown] for key in ("estimate", "low", "high"))
        names = [str(self._labels[j]) for j in shown]
        return forest(names, estimate, low, high, f"estimate, {100 * (1 - alpha):g}% interval", ax)

    def __repr__(self) -> str:
        batch = tuple(self._estimates.value.shape[:-1])
        if not batch:
            return self.summary()
        return f"Inference ({self.method}) of shape {tuple(self._labels.shape)}, batch {batch}"

    def _marginal(self) -> Inference:
        """Without the errors' joint law, whose form depends on the method that the data chose."""
        own, known = self._estimates, self._estimates.identification
        errors = Marginal(own.variance(), self._dof().expand_as(own.value), own.errors.n)
        standing = Identification(known.flaw, known.partner)
        estimates = Estimates(own.value, errors, standing, own.sigma, own.dof)
        return replace(self, _estimates=estimates, _provenance=replace(self._provenance, lam=None))

    def _derive(self, targets: Targets, null: Values) -> Inference:
        like, shape = self._estimates.value, targets.labels.shape
        values = real_tensor(null, "null").to(like)
        require_finite(values, "null")
        if values.ndim and values.shape != shape:
            raise ValueError(
                f"null must be one number or have shape {tuple(shape)}, "
                f"but has shape {tuple(values.shape)}"
            )
        estimates = self._estimates.combine(targets.matrix(like.shape[-1], like))
        return Inference(
            estimates, targets.labels, self._provenance, self._output, None, values.flatten()
        )

    def _shaped(self, values: Tensor) -> Any:
        return self._output(values.reshape(values.shape[:-1] + self._labels.shape))

    def _optional(self, values: Tensor | None) -> Any:
        return None if values is None else self._output(values)

    def _identified(self) -> Tensor:
        return (self._estimates.identification.flaw == 0).expand_as(self._estimates.value)

    def _stderr(self) -> Tensor:
        return root(self._estimates.variance()).where(self._identified(), torch.inf)

    def _statistic(self) -> Tensor:
        return (self._estimates.value - self._null) / self._stderr().clamp(min=1e-150)

    def _pvalues(self) -> Tensor:
        return two_sided(self._statistic(), self._dof())

    def _dof(self) -> Tensor:
        return self._estimates.errors.dof(self._estimates.dof)

    def _ends(self, alpha: float, draws: int | None = None) -> tuple[Tensor, Tensor]:
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1, but is {alpha}")
        estimates, stderr, known = self._estimates, self._stderr(), self._identified()
        dof = self._dof()
        critical = critical_value(alpha, dof)
        if draws is not None:
            if draws * alpha < 5:
                raise ValueError(
                    f"draws must be at least 5/alpha = {5 / alpha:.0f}, but is {draws}"
                )
            joint = bootstrap_critical_value(estimates.errors, known, estimates.dof, alpha, draws)
            critical = critical.maximum(matched(joint[..., None], estimates.dof[..., None], dof))
        half = (critical * stderr.where(known, 0.0)).where(known, torch.inf)
        return estimates.value - half, estimates.value + half

    def _pick(self, values: Tensor, item: Item) -> NDArray[Any]:
        batch = self._estimates.value.shape[:-1]
        require_item(item, batch)
        return values.detach().expand(*batch, -1)[item].cpu().numpy()

    def _columns(self, alpha: float, item: Item) -> dict[str, NDArray[Any]]:
        (low, high), pvalues = self._ends(alpha), self._pvalues()
        columns = {"estimate": self._estimates.value, "stderr": self._stderr(), "low": low}
        columns |= {"high": high, "p": pvalues, "holm": adjust(pvalues, self._identified(), "holm")}
        return {key: self._pick(values, item) for key, values in columns.items()}

    def _leading(self, columns: dict[str, NDArray[Any]], rows: int | None) -> list[int]:
        count = len(columns["p"])
        if rows is not None and rows < 1:
            raise ValueError(f"rows must be at least 1, but is {rows}")
        if rows is None or count <= rows:
            return list(range(count))
        return np.lexsort((-np.abs(columns["estimate"]), columns["p"]))[:rows].tolist()

    def _reasons(self, item: Item) -> dict[int, str]:
        standing = self._estimates.identification
        flaw, partner = self._pick(standing.flaw, item), self._pick(standing.partner, item)
        columns = self._provenance.columns
        return {j: reason(flaw[j], partner[j], columns) for j in np.flatnonzero(flaw).tolist()}
