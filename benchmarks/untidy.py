"""Filling gaps and pooling levels, against a scikit-learn pipeline and against doing neither."""

from functools import partial

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks.harness import Peer, Race, workload

NUMBERS, FACTORS = [f"x{k}" for k in range(16)], [f"g{k}" for k in range(4)]
LEAST = 20


def untidy_frame(model: str, n_rows: int = 1_000_000, missing: float = 0.05) -> pd.DataFrame:
    """Make 16 numbers and 4 factors, each factor with 8 common levels and 30 rare ones."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(NUMBERS), n_rows))
    signal = x.sum(axis=0) / 4 + rng.logistic(size=n_rows)
    columns = {"y": signal if model == "ols" else (signal > 0).astype(int)}
    for name, values in zip(NUMBERS, x, strict=True):
        columns[name] = np.where(rng.random(n_rows) < missing, np.nan, values)
    for name in FACTORS:
        codes = rng.integers(8, size=n_rows)
        codes[rng.choice(n_rows, 300)] = rng.integers(8, 38, 300)
        codes[rng.random(n_rows) < missing] = -1
        columns[name] = pd.Categorical.from_codes(codes, [f"level {k:02}" for k in range(38)])
    return pd.DataFrame(columns)


def pipeline(model: str, frame: pd.DataFrame) -> np.ndarray:
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LinearRegression, LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    steps = make_column_transformer(
        (SimpleImputer(strategy="median", add_indicator=True), NUMBERS),
        (OneHotEncoder(drop="first", min_frequency=LEAST), FACTORS),
    )
    last = LinearRegression() if model == "ols" else LogisticRegression(C=np.inf, tol=1e-6)
    return make_pipeline(steps, last).fit(frame, frame["y"])[-1].coef_.ravel()[: len(NUMBERS)]


def slopes(model: str, frame: pd.DataFrame, **options: object) -> np.ndarray:
    return bh.fit("y ~ .", frame, model, **options).coef[1 : 1 + len(NUMBERS)]


def race(model: str) -> Race:
    frame, complete = untidy_frame(model), untidy_frame(model, missing=0)
    return Race(
        partial(slopes, model, frame, impute=True, lump=LEAST),
        [
            Peer("scikit-learn's pipeline", partial(pipeline, model, frame), 5, 1e-3),
            # These fit other rows or values, so they agree only roughly.
            Peer("betahat, dropping the rows", partial(slopes, model, frame), 0.5, 0.2),
            Peer("betahat, with no gaps", partial(slopes, model, complete), None, 0.2),
        ],
    )


for name in ("ols", "logit"):
    workload("targets", f"impute and lump, {name}, 1M x 20 with 5% missing")(partial(race, name))
