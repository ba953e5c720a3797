"""Chen and Banerjee's two experiments, and the intervals in their setting."""

from pathlib import Path

import numpy as np
import torch

import torchgeo_inv as gi
from benchmarks.measure import header, row

SEED, TRIALS, ROUNDS, P = 3000, 100, 5, 500
THETA = torch.tensor([1.0] * 10 + [-1.0] * 10 + [0.0] * (P - 20), dtype=torch.float64)
METHODS = ("ordinary GDS", "oracle GDS", "AltEst", "AltEst, resampled", "AltEst, plain Σ step")
_STYLES = ("k:", "k--", "C0o-", "C1s-", "C3^-")


def covariance(m: int) -> torch.Tensor:
    """Pairs of responses at correlation 0.8."""
    return torch.block_diag(*[THETA.new_tensor([[1, 0.8], [0.8, 1]])] * (m // 2))


def draw(n: int, m: int, trial: int) -> tuple[torch.Tensor, torch.Tensor]:
    """X and Y of the paper's model."""
    seed = int(np.random.SeedSequence([SEED, n, m, trial]).generate_state(1)[0])
    generator = torch.Generator().manual_seed(seed)
    X, noise = (torch.randn(n, m, *p, generator=generator).double() for p in ([P], []))
    return X, X @ THETA + noise @ torch.linalg.cholesky(covariance(m)).T


def _ordinary_gamma(X: torch.Tensor) -> torch.Tensor:
    """The mean of ‖Σᵢ Xᵢᵀηᵢ/n‖∞ under the true Σ."""
    noise = torch.randn(128, *X.shape[:2], generator=torch.Generator().manual_seed(SEED)).double()
    noise = noise @ torch.linalg.cholesky(covariance(X.shape[1])).T
    return (noise.flatten(1) @ X.flatten(0, 1)).abs().amax(1).mean() / len(X)


def _errors(n: int, m: int, trial: int) -> np.ndarray:
    """‖θ̂ − θ‖₂ of each method after each round, and after a refit of the last, in that order."""
    X, Y = draw(n, m, trial)
    runs = [
        ({"gamma": _ordinary_gamma(X), "covariance": "identity"}, (X, Y)),
        ({"covariance": covariance(m)}, (X, Y)),
        ({}, (X, Y)),
        # As in the paper's algorithm, each of the ten steps has n fresh samples.
        ({"resample": True}, draw(2 * ROUNDS * n, m, trial)),
        ({"covariance": "plain"}, (X, Y)),
    ]
    errors = np.full((len(runs), ROUNDS + 1), np.nan)
    for line, (options, data) in zip(errors, runs, strict=True):
        history = gi.AltEst(gi.L1(), **options).solve(*data).history
        line[:-1] = (history.theta - THETA).norm(dim=1).numpy()
    for line, (options, data) in zip(errors[:3], runs, strict=False):
        line[-1] = (gi.AltEst(gi.L1(), refit=True, **options)(*data) - THETA).norm()
    return errors


def _experiment(
    sizes: list[tuple[int, int]], axis: str, file: Path
) -> tuple[np.ndarray, list[str]]:
    from matplotlib import pyplot

    header(
        f"Mean error over {TRIALS} trials",
        "m",
        "n",
        *METHODS,
        *(f"{name}, refitted" for name in METHODS[:3]),
    )
    means, missed = [], []
    for n, m in sizes:
        means.append(np.mean([_errors(n, m, trial) for trial in range(TRIALS)], 0))
        plain, refitted = means[-1][:, -2], means[-1][:3, -1]
        row(str(m), str(n), *(f"{error:.3f}" for error in (*plain, *refitted)))
        if plain[2] >= plain[0] or refitted[2] >= refitted[0]:
            missed.append(f"AltEst does not beat ordinary GDS at m = {m}, n = {n}")
    errors, along = np.array(means), [n if axis == "n" else m for n, m in sizes]
    figure, (left, middle, right) = pyplot.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    for k, (name, style) in enumerate(zip(METHODS, _STYLES, strict=True)):
        middle.plot(along, errors[:, k, -2], style, label=name, markersize=4)
        right.plot(along, errors[:, k, -1], style, markersize=4)
    for value, error in zip(along, errors, strict=True):
        left.plot(
            range(1, ROUNDS + 1), error[2, :-1], "o-", label=f"{axis} = {value}", markersize=4
        )
    left.set(
        xlabel="round", ylabel="‖θ̂ − θ‖₂", title="AltEst by round", xticks=range(1, ROUNDS + 1)
    )
    middle.set(
        xlabel=axis,
        title="after five rounds",
        xticks=along,
        ylim=(0, 1.45 * np.max(errors[:, :, -2])),
    )
    right.set(xlabel=axis, title="refitted", xticks=along, ylim=0)
    for axes in (left, middle):
        axes.legend(fontsize=8, ncols=2, frameon=False)
    figure.savefig(file, dpi=90)
    return errors, missed


def by_samples(folder: Path) -> list[str]:
    """The paper's figure 1."""
    sizes = [(n, 10) for n in range(40, 100, 10)]
    errors, missed = _experiment(sizes, "n", folder / "altest_samples.png")
    excess = errors[:, 2] / errors[:, 1]
    bounds = {"n = 40": (excess[0, -2], 1.3), "n = 90": (excess[-1, -2], 1.1)}
    bounds["n = 90, refitted"] = (excess[-1, -1], 1.2)
    return missed + [
        f"{k}: {v:.2f} times the oracle" for k, (v, most) in bounds.items() if v > most
    ]


def by_responses(folder: Path) -> list[str]:
    """The paper's figure 2."""
    sizes = [(round(500 / m), m) for m in range(2, 12, 2)]
    return _experiment(sizes, "m", folder / "altest_responses.png")[1]


def _block(n: int, m: int, trial: int) -> tuple[gi.BlockDesign, torch.Tensor, torch.Tensor]:
    """A design of 100 columns for each response, with four non-zeros."""
    X, Y = draw(n, m, trial)
    truth = THETA[16:116]
    return (
        gi.BlockDesign(X[..., :100].unbind(1)),
        Y - X @ THETA + X[..., :100] @ truth,
        truth.repeat(m),
    )


def _shared(n: int, m: int, trial: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """One design of 200 columns, with four rows of non-zeros."""
    X, Y = draw(n, m, trial)
    truth = THETA[16:216, None] * THETA[10 - m // 2 : 10 + m // 2]
    return X[:, 0, :200], Y - X @ THETA + X[:, 0, :200] @ truth, truth


def intervals(folder: Path) -> list[str]:
    """`gi.infer` on a response matrix, beside the same call told that the noise is white."""
    settings = {
        "the paper's, n = 90, m = 10": (lambda t: (*draw(90, 10, t), THETA), gi.L1()),
        "the paper's, n = 40, m = 10": (lambda t: (*draw(40, 10, t), THETA), gi.L1()),
        "a design each, n = 90, m = 4": (lambda t: _block(90, 4, t), gi.L1()),
        "one design, sparse, n = 90, m = 6": (lambda t: _shared(90, 6, t), gi.L1()),
        "one design, rows, n = 90, m = 6": (lambda t: _shared(90, 6, t), gi.GroupL2(6, ndim=2)),
    }
    columns = ("coverage", "on support", "Wald", "length", "length, correlation ignored")
    header(f"95% intervals, over {TRIALS} trials", "setting", *columns)
    missed = []
    for name, (sample, norm) in settings.items():
        measures = []
        for trial in range(TRIALS):
            X, Y, truth = sample(trial)
            found = gi.infer(X, Y, norm, progress=False)
            blind = gi.infer(
                X, Y, norm, noise=np.eye(Y.shape[1]), method=found.method, progress=False
            )
            (low, high), (least, most) = found.conf_int(), blind.conf_int()
            covered = ((low <= truth) & (truth <= high)).double()
            holds = found.wald(range(5), truth.flatten()[:5]).pvalue > 0.05
            measures.append(
                [
                    covered.mean(),
                    covered[truth != 0].mean(),
                    holds,
                    (high - low).mean(),
                    (most - least).mean(),
                ]
            )
        means = np.array(measures, dtype=float).mean(0)
        row(name, *(f"{value:.3f}" for value in means))
        if means[1] < 0.92 or (
            name.startswith("the paper's, n = 90") and means[3] > 0.8 * means[4]
        ):
            missed.append(f"intervals: {name}")
    return missed


FIGURES = {
    "altest-samples": by_samples,
    "altest-responses": by_responses,
    "altest-intervals": intervals,
}
