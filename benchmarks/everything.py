"""Every public function, method of a fit, plot and command, on few rows and on many."""

import inspect
import io
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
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
X = " + ".join(f"x{j}" for j in range(10))
Y, EVENT, COUNT, CLASS = (f"{name} ~ {X}" for name in ("y", "event", "count", "kind"))
DEGREES = "y ~ poly(x0, {degree})"

# What jobs need besides the rows. Each is made on first use, before the timing.
_MADE: dict[str, Callable[["Inputs"], Any]] = {
    "x": lambda d: d.rows.iloc[:, :10],
    "x1": lambda d: sm.add_constant(d.x),
    "queries": lambda d: d.x[:_MOST_QUERIES],
    "ols": lambda d: bh.ols(Y, d.rows),
    "by_group": lambda d: bh.ols(f"{Y} + C(g)", d.rows),
    "absorbed": lambda d: bh.ols(f"{Y} | g", d.rows),
    "logit": lambda d: bh.logit(EVENT, d.rows),
    "plane": lambda d: bh.logit("event ~ x0 + x1", d.rows),
    "lda": lambda d: bh.lda(CLASS, d.rows),
    "line": lambda d: bh.lda("kind ~ x0", d.rows),
    "knn": lambda d: bh.knn(CLASS, d.rows),
    "lasso": lambda d: bh.lasso(Y, d.rows),
    "p": lambda d: d.logit.probability(d.rows),
    "shares": lambda d: d.lda.predict_proba(d.rows),
    "fitted": lambda d: d.ols.predict(d.rows),
    "judged": lambda d: bh.evaluate(d.logit, d.rows),
    "compared": lambda d: bh.compare(EVENT, d.rows, ["logit", "lda", "qda"]),
    "flexed": lambda d: bh.flexibility(DEGREES, d.rows, degree=[1, 2, 3, 4]),
    "searched": lambda d: bh.selection_path(Y, d.rows, direction="exhaustive"),
    "learned": lambda d: bh.learning_curve(Y, d.rows),
    "drifted": lambda d: bh.drift(d.logit, d.rows),
    "confounded": lambda d: bh.confounding(d.ols, d.rows),
    "adjusted": lambda d: bh.means(d.by_group, d.rows, "g"),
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
    """Ten numbers, a group, and a response of each kind, with the things in `_MADE`."""

    def __init__(self, n_rows: int) -> None:
        made = make(n_rows, 10)
        self.rows = made.pandas(made.number()).assign(
            event=made.event(),
            count=made.rng.poisson(np.exp(made.signal / 3)),
            kind=made.classes(3),
            g=made.rng.integers(8, size=n_rows),
        )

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
    setup = f"library(MASS); {f'fit <- glm({EVENT}, binomial, d)' if 'fit' in call else ''}"
    return Job(ours, "R", lambda d: timed_in_r(d.rows, setup, call)(), tolerance)


def classifier(model: str, estimator: str) -> Job:
    def peer(d: Inputs) -> Any:
        return sk(estimator).fit(d.x, d.rows.kind).predict_proba(d.queries)

    return by_sklearn(lambda d: bh.fit(CLASS, d.rows, model).predict_proba(d.queries), peer, 0.05)


def metric(ours: Callable, name: str) -> Job:
    return by_sklearn(
        lambda d: ours(d.rows.event, d.p), lambda d: sk(f"metrics.{name}", d.rows.event, d.p)
    )


def plot(name: str, *needs: str) -> Callable[[Inputs], Any]:
    def draw(d: Inputs) -> None:
        given = [need if "~" in need else getattr(d, need) for need in needs]
        getattr(bh.plot, name)(*given).savefig(io.BytesIO(), format="png")

    return draw


def command(words: Callable[[Inputs], list[str]]) -> Callable[[Inputs], Any]:
    start = [sys.executable, "-m", "betahat"]
    return lambda d: subprocess.run([*start, *words(d)], check=True, capture_output=True)


# A job's name starts with the public name that it covers.
FUNCTIONS = {
    "ols": by_statsmodels(lambda d: bh.ols(Y, d.rows).std_error, lambda d: _MADE["sm_ols"](d).bse),
    "robust": by_r(lambda d: bh.robust(Y, d.rows).coef, f"coef(rlm({Y}, d))", 1e-3),
    "quantile": by_r(
        lambda d: bh.quantile(Y, d.rows).coef,
        f"coef(quantreg::rq({Y}, 0.5, d, method = 'fn'))",
        1e-3,
    ),
    "logit": by_statsmodels(
        lambda d: bh.logit(EVENT, d.rows).std_error, lambda d: _MADE["sm_logit"](d).bse
    ),
    "poisson": by_statsmodels(
        lambda d: bh.poisson(COUNT, d.rows).std_error,
        lambda d: sm.Poisson(d.rows["count"], d.x1).fit(disp=0).bse,
    ),
    "glm, probit": by_statsmodels(
        lambda d: bh.glm(EVENT, d.rows, "binomial", link="probit").coef,
        lambda d: sm.Probit(d.rows.event, d.x1).fit(disp=0).params,
    ),
    "multinomial": by_statsmodels(
        lambda d: bh.multinomial(CLASS, d.rows).std_error,
        lambda d: sm.MNLogit(d.rows.kind, d.x1).fit(disp=0).bse.T,
    ),
    "ordinal": lambda d: bh.ordinal(CLASS, d.rows),
    "lasso": _MADE["lasso"],
    "lasso, logistic": lambda d: bh.lasso(EVENT, d.rows),
    "ridge": lambda d: bh.ridge(Y, d.rows),
    "ridge, logistic": lambda d: bh.ridge(EVENT, d.rows),
    "elastic_net": lambda d: bh.elastic_net(Y, d.rows),
    "lda": classifier("lda", "discriminant_analysis.LinearDiscriminantAnalysis"),
    "qda": classifier("qda", "discriminant_analysis.QuadraticDiscriminantAnalysis"),
    "naive_bayes": classifier("naive_bayes", "naive_bayes.GaussianNB"),
    "knn": lambda d: bh.knn(CLASS, d.rows).predict(d.queries),
    "knn_regression": by_sklearn(
        lambda d: bh.knn_regression(Y, d.rows, standardize=False).predict(d.queries),
        lambda d: sk("neighbors.KNeighborsRegressor").fit(d.x, d.rows.y).predict(d.queries),
    ),
    "fit": by_sklearn(
        lambda d: bh.fit(Y, d.rows).coef,
        lambda d: stacked(sk("linear_model.LinearRegression").fit(d.x, d.rows.y)),
    ),
    "spec": lambda d: bh.spec("knn", k=3),
    "anova": by_r(lambda d: bh.anova(d.logit, data=d.rows)["deviance"], "anova(fit)$Deviance[-1]"),
    "anova, type II": by_r(
        lambda d: bh.anova(d.logit, data=d.rows, kind="II")["deviance"],
        "drop1(fit)$Deviance[-1] - deviance(fit)",
    ),
    "select": by_r(
        lambda d: bh.select(EVENT, d.rows, direction="backward").aic, "AIC(step(fit, trace = 0))"
    ),
    "selection_path": lambda d: bh.selection_path(COUNT, d.rows, "poisson", direction="forward"),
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
    "check": lambda d: bh.check(d.ols, d.rows),
    "check, logit": lambda d: bh.check(d.logit, d.rows),
    "check, LDA": lambda d: bh.check(d.lda, d.rows),
    "confidence_region": _MADE["region"],
    "confounding": _MADE["confounded"],
    "confounding, logit": lambda d: bh.confounding(d.logit, d.rows),
    "means": lambda d: _MADE["adjusted"](d).pairs(),
    "bootstrap, 100 times": lambda d: bh.bootstrap(d.ols, d.rows, replicates=100),
    "bootstrap, logit 100 times": lambda d: bh.bootstrap(d.logit, d.rows, replicates=100),
    "evaluate": _MADE["judged"],
    "drift": _MADE["drifted"],
    "recalibrate": lambda d: d.logit.recalibrate(d.rows),
    "cross_validate": lambda d: bh.cross_validate(EVENT, d.rows),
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
    "model_matrix": lambda d: bh.model_matrix(f"{Y} + C(g)", d.rows),
    "source": lambda d: bh.ols(Y, bh.source(d.csv, where="g < 4")),
    "example": lambda d: bh.example("default"),
    "save": _MADE["saved"],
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
    ("event ~ x0 + x1", "rows"): "pairs scatter",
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
    "fit": command(lambda d: ["fit", EVENT, d.csv]),
    "drift": command(lambda d: ["drift", d.saved, d.csv]),
    "show": command(lambda d: ["show", d.saved]),
    "predict": command(lambda d: ["predict", d.saved, d.csv]),
    "evaluate": command(lambda d: ["evaluate", d.saved, d.csv]),
    "compare": command(lambda d: ["compare", EVENT, d.csv, "--models", "logit, lda, qda"]),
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


def table(prefix: str, jobs: dict[str, Any]) -> Iterator[str]:
    if missing := public_names()[prefix] - {name.partition(",")[0] for name in jobs}:
        raise SystemExit(f"Nothing times {', '.join(prefix + name for name in sorted(missing))}")
    small, tenth, large = map(Inputs, (SMALL, LARGE // 10, LARGE))
    for name, given in jobs.items():
        job = given if isinstance(given, Job) else Job(given)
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
        cells = [prefix + name, *map(duration, times), grown, job.peer_name, *(ratios or ["", ""])]
        yield f"| {' | '.join(cells)} |"


for label, kind in {
    "Functions": ("", FUNCTIONS),
    "Methods of a fit": ("fit.", METHODS),
    "Plots": ("plot.", PLOTS),
    "Commands": ("betahat ", COMMANDS),
}.items():
    workload("everything", label)(partial(table, *kind))
