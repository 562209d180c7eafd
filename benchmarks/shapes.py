"""Shapes, interfaces and kinds of data other than those of the targets."""

import gzip
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.formula.api as smf

import betahat as bh
from benchmarks.classification import generative_race, multinomial_race
from benchmarks.data import estimates, make, predictors, stacked, with_errors
from benchmarks.files import scratch
from benchmarks.harness import Peer, Race, workload
from benchmarks.regression import glum, logit_race

shape = partial(workload, "shapes")


def intelex(x: Any, y: Any, weights: Any = None) -> np.ndarray:
    from sklearnex.linear_model import LinearRegression

    return stacked(LinearRegression().fit(x, y, weights))


def ols_race(
    data: Any, peer: Callable[[], np.ndarray], goal: float | None = None, **options: str
) -> Race:
    return Race(
        lambda: estimates(bh.ols("y ~ .", data, **options)),
        [Peer("scikit-learn-intelex (no errors)", peer, goal, 1e-4)],
    )


def ols_shape(n_rows: int, n_columns: int) -> Race:
    made = make(n_rows, n_columns)
    frame = made.pandas(made.number())
    return ols_race(frame, lambda: intelex(predictors(frame), frame["y"]))


def logit_shape(n_rows: int, n_columns: int, constant: float = -1.0) -> Race:
    made = make(n_rows, n_columns)
    return logit_race(made.pandas(made.event(constant)))


for label, size in {
    "100 x 5": (100, 5),
    "10,000 x 10": (10_000, 10),
    "10M x 2": (10_000_000, 2),
    "50,000 x 1,000": (50_000, 1000),
}.items():
    shape(f"OLS {label}")(partial(ols_shape, *size))
    shape(f"Logit {label}")(partial(logit_shape, *size))
shape("Logit 1M x 10, one event in 10,000")(partial(logit_shape, 1_000_000, 10, -9.6))
shape("Multinomial 200k x 10, 50 classes")(partial(multinomial_race, 200_000, 10, 50, None))
shape("LDA 1M x 20, 50 classes")(partial(generative_race, "lda", (1_000_000, 20, 50)))
shape("Naive Bayes 1M x 20, 5 classes")(partial(generative_race, "naive_bayes", (1_000_000, 20, 5)))


def interface(kind: str) -> Race:
    made = make(1_000_000, 20)
    frame = made.polars(made.number())
    x, y, path = frame.drop("y").to_numpy(order="c"), frame["y"].to_numpy(), scratch() / "rows"
    if kind in ("CSV", "Parquet"):
        getattr(frame, f"write_{kind.lower()}")(path)

        def read_and_fit() -> np.ndarray:
            rows = getattr(pl, f"read_{kind.lower()}")(path)
            return intelex(rows.drop("y").to_numpy(), rows["y"].to_numpy())

        return ols_race(path, read_and_fit, 1)
    data = {"Arrow": frame.to_arrow(), "a 2-D array": {"x": x, "y": y}}.get(kind)
    race = ols_race(data, lambda: intelex(x, y), 1)
    if data is None:
        from betahat.sklearn import LinearRegression

        return Race(lambda: stacked(LinearRegression().fit(x, y)), race.peers)
    return race


for kind in ("Arrow", "a 2-D array", "betahat.sklearn", "CSV", "Parquet"):
    shape(f"OLS 1M x 20 through {kind}")(partial(interface, kind))


def csv_shape(n_rows: int, n_columns: int, kind: str = "") -> Race:
    made = make(n_rows, n_columns)
    frame, path = made.polars(made.number()), scratch() / "rows"
    factors = ["g", "h"] if kind == "text" else []
    frame = frame.with_columns(
        pl.Series(name, made.rng.choice(["east", "north", "south", "west"], n_rows))
        for name in factors
    )
    text = frame.write_csv(float_precision=6, quote_style="non_numeric").encode()
    path.write_bytes(gzip.compress(text, 1) if kind == "gzip" else text)
    used = ["x0", "x1", "x2"] if kind == "few" else frame.drop("y").columns

    def read_and_fit() -> np.ndarray:
        rows = pl.read_csv(path, columns=[*used, "y"])
        x = rows.drop("y").to_dummies(factors).drop(f"{name}_east" for name in factors)
        return intelex(x.to_numpy(), rows["y"].to_numpy())

    return Race(
        lambda: estimates(bh.ols(f"y ~ {' + '.join(used)}", path)),
        [Peer("scikit-learn-intelex (no errors)", read_and_fit, None, 1e-4)],
    )


shape("OLS through CSV: 2M x 5 and two quoted factors")(partial(csv_shape, 2_000_000, 5, "text"))
shape("OLS through CSV: 40,000 x 500")(partial(csv_shape, 40_000, 500))
shape("OLS through CSV: 3 of 100 columns, 200k rows")(partial(csv_shape, 200_000, 100, "few"))
shape("OLS through CSV: 500k x 20, gzip")(partial(csv_shape, 500_000, 20, "gzip"))


@shape("OLS 1M x 20, 5% of rows with a missing value")
def missing() -> Race:
    made = make(1_000_000, 20)
    frame = made.pandas(made.number())
    frame = frame.mask(made.rng.random(frame.shape) < 0.0025)

    def peer() -> np.ndarray:
        complete = frame.dropna()
        return intelex(predictors(complete), complete["y"])

    return ols_race(frame, peer)


@shape("OLS 1M x 20, weights")
def weighted() -> Race:
    made = make(1_000_000, 20)
    frame, weights = made.pandas(made.number()), made.rng.uniform(0.5, 2, 1_000_000)
    peer = partial(intelex, predictors(frame), frame["y"], weights)
    return ols_race(frame.assign(w=weights), peer, weights="w")


def factor_race(frame: pd.DataFrame) -> Race:
    def peer() -> np.ndarray:
        text = dict.fromkeys(frame.select_dtypes("str"), "category")
        return glum(frame.astype(text), "normal")

    return Race(lambda: estimates(bh.ols("y ~ .", frame)), [Peer("glum", peer, None, 1e-4)])


@shape("OLS 1M, 5 numbers and text of 100 and 8 levels")
def text() -> Race:
    made = make(1_000_000, 5).with_factors(a=100, b=8)
    return factor_race(made.pandas(made.number()).astype({"a": "str", "b": "str"}))


@shape("OLS 1M, 5 numbers and 5,000 levels")
def many_levels() -> Race:
    made = make(1_000_000, 5).with_factors(a=5000)
    return factor_race(made.pandas(made.number()))


def statsmodels_race(formula: str, frame: pd.DataFrame) -> Race:
    peer = Peer("statsmodels", lambda: smf.ols(formula, frame).fit().ssr)
    return Race(lambda: bh.ols(formula, frame).deviance, [peer])


@shape("OLS 1M, a spline and interactions")
def splines() -> Race:
    made = make(1_000_000, 3).with_factors(a=8)
    return statsmodels_race("y ~ bs(x0, df=6) + x1 * a + x1:x2", made.pandas(made.number()))


@shape("OLS 1M x 10, ill-conditioned")
def ill_conditioned() -> Race:
    made = make(1_000_000, 10)
    frame = made.pandas(made.number())
    frame["x9"] = frame["x0"] + frame["x1"] + 1e-5 * made.rng.standard_normal(len(frame))
    return statsmodels_race(made.formula, frame)


@shape("Logit 1M x 10, a level without events")
def separated() -> Race:
    made = make(1_000_000, 10).with_factors(a=20)
    frame = made.pandas(made.event() * (made.columns["a"] != "l0007"))
    # glum returns a finite estimate for that level, so only the slopes are compared.
    peer = Peer("glum (misses it)", lambda: glum(frame, "binomial")[1:11], None, 1e-2)
    return Race(lambda: estimates(bh.logit("y ~ .", frame))[1:11], [peer])


@shape("Clustered errors 1M x 10, 10,000 groups")
def clustered() -> Race:
    made = make(1_000_000, 10)
    frame = made.pandas(made.number()).assign(firm=made.rng.integers(10_000, size=1_000_000))

    def peer() -> np.ndarray:
        model = smf.ols(made.formula, frame)
        return with_errors(model.fit(cov_type="cluster", cov_kwds={"groups": frame["firm"]}))

    return Race(
        lambda: estimates(bh.ols(made.formula, frame, cluster="firm")), [Peer("statsmodels", peer)]
    )
