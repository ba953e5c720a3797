"""The two programs, their certificates, and the way to them from a user's data."""

from torchgeo_inv.programs.problem import Problem
from torchgeo_inv.programs.program import (
    FAINT,
    Certificate,
    DantzigProgram,
    PenalizedProgram,
    Point,
    Program,
    below_top,
    program_named,
)
from torchgeo_inv.programs.solution import ConvergenceError, Path, Solution, require_solution

__all__ = [
    "FAINT",
    "Certificate",
    "ConvergenceError",
    "DantzigProgram",
    "Path",
    "PenalizedProgram",
    "Point",
    "Problem",
    "Program",
    "Solution",
    "below_top",
    "program_named",
    "require_solution",
]
