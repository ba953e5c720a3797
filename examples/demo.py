"""Fit a sparse model, tune λ by gradient, and print confidence intervals."""

import argparse
import time

import numpy as np
import pandas as pd
import torch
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


def tune_by_gradient(X, y, folds=5, steps=30):
    """Descend the cross-validated error, with the folds as one batch through the layer."""
    X, y = torch.tensor(X.to_numpy(float)), torch.tensor(y, dtype=torch.float64)
    spread = X.std(0, correction=0)
    X, y = (X - X.mean(0)) / spread.where(spread > 0, 1.0), y - y.mean()
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    held = order[: len(y) // folds * folds].view(folds, -1)
    kept = torch.stack([order[~torch.isin(order, rows)] for rows in held])
    X_train, y_train, X_test, y_test = X[kept], y[kept], X[held], y[held]

    lam_max = gi.Dantzig(gi.L1()).lam_max(X, y)
    layer = gi.Dantzig(gi.L1(), lam=lam_max / 2, learn_lam=True)
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.2, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    # With correlated columns the error is rough in λ. Its mean over a band of λ is smoother.
    band = torch.logspace(-0.25, 0.25, 5)[:, None]
    for step in range(steps + 1):
        theta = layer(X_train, y_train, lam=layer.lam * band)
        loss = ((X_test @ theta[..., None])[..., 0] - y_test).square().mean()
        if step % 10 == 0:
            print(f"   step {step:2}   λ = {layer.lam:<9.4g} held-out squared error {loss:.4g}")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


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
