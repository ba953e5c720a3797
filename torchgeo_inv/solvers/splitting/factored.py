"""The splitting of a large completion, with no whole matrix in its steps.

Off the observed entries a step only moves z towards its prox. So z = L + S, where L has the low
rank of that prox, and S is sparse.
"""

import torch
from torch import Tensor

from torchgeo_inv.devices import room
from torchgeo_inv.norms.sizes import column_space
from torchgeo_inv.programs import Certificate, Point, Program, Proved
from torchgeo_inv.solvers.splitting.inclusion import Inclusion
from torchgeo_inv.solvers.splitting.leading import REACH, WIDEST, Leading, padded, spectrum
from torchgeo_inv.solvers.splitting.observed import Observed
from torchgeo_inv.solvers.splitting.resolvent import Resolvent, curvature
from torchgeo_inv.solvers.splitting.run import imbalance

_FEWEST, _DENSEST = 2**18, 0.3
"""The entries from which it is quicker than steps on whole matrices, and their observed share."""
_MARGIN, _SPARE = 1.5, 24
"""A wide basis costs little more, and sooner finds a factor that is rising out of the noise."""
_LIMIT, _CHECK_EVERY, _SPACING = 400, 4, 0.3
_OVERSHOOT, _PAIRED_OVERSHOOT, _GROWTH = 1.7, 1.3, 1.5
_LEAN = 1.3
"""A penalised fit gains from steps longer than those that even out its moves."""
_SLACK = 0.3
"""The share of the tolerance that an estimate must leave for its proof."""
_SHARP = 1e-3
"""Down to this share of the top singular value, dividing by one leaves orthonormal vectors."""


def sparsely_observed(program: Program) -> bool:
    """Whether `program` is one completion that gains from factors."""
    design, (count, p) = program.gram.design, program.b.shape
    large = count == 1 and p >= room(_FEWEST, program.b)
    if not (large and design.diagonal and Leading.fits(program)):
        return False
    return 0 < int(program.gram.diagonal(program.b).count_nonzero()) <= _DENSEST * p


def complete(
    program: Program, start: Point | None, tol: float, limit: int
) -> tuple[Point, bool] | None:
    """The point that one item reaches, and whether it meets `tol`. None if its rank is too high."""
    seen, zero = Observed(program), torch.zeros_like(program.b)
    start = start if start is not None and program.live else Point(zero, zero, zero[:, 0])
    share = len(seen.pattern.places) / zero.numel()
    inclusion = Inclusion.balanced(seen.program, curvature(seen.program) * share**0.5)
    x = Inclusion(program, inclusion.root).scaled(start)
    matrices = x[:, 0].unflatten(-1, program.shape)
    if (basis := column_space(matrices.mT)) is None:
        return None
    run = _Run(seen, inclusion, matrices, padded(basis, _width(basis.shape[-1])))
    steps, bounds, rebalance_at, live = 0, None, 0.0, bool(program.live)
    while live and not bounds and steps < min(limit, _LIMIT):
        if not run.step():
            return None
        if (steps := steps + 1) % _CHECK_EVERY:
            continue
        if not (bounds := run.prove(0.95 * tol)) and steps >= rebalance_at:
            rebalance_at = (1 + _SPACING) * steps
            run.rebalance()
    theta, dual = Inclusion(program, run.resolvent.inclusion.root).point(run.whole())
    point = Point(theta, dual, torch.full_like(program.lam, steps, dtype=torch.long))
    return Proved.of(point, bounds), bool(bounds) or not live


def _width(rank: int) -> int:
    return int(_MARGIN * rank) + _SPARE


class _Run:
    """Each step takes the prox within one basis, and finds that of the other side for the next.

    Attributes:
        basis: Orthonormal, `(blocks, side, k)`. It spans the rows, or if `flipped` the columns.
        low, x: L and the prox, times the basis.
        sparse: S, `(blocks, 1, places)`.
        sizes: The nuclear norms of x, `(blocks,)`.
    """

    def __init__(self, seen: Observed, inclusion: Inclusion, x: Tensor, basis: Tensor) -> None:
        self.seen, self.resolvent = seen, Resolvent(inclusion)
        self.basis, self.flipped = basis, False
        self.low = self.x = x @ basis
        self.sparse = inclusion.offset - inclusion.couple(self._sample(self.x))
        self.ahead: Tensor | None = None
        self.marked: tuple[Tensor, Tensor, Tensor] | None = None

    def step(self) -> bool:
        """Take one, and say whether factors still serve."""
        if self.ahead is not None:
            self.low, self.basis = self.basis @ (self.low.mT @ self.ahead), self.ahead
            self.flipped = not self.flipped
        inclusion, radius = self.resolvent.inclusion, self.resolvent.inclusion.radius
        image = self._product(self.sparse[:, 0]).add_(self.low)
        values, turn, shares = spectrum(image, radius[:, 0])
        rank, vectors = int(shares.count_nonzero(-1).amax()), image @ turn
        self.x = vectors[..., :rank] @ (turn * shares[:, None])[..., :rank].mT
        self.sizes, move = (values * shares).sum(-1), self.x - self.low
        reflected = self._sample(self.x + move)
        change = self.resolvent(self.sparse - reflected - inclusion.offset).add_(reflected)
        length = _PAIRED_OVERSHOOT if inclusion.paired else _OVERSHOOT
        self.sparse = self.sparse.sub(change, alpha=length)
        self.low = self.low.add(move, alpha=length)
        # A basis that grows slowly takes in the signal before the noise.
        k = min(_width(rank), int(_GROWTH * values.shape[-1]))
        sharp = (values[:, -1] > _SHARP * values[:, 0]).all()
        vectors = vectors.div_(values[:, None]) if sharp else torch.linalg.qr(vectors).Q
        self.ahead = padded(vectors, k)
        thin = k <= WIDEST * min(self.seen.whole.shape)
        return thin and bool((values[:, :1] <= REACH * radius).all())

    def prove(self, tol: float) -> Certificate | None:
        """Bounds on the certificate, if within `tol`. The basis shows when that is worth a try."""
        # The certificate is only of second order in a turn of the basis, so θ must be still too.
        if (self.low[0] - self.x[0]).norm() > tol * self.x[0].norm():
            return None
        seen, root, x = self.seen, self.resolvent.inclusion.root, self._sample(self.x)
        slopes = seen.subgradients(root, x)
        least = spectrum(self._product(slopes), 0 * self.sizes)[0][:, 0]
        if (slack := tol - seen.certify(root, x, self.sizes, least).error) < _SLACK * tol:
            return None
        most = least * (1 + 0.9 * slack)
        bounds = seen.certify(root, x, self.sizes, most)
        return bounds if bounds.error <= tol and seen.pattern.below(slopes, most) else None

    def rebalance(self) -> None:
        """Adjust the steps to the motion since the last call, an even number of steps ago."""
        inclusion = self.resolvent.inclusion
        if self.marked is not None:
            x, basis, sparse = self.marked
            own = (self.x - x @ (basis.mT @ self.basis)).norm(dim=(1, 2), keepdim=True)
            other = (self.sparse - sparse).norm(dim=2, keepdim=True)
            factor = imbalance(own if inclusion.paired else _LEAN * own, other)
            self.low = self.x / factor + (self.low - self.x) * factor
            self.x, self.sparse = self.x / factor, self.sparse * factor
            self.resolvent = Resolvent(Inclusion(inclusion.program, inclusion.root * factor))
        self.marked = self.x, self.basis, self.sparse

    def whole(self) -> Tensor:
        """x, `(blocks, 1, p)`."""
        matrices = self.basis @ self.x.mT if self.flipped else self.x @ self.basis.mT
        return matrices.flatten(1)[:, None]

    def _product(self, values: Tensor) -> Tensor:
        return self.seen.pattern.product(values, self.basis, self.flipped)

    def _sample(self, factor: Tensor) -> Tensor:
        return self.seen.pattern.sample(factor, self.basis, self.flipped)[:, None]
