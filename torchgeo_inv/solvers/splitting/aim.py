"""How far beyond its tolerance a solve goes, so that it ends on the right face.

Where the ball has flat faces, a certified point can still be sliding along one of them. Its
Jacobian is then singular, and its gradient can be a million times too large.
"""

import torch
from torch import Tensor

from torchgeo_inv.norms import Blocks, Norm
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.splitting.jacobian import Restricted
from torchgeo_inv.solvers.splitting.resolvent import curvature, eigenvalues, spectrum_is_known

_LOOSEST = 1e-4
"""A looser solve serves a search, and goes no further than it is asked."""
_EXACT = 1e-10
_GROUPED = 1e-7
"""Groups have flat faces only between one another, and their batches are dear to finish."""
_MARGIN = 1e-3
"""G's top direction sets the certificate's units. A typical one is to be right to this share."""


def aims(program: Program, tol: float, x: Tensor) -> Tensor:
    """The error that each item tries to reach from its state `x` once it has met `tol`, `(b,)`."""
    aim = torch.full_like(program.lam, tol)
    if tol > _LOOSEST or program.gram.eps > _EXACT or not program.norm.flat_faces:
        return aim
    if spectrum_is_known(program):
        share = curvature(program)[:, 0] / eigenvalues(program).amax(-1)
        aim = aim.fmin((_MARGIN * share).clamp(min=_EXACT))
    if type(program.norm).prox_jacobian is Norm.prox_jacobian:
        return aim
    # That is a step or two of Newton's method.
    finest = _GROUPED if isinstance(program.norm, Blocks) else _EXACT
    return aim.clamp(max=finest).where(Restricted.takes(x, 0), aim)
