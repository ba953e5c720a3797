"""What every method of inference produces."""

from dataclasses import dataclass, replace

from torch import Tensor

from torchgeo_inv.inference.correction import Correction
from torchgeo_inv.inference.errors import Errors
from torchgeo_inv.inference.identity import Identification


@dataclass(frozen=True)
class Estimates:
    """k estimates in float64, with the law of their errors.

    Attributes:
        value: `(*batch, k)`.
        errors: Their errors.
        identification: Which of them mean nothing.
        sigma: The noise's standard deviation, `(*batch,)`.
        dof: The degrees of freedom of Student's law for them, `(*batch,)`.
        correction: How they differ from a pilot's, under the adjusted method.
        mix: Their weights on entries of θ, `(k, entries)`, unless they are the entries.
        doubts: Their loadings, `(*batch, k)`, on each of some further errors that all share.
    """

    value: Tensor
    errors: Errors
    identification: Identification
    sigma: Tensor
    dof: Tensor
    correction: Correction | None = None
    mix: Tensor | None = None
    doubts: tuple[Tensor, ...] = ()

    def variance(self) -> Tensor:
        """`(*batch, k)`."""
        own, correction = self.errors.variance(), self.correction
        total = sum((doubt.square() for doubt in self.doubts), own)
        if correction is None:
            return total
        return total + correction.shared(own, self.dof) + correction.slack_variance(self.mix)

    def freed(self, bias: Tensor, doubt: float = 1.0) -> Estimates:
        """These entries less a `bias`, whose size is known only to within the share `doubt`."""
        old, doubts = self.correction, (*self.doubts, doubt * bias)
        new = old and old.with_step(old.step - bias)
        return replace(self, value=self.value - bias, correction=new, doubts=doubts)

    def combine(self, mix: Tensor) -> Estimates:
        """The estimates of m linear combinations, with weights `(m, k)`."""
        return replace(
            self,
            value=self.value @ mix.T,
            errors=self.errors.combine(mix),
            identification=self.identification.combine(mix),
            correction=self.correction and self.correction.combine(mix),
            mix=mix if self.mix is None else mix @ self.mix,
            doubts=tuple(doubt @ mix.T for doubt in self.doubts),
        )
