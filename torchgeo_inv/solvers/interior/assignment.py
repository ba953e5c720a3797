"""The programs of the permutations' gauge in inequality form, and their Newton systems.

    Dantzig:    min s  subject to  −θ ≤ s,  (b − Gθ)ᵢⱼ ≤ rᵢ + cⱼ,  Σr + Σc ≤ λ
    Penalized:  min ½θᵀGθ − bᵀθ + λms  subject to  −θ ≤ s

r and c are the prices of the assignment problem that is R°; c₁ = 0, since a shift changes nothing.
The lines of θ must sum to zero, so G, b and the constraints see only its centred part.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgeo_inv.implicit import Map
from torchgeo_inv.norms.permutations import centred
from torchgeo_inv.operators import identity, lower_products
from torchgeo_inv.programs import Program
from torchgeo_inv.solvers.interior.form import Form


class Assignment(Form):
    """x is (θ, s) or (θ, s, r, c)."""

    def __init__(self, program: Program) -> None:
        self.m = self.height = m = program.shape[0]
        super().__init__(program)
        eye, self.h = identity(m, self.b), torch.zeros_like(self.b)
        self.lines = torch.cat([eye.repeat_interleave(m, 1), eye[1:].repeat(1, m)])
        self.rest = torch.linalg.qr(self.lines.T)[0]
        self.first_price = torch.ones_like(self.h)
        if self.linear:
            self.q = pad(self.q, (0, 2 * m - 1))
            self.h = torch.cat([self.h, -self.b, self.lam], 1)
            self.first_price = pad(self.first_price.repeat(1, 2), (0, 1), value=m)

    @cached_property
    def cover(self) -> Tensor:
        """What each unknown adds to each of the residual's constraints."""
        lines = pad(self.lines, (0, 0, 1, 0)).expand(len(self.gram), -1, -1)
        return torch.cat([self.gram, lines], 1)

    def _centred(self, v: Tensor) -> Tensor:
        return centred(v.unflatten(-1, (self.m, self.m))).flatten(-2)

    def on_residual(self, y: Tensor) -> Tensor:
        return self._centred(y[:, self.p : -1])

    def apply(self, x: Tensor) -> Tensor:
        theta, s, prices = x.tensor_split([self.p, self.p + 1], 1)
        floor = -self._centred(theta) - s
        if not self.linear:
            return floor
        covered = self.times_gram(theta) + prices @ self.lines
        return torch.cat([floor, -covered, prices.sum(1, keepdim=True)], 1)

    def adjoint(self, y: Tensor) -> Tensor:
        floor, covered, budget = y.tensor_split([self.p, 2 * self.p], 1)
        theta, s = -self._centred(floor), -floor.sum(1, keepdim=True)
        if not self.linear:
            return torch.cat([theta, s], 1)
        return torch.cat([theta - self.times_gram(covered), s, budget - covered @ self.lines.T], 1)

    def factorise(self, weight: Tensor, ridge: Tensor | float = 0.0) -> Map:
        p, dtype = self.p, torch.float32 if self.rough else weight.dtype
        floor, covered, budget = weight.to(dtype).tensor_split([p, 2 * p], 1)
        if self.linear:
            rows = self.cover.to(dtype) * covered.sqrt()[:, None]
            matrix = rows.new_zeros((*rows.shape[:2], rows.shape[1])).mT
            lower_products(rows, matrix)
            matrix[:, p + 1 :, p + 1 :] += budget[:, :, None]
        else:
            matrix = pad(self.gram.to(dtype).expand(len(weight), -1, -1), (0, 1, 0, 1)).mT
        # The floor gives (I − QQᵀ)D(I − QQᵀ), where Q spans what centring removes. A multiple of
        # QQᵀ keeps that part of θ still.
        rest = self.rest.to(dtype).expand(len(weight), -1, -1)
        side = floor[:, :, None] * rest
        inner = rest @ (rest.mT @ side) + rest * floor.mean(1)[:, None, None]
        matrix[:, :p, :p].baddbmm_(
            torch.cat([inner - side, rest], 2), torch.cat([rest, -side], 2).mT
        )
        matrix[:, p, :p], matrix[:, p, p] = self._centred(floor), floor.sum(1)
        matrix.diagonal(dim1=1, dim2=2)[:, :p] += floor + ridge
        return self._cholesky(matrix) or self.factorise(weight, ridge)
