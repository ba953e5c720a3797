"""A 20 × 20 orthogonal matrix, from 340 noisy inner products."""

import numpy as np
from pictures import compare, error

import torchgeo_inv as gi

rng = np.random.default_rng(0)
theta = np.linalg.qr(rng.standard_normal((20, 20)))[0]
X = rng.standard_normal((340, 20, 20))
y = np.tensordot(X, theta) + 0.1 * rng.standard_normal(340)

layer = gi.Dantzig(gi.Spectral(), gi.Calibrated(sigma=0.1))
solution = layer.solve(X, y)
rounded = layer.refit(X, y, solution)
print(f"error {error(solution.theta, theta)}, and {error(rounded, theta)} after rounding")
compare(__file__, truth=theta, estimate=solution.theta, rounded=rounded)
