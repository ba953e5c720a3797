"""Several responses with correlated noise: whitening, alternation and intervals."""

from torchgeo_inv.alternation.intervals import Debiasing
from torchgeo_inv.alternation.lags import Lags, Remedy
from torchgeo_inv.alternation.responses import Responses
from torchgeo_inv.alternation.result import AltEstSolution, History
from torchgeo_inv.alternation.rounds import Alternation, Noise, Round

__all__ = [
    "AltEstSolution",
    "Alternation",
    "Debiasing",
    "History",
    "Lags",
    "Noise",
    "Remedy",
    "Responses",
    "Round",
]
