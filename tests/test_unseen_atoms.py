"""Intervals on rows that sum to one, which with an intercept cannot show a constant θ."""

import numpy as np
import pytest

import torchgeo_inv as gi

STEPS = np.triu(np.ones((36, 36)))
JUMPS = np.array([2, 1, -1.5]) @ STEPS[[0, 12, 25]]
RANK_ONE = np.outer(np.linspace(1, 2, 6), np.linspace(2, 1, 6))


def draw(theta, decimals=16):
    rng = np.random.default_rng(0)
    X = rng.dirichlet(np.ones(36), 32).round(decimals)
    return X.reshape(-1, *theta.shape), X @ theta.ravel() + 1e-3 * rng.standard_normal(32)


def covered(inf, truth):
    low, high = inf.conf_int()
    return np.asarray(inf.identified).all() and ((low < truth) & (truth < high)).mean() > 0.8


@pytest.mark.parametrize(
    ("norm", "theta", "decimals"),
    [
        (gi.Dictionary(STEPS), JUMPS, 16),
        (gi.Dictionary(STEPS), JUMPS, 4),
        (gi.Nuclear(), RANK_ONE, 16),
    ],
    ids=["steps", "rounded", "nuclear"],
)
def test_only_differences_are_identified(norm, theta, decimals):
    inf = gi.infer(*draw(theta, decimals), norm)
    assert not inf.identified.any()
    assert all("atom" in reason for reason in inf.reasons().values())
    differences = np.diff(np.eye(36), axis=0)
    assert covered(inf.contrast(differences.reshape(-1, *theta.shape)), differences @ theta.ravel())


def test_entries_are_identified_without_the_intercept_or_the_atom():
    assert covered(gi.infer(*draw(JUMPS), gi.Dictionary(STEPS), intercept=False), JUMPS)
    assert gi.infer(*draw(JUMPS - 2), gi.Dictionary(STEPS[1:])).identified.all()


def test_each_design_of_a_batch_has_its_own_unseen_atoms():
    X, y = draw(JUMPS)
    both = np.stack([X, X - X.mean(0)])
    both[:, :, 6], both[:, :, 5] = both[:, :, 5] + both[:, :, 6], 0
    inf = gi.Debias(gi.Dictionary(STEPS))(both, y, coords=[4, 5, 6])
    assert inf.identified.tolist() == [[True, False, True], [False] * 3]
    assert inf.contrast({4: 1, 6: -1}).identified.all()
    assert not inf.contrast({4: 1, 5: -1}).identified.any()


def test_the_unseen_constant_is_in_the_users_units():
    rng = np.random.default_rng(0)
    X = rng.dirichlet(np.repeat(np.geomspace(1, 100, 6), 6), 32).reshape(-1, 6, 6)
    inf = gi.infer(X, (X * RANK_ONE).sum((1, 2)) + 1e-3 * rng.standard_normal(32), gi.Nuclear())
    assert not inf.identified.any()
    assert inf.contrast({0: 1, 35: -1}).identified


def test_each_response_has_its_own_unseen_constant():
    rng = np.random.default_rng(0)
    X, theta = rng.dirichlet(np.ones(12), 11), np.outer(np.linspace(1, 2, 12), [1, 2, 3])
    inf = gi.infer(X, X @ theta + 0.01 * rng.standard_normal((11, 3)), gi.Nuclear())
    assert not inf.identified.any()
    differences = np.kron(np.diff(np.eye(12), axis=0), np.eye(3))
    assert covered(inf.contrast(differences.reshape(-1, 12, 3)), differences @ theta.ravel())
    assert not inf.contrast({0: 1, 1: -1}).identified
