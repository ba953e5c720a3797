"""The gauge of the centred Birkhoff polytope, to which `Birkhoff` reduces."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.base import ConicForm, Norm

_TIE = 1e-5


class CentredPermutations(Norm):
    """The gauge of the atoms P − 11ᵀ/m: R(w) = −m·min w, on matrices whose lines sum to zero.

    Its projection has no closed form, so only interior-point methods solve with it.
    """

    ndim = 2
    conic_only = True

    def forward(self, theta: Tensor) -> Tensor:
        return -theta.shape[-1] * centred(theta).amin((-2, -1))

    def dual(self, v: Tensor) -> Tensor:
        v = centred(v)
        return (v * best_permutation(v)).sum((-2, -1))

    def project(self, v: Tensor, radius: Tensor) -> Tensor:
        raise TypeError("gi.Birkhoff is solved by gi.InteriorPoint or gi.Conic: leave solver out")

    def conic(self, shape: torch.Size) -> ConicForm:
        import cvxpy as cp

        m = shape[0]

        def value(x: Any, w: Any) -> tuple[Any, list[Any]]:
            matrix, depth = x.reshape((m, m), order="C"), cp.Variable()
            sums = [matrix.sum(axis=0) == 0, matrix.sum(axis=1)[1:] == 0]
            return w[0] * m * depth, [x + depth >= 0, *sums]

        def ball(v: Any, w: Any) -> list[Any]:
            # The dual of the assignment problem; one price is fixed, since a shift changes nothing.
            rows, cols = cp.Variable((m, 1)), cp.Variable((1, m))
            prices = rows @ np.ones((1, m)) + np.ones((m, 1)) @ cols
            total = cp.sum(rows) + cp.sum(cols) - cp.sum(v) / m
            return [v.reshape((m, m), order="C") <= prices, rows[0, 0] == 0, total <= w[0]]

        return ConicForm((), torch.ones(1, device="cpu"), value, ball)

    def face(self, theta: Tensor) -> Map:
        projector = _face_projector(theta.detach())
        return lambda v: torch.einsum("...i,...ij->...j", v.flatten(-2), projector).unflatten(
            -1, v.shape[-2:]
        )

    def dimension(self, theta: Tensor) -> Tensor:
        return _face_projector(theta).diagonal(dim1=-2, dim2=-1).sum(-1).round()


def _face_projector(theta: Tensor) -> Tensor:
    """On the matrices whose lines sum to zero, and whose entries are equal where θ is least."""
    flat, m = theta.flatten(-2), theta.shape[-1]
    floor = (flat <= (1 - _TIE) * flat.amin(-1, keepdim=True)).to(theta.dtype)
    eye = torch.eye(m * m, dtype=theta.dtype, device=theta.device)
    unequal = floor.diag_embed() - floor[..., :, None] * (floor / floor.sum(-1, True))[..., None, :]
    values, vectors = torch.linalg.eigh(unequal + eye - centred(eye.view(-1, m, m)).flatten(1))
    return vectors * (values < 1e-9)[..., None, :] @ vectors.mT


def centred(matrix: Tensor) -> Tensor:
    """`matrix` less its row and column means."""
    matrix = matrix - matrix.mean(-1, keepdim=True)
    return matrix - matrix.mean(-2, keepdim=True)


def best_permutation(scores: Tensor) -> Tensor:
    """The permutation matrices P with the largest ⟨P, scores⟩."""
    from scipy.optimize import linear_sum_assignment

    m = scores.shape[-1]
    matrices = scores.detach().reshape(-1, m, m).double().nan_to_num(0, 0, 0).cpu().numpy()
    chosen = np.array([linear_sum_assignment(s, maximize=True)[1] for s in matrices], dtype=int)
    return torch.from_numpy(np.eye(m)[chosen]).to(scores).reshape(scores.shape)
