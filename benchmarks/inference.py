"""The speed and memory of inference, as ratios from one run: python -m benchmarks.inference."""

import subprocess
import sys
import timeit
from dataclasses import replace

import numpy as np

import torchgeo_inv as gi
from benchmarks.coverage import header, row
from benchmarks.inference_peers import PEERS, run_peer
from benchmarks.inference_settings import DATA, SPARSE

RIBOFLAVIN = """
import resource, sys, time
import numpy as np, torchgeo_inv as gi
data, start = np.load(sys.argv[1]), time.perf_counter()
gi.infer(data["X"], data["y"], progress=False).summary()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def seconds(call):
    call()
    return float(np.median(timeit.repeat(call, number=1, repeat=7)))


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
    for setting in SPARSE[:3]:
        speed_row(setting)
    if DATA.is_dir():
        command = [sys.executable, "-c", RIBOFLAVIN, DATA / "riboflavin.npz"]
        elapsed, peak = map(float, subprocess.check_output(command).split())
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        print(f"\nAll of riboflavin: {elapsed:.1f} s, and {megabytes:.0f} MB for the whole process")


if __name__ == "__main__":
    main()
