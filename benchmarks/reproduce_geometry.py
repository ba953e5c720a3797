"""The geometry's predictions beside the solvers' results, as pictures and tables."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.optimize import minimize
from scipy.special import log_ndtr

import torchgeo_inv as gi
from benchmarks.measure import header, row
from torchgeo_inv import geometry as geo

type Case = tuple[gi.Norm, torch.Tensor]


def sparse(s: int, p: int) -> Case:
    return gi.L1(), geo.Sparse(s, p).example()


def low_rank(r: int, m: int) -> Case:
    return gi.Nuclear(), geo.LowRank(r, (m, m)).example()


def signs(p: int) -> Case:
    return gi.LInf(), torch.ones(p, dtype=torch.float64)


def orthogonal(m: int) -> Case:
    return gi.Spectral(), geo.LowRank(m, (m, m)).example()


CASES = {
    "10 of 200 non-zero": sparse(10, 200),
    "12 × 12 of rank 2": low_rank(2, 12),
    "100 signs": signs(100),
    "10 × 10 orthogonal": orthogonal(10),
}


def draw(theta: torch.Tensor, n: int, sigma: float, trials: int, rng: np.random.Generator):
    """Gaussian designs, their responses, and the noise in those."""
    X = torch.from_numpy(rng.standard_normal((trials, n, *theta.shape)))
    noise = sigma * torch.from_numpy(rng.standard_normal((trials, n)))
    return X, X.flatten(2) @ theta.flatten() + noise, noise


def errors(layer, theta: torch.Tensor, n: int, sigma: float, trials: int, rng) -> np.ndarray:
    """‖θ̂ − θ‖₂ in fresh trials."""
    size, found = max(1, 2**22 // (n * theta.numel())), []
    for first in range(0, trials, size):
        X, y, _ = draw(theta, n, sigma, min(size, trials - first), rng)
        found.append((layer(X, y) - theta).flatten(1).norm(dim=1))
    return torch.cat(found).numpy()


def recovered(case: Case, n: int, trials: int, rng: np.random.Generator) -> float:
    """The share of trials in which λ = 0 gives θ to 0.1%."""
    norm, theta = case
    layer = gi.Dantzig(norm, 0.0, tol=1e-5, strict=False)
    return float(np.mean(errors(layer, theta, n, 0.0, trials, rng) < 1e-3 * float(theta.norm())))


def midpoint(ns: np.ndarray, shares: np.ndarray) -> float:
    """The 50% point of a probit fit."""

    def loss(x: np.ndarray) -> float:
        z = (ns - x[0]) * x[1]
        return -(shares * log_ndtr(z) + (1 - shares) * log_ndtr(-z)).sum()

    return minimize(loss, [ns.mean(), 1 / ns.std()], method="Nelder-Mead").x[0]


def canvas(panels: int, height: float = 3.0):
    figure = Figure(figsize=(max(5.5, 2.8 * panels), height), layout="constrained")
    return figure, figure.subplots(1, panels)


def transitions(folder: Path) -> list[str]:
    """Exact recovery at λ = 0 against the statistical dimension."""
    rng, missed = np.random.default_rng(0), []
    families = {
        "sparse, p = 100": ("non-zeros", range(3, 64, 5), lambda s: sparse(s, 100), 100),
        "low rank, 10 × 10": ("rank", range(1, 8), lambda r: low_rank(r, 10), 100),
        "signs": ("entries", range(10, 181, 15), signs, 100),
        "orthogonal": ("side", range(4, 12), orthogonal, 100),
    }
    figure, axes = canvas(4, 3.2)
    for ax, (title, (label, sizes, make, most)) in zip(axes, families.items(), strict=True):
        ns, cases = range(4, most + 1, 4), [make(size) for size in sizes]
        shares = [[recovered(case, n, 10, rng) for case in cases] for n in ns]
        mesh = ax.pcolormesh(sizes, ns, shares, cmap="Blues", vmin=0, vmax=1)
        curve = [float(geo.statistical_dimension(*case)) for case in cases]
        ax.plot(sizes, curve, color="darkorange", linewidth=2, label="δ(T)")
        ax.set(title=title, xlabel=label)
    axes[0].set_ylabel("measurements n")
    axes[0].legend(loc="lower right", frameon=False)
    figure.colorbar(mesh, ax=axes, label="share recovered", pad=0.01)
    figure.savefig(folder / "transitions.png", dpi=90)

    columns = ("δ(T)", "solver's 50% point", "off by", "n planned for 95%", "recovered there")
    header("Phase transitions", "signal", *columns)
    for name, case in CASES.items():
        size, planned = geo.statistical_dimension(*case), int(geo.plan_recovery(*case))
        ns = np.round(size.value + (planned - size.value) * np.linspace(-1, 1, 7)).astype(int)
        half = midpoint(ns, np.array([recovered(case, n, 60, rng) for n in ns]))
        off, share = half / size.value - 1, recovered(case, planned, 200, rng)
        row(name, f"{size:.1f}", f"{half:.1f}", f"{off:+.1%}", str(planned), f"{share:.1%}")
        if abs(off) > 0.05:
            missed.append(f"transition of {name}: off by {off:.1%}")
    return missed


def rates(folder: Path) -> list[str]:
    """Corollaries 1 to 4: the error falls as 1/√n."""
    rng, missed, sigma = np.random.default_rng(1), [], 0.1
    figure, axes = canvas(4)
    header("Error against n", "corollary", "signal", "n", "slope", "target")
    for number, (ax, (name, (norm, theta))) in enumerate(zip(axes, CASES.items(), strict=True), 1):
        multiples = 2.0 ** np.arange(1, 9)
        ns = np.round(float(geo.statistical_dimension(norm, theta)) * multiples).astype(int)
        layer, far = gi.Dantzig(norm, gi.Calibrated(sigma)), multiples >= 16
        medians = np.array([np.median(errors(layer, theta, n, sigma, 20, rng)) for n in ns])
        slope, height = np.polyfit(np.log(ns[far]), np.log(medians[far]), 1)
        ax.loglog(ns, medians, "o", label="median error")
        ax.loglog(ns[far], np.exp(height) * ns[far] ** slope, label=f"slope {slope:.2f}")
        ax.set(title=name, xlabel="measurements n", ylim=(5e-3, 0.5))
        ax.legend(frameon=False)
        row(str(number), name, f"{ns[far][0]:,} to {ns[-1]:,}", f"{slope:.3f}", "−0.5 ± 0.1")
        if abs(slope + 0.5) > 0.1:
            missed.append(f"slope of {name}: {slope:.2f}")
    axes[0].set_ylabel("‖θ̂ − θ‖₂")
    figure.savefig(folder / "rates.png", dpi=90)
    return missed


def bounds(folder: Path) -> list[str]:
    """Theorems 4 and 5 in each draw that meets their premise, and the cones with known answers."""
    rng, missed, sigma, trials = np.random.default_rng(2), [], 0.1, 100
    figure, ax = canvas(1, 3.4)
    columns = ("‖h‖₂", "R(h)", "‖Xh‖₂/√n", "bias")
    header("Largest share of each bound", "signal", "n", "φ from", "premise met", *columns)
    cases = {**CASES, "5 of 1000 non-zero": sparse(5, 1000)}
    for place, (name, (norm, theta)) in enumerate(cases.items()):
        for colour, source in enumerate(["Lemma 4", "least singular value"]):
            n = 400
            if colour and n < theta.numel():
                continue
            X, y, noise = draw(theta, n, sigma, trials, rng)
            fit = gi.Dantzig(norm, gi.Calibrated(sigma, 0.8)).solve(X, y)
            shares = []
            for A, e, h, lam in zip(X, noise, fit.theta - theta, fit.lam, strict=True):
                flat = A.flatten(1)
                if norm.dual((e @ flat).view_as(h) / n) > lam:
                    continue
                design = A if colour else geo.GaussianDesign(n, theta.shape)
                bound = geo.error_bounds(norm, theta, design, lam)
                # Ω = I, as in the proof of Theorem 2.
                rest = flat.T @ flat / n - torch.eye(h.numel())
                bias = bound.bias(norm.dual(rest.unflatten(1, h.shape)).max())
                found = h.norm(), norm(h), (flat @ h.flatten()).norm() / n**0.5
                found = (*found, (rest @ h.flatten()).abs().max())
                limits = np.array([bound.l2, bound.atomic, bound.prediction, bias], dtype=float)
                shares.append(np.where(np.isfinite(limits), np.array(found) / limits, np.inf))
            worst = np.max(shares, 0)
            row(name, str(n), source, f"{len(shares)} of {trials}", *(f"{w:.2g}" for w in worst))
            if worst.max() > 1:
                missed.append(f"bound for {name}, from {source}")
            heights = place + 0.3 * colour - 0.15 + rng.uniform(-0.08, 0.08, len(shares))
            label = None if place else f"φ from {source}"
            ax.plot(np.array(shares)[:, 0], heights, ".", color=f"C{colour}", ms=3, label=label)
    ax.axvline(1, color="0.3")
    ax.set_yticks(range(len(cases)), cases)
    ax.set(
        xscale="log",
        xlim=(5e-3, 1.5),
        ylim=(len(cases) - 0.5, -0.5),
        xlabel="error over Theorem 4's bound",
    )
    figure.legend(loc="outside upper center", ncols=2, frameon=False, markerscale=3)
    figure.savefig(folder / "bounds.png", dpi=90)
    return missed + rule() + known_cones()


def rule() -> list[str]:
    """Rule (20) beside the quantile that it bounds, and Theorem 1 beside the error at that λ."""
    rng, missed, sigma, n = np.random.default_rng(6), [], 0.1, 400
    columns = (
        "(20) on a design",
        "(20) before it is drawn",
        "largest error over Theorem 1's bound",
    )
    header("λ over the 99% quantile of the noise", "signal", *columns)
    for name, (norm, theta) in CASES.items():
        X, y, _ = draw(theta, n, sigma, 100, rng)
        noise = gi.Dantzig(norm, gi.Calibrated(sigma, 0.99, 10_000)).solve(X[0], y[0]).lam
        design = geo.GaussianDesign(n, theta.shape)
        given, ahead = (geo.tuning_rule(norm, A, sigma) for A in (X[0], design))
        error = (gi.Dantzig(norm, ahead)(X, y) - theta).flatten(1).norm(dim=1).max()
        share = error / float(geo.error_bounds(norm, theta, design, ahead))
        row(name, f"{given.value / noise:.2f}", f"{ahead.value / noise:.2f}", f"{share:.2g}")
        if share > 1 or min(given.value, ahead.value) < noise:
            missed.append(f"rule (20) or Theorem 1 for {name}")
    return missed


def known_cones() -> list[str]:
    """The volume ratio and the Sudakov estimate where they can be worked out by hand."""
    turn = torch.linalg.qr(torch.from_numpy(np.random.default_rng(3).standard_normal((6, 6)))).Q
    cube = torch.cartesian_prod(*[torch.tensor([1.0, -1.0], dtype=torch.float64)] * 6) @ turn
    # In the first three, the supremum in e is where one ball just fails to cover the cone.
    one_ball = math.sqrt(math.log(2))
    cones = {
        "ray": (gi.L1(), [1.0], 1 / 2, one_ball / 2),
        "quadrant, ℓ1 at a corner": (gi.L1(), [1.0, 0.0], 1 / 4, one_ball / 2**0.5),
        "half-plane": (gi.L1(), [1.0, 1.0], 1 / 2, one_ball),
        "corner of the octahedron": (gi.L1(), [1.0, 0, 0], math.asin(1 / 3) / math.pi, None),
        "2 × 2 orthogonal": (gi.Spectral(), torch.eye(2), (2 - 2**0.5) / 4, None),
        "corner of a turned 6-cube": (gi.Dictionary(cube), cube[0], 2**-6, None),
    }
    missed = []
    header("Known cones", "cone", "v", "true v", "e at least", "e at most", "true e")
    for name, (norm, theta, share, true_e) in cones.items():
        p = torch.as_tensor(theta).numel()
        v, true_v = geo.volume_ratio(norm, theta), math.sqrt(p) * share ** (1 / p)
        low, high = (float(geo.sudakov(norm, theta, side=side)) for side in ("lower", "upper"))
        cells = (f"{x:.4f}" if x else "" for x in (v.value, true_v, low, high, true_e))
        row(name, *cells)
        right = true_e is None or 0.99 * true_e <= low <= true_e * (1 + 1e-4) <= high
        if abs(v.value / true_v - 1) > 0.01 or not right:
            missed.append(f"known cone: {name}")
    return missed


def planner(folder: Path) -> list[str]:
    """The median error at the planned n, and what whitening several responses is worth."""
    rng, missed, sigma, wanted = np.random.default_rng(4), [], 0.1, (0.3, 0.1, 0.03)
    cases = {**CASES, "3 of 50 groups of 4": (gi.GroupL2(4), geo.Sparse(12, 200).example())}
    plans = {
        "Dantzig, simulate": (gi.Dantzig, "dantzig", "simulate"),
        "Penalized, simulate": (gi.Penalized, "penalized", "simulate"),
        "Penalized, formula": (gi.Penalized, "penalized", "formula"),
    }
    figure, axes = canvas(len(plans))
    header(
        "Planned n, and median error over the one asked for", "signal", "plan", *map(str, wanted)
    )
    for name, (norm, theta) in cases.items():
        for ax, (title, (layer, program, method)) in zip(axes, plans.items(), strict=True):
            fit, ns, ratios = layer(norm, gi.Calibrated(sigma)), [], []
            for error in wanted:
                n = int(geo.plan_error(norm, theta, error, sigma, program=program, method=method))
                ns.append(n)
                ratios.append(np.median(errors(fit, theta, n, sigma, 100, rng)) / error)
            row(name, title, *(f"{n:,}: {r:.2f}" for n, r in zip(ns, ratios, strict=True)))
            missed += [f"plan for {name}, {title}: {r:.2f}" for r in ratios if abs(r - 1) > 0.25]
            ax.semilogx(ns, ratios, "o-", label=name if ax is axes[0] else None)
    for ax, title in zip(axes, plans, strict=True):
        ax.axhspan(0.75, 1.25, color="0.92", zorder=0)
        ax.set(title=title, xlabel="planned n", ylim=(0.6, 1.4))
    axes[0].set_ylabel("median error / wanted error")
    figure.legend(loc="outside lower center", ncols=len(cases), frameon=False, fontsize=8)
    figure.savefig(folder / "planner.png", dpi=90)
    return missed + whitening()


def whitening() -> list[str]:
    """Chen and Banerjee's experiment, with a fixed working covariance."""
    rng, (norm, theta), m, n, missed = np.random.default_rng(5), sparse(20, 500), 10, 200, []

    def pairs(rho: float) -> torch.Tensor:
        return torch.block_diag(*[torch.tensor([[1, rho], [rho, 1]]).double()] * (m // 2))

    true = pairs(0.8)
    working = {"identity": pairs(0.0), "0.8, the truth": true}
    working |= {str(rho): pairs(rho) for rho in (0.4, 0.95, -0.4)}
    found = {name: [] for name in working}
    for _ in range(40):
        X = torch.from_numpy(rng.standard_normal((n, m, len(theta))))
        noise = torch.from_numpy(rng.standard_normal((n, m))) @ torch.linalg.cholesky(true).T
        for name, used in working.items():
            white = torch.linalg.inv(torch.linalg.cholesky(used))
            # The noise level that gives Xᵀε its true size once both are whitened.
            sigma = float(geo.error_factor(used, true)) * float(used.inverse().trace()) ** 0.5
            data = (white @ X).flatten(0, 1), ((X @ theta + noise) @ white.T).flatten()
            found[name].append(
                float((gi.Dantzig(norm, gi.Calibrated(sigma))(*data) - theta).norm())
            )
    header("Error beside that of Σ = I", "working correlation", "error factor", "simulated")
    plain = float(geo.error_factor(working["identity"], true))
    for name, used in list(working.items())[1:]:
        factor = float(geo.error_factor(used, true)) / plain
        simulated = np.mean(found[name]) / np.mean(found["identity"])
        row(name, f"{factor:.3f}", f"{simulated:.3f}")
        if abs(simulated / factor - 1) > 0.1:
            missed.append(f"error factor at {name}")
    return missed


FIGURES: dict[str, Callable[[Path], list[str]]] = {
    "transitions": transitions,
    "rates": rates,
    "bounds": bounds,
    "planner": planner,
}
