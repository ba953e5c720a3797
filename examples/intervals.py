"""Intervals and tests: a sparse regression with twin columns, and a matrix with holes."""

import numpy as np

import torchgeo_inv as gi

rng = np.random.default_rng(0)

# 150 samples of 400 genes. Genes 0, 1 and 2 matter; gene 3 is a near copy of gene 2.
X = rng.standard_normal((150, 400))
X[:, 3] = X[:, 2] + 0.05 * rng.standard_normal(150)
y = 4 + X[:, 0] - 0.7 * X[:, 1] + X[:, 2] + rng.standard_normal(150)
names = [f"gene{j}" for j in range(400)]

inference = gi.infer(X, y, names=names)
print(inference.summary(rows=5))

# The data cannot say which twin acts, but they determine the pair's sum.
print()
print(gi.infer(X, y, names=names, coords=["gene2", "gene3"]))
print()
print(inference.contrast({"gene2": 1, "gene3": 1}))
print(f"\nBoth twins zero: p = {inference.wald(['gene2', 'gene3']).pvalue:.1g}")

# A matrix of rank 2, with 60% of its entries missing.
truth = rng.standard_normal((80, 2)) @ rng.standard_normal((2, 60))
noisy = truth + 0.3 * rng.standard_normal(truth.shape)
completed = gi.infer(np.where(rng.random(truth.shape) < 0.4, noisy, np.nan), norm=gi.Nuclear())
low, high = completed.conf_int(0.05)
inside = np.mean((low <= truth) & (truth <= high))
print(f"\nCompletion of rank {completed.rank}: {inside:.1%} of the entries lie in their interval")
