"""One example of each norm, with a statement of it in cvxpy that is independent of the package."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, permutations

import cvxpy as cp
import numpy as np
import torch
from problems import design

import torchgeo_inv as gi


class ScaledL2(gi.Norm):
    """A user's own norm: c‖θ‖₂, with c trainable."""

    def __init__(self, c):
        super().__init__()
        self.c = torch.nn.Parameter(torch.tensor(c, dtype=torch.float64))

    def forward(self, theta):
        return self.c.to(theta) * theta.norm(dim=-1)

    def dual(self, v):
        return v.norm(dim=-1) / self.c.to(v)

    def project(self, v, radius):
        return v * (radius / self.dual(v).clamp(min=1e-30)).clamp(max=1)[..., None]


@dataclass
class Structure:
    """`value(x)` gives R(x) and its constraints, and `dual(v)` gives R°(v), on flat vectors."""

    make: Callable
    shape: tuple
    value: Callable
    dual: Callable

    def problem(self, kind="gaussian", seed=0, n=12):
        """X, y and a λ a third of the way to λ_max."""
        rng = np.random.default_rng(seed)
        X = torch.tensor(design(kind, n, int(np.prod(self.shape)), rng)).view(n, *self.shape)
        y = torch.tensor(3 * rng.standard_normal(n))
        return X, y, 0.3 * gi.Dantzig(self.make(), 1.0).lam_max(X, y).detach()

    def oracle(self, layer, X, y, lam):
        """The solution by cvxpy and Clarabel."""
        X, y, lam = X.flatten(1).numpy(), y.numpy(), float(lam)
        x = cp.Variable(X.shape[1])
        size, rules = self.value(x)
        if layer is gi.Dantzig:
            rules = [*rules, self.dual(X.T @ (y - X @ x) / len(y)) <= lam]
            problem = cp.Problem(cp.Minimize(size), rules)
        else:
            loss = cp.sum_squares(y - X @ x) / (2 * len(y))
            problem = cp.Problem(cp.Minimize(loss + lam * size), rules)
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-9, tol_gap_rel=1e-9, tol_feas=1e-9)
        return torch.tensor(x.value).view(self.shape)


def closed(make, shape, value, dual):
    return Structure(
        make,
        shape,
        lambda x: (value(x.reshape(shape, order="C")), []),
        lambda v: dual(v.reshape(shape, order="C")),
    )


def union(make, shape, groups, weights=None):
    """The atomic norm of the unit vectors that each live on one of `groups`."""
    eye, weights = np.eye(int(np.prod(shape))), weights or [1.0] * len(groups)
    pairs = [(list(group), weight) for group, weight in zip(groups, weights, strict=True)]

    def value(x):
        parts = [cp.Variable(len(group)) for group in groups]
        total = sum(eye[:, group] @ part for (group, _), part in zip(pairs, parts, strict=True))
        return cp.hstack([cp.norm2(part) for part in parts]) @ np.array(weights), [x == total]

    return Structure(
        make, shape, value, lambda v: cp.max(cp.hstack([cp.norm2(v[g]) / w for g, w in pairs]))
    )


def hull(make, shape, atoms, center=0.0):
    """The gauge of the convex hull of the rows of `atoms`, about `center`."""

    def value(x):
        mix = cp.Variable(len(atoms), nonneg=True)
        return cp.sum(mix), [x == center + (atoms - center).T @ mix]

    return Structure(make, shape, value, lambda v: cp.max((atoms - center) @ v))


def _sum_of_parts(x):
    sparse = cp.Variable((4, 5))
    return 0.4 * cp.sum(cp.abs(sparse)) + cp.normNuc(x.reshape((4, 5), order="C") - sparse), []


_rng = np.random.default_rng(7)
_WEIGHTS, _ATOMS = _rng.uniform(0.5, 2, (3, 6)), _rng.standard_normal((24, 16))
_BLOCKS = np.arange(18).reshape(6, 3).tolist()
_WINDOWS = [list(range(i, i + 4)) for i in range(0, 13, 2)]
_TREE = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5], [6], [6, 7]]
_PERMUTATIONS = np.array([np.eye(4)[list(order)].ravel() for order in permutations(range(4))])

STRUCTURES = {
    "l1": closed(gi.L1, (20,), cp.norm1, cp.norm_inf),
    "weighted image": closed(
        lambda: gi.L1(_WEIGHTS),
        (3, 6),
        lambda x: cp.sum(cp.multiply(_WEIGHTS, cp.abs(x))),
        lambda v: cp.max(cp.abs(v) / _WEIGHTS),
    ),
    "signs": closed(gi.LInf, (15,), cp.norm_inf, cp.norm1),
    "nuclear": closed(gi.Nuclear, (4, 5), cp.normNuc, cp.sigma_max),
    "spectral": closed(gi.Spectral, (4, 3), cp.sigma_max, cp.normNuc),
    "groups": union(lambda: gi.GroupL2(3), (18,), _BLOCKS),
    "rows": union(
        lambda: gi.GroupL2(np.repeat(list("abcdef"), 3), [1, 2, 1, 1, 0.5, 1], ndim=2),
        (6, 3),
        _BLOCKS,
        [1, 2, 1, 1, 0.5, 1],
    ),
    "overlap": union(lambda: gi.GroupL2(_WINDOWS), (16,), _WINDOWS),
    "hierarchy": union(
        lambda: gi.GroupL2.hierarchy([-1, 0, 0, 1, 1, 2, -1, 6]),
        (8,),
        _TREE,
        [len(group) ** 0.5 for group in _TREE],
    ),
    "k-support": union(lambda: gi.KSupport(2), (9,), list(combinations(range(9), 2))),
    "sparse plus low rank": Structure(
        lambda: gi.SparsePlusLowRank(0.4),
        (4, 5),
        _sum_of_parts,
        lambda v: cp.maximum(cp.norm_inf(v) / 0.4, cp.sigma_max(v.reshape((4, 5), order="C"))),
    ),
    "dictionary": hull(lambda: gi.Dictionary(_ATOMS), (16,), np.r_[_ATOMS, -_ATOMS]),
    "birkhoff": hull(gi.Birkhoff, (4, 4), _PERMUTATIONS, 0.25),
    "own": closed(
        lambda: ScaledL2(2.0), (10,), lambda x: 2 * cp.norm2(x), lambda v: cp.norm2(v) / 2
    ),
}
WITH_PROX = [name for name in STRUCTURES if name != "birkhoff"]
WITH_CONIC = [name for name in STRUCTURES if name != "own"]
LAYERS = [gi.Dantzig, gi.Penalized]


def relative_error(value, truth):
    return float((value.detach() - truth.detach()).norm() / truth.detach().norm())


def gradients(layer, X, y, lam, seed=0):
    """The gradient of a fixed linear loss in X, y, λ and the layer's parameters, as one vector."""
    inputs = [t.detach().clone().requires_grad_() for t in (X, y, lam)]
    theta = layer(*inputs)
    grads = torch.autograd.grad(
        _loss(theta, seed), [*inputs, *layer.parameters()], materialize_grads=True
    )
    return torch.cat([grad.flatten() for grad in grads])


def slopes(layer, X, y, lam, step=1e-5, reference=None):
    """That loss's slope along a random direction, by autograd and by central differences.

    An interior point's θ is too rough to take differences of. They are then those of
    `reference`, a layer on the same norm.
    """
    gradient = gradients(layer, X, y, lam)
    tensors = [t.detach().clone() for t in (X, y, lam)] + list(layer.parameters())
    direction = torch.tensor(np.random.default_rng(1).standard_normal(len(gradient)))
    direction /= direction.norm()
    origin, ends = torch.nn.utils.parameters_to_vector(tensors).detach(), []
    with torch.no_grad():
        for h in (step, -step, 0):
            torch.nn.utils.vector_to_parameters(origin + h * direction, tensors)
            ends.append(_loss((reference or layer)(*tensors[:3]), 0))
    return float(gradient @ direction), float((ends[0] - ends[1]) / (2 * step))


def _loss(theta, seed):
    return (theta * torch.tensor(np.random.default_rng(seed).standard_normal(theta.shape))).sum()
