"""A covariance matrix as a sparse part plus two common factors.

Each entry of the sample covariance is one noisy measurement of the same entry of the truth.
"""

import numpy as np
from pictures import compare, error

import torchgeo_inv as gi

rng = np.random.default_rng(0)
n, p = 3000, 40
loadings = rng.choice([-0.5, 0.5], (p, 2))
low_rank, sparse = loadings @ loadings.T, np.kron(np.eye(p // 2), [[1.0, 0.6], [0.6, 1.0]])
sample = np.cov(rng.multivariate_normal(np.zeros(p), sparse + low_rank, n).T)

X = gi.Entries(*np.divmod(np.arange(p * p), p), (p, p))
noise = gi.Calibrated(sigma=sample.diagonal().mean() / np.sqrt(n))
layer = gi.Dantzig(gi.SparsePlusLowRank(gamma=0.25), noise)
S, L = layer.solve(X, sample.ravel()).latent
print(f"error {error(S, sparse)} in the sparse part, and {error(L, low_rank)} in the low-rank part")
compare(
    __file__, true_sparse=sparse, estimated_sparse=S, true_low_rank=low_rank, estimated_low_rank=L
)
