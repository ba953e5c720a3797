"""The columns that a score must be free of, which whitening hides from the scores' own search."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchgeo_inv.alternation.responses import Responses
from torchgeo_inv.inference.factors import Levels, coded, find_levels, united
from torchgeo_inv.operators import WORKSPACE


@torch.no_grad()
def relatives(model: Responses, batch: torch.Size, index: Tensor) -> list[Levels]:
    """The factors of the columns `index`, for each item of `batch`, to which X broadcasts."""
    design = model.problem.design
    designs = design.dense(model.Y).reshape(-1, model.n, model.m, design.p)
    found = [_relatives(X, model.owner, index) for X in designs]
    places = torch.arange(len(found), device="cpu").view(design.batch_shape).expand(batch)
    return [found[place] for place in places.flatten().tolist()]


def _relatives(X: Tensor, owner: Tensor | None, index: Tensor) -> Levels:
    """Those in one design, `(n, m, p)`. Namesakes and their levels count as others."""
    n, m, p = X.shape
    # Each response is centred apart, so a dummy has its own two values in each, or only one.
    codes = coded(X.permute(2, 1, 0).reshape(-1, n))
    codes = (codes * (codes != 1).any(1, True)).view(p, m, n).mT
    namesakes = _namesakes(X, index)
    if owner is None:
        levels = _levels(codes, index)
        kin = torch.cat([levels.others, namesakes], 1)
    else:
        wanted = torch.cat([index, namesakes[namesakes >= 0]]).unique()
        levels = _by_response(codes, owner, wanted)
        theirs = levels.others[namesakes].where(namesakes[:, :, None] >= 0, -1).flatten(1)
        kin = torch.cat([levels.others[index], namesakes, theirs], 1)
        levels = levels._replace(stray=levels.stray[index])
    lacking = levels.lacking.expand(-1, m).flatten()
    return Levels(united(kin.masked_fill(kin == index[:, None], -1)), levels.stray, lacking)


def _levels(codes: Tensor, index: Tensor) -> Levels:
    """From `(p, n, m)`, in which a constant column is 0. `lacking` is `(n, m)`."""
    flat = codes.flatten(1)
    levels = find_levels(flat.where((flat > 0).any(1, True), 1), index)
    return levels._replace(lacking=levels.lacking.view(codes.shape[1:]))


def _by_response(codes: Tensor, owner: Tensor, wanted: Tensor) -> Levels:
    """The same for all p columns, if each has one `owner`. Only the `wanted` ones are filled in."""
    p, n, m = codes.shape
    found = []
    for k in range(m):
        columns, targets = (owner == k).nonzero()[:, 0], wanted[owner[wanted] == k]
        first = columns[0]
        found.append((targets, first, _levels(codes[columns, :, k : k + 1], targets - first)))
    others = owner.new_full((p, max(own.others.shape[1] for *_, own in found)), -1)
    stray, lacking = torch.zeros_like(owner), owner.new_zeros((n, 1), dtype=torch.bool)
    for targets, first, own in found:
        others[targets, : own.others.shape[1]] = (own.others + first).where(own.others >= 0, -1)
        stray[targets], lacking = own.stray, lacking | own.lacking
    return Levels(others, stray, lacking)


def _namesakes(X: Tensor, index: Tensor) -> Tensor:
    """For each column of `index`, those that are the same regressor in other responses, or nearly.

    Whitening ties each of them to it only loosely, but a signal that they share adds up.
    """
    n, m, p = X.shape
    stacked = normalize(X.flatten(0, 1), dim=0)
    by_sample = normalize(stacked.unflatten(0, (n, m)).sum(1), dim=0)
    chance, found = -math.expm1(-2 * math.log(20 * p) / n), []
    for part in index.split(max(1, WORKSPACE // p)):
        alike, whole = ((A[:, part].T @ A).square() for A in (by_sample, stacked))
        top = (alike - whole).topk(min(m - 1, p))
        found.append(top.indices.where(top.values > chance, -1))
    return torch.cat(found)
