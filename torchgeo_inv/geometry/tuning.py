"""The paper's rule (20) for λ."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeo_inv.calibration import Calibrated, noise_level
from torchgeo_inv.geometry.designs import GaussianDesign, read_design
from torchgeo_inv.geometry.quantity import Quantity, deviation, number, share
from torchgeo_inv.geometry.sampling import mean_length
from torchgeo_inv.geometry.spectrum import column_lengths, largest_singular_value
from torchgeo_inv.geometry.widths import rows_left
from torchgeo_inv.norms import L1, Blocks, KSupport, LInf, Norm, Nuclear, Parts, Spectral
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.norms.permutations import CentredPermutations
from torchgeo_inv.operators import WORKSPACE, Design, Gram
from torchgeo_inv.programs import Problem
from torchgeo_inv.randomness import gaussian

_STARTS = 16
_STEPS = 30


@dataclass(frozen=True)
class WidthRule(Calibrated):
    """Rule (20) as a layer's λ: an upper bound on the quantile that `gi.Calibrated` simulates.

    λ = σ(w(XA) + δ·sup‖Xa‖/√n)/√n over the atoms a, with 1 − exp(−δ²/2) = `quantile`. The paper's
    δ = √log p is the quantile 1 − 1/√p.

    Args:
        sigma: The standard deviation of one noise term. By default it is estimated.
        quantile: The least chance that the true θ meets the Dantzig constraint.
        draws: The number of noise vectors that estimate w(XA).
        seed: Their seed.

    Example:
        >>> layer = gi.Dantzig(gi.L1(), gi.geometry.WidthRule(sigma=0.5))
        >>> round(float(layer.solve(torch.eye(100) * 10, torch.zeros(100)).lam), 2)
        0.29
    """

    quantile: float = 0.99

    def __post_init__(self) -> None:
        share(self.quantile, "quantile")
        super().__post_init__()

    def level(self, problem: Problem) -> Tensor:
        return self._level(problem, _known_longest_image(problem))

    def _level(self, problem: Problem, known: Tensor | None) -> Tensor:
        # The mean of the draws is as concentrated as the noise, over √draws: δ covers both errors.
        delta = deviation(self.quantile) * math.sqrt(1 + 1 / self.draws)
        loudest = 1.0 if problem.colour is None else torch.linalg.svdvals(problem.colour)[..., 0]
        width = noise_level(problem, None, self.draws, self.seed, problem.colour)
        longest = _search(problem) if known is None else known
        return width + delta * loudest * longest / problem.design.n


@torch.no_grad()
def tuning_rule(
    norm: Norm,
    X: Design | GaussianDesign,
    sigma: float,
    *,
    probability: float = 0.99,
    responses: int | None = None,
    seed: int = 0,
) -> Quantity:
    """The λ of rule (20): a bound on R°(Xᵀε/n) under Gaussian noise. `WidthRule` has the formula.

    For a norm of your own, sup‖Xa‖ is found by a local search, so the result is an estimate.

    Args:
        norm: Any norm.
        X: One design `(n, *shape)`, an operator, or a `GaussianDesign`.
        sigma: The standard deviation of one noise term.
        probability: The least chance that the bound holds.
        responses: For a `gi.SharedDesign`, their number.
        seed: Of the draws that estimate w(XA).

    Example:
        >>> X = gi.geometry.GaussianDesign(n=400, shape=1000)
        >>> round(float(gi.geometry.tuning_rule(gi.L1(), X, sigma=1.0)), 1)
        0.4
    """
    problem, chance = read_design(norm, X, None, responses), share(probability, "probability")
    scale = number(sigma, "sigma")
    if isinstance(X, GaussianDesign):
        # Xᵀε is ‖ε‖ times a standard normal vector. Each of the two takes half of the risk.
        chance = (1 + chance) / 2
        scale *= (mean_length(rows_left(problem, X)) + deviation(chance)) * problem.design.n / X.n
    known = _known_longest_image(problem)
    value = scale * float(WidthRule(quantile=chance, seed=seed)._level(problem, known))
    if known is None:
        return Quantity(value, "estimate", "rule (20), with a search for the longest atom")
    return Quantity(value, "upper bound", "rule (20)", probability=probability)


def _known_longest_image(problem: Problem) -> Tensor | None:
    """sup‖Xa‖ for each design, or where that is intractable, ‖X‖ times the atoms' length."""
    simple, design, like = problem.lift.norm, problem.reduced, problem.y
    if type(simple) in (L1, KSupport):
        bound = simple.dual(column_lengths(design, like).unflatten(-1, design.shape))
        return bound if type(simple) is L1 else bound.minimum(largest_singular_value(design, like))
    if type(simple) is Blocks:
        return _longest_block(problem, simple)
    if type(simple) is Parts:
        sparse = column_lengths(problem.design, like).amax(-1) / simple.gamma.to(like)
        return sparse.maximum(largest_singular_value(problem.design, like))
    squares = {
        Nuclear: 1,
        LInf: design.p,
        Spectral: min(design.shape),
        CentredPermutations: design.shape[0] - 1,
    }.get(type(simple))
    return None if squares is None else math.sqrt(squares) * largest_singular_value(design, like)


def _longest_block(problem: Problem, norm: Blocks) -> Tensor:
    design, like = problem.reduced, problem.y
    labels, weights = norm.labels.to(like.device), norm.weights.to(like)
    if design.diagonal:
        return (column_lengths(design, like) / weights[labels]).amax(-1)
    batch, counts, order = design.batch_shape, labels.bincount(), labels.argsort(stable=True)
    longest = []
    for size in counts.unique().tolist():
        members = order[counts[labels[order]] == size].view(-1, size)
        for part in members.split(max(1, WORKSPACE // (batch.numel() * size * design.n))):
            columns = Gram(design, batch).columns(part.flatten().expand(batch.numel(), -1))
            top = torch.linalg.svdvals(columns.unflatten(1, part.shape))[..., 0]
            longest.append(top / weights[labels[part[:, 0]]])
    return torch.cat(longest, 1).amax(1).reshape(batch)


def _search(problem: Problem) -> Tensor:
    """sup‖Xa‖ is the largest R°(Xᵀu) over unit vectors u. This is the power method for it."""
    design, dual = problem.reduced, problem.lift.norm.dual
    u = gaussian((_STARTS, *[1] * len(design.batch_shape), design.n), problem.y)
    for _ in range(_STEPS):
        with torch.inference_mode(False), torch.enable_grad():
            v = design.adjoint(u).detach().clone().requires_grad_()
            (atoms,) = torch.autograd.grad(dual(v).sum(), v)
        image = design(atoms).detach()
        u = image / or_one(image.norm(dim=-1, keepdim=True))
    return dual(design.adjoint(u)).amax(0)
