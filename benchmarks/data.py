"""Made-up data: correlated columns with unequal scales and offsets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import polars as pl


@dataclass(frozen=True)
class Made:
    """Columns, and standard scores of the numeric ones from which to make responses."""

    columns: dict[str, Any]
    scores: np.ndarray
    signal: np.ndarray
    rng: np.random.Generator

    def with_factors(self, **sizes: int) -> "Made":
        """Add categorical columns with these numbers of levels, each with an effect."""
        columns, signal = dict(self.columns), self.signal
        for name, size in sizes.items():
            codes = self.rng.integers(size, size=len(signal))
            signal = signal + self.rng.normal(0, 0.3, size)[codes]
            columns[name] = pd.Categorical.from_codes(codes, [f"l{k:04}" for k in range(size)])
        return Made(columns, self.scores, signal, self.rng)

    def number(self) -> np.ndarray:
        """Return a numeric response."""
        return self.signal + self.rng.standard_normal(len(self.signal))

    def event(self, constant: float = -1.0) -> np.ndarray:
        """Return a response of 0 and 1."""
        return (self.rng.logistic(size=len(self.signal)) < self.signal + constant).astype(np.int64)

    def classes(self, count: int) -> np.ndarray:
        """Return a response of `count` classes."""
        weights = self.rng.standard_normal((count, len(self.scores))) / np.sqrt(len(self.scores))
        return (weights @ self.scores + self.rng.gumbel(size=(count, len(self.signal)))).argmax(0)

    def pandas(self, y: np.ndarray) -> pd.DataFrame:
        """Return the columns and a response `y`."""
        return pd.DataFrame(self.columns | {"y": y})

    def polars(self, y: np.ndarray) -> pl.DataFrame:
        """Return the numeric columns and a response `y`."""
        return pl.DataFrame(self.columns | {"y": y})

    @property
    def formula(self) -> str:
        """The formula with every column."""
        return "y ~ " + " + ".join(self.columns)


def make(n_rows: int, n_columns: int, seed: int = 0) -> Made:
    """Make numeric columns."""
    rng = np.random.default_rng(seed)
    scores = rng.standard_normal((n_columns, n_rows))
    scores += 0.6 * rng.standard_normal(n_rows)
    signal = rng.standard_normal(n_columns) / np.sqrt(n_columns) @ scores
    scales, offsets = 10 ** rng.uniform(-1, 2, n_columns), rng.uniform(-100, 100, n_columns)
    columns = {f"x{j}": scores[j] * scales[j] + offsets[j] for j in range(n_columns)}
    return Made(columns, scores, signal, rng)


def predictors(frame: pd.DataFrame) -> pd.DataFrame:
    """Return all but the response, which is last, without copying."""
    return frame.iloc[:, :-1]


def estimates(fit: Any) -> np.ndarray:
    """Return a betahat fit's coefficients, having paid for its standard errors too."""
    assert fit.std_error.shape == fit.coef.shape
    return np.asarray(fit.coef)


def stacked(estimator: Any) -> np.ndarray:
    """Return a scikit-learn style estimator's coefficients, the intercept first."""
    return np.append(estimator.intercept_, estimator.coef_)


def with_errors(results: Any) -> np.ndarray:
    """Return a statsmodels fit's coefficients, having paid for its standard errors too."""
    assert results.bse.shape == results.params.shape
    return np.asarray(results.params)
