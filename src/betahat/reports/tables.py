"""Fits side by side, as a paper prints them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base import limits
from betahat.base.display import number, p_text
from betahat.base.errors import BetahatError, quoted, require_flag, require_share, suggestion
from betahat.base.keywords import as_list, at_most, checks_keywords
from betahat.base.levels import label_text
from betahat.design import Encoding
from betahat.design.variables import Variable
from betahat.formula import unwrapped
from betahat.reports.names import with_known
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.results.model import has_classes
from betahat.results.summaries import baselines, marks_gaps_in
from betahat.results.wald_tests import ratios_if_asked

if TYPE_CHECKING:
    from betahat.reports.typesetting import Table

_USUAL_STATISTICS = {
    "nobs": "Observations",
    "r_squared": "R²",
    "within_r_squared": "Within R²",
    "first_stage_f": "First-stage F",
}
_STATISTICS = _USUAL_STATISTICS | {
    "adj_r_squared": "Adjusted R²",
    "log_likelihood": "Log likelihood",
    "aic": "AIC",
    "bic": "BIC",
}
_OF_LIKELIHOOD = frozenset({"log_likelihood", "aic", "bic"})
_MOST_DECIMALS = 8


@dataclass(frozen=True, eq=False)
class _Column:
    """One equation of a fit."""

    model: LinearModel
    heading: str
    is_ratio: bool
    rows: Mapping[str, Mapping[str, Any]]  # those of `tidy`, by term


@checks_keywords
def table(
    fits: Fit | Sequence[Fit] | Mapping[Any, Fit],
    terms: str | Sequence[str] | None = None,
    *,
    exponentiate: bool = False,
    std_errors: bool = False,
    level: float = 0.95,
    stars: Sequence[float] = (),
    statistics: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    caption: str | None = None,
) -> "Table":
    """Set fits side by side, with their estimates and intervals, for LaTeX, Word, HTML or Typst.

    Parameters
    ----------
    fits : Fit, or list or dict of Fit
        Any with coefficients. A dict's keys head the columns. Each group of ``by=``, class of
        `multinomial` and quantile gets a column.
    terms : str or list of str, optional
        The coefficients to show, in order. A term's name, such as a factor's, stands for all of its
        own. By default all, with the intercept last.
    exponentiate : bool
        Show odds, rate or risk ratios for the fits whose link gives them, without intercepts.
    std_errors : bool
        Show standard errors in place of intervals.
    level : float
        Of the intervals.
    stars : list of float
        An estimate gets a star for each of these that its p-value is under.
    statistics : str or list of str, optional
        Columns of `glance`. By default the rows used, and any R² and first-stage F.
    labels : dict, optional
        Other words for any variable, row or heading.
    caption : str, optional
        The table's title.

    Returns
    -------
    maketables.MTable
        It prints as text, and has ``make("tex")`` and ``save("docx", path)``.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ student", "example:default")
    >>> print(bh.table(fit, exponentiate=True).df.iloc[0, 0])
    1.50
    [1.20, 1.88]
    """
    from betahat.reports.typesetting import Table

    if isinstance(terms, Fit):
        raise BetahatError("Give table its fits in a list, as in table([first, second]).")
    require_share("level", level)
    require_flag("exponentiate", exponentiate)
    require_flag("std_errors", std_errors)
    cuts = as_list(stars)
    for cut in cuts:
        require_share("stars", cut)
    if exponentiate and std_errors:
        raise BetahatError("A ratio's uncertainty is not symmetric. Leave std_errors out.")
    if not isinstance(labels := labels or {}, Mapping):
        raise BetahatError("labels must be a dict, such as {'educ': 'Years of schooling'}.")
    each = (x for name, fit in _named(fits) for x in _columns(name, fit, level, exponentiate))
    if not (columns := at_most(limits.TABLE_COLUMNS, "The table's width", each)):
        raise BetahatError("table was given nothing to show. Pass at least one fit.")
    if not any(column.is_ratio for column in columns):
        ratios_if_asked(columns[0].model, {}, exponentiate)

    words = {x: said for own in columns for x, said in _in_words(own.model.design, labels)}

    def renamed(name: str) -> str:
        return str(labels.get(name, words.get(name, name)))

    sections = {
        "estimates": {
            name: [_cell(x.rows.get(name), x.is_ratio, std_errors, cuts) for x in columns]
            for name in _chosen_terms(columns, terms)
        },
        "structure": _aligned([_structure(column.model) for column in columns]),
        "statistics": _statistics([column.model for column in columns], statistics),
    }
    rows = [(part, renamed(x), own[x]) for part, own in sections.items() for x in own]
    headings = [
        [renamed(column.model.design.response.expr.text) for column in columns],
        [renamed(column.heading) for column in columns],
        [renamed(_scale(column)) if exponentiate else "" for column in columns],
        [f"({place})" for place in range(1, len(columns) + 1)],
    ]
    has_likelihood = statistics is not None and not _OF_LIKELIHOOD.isdisjoint(as_list(statistics))
    notes = _notes(columns, std_errors, level, cuts, labels, has_likelihood)
    return Table.of(rows, headings, notes, caption)


def _named(fits: Any, outer: str = "") -> Iterator[tuple[str, object]]:
    """Yield each fit with its heading, from lists, dicts, and fits by group or by quantile."""
    if isinstance(fits, list | tuple):
        for fit in fits:
            yield from _named(fit, outer)
    elif isinstance(fits, Mapping):
        for key, fit in fits.items():
            yield from _named(fit, _joined(outer, label_text(key)))
    elif isinstance(fits, Fit) and "by" in dir(fits):
        for key, fit in fits.items():
            group = zip(fits.by, as_list(key), strict=True)
            yield _joined(outer, *(f"{name} = {label_text(value)}" for name, value in group)), fit
    elif isinstance(fits, Fit) and isinstance(taus := getattr(fits, "tau", None), list):
        yield from ((_joined(outer, f"tau = {tau:g}"), fits[tau]) for tau in taus)
    elif isinstance(fits, Fit) and (tau := fits._model.tau):
        yield _joined(outer, f"tau = {tau:g}"), fits
    else:
        yield outer, fits


def _joined(*names: str) -> str:
    return ", ".join(filter(None, names))


def _columns(name: str, fit: object, level: float, exponentiate: bool) -> Iterator[_Column]:
    """Split a fit's `tidy` by the columns that come before `term`, such as a class."""
    model = linear_model_of(fit, "table", absorbed=True)
    design, is_ratio = model.design, exponentiate and model.ratio is not None
    tidy = ratios_if_asked(model, model.tidy_columns(level), is_ratio)
    keys = list(tidy)[: list(tidy).index("term")]
    shown = set(design.names[design.intercept :] if is_ratio else tidy["term"])
    shown -= {design.names[place] for place in design.smooth_columns}
    equations: dict[str, dict[str, Any]] = {}
    for place, values in enumerate(zip(*tidy.values(), strict=True)):
        row = dict(zip(tidy, values, strict=True), coef=model.coef[place])
        heading = _joined(name, *(f"{key} = {label_text(row[key])}" for key in keys))
        equations.setdefault(heading, {})[row["term"]] = row
    for heading, rows in equations.items():
        yield _Column(model, heading, is_ratio, {x: row for x, row in rows.items() if x in shown})


def _in_words(design: Encoding, labels: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Pair names such as ``x:C(g, ref = 2)[3]`` with ``x × g = 3``, under the user's labels."""

    def parts(variable: Variable, full: bool) -> list[str]:
        expr, levels = variable.expr, variable.levels
        names = variable.contrast_names() if levels and not full else variable.column_names()
        if levels and (column := marks_gaps_in(variable)):
            subject = labels.get(column, column)
            return [f"{subject} is {'missing' if x else 'known'}" for x in levels[not full :]]
        if levels and names == variable.column_names()[not full :]:
            return [f"{_label(variable, labels)} = {label_text(x)}" for x in levels[not full :]]
        return [name.replace(expr.text, str(labels.get(expr.text, expr.text)), 1) for name in names]

    for item in design.layout.terms:
        choices = list(map(parts, item.variables, item.term.full))
        said = (" × ".join(reversed(chosen)) for chosen in product(*reversed(choices)))
        yield from zip(item.column_names, said, strict=True)


def _label(factor: Variable, labels: Mapping[str, str]) -> str:
    name = unwrapped(factor.expr).text
    return str(labels.get(name, name))


def _scale(column: _Column) -> str:
    return str(column.model.ratio).capitalize() if column.is_ratio else "Coefficient"


def _chosen_terms(columns: Sequence[_Column], terms: str | Sequence[str] | None) -> list[str]:
    """List the coefficients to show."""
    every = dict.fromkeys(name for column in columns for name in column.rows)
    if terms is None:
        return sorted(every, key=lambda name: name == "Intercept")
    owned = {name: [name] for name in every}
    for item in (item for column in columns for item in column.model.design.layout.terms):
        owned.setdefault(item.name, []).extend(x for x in item.column_names if x in every)
    for name in (wanted := as_list(terms)):
        if not isinstance(name, str) or not owned.get(name):
            raise BetahatError(
                f"No fit has a coefficient {quoted(name)} to show.{suggestion(str(name), every)} "
                "Take names from fit.terms."
            )
    return list(dict.fromkeys(x for name in wanted for x in owned[name]))


def _cell(
    row: Mapping[str, Any] | None, is_ratio: bool, std_errors: bool, stars: Sequence[float]
) -> str:
    """Write an estimate over its uncertainty, with enough decimals for two digits of that."""
    if row is None:
        return ""
    if not np.isfinite(row["coef"]):
        return "no estimate"
    estimate, error = row["estimate"], row.get("std_error", np.nan)
    spread = 4 * estimate * error if is_ratio else error  # a ratio goes by its interval's width
    sizes = [spread if spread > 0 else abs(estimate) / 10]
    sizes += [row.get("conf_low", estimate)] if is_ratio else []
    powers = [math.floor(math.log10(size)) for size in sizes if 0 < size < np.inf]
    decimals = max(2 if is_ratio else 3 * (spread < 1), 1 - min(powers, default=1))

    def written(value: float) -> str:
        if math.isinf(value):
            return "∞" if value > 0 else "-∞"
        is_plain = decimals <= _MOST_DECIMALS and abs(value) < 1e10
        return f"{value:.{decimals}f}" if is_plain else number(value, 4)

    first = written(estimate) + "*" * sum(row.get("p_value", np.nan) < cut for cut in stars)
    if "std_error" not in row:
        return first
    below = [error] if std_errors else [row["conf_low"], row["conf_high"]]
    lacking = "none" if np.isnan(row["p_value"]) else "empty"  # a test may reject every value
    text = lacking if np.isnan(below).any() else ", ".join(map(written, below))
    return f"{first}\n({text})" if std_errors else f"{first}\n[{text}]"


def _structure(model: LinearModel) -> dict[str, str]:
    """Describe what a model has besides coefficients: smooths, and fixed and random effects."""
    found = {f"{factor.name} effects": "Yes" for factor in model.design.absorbed}
    if model.has("smooths"):
        own = model.smooths
        for smooth, edf, p in zip(model.design.smooths, own.edf, own.p_value, strict=True):
            found[smooth.name] = f"edf {edf:.1f}\np {p_text(p)}"
    if model.has("random"):
        own_rows = model.random.variance_columns(model.design)
        each = zip(own_rows["group"], own_rows["term"], own_rows["std_dev"], strict=True)
        for group, term, value in each:
            found[f"SD: {_joined(group, term)}"] = number(value, 3)
    return found


def _aligned(columns: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    return {name: [own.get(name, "") for own in columns] for column in columns for name in column}


def _statistics(
    models: Sequence[LinearModel], wanted: str | Sequence[str] | None
) -> dict[str, list[str]]:
    """Write columns of `glance` as rows."""
    found = [model.statistics() for model in models]
    known = {name for own in found for name in own}
    rows = {}
    for name in [x for x in _USUAL_STATISTICS if x in known] if wanted is None else as_list(wanted):
        if not isinstance(name, str) or name not in known:
            raise BetahatError(
                f"No fit has the statistic {quoted(name)}.{suggestion(str(name), known)} "
                "Take names from the columns of fit.glance()."
            )
        rows[_STATISTICS.get(name, name)] = [_statistic(own.get(name)) for own in found]
    return rows


def _statistic(value: Any) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:,.1f}" if abs(value) >= 10 else f"{value:#.3g}"
    return "" if value is None else value if isinstance(value, str) else f"{value:,}"


def _notes(
    columns: Sequence[_Column],
    std_errors: bool,
    level: float,
    stars: Sequence[float],
    labels: Mapping[str, str],
    has_likelihood: bool,
) -> str:
    """Say what the cells hold, and what a reader must know of each column."""
    notes, owners = [], dict[str, list[str]]()
    if any(column.model.has("wald") for column in columns):
        what = "Standard errors are in parentheses"
        notes.append(f"{what}." if std_errors else f"{level * 100:g}% intervals are in brackets.")
    if marks := [f"{'*' * k} p < {x:g}" for k, x in enumerate(sorted(stars, reverse=True), 1)]:
        notes.append(f"{', '.join(marks)}.")
    for place, column in enumerate(columns, 1):
        model = column.model
        own = [f"Standard errors: {model.wald.errors}."] if model.has("wald") else []
        if named := baselines(model.design, partial(_label, labels=labels)):
            own.append(f"Baselines: {with_known(', '.join(named), model.design, labels)}.")
        if len(others := [x for x in model.mean_labels if x not in model.equation_labels]) == 1:
            own.append(f"Each class is against {label_text(others[0])}.")
        elif has_classes(model) and model.success is not None and not model.design.roles.trials:
            own.append(f"The event is {label_text(model.classes[model.success])}.")
        # A fit with smooths reports the likelihood given its curves, not the restricted one.
        is_restricted = model.has("reml") and model.reml.method == "REML"
        if has_likelihood and is_restricted and not model.has("smooths"):
            own.append(
                "The likelihood is REML's: compare only REML fits with the same fixed terms."
            )
        for note in (*own, *model.caveats):
            owners.setdefault(note, []).append(f"({place})")
    for note, places in owners.items():
        notes.append(note if len(places) == len(columns) else f"{', '.join(places)} {note}")
    return "\n".join(notes)
