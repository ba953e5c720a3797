"""Several responses with correlated noise: held-out error beside scikit-learn, and intervals.

By default the data are simulated. Pass an .npz file with X and Y, and optionally their names as
X_cols and Y_cols, for your own: the yeast cell-cycle data of R's spls package, for instance.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoCV, MultiTaskLassoCV

import torchgeo_inv as gi

rng = np.random.default_rng(0)
if len(sys.argv) > 1:
    data = np.load(sys.argv[1])
    X, Y = (pd.DataFrame(data[key], columns=data.get(f"{key}_cols")) for key in "XY")
else:
    # Six responses, each with its own few predictors, share most of their noise.
    X = pd.DataFrame(rng.standard_normal((100, 60))).add_prefix("x")
    theta = rng.standard_normal((60, 6)) * (rng.random((60, 6)) < 0.08)
    Y = (
        X @ theta + rng.standard_normal((100, 1)) + 0.3 * rng.standard_normal((100, 6))
    ).add_prefix("y")

test = rng.random(len(X)) < 0.25
train = X[~test], Y[~test]
predictions = {
    "gi.fit": gi.fit(*train).predict(X[test]),
    "gi.fit, independent noise": gi.fit(*train, noise="independent").predict(X[test]),
    "gi.fit, one support": gi.fit(*train, gi.GroupL2(Y.shape[1], ndim=2)).predict(X[test]),
    "LassoCV for each": np.column_stack(
        [LassoCV(max_iter=10_000).fit(train[0], train[1][y]).predict(X[test]) for y in Y]
    ),
    "MultiTaskLassoCV": MultiTaskLassoCV(max_iter=10_000).fit(*train).predict(X[test]),
}
for name, predicted in predictions.items():
    print(f"{name:<26} held-out error {np.mean((predicted - Y[test].to_numpy()) ** 2):.4f}")

inference = gi.infer(X, Y)
print(inference.summary(rows=5))
column = inference.names[inference.pvalues.argmin()][0]
print(f"{column} acts on no response: p = {inference.wald([(column, y) for y in Y]).pvalue:.1g}")
