"""Other libraries' de-biased Lasso."""

import time
import warnings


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
    run = PEERS[name](X, y)
    with warnings.catch_warnings(action="ignore"):
        run(X[:, :20])
        start = time.perf_counter()
        low, high = run(X)
    return low, high, time.perf_counter() - start
