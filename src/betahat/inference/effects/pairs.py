"""Comparisons between adjusted means, with p-values and intervals adjusted for multiplicity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from betahat.base import limits
from betahat.base.arrays import Bools, Floats, Ints, rows_by_code
from betahat.base.display import Displayed, Summary, frame
from betahat.base.errors import (
    BetahatError,
    LimitError,
    listing,
    require_choice,
    require_flag,
    warn,
)
from betahat.base.levels import Label, find_label, label_text
from betahat.families.links import IDENTITY, LOG, LOGIT, Link
from betahat.formula import Call
from betahat.inference.effects.average_predictions import (
    Estimates,
    outcome_text,
    with_errors_if_any,
    with_groups,
)
from betahat.results.linear_model import LinearModel
from betahat.vcov.wald import critical_value, estimates_grid, exponentiated, own_df, two_sided_p

if TYPE_CHECKING:
    import polars as pl
    from scipy.interpolate import CubicSpline

_METHODS = {
    "tukey": "Tukey",
    "holm": "Holm, with Bonferroni's intervals",
    "bonferroni": "Bonferroni",
    "none": "none",
    "sidak": "Šidák",
}
_WIDEST_RANGE = 60.0  # normal values are further apart with a probability that underflows
_MOST_QUANTILES = 200  # of a family, each for its own df; more are interpolated between so many


class MeanLabels(NamedTuple):
    """The columns that say what each mean is of. Cells vary fastest, then groups, then classes."""

    factors: dict[str, list[Label]]
    by: dict[str, list[Label]]
    classes: dict[str, list[Label]]  # a column "class", or none
    # The number of means in each group and class. Groups differ in it where a factor is nested.
    sizes: list[int]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pairs(Displayed):
    """Differences or ratios of adjusted means; see `Means.pairs`."""

    _model: LinearModel
    _labels: MeanLabels
    _link: Link  # on whose scale the differences are
    _differences: Floats
    _errors: Floats
    _df: Floats | float  # one for each pair, if they differ
    _pairs: Ints  # (2, pairs): the places of the means that are compared
    _sizes: list[int]  # the number of pairs in each group and class
    _facts: tuple[tuple[str, str], ...]
    adjust: str
    notes: tuple[str, ...]

    @property
    def estimate(self) -> Floats:
        """The differences or ratios, in the order of `tidy`."""
        with np.errstate(over="ignore"):
            return np.exp(self._differences) if self._is_ratio else self._differences

    @property
    def std_error(self) -> Floats:
        """The standard errors of `estimate`. Ratios are tested on the log scale."""
        return self._errors * (self.estimate if self._is_ratio else 1.0)

    @property
    def p_value(self) -> Floats:
        """The adjusted p-values."""
        return np.concatenate([_adjusted_p(own, df, self.adjust) for own, df in self._families])

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return a row for each comparison, with intervals that hold together at `level`.

        After a fit to ``log(y)``, `exponentiate` gives ratios of geometric means of y. Standard
        errors stay on the log scale.
        """
        if exponentiate and self._is_ratio:
            raise BetahatError("These comparisons are ratios already. Leave exponentiate out.")
        columns = self._columns(level, "/" if exponentiate else None)
        return frame(geometric(self._model, columns, exponentiate))

    def summary(self) -> Summary:
        """Describe the comparisons as `print` shows them."""
        model, link = self._model, self._link
        measure = {IDENTITY: "Differences", LOG: "Ratios", LOGIT: "Odds ratios"}.get(link)
        outcome = outcome_text(model) + ("" if measure else f", on the {link.name} scale")
        facts = [(f"{measure or 'Differences'} for", outcome), *self._facts]
        within = [*self._labels.by, *self._labels.classes]
        scope = f", within each {' and '.join(within)}" if within and self.adjust != "none" else ""
        facts.append(("Adjustment", _METHODS[self.adjust] + scope))
        grid = estimates_grid(self._columns(0.95), self._df)
        return Summary(f"Pairs of adjusted means: {model.formula}", facts, [grid], (), self.notes)

    @property
    def _is_ratio(self) -> bool:
        return self._link in (LOG, LOGIT)

    @property
    def _statistics(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._differences / self._errors

    @property
    def _families(self) -> list[tuple[Floats, Floats]]:
        """The statistics that are adjusted together, those of one group and class, with df."""
        both = np.array(np.broadcast_arrays(self._statistics, self._df))
        return [(own[0], own[1]) for own in np.hsplit(both, np.cumsum(self._sizes)[:-1])]

    def _columns(self, level: float, sign: str | None = None) -> dict[str, Any]:
        labels, (left, right) = self._labels, self._pairs.tolist()
        multiples = [_multiples(level, own, df, self.adjust) for own, df in self._families]
        margins = self._errors * np.concatenate(multiples)
        differences = self._differences
        ends = {"conf_low": differences - margins, "conf_high": differences + margins}
        between = f" {sign or ('/' if self._is_ratio else '-')} "
        names = [" ".join(map(label_text, x)) for x in zip(*labels.factors.values(), strict=True)]
        groups, classes = (
            {name: [column[place] for place in left] for name, column in own.items()}
            for own in (labels.by, labels.classes)
        )
        columns = {
            **classes,
            "contrast": [names[a] + between + names[b] for a, b in zip(left, right, strict=True)],
            "estimate": self.estimate,
            "std_error": self.std_error,
            **own_df(self._df),
            "statistic": self._statistics,
            "p_value": self.p_value,
            **(exponentiated(ends) if self._is_ratio else ends),
        }
        return with_groups(groups, with_errors_if_any(self._model, columns))


def compare_pairs(
    estimates: Estimates,
    labels: MeanLabels,
    facts: tuple[tuple[str, str], ...],
    adjust: str,
    control: Label | Sequence[Label] | None,
    scale: str,
) -> Pairs:
    """Compare the cells of each family; see `Means.pairs`."""
    require_choice("adjust", adjust, ("tukey", "holm", "bonferroni", "none"))
    require_choice("scale", scale, ("link", "difference", "ratio"))
    if scale != "link":
        estimates = estimates.on_scale(LOG if scale == "ratio" else IDENTITY)
    families = _pairs(labels, control)
    sizes, pairs = [own.shape[1] for own in families], np.hstack(families)
    if max(sizes) == 1 or not estimates.model.has("wald"):
        adjust = "none"
    elif control is not None and adjust == "tukey":
        adjust = "sidak"  # the studentized range describes all pairs, not those with one level
    differences, errors, dfs = [], [], []
    notes: dict[str, None] = {}
    size = max(1, 1_000_000 // (1 + estimates.gradients.shape[1]))  # so that few gradients are held
    for start in range(0, sum(sizes), size):
        some = estimates.differences(*pairs[:, start : start + size])
        differences.append(some.estimate)
        errors.append(some.std_error)
        dfs.append(some.df)
        notes |= dict.fromkeys(some.notes("comparison"))
    warn(*notes)
    return Pairs(
        _model=estimates.model,
        _labels=labels,
        _link=estimates.link,
        _differences=np.concatenate(differences),
        _errors=np.concatenate(errors),
        _df=np.hstack(dfs) if np.ndim(dfs[0]) else dfs[0],
        _pairs=pairs,
        _sizes=sizes,
        _facts=facts,
        adjust=adjust,
        notes=(*notes, *estimates.model.caveats),
    )


def _pairs(labels: MeanLabels, control: Label | Sequence[Label] | None) -> list[Ints]:
    """Return the pairs of each group and class, as (2, pairs) places among the means."""
    sizes, starts = labels.sizes, np.cumsum([0, *labels.sizes[:-1]])
    if max(sizes) < 2:
        raise BetahatError(
            "There is only one mean to compare. Name a factor, or give a number several values "
            "with at=."
        )
    if control is None:
        if (count := sum(n * (n - 1) // 2 for n in sizes)) > limits.PAIRS:
            raise LimitError(
                f"That makes {count:,} pairs, past the limit of {limits.PAIRS:,}. Give a control, "
                "or choose levels with at=."
            )
        pairs = [np.array(np.triu_indices(size, 1)) for size in sizes]
    else:
        marks = np.split(_is_control(labels.factors, control), starts[1:])
        pairs = [np.array(np.meshgrid(*map(np.flatnonzero, (~x, x)))).reshape(2, -1) for x in marks]
        if not any(own.size for own in pairs):
            raise BetahatError(
                f"No group has both the control {control!r} and another mean. Choose another."
            )
    return [start + own for start, own in zip(starts, pairs, strict=True)]


def _is_control(factors: Mapping[str, list[Label]], control: Label | Sequence[Label]) -> Bools:
    """Mark the means at the levels that a user named, or refuse."""
    wanted: list[Any] = list(control) if isinstance(control, list | tuple) else [control]
    if len(wanted) != len(factors):
        raise BetahatError(f"control needs one level for each of {listing(factors)}.")
    marks = []
    for label, column in zip(wanted, factors.values(), strict=True):
        levels = list(dict.fromkeys(column))
        level = levels[find_label(label, levels, "control")]
        marks.append([each == level for each in column])
    return np.asarray(np.all(marks, axis=0))


def geometric(
    model: LinearModel, columns: Mapping[str, Any], exponentiate: bool
) -> Mapping[str, Any]:
    """Undo the log of a response in a table if asked to, refusing where there is none."""
    require_flag("exponentiate", exponentiate)
    if not exponentiate:
        return columns
    response = model.design.response.expr
    is_logged = isinstance(response, Call) and response.function == "log" and len(response.args) < 2
    if not is_logged or model.link is not IDENTITY:
        scale = f"These are on the scale of {response.text}"
        if model.link is not IDENTITY:
            scale += ", with the link undone already"
        raise BetahatError(
            "exponentiate is for a response written as log(y), under the identity link. "
            f"{scale}, so leave it out."
        )
    return exponentiated(columns)


def _adjusted_p(statistic: Floats, df: Floats, method: str) -> Floats:
    """Adjust one family's two-sided p-values. NaN statistics are no part of the family."""
    tested = ~np.isnan(statistic)
    size, p = int(tested.sum()), two_sided_p(statistic[tested], df[tested])
    if size < 2 or method == "none":
        pass
    elif method == "tukey":
        ranges = np.sqrt(2) * np.abs(statistic[tested])
        distinct, places = np.unique(df[tested], return_inverse=True)
        for place, own in rows_by_code(places):
            p[own] = range_tail(ranges[own], _n_means(size), distinct[place])
    elif method == "sidak":
        p = -np.expm1(special.xlog1py(size, -p))
    elif method == "bonferroni":
        p = size * p
    else:
        order = np.argsort(p)
        p[order] = np.maximum.accumulate(p[order] * np.arange(size, 0, -1))
    adjusted = np.full(len(statistic), np.nan)
    adjusted[tested] = np.minimum(p, 1.0)
    return adjusted


def _multiples(level: float, statistic: Floats, df: Floats, method: str) -> Floats:
    """Return each `_simultaneous_multiple` of one family, which has its own df as in emmeans."""
    from scipy.interpolate import CubicSpline

    size = int(np.count_nonzero(~np.isnan(statistic)))
    exact = np.vectorize(lambda df: _simultaneous_multiple(level, df, method, size), otypes=[float])
    distinct, places = np.unique(df, return_inverse=True)
    known = distinct[np.isfinite(distinct)]
    if len(known) <= _MOST_QUANTILES or known[-1] < 1.001 * known[0]:
        return np.asarray(exact(np.round(distinct, 6))[places])
    nodes = np.geomspace(known[0], known[-1], _MOST_QUANTILES)
    return np.asarray(np.exp(CubicSpline(np.log(nodes), np.log(exact(nodes)))(np.log(df))))


@lru_cache(maxsize=64)
def _simultaneous_multiple(level: float, df: float, method: str, size: int) -> float:
    """Return how many standard errors make `size` intervals hold together at `level`.

    Holm's steps have no intervals of their own, and take Bonferroni's.
    """
    from scipy.optimize import brentq

    single = critical_value(level, df)
    if size < 2 or method == "none" or np.isnan(df):
        return single
    if method == "sidak":
        return critical_value(level ** (1 / size), df)
    bonferroni = critical_value(1 - (1 - level) / size, df)
    if method != "tukey":
        return bonferroni

    def excess(multiple: float) -> float:
        tail = range_tail(np.array([np.sqrt(2) * multiple]), _n_means(size), df)
        return float(tail[0]) - (1 - level)

    return float(brentq(excess, single / 2, 2 * bonferroni))


def _n_means(n_pairs: int) -> float:
    return float(1 + np.sqrt(1 + 8 * n_pairs)) / 2


def range_tail(ranges: Floats, n_means: float, df: float) -> Floats:
    """Return the probability that the studentized range exceeds each of `ranges`.

    SciPy's takes milliseconds for each value, and being 1 − cdf has no digits in the far tail.
    """
    log_tail = _normal_range(n_means)
    ranges = np.minimum(ranges, 1e150)
    if np.isinf(df):
        return np.asarray(np.exp(log_tail(np.minimum(ranges, _WIDEST_RANGE))))
    # The trapezoidal rule over the log of the estimated scale, around the integrand's peak.
    width = 1 / np.sqrt(2 * df)
    reach = 9 * width + 30 / df
    nodes = np.arange(-reach, reach, min(width / 2, 0.04))

    def log_density(log_scale: Floats) -> Floats:
        return np.asarray(df * (log_scale - np.expm1(2 * log_scale) / 2))

    def integral(value: float) -> float:
        log_scale = nodes - np.log1p(value**2 / (2 * df)) / 2
        spread = np.minimum(value * np.exp(log_scale), _WIDEST_RANGE)
        return float(np.exp(log_density(log_scale) + log_tail(spread)).sum())

    return np.asarray(np.array(list(map(integral, ranges))) / np.exp(log_density(nodes)).sum())


@lru_cache(maxsize=16)
def _normal_range(n_means: float) -> "CubicSpline":
    """Tabulate the log probability that the range of standard normal values exceeds a width."""
    from scipy.interpolate import CubicSpline

    step, widths = 0.1, np.linspace(0, _WIDEST_RANGE, 2401)
    largest = np.arange(-9, _WIDEST_RANGE / 2 + 9, step)
    log_below = special.log_ndtr(largest)
    log_density = np.log(n_means / np.sqrt(2 * np.pi)) - largest**2 / 2 + (n_means - 1) * log_below
    # Given the largest value, the chance that one other, and then any other, is a width below it.
    one = np.exp(special.log_ndtr(largest - widths[:, None]) - log_below)
    some = -np.expm1(special.xlog1py(n_means - 1, -one))
    with np.errstate(divide="ignore"):
        return CubicSpline(widths, special.logsumexp(log_density + np.log(step * some), axis=1))
