"""Other libraries' de-biased Lasso, run under the interpreter that PEER_PYTHON names.

The scripts set that. This file is also the script that it runs, so it needs no torch.
"""

import io
import os
import subprocess
import sys
import time
import warnings

import numpy as np


def hidimstat(X, y):
    from hidimstat import DesparsifiedLasso

    def run(X):
        model = DesparsifiedLasso(preconfigure_model_x_path=None, random_state=0).fit(X, y)
        model.importance()
        return model.confidence_bound_min_, model.confidence_bound_max_

    return run


def econml(X, y):
    from econml.sklearn_extensions.linear_model import DebiasedLasso

    def run(X):
        model = DebiasedLasso()
        model.fit(X, y)
        return model.coef__interval(alpha=0.05)

    return run


PEERS = {"hidimstat": hidimstat, "econml": econml}


def run_peer(name, X, y):
    """The ends of the peer's 95% intervals, and its seconds without imports or a first call."""
    data = io.BytesIO()
    np.savez(data, X=X, y=y)
    command = [os.environ["PEER_PYTHON"], "-P", __file__, name]
    done = subprocess.run(command, input=data.getvalue(), stdout=subprocess.PIPE, check=True)
    result = np.load(io.BytesIO(done.stdout))
    return result["low"], result["high"], float(result["seconds"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    given = np.load(io.BytesIO(sys.stdin.buffer.read()))
    run = PEERS[sys.argv[1]](given["X"], given["y"])
    run(given["X"][:, :5])
    start = time.perf_counter()
    low, high = run(given["X"])
    answer = io.BytesIO()
    np.savez(answer, low=low, high=high, seconds=time.perf_counter() - start)
    sys.stdout.buffer.write(answer.getvalue())
