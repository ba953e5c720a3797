"""Ten non-zeros among 500, from 120 noisy measurements."""

import numpy as np
from pictures import compare, error

import torchgeo_inv as gi

rng = np.random.default_rng(0)
theta = np.zeros(500)
theta[rng.choice(500, 10, replace=False)] = rng.choice([-1, 1], 10)
X = rng.standard_normal((120, 500))
y = X @ theta + 0.5 * rng.standard_normal(120)

shrunken, refitted = gi.fit(X, y).coef, gi.fit(X, y, refit=True).coef
print(f"error {error(shrunken, theta)}, and {error(refitted, theta)} refitted")
compare(__file__, truth=theta, estimate=shrunken, refitted=refitted)
