"""A quick part of `scripts/sweep`, and a check that its judge can fail."""

import pytest
import torch
from problems import sparse_problem

import torchgeo_inv as gi
from benchmarks import sweep, sweep_large
from torchgeo_inv.programs import DantzigProgram, Problem
from torchgeo_inv.solvers.splitting.resolvent import curvature

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate", "ignore:invalid value")


@pytest.mark.parametrize("seed", range(121))
def test_a_random_problem_is_solved(seed):
    assert sweep.judge(sweep.draw(seed))[0] == "solved"


@pytest.mark.parametrize("factor", [0.97, 1.03])
def test_the_judge_sees_a_small_error(factor, monkeypatch):
    check = sweep._check
    monkeypatch.setattr(
        sweep, "_check", lambda trial, theta, top: check(trial, factor * theta, top)
    )
    trials = [sweep.draw(seed) for seed in range(40)]
    outcomes = [sweep.judge(t)[0] for t in trials if 0 < t.share < 1 and len(t.y) > 3 and t.y.any()]
    assert outcomes.count("wrong") >= 0.7 * len(outcomes) > 10


@pytest.mark.parametrize("seed", range(len(sweep_large.NORMS)))
def test_the_large_tiers_judge_passes_an_answer_and_sees_a_small_error(seed):
    trial = sweep_large.draw(seed, sides=(6,))
    assert sweep_large.judge(trial)[0] == "solved"
    theta, w, mu = sweep_large.points(sweep_large.solve(trial)[0])[0]
    for factor in (0.97, 1.03):
        moved = trial.gauge.center + factor * (theta - trial.gauge.center)
        assert sweep_large.error(trial, trial.lams[0], moved, factor * w, mu) > 200 * trial.tol


def test_a_permutation_with_one_column_ten_thousand_times_the_others():
    trial = sweep_large.draw(395)
    assert (trial.name, trial.layer, trial.outlier) == ("permutation", gi.Dantzig, 1e4)
    assert sweep_large.judge(trial)[0] == "solved"


def test_a_large_column_does_not_set_a_matrix_free_designs_typical_eigenvalue():
    X = sparse_problem(900, 300)[0]
    X[:, 0] *= 1e4
    design = gi.LinearMap(lambda v: v @ X.T, lambda r: r @ X, 900, 300)
    program = Problem.checked(gi.L1(), design, X[:, 1]).program(DantzigProgram, X.new_ones(()))
    median = torch.linalg.eigvalsh(X.T @ X / 900).median()
    assert 0.5 < curvature(program) / median < 2
