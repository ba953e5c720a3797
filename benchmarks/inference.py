"""The speed and memory of inference, as ratios from one run."""

import time
from dataclasses import replace

import numpy as np

import torchgeo_inv as gi
from benchmarks.inference_peers import PEERS, run_peer
from benchmarks.inference_settings import SPARSE
from benchmarks.measure import DATA, header, in_child, megabytes, row, timed


def riboflavin():
    data = np.load(DATA / "riboflavin.npz")
    yield None
    start = time.perf_counter()
    gi.infer(data["X"], data["y"], progress=False).summary()
    yield time.perf_counter() - start, megabytes("VmHWM")


def seconds(call):
    return timed(call)[0]


def speed_row(setting):
    X, y, _ = replace(setting, draws=200).sample(np.random.default_rng(1000))
    layer = gi.Debias(gi.L1())
    ours = seconds(lambda: gi.infer(X.numpy(), y[0].numpy()).conf_int())
    one, many = (seconds(lambda y=part: layer(X, y).conf_int()) for part in (y[0], y))
    peers = [run_peer(name, X.numpy(), y[0].numpy())[2] for name in PEERS]
    ratios = (f"{theirs / ours:.0f}× ({theirs:.2f} s)" for theirs in peers)
    row(setting.name, f"{1e3 * ours:.0f} ms", *ratios, f"{many / one:.1f}× ({1e3 * many:.0f} ms)")


def main():
    columns = [f"faster than {name}" for name in PEERS]
    header("All 500 intervals at 200 × 500", "design", "gi.infer", *columns, "200 responses / one")
    for setting in SPARSE[:2]:
        speed_row(setting)
    if DATA.is_dir():
        ((elapsed, peak),) = in_child(riboflavin, limit=600)
        print(f"\nAll of riboflavin: {elapsed:.1f} s, and {peak:.0f} MB for the whole process")
