"""Least squares and logistic regression."""

from functools import partial

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks.data import estimates, make, predictors, stacked, with_errors
from benchmarks.harness import Peer, Race, workload
from benchmarks.in_r import timed_in_r

target = partial(workload, "targets")


def glum(frame: pd.DataFrame, family: str, **options: object) -> np.ndarray:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family=family, alpha=0, drop_first=True, **options)
    return stacked(model.fit(predictors(frame), frame["y"]))


def sklearn_logit(frame: pd.DataFrame) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=np.inf, solver="newton-cholesky")
    return stacked(model.fit(predictors(frame), frame["y"]))


def logit_race(frame: pd.DataFrame, goal: float | None = None) -> Race:
    """Race a logistic fit of numeric columns. The peers stop early and give no errors."""
    return Race(
        lambda: estimates(bh.logit("y ~ .", frame)),
        [
            Peer("glum", lambda: glum(frame, "binomial"), goal, 1e-2),
            Peer("scikit-learn newton-cholesky", lambda: sklearn_logit(frame), goal, 1e-2),
        ],
    )


def ols_large(n_rows: int, n_columns: int, goal: float) -> Race:
    """Race least squares on a frame. `goal` is the target against scikit-learn-intelex."""
    import polars_ds as pds
    from sklearnex.linear_model import LinearRegression

    made = make(n_rows, n_columns)
    y = made.number()
    frame, pandas = made.polars(y), made.pandas(y)

    def polars_ds() -> np.ndarray:
        report = pds.lin_reg_report(*made.columns, target="y", add_bias=True)
        return np.roll(frame.select(report.alias("r")).unnest("r")["beta"].to_numpy(), 1)

    def intelex() -> np.ndarray:
        return stacked(LinearRegression().fit(predictors(pandas), y))

    return Race(
        lambda: estimates(bh.ols("y ~ .", frame)),
        [
            Peer("polars-ds", polars_ds, 5, 1e-4),
            Peer("scikit-learn-intelex (no errors)", intelex, goal, 1e-4),
        ],
    )


target("OLS 1M x 50")(partial(ols_large, 1_000_000, 50, 1.5))
target("OLS 1.2M x 43")(partial(ols_large, 1_200_000, 43, 1.6))


@target("Quantile 1M x 20")
def quantile_large() -> Race:
    made = make(1_000_000, 20)
    frame = made.pandas(made.signal + made.rng.standard_t(3, 1_000_000))
    rq = timed_in_r(frame, "library(quantreg)", 'coef(rq(y ~ ., 0.5, d, method = "pfn"))')
    return Race(
        lambda: estimates(bh.quantile("y ~ .", frame)), [Peer("rq pfn (no errors)", rq, 6, 1e-4)]
    )


@workload("shapes", "Quantile 30k, 5 numbers and 600 levels")
def quantile_levels() -> Race:
    made = make(30_000, 5).with_factors(a=600)
    frame = made.pandas(made.signal + made.rng.standard_t(3, 30_000))
    # Only the slopes are compared, as a level with an even number of rows has many medians.
    peer = partial(
        timed_in_r, frame.assign(a=frame["a"].cat.codes), "library(quantreg); d$a <- factor(d$a)"
    )
    fit = 'rq(y ~ ., 0.5, d, method = "sfn")'
    return Race(
        lambda: estimates(bh.quantile("y ~ .", frame))[1:6],
        [
            Peer("rq sfn", peer(f'coef(summary({fit}, se = "nid"))[2:6, 1]'), 1, 1e-4),
            Peer("rq sfn (no errors)", peer(f"coef({fit})[2:6]"), None, 1e-4),
        ],
    )


@workload("shapes", "Robust test of a factor of 1,000 levels, 20k rows")
def factor_test() -> Race:
    import statsmodels.formula.api as smf

    made = make(20_000, 2).with_factors(a=1000)
    frame = made.pandas(made.number())
    ours = bh.ols("y ~ x0 + x1 + a", frame, vcov="HC1")
    theirs = smf.ols("y ~ x0 + x1 + a", frame).fit(cov_type="HC1")
    levels = np.eye(len(theirs.params))[theirs.params.index.str.startswith("a[")]
    return Race(
        lambda: bh.anova(ours, kind="II")["statistic"][2],
        [Peer("statsmodels", lambda: theirs.f_test(levels).fvalue)],
    )


@workload("shapes", "Marginal effects of 600 levels in 300 groups, logit 30k")
def effects_by_group() -> Race:
    made = make(30_000, 2).with_factors(a=600)
    frame = made.pandas(made.event(0.0)).assign(g=np.arange(30_000) % 300)
    fit = bh.logit("y ~ x0 + x1 + a", frame)

    def at_each_level() -> np.ndarray:
        rows = (frame.assign(a=level) for level in frame["a"].cat.categories)
        means = np.array([fit.predict_proba(own)[:, 1].reshape(-1, 300).mean(0) for own in rows])
        return (means[1:] - means[0]).T

    return Race(
        lambda: bh.marginal_effects(fit, frame, by="g").estimate.reshape(300, -1)[:, 2:],
        [Peer("predicting at each level (no errors)", at_each_level)],
    )


def logit_large(n_rows: int, n_columns: int, by_outcome: bool) -> Race:
    made = make(n_rows, n_columns)
    frame = made.pandas(made.event())
    return logit_race(frame.sort_values("y", ignore_index=True) if by_outcome else frame, 6)


for label, size in {"1M x 50": (1_000_000, 50), "900k x 57": (900_000, 57)}.items():
    target(f"Logit {label}")(partial(logit_large, *size, False))
    target(f"Logit {label}, sorted by outcome")(partial(logit_large, *size, True))


@target("OLS 1M, 10 numbers and factors of 1,000, 50 and 8 levels")
def ols_factors() -> Race:
    made = make(1_000_000, 10).with_factors(a=1000, b=50, c=8)
    frame = made.pandas(made.number())
    peer = Peer("glum", lambda: glum(frame, "normal"), 5, 1e-4)
    return Race(lambda: estimates(bh.ols("y ~ .", frame)), [peer])


@target("Logit, the same columns")
def logit_factors() -> Race:
    made = make(1_000_000, 10).with_factors(a=1000, b=50, c=8)
    frame = made.pandas(made.event())
    peer = Peer("glum", lambda: glum(frame, "binomial"), 5, 1e-2)
    return Race(lambda: estimates(bh.logit("y ~ .", frame)), [peer])


@target("OLS, 200 rows")
def ols_small() -> Race:
    import statsmodels.formula.api as smf

    made = make(200, 3)
    frame, formula = made.pandas(made.number()), made.formula
    peer = Peer("statsmodels", lambda: with_errors(smf.ols(formula, frame).fit()), 4)
    return Race(lambda: estimates(bh.ols(formula, frame)), [peer])


def ols_table(n_rows: int, n_columns: int) -> Race:
    made, n_calls = make(n_rows, n_columns), 1000  # R's clock counts in milliseconds
    frame, formula = made.pandas(made.number()), made.formula
    in_r = timed_in_r(
        frame, "invisible()", f"for (i in 1:{n_calls}) s <- summary(lm({formula}, d)); s$coef[, 2]"
    )

    def ours() -> np.ndarray:
        for _ in range(n_calls):
            table = bh.ols(formula, frame).tidy()
        return table["std_error"]

    return Race(ours, [Peer("R's summary(lm())", in_r, 1.2)])


target("OLS, 200 rows, with its table, 1,000 times")(partial(ols_table, 200, 3))
target("OLS, 400 x 8, with its table, 1,000 times")(partial(ols_table, 400, 8))


@target("Logit, Default")
def logit_small() -> Race:
    import statsmodels.formula.api as smf

    frame = bh.example("default").to_pandas()
    frame["default"] = (frame["default"] == "Yes").astype(int)  # statsmodels takes no text
    formula = "default ~ student + balance + income"
    peer = Peer("statsmodels", lambda: with_errors(smf.logit(formula, frame).fit(disp=0)), 6)
    return Race(lambda: estimates(bh.logit(formula, frame)), [peer])
