"""The intercepts that `infer` reports, with their standard errors under least squares."""

from dataclasses import replace

import torch

from torchgeo_inv.alternation import Debiasing, Remedy
from torchgeo_inv.alternation.errors import Joint, Separable
from torchgeo_inv.front.data import Dataset
from torchgeo_inv.front.standardize import Standardized
from torchgeo_inv.inference import Analysis, Intercept
from torchgeo_inv.inference.columns import Columns
from torchgeo_inv.inference.errors import Weighted
from torchgeo_inv.inference.scores import standing_in_span
from torchgeo_inv.operators import Kronecker, identity


def single_intercept(whole: Standardized, analysis: Analysis, remedy: Remedy) -> Intercept:
    """That of one response."""
    raw, pilot = whole.raw, analysis.pilot
    assert pilot is not None
    if analysis.scores.method != "least_squares" or raw.design.sharded:
        return Intercept(float(whole.coefficients(pilot.theta.view(raw.design.shape))[1]))
    if raw.design.diagonal:
        # Observed entries are not centred, so their estimates are departures from the mean of y.
        variance = Weighted(whole.average.T, pilot.spread).variance()
        return Intercept(float(whole.average.T @ raw.y), float(variance.sqrt()))
    (columns,), average = Columns.each(whole.problem), whole.average.T
    span, every = columns.span, torch.arange(raw.design.p, device=raw.y.device)
    inverse = span.inverse / columns.length[:, None]
    means = raw.design.rmatvec(average) * whole.units
    # A centred column's mean is rounding error, and does not tie the intercept to its coefficient.
    length = torch.linalg.vector_norm(inverse, dim=1)
    means *= (means.abs() * length > 1e-9 * average.norm()) | (length == 0)
    errors = Weighted(average - span.weights(means @ inverse), pilot.spread)
    known = standing_in_span(columns, every).combine(means, 10).flaw == 0
    # If many intercepts fit equally well, this one goes with the reported estimates.
    theta = (span.coefficients(whole.problem.y) / columns.length).view(raw.design.shape)
    found = remedy(replace(analysis.estimates, value=whole.coefficients(theta)[1], errors=errors))
    return Intercept(float(found.value), float(found.variance().sqrt().where(known, torch.inf)))


def response_intercepts(
    data: Dataset, whole: Standardized, debiasing: Debiasing, analysis: Analysis, remedy: Remedy
) -> Intercept:
    """One for each response: its mean, less the fit at the means of its columns."""
    assert analysis.theta is not None
    design, model = whole.raw.design, debiasing.model
    if analysis.scores.method != "least_squares":
        theta = analysis.theta.view(design.shape)
        return Intercept(data.output(whole.coefficients(theta)[1]))
    if isinstance(design, Kronecker):
        # Each intercept has the same weights on its own response, so m contrasts are not needed.
        rows, errors, Y = debiasing.exact_scores.rows, analysis.estimates.errors, whole.raw.y
        assert rows is not None and isinstance(errors, Separable)
        average, each = whole.average.T[:1], torch.arange(model.m, device=Y.device)
        means = design.left.rmatvec(average) * whole.units[:: model.m]
        weights = means @ rows.weights
        errors = Separable(average - weights, 0 * each, each, errors.noise)
        value = average @ Y.view(model.n, model.m) - weights @ model.Y
        found = remedy(replace(analysis.estimates, value=value[0], errors=errors))
        known = rows.identification.combine(means).flaw == 0
        stderr = found.variance().sqrt().where(known, torch.inf)
        return Intercept(data.output(found.value), data.output(stderr))
    member = identity(model.m, whole.average).repeat(1, model.n)
    means = design.rmatvec(member / model.n).view(model.m, *design.shape)
    # A contrast cannot be empty, as it would be on centred columns.
    fitted = debiasing(means + 1e-150 * ~means.flatten(1).any(1).view(-1, *[1] * len(design.shape)))
    assert fitted.scores.targets.mix is not None
    at_means = fitted.estimates.combine(fitted.scores.targets.mix)
    assert isinstance(at_means.errors, Joint)
    variance = at_means.errors.from_means().variance()
    stderr = variance.sqrt().where(at_means.identification.flaw == 0, torch.inf)
    value = whole.raw.y.view(model.n, model.m).mean(0) - at_means.value
    return Intercept(data.output(value), data.output(stderr))
