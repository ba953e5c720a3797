"""Gaussian belief propagation for y = uᵢᵀvⱼ + ε, with the priors and σ fitted to the data.

Least squares lets thinly observed rows run away, and then misses factors. Here each row is
regressed on what its columns would be without it. That also gives leave-one-out errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.boundary.trees import tensors_of, with_tensors
from torchgeo_inv.implicit import attach, linearise
from torchgeo_inv.inference.cells import Cells, Side
from torchgeo_inv.norms.base import or_one

_DAMPING, _FADED = 0.2, 1e-3
_QUIET = 1e-4
"""The least σ over the size of y. Below it, rounding upsets the rows of few cells."""
_PRIOR_KEPT = 0.1
"""The share of its own prior that a row keeps, so that one of few cells stays in bounds."""


@dataclass(frozen=True)
class Belief:
    """What is known of the factors of the rows, or of the columns.

    Attributes:
        mean: `(size, r)`.
        covariance: `(size, r, r)`.
        information: The inverse covariance, less the prior's.
        messages: For each cell, its row's mean without that cell, `(cells, r)`.
        doubt: The variance that this leaves in the cell's prediction, `(cells,)`.
    """

    mean: Tensor
    covariance: Tensor
    information: Tensor
    messages: Tensor
    doubt: Tensor

    @classmethod
    def at(cls, mean: Tensor, side: Side, doubt: Tensor) -> Belief:
        """A start from `mean`."""
        none = mean.new_zeros(side.size, mean.shape[1], mean.shape[1])
        return cls(mean, none, none, mean[side.line], doubt)

    @property
    def prior(self) -> Tensor:
        """The expected mean of uuᵀ over the rows."""
        return self.mean.T @ self.mean / len(self.mean) + self.covariance.mean(0)

    def unshrunk(self, other: Belief, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's mean and covariance without most of its own prior.

        Its regressors are posterior means, whose errors do not attenuate it, so it has little bias.
        Those errors, of the `other` side, add to the `noise` in proportion to the row's own size.
        """
        pull = torch.linalg.inv(self.prior)
        inverse = torch.linalg.inv(self.information + _PRIOR_KEPT * pull)
        mean = self.mean + (1 - _PRIOR_KEPT) * (inverse @ (self.mean @ pull)[..., None])[..., 0]
        blur = other.covariance.mean(0)
        new, old = (noise + torch.linalg.vecdot(u @ blur, u) for u in (mean, self.mean))
        return mean, inverse * (new / old)[:, None, None]

    def turned(self, basis: Tensor) -> Belief:
        """That about the factors times `basis`, `(r, r)`."""
        dual = torch.linalg.inv_ex(basis).inverse
        spreads = basis.T @ self.covariance @ basis, dual @ self.information @ dual.T
        return Belief(self.mean @ basis, *spreads, self.messages @ basis, self.doubt)


@dataclass(frozen=True)
class Posterior:
    """The beliefs about U and V.

    Attributes:
        rows: About U.
        cols: About V.
        noise: σ².
        errors: Each cell's error when it is left out.
        variances: The variances of those errors.
    """

    rows: Belief
    cols: Belief
    noise: Tensor
    errors: Tensor
    variances: Tensor

    @classmethod
    def at(cls, cells: Cells, y: Tensor, left: Tensor, right: Tensor, noise: Tensor) -> Posterior:
        """A start from the factors `left` and `right`."""
        errors = cells.means(y) - torch.linalg.vecdot(left[cells.rows.line], right[cells.cols.line])
        doubt = torch.zeros_like(errors)
        beliefs = Belief.at(left, cells.rows, doubt), Belief.at(right, cells.cols, doubt)
        return cls(*beliefs, noise, errors, noise / cells.counts)

    @property
    def rank(self) -> int:
        """The number of factors."""
        return self.rows.mean.shape[1]

    @property
    def share(self) -> float:
        """That of the entries of U and V which the matrix needs. The rest only trade U for V."""
        return 1 - self.rank / (len(self.rows.mean) + len(self.cols.mean))

    def strengths(self) -> Tensor:
        """Each factor's root mean square in an entry, by the priors; zeros if they broke down."""
        (one, bad), (other, worse) = (
            torch.linalg.cholesky_ex(belief.prior) for belief in (self.rows, self.cols)
        )
        values: Tensor = torch.linalg.svdvals((one.T @ other).nan_to_num(0, 0, 0))
        return values * (bad + worse == 0)

    def sound(self) -> bool:
        """Whether no factor has faded away, which leaves the sweeps to rounding error."""
        return bool((self.strengths() > _FADED * self.noise.sqrt()).all())

    def quiet(self, y: Tensor) -> bool:
        """Whether the noise in `y` is too faint for the beliefs to measure."""
        return bool(self.noise <= _floor(y))

    def residual(self, cells: Cells, y: Tensor) -> Tensor:
        """The expected noise in each observation, `(n,)`."""
        left = self.noise / cells.counts * self.errors / self.variances
        return y + (left - cells.means(y))[cells.cell]

    def observed(
        self, cells: Cells, y: Tensor, left: Tensor, right: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each cell's estimate and its variance, if the `unshrunk` means are `left` and `right`.

        Their product would overshoot, since the row and the column each move to fit the cell.
        """
        noise, rows, cols = self.noise / cells.counts, cells.rows.line, cells.cols.line
        u, v = self.rows.mean[rows], self.cols.mean[cols]
        by_row = torch.linalg.vecdot(left[rows] - u, v) / (noise + self.cols.doubt)
        by_col = torch.linalg.vecdot(u, right[cols] - v) / (noise + self.rows.doubt)
        errors = self.errors - self.variances * (by_row + by_col)
        # Each side's doubt grows with the square of the other's size.
        grown = [
            (new.square().sum(1) / or_one(old.mean.square().sum(1))).clamp(min=1)
            for new, old in ((left, self.rows), (right, self.cols))
        ]
        variances = self.variances + self.rows.doubt * (grown[1][cols] - 1)
        trust = noise / (variances + self.cols.doubt * (grown[0][rows] - 1))
        return cells.means(y) - trust * errors, self.share * noise * (1 - trust)

    def swept(self, cells: Cells, y: Tensor, anchor: Posterior | None = None) -> Posterior:
        """After one update of the rows, the columns and σ.

        Sweeps drift through equivalent factors, unless they are turned back to an `anchor`'s.
        """
        means, noise = cells.means(y), self.noise / cells.counts
        # The product of the two sides' errors acts as noise: tr(SᵢTⱼ), taken to be separable.
        one, other = self.rows.covariance.flatten(1), self.cols.covariance.flatten(1)
        by_row, by_col = one @ other.mean(0), other @ one.mean(0)
        by_row = by_row / by_row.mean().clamp(min=1e-300)
        both = noise + by_row[cells.rows.line] * by_col[cells.cols.line]
        rows = _regress(cells.rows, self.rows, self.cols, means, both, self.share)[0]
        cols, errors, variances = _regress(cells.cols, self.cols, rows, means, both, self.share)
        if anchor is not None:
            fixed = anchor.cols.mean
            drift = torch.linalg.solve(fixed.T @ fixed, fixed.T @ cols.mean)
            rows, cols = rows.turned(drift.T), cols.turned(torch.linalg.inv_ex(drift).inverse)
        left = noise * errors / variances
        seen = (cells.counts * left.square()).sum() + (y - means[cells.cell]).square().sum()
        dof = (noise / variances).sum() + len(y) - len(means)
        return Posterior(rows, cols, (seen / dof).maximum(_floor(y)), errors, variances)

    def settled(
        self, cells: Cells, y: Tensor, tol: float, sweeps: int, anchor: Posterior | None = None
    ) -> tuple[Posterior, bool]:
        """Sweep until the errors move by `tol` of their size, and say whether that came about."""
        fit = self
        for _ in range(sweeps):
            old, fit = fit, fit.swept(cells, y, anchor)
            moves = (fit.errors - old.errors).square() / fit.variances
            change = moves.mean() + (old.noise / fit.noise - 1) ** 2
            if not change > tol**2:
                return fit, not change.isnan()
        return fit, False

    def following(self, cells: Cells, y: Tensor, tol: float, sweeps: int) -> Posterior:
        """This fixed point as a function of `y`. Its gradient holds one sweep in memory."""
        parts = tensors_of(self)

        def packed(fit: Posterior) -> Tensor:
            return torch.cat([part.flatten() for part in tensors_of(fit)])

        def unpacked(flat: Tensor) -> Posterior:
            pieces = flat.split([part.numel() for part in parts])
            return with_tensors(self, map(Tensor.view_as, pieces, parts, strict=True))

        def sweep(point: Tensor) -> Tensor:
            return packed(unpacked(point[: -len(y)]).swept(cells, point[-len(y) :], self))

        def pullback(grad: Tensor) -> Sequence[Tensor]:
            transposed, total = linearise(sweep, torch.cat([state, y.detach()]))[1], 0 * y
            for count in range(sweeps):
                grad, step = transposed(grad).split([len(state), len(y)])
                total = total + step
                if count and step.norm() <= tol * total.norm():
                    break
            return [total]

        state = packed(self)
        return unpacked(attach(state, [y], pullback))

    def gain_over(self, other: Posterior) -> Tensor:
        """Twice the log-likelihood that it gains on cells left out, under the `other`'s weights."""
        before, after = ((fit.errors.square() / other.variances).sum() for fit in (other, self))
        return len(self.errors) * (before / after).log()


def _floor(y: Tensor) -> Tensor:
    return _QUIET**2 * y.detach().square().mean()


def _regress(
    side: Side, own: Belief, other: Belief, y: Tensor, noise: Tensor, share: float
) -> tuple[Belief, Tensor, Tensor]:
    """The new `own`, with the errors of leaving out each cell and their variances."""
    noise = noise + other.doubt
    regressors, target = side.blocked(other.messages), side.blocked(y)[..., None]
    weighted = regressors * (side.blocked(1 / noise) * side.filled)[..., None]
    information = side.total(weighted.mT @ regressors)
    covariance = torch.linalg.inv_ex(information + torch.linalg.inv_ex(own.prior).inverse).inverse
    mean = (covariance @ side.total(weighted.mT @ target))[..., 0]
    gains, centre = weighted @ covariance[side.owner], mean[side.owner, None]
    kept = 1 - torch.linalg.vecdot(gains, regressors)
    errors = (target - regressors @ centre.mT) / kept[..., None]
    messages = side.flat(centre.addcmul(gains, errors, value=-1)).lerp(own.messages, _DAMPING)
    kept = side.flat(kept)
    doubt = share * noise * (1 - kept) / kept
    belief = Belief(mean, covariance, information, messages, doubt)
    return belief, side.flat(errors[..., 0]), noise / kept
