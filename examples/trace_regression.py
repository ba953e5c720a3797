"""A 20 × 20 matrix of rank 2, from 250 noisy inner products."""

import numpy as np
from pictures import compare, error

import torchgeo_inv as gi

rng = np.random.default_rng(0)
theta = rng.standard_normal((20, 2)) @ rng.standard_normal((2, 20))
X = rng.standard_normal((250, 20, 20))
y = np.tensordot(X, theta) + 0.5 * rng.standard_normal(250)

fit = gi.fit(X, y, gi.Nuclear())
print(f"error {error(fit.coef, theta)}; σ estimated at {fit.sigma:.2f}")
compare(__file__, truth=theta, estimate=fit.coef)
