"""The benchmark problems: a Gaussian design and noise of standard deviation 0.5."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import aslinearoperator
from torch import Tensor

import torchgeo_inv as gi

SIGMA = 0.5
type Truth = Callable[[np.random.Generator], Any]


@dataclass(frozen=True)
class Case:
    """`kind` names the norm, and `truth` draws θ. `responses` share one design."""

    kind: str
    n: int
    truth: Truth
    correlation: float = 0.0
    responses: int | None = None

    def draw(self, seed: int) -> Instance:
        """One problem. λ is σ√(2 log p / n) for ℓ1, and calibrated otherwise."""
        rng = np.random.default_rng(seed)
        theta = np.array([self.truth(rng) for _ in range(self.responses or 1)])
        shape, p = theta.shape[1:], theta[0].size
        X: Any
        if self.kind == "completion":
            X = gi.Entries(*np.divmod(rng.choice(p, self.n, replace=False), shape[1]), shape)
            signal = X(torch.from_numpy(theta))
        else:
            design = rng.standard_normal((self.n, p))
            for j in range(1, p if self.correlation else 0):
                design[:, j] *= np.sqrt(1 - self.correlation**2)
                design[:, j] += self.correlation * design[:, j - 1]
            X = torch.from_numpy(design).view(self.n, *shape)
            signal = torch.from_numpy(theta.reshape(-1, p) @ design.T)
        y = signal + SIGMA * torch.from_numpy(rng.standard_normal(signal.shape))
        if self.kind == "l1":
            lam = torch.tensor(SIGMA * np.sqrt(2 * np.log(p) / self.n))
        else:
            zero = torch.zeros_like(y[0])
            lam = gi.Dantzig(NORMS[self.kind], gi.Calibrated(SIGMA, draws=32)).solve(X, zero).lam
        item = slice(None) if self.responses else 0
        return Instance(self.kind, X, y[item], lam, torch.from_numpy(theta[item]))


@dataclass(frozen=True)
class Instance:
    """A drawn problem."""

    kind: str
    X: Any
    y: Tensor
    lam: Tensor
    truth: Tensor

    def leaves(self, design: bool = True) -> tuple[Any, Tensor, Tensor]:
        """X, y and λ, each asking for a gradient; X only if it is an array and `design` holds."""
        X = self.X.detach().requires_grad_(design) if isinstance(self.X, Tensor) else self.X
        return X, self.y.detach().requires_grad_(), self.lam.detach().requires_grad_()

    def step(self, layer: Callable[..., Tensor], design: bool = True) -> Tensor:
        """Forward and backward through `layer`, on the squared error. Returns θ."""
        theta = layer(*self.leaves(design))
        (theta - self.truth).square().sum().backward()
        return theta.detach()


NORMS: dict[str, gi.Norm] = {
    "l1": gi.L1(),
    "nuclear": gi.Nuclear(),
    "completion": gi.Nuclear(),
    "spectral": gi.Spectral(),
    "signs": gi.LInf(),
    "groups": gi.GroupL2(5),
    "k-support": gi.KSupport(5),
}


def sparse(p: int, count: int, block: int = 1) -> Truth:
    """`count` blocks of ±1 at random places."""

    def draw(rng: np.random.Generator) -> Any:
        theta = np.zeros((p // block, block))
        theta[rng.choice(p // block, count, replace=False)] = rng.choice([-1, 1], (count, block))
        return theta.ravel()

    return draw


def low_rank(side: int, rank: int) -> Truth:
    """A product of Gaussian factors, with entries of variance 1."""
    return lambda rng: rng.normal(size=(side, rank)) @ rng.normal(size=(rank, side)) / rank**0.5


def orthogonal(side: int) -> Truth:
    """A random orthogonal matrix."""
    return lambda rng: np.linalg.qr(rng.normal(size=(side, side)))[0]


def for_spgl1(X: Any) -> Any:
    """X as an operator. spgl1 needs an array from `np.isreal`, which reads `imag`."""
    operator = aslinearoperator(X)
    operator.imag = np.zeros(1)
    return operator
