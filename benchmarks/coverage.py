"""Coverage, length and power of the default intervals and tests, by simulation."""

import argparse
import csv
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

import torchgeo_inv as gi
from benchmarks import inference_settings as settings
from benchmarks import measure
from benchmarks.inference_settings import Setting
from benchmarks.measure import DATA, header

SEED = 2000
CONTRASTS = 10
JOINT = ("contrast", "dense contrast", "Wald", "simultaneous")
MAIN = ("coverage", "on support", "length", "Holm error", "power", "Holm power")


def interval_measures(low, high, holm, theta, block=None):
    """Each measure for each draw, from flat `(draws, p)` arrays."""
    covered, support = (low <= theta) & (theta <= high), theta != 0
    finite = np.isfinite(high - low)[:, :block]
    measures = {"coverage": covered[:, :block][finite], "length": (high - low)[:, :block][finite]}
    if not support.all():
        measures["Holm error"] = (holm[:, ~support] <= 0.05).any(1)
        counted = support & (np.arange(len(theta)) < (block or len(theta)))
        if counted.any():
            measures["on support"] = covered[:, counted]
            measures["power"] = ((low > 0) | (high < 0))[:, counted]
            measures["Holm power"] = holm[:, counted] <= 0.05
    return measures


def wald_measure(inference, theta, rng):
    """Whether the test of the five largest entries holds at their true values, for each draw."""
    flat, known = theta.flatten(), inference.identified.flatten(1).all(0)
    chosen = (-flat.abs().where(known, -1)).argsort(stable=True)[:5]
    return {"Wald": inference.wald(chosen, flat[chosen]).pvalue > 0.05} if known.any() else {}


def joint_measures(inference, theta, rng):
    """Whether each joint procedure holds at the true values, for each draw."""
    flat = theta.flatten()
    known = inference.identified.flatten(1).all(0).numpy()
    # The three largest entries, where bias is worst, and two others.
    order = rng.permutation(np.flatnonzero(known))
    order = order[np.argsort(-flat.abs().numpy()[order], kind="stable")]
    chosen = np.r_[order[:3], rng.choice(order[3:], 2, replace=False)]
    pair = inference.contrast({chosen[0]: 1, chosen[1]: -1}, flat[chosen[0]] - flat[chosen[1]])
    v = torch.tensor(rng.standard_normal((CONTRASTS, len(flat))) * known)
    dense = inference.contrast(v.view(-1, *theta.shape), v @ flat)
    low, high = inference.conf_int(0.05, simultaneous=True, draws=1000)
    return {
        "contrast": pair.pvalues > 0.05,
        "dense contrast": dense.pvalues > 0.05,
        "Wald": inference.wald(chosen, flat[chosen]).pvalue > 0.05,
        "simultaneous": ((low <= theta) & (theta <= high)).flatten(1).all(1),
    }


def simulate(setting, seed, layer=None, measure_jointly=None):
    """The mean of each measure over the setting's designs and draws."""
    layer, totals = layer or gi.Debias(setting.norm(), progress=False), defaultdict(list)
    for design in range(setting.designs):
        rng = np.random.default_rng([seed, design, *setting.name.encode()])
        X, y, theta = setting.sample(rng)
        inference = layer(X, y)
        arrays = (*inference.conf_int(0.05), inference.adjusted_pvalues("holm"))
        low, high, holm = (values.flatten(1).numpy() for values in arrays)
        flat = theta.flatten().numpy()
        measures = interval_measures(low, high, holm, flat, setting.block)
        j = np.abs(flat).argmax()
        measures["largest"] = (low[:, j] <= flat[j]) & (flat[j] <= high[:, j])
        if measure_jointly:
            measures |= measure_jointly(inference, theta, rng)
        for key, values in measures.items():
            totals[key].append(np.mean(np.asarray(values)))
    return {key: np.mean(values) for key, values in totals.items()}


def misses(result, longest=None):
    """The measures that lie outside their bounds."""
    bounds = {
        "coverage": (0.93, 0.975),
        "on support": (0.92, 1),
        "Holm error": (0, 0.08),
        "length": (0, longest or np.inf),
    } | dict.fromkeys(JOINT, (0.92, 0.98))
    return [k for k, (low, high) in bounds.items() if not low <= result.get(k, low) <= high]


def row(*cells):
    measure.row(
        *("" if c is None else f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells)
    )


def available(rows, match):
    real = ("eyedata", "riboflavin", "volcano")
    return [s for s in rows if match in s.name and (DATA.is_dir() or not s.name.startswith(real))]


def main_table(rows, seed):
    header("Intervals and single tests", "setting", "draws", *MAIN)
    results = []
    for setting in rows:
        results.append(simulate(setting, seed, measure_jointly=joint_measures))
        row(setting.name, setting.designs * setting.draws, *map(results[-1].get, MAIN))
    header("Joint procedures: the share of draws in which each holds", "setting", *JOINT)
    for setting, result in zip(rows, results, strict=True):
        row(setting.name, *map(result.get, JOINT))
    pairs = zip(rows, results, strict=True)
    return [f"{s.name}: {key}" for s, result in pairs for key in misses(result, s.longest)]


def robust_table(rows, seed):
    columns = ("robust, all", "robust, largest entry", "plain, all", "plain, largest entry")
    header("Coverage under heteroscedastic noise", "setting", *columns)
    missed = []
    for setting in rows:
        layers = (gi.Debias(setting.norm(), robust=on, progress=False) for on in (True, False))
        results = [simulate(setting, seed, layer) for layer in layers]
        cells = [result[key] for result in results for key in ("coverage", "largest")]
        row(setting.name, *cells)
        if max(abs(cell - 0.95) for cell in cells[:2]) > 0.03:
            missed.append(f"{setting.name}: robust")
    return missed


def hard_table(rows, seed):
    columns = (*MAIN, "largest", "Wald")
    header("Harder settings", "setting", "draws", *columns)
    for setting in rows:
        result = simulate(setting, seed, measure_jointly=wald_measure)
        row(setting.name, setting.designs * setting.draws, *map(result.get, columns))


def responses_table(rows, seed):
    columns = (*MAIN[:4], "Wald")
    header("Several responses", "setting", "draws", *columns)
    missed = []
    for setting in rows:
        totals = defaultdict(list)
        for draw in range(setting.draws):
            X, Y, theta = setting.sample(
                np.random.default_rng([seed, draw, *setting.name.encode()])
            )
            inference = gi.infer(X, Y, progress=False)
            arrays = (*inference.conf_int(0.05), inference.adjusted_pvalues("holm"))
            measures = interval_measures(*(v[None].numpy() for v in arrays), theta.numpy())
            measures["Wald"] = inference.wald(range(5), theta[:5]).pvalue.numpy() > 0.05
            for key, values in measures.items():
                totals[key].append(np.mean(values))
        result = {key: np.mean(values) for key, values in totals.items()}
        row(setting.name, setting.draws, *map(result.get, columns))
        missed += [f"{setting.name}: {key}" for key in misses(result)]
    return missed


def lags_table(rows, seed):
    columns = (*MAIN[:2], "length on support", "Wald")
    header("Vector autoregressions", "setting", "responses", *columns)
    missed = []
    for setting in rows:
        totals = defaultdict(list)
        for draw in range(settings.LAGGED_RESPONSES // min(setting.series, 25)):
            X, Y, theta = setting.sample(
                np.random.default_rng([seed, draw, *setting.name.encode()])
            )
            for y, truth in zip(Y.T[:25], theta.T, strict=False):
                inference = gi.infer(X, y, progress=False)
                low, high = inference.conf_int(0.05)
                covered, tested = (low <= truth) & (truth <= high), np.argsort(-abs(truth))[:5]
                accepted = inference.wald(tested.tolist(), truth[tested]).pvalue > 0.05
                found = covered, covered[truth != 0], (high - low)[truth != 0], accepted
                for key, values in zip(columns, found, strict=True):
                    totals[key].append(np.mean(values))
        result = {key: np.mean(values) for key, values in totals.items()}
        row(setting.name, len(totals["Wald"]), *result.values())
        missed += [f"{setting.name}: {key}" for key in columns[:2] if result[key] < 0.92]
    return missed


def paper_table(rows, seed):
    header("The paper's method, with the true σ", "setting", *MAIN[:3])
    for setting in rows:
        layer = gi.Debias(gi.L1(), method=gi.Geometric(sigma=setting.sigma), progress=False)
        result = simulate(replace(setting, designs=8, draws=25), seed, layer)
        row(setting.name, *map(result.get, MAIN[:3]))


def published_table(seed, match):
    """Javanmard and Montanari's table 1. Its lengths fit n and p the other way round."""
    columns = [f"{key}, {who}" for key in MAIN[:3] for who in ("ours", "theirs")]
    header("Beside Javanmard and Montanari (2014), table 1", "n × p", "s", "size", *columns)
    with open(DATA / "ref" / "jm2014_table1.csv") as file:
        for line in csv.DictReader(file):
            n, p, s, size = int(line["p"]), int(line["n"]), int(line["s0"]), float(line["b"])
            if match not in f"{n} × {p}":
                continue
            signal = settings.sparse(s, size, signs=(1,))
            setting = Setting(f"{n} {s} {size}", settings.circulant(n, p), signal, designs=2)
            ours = simulate(replace(setting, draws=100), seed)
            theirs = (float(line[key]) for key in ("cov", "cov_S", "len"))
            pairs = zip(map(ours.get, MAIN[:3]), theirs, strict=True)
            row(f"{n} × {p}", s, line["b"], *(cell for pair in pairs for cell in pair))


def peer_table(rows, seed, draws):
    from benchmarks.inference_peers import PEERS, run_peer

    header(f"Beside other libraries, on the same {draws} draws", "setting", "library", *MAIN[:3])
    for setting in rows:
        setting, totals = replace(setting, draws=1), defaultdict(list)
        for design in range(draws):
            X, y, theta = setting.sample(np.random.default_rng([seed, design]))
            X, y = X.numpy(), y[0].numpy()
            ends = {"torchgeo_inv": gi.infer(X, y).conf_int(0.05)}
            ends |= {peer: run_peer(peer, X, y)[:2] for peer in PEERS}
            for name, (low, high) in ends.items():
                measures = interval_measures(low[None], high[None], low[None], theta.numpy())
                totals[name].append([measures[key].mean() for key in MAIN[:3]])
        for name, values in totals.items():
            row(setting.name, name, *np.mean(values, 0))


def main():
    tables = ("main", "robust", "hard", "responses", "lags", "paper", "published", "peers")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", help=f"of {', '.join(tables)}; by default the first two"
    )
    parser.add_argument("--match", default="", help="only the settings whose name holds this")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--peer-draws", type=int, default=10)
    args = parser.parse_args()
    if not set(args.tables) <= set(tables):
        parser.error(f"tables must be among {', '.join(tables)}")
    seed, match, missed = args.seed, args.match, []
    compared = available(settings.SPARSE[:4], match)
    runs = {
        "main": lambda: main_table(
            available(settings.SPARSE + settings.TWINS + settings.STRUCTURED, match), seed
        ),
        "robust": lambda: robust_table(available(settings.ROBUST, match), seed),
        "hard": lambda: hard_table(available(settings.HARD, match), seed),
        "responses": lambda: responses_table(available(settings.SEVERAL, match), seed),
        "lags": lambda: lags_table([v for v in settings.LAGGED if match in v.name], seed),
        "paper": lambda: paper_table(compared, seed),
        "published": lambda: published_table(seed, match),
        "peers": lambda: peer_table(compared, seed, args.peer_draws),
    }
    for table in args.tables or tables[:2]:
        missed += runs[table]() or []
    if missed:
        sys.exit("\nOutside their bounds:\n  " + "\n  ".join(missed))


if __name__ == "__main__":
    main()
