"""Where a GPU wants other sizes or other routines than a CPU."""

import torch
from torch import Tensor

_WIDER, _TINY = 16, 1500
_BATCHED_UP_TO = 32
"""The side above which CUDA's `svd`, and `eigh` in torch 2.11, take a batch one at a time."""
_QUICK_UP_TO, _LOOP_UP_TO = 100, 8
"""Above this side, a batched call can take as long as so many single ones."""
_PASSES, _PASS = 2, 1e3
"""Each takes the singular values so far below the last one's. Two leave 1e-12 of σ₁ blurred."""


def room(entries: int, like: Tensor) -> int:
    """A size of work that suits a CPU's cache, enlarged if `like` is on a GPU.

    There an operation costs much the same on a small array as on a large one.
    """
    return _WIDER * entries if _on_gpu(like) else entries


def semidefinite_eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh` of positive semidefinite matrices, which need no gradient."""
    side, count = matrices.shape[-1], matrices.shape[:-2].numel()
    worthwhile = count > (1 if side <= _QUICK_UP_TO else _LOOP_UP_TO)
    if not (_on_gpu(matrices) and side > _BATCHED_UP_TO and worthwhile):
        values, vectors = torch.linalg.eigh(matrices)
        return values, vectors
    # This driver takes the whole batch at once, but is accurate only if it is well conditioned.
    trace = matrices.diagonal(dim1=-2, dim2=-1).sum(-1)
    shifted = matrices / trace.where(trace > 0, 1.0)[..., None, None]
    shifted.diagonal(dim1=-2, dim2=-1).add_(1)
    driver = "gesvda" if matrices.is_cuda else None
    vectors = torch.linalg.svd(shifted, full_matrices=False, driver=driver).Vh.flip(-2).mT
    return torch.linalg.vecdot(vectors, matrices @ vectors, dim=-2), vectors


def tiny(matrices: Tensor) -> bool:
    """Whether their SVD costs less than the overhead of any other route. On a GPU it never does."""
    return not _on_gpu(matrices) and matrices.numel() <= _TINY


def singular_values(matrices: Tensor) -> Tensor:
    """Those of each matrix. On a GPU they are in no set order, and sum right to 1e-10."""
    if not (_on_gpu(matrices) and squarable(matrices)):
        return torch.linalg.svdvals(matrices)
    tall, size = upright(matrices)
    vectors = semidefinite_eigh(tall.mT @ tall)[1]
    values = (tall @ vectors).norm(dim=-2)
    # Squaring blurs the values that are far below the largest.
    top = values[..., -1:]
    for _ in range(_PASSES):
        if (values.where(values < 3e-7 * top, 0.0).sum(-1) <= 1e-10 * values.sum(-1)).all():
            break
        top = top / _PASS
        vectors = sharpened(tall, values, vectors, values.cummax(-1).values < top)[1]
        values = (tall @ vectors).norm(dim=-2)
    return values * size[..., None]


def sharpened(
    matrix: Tensor, values: Tensor, vectors: Tensor, small: Tensor
) -> tuple[Tensor, Tensor]:
    """Singular values and right vectors, with the first and `small` ones found again alone."""
    image = (matrix @ vectors).mul_(small[..., None, :])
    gram = image.mT @ image
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    # The rest get a value above all the small ones, and so stay last.
    trace = diagonal.sum(-1, keepdim=True)
    diagonal.add_(2 * trace.where(trace > 0, 1.0) * ~small)
    squares, turn = semidefinite_eigh(gram)
    return (
        squares.clamp_(min=0).sqrt_().where(small, values),
        (vectors @ turn).where(small[..., None, :], vectors),
    )


def squarable(matrices: Tensor) -> bool:
    """Whether they may be squared: they are in float64, and no derivative or graph is wanted."""
    recorded = torch.is_grad_enabled() or torch.compiler.is_compiling()
    return not recorded and matrices.dtype == torch.float64


def upright(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """With the longer side first and entries up to 1, and the sizes that they were divided by."""
    tall = matrices if matrices.shape[-2] >= matrices.shape[-1] else matrices.mT
    size = tall.abs().amax((-2, -1)).clamp_(min=1e-300)
    return tall / size[..., None, None], size


def median(values: Tensor) -> Tensor:
    """The lower median of the last axis, which stays, leaving out NaN.

    In torch's deterministic mode, CUDA refuses `nanmedian` along an axis.
    """
    middle = ((~values.isnan()).sum(-1, keepdim=True) - 1).clamp_(min=0) // 2
    return values.sort().values.gather(-1, middle)


def _on_gpu(tensor: Tensor) -> bool:
    return not tensor.is_cpu
