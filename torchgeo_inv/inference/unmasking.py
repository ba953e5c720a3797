"""A guess at the support where many coefficients of one size hide one another from the Lasso.

It is vector approximate message passing (Rangan, Schniter and Fletcher 2019). The prior is a spike
at zero and a normal law about each of ±μ, and is fitted along with the noise. That finds such a
support in about ten steps, often beyond the Lasso's limit of recovery, and soon stalls on noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchgeo_inv.devices import semidefinite_eigh
from torchgeo_inv.implicit import unrecorded
from torchgeo_inv.operators import inner_products
from torchgeo_inv.operators.dense import multiply

_STEPS, _PATIENCE, _FALL = 50, 6, 0.99
"""An item stops once its error's variance has failed to fall to this share so often in a row."""
_DAMPING = 0.8
_FILL, _FULLEST = 0.42, 0.9
"""The prior's non-zeros as a share of the rows: at the start, and at most."""
_ALIKE, _NOISE = 0.7, 1e-3
"""At the start: the share that μ² has in a non-zero's square, and the noise in y's."""
_CLEAR = 1e-3
"""With an error of this share of μ², the support is beyond doubt."""


class _Prior(NamedTuple):
    """The `share` of non-zeros, and the `size` μ and variance, `spread`, of each; all `(b, 1)`."""

    share: Tensor
    size: Tensor
    spread: Tensor

    def posterior(self, seen: Tensor, error: Tensor) -> tuple[Tensor, Tensor, Tensor, _Prior]:
        """Given θ as `seen` with the variance `error`: its chance of being non-zero, and its mean.

        With them come its mean variance over `error`, and the prior that fits it.
        """
        total, height = self.spread + error, seen.abs()
        pull, kept = height * (self.size / total), self.spread / total
        side = pull.tanh()
        odds = (
            self.share.logit() + (error / total).log() / 2 - self.size.square() / (2 * total)
        ).addcmul(height.square(), kept / (2 * error))
        chance = odds.add_(pull).sub_(side.log1p()).sigmoid_()
        own, lent = height.mul_(kept), self.size * (1 - kept)
        along = own.addcmul(lent, side)
        mean, share = chance * along, chance.mean(1, True)
        size = (chance * lent.addcmul(own, side)).mean(1, True) / share
        square = (chance * (own * (along + lent * side))).mean(1, True) / share
        square += lent.square() + kept * error
        slope = (share * square - mean.square().mean(1, True)) / error
        fitted = _Prior(share, size, (square - size.square()).clamp(min=0))
        return chance, mean.copysign_(seen), slope.clamp_(1e-3, 0.95), fitted


def likely(unit: Tensor, gram: Tensor, y: Tensor) -> Tensor:
    """The coefficients of the columns that more likely have one than not, `(b, p)`.

    The columns `unit` are `(p, n)` or each response's own, `(b, p, n)`, and y is `(b, n)`.
    `gram` is that of `Columns`.
    """
    with unrecorded():
        return _passed(unit, gram, y)


def _passed(unit: Tensor, gram: Tensor, y: Tensor) -> Tensor:
    p, n = unit.shape[-2:]
    values, vectors = semidefinite_eigh(gram if n <= p else inner_products(unit.mT))
    spanned = values > 1e-10 * values.amax(-1, True)
    turned, y = unit @ vectors, multiply(y, vectors)
    rank, mean_value = spanned.sum(-1, True), values.sum(-1, True) / n
    # θ's error starts as θ itself, whose variance this is.
    doubt = y.square().mean(1, True) / mean_value
    share, noise = _FILL / p * rank.to(y).expand_as(doubt), _NOISE * mean_value * doubt
    prior = _Prior(share, (_ALIKE * doubt / share).sqrt(), (1 - _ALIKE) * doubt / share)
    guess = found = y.new_zeros(len(y), p)
    last, idle = torch.full_like(doubt, torch.inf), torch.zeros_like(doubt)
    for _ in range(_STEPS):
        misfit = y - multiply(guess, turned)
        weight = spanned / noise.addcmul(values, doubt)
        excess = (misfit * weight).square_()
        doubt = doubt * (excess * values).sum(1, True) / (weight * values).sum(1, True)
        noise = (noise * excess.sum(1, True) / weight.sum(1, True)).minimum(3 * mean_value * doubt)
        weight = spanned / noise.addcmul(values, doubt)
        reach = p / (weight * values).sum(1, True)
        seen, error = guess + multiply(misfit * weight * reach, turned.mT), reach - doubt
        chance, mean, slope, prior = prior.posterior(seen, error)
        prior = prior._replace(share=prior.share.minimum(_FULLEST / p * rank))
        going = idle < _PATIENCE
        found = (mean * (chance > 0.5)).where(going, found)
        idle, last = (idle + 1).masked_fill_(going & (error < _FALL * last), 0), error
        idle.masked_fill_(error < _CLEAR * prior.size.square(), _PATIENCE)
        if (idle >= _PATIENCE).all():
            break
        guess = guess.lerp(mean.addcmul(slope, seen, value=-1) / (1 - slope), _DAMPING)
        doubt = doubt.lerp(error * slope / (1 - slope), _DAMPING)
    return found
