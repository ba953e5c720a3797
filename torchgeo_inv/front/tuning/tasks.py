"""The data of a tuning, in one form for every layer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeo_inv.alternation import Responses
from torchgeo_inv.front.frames import require_aligned
from torchgeo_inv.layers import AltEst, Dantzig, Debias, Penalized
from torchgeo_inv.operators import (
    BlockDesign,
    Design,
    Kronecker,
    Operator,
    Scaled,
    Selected,
    broadcast,
)
from torchgeo_inv.programs import Problem, Solution
from torchgeo_inv.solvers import solve
from torchgeo_inv.validation import Values, require_items

Layer = Dantzig | Penalized | AltEst | Debias


@dataclass(frozen=True)
class Tasks:
    """A batch of regressions that share one layer.

    Attributes:
        problem: All measurements, sample by sample. Its y has every batch axis.
        m: The number of responses in a sample.
    """

    problem: Problem
    m: int

    @classmethod
    def checked(cls, layer: Layer, X: Design, y: Values) -> Tasks:
        """The arguments as `layer` reads them, or an error that names the bad one."""
        require_aligned(X, y=y)
        X, y = _plain(X), _plain(y)
        own = torch.Size() if (lam := layer.regularisation.value) is None else lam.shape
        if isinstance(layer, AltEst):
            model = Responses.checked(layer.norm, X, y)
            problem, m = model.problem, model.m
            own = own if layer.known is None else broadcast(gamma=own, known=layer.known.shape[:-2])
        else:
            problem = Problem.checked(layer.norm, X, y)
            m = problem.design.responses
        batch = broadcast(data=problem.batch_shape, layer=own)
        require_items(batch, "X and y hold")
        return cls(replace(problem, y=problem.y.expand(*batch, -1)), m)

    def leading(self, values: Tensor) -> Tensor:
        """`(k, n)` as a new batch axis in front of the tasks'."""
        return values.view(len(values), *[1] * len(self.problem.batch_shape), -1)

    def resampled(self, weights: Tensor) -> Tasks:
        """A copy of the tasks for each row of sample `weights`, `(k, samples)`, all on one X.

        Samples of weight zero are left out, except to pad the shorter copies.
        """
        size = int((weights > 0).sum(1).amax())
        index = (weights == 0).byte().argsort(stable=True)[:, :size]
        scale = (weights * size / weights.sum(1, keepdim=True)).gather(1, index).sqrt()
        each = torch.arange(self.m, device=index.device)
        rows = (index[..., None] * self.m + each).flatten(1)
        scales = scale.repeat_interleave(self.m, 1)

        def taken(X: Operator, rows: Tensor, scales: Tensor) -> Operator:
            chosen = Selected(X, self.leading(rows))
            return Scaled(chosen, self.leading(scales), scales.new_ones(X.p))

        design = self.problem.design
        # AltEst and the solvers read these two structures from the operator's class.
        if isinstance(design, Kronecker):
            design = Kronecker(taken(design.left, index, scale), self.m)
        elif isinstance(design, BlockDesign):
            design = BlockDesign([taken(X, index, scale) for X in design.blocks]).prepared(scale)
        else:
            design = taken(design, rows, scales)
        y = (self.problem.y[..., rows] * scales).movedim(-2, 0)
        return replace(self, problem=replace(self.problem, design=design, y=y))

    def arguments(self, layer: Layer) -> tuple[Operator, Tensor]:
        """X and y as `layer` takes them. The dtype of y sets its tolerance."""
        problem = self.problem
        y = problem.y.to(torch.promote_types(problem.dtype, torch.float32))
        several = isinstance(layer, AltEst) or problem.design.responses > 1
        return problem.design, y.unflatten(-1, (-1, self.m)) if several else y


class Fits:
    """Repeated solves of a layer on the same tasks, each from the last where that is the same."""

    def __init__(self, layer: Dantzig | Penalized | AltEst, tasks: Tasks) -> None:
        self.layer, self.tasks = layer, tasks
        self.last: Solution | None = None

    def __call__(self) -> Tensor:
        """θ at the layer's present parameters, in float64."""
        layer, problem = self.layer, self.tasks.problem
        if isinstance(layer, AltEst):
            return layer(*self.tasks.arguments(layer)).double()
        # A problem keeps its factorisations from step to step, but also its view of the norm.
        if any(value.requires_grad for value in layer.norm.parameters()):
            layer.norm.check(problem.design.shape)
            problem = replace(problem)
        solution = solve(
            layer.program,
            problem,
            layer.regularisation(problem),
            solver=layer.solver,
            tol=layer.tol,
            strict=layer.strict,
            start=self.last,
        )
        # The answer of an unrolled solver depends on its start.
        if layer.solver is None or layer.solver.exact:
            self.last = solution
        return solution.theta


def _plain[T](values: T) -> T | Tensor:
    """`values` outside the caller's graph, and usable in a new one."""
    if not isinstance(values, Tensor):
        return values
    return values.clone() if values.is_inference() else values.detach()
