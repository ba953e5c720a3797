"""The joint test of several quantities."""

import torch
from torch import Tensor

from torchgeo_inv.inference.errors import Weighted
from torchgeo_inv.inference.estimates import Estimates
from torchgeo_inv.inference.student import on_host
from torchgeo_inv.norms.base import root
from torchgeo_inv.operators import apply


def wald_test(estimates: Estimates, null: Tensor | float) -> tuple[Tensor, int, Tensor]:
    """For combined `estimates`: the statistic, how many are independent, and the p-value.

    The scores' covariance is that of the noise they pick up. The pilot's error in one tested
    quantity also reaches the others, through the same chance overlaps, and so would count twice.
    Between neighbours it also passes by design, since a score keeps a little of its plain column.
    The null tells that error, and it is taken out: as for an F test, what is then tested is the
    regression on the scores of the residual under the null.
    """
    from scipy.special import fdtrc

    errors, correction, mix = estimates.errors, estimates.correction, estimates.mix
    assert isinstance(errors, Weighted) and mix is not None
    rank = int(torch.linalg.matrix_rank(torch.nn.functional.normalize(mix[:, mix.any(0)])))
    departure = estimates.value - null
    covariance = errors.covariance(departure)
    if correction is not None:
        covariance = covariance + correction.covariance(errors.variance(), estimates.dof, mix)
    for doubt in estimates.doubts:
        covariance = covariance + doubt[..., None] * doubt[..., None, :]
    unit = root(covariance.diagonal(dim1=-2, dim2=-1)).clamp(min=1e-150)
    correlation = covariance / unit[..., None] / unit[..., None, :]
    inverse = torch.linalg.pinv(correlation, rtol=1e-12, hermitian=True)
    if ((correlation * inverse).sum((-2, -1)) < rank - 0.5).any():
        raise ValueError(f"the data do not determine these {rank} quantities jointly")
    z = departure / unit
    if ((apply(correlation @ inverse, z) - z).norm(dim=-1) > 1e-4 * z.norm(dim=-1)).any():
        raise ValueError("null contradicts itself: it breaks a relation among the contrasts")

    def size(values: Tensor) -> Tensor:
        return (values / unit * apply(inverse, values / unit)).sum(-1)

    if correction is None:
        statistic = size(departure)
    else:
        step, crosstalk = correction.step, correction.crosstalk(errors.scores, mix)
        leaked = apply(crosstalk, departure - step) * correction.adjusted
        # The noise's level leaves out what the scores explain of the residual, as a regression's
        # does. A single interval keeps it in, so one quantity's share stays.
        explained = size(step) * (rank - 1) / rank
        gain = (errors.n - rank + 1) / (errors.n - explained).clamp(min=1)
        statistic = size(departure + leaked) * gain.clamp(min=1)
    scale, dof = errors.reference(estimates.dof, rank)
    return statistic, rank, on_host(fdtrc, unit.new_tensor(rank), dof, scale * statistic / rank)
