"""A sparse θ and a few gross outliers in y, told apart by one ℓ1 program.

The model is y = Xθ + √n·e + noise, so the outliers e are further coefficients on an identity.
"""

import numpy as np
from pictures import compare, error

import torchgeo_inv as gi

rng = np.random.default_rng(0)
n, p = 200, 300
theta, outliers = np.zeros(p), np.zeros(n)
theta[rng.choice(p, 8, replace=False)] = rng.choice([-3, 3], 8)
outliers[rng.choice(n, 12, replace=False)] = rng.choice([-8, 8], 12)
X = rng.standard_normal((n, p))
y = X @ theta + outliers + 0.2 * rng.standard_normal(n)

design = np.c_[X, np.sqrt(n) * np.eye(n)]
layer = gi.Dantzig(gi.L1())
both = layer.refit(design, y, layer.solve(design, y)).numpy()
plain = layer.refit(X, y, layer.solve(X, y))
print(f"error {error(both[:p], theta)}, against {error(plain, theta)} if the outliers are ignored")
compare(
    __file__,
    true_θ=theta,
    estimated_θ=both[:p],
    true_outliers=outliers,
    estimated_outliers=np.sqrt(n) * both[p:],
)
