"""A quick part of `scripts/sweep`, and a check that its judge can fail."""

import pytest

from benchmarks import sweep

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
