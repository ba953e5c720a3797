"""A 60 × 60 matrix of rank 3, from 40% of its entries."""

import numpy as np
from pictures import compare, error

import torchgeo_inv as gi

rng = np.random.default_rng(0)
theta = rng.standard_normal((60, 3)) @ rng.standard_normal((3, 60))
Y = theta + 0.2 * rng.standard_normal(theta.shape)
Y[rng.random(theta.shape) > 0.4] = np.nan

fit = gi.fit(Y, norm=gi.Nuclear())
completed = fit.coef + fit.intercept
print(f"error {error(completed, theta)}")
compare(__file__, truth=theta, observed=Y, estimate=completed)
