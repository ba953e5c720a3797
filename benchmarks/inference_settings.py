"""The simulated settings in which inference is measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.interpolate import BSpline
from scipy.signal import lfilter

import torchgeo_inv as gi
from benchmarks.measure import DATA


def autoregressive(rho, n=200, shape=(500,)):
    def design(rng):
        X = rng.standard_normal((n, int(np.prod(shape))))
        for j in range(1, X.shape[1]):
            X[:, j] = rho * X[:, j - 1] + np.sqrt(1 - rho**2) * X[:, j]
        return X.reshape(n, *shape)

    return design


def independent(n=200, shape=(500,)):
    return autoregressive(0, n, shape)


def equicorrelated(rho, block=500):
    """200 × 500, with the first `block` columns at correlation `rho`."""

    def design(rng):
        X = rng.standard_normal((200, 500))
        X[:, :block] = np.sqrt(1 - rho) * X[:, :block] + np.sqrt(rho) * rng.normal(size=(200, 1))
        return X

    return design


def confounded(parents, loading, driven=1):
    """200 × 500, with the last columns driven by the first few."""

    def design(rng):
        X = rng.standard_normal((200, 500))
        X[:, -driven:] += loading * X[:, :parents].sum(1, keepdims=True)
        return X

    return design


def in_blocks(rho, size, n=100, p=200):
    """Each `size` neighbouring columns have the correlation `rho`."""

    def design(rng):
        common = rng.standard_normal((n, p // size)).repeat(size, 1)
        return np.sqrt(rho) * common + np.sqrt(1 - rho) * rng.standard_normal((n, p))

    return design


def rare_alleles(rng, n=200, p=300):
    """Centred counts of alleles whose frequencies are log-uniform from 0.003 to 0.5."""
    X = rng.binomial(2, 0.5 * 0.006 ** rng.random(p), (n, p))
    return X - X.mean(0)


def rare_cases(rng, shape, X, theta):
    """A binary outcome with 10% cases, standardised."""
    return ((rng.random(shape) < 0.1) - 0.1) / 0.3


def circulant(n, p):
    """Javanmard and Montanari's design: correlation 0.1 with five neighbours on each side."""
    distance = np.abs(np.arange(p)[:, None] - np.arange(p))
    covariance = 0.1 * (np.minimum(distance, p - distance) <= 5) + 0.9 * np.eye(p)
    return lambda rng: rng.standard_normal((n, p)) @ np.linalg.cholesky(covariance).T


def dummies(n, factors, levels, reference=0):
    """Factors coded as `reference` on their first level, centred as an intercept would."""

    def design(rng):
        codes = rng.permuted(np.tile(np.arange(n) % levels, (factors, 1)), axis=1)
        marks = np.eye(levels)[codes]
        X = np.hstack(marks[..., 1:] + reference * marks[..., :1])
        return X - X.mean(0)

    return design


def interactions(n, factors, levels):
    """For each factor, a covariate times each of its dummies, and then the covariate itself."""

    def design(rng):
        parts = np.split(dummies(n, factors, levels)(rng) > 0, factors, 1)
        X = np.hstack([np.c_[part, np.ones(n)] * rng.standard_normal((n, 1)) for part in parts])
        return X - X.mean(0)

    return design


def splines(n, covariates, size):
    """For each uniform covariate, a basis of cubic B-splines without its first, centred."""
    knots = np.r_[[0] * 3, np.linspace(0, 1, size - 2), [1] * 3]

    def design(rng):
        bases = [BSpline.design_matrix(x, knots, 3).toarray() for x in rng.random((covariates, n))]
        X = np.hstack([basis[:, 1:] for basis in bases])
        return X - X.mean(0)

    return design


def shuffled(n, factors, levels, size):
    """`dummies` in another order, and a θ that is `size` on the first factor."""
    order = np.random.default_rng(0).permutation(factors * (levels - 1))
    design = dummies(n, factors, levels)
    return lambda rng: design(rng)[:, order], lambda rng, shape: size * (order < levels - 1.0) * 1.0


def common_factors(n, p, factors):
    """Columns that are combinations of a few factors, and 8% noise of their own."""

    def design(rng):
        shared = rng.standard_normal((n, factors)) @ rng.standard_normal((factors, p))
        return shared / np.sqrt(factors) + 0.3 * rng.standard_normal((n, p))

    return design


def repeated(design, times):
    return lambda rng: np.repeat(design(rng), times, 0)


def public(name):
    def design(rng):
        X = np.load(DATA / f"{name}.npz")["X"]
        return (X - X.mean(0)) / X.std(0)

    return design


def observed(low, high, shape=(100, 100)):
    """Entries of a matrix, at rates that run from `low` to `high` over its rows."""

    def design(rng):
        seen = rng.random(shape) < np.linspace(low, high, shape[0])[:, None]
        return gi.Entries(*seen.nonzero(), shape)

    return design


def two_blocks(shared):
    """A 60 × 60 matrix whose upper and lower halves have only `shared` columns in common."""
    seen = np.ones((60, 60), dtype=bool)
    seen[:30, 25 + shared :] = seen[30:, :25] = False
    return lambda rng: gi.Entries(*seen.nonzero(), (60, 60))


def sparse(s, size=1.0, signs=(-1, 1), group=1):
    def signal(rng, shape):
        theta = np.zeros((shape[0] // group, group))
        theta[rng.choice(len(theta), s, replace=False)] = size * rng.choice(signs, (s, group))
        return theta.ravel()

    return signal


def first_of_block(block):
    """Five non-zeros: the first column, and four outside its block."""
    return lambda rng, shape: np.r_[1.0, np.zeros(block - 1), sparse(4)(rng, (shape[0] - block,))]


def leading(s, size=1.0):
    """The first s coefficients are `size`."""
    return lambda rng, shape: size * (np.arange(shape[0]) < s)


def low_rank(rank, size=1.0):
    """Gaussian factors, scaled so that entries have the standard deviation `size`."""

    def signal(rng, shape):
        left, right = (rng.standard_normal((m, rank)) for m in shape)
        return size * left @ right.T / np.sqrt(rank)

    return signal


def decaying(rng, shape):
    """Forty Gaussian factors, of which the k-th has the weight 1/k."""
    left, right = (rng.standard_normal((m, 40)) for m in shape)
    return left / np.arange(1, 41) @ right.T


def in_units(rng, shape):
    """A matrix of rank 3 whose columns have units from 1 to 1000."""
    return low_rank(3)(rng, shape) * np.geomspace(1, 1000, shape[1])


def volcano(rng, shape):
    return np.loadtxt(DATA / "volcano.csv", delimiter=",")


def dense(size):
    return lambda rng, shape: size * rng.standard_normal(shape)


def orthogonal(rng, shape):
    return np.linalg.qr(rng.standard_normal(shape))[0]


def signs(rng, shape):
    return rng.choice([-1.0, 1.0], shape)


def gaussian(rng, size, X, theta):
    return rng.standard_normal(size)


def student(rng, size, X, theta):
    return rng.standard_t(5, size) * np.sqrt(3 / 5)


def noise_in_units(rng, size, X, theta):
    return rng.standard_normal(size) * np.geomspace(1, 1000, X.shape[1])[X.cols]


def uneven(rng, size, X, theta):
    """Noise whose variance follows the square of the largest coefficient's column."""
    if isinstance(X, gi.Entries):
        level = 0.2 + X.rows.numpy() / X.shape[0]
    else:
        level = np.sqrt(0.25 + X.reshape(len(X), -1)[:, np.abs(theta).argmax()] ** 2)
    return rng.standard_normal(size) * level / np.sqrt(np.mean(level**2))


@dataclass(frozen=True)
class Setting:
    """One row of a table. Each design comes with its own θ, and with `draws` noise vectors.

    Draws on one design share the pilot's bias, so many designs say more than many draws.
    Coverage and length are counted on the first `block` coordinates, or on all.
    """

    name: str
    design: Callable
    signal: Callable
    norm: Callable = gi.L1
    sigma: float = 1.0
    noise: Callable = gaussian
    designs: int = 200
    draws: int = 10
    block: int | None = None
    longest: float | None = None

    def sample(self, rng):
        """X, responses `(draws, n)` and θ."""
        X = self.design(rng)
        entries = isinstance(X, gi.Entries)
        theta = self.signal(rng, tuple(X.shape if entries else X.shape[1:]))
        mean = theta[X.rows, X.cols] if entries else np.tensordot(X, theta, theta.ndim)
        y = mean + self.sigma * self.noise(rng, (self.draws, len(mean)), X, theta)
        return X if entries else torch.tensor(X), torch.tensor(y), torch.tensor(theta)


@dataclass(frozen=True)
class Several:
    """One row for m responses whose noise has the correlation 0.8, for `gi.infer`.

    They share θ, or each has its `own` design. The first s of each p coefficients are 1.
    """

    name: str
    n: int
    m: int
    p: int
    s: int
    own: bool = False
    draws: int = 400

    def sample(self, rng):
        """X, responses `(n, m)` and θ."""
        X, theta = rng.standard_normal((self.n, self.m, self.p)), leading(self.s)(rng, (self.p,))
        noise = rng.multivariate_normal(np.zeros(self.m), 0.8 + 0.2 * np.eye(self.m), self.n)
        X, Y, theta = (torch.tensor(v) for v in (X, X @ theta + noise, theta))
        return (gi.BlockDesign(X.unbind(1)), Y, theta.repeat(self.m)) if self.own else (X, Y, theta)


def _other(name, design, signal, norm, noise=gaussian, draws=3):
    return Setting(name, design, signal, norm, 0.5, noise, draws=draws)


def _treatment(count, size, loading):
    """Counted on a null column, the first, that the next few drive."""
    return Setting(
        f"a treatment: {count} confounders of {size}, loading {loading}",
        lambda rng: np.roll(confounded(count, loading)(rng), 1, 1),
        lambda rng, shape: np.roll(leading(count, size)(rng, shape), 1),
        block=1,
    )


def _completion(name, design, signal, sigma=0.5):
    return Setting(name, design, signal, gi.Nuclear, sigma, draws=2)


SPARSE = [
    Setting("independent, s = 20", independent(), sparse(20), longest=0.54),
    Setting("AR(0.9), s = 10", autoregressive(0.9), sparse(10), longest=0.92),
    Setting("equicorrelated 0.8, s = 10", equicorrelated(0.8), sparse(10), longest=0.92),
    Setting("eyedata's design, s = 5", public("eyedata"), sparse(5), longest=1.0),
    Setting("AR(0.5), s = 10 of ±0.3", autoregressive(0.5), sparse(10, 0.3)),
    Setting("the same, t(5) noise", autoregressive(0.5), sparse(10, 0.3), noise=student),
    Setting("pure noise, 50 × 500", independent(50), sparse(0)),
]
TWINS = [
    Setting(f"{twins} at {rho}", equicorrelated(rho, block), first_of_block(block), block=block)
    for twins, block in (("one twin", 2), ("nine twins", 10))
    for rho in (0.99, 0.999)
]
STRUCTURED = [
    _other("rank 2, independent", independent(250, (20, 20)), low_rank(2), gi.Nuclear),
    _other("rank 2, AR(0.5)", autoregressive(0.5, 250, (20, 20)), low_rank(2), gi.Nuclear),
    _other("orthogonal", independent(320, (20, 20)), orthogonal, gi.Spectral),
    Setting("signs", independent(120, (150,)), signs, gi.LInf, 0.5, designs=400, draws=3),
    _other("4 groups of 5", independent(), sparse(4, group=5), lambda: gi.GroupL2(5)),
    _other("k-support, k = s = 10", independent(), sparse(10), lambda: gi.KSupport(10)),
    _other("completion, even", observed(0.4, 0.4), low_rank(3), gi.Nuclear, draws=2),
    _other("completion, 25% to 70%", observed(0.25, 0.7), low_rank(3), gi.Nuclear, draws=2),
    Setting("least squares, 200 × 50, s = 10", autoregressive(0.5, 200, (50,)), sparse(10)),
]
ROBUST = [
    Setting("independent, s = 20", independent(), sparse(20), noise=uneven),
    Setting("AR(0.9), s = 10", autoregressive(0.9), sparse(10), noise=uneven),
    Setting("least squares, 200 × 50", autoregressive(0.5, 200, (50,)), sparse(10), noise=uneven),
    _other("rank 2", independent(250, (20, 20)), low_rank(2), gi.Nuclear, uneven, draws=2),
    _other("completion", observed(0.4, 0.4), low_rank(3), gi.Nuclear, uneven),
]
HARD = [
    Setting("AR(0.9), 5 neighbours of +1", autoregressive(0.9), leading(5)),
    Setting("AR(0.9), 10 neighbours of +1", autoregressive(0.9), leading(10)),
    Setting("30 factors of 10 levels, one at +1", dummies(200, 30, 10), leading(9)),
    Setting("25 such factors times a covariate", interactions(200, 25, 10), leading(9)),
    Setting("25 such factors, coded 1, 0, −1", dummies(200, 25, 10, -1), leading(9)),
    Setting("5 factors of 60 levels, coded 1, 0, −1", dummies(200, 5, 60, -1), leading(59)),
    Setting("18 bases of 14 cubic splines, one at +1", splines(200, 18, 14), leading(13)),
    *(
        Setting(f"{name}, shuffled, one at +{size}", *shuffled(200, *counts, size), designs=50)
        for name, counts in (("5 factors of 60 levels", (5, 60)), ("11 of 40", (11, 40)))
        for size in (1, 3)
    ),
    Setting("50 × 400, rows four times, s = 3", repeated(independent(50, (400,)), 4), sparse(3)),
    Setting("AR(0.9), s = 10 of ±0.5", autoregressive(0.9), sparse(10, 0.5)),
    Setting("equicorrelated 0.8, s = 10 of ±0.5", equicorrelated(0.8), sparse(10, 0.5)),
    Setting("equicorrelated 0.8, s = 10 of +1", equicorrelated(0.8), sparse(10, signs=(1,))),
    Setting("eyedata's design, s = 5 of ±0.5", public("eyedata"), sparse(5, 0.5)),
    Setting("one twin at 0.95", equicorrelated(0.95, 2), first_of_block(2), block=2),
    Setting("10 of +0.3 that drive a null column", confounded(10, 0.5), leading(10, 0.3)),
    Setting("10 of +0.5 that drive two", confounded(10, 0.6, 2), leading(10, 0.5)),
    Setting(
        "a group of 20 at 0.3, all +1, 100 × 200",
        in_blocks(0.3, 20),
        leading(20),
        lambda: gi.GroupL2(20),
    ),
    Setting("rare alleles, pure noise with 10% cases", rare_alleles, sparse(0), noise=rare_cases),
    _treatment(10, 0.3, 0.12),
    _treatment(10, 0.3, 0.2),
    _treatment(10, 0.3, 0.3),
    _treatment(20, 0.2, 0.15),
    Setting("independent, s = 40", independent(), sparse(40)),
    Setting("independent, s = 50", independent(), sparse(50)),
    Setting("AR(0.5), s = 100 of ±0.1", autoregressive(0.5), sparse(100, 0.1)),
    Setting("independent 50 × 500, s = 4", independent(50), sparse(4)),
    Setting("independent 71 × 4,088, s = 3", independent(71, (4088,)), sparse(3), designs=50),
    Setting("riboflavin's design, s = 3", public("riboflavin"), sparse(3), designs=50),
    Setting("40 factors, 200 × 160, dense θ of size 1", common_factors(200, 160, 40), dense(1)),
    Setting("40 factors, 200 × 160, dense θ of 0.2", common_factors(200, 160, 40), dense(0.2)),
    Setting("40 factors, 200 × 500, dense θ of size 1", common_factors(200, 500, 40), dense(1)),
    Setting("40 factors, 200 × 500, s = 10", common_factors(200, 500, 40), sparse(10)),
    Setting("80 factors, 200 × 500, dense θ of 0.2", common_factors(200, 500, 80), dense(0.2)),
    Setting("150 factors, 200 × 500, dense θ of 0.2", common_factors(200, 500, 150), dense(0.2)),
    Setting("300 factors, 200 × 500, dense θ of 0.2", common_factors(200, 500, 300), dense(0.2)),
    Setting("AR(0.9), s = 30", autoregressive(0.9), sparse(30)),
    Setting("independent 70 × 100, 12 of +1", independent(70, (100,)), leading(12)),
    _other("rank 2, entries of 0.1", independent(250, (20, 20)), low_rank(2, 0.1), gi.Nuclear),
    _completion("completion, 15% observed", observed(0.15, 0.15), low_rank(3)),
    _completion("completion, 10% observed", observed(0.1, 0.1), low_rank(3)),
    _completion("completion, 7% observed", observed(0.07, 0.07), low_rank(3)),
    _completion("completion, σ = 2", observed(0.4, 0.4), low_rank(3), 2.0),
    _completion("completion, rank 8", observed(0.4, 0.4), low_rank(8)),
    _completion("completion, two blocks that share 6 columns", two_blocks(6), low_rank(3)),
    _completion("completion, factors of weight 1/k", observed(0.4, 0.4), decaying),
    *(
        _other(
            f"completion, {name}, units of 1 to 1000", X, in_units, gi.Nuclear, noise_in_units, 2
        )
        for name, X in (
            ("150 × 20", observed(0.75, 0.75, (150, 20))),
            ("20% observed", observed(0.2, 0.2)),
        )
    ),
    _completion("volcano, half observed, σ = 1", observed(0.5, 0.5, (87, 61)), volcano, 1.0),
]
HARD = [replace(setting, designs=min(100, setting.designs)) for setting in HARD]
SEVERAL = [
    Several("one θ, n = 20, m = 10, p = 20, s = 3", 20, 10, 20, 3),
    Several("a design each, n = 90, m = 4, p = 100, s = 4", 90, 4, 100, 4, own=True),
    Several("a design each, n = 70, m = 4, p = 100, s = 12", 70, 4, 100, 12, own=True),
]


@dataclass(frozen=True)
class Autoregression:
    """Each series follows its `own` lags, and a `common` share of its noise is in all of them."""

    name: str
    series: int
    own: tuple[float, ...]
    n: int = 200
    common: float = 0.0

    def sample(self, rng):
        """The lags, the responses, and θ with a column for each response."""
        m, lags = self.series, len(self.own)
        Z = np.sqrt(1 - self.common) * rng.standard_normal((self.n + 100, m))
        Z += np.sqrt(self.common) * rng.standard_normal((len(Z), 1))
        Z = lfilter([1], [1, *(-v for v in self.own)], Z, axis=0)
        X = np.hstack([Z[100 - k : -k] for k in range(1, lags + 1)])
        return X, Z[100:], np.vstack([v * np.eye(m) for v in self.own])


LAGGED_RESPONSES = 500
LAGGED = [
    Autoregression("1 series, 0.9, n = 50", 1, (0.9,), 50),
    Autoregression("10 series, 0.9", 10, (0.9,)),
    Autoregression("100 series, 0.7", 100, (0.7,)),
    Autoregression("200 series, 0.3", 200, (0.3,)),
    Autoregression("200 series, 0.7", 200, (0.7,)),
    Autoregression("200 series, 0.7, noise half common", 200, (0.7,), common=0.5),
    Autoregression("300 series, 0.95", 300, (0.95,)),
    Autoregression("100 series, two lags of 0.5 and 0.3", 100, (0.5, 0.3)),
]
