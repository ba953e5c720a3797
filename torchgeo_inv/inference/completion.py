"""Entrywise intervals for a low-rank matrix of which some entries are observed.

An unobserved entry has no score. The estimate is instead a fit of rank r without shrinkage.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchgeo_inv.devices import median
from torchgeo_inv.inference.estimates import Estimates
from torchgeo_inv.inference.identity import Flaw, Identification
from torchgeo_inv.inference.linkage import exact_leverage
from torchgeo_inv.inference.lowrank import Factors, Sample
from torchgeo_inv.inference.pilot import noise_floor
from torchgeo_inv.inference.progress import tracked
from torchgeo_inv.inference.tangent import Tangent
from torchgeo_inv.inference.units import fit_in_units
from torchgeo_inv.norms.base import or_one
from torchgeo_inv.operators import Entries

_PROMPT = 12
"""Where so few sweeps do, a row and a column say all about their entry, to within 1% or so."""
_FIRM = 70
"""A link that takes more sweeps is so weak that least squares' ridge biases what crosses it."""


def complete(
    design: Entries, y: Tensor, index: Tensor, limits: Tensor | None, robust: bool, progress: bool
) -> tuple[Estimates, Tensor]:
    """The estimates of the entries `index`, and the ranks, which are at most `limits`."""
    batch = y.shape[:-1]
    given = [None] * batch.numel() if limits is None else limits.flatten().tolist()
    rows, cols, values = (
        v.expand_as(y).reshape(-1, design.n) for v in (design.rows, design.cols, y)
    )
    designs = [Entries(*pair, design.shape) for pair in zip(rows, cols, strict=True)]
    results = [
        fit_in_units(designs[i], values[i], given[i], robust)
        for i in tracked(range(len(given)), "fits", progress)
    ]
    found = [item for item, _, _ in results]
    fits = [item.factors for item in found]
    most = max(1, *(fit.rank for fit in fits))

    def stack(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts).view(batch + parts[0].shape)

    def padded(factors: list[Tensor]) -> Tensor:
        return stack([torch.nn.functional.pad(f, (0, most - f.shape[1])) for f in factors])

    units = stack([levels.flatten() for _, levels, _ in results])
    y = y / design.matvec(units)
    matrix, used = stack([item.matrix for item in found]), stack([fit.sample.used for fit in fits])
    left = padded([torch.linalg.qr(fit.left).Q for fit in fits])
    right = padded([fit.right for fit in fits])
    core = left.mT @ stack([fit.matrix for fit in fits]) @ right
    dof = y.new_tensor([fit.sample.dof for fit in fits]).view(batch)
    residual, floor = stack([item.residual for item in found]), noise_floor(y)
    sigma = stack([item.spectrum.sigma for item in found])
    spread = sigma[..., None]
    every = torch.arange(design.p, device=y.device)
    unit = Tangent(design, left, right, core, used, torch.ones_like(spread), every)
    local, slow = unit.variance(), unit.loose(_PROMPT).any(-1)
    parts = zip(fits, local.view(-1, design.p), slow.flatten().tolist(), strict=True)
    leverage = stack([_leverage(fit, own) if thin else own for fit, own, thin in parts])
    if robust:
        # Between HC2, which covers too rarely on a row's few residuals, and HC3, too often.
        spread = residual.abs() / (1 - design.matvec(leverage)).clamp(min=0.1) ** 0.75
        spread = spread.maximum(floor[..., None])
    flaw = stack([_flaws(fit) for fit in fits]).flatten(-2)
    known, flaw = flaw == 0, flaw[..., index]
    # A missing factor is an error in every entry, however small its leverage.
    unseen = stack([remainder for _, _, remainder in results])[..., None]
    unseen = unseen * median(leverage.where(known, torch.nan)).nan_to_num()
    believed = stack([item.variance.flatten() for item in found]) / or_one(
        sigma[..., None].square()
    )
    doubt = (believed / or_one(leverage)).clamp(min=1)
    # An observed entry's interval need be no wider than one that holds its observations' own.
    counts = design.adjoint(torch.ones_like(y)).flatten(-2)
    away = (matrix.flatten(-2) - design.adjoint(y).flatten(-2) / or_one(counts)).abs()
    enough = (or_one(counts).rsqrt() + away / or_one(2 * sigma[..., None])).square()
    unseen = unseen.minimum((enough - doubt * leverage).relu()).where(counts > 0, unseen)
    widening = (doubt + unseen / or_one(leverage)).sqrt()
    errors = replace(unit, spread=spread, index=index, linkage=leverage / or_one(local))
    errors = replace(errors, widening=widening, doubt=doubt.sqrt(), unseen=unseen, units=units)
    if slow.any():
        loose, patient = errors.loose(_FIRM), believed.any(-1, True)
        if (loose & patient).any():
            loose = errors.loose().where(patient, loose)
        flaw = flaw.where(flaw > 0, loose * Flaw.LOOSE)
    identification = Identification(flaw, torch.zeros_like(flaw))
    estimates = Estimates(
        (matrix.flatten(-2) * units)[..., index], errors, identification, sigma, dof
    )
    return estimates, index.new_tensor([fit.rank for fit in fits]).view(batch)


def _leverage(fit: Factors, local: Tensor) -> Tensor:
    exact = exact_leverage(fit.sample.counts, torch.linalg.qr(fit.left).Q, fit.right)
    return local if exact is None else exact.flatten()


def _flaws(fit: Factors) -> Tensor:
    seen = fit.sample.counts > 0
    known = seen.any(1)[:, None] & seen.any(0)
    flaw = (_unlinked(fit.sample) * Flaw.UNLINKED).where(known, Flaw.UNOBSERVED)
    return flaw if fit.rank else torch.full_like(flaw, Flaw.NO_SIGNAL)


def _unlinked(sample: Sample) -> Tensor:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    height, width = sample.counts.shape
    rows, cols = sample.counts.nonzero().T.cpu().numpy()
    graph = coo_array((rows * 0 + 1, (rows, cols + height)), shape=(height + width,) * 2)
    part = torch.from_numpy(connected_components(graph, directed=False)[1]).to(sample.counts.device)
    return part[:height, None] != part[height:]
