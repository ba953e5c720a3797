"""Which solver takes the loose fits of a search under `LInf`."""

import pytest
import torch

import torchgeo_inv as gi
from torchgeo_inv.programs import PenalizedProgram, Problem
from torchgeo_inv.solvers import default_solver


@pytest.mark.parametrize(
    ("p", "width", "solver"),
    [(36, 0.1, gi.InteriorPoint), (150, 0.1, gi.Splitting), (150, 2.0, gi.InteriorPoint)],
)
def test_splitting_takes_only_large_designs_that_are_not_smooth(p, width, solver):
    places = torch.arange(p, dtype=torch.float64)
    blur = (-0.5 * ((places[:, None] - places) / width) ** 2).exp()
    X = torch.randn(4 * p // 5, p, generator=torch.Generator().manual_seed(0)).double() @ blur
    problem = Problem.checked(gi.LInf(), X, X @ places.cos().sign())
    program = problem.program(PenalizedProgram, problem.lam_max() / 100)
    program.gram.eigen(program.b)
    assert isinstance(default_solver(program, 1e-3), solver)
