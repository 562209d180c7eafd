"""Calls on a few rows, whose time is nearly all overhead."""

import io
from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
import statsmodels.api as sm

import betahat as bh
from benchmarks.data import make, predictors
from benchmarks.harness import Peer, Race, best_time, require_agreement, timed, workload

small = partial(workload, "small calls")

_MOST_MICROSECONDS = 100  # for a record


@workload("one row", "Predicting one row")
def one_row() -> Iterator[str]:
    made = make(1_000, 4).with_factors(g=3)
    frame = made.pandas(made.number()).astype({"g": str})
    fit = bh.ols(made.formula, frame)
    of_file = bh.ols(made.formula, io.StringIO(frame.to_csv(index=False)))
    row, expected = predictors(frame)[:1], fit.predict(frame)[:1]
    record = row.to_dict("records")[0]
    calls = {
        "A record": partial(fit.predict, record),
        "A record, for a model of a CSV file": partial(of_file.predict, record),
        "Polars": partial(fit.predict, pl.from_pandas(row)),
        "pandas": partial(fit.predict, row),
    }
    for name, call in calls.items():
        require_agreement(name, "the whole frame", call(), expected, 1e-10)
        microseconds, target = 1e6 * best_time(call, timed(call)[0]), ""
        if "record" in name:
            target = f"{_MOST_MICROSECONDS}{', missed' * (microseconds > _MOST_MICROSECONDS)}"
        yield f"| {name} | {microseconds:.0f} | {target} |"


@small("augment, 300 x 10")
def augment() -> Race:
    made = make(300, 10)
    frame = made.pandas(made.number())
    ours = bh.ols(made.formula, frame)
    theirs = sm.OLS(frame["y"], sm.add_constant(predictors(frame))).fit()

    def columns_added() -> np.ndarray:
        # Its externally studentised residuals refit once for each row, so they are left out.
        influence = theirs.get_influence()
        return frame.assign(
            fitted=theirs.fittedvalues,
            resid=theirs.resid,
            hat=influence.hat_matrix_diag,
            std_resid=influence.resid_studentized_internal,
            cooks_d=influence.cooks_distance[0],
        )["cooks_d"]

    return Race(
        lambda: ours.augment(frame)["cooks_d"],
        [
            Peer("statsmodels, five columns added to the frame", columns_added, 1),
            Peer("statsmodels, one array", lambda: theirs.get_influence().cooks_distance[0], 1),
        ],
    )


@small("marginal_effects, logit 300 x 10")
def marginal_effects() -> Race:
    made = make(300, 10)
    frame = made.pandas(made.event())
    ours = bh.logit(made.formula, frame)
    theirs = sm.Logit(frame["y"], sm.add_constant(predictors(frame))).fit(disp=0)

    def table() -> np.ndarray:
        return theirs.get_margeff().summary_frame()["Std. Err."]

    return Race(
        lambda: bh.marginal_effects(ours, frame).tidy()["std_error"],
        [
            Peer("statsmodels, with its table", table, 1, 1e-4),
            Peer("statsmodels, one array", lambda: theirs.get_margeff().margeff_se, 1, 1e-4),
        ],
    )


@small("OLS of log(y), 20,000 x 10")
def logged_response() -> Race:
    import statsmodels.formula.api as smf

    made = make(20_000, 10)
    frame = made.pandas(np.exp(made.number() / 2))
    terms = made.formula.removeprefix("y")
    peer = Peer("statsmodels", lambda: smf.ols(f"np.log(y){terms}", frame).fit().bse)
    return Race(lambda: bh.ols(f"log(y){terms}", frame).std_error, [peer])
