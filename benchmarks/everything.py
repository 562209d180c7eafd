"""Every public function, method of a fit, plot and command, beside peers and as data grows."""

import inspect
import io
import math
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import statsmodels.api as sm
from statsmodels.stats.outliers_influence import variance_inflation_factor

import betahat as bh
from benchmarks.data import make, stacked
from benchmarks.files import scratch
from benchmarks.harness import duration, require_agreement, timed, workload
from benchmarks.in_r import timed_in_r
from betahat.results.fit import Fit

SMALL, LARGE = 300, 100_000
_MOST_GROWTH = 12
_BUDGET = 0.15  # seconds to spend on repeating a call
_MOST_QUERIES = 2_000  # a search among ten columns costs rows times queries
_MOST_SEARCHED = 30  # columns, of the 40 terms that an exhaustive search accepts
_TIME_LIMIT = 20  # seconds of CPU for a call, with the inputs that it has to make
DEGREES = "y ~ poly(x0, {degree})"


class Shape(NamedTuple):
    """The size of the data: rows, numeric predictors, levels of a factor `f`, and groups `g`."""

    rows: int
    columns: int = 10
    levels: int = 0
    groups: int = 8


USUAL = Shape(rows=3_000, columns=5, levels=10, groups=50)

# What jobs need besides the rows. Each is made on first use, before the timing.
_MADE: dict[str, Callable[["Inputs"], Any]] = {
    "x": lambda d: d.rows.iloc[:, : d.shape.columns],
    "x1": lambda d: sm.add_constant(d.x),
    "few_terms": lambda d: d.on("event", most=5),
    "queries": lambda d: d.rows[:_MOST_QUERIES],
    "ols": lambda d: bh.ols(d.on("y"), d.rows),
    "indicators": lambda d: bh.ols(d.on("y", "+ C(g)"), d.rows),
    "grouped": lambda d: bh.ols(d.numbers("y"), d.rows, by="g"),
    "clustered": lambda d: bh.ols(d.on("y"), d.rows, cluster="g"),
    "surveyed": lambda d: bh.logit(
        d.on("event"), d.rows, sampling_weights="w", strata="stratum", cluster="g"
    ),
    "mixed": lambda d: bh.mixed(d.on("y", "+ (1 | g)"), d.rows),
    "mixed_logit": lambda d: bh.mixed(d.on("event", "+ (1 | g)"), d.rows, "binomial"),
    "gam": lambda d: bh.gam(d.on("y", "+ s(w) + s(z)"), d.rows),
    "iv": lambda d: bh.iv(d.on("y", "| dose ~ z + w"), d.rows),
    "multinomial": lambda d: bh.multinomial(d.on("kind"), d.rows),
    "study": lambda d: bh.ols(d.on("y", "+ dose:C(stratum) | g"), d.rows),
    "absorbed": lambda d: bh.ols(d.on("y", "| g"), d.rows),
    "logit": lambda d: bh.logit(d.on("event"), d.rows),
    "plane": lambda d: bh.logit("event ~ x0 + x1", d.rows),
    "lda": lambda d: bh.lda(d.on("kind"), d.rows),
    "line": lambda d: bh.lda("kind ~ x0", d.rows),
    "knn": lambda d: bh.knn(d.on("kind"), d.rows),
    "lasso": lambda d: bh.lasso(d.on("y"), d.rows),
    "p": lambda d: d.logit.probability(d.rows),
    "shares": lambda d: d.lda.predict_proba(d.rows),
    "fitted": lambda d: d.ols.predict(d.rows),
    "judged": lambda d: bh.evaluate(d.logit, d.rows),
    "compared": lambda d: bh.compare(d.on("event"), d.rows, ["logit", "lda", "qda"]),
    "flexed": lambda d: bh.flexibility(DEGREES, d.rows, degree=[1, 2, 3, 4]),
    "searched": lambda d: bh.selection_path(
        d.on("y", most=_MOST_SEARCHED), d.rows, direction="exhaustive"
    ),
    "learned": lambda d: bh.learning_curve(d.on("y"), d.rows),
    "drifted": lambda d: bh.drift(d.logit, d.rows),
    "confounded": lambda d: bh.confounding(d.ols, d.rows),
    "adjusted": lambda d: bh.means(d.indicators, d.rows, "g"),
    "of_levels": lambda d: bh.means(d.indicators, d.rows, "f" if d.shape.levels else "g"),
    "region": lambda d: bh.confidence_region(d.ols, "x0", "x1"),
    "decomposed": lambda d: bh.bias_variance(
        DEGREES, d.rows, truth=lambda rows: rows["x0"], noise=1, degree=[1, 3], replicates=20
    ),
    "simulated": lambda d: bh.simulate_errors(
        bh.simulate("separate", len(d.rows)), ["lda", "qda"], replicates=10
    ),
    "sm_ols": lambda d: sm.OLS(d.rows.y, d.x1).fit(),
    "sm_logit": lambda d: sm.Logit(d.rows.event, d.x1).fit(disp=0),
    "sk_lda": lambda d: sk("discriminant_analysis.LinearDiscriminantAnalysis").fit(
        d.x, d.rows.kind
    ),
    "csv": lambda d: d.written("rows.csv", partial(d.rows.to_csv, index=False)),
    "saved": lambda d: d.written("model.json", partial(bh.save, d.logit)),
}


class Inputs:
    """Predictors, groups, and a response of each kind, with the things in `_MADE`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        made = make(shape.rows, shape.columns)
        made = made.with_factors(f=shape.levels) if shape.levels else made
        self.terms = " + ".join(made.columns)
        group = made.rng.integers(shape.groups, size=shape.rows)
        made = replace(made, signal=made.signal + made.rng.normal(0, 0.3, shape.groups)[group])
        instrument, noise = made.rng.standard_normal((2, shape.rows))
        self.rows = made.pandas(made.number()).assign(
            event=made.event(),
            count=made.rng.poisson(np.exp(made.signal / 3)),
            kind=made.classes(3),
            g=group,
            stratum=group * 4 // shape.groups,
            w=made.rng.uniform(1, 3, shape.rows),
            z=instrument,
            dose=instrument + noise,
        )

    def numbers(self, response: str, most: int | None = None) -> str:
        """Return a formula with the numeric predictors, or the first of them."""
        return f"{response} ~ {' + '.join(f'x{j}' for j in range(self.shape.columns)[:most])}"

    def on(self, response: str, ending: str = "", most: int | None = None) -> str:
        """Return a formula with those and any factor."""
        return f"{self.numbers(response, most)}{' + f' if self.shape.levels else ''} {ending}"

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, _MADE[name](self))
        return vars(self)[name]

    @cached_property
    def folder(self) -> Any:
        return scratch()

    def written(self, name: str, write: Callable[[str], Any]) -> str:
        write(path := str(self.folder / name))
        return path


class Job(NamedTuple):
    """A call of betahat's, and any peer's way to the same numbers."""

    ours: Callable[[Inputs], Any]
    peer_name: str = ""
    peer: Callable[[Inputs], Any] | None = None
    tolerance: float = 1e-4


def sk(name: str, *args: Any, **options: Any) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(import_module(f"sklearn.{module}"), function)(*args, **options)


def by_sklearn(ours: Callable, peer: Callable, tolerance: float = 1e-4) -> Job:
    return Job(ours, "scikit-learn", peer, tolerance)


def by_statsmodels(ours: Callable, peer: Callable) -> Job:
    return Job(ours, "statsmodels", peer)


def by_r(ours: Callable, call: str, tolerance: float = 1e-4) -> Job:
    """Race R, where `d` is the rows and `fit` their logit, made only if the call uses it."""
    setup = f"library(MASS); {'fit <- glm(event ~ TERMS, binomial, d)' if 'fit' in call else ''}"

    def peer(d: Inputs) -> Any:
        return timed_in_r(d.rows, *(code.replace("TERMS", d.terms) for code in (setup, call)))()

    return Job(ours, "R", peer, tolerance)


def classifier(model: str, estimator: str) -> Job:
    def peer(d: Inputs) -> Any:
        return sk(estimator).fit(d.x, d.rows.kind).predict_proba(d.x[:_MOST_QUERIES])

    return by_sklearn(
        lambda d: bh.fit(d.on("kind"), d.rows, model).predict_proba(d.queries), peer, 0.05
    )


def metric(ours: Callable, name: str) -> Job:
    return by_sklearn(
        lambda d: ours(d.rows.event, d.p), lambda d: sk(f"metrics.{name}", d.rows.event, d.p)
    )


def plot(name: str, *needs: str) -> Callable[[Inputs], Any]:
    """Draw a plot of the inputs named. A name in quotes is passed as text."""

    def draw(d: Inputs) -> None:
        given = [need.strip("'") if need[0] == "'" else getattr(d, need) for need in needs]
        getattr(bh.plot, name)(*given).savefig(io.BytesIO(), format="png")

    return draw


def command(words: Callable[[Inputs], list[str]]) -> Callable[[Inputs], Any]:
    start = [sys.executable, "-m", "betahat"]
    run = partial(subprocess.run, check=True, capture_output=True, timeout=3 * _TIME_LIMIT)
    return lambda d: run([*start, *words(d)])


# A job's name starts with the public name that it covers.
FUNCTIONS = {
    "ols": by_statsmodels(
        lambda d: bh.ols(d.on("y"), d.rows).std_error, lambda d: _MADE["sm_ols"](d).bse
    ),
    "robust": by_r(lambda d: bh.robust(d.on("y"), d.rows).coef, "coef(rlm(y ~ TERMS, d))", 1e-3),
    "quantile": by_r(
        lambda d: bh.quantile(d.on("y"), d.rows).coef,
        "coef(quantreg::rq(y ~ TERMS, 0.5, d, method = 'fn'))",
        1e-3,
    ),
    "logit": by_statsmodels(
        lambda d: bh.logit(d.on("event"), d.rows).std_error, lambda d: _MADE["sm_logit"](d).bse
    ),
    "poisson": by_statsmodels(
        lambda d: bh.poisson(d.on("count"), d.rows).std_error,
        lambda d: sm.Poisson(d.rows["count"], d.x1).fit(disp=0).bse,
    ),
    "glm, probit": by_statsmodels(
        lambda d: bh.glm(d.on("event"), d.rows, "binomial", link="probit").coef,
        lambda d: sm.Probit(d.rows.event, d.x1).fit(disp=0).params,
    ),
    "multinomial": by_statsmodels(
        lambda d: bh.multinomial(d.on("kind"), d.rows).std_error,
        lambda d: sm.MNLogit(d.rows.kind, d.x1).fit(disp=0).bse.T,
    ),
    "ols, absorbed": _MADE["absorbed"],
    "ols, clustered": _MADE["clustered"],
    "ols, by group": lambda d: _MADE["grouped"](d).tidy(),
    "ols, by group with the factor": lambda d: bh.ols(d.on("y"), d.rows, by="g").tidy(),
    "ols, by group with its own levels": lambda d: bh.ols(
        d.numbers("y") + " + C(g):C(event)", d.rows, by="g"
    ).tidy(),
    "ols, empty cells": lambda d: bh.ols(d.on("y", "+ C(g) * C(stratum)"), d.rows).tidy(),
    "logit, by group": lambda d: bh.logit(d.numbers("event"), d.rows, by="g").tidy(),
    "logit, absorbed": lambda d: bh.logit(d.on("event", "| g"), d.rows),
    "logit, Firth's": lambda d: bh.logit(d.on("event"), d.rows, firth=True),
    "logit, survey": lambda d: _MADE["surveyed"](d).tidy(),
    "poisson, by group": lambda d: bh.poisson(d.numbers("count"), d.rows, by="g").tidy(),
    "poisson, absorbed": lambda d: bh.poisson(d.on("count", "| g"), d.rows),
    "glm, negative binomial": lambda d: bh.glm(d.on("count"), d.rows, "negative_binomial"),
    "mixed": lambda d: _MADE["mixed"](d).tidy(),
    "mixed, slopes": lambda d: bh.mixed(d.on("y", "+ (x0 | g)"), d.rows).tidy(),
    "mixed, logit": lambda d: _MADE["mixed_logit"](d).tidy(),
    "gam": _MADE["gam"],
    "gam, logit": lambda d: bh.gam(d.on("event", "+ s(w) + s(z)"), d.rows, "binomial"),
    "gam, a smooth of each column": lambda d: bh.gam(
        "y ~ " + " + ".join(f"s({name})" for name in d.x), d.rows
    ),
    "gam, with groups": lambda d: bh.gam(d.on("y", "+ s(z) + (1 | g)"), d.rows),
    "iv": lambda d: _MADE["iv"](d).tidy(),
    "iv, absorbed": lambda d: bh.iv(d.on("y", "| g | dose ~ z"), d.rows, cluster="g").tidy(),
    "quantile, clustered": lambda d: bh.quantile(d.on("y"), d.rows, tau=0.9, cluster="g"),
    "ordinal": lambda d: bh.ordinal(d.on("kind"), d.rows),
    "lasso": _MADE["lasso"],
    "lasso, logistic": lambda d: bh.lasso(d.on("event"), d.rows),
    "ridge": lambda d: bh.ridge(d.on("y"), d.rows),
    "ridge, logistic": lambda d: bh.ridge(d.on("event"), d.rows),
    "elastic_net": lambda d: bh.elastic_net(d.on("y"), d.rows),
    "lda": classifier("lda", "discriminant_analysis.LinearDiscriminantAnalysis"),
    "qda": classifier("qda", "discriminant_analysis.QuadraticDiscriminantAnalysis"),
    "naive_bayes": classifier("naive_bayes", "naive_bayes.GaussianNB"),
    "knn": lambda d: bh.knn(d.on("kind"), d.rows).predict(d.queries),
    "knn_regression": by_sklearn(
        lambda d: bh.knn_regression(d.on("y"), d.rows, standardize=False).predict(d.queries),
        lambda d: (
            sk("neighbors.KNeighborsRegressor").fit(d.x, d.rows.y).predict(d.x[:_MOST_QUERIES])
        ),
    ),
    "fit": by_sklearn(
        lambda d: bh.fit(d.on("y"), d.rows).coef,
        lambda d: stacked(sk("linear_model.LinearRegression").fit(d.x, d.rows.y)),
    ),
    "spec": lambda d: bh.spec("knn", k=3),
    "anova": by_r(lambda d: bh.anova(d.logit, data=d.rows)["deviance"], "anova(fit)$Deviance[-1]"),
    "anova, type II": by_r(
        lambda d: bh.anova(d.logit, data=d.rows, kind="II")["deviance"],
        "drop1(fit)$Deviance[-1] - deviance(fit)",
    ),
    "anova, mixed": lambda d: bh.anova(d.mixed, data=d.rows),
    "anova, clustered": lambda d: bh.anova(d.clustered, data=d.rows, kind="II"),
    "select": by_r(
        lambda d: bh.select(d.on("event"), d.rows, direction="backward").aic,
        "AIC(step(fit, trace = 0))",
    ),
    "selection_path": lambda d: bh.selection_path(
        d.on("count"), d.rows, "poisson", direction="forward"
    ),
    "profile_intervals": by_r(
        lambda d: bh.profile_intervals(d.logit, d.rows, terms="x0")["conf_low"],
        "suppressMessages(confint(fit, 'x0'))[1]",
        1e-2,
    ),
    "vif": by_statsmodels(
        lambda d: bh.vif(d.ols)["vif"],
        lambda d: [variance_inflation_factor(d.x1.to_numpy(), j) for j in range(1, 11)],
    ),
    "marginal_effects": by_statsmodels(
        lambda d: bh.marginal_effects(d.logit, d.rows).tidy()["std_error"],
        lambda d: d.sm_logit.get_margeff().margeff_se,
    ),
    "marginal_effects, by group": lambda d: bh.marginal_effects(d.logit, d.rows, by="g").tidy(),
    "marginal_effects, mixed": lambda d: bh.marginal_effects(d.mixed, d.rows).tidy(),
    "marginal_effects, multinomial": lambda d: bh.marginal_effects(d.multinomial, d.rows).tidy(),
    "check, mixed": lambda d: bh.check(d.mixed, d.rows),
    "check, gam": lambda d: bh.check(d.gam, d.rows),
    "check": lambda d: bh.check(d.ols, d.rows),
    "check, logit": lambda d: bh.check(d.logit, d.rows),
    "check, LDA": lambda d: bh.check(d.lda, d.rows),
    "confidence_region": _MADE["region"],
    "confounding": _MADE["confounded"],
    "confounding, logit": lambda d: bh.confounding(d.logit, d.rows),
    "means": lambda d: _MADE["adjusted"](d),
    "means, pairs": lambda d: d.of_levels.pairs().tidy(),
    "means, contrasts": lambda d: d.of_levels.contrast("poly").tidy(),
    "means, observed": lambda d: bh.means(d.logit, d.rows, by="g", average="observed").tidy(),
    "means, mixed": lambda d: bh.means(d.mixed, d.rows, at={"x0": [0, 1]}).tidy(),
    "table": lambda d: str(bh.table([d.ols, d.clustered, d.mixed])),
    "bootstrap, 100 times": lambda d: bh.bootstrap(d.ols, d.rows, replicates=100),
    "bootstrap, logit 100 times": lambda d: bh.bootstrap(d.logit, d.rows, replicates=100),
    "evaluate": _MADE["judged"],
    "evaluate, by group": lambda d: bh.evaluate(d.logit, d.rows, by="g").by_group(),
    "drift": _MADE["drifted"],
    "cross_validate, groups": lambda d: bh.cross_validate(d.on("y"), d.rows, folds=5, groups="g"),
    "cross_validate": lambda d: bh.cross_validate(d.on("event"), d.rows),
    "compare": _MADE["compared"],
    "selection_path, exhaustive": _MADE["searched"],
    "flexibility": _MADE["flexed"],
    "learning_curve": _MADE["learned"],
    "bias_variance, 20 times": _MADE["decomposed"],
    "simulate": lambda d: bh.simulate("separate", len(d.rows)),
    "simulate_errors, 10 times": _MADE["simulated"],
    "roc": metric(lambda *given: bh.roc(*given).auc, "roc_auc_score"),
    "log_loss": metric(bh.log_loss, "log_loss"),
    "brier_score": metric(bh.brier_score, "brier_score_loss"),
    "roc_test": lambda d: bh.roc_test(d.rows.event, d.p, d.fitted),
    "auc_by_class": lambda d: bh.auc_by_class(d.rows.kind, d.shares),
    "calibration": lambda d: bh.calibration(d.rows.event, d.p),
    "confusion": lambda d: bh.confusion(d.rows.kind, d.rows.g % 3),
    "regression_metrics": lambda d: bh.regression_metrics(d.rows.y, d.fitted),
    "split": lambda d: bh.split(d.rows, stratify="event"),
    "model_matrix": lambda d: bh.model_matrix(d.on("y", "+ C(g)"), d.rows),
    "source": lambda d: bh.ols(d.on("y"), bh.source(d.csv, where="g < 4")),
    "example": lambda d: bh.example("default"),
    "save": _MADE["saved"],
    "save, by group": lambda d: bh.save(d.grouped, d.folder / "grouped.json"),
    "load": lambda d: bh.load(d.saved),
    "report": lambda d: bh.report(d.logit, d.rows, d.folder / "report.html"),
}
METHODS = {
    "summary": lambda d: str(d.ols.summary()),
    "tidy": lambda d: d.ols.tidy(),
    "glance": lambda d: d.ols.glance(),
    "test": by_statsmodels(
        lambda d: d.ols.test("x0 = x1").statistic, lambda d: d.sm_ols.f_test("x0 = x1").fvalue
    ),
    "predict": by_statsmodels(_MADE["fitted"], lambda d: d.sm_ols.predict(sm.add_constant(d.x))),
    "predict_proba": by_sklearn(_MADE["shares"], lambda d: d.sk_lda.predict_proba(d.x), 0.05),
    "probability": by_statsmodels(_MADE["p"], lambda d: d.sm_logit.predict(sm.add_constant(d.x))),
    "predict_interval": by_statsmodels(
        lambda d: d.ols.predict_interval(d.rows)["low"],
        lambda d: d.sm_ols.get_prediction(sm.add_constant(d.x)).conf_int(obs=True)[:, 0],
    ),
    "augment": by_statsmodels(
        lambda d: d.ols.augment(d.rows)["cooks_d"],
        lambda d: d.sm_ols.get_influence().cooks_distance[0],
    ),
    "residuals": lambda d: d.logit.residuals(d.rows),
    "to_sql": lambda d: d.logit.to_sql("rows"),
    "to_sql, mixed": lambda d: d.mixed.to_sql("rows"),
    "predict, by group": lambda d: d.grouped.predict(d.rows),
    "predict_interval, mixed": lambda d: d.mixed.predict_interval(d.rows),
    "augment, by group": lambda d: d.grouped.augment(d.rows),
    "augment, mixed": lambda d: d.mixed.augment(d.rows),
    "augment, gam": lambda d: d.gam.augment(d.rows),
    "summary, by group": lambda d: str(d.grouped.summary()),
    "glance, by group": lambda d: d.grouped.glance(),
    "keys": lambda d: d.grouped.keys(),
    "values": lambda d: list(d.grouped.values()),
    "items": lambda d: list(d.grouped.items()),
    "test, wild bootstrap": lambda d: d.clustered.test("x0 = 0", bootstrap="wild"),
    "variances": lambda d: d.mixed.variances(d.rows),
    "random_effects": lambda d: d.mixed.random_effects(),
    "smooths": lambda d: d.gam.smooths(),
    "first_stage": lambda d: d.iv.first_stage(),
    "recalibrate": lambda d: d.logit.recalibrate(d.rows),
    "with_threshold": lambda d: d.logit.with_threshold(0.2),
    "contributions": lambda d: d.logit.contributions(d.rows),
    "reasons": lambda d: d.logit.reasons(d.rows),
    "rating_table": lambda d: d.logit.rating_table(),
    "fixed_effects": lambda d: d.absorbed.fixed_effects(),
    "discriminant_scores": lambda d: d.lda.discriminant_scores(d.rows),
    "project": lambda d: d.lda.project(d.rows),
    "boundary": lambda d: d.lda.boundary(),
    "neighbors": lambda d: d.knn.neighbors(d.queries),
    "path": lambda d: d.lasso.path(),
    "tuning": lambda d: d.lasso.tuning(),
}
_PLOTTED = {
    ("judged",): "calibration confusion gains precision_recall roc thresholds",
    ("ols", "rows"): "diagnostics observed",
    ("plane", "rows"): "boundaries descent fitted regions",
    ("lda", "rows"): "distributions projection",
    ("line", "rows"): "densities",
    ("'event ~ x0 + x1'", "rows"): "scatter",
    ("few_terms", "rows"): "pairs",
    ("gam", "rows"): "terms",
    ("gam", "rows", "'z'"): "dose_response",
    ("study", "'dose:C(stratum)'"): "event_study",
    ("mixed",): "random_effects",
    ("logit",): "coefficients convergence",
    ("lasso",): "path tuning",
    ("searched",): "selection",
    ("compared",): "comparison",
    ("flexed",): "flexibility",
    ("learned",): "learning_curve",
    ("drifted",): "drift",
    ("confounded",): "confounding",
    ("adjusted",): "means",
    ("region",): "confidence_region",
    ("decomposed",): "bias_variance",
    ("simulated",): "simulated_errors",
}
PLOTS = {name: plot(name, *needs) for needs, names in _PLOTTED.items() for name in names.split()}
COMMANDS = {
    "fit": command(lambda d: ["fit", d.on("event"), d.csv]),
    "drift": command(lambda d: ["drift", d.saved, d.csv]),
    "describe": command(lambda d: ["describe", d.csv]),
    "show": command(lambda d: ["show", d.saved]),
    "predict": command(lambda d: ["predict", d.saved, d.csv]),
    "evaluate": command(lambda d: ["evaluate", d.saved, d.csv]),
    "compare": command(lambda d: ["compare", d.on("event"), d.csv, "--models", "logit, lda, qda"]),
    "export": command(lambda d: ["export", d.saved]),
    "examples": command(lambda d: ["examples"]),
}


def methods_of(kind: type) -> set[str]:
    own = {name for name, value in vars(kind).items() if inspect.isfunction(value)}
    return {name for name in own if name[0] != "_"}.union(*map(methods_of, kind.__subclasses__()))


def public_names() -> dict[str, set[str]]:
    """Return the names that must be timed, by the prefix under which they are shown."""
    from betahat.cli.commands import app

    functions = {name for name in bh.__all__ if inspect.isfunction(getattr(bh, name))}
    commands = {entry.name or entry.callback.__name__ for entry in app.registered_commands}
    plots = set(bh.plot.__all__)
    return {"": functions, "fit.": methods_of(Fit), "plot.": plots, "betahat ": commands}


def least_time(run: Callable[[Inputs], Any], inputs: Inputs) -> tuple[float, Any]:
    """Return the best time and the answer. A call that had to make its inputs does not count."""
    known = len(vars(inputs))
    start = time.perf_counter()
    best, answer = timed(partial(run, inputs))
    if len(vars(inputs)) > known:
        return least_time(run, inputs)
    repeats = int(min(_BUDGET / (time.perf_counter() - start), 30))
    return min([best, *(timed(partial(run, inputs))[0] for _ in range(repeats))]), answer


def cpu_seconds() -> float:
    """Return the CPU time of this process and of the commands that it has run."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def least_cpu_time(run: Callable[[Inputs], Any], inputs: Inputs) -> float:
    """Return the least CPU time of a few calls, or infinity if one passes the time limit."""

    def stop_if_late(*_: object) -> None:
        if cpu_seconds() - start > _TIME_LIMIT:
            raise subprocess.TimeoutExpired("the call", _TIME_LIMIT)

    # A timer of CPU time itself would coarsen the clock to the kernel's tick.
    signal.signal(signal.SIGALRM, stop_if_late)
    times: list[float] = []
    try:
        while len(times) < 3 and sum(times) < _BUDGET:
            known, start = len(vars(inputs)), cpu_seconds()
            signal.setitimer(signal.ITIMER_REAL, 1, 1)
            run(inputs)
            if len(vars(inputs)) == known:
                times.append(cpu_seconds() - start)
    except subprocess.TimeoutExpired:
        return math.inf
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return min(times)


def complete(prefix: str, jobs: dict[str, Any]) -> dict[str, Job]:
    """Return the jobs by the names shown, and stop if a public name has none."""
    if missing := public_names()[prefix] - {name.partition(",")[0] for name in jobs}:
        raise SystemExit(f"Nothing times {', '.join(prefix + name for name in sorted(missing))}")
    return {prefix + name: job if isinstance(job, Job) else Job(job) for name, job in jobs.items()}


def beside_peers(prefix: str, jobs: dict[str, Any]) -> Iterator[str]:
    small, tenth, large = (Inputs(Shape(rows)) for rows in (SMALL, LARGE // 10, LARGE))
    for name, job in complete(prefix, jobs).items():
        for run in filter(None, (job.ours, job.peer)):
            run(small)  # pays for imports
        times, ratios = [], []
        for inputs in (small, large):
            seconds, answer = least_time(job.ours, inputs)
            times.append(seconds)
            if job.peer:
                theirs, other = least_time(job.peer, inputs)
                require_agreement(name, job.peer_name, answer, other, job.tolerance)
                ratios.append(f"{theirs / seconds:.1f}x")
        growth = times[1] / least_time(job.ours, tenth)[0]
        grown = f"{growth:.1f}x{', too steep' if growth > _MOST_GROWTH else ''}"
        cells = [name, *map(duration, times), grown, job.peer_name, *(ratios or ["", ""])]
        yield f"| {' | '.join(cells)} |"


def tenfold(prefix: str, jobs: dict[str, Any]) -> Iterator[str]:
    """Time each job at the usual size, and with ten times each of its dimensions in turn."""
    usual = Inputs(USUAL)
    larger = [Inputs(USUAL._replace(**{name: 10 * n})) for name, n in USUAL._asdict().items()]

    def growth(job: Job, inputs: Inputs, seconds: float) -> str:
        try:
            ratio = least_cpu_time(job.ours, inputs) / seconds
        except bh.BetahatError:
            return "refused"
        return f"{ratio:.1f}x" if math.isfinite(ratio) else f"over {_TIME_LIMIT} s"

    for name, job in complete(prefix, jobs).items():
        job.ours(usual)  # pays for imports
        seconds = least_cpu_time(job.ours, usual)
        cells = [name, duration(seconds), *(growth(job, inputs, seconds) for inputs in larger)]
        yield f"| {' | '.join(cells)} |"


for label, kind in {
    "Functions": ("", FUNCTIONS),
    "Methods of a fit": ("fit.", METHODS),
    "Plots": ("plot.", PLOTS),
    "Commands": ("betahat ", COMMANDS),
}.items():
    workload("everything", label)(partial(beside_peers, *kind))
    workload("tenfold", f"{label}, at ten times the size")(partial(tenfold, *kind))
