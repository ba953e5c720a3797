"""The two programs, their certificates, and the way to them from a user's data."""

from torchgeo_inv.programs.problem import Problem
from torchgeo_inv.programs.program import (
    FAINT,
    Certificate,
    DantzigProgram,
    PenalizedProgram,
    Point,
    Program,
    Proved,
    below_top,
    joined,
    program_named,
    proof,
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
    "Proved",
    "Solution",
    "below_top",
    "joined",
    "program_named",
    "proof",
    "require_solution",
]
