"""A certified point that is still sliding along a flat face has a wrong θ or gradient."""

import pytest
import torch
from problems import sparse_problem

import torchgeo_inv as gi


def uneven(seed, *shape):
    X, y, _ = sparse_problem(12, 16, 4, seed=seed)
    X[:, 1] *= 1e3
    return X.view(12, *shape).float(), y.float()


def twin_groups(seed, *shape):
    X, y, _ = sparse_problem(12, 16, 4, seed=seed)
    X[:, 8:] = X[:, :8] + 0.01 * X[:, 8:]
    return X.float(), y.float()


class Own(gi.Norm):
    """A user's norm, with only the three methods that one must have."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, theta):
        return self.norm(theta)

    def dual(self, v):
        return self.norm.dual(v)

    def project(self, v, radius):
        return self.norm.project(v, radius)


@pytest.mark.parametrize(
    ("norm", "design", "shape", "seed"),
    [
        (gi.KSupport(3), uneven, (16,), 14),
        (gi.Spectral(), uneven, (4, 4), 6),
        (Own(gi.KSupport(3)), uneven, (16,), 14),
        (gi.GroupL2(2), twin_groups, (16,), 0),
    ],
)
def test_float32_on_a_hard_design_matches_differences_of_exact_solves(norm, design, shape, seed):
    X, y = design(seed, *shape)
    lam, fine = 0.03 * float(gi.Dantzig(norm).lam_max(X, y)), gi.Dantzig(norm, tol=1e-10)
    steps = 1e-2 * torch.eye(12, dtype=torch.float64)[:3]
    up, down = fine(X.double(), torch.stack([y + steps, y - steps]), lam).flatten(2)
    theta = gi.Dantzig(norm)(X, y.requires_grad_(), lam).flatten()
    (grad,) = torch.autograd.grad(theta.sum(), y)
    slopes, middle = (up - down).sum(1) / 2e-2, (up + down)[0] / 2
    assert (theta - middle).norm() < 1e-3 * middle.norm()
    assert (grad[:3] - slopes).norm() < 0.02 * slopes.norm()


def test_an_item_that_misses_its_aim_keeps_its_certified_point():
    X, y = uneven(6, 4, 4)
    lam = 0.03 * float(gi.Dantzig(gi.Spectral()).lam_max(X, y))
    first = int(gi.Dantzig(gi.Spectral(), tol=1.0001e-4).solve(X, y, lam).iterations)
    cut = gi.Dantzig(gi.Spectral(), solver=gi.Splitting(first + 20)).solve(X, y, lam)
    assert cut.converged
    assert cut.iterations < gi.Dantzig(gi.Spectral()).solve(X, y, lam).iterations
