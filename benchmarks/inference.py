"""Robust fits, standard errors, diagnostics, cross-validation and selection."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

import betahat as bh
from benchmarks.data import estimates, make, predictors
from benchmarks.harness import Peer, Race, Timed, workload
from benchmarks.in_r import timed_in_r

target = partial(workload, "targets")

R_STEP = """
d <- read.csv(commandArgs(TRUE)[1])
all <- formula(terms(y ~ ., data = d))
time <- system.time(fit <- step(lm(y ~ 1, d), all, direction = "forward", trace = 0))
cat(time[["elapsed"]], format(AIC(fit), digits = 15))
"""


@target("Huber 500k x 20")
def huber() -> Race:
    from sklearn.linear_model import HuberRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    made = make(500_000, 20)
    frame = made.pandas(made.signal + made.rng.standard_t(3, 500_000))
    x = predictors(frame)

    def ours() -> np.ndarray:
        return estimates(bh.robust("y ~ .", frame))[1:]

    def related() -> np.ndarray:
        model = make_pipeline(StandardScaler(), HuberRegressor(alpha=0)).fit(x, frame["y"])
        return model[1].coef_ / model[0].scale_

    return Race(ours, [Peer("scikit-learn (a related estimator)", related, 3, 1e-2)])


@target("HC3 errors 500k x 20")
def hc3() -> Race:
    made = make(500_000, 20)
    frame = made.pandas(made.number())

    def peer() -> np.ndarray:
        return sm.OLS(frame["y"], sm.add_constant(predictors(frame))).fit(cov_type="HC3").bse

    return Race(
        lambda: bh.ols("y ~ .", frame, vcov="HC3").std_error, [Peer("statsmodels", peer, 8)]
    )


def fitted_twice():
    made = make(1_000_000, 10)
    frame = made.pandas(made.number())
    return frame, made.formula, bh.ols(made.formula, frame), smf.ols(made.formula, frame).fit()


@target("Prediction intervals 1M x 10")
def intervals() -> Race:
    frame, _, ours, theirs = fitted_twice()
    peer = Peer("statsmodels", lambda: theirs.get_prediction(frame).conf_int(obs=True)[:, 0], 3)
    return Race(lambda: ours.predict_interval(frame)["low"], [peer])


@target("Leverage and Cook's distance 1M x 10")
def augment() -> Race:
    frame, _, ours, theirs = fitted_twice()
    peer = Peer("statsmodels", lambda: theirs.get_influence().cooks_distance[0], 3)
    return Race(lambda: ours.augment(frame)["cooks_d"], [peer])


@target("Two fits and their anova 1M x 10")
def anova() -> Race:
    frame, formula, _, _ = fitted_twice()
    formulas = ["y ~ x0 + x1", formula]

    def peer() -> float:
        return sm.stats.anova_lm(*(smf.ols(f, frame).fit() for f in formulas))["F"][1]

    return Race(
        lambda: bh.anova(*(bh.ols(f, frame) for f in formulas))["statistic"][1],
        [Peer("statsmodels", peer, 3)],
    )


def validation_race(model: str, goal: float) -> Race:
    from sklearn.linear_model import LinearRegression, LogisticRegression
    from sklearn.model_selection import cross_val_score

    made = make(500_000, 20)
    frame = made.pandas(made.number() if model == "ols" else made.event())
    estimator, scoring, metric = {
        "ols": (LinearRegression(), "neg_mean_squared_error", "mse"),
        "logit": (LogisticRegression(C=np.inf, solver="newton-cholesky"), "roc_auc", "auc"),
    }[model]

    def ours() -> float:
        return bh.cross_validate("y ~ .", frame, model).tidy().filter(metric=metric)["estimate"][0]

    def peer() -> float:
        scores = cross_val_score(estimator, predictors(frame), frame["y"], cv=10, scoring=scoring)
        return abs(scores.mean())

    return Race(ours, [Peer("scikit-learn", peer, goal, 1e-3)])  # the folds differ


target("10-fold OLS 500k x 20")(partial(validation_race, "ols", 8))
target("10-fold logit 500k x 20")(partial(validation_race, "logit", 4))


@target("Forward selection 100k x 50")
def selection() -> Race:
    made = make(100_000, 50)
    frame = made.polars(made.scores[:8].sum(axis=0) + made.rng.standard_normal(100_000))

    def step() -> Timed:
        with tempfile.TemporaryDirectory() as folder:
            frame.write_csv(path := Path(folder) / "rows.csv")
            words = subprocess.check_output(["Rscript", "-e", R_STEP, path], text=True).split()
        return Timed(*map(float, words))

    return Race(
        lambda: bh.select("y ~ .", frame, direction="forward").glance()["aic"][0],
        [Peer("R step", step, 20, 1e-10)],
    )


def best_subsets_race(design: str) -> Race:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1_000, 30))
    if design == "correlated":  # at 0.8
        x = 0.2**0.5 * x + 0.8**0.5 * rng.standard_normal((1_000, 1))
    slopes = {"noise": 0.0, "equal effects": 1.0}.get(design, 0.5 * (np.arange(30) % 4 == 0))
    y = (x * slopes).sum(axis=1) + rng.standard_normal(1_000)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y)
    leaps = timed_in_r(frame, "library(leaps)", "summary(regsubsets(y ~ ., d, nvmax = 30))$rss")

    def ours() -> list[float]:
        return [
            own.rss for own in bh.selection_path("y ~ .", frame, direction="exhaustive").subsets[1:]
        ]

    return Race(ours, [Peer("R leaps", leaps, 1, 1e-8)])  # its updates lose a few digits


for _design in ("signal", "noise", "correlated", "equal effects"):
    target(f"Best subsets 1k x 30, {_design}")(partial(best_subsets_race, _design))
