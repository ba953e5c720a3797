"""The estimators of Σ. Every exported one is held to the contract."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch.testing import assert_close

import torchgeo_inv as gi

ALL = [
    kind
    for kind in vars(gi).values()
    if isinstance(kind, type) and issubclass(kind, gi.Covariance) and kind is not gi.Covariance
]
REGULARISED = [kind for kind in ALL if kind is not gi.Empirical]


def residuals(n, m, seed=0):
    root = np.linalg.cholesky(0.7 ** np.abs(np.subtract.outer(range(m), range(m))))
    return torch.tensor(np.random.default_rng(seed).standard_normal((n, m)) @ root.T)


@pytest.mark.parametrize("kind", ALL)
def test_units_batches_and_dtypes_do_not_matter(kind):
    R, scale = residuals(30, 4), torch.tensor([1e-6, 1.0, 3.0, 1e6], dtype=torch.float64)
    plain = kind()(R)
    assert_close(plain.diagonal(), R.square().mean(0))
    assert_close(kind()(R * scale) / scale / scale[:, None], plain)
    assert_close(kind()(torch.stack([R, R.flip(1)])), torch.stack([plain, plain.flip(0, 1)]))
    assert_close(kind()(R.float().numpy()), plain.float())


@pytest.mark.parametrize("kind", ALL)
def test_gradients_are_right_and_finite_at_the_identity(kind):
    assert torch.autograd.gradcheck(kind(), residuals(12, 3).requires_grad_())
    white = torch.eye(6, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(kind()(white).sum(), white)[0].isfinite().all()


@pytest.mark.parametrize("kind", REGULARISED)
@pytest.mark.parametrize(
    "R", [residuals(10, 30), residuals(20, 20), residuals(20, 2)[:, [0, 0, 1]], residuals(1, 3)]
)
def test_singular_residuals_give_a_well_conditioned_estimate(kind, R):
    sigma = kind()(R)
    scale = sigma.diagonal().rsqrt()
    values = torch.linalg.eigvalsh(sigma * scale * scale[:, None])
    assert_close(sigma, sigma.T)
    assert 0 < values[-1] / values[0] < 300


def test_the_empirical_estimate_is_numpy_s_and_refuses_to_be_singular():
    R = residuals(30, 4)
    assert_close(gi.Empirical()(R - R.mean(0)), torch.tensor(np.cov(R.numpy().T, ddof=0)))
    with pytest.raises(ValueError, match=r"singular.*Shrinkage"):
        gi.Empirical()(R[:3])


@pytest.mark.parametrize("kind", [gi.Shrinkage, gi.CLIME])
def test_regularising_pays_when_m_nears_n(kind):
    truth = torch.tensor(0.7 ** np.abs(np.subtract.outer(range(15), range(15))))

    def loss(estimate):
        inverse = torch.linalg.inv(estimate)
        return (inverse @ truth @ inverse).trace().sqrt() / inverse.trace()

    R = residuals(20, 15)
    assert loss(kind()(R)) < 0.8 * min(loss(gi.Empirical()(R)), loss(torch.eye(15).double()))


def test_clime_equals_its_linear_programs():
    C = torch.corrcoef(residuals(40, 5).T)
    A = C.numpy() + 0.01 * np.eye(5)
    solved = [
        linprog(np.ones(10), np.block([[A, -A], [-A, A]]), np.r_[0.2 + e, 0.2 - e]).x
        for e in np.eye(5)
    ]
    rows = np.array([x[:5] - x[5:] for x in solved])
    expected = np.where(np.abs(rows) <= np.abs(rows.T), rows, rows.T)
    assert (expected == 0).any()
    assert_close(gi.CLIME(0.2, ridge=0.01).precision(C, 40), torch.tensor(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gi.Shrinkage(0), "intensity"),
        (lambda: gi.CLIME(1.0), "lam"),
        (lambda: gi.CLIME(ridge=0), "ridge"),
        (lambda: gi.Shrinkage()([1.0, 2.0]), "residuals must have shape"),
        (lambda: gi.Shrinkage()([[1.0, np.nan]]), "residuals must be finite"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_independent_responses_do_not_hide_a_close_pair():
    # One intensity for all would give the pair a correlation of about 0.55.
    plain = torch.tensor(np.random.default_rng(0).standard_normal((60, 10)))
    close = plain.clone()
    close[:, 1] = plain[:, 0] + 0.05 * plain[:, 1]
    both = gi.Shrinkage()(torch.stack([close, plain]))
    assert_close(both[0].diagonal(), close.square().mean(0))
    assert 0.96 < both[0, 0, 1] / both[0].diagonal()[:2].prod().sqrt() < 0.999
    assert_close(both[1], gi.Shrinkage()(plain))
    assert torch.autograd.gradcheck(gi.Shrinkage(), close.requires_grad_(), fast_mode=True)
