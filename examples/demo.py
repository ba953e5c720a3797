"""Fit a sparse model, tune λ by gradient, and print confidence intervals."""

import argparse
import time

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import PolynomialFeatures

import torchgeo_inv as gi


def diabetes():
    """Efron, Hastie, Johnstone and Tibshirani's 442 patients: ten variables and their products."""
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    products = PolynomialFeatures(include_bias=False).set_output(transform="pandas")
    # Sex takes two values, so its square says nothing new.
    return products.fit_transform((X - X.mean()) / X.std()).drop(columns="sex^2"), y.to_numpy()


def read(path):
    data = np.load(path)
    return pd.DataFrame(data["X"], columns=data.get("X_cols")), data["y"].ravel()


def tune_by_gradient(X, y):
    """Descend the cross-validated error, with the folds as one batch through the layer."""
    standardised = ((X - X.mean()) / X.std(ddof=0)).fillna(0)
    tuned = gi.tune(gi.Dantzig(gi.L1()), standardised, y - y.mean())
    for step, lam in enumerate(tuned.history.lam[:4]):
        loss, slope = tuned.history.loss[step], tuned.history.slope[step]
        print(f"   step {step + 1}: λ = {lam:<9.4g} slope {slope:<+10.3g} squared error {loss:.4g}")
    print(f"   best of {len(tuned.history)} steps: λ = {tuned.lam:.4g}, error {tuned.loss:.4g}")


def main():
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument(
        "data",
        nargs="?",
        help="an .npz file with X, y and optionally the names X_cols; by default, diabetes data",
    )
    path = parser.parse_args().data
    try:
        X, y = diabetes() if path is None else read(path)
    except (OSError, KeyError, ValueError) as error:
        parser.error(f"cannot read X and y from {path}: {error}")
    start = time.perf_counter()
    print(f"{path or 'Diabetes'}: {X.shape[0]} samples, {X.shape[1]} features")

    print("\n1. The Dantzig selector, with λ by cross-validation")
    fit = gi.fit(X, y, program="dantzig")
    strongest = np.argsort(-np.abs(fit.coef) * X.std().to_numpy())[
        : min(5, np.count_nonzero(fit.coef))
    ]
    print(f"   λ = {fit.lam:.4g}, σ = {fit.sigma:.4g}, {np.count_nonzero(fit.coef)} features kept")
    print(
        f"   held-out squared error {fit.cv.errors.min():.4g}, against a variance of {y.var():.4g}"
    )
    print("   strongest: " + ", ".join(f"{X.columns[j]} ({fit.coef[j]:+.3g})" for j in strongest))

    print("\n2. λ by gradient, through the layer")
    tune_by_gradient(X, y)

    print("\n3. 95% confidence intervals\n")
    print(gi.infer(X, y).summary(rows=10))
    print(f"\nDone in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
