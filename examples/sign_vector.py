"""150 signs, from 120 noisy measurements."""

import numpy as np
from pictures import compare, error

import torchgeo_inv as gi

rng = np.random.default_rng(0)
theta = rng.choice([-1.0, 1.0], 150)
X = rng.standard_normal((120, 150))
y = X @ theta + 0.5 * rng.standard_normal(120)

layer = gi.Dantzig(gi.LInf(), gi.Calibrated(sigma=0.5))
solution = layer.solve(X, y)
signs = layer.refit(X, y, solution).numpy()
print(f"error {error(solution.theta, theta)}; {(signs != theta).sum()} wrong signs after rounding")
compare(__file__, truth=theta, estimate=solution.theta, rounded=signs)
