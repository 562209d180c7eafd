"""What can be asked of a model, with each answer put in terms that both runs of a draw share."""

import html
import re
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import polars as pl
from invariance import by_sql
from invariance.models import OWN_TERMS
from invariance.routes import collected
from invariance.tables import CLASSES, has_wide_cells
from matplotlib.figure import Figure as Canvas

import betahat as bh
from betahat.reports.pictures import Gallery

_LEVELS = ("a", "b", "c")
_COLUMNS = ("contrasts", "baseline", "units", "origin", "absorption")  # what the coefficients mean
_INFERENCE = ("estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high")
_FROM_ERRORS = (*_INFERENCE[1:], "low", "high")
_IN_UNITS = ("estimate", "std_error", "conf_low", "conf_high", "crude", "adjusted", "bias")


class Figure(NamedTuple):
    """Part of an answer."""

    name: str
    values: object
    depends: tuple = ()  # the changes that may rightly alter it; see `runs.altered`
    tolerance: float = 0.0  # where it is rounded for show, or found by a search


class Verb(NamedTuple):
    ask: Callable
    fits_again: bool = False  # so a model that is not fitted on a cluster cannot answer there
    is_local: bool = False  # refused on a cluster
    without_shortcuts: bool = False  # in the second run


def _plain(term):
    """Take the coding out of a term's name."""
    return re.sub(r"C\((\w+)(?:, [^)]*)?\)", r"\1", term)


def _classes(run):
    """List the classes by the first run's names, and by this one's."""
    return [(name, run.label(run.response, name)) for name in CLASSES.get(run.response, ())]


def _by_class(run, table):
    """Split a table by any classes that it has."""
    if "class" not in table.columns:
        return [("", table)]
    texts = pl.col("class").cast(pl.String)
    return [(name, table.filter(texts == str(label))) for name, label in _classes(run)]


def _columns(name, table, columns, depends=(), unit=1.0, tolerance=0.0):
    for column in columns:
        if column in table.columns:
            values = table[column].to_numpy() * (unit if column in _IN_UNITS else 1)
            aspects = (*depends, "correction") if column in _FROM_ERRORS else depends
            yield Figure(f"{name} {column}", values, aspects, tolerance)


def _of_z(run, name, table, columns, tolerance=0.0):
    """Give a table's rows for z, which keep their meaning whatever is done to other terms."""
    # The baseline of several classes is the first by name.
    depends = ("baseline",) if "class" in table.columns else ()
    rows = table.filter(term="z")
    assert len(rows), f"{name} has no row for z."
    return _columns(f"{name} of z", rows, columns, depends, run.unit("z"), tolerance)


def estimates(run):
    fit = run.fit
    for name, (value,) in fit.glance().to_dict().items():
        # These count rows as they were given, or compare with a model of the absorbed effects.
        depends = {
            "n_dropped": ("copies",),
            **dict.fromkeys(("statistic", "p_value", "df"), ("absorption",)),
        }.get(name, ())
        if name in ("within_r_squared", "n_singletons", "n_separated", "n_absorbed"):
            depends = ("absorption", "copies")
        if name.startswith(("first_stage_", "endogeneity_", "overidentification_")):
            # Tests under the fit's errors. A design's correction is to degrees of freedom alone.
            is_of_design = run.draw.errors == "survey" or run.draw.weights == "sampling_weights"
            depends = () if is_of_design and not name.endswith("p_value") else ("correction",)
        # A restricted likelihood integrates over the coefficients, in whatever units they have.
        is_restricted = fit.model == "mixed" and fit._model.reml.method == "REML"
        if name == "reml" or (is_restricted and name in ("log_likelihood", "aic", "bic")):
            depends = ("contrasts", "units")
        yield Figure(name, value, depends)
    table = fit.tidy()
    numbers = [name for name, kind in table.schema.items() if kind.is_float()]
    yield from _columns("tidy", table, numbers, _COLUMNS)
    if hasattr(fit, "coef"):
        yield from _of_z(run, "tidy", table, _INFERENCE)
        yield Figure("columns of its table", bh.table(fit, "z").df.shape[1])
    yield Figure("summary", bool(str(fit)))


def _scored(run, data):
    """Return `augment`'s numbers by the first run's names, with one row for each id."""
    scored = collected(run.fit.augment(data)).unique("id").sort("id")
    names = {f"prob_{label}": f"prob_{name}" for name, label in _classes(run)}
    added = [c for c in scored.columns if c.startswith(("prob_", "fitted")) or c in _DIAGNOSTICS]
    return {names.get(name, name): scored[name].cast(pl.Float64).to_numpy() for name in added}


_DIAGNOSTICS = ("resid", "hat", "std_resid", "student_resid", "cooks_d")


def predictions(run):
    by_sql.require_same_scores(run)
    scored = _scored(run, run.new)
    yield from (Figure(name, values) for name, values in scored.items())
    if run.is_remote:
        return
    if hasattr(run.fit, "classes"):
        order = [run.fit.classes.index(label) for _, label in _classes(run)] or [0, 1]
        yield Figure("predict_proba", run.fit.predict_proba(run.new)[:, order], ("place",))
    else:
        yield Figure("predict", run.fit.predict(run.new), ("place",))
    yield from _explanations(run)


def _explanations(run):
    fit, model = run.fit, run.fit._model
    if not hasattr(fit, "contributions") or model.equation_labels or model.is_separated:
        return
    # Cutpoints take up the constant, which other codings move.
    depends = ("place", *(_COLUMNS if model.mean_labels else ()))
    yield Figure("link", fit.predict(run.new, scale="link"), depends)
    yield Figure("contributions", fit.contributions(run.new).sum_horizontal(), depends)
    if run.draw.terms == "sparse":
        return
    z = (np.array([-1.0, 2.0]) + run._origin("z")) * run.unit("z")
    lines = fit.rating_table(at={"z": z}).filter(term="z")
    yield Figure("rating of z", lines["effect"].sum(), ("place",))
    if run.draw.quirk == "none":
        found = fit.reasons(run.new, top=9).to_numpy()
        of_g = np.where(found[:, ::2] == "g", found[:, 1::2], 0.0).astype(float).sum(axis=1)
        yield Figure("g as a reason", of_g, ("place",))


def intervals(run):
    table = run.fit.predict_interval(run.new, "confidence")
    if "estimate" in table.columns:
        yield from _columns("interval", table, table.columns)
        return
    for name, label in _classes(run):
        own = table.select(**{x: f"{x}_{label}" for x in ("estimate", "low", "high")})
        yield from _columns(f"interval of {name}", own, own.columns)


def new_response_intervals(run):
    table = run.fit.predict_interval(run.new, "prediction")
    return _columns("interval", table, table.columns)


def augmented(run):
    for name, values in _scored(run, run.rows).items():
        yield Figure(name, values, ("absorption",) if name in _DIAGNOSTICS[1:] else ())


def _row(table, column, value):
    return table.filter(pl.col(column).cast(pl.String) == str(value))


def means(run, average):
    found = bh.means(run.fit, run.rows, "g", average=average)
    labels = {name: run.label("g", name) for name in _LEVELS}
    # The jackknife gives absorbed effects no errors, which all but ratios of means need.
    depends = ("absorption",) * (run.draw.errors == "jackknife")
    for kind, table in _by_class(run, found.tidy()):
        for name, label in labels.items():
            row = _row(table, "g", label)
            yield from _columns(f"mean of {name} {kind}", row, _INFERENCE[:1])
            yield from _columns(f"mean of {name} {kind}", row, _FROM_ERRORS, depends)
    weights = {"b and c against a": dict(zip(labels.values(), (-2, 1, 1), strict=True))}
    for kind, table in _by_class(run, found.contrast(weights, scale="difference").tidy()):
        yield from _columns(f"contrast {kind}", table, _INFERENCE[:1])
        yield from _columns(f"contrast {kind}", table, ("std_error", "p_value"), depends)
    for kind, table in _by_class(run, found.pairs(scale="difference").tidy()):
        for a, b in combinations(_LEVELS, 2):
            rows = pl.concat(
                _row(table, "contrast", f"{labels[left]} - {labels[right]}").with_columns(
                    pl.col("estimate") * sign
                )
                for left, right, sign in ((a, b, 1), (b, a, -1))
            )
            assert len(rows) == 1, f"No pair of {a} and {b} in {table}"
            yield from _columns(f"{a} - {b} {kind}", rows, _INFERENCE[:1])
            yield from _columns(f"{a} - {b} {kind}", rows, ("std_error", "p_value"), depends)


def effects(run):
    for kind, table in _by_class(run, bh.marginal_effects(run.fit, run.rows).tidy()):
        for name in ("x", "z"):
            rows = table.filter(term=name, contrast="slope")
            yield from _columns(f"slope of {name} {kind}", rows, _INFERENCE, (), run.unit(name))
        changes = table.filter(pl.Series([_plain(term) == "g" for term in table["term"]]))
        yield from _columns(f"effects of g {kind}", changes, _INFERENCE, ("baseline",))
        # From any baseline, the changes differ by the same amounts.
        levels = [contrast.split(" - ")[0] for contrast in changes["contrast"]]
        change = dict(zip(levels, changes["estimate"], strict=True))
        if changes["estimate"].is_finite().all():
            each = np.array([change.get(str(run.label("g", name)), 0.0) for name in _LEVELS])
            yield Figure(f"gaps in g {kind}", each - each[0])


def _by_term(name, table, columns, depends=lambda term: ()):
    for row in table.iter_slices(1):
        term = _plain(row["term"][0])
        is_absorbed = term in ("firm", "period")
        aspects = ("absorption",) if is_absorbed else depends(term)
        yield from _columns(f"{name} of {term}", row, columns, aspects)


def anova(run, kind):
    table = bh.anova(run.fit, data=run.rows, kind=kind)
    # Absorbed factors are fitted first, and indicators last.
    depends = ("absorption",) if kind == "sequential" else ()
    yield Figure("rows", run.fit.nobs)
    numbers = [name for name, dtype in table.schema.items() if dtype.is_numeric()]
    if run.draw.model in OWN_TERMS and "df_denominator" in numbers:
        # As in lmerTest, the df of a joint test depend a little on the contrasts that state it.
        tested = ["df_denominator", "p_value"]
        numbers = [name for name in numbers if name not in tested]
        yield from _by_term("anova", table, tested, lambda term: _COLUMNS)
    # With no intercept, the first factor's test is that the response is zero where numbers are.
    no_intercept = ("origin",) * (run.draw.terms == "no intercept")
    yield from _by_term(
        "anova",
        table,
        numbers,
        lambda term: _COLUMNS if term == "Intercept" else depends + no_intercept,
    )


def _names_of_z(fit):
    return [name for name in fit.terms if re.search(r"(^|/)z$", name)]


def hypothesis(run):
    test = run.fit.test(*_names_of_z(run.fit))
    yield Figure("df", test.df)
    yield Figure("test", [test.statistic, test.p_value], ("correction",))
    if run.fit.model == "ols" and run.draw.errors in ("cluster", "jackknife"):
        # Model files lack its sums, and weights are dealt to clusters in the order of their labels.
        if run.draw.saved or run.fit._model.design.roles.is_survey:
            return
        wild = run.fit.test("z", bootstrap="wild", replicates=99).tidy()
        yield from _columns("wild", wild, _INFERENCE[3:], ("labels",), run.unit("z"))


def inflation(run):
    # An interaction is more or less collinear with its terms, by their coding and origin.
    # With absorbed effects, only what varies within their levels counts.
    terms = run.draw.terms

    def depends(term):
        interacts = terms in ("slopes", "cells", "nested") or has_wide_cells(run.draw)
        interacts &= term != "z"
        return _COLUMNS if interacts or terms == "no intercept" else ("absorption",)

    yield Figure("rows", run.fit.nobs)
    yield from _by_term("vif", bh.vif(run.fit, run.rows), ["vif", "df"], depends)


def findings(run):
    kinds = set(bh.check(run.fit, run.rows).kinds)
    yield Figure("serial correlation", "serial_correlation" in kinds, ("order", "copies"))
    yield Figure("collinearity", "collinearity" in kinds, _COLUMNS)
    others = sorted(kinds - {"serial_correlation", "collinearity"})
    yield Figure("kinds", " ".join(others), ("absorption",))
    yield Figure("rows", run.fit.nobs)


def confounding(run):
    table = bh.confounding(run.fit, run.rows).tidy()
    yield Figure("rows", run.fit.nobs)
    yield from _of_z(run, "confounding", table, ("crude", "adjusted"))


def profile(run):
    table = bh.profile_intervals(run.fit, run.rows, terms=_names_of_z(run.fit))
    yield Figure("rows", run.fit.nobs)
    yield from _of_z(run, "profile", table, _INFERENCE, 1e-5)


def bootstrap(run):
    table = bh.bootstrap(run.fit, run.rows, replicates=4).tidy()
    yield Figure("rows", run.fit.nobs)
    # Clusters are drawn by their labels.
    depends = ("labels",) * ("cluster" in run.spec.options)
    for figure in _of_z(run, "bootstrap", table, ("bias", "std_error")):
        yield figure._replace(depends=figure.depends + depends)


def bootstrapped_statistic(run):
    def statistic(fit):
        return bh.evaluate(fit, run.rows).metrics[
            "brier_score" if hasattr(fit, "classes") else "mae"
        ]

    table = bh.bootstrap(run.fit, run.rows, statistic=statistic, replicates=3).tidy()
    depends = ("labels",) * ("cluster" in run.spec.options)
    yield from _columns("statistic", table, ["estimate"])
    yield from _columns("statistic", table, ("bias", "std_error"), depends)


def evaluation(run):
    judged = bh.evaluate(run.fit, run.rows)
    yield from (Figure(name, x) for name, x in judged.metrics.items())
    if judged.roc or judged.amounts:
        yield from _columns("deciles", judged.deciles(), ("observed", "predicted"))


def drift(run):
    found = bh.drift(run.fit, run.rows)
    assert not found.drifted, f"The training rows have drifted: {found}"
    # Edges are round numbers in the column's own units, and new rows are not repeated.
    table = bh.drift(run.fit, run.new).tidy().filter(column="z")
    yield from _columns("drift of z", table, ["psi"], ("units", "origin", "copies"))
    yield Figure("rows", found.nobs)


def recalibration(run):
    if not hasattr(run.fit, "recalibrate"):
        raise bh.BetahatError("It has no coefficients.")
    fit = run.fit.recalibrate(run.rows)
    yield Figure("slope", fit.calibration_slope, (), 1e-5)
    yield from _of_z(run, "recalibrated", fit.tidy(), ["estimate"], 1e-5)


def _metrics(table):
    for row in table.iter_slices(1):
        yield from _columns(row["metric"][0], row, ("estimate", "std_error"))


def cross_validation(run, folds="fold"):
    return _metrics(bh.cross_validate(run.formula, run.rows, run.spec, folds=folds).tidy())


def comparison(run):
    spec = run.spec
    shared = {
        name: x
        for name, x in spec.options.items()
        if name in ("weights", "sampling_weights", "counts", "trials")
    }
    table = bh.compare(run.formula, run.rows, {"it": spec}, folds="fold", **shared).tidy()
    numbers = [name for name, dtype in table.schema.items() if dtype.is_float()]
    for name in ("it", "baseline"):
        for column in numbers:
            # Among equally common classes, the model with no predictors guesses the first.
            guesses = name == "baseline" and column in ("error_rate", "accuracy")
            depends = ("baseline",) if guesses else ()
            yield from _columns(name, table.filter(model=name), [column], depends)


def _selected(run, **options):
    # `size` has no effect, so most searches take a step.
    formula = run.formula.replace("~", "~ size +")
    # A model with neither an intercept nor the factor passes through the origin, wherever that is.
    needs_factor = run.draw.terms == "no intercept" and run.draw.origin
    keep = formula.split(" + ")[2] if needs_factor else ()
    return bh.selection_path(formula, run.rows, run.spec, keep=keep, **options)


def best_subsets(run):
    path = _selected(run, direction="exhaustive")
    table = path.tidy()
    yield Figure("aic", table["aic"].min() if run.is_second else path.fit.aic, ("absorption",))
    yield from _columns("best subsets", table, ("rss", "cp", "bic"), ("absorption",))
    yield Figure("largest model's rss", table["rss"][-1])
    sized = _selected(run, direction="exhaustive", size=table["size"][len(table) // 2])
    yield Figure("rss at a given size", sized.fit.deviance, ("absorption",))


def selection(run):
    path = _selected(run)
    steps = path.tidy()
    # The search scores its models by a shortcut, and the one chosen is then fitted.
    yield Figure("aic", steps["aic"][-1] if run.is_second else path.fit.aic, ("absorption",))
    yield Figure("steps", " ".join(map(_plain, steps["term"].drop_nulls())), ("absorption",))
    yield Figure("first aic", steps["aic"][0])


def _numbers(markup):
    text = html.unescape(re.sub(r"<[^>]+>", " ", markup)).replace("−", "-")
    found = re.findall(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?", text)
    return [float(number.replace(",", "")) for number in found]


# The parts of a report that count rows or name labels, which may be numbers.
_LABELLED = r"<th.*?</th>|<dt>(?:Rows|Positive class)</dt><dd>.*?</dd>|always guessing [^:]*"


def report(run):
    # Drawing takes nine tenths of a report's time, and plots are a verb of their own.
    with patch.object(Gallery, "add"), patch.object(Gallery, "add_panels"):
        page = bh.report(run.fit, run.rows).html
    parts = {
        "measures": (r"How well it .*?<dl>(.*?)</dl>", ()),
        "sentence on z": (
            r"<li><strong>z\.</strong>(.*?)</li>",
            ("units", "baseline", "correction"),
        ),
        "average changes": (r"<h3>Average change.*?</table>", ("units", "baseline", "absorption")),
    }
    for name, (pattern, depends) in parts.items():
        markup = " ".join(re.findall(pattern, page, re.S))
        markup = re.sub(_LABELLED, "", markup)
        yield Figure(name, np.arcsinh(_numbers(markup)), depends, 2e-3)


def plot(run):
    ax = Canvas().add_subplot()
    bh.plot.fitted(run.fit, run.rows, "z", ax=ax)
    curves = [line.get_ydata() for line in ax.lines if len(line.get_ydata()) > 20]
    assert curves, "No curve is drawn."
    # Other factors are held at their commonest level, and equally common ones go by their order.
    # Absorbed effects are held at their median.
    yield Figure("curves", np.sort(curves, axis=0), ("baseline", "absorption"))
    yield Figure("number of curves", len(curves))
    if hasattr(run.fit, "coef"):
        ax = Canvas().add_subplot()
        bh.plot.dose_response(run.fit, run.rows, "z", exponentiate=False, ax=ax)
        curves = [line.get_ydata() for line in ax.lines if len(line.get_ydata()) > 20]
        depends = ("baseline",) if len(curves) > 1 else ()  # of several classes
        yield Figure("dose-response", np.sort(curves, axis=0), depends)
        # An event study refuses labels with no order, once ref= has moved one of them.
        if run.draw.coding != "baseline":
            yield from _event_study(run)


def _event_study(run):
    """Take the levels of g as periods, and x as the treatment wherever its slope goes by them."""
    if run.draw.terms == "cells" or has_wide_cells(run.draw):  # where g alone has no one meaning
        return
    term, unit = ("x:g", run.unit("x")) if run.draw.terms in ("slopes", "nested") else ("g", 1.0)
    ax = Canvas().add_subplot()
    bh.plot.event_study(run.fit, term, reference=run.label("g", "a"), ax=ax)
    points = np.sort([line.get_ydata() for line in ax.lines[2:-1]]) * unit
    depends = ("baseline",) if len(points) > 1 else ()
    yield Figure("event study", points, depends)
    lengths = [
        np.ptp(bar[:, 1]) for own in ax.collections for bar in own.get_segments() if len(bar)
    ]
    yield Figure("event study's bars", np.sort(lengths) * unit, (*depends, "correction"))


def diagnostics(run):
    axes = Canvas().subplots(1, 4)
    bh.plot.diagnostics(run.fit, run.rows, axes=axes)
    points = np.ma.filled(axes[3].collections[0].get_offsets(), np.nan)
    yield Figure("rows", run.fit.nobs)
    # The leverages of two absorbed factors are approximate.
    for name, values in zip(("leverage", "standardised residual"), points.T, strict=True):
        yield Figure(name, [np.nanmin(values), np.nanmax(values)], ("absorption",))


def by_group(run):
    fits = bh.fit(run.formula, run.rows, run.spec, by="fold")
    if run.changes.saved:
        bh.save(fits, run.folder / "fits.json")
        fits = bh.load(run.folder / "fits.json")
    yield from _of_z(run, "tidy", fits.tidy(), _INFERENCE)
    yield from _columns("glance", fits.glance(), ("nobs", "deviance", "aic"))
    scored = collected(fits.augment(run.new)).unique("id").sort("id")
    yield from _columns("augment", scored, ("fitted", "resid"))


VERBS = {
    "fit": Verb(estimates),
    "predict": Verb(predictions),
    "predict_interval": Verb(intervals, is_local=True),
    "prediction interval": Verb(new_response_intervals, is_local=True),
    "augment": Verb(augmented),
    "means": Verb(partial(means, average="balanced")),
    "observed means": Verb(partial(means, average="observed")),
    "marginal_effects": Verb(effects),
    "anova": Verb(partial(anova, kind="sequential"), without_shortcuts=True),
    "anova II": Verb(partial(anova, kind="II"), without_shortcuts=True),
    "anova III": Verb(partial(anova, kind="III")),
    "test": Verb(hypothesis),
    "vif": Verb(inflation),
    "check": Verb(findings),
    "confounding": Verb(confounding),
    "profile_intervals": Verb(profile),
    "bootstrap": Verb(bootstrap),
    "bootstrap statistic": Verb(bootstrapped_statistic),
    "evaluate": Verb(evaluation),
    "drift": Verb(drift),
    "recalibrate": Verb(recalibration),
    "cross_validate": Verb(cross_validation, fits_again=True, without_shortcuts=True),
    "leave one out": Verb(
        partial(cross_validation, folds="loo"),
        fits_again=True,
        is_local=True,
        without_shortcuts=True,
    ),
    "compare": Verb(comparison, fits_again=True),
    "select": Verb(selection, fits_again=True, without_shortcuts=True),
    "best subsets": Verb(best_subsets, fits_again=True),
    "report": Verb(report),
    "plot": Verb(plot),
    "plot.diagnostics": Verb(diagnostics),
    "by group": Verb(by_group, fits_again=True),
}
