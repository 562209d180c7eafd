"""Thousands of small fits, one for each group of rows."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm

import betahat as bh
from benchmarks.harness import Peer, Race, workload

grouped = partial(workload, "fits by group")

_COLUMNS = [f"x{k}" for k in range(5)]
_FORMULA = f"y ~ {' + '.join(_COLUMNS)}"


def _groups(model: str, n_groups: int = 10_000, size: int = 100) -> pl.DataFrame:
    """Make groups with slopes of their own, and their rows in no order."""
    rng = np.random.default_rng(0)
    group = rng.permutation(n_groups * size) // size
    x = rng.normal(size=(len(group), len(_COLUMNS)))
    eta = np.vecdot(x, rng.normal(0, 0.25, (n_groups, len(_COLUMNS)))[group])
    y = {
        "ols": eta + rng.normal(size=len(eta)),
        "logit": 1 * (rng.logistic(size=len(eta)) < eta),
        "poisson": rng.poisson(np.exp(eta + 1)),
    }[model]
    return pl.DataFrame({"group": group, "y": y, **dict(zip(_COLUMNS, x.T, strict=True))})


def _ours(model: str, frame: pl.DataFrame) -> pl.Series:
    return bh.fit(_FORMULA, frame, model, by="group").tidy()["std_error"]


@grouped("OLS, 10,000 fits of 100 x 5")
def least_squares() -> Race:
    import polars_ds as pds

    frame = _groups("ols")

    def polars_ds() -> np.ndarray:
        report = pds.lin_reg_report(*_COLUMNS, target="y", add_bias=True).alias("report")
        table = frame.group_by("group").agg(report).sort("group").explode("report").unnest("report")
        return np.roll(table["std_err"].to_numpy().reshape(-1, 6), 1, axis=1)  # intercept first

    return Race(partial(_ours, "ols", frame), [Peer("polars-ds", polars_ds, 4)])


@grouped("OLS, 10,000 fits of 20 rows that lack levels of a factor")
def lacking_levels() -> Race:
    frame = _groups("ols", size=20)
    levels = np.random.default_rng(1).choice(list("abcdefghij"), len(frame))
    frame = frame.select("group", "y", "x0", f=levels)

    def loop() -> list[float]:
        return [
            sm.OLS(rows["y"], pd.get_dummies(rows[["x0", "f"]], dtype=float)).fit().bse["x0"]
            for _, rows in frame.to_pandas().groupby("group")
        ]

    def ours() -> pl.Series:
        return bh.ols("y ~ x0 + f", frame, by="group").tidy().filter(term="x0")["std_error"]

    return Race(ours, [Peer("statsmodels, in a loop", loop)])


def _against_a_loop(model: str, theirs: type) -> Race:
    frame = _groups(model)

    def loop() -> list[np.ndarray]:
        return [
            theirs(rows["y"], sm.add_constant(rows[_COLUMNS])).fit(disp=0).bse
            for _, rows in frame.to_pandas().groupby("group")
        ]

    return Race(partial(_ours, model, frame), [Peer("statsmodels, in a loop", loop, 50)])


@grouped("Logit, 10,000 fits of 100 x 5")
def logit() -> Race:
    return _against_a_loop("logit", sm.Logit)


@grouped("Poisson, 10,000 fits of 100 x 5")
def poisson() -> Race:
    return _against_a_loop("poisson", sm.Poisson)
