"""`gi.fit` as a scikit-learn regressor. It needs the extra `sklearn`."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from torchgeo_inv.calibration import Calibrated
from torchgeo_inv.front import Fit, fit
from torchgeo_inv.front.folds import Folds
from torchgeo_inv.front.frames import (
    in_order,
    noise_in_order,
    read_frame,
    require_aligned,
    require_ordered,
    unshuffled,
)
from torchgeo_inv.front.noise import NoiseModel
from torchgeo_inv.norms import Norm
from torchgeo_inv.solvers import Solver
from torchgeo_inv.validation import column_names


class AtomicRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A linear model whose coefficients have the structure of an atomic norm.

    The arguments are those of `gi.fit`, where `fit_intercept` is called `intercept`. X is
    `(n, features)`. For one response under a matrix norm, `shape` gives the matrix that a row's
    features make. `cv=None` means five folds, as in scikit-learn.

    Attributes:
        coef_: `(features,)`, or `(responses, features)`.
        intercept_: A number, or one for each response.
        lam_: The λ used.
        result_: The whole `gi.Fit`.

    Example:
        >>> from torchgeo_inv.sklearn import AtomicRegressor
        >>> X = np.random.default_rng(0).standard_normal((50, 80))
        >>> int(AtomicRegressor().fit(X, 3 * X[:, 7]).coef_.argmax())
        7
    """

    def __init__(
        self,
        norm: Norm | None = None,
        lam: Literal["cv", "noise"] | float | Calibrated = "cv",
        *,
        shape: tuple[int, ...] | None = None,
        program: Literal["penalized", "dantzig"] = "penalized",
        noise: NoiseModel = "correlated",
        fit_intercept: bool = True,
        standardize: bool = True,
        cv: Folds = 5,
        refit: bool = False,
        solver: Solver | None = None,
    ) -> None:
        self.norm, self.lam, self.shape, self.program, self.noise = norm, lam, shape, program, noise
        self.fit_intercept, self.standardize, self.cv = fit_intercept, standardize, cv
        self.refit, self.solver = refit, solver

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to X, `(n, features)`, and y, `(n,)` or `(n, responses)`."""
        require_aligned(X, y=y, sample_weight=sample_weight, cv=self.cv)
        require_ordered(self.norm, column_names(X), column_names(y))
        features, target = self._checked(X, y=y, multi_output=True, y_numeric=True)
        if self.shape is not None and np.prod(self.shape) != self.n_features_in_:
            raise ValueError(f"shape is {self.shape}, but X has {self.n_features_in_} features")
        if self.shape is not None and len(self.shape) > 1 and target.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"shape is for one response, but y has {target.shape[1]}. Leave it out, and the "
                "norm applies to the (features, responses) matrix"
            )
        options = self.get_params(deep=False)
        options["noise"] = noise_in_order(self.noise, column_names(y))
        shape, intercept = options.pop("shape"), options.pop("fit_intercept")
        design = features if shape is None else features.reshape(-1, *shape)
        result = fit(design, target, intercept=intercept, sample_weight=sample_weight, **options)
        coef = np.asarray(result.coef).reshape(self.n_features_in_, *target.shape[1:])
        # `dataclasses.replace` would read σ, and so start its search.
        fields: dict[str, Any] = {**vars(result), "names": column_names(X)}
        self.result_ = Fit(**fields)
        self.coef_, self.intercept_, self.lam_ = coef.T, result.intercept, result.lam
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """X·coef_ᵀ + intercept_. A data frame's columns are matched by name."""
        check_is_fitted(self)
        # scikit-learn records the names only if they are strings.
        named = tuple(getattr(self, "feature_names_in_", ()))
        X = in_order(X, "X", named) if named else unshuffled(X, "X", self.result_.names)
        return self._checked(X, reset=False) @ self.coef_.T + self.intercept_

    def _checked(self, X: ArrayLike, **options: Any) -> Any:
        try:
            return validate_data(self, X, accept_sparse=["csr", "csc", "coo"], **options)
        except TypeError, ValueError:
            read_frame(X, "X")  # If a column is to blame, this error names it.
            raise

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.shape is None
        return tags
