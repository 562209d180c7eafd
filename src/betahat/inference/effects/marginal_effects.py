"""Average marginal effects, with standard errors by the delta method.

An effect is a difference between two average predictions, made with one input changed in every
row: to each level of a factor, from 0 to 1, or by a small step up and down. So transforms and
interactions need no rules of their own. A ratio is such a difference between their logs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.base.display import Displayed, Summary, frame
from betahat.base.errors import BetahatError, DataError, listing, require_choice, warn
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.design import Encoding, Rows, Unseen
from betahat.design.variables import Variable
from betahat.families.links import IDENTITY
from betahat.formula import columns_of, is_steep_in
from betahat.inference.effects.average_predictions import (
    average_by,
    averaging_facts,
    column_levels,
    df_of,
    errors_text,
    estimates_and_gradients,
    n_gradients,
    names_in,
    outcome_text,
    prediction_sums,
    predictor_rows,
    with_errors_if_any,
    with_groups,
)
from betahat.inference.effects.held_factors import holding_factors, with_held
from betahat.inference.term_groups import inputs_of
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.sources import Batch, Labels
from betahat.sources.batch import Column, SparseRows, concatenate
from betahat.vcov.wald import estimates_grid, exponentiated, wald_columns

if TYPE_CHECKING:
    import polars as pl

_STEP = 1e-6
_STACKED_VALUES = 100_000  # in a block that holds several copies of a few rows
# BLAS rounds the last few rows of a block differently, so spare copies take up this many.
_SPARE_ROWS = 32


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarginalEffects(Displayed):
    """Average changes in a prediction; see `marginal_effects`."""

    formula: str
    outcome: str  # what changes, in words
    classes: tuple[Label, ...]  # for each entry, if every class has its own effects; else empty
    terms: tuple[str, ...]
    contrasts: tuple[str, ...]  # "slope", one level less or over the baseline, or "+1"
    groups: Mapping[str, tuple[Label, ...]]  # each entry's level in each column of `by`
    scale: str
    estimate: Floats
    std_error: Floats
    test_df: float
    errors: str
    notes: tuple[str, ...]
    _model: LinearModel
    _gradients: Floats

    @cached_property
    def vcov(self) -> Floats:
        """The covariance matrix of `estimate`."""
        gradients, lost = self._gradients, np.isnan(self.std_error)
        vcov: Floats = gradients @ (self._model.wald.compact @ gradients.T)
        vcov[lost] = vcov[:, lost] = np.nan
        return vcov

    def tidy(self, level: float = 0.95) -> "pl.DataFrame":
        """Return a row for each effect, with intervals at `level`.

        A ratio's test and interval are made on the log scale.
        """
        return frame(self._columns(level))

    def summary(self) -> Summary:
        """Describe the effects as `print` shows them."""
        grid = estimates_grid(self._columns(0.95), self.test_df)
        facts = [
            ("Ratio of" if self.scale == "ratio" else "Change in", self.outcome),
            *averaging_facts(self._model),
            ("Std. errors", "delta method, " * self._model.has("wald") + self.errors),
        ]
        return Summary(f"Average marginal effects: {self.formula}", facts, [grid], (), self.notes)

    @np.errstate(divide="ignore", invalid="ignore")
    def _columns(self, level: float) -> dict[str, Any]:
        estimate, error = self.estimate, self.std_error
        if self.scale == "ratio":
            logs = wald_columns(np.log(estimate), error / estimate, self.test_df, level)
            tests = exponentiated(logs) | {"estimate": estimate, "std_error": error}
        else:
            tests = wald_columns(estimate, error, self.test_df, level)
        names = {"term": list(self.terms), "contrast": list(self.contrasts)}
        classes = {"class": list(self.classes)} if self.classes else {}
        return with_groups(self.groups, classes | names | with_errors_if_any(self._model, tests))


class _Change(NamedTuple):
    """One column to change: a number by a step, or anything to each of `levels`."""

    term: str
    column: str
    inputs: tuple[str, ...]  # the columns of the data that it stands for
    levels: tuple[Label, ...] = ()
    place: int | None = None  # within a 2-D array
    spread: float = 1.0
    least: float = np.inf  # a step is in proportion to the value's size, or to this if larger

    def contrasts(self, scale: str) -> list[str]:
        if not self.levels:
            return ["+1" if scale == "ratio" else "slope"]
        base, sign = label_text(self.levels[0]), "/" if scale == "ratio" else "-"
        return [f"{label_text(level)} {sign} {base}" for level in self.levels[1:]]


@checks_keywords
def marginal_effects(
    fit: Fit,
    data: object,
    *,
    by: str | Sequence[str] | None = None,
    scale: str = "difference",
    unseen: Unseen = "error",
) -> MarginalEffects:
    """Average, over some rows, how much each variable changes the prediction.

    A number's effect is the slope, through every transform and interaction that it enters. A
    factor's is the change from its baseline to each level, and that of a number which takes only 0
    and 1 is the change from 0 to 1. Effects are changes in the mean, which for classes is a
    probability. Counts, trials and sampling weights weight the average.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients. Its covariance gives the standard errors; a penalised fit
        has none.
    data : frame, dict, path or source
        Rows with the predictors: those it was fitted on, a subgroup such as the treated, or others.
    by : str or list of str, optional
        Columns of `data`, within each of whose groups to average.
    scale : {"difference", "ratio"}
        "ratio" divides one average prediction by the other, which for a probability is a risk
        ratio. A number's is for one unit more in every row.
    unseen : {"error", "missing"}
        "missing" leaves out the rows that have a level which the model was not fitted on.

    Returns
    -------
    MarginalEffects

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance + student", "example:default")
    >>> bh.marginal_effects(fit, "example:default").estimate[1].round(3).item()
    -0.015
    """
    model = linear_model_of(fit, "marginal_effects", absorbed=True)
    within = names_in("by", by)
    require_choice("scale", scale, ("difference", "ratio"))
    if model.link is not IDENTITY or scale == "ratio":  # otherwise, fixed effects cancel
        kind = "on the ratio scale" if model.link is IDENTITY else f"under a {model.link.name} link"
        model.design.require_no_effects(f"marginal_effects {kind}")
    with predictor_rows(model, data, within, unseen) as rows:
        design, held, changes = _plan(rows)
        changes = [own for own in changes if design.keys.keys().isdisjoint(own.inputs)]
        if not changes:
            raise BetahatError("The model has no variables, so no effects. Add a term.")
        total = partial(_changes, model, design, held, changes, scale)
        groups, averages = average_by(model, rows, within, total)
    # From (groups, effects, after and before, classes, ...) to entries in order of class.
    sides = averages.transpose(2, 3, 0, 1, 4).reshape(2, -1, averages.shape[-1])
    estimate, gradients = _compared(model, sides, scale)
    n_families = len(groups) * (len(model.mean_labels) or 1)
    contrasts = [text for change in changes for text in change.contrasts(scale)]
    owners = [change for change in changes for _ in change.contrasts(scale)] * n_families
    infinite = _separated_inputs(model)
    separated = np.array([not infinite.isdisjoint(own.inputs) for own in owners])
    std_error, is_untestable = np.full(len(owners), np.nan), np.zeros(len(owners), bool)
    if model.has("wald"):
        std_error = np.where(separated, np.nan, np.sqrt(model.covariance.variances(gradients)))
        is_untestable = model.covariance.is_untestable(gradients)
    terms, notes = np.array([own.term for own in owners], object), []
    if lost := dict.fromkeys(terms[np.isnan(estimate) & ~separated]):
        notes.append(
            f"No estimate for some effects of {listing(lost)}: the data cannot tell them from "
            "other terms or lacks a combination of levels, or the link or the scale has no "
            "value there. Drop terms or merge levels."
        )
    if separated.any():
        # The mean is a step there: flat at every row, and infinitely steep between two.
        estimate[separated & [not own.levels for own in owners]] = np.nan
        names = listing(dict.fromkeys(terms[separated]))
        notes.append(
            f"Separation leaves the effects of {names} without standard errors, and a number "
            "among them without a slope. Drop terms, or for logit use firth=True."
        )
    if untestable := dict.fromkeys(terms[is_untestable]):
        notes.append(
            f"No standard error for some effects of {listing(untestable)}: they rest on only one "
            "or two clusters. Testing them takes more clusters."
        )
    warn(*notes)
    labels = [group for group in groups for _ in contrasts] * (len(model.mean_labels) or 1)
    return MarginalEffects(
        formula=model.formula,
        outcome=outcome_text(model),
        classes=tuple(k for k in model.mean_labels for _ in range(len(groups) * len(contrasts))),
        terms=tuple(terms),
        contrasts=tuple(contrasts) * n_families,
        groups=dict(zip(within, zip(*labels, strict=True), strict=True)),
        scale=scale,
        estimate=estimate,
        std_error=std_error,
        test_df=df_of(model),
        errors=errors_text(model),
        notes=(*notes, *model.caveats),
        _model=model,
        _gradients=gradients,
    )


@np.errstate(divide="ignore", invalid="ignore")
def _compared(model: LinearModel, sides: Floats, scale: str) -> tuple[Floats, Floats]:
    """Return the difference or ratio of averages after and before a change, and its gradient."""
    if scale == "difference":
        return estimates_and_gradients(model, sides[0] - sides[1])
    means, gradients = estimates_and_gradients(model, sides)
    after, before = np.where(means < 0, np.nan, means)[..., None]
    ratios = after / before
    return ratios[:, 0], (gradients[0] - ratios * gradients[1]) / before


def _separated_inputs(model: LinearModel) -> set[str]:
    infinite = ~np.isfinite(model.coef) & ~model.aliased
    terms = model.design.layout.terms if infinite.any() else ()
    items = (item for item in terms if infinite[model.places(item.columns)].any())
    return {name for item in items for name in inputs_of(model.design, item)}


def _plan(rows: Rows) -> tuple[Encoding, dict[str, Variable], list[_Change]]:
    """Return the design and columns that `holding_factors` gives, and the changes to make."""
    design = rows.design
    inputs = [columns_of(variable.expr) for variable in design.variables]
    binary = _binary_columns(rows)
    discrete = {name for name in design.inputs if design.fields[name].kind in ("text", "boolean")}
    discrete |= {name for name, marks in binary.items() if marks.all()}
    # Levels that several variables read, or that become a number, are changed at their source.
    shared = {
        name
        for variable, names in zip(design.variables, inputs, strict=True)
        for name in names
        if name in discrete
        and (variable.levels is None or sum(name in other for other in inputs) > 1)
    }
    factors = [
        variable
        for variable, names in zip(design.variables, inputs, strict=True)
        if variable.levels and shared.isdisjoint(names)
    ]
    holding, held = holding_factors(design, factors)
    sloped = {name for v in holding.variables if v.levels is None for name in columns_of(v.expr)}

    exprs = [*(variable.expr for variable in design.variables), *design.offsets]
    steep = {name for expr in exprs for name in columns_of(expr) if is_steep_in(expr, name)}

    def at_source(name: str) -> list[_Change]:
        if design.fields[name].kind in ("text", "boolean"):
            return [_Change(name, name, (name,), column_levels(rows, name))]
        return _number_changes(design, name, binary.get(name), name in steep)

    changes: dict[str, list[_Change]] = {}
    for variable in holding.variables:
        for name in (name for name in columns_of(variable.expr) if name not in changes):
            if name in held:
                own = held[name]
                names = columns_of(own.expr)
                changes |= {source: at_source(source) for source in names if source in shared}
                # In x * (x > 5), the condition gets no effect of its own beside x's slope.
                if own.levels is None:  # such as round(x), whose slope is for one unit of itself
                    changes[name] = [_Change(own.expr.text, name, names)]
                elif own in factors or (sloped.isdisjoint(names) and not shared.issuperset(names)):
                    changes[name] = [_Change(own.expr.text, name, names, own.levels or ())]
            elif name in shared or variable.levels is None:
                changes[name] = at_source(name)
    return holding, held, [c for own in changes.values() for c in own if len(c.levels) != 1]


def _binary_columns(rows: Rows) -> dict[str, Bools]:
    """For the numbers whose range spans 0 and 1, mark each column that takes no other value."""
    design = rows.design
    names = []
    for name in design.inputs:
        field = design.fields[name]
        if field.kind == "number" and name in design.ranges:
            low, high = design.ranges[name]
            if (low, high) == (0, 1) or (field.width and low <= 0 and high >= 1):
                names.append(name)

    def count_others(batch: Batch) -> tuple[Floats, ...]:
        columns = (np.asarray(batch.columns[name]).reshape(len(batch), -1) for name in names)
        return tuple(
            ((column > 0) & (column != 1) | (column < 0)).sum(axis=0) for column in columns
        )

    others = rows.reduce_batches(count_others) if names else ()
    return {name: count == 0 for name, count in zip(names, others, strict=True)}


def _number_changes(
    design: Encoding, name: str, binary: Bools | None, is_steep: bool
) -> list[_Change]:
    low, high = design.ranges[name]
    spread = (high - low) or abs(high) or 1.0
    least = np.inf
    if is_steep:  # a step must shrink with the value
        least = 0.0 if low > 0 else min(spread, 1.0)
    whole = _Change(name, name, (name,), spread=spread, least=least)
    changes = [whole]
    if width := design.fields[name].width:
        changes = [whole._replace(term=f"{name}[{k + 1}]", place=k) for k in range(width)]
    if binary is not None:
        for place in np.flatnonzero(binary):
            changes[place] = changes[place]._replace(levels=(0, 1))
    return changes


class _Scenario(NamedTuple):
    """Some rows with one input changed."""

    design: Encoding  # that encodes them
    changed: Mapping[str, Column]
    weights: Floats
    stepped: str = ""  # the column, if it took a small step


def _changes(
    model: LinearModel,
    design: Encoding,
    held: dict[str, Variable],
    changes: list[_Change],
    scale: str,
    batch: Batch,
    weights: Floats,
) -> Floats:
    """Sum predictions after and before each change, as (effects, 2, means, 1 + parameters)."""
    batch, is_ratio = with_held(batch, held, design.state), scale == "ratio"
    columns, unchanged = batch.columns, _Scenario(design, {}, weights)
    steps = {name: own for name, own in held.items() if own.levels in (None, (False, True))}

    def scenarios(change: _Change) -> Iterator[_Scenario]:
        name = change.column
        if change.levels:
            # A change of level at the source must reach the conditions that read it.
            through = design if name in held else model.design
            for level in change.levels:
                yield _Scenario(
                    through, {name: _filled(columns[name], change.place, level)}, weights
                )
        elif is_ratio:
            # A whole unit may cross a condition or a step, so those are not held still.
            raised = np.array(columns[name], np.float64)
            raised[np.s_[:] if change.place is None else np.s_[:, change.place]] += 1
            moved = with_held(Batch({**columns, name: raised}, batch.rows), steps, design.state)
            yield _Scenario(design, {**moved.columns, name: raised}, weights)
        else:
            below, above, distance = _stepped(change, np.asarray(columns[name], np.float64))
            per_unit = np.fmax(weights / distance, 0.0)  # a value that is missing does not move
            yield _Scenario(design, {name: below}, per_unit, name)
            yield _Scenario(design, {name: above}, per_unit, name)

    # Each scenario is compared with its change's first, or if it has no other, with `unchanged`.
    pairs, first = [], int(is_ratio)
    for size in (len(change.levels) or (1 if is_ratio else 2) for change in changes):
        pairs += [(first + k, first) for k in range(1, size)] or [(first, 0)]
        first += size
    every = chain([unchanged] if is_ratio else [], *map(scenarios, changes))
    return np.concatenate(list(_sums(model, batch, unchanged, every)))[np.array(pairs)]


def _sums(
    model: LinearModel, batch: Batch, unchanged: _Scenario, scenarios: Iterable[_Scenario]
) -> Iterator[Floats]:
    """Yield (scenarios, means, 1 + parameters), predicting a few rows under many at once."""
    most = max(1, _STACKED_VALUES // (len(batch) * model.design.values_a_row))
    if model.mean_labels or any(isinstance(x, SparseRows) for x in batch.columns.values()):
        most = 1
    n_spare = 0 if most == 1 else -(-_SPARE_ROWS // len(batch))

    def predict(stack: list[_Scenario]) -> Floats:
        copies = [Batch({**batch.columns, **own.changed}, batch.rows) for own in stack]
        block = stack[0].design.encode(concatenate(copies), response=False)
        weights = stack[0].weights if len(stack) == 1 else np.array([own.weights for own in stack])
        return prediction_sums(model, block, weights).reshape(
            len(stack), -1, 1 + n_gradients(model)
        )

    def is_refused(scenario: _Scenario) -> bool:
        with suppress(DataError):
            predict([scenario])
            return False
        return True

    for _, alike in groupby(scenarios, lambda scenario: scenario.design):
        while stack := list(islice(alike, most)):
            try:
                yield predict(stack + stack[-1:] * n_spare)[: len(stack)]
            except DataError as error:
                predict([unchanged])  # the rows themselves may be at fault, not a change
                culprit = next(own for own in stack if is_refused(own))
                if not culprit.stepped:
                    raise
                raise DataError(
                    f"{culprit.stepped!r} has no slope at the edge of a function's domain, as with "
                    "sqrt(0). Shift it inside the function, or use log1p()."
                ) from error


def _filled(column: Column, place: int | None, level: Label) -> Column:
    """Return a column, or one place of a 2-D array, with the same value in every row."""
    if isinstance(column, Labels):
        return Labels(np.zeros(len(column), np.intp), [level])
    filled = np.array(column)  # a sparse matrix is written out
    filled[np.s_[:] if place is None else np.s_[:, place]] = level
    return filled


def _stepped(change: _Change, column: Floats) -> tuple[Floats, Floats, Floats]:
    """Return a column a step lower and a step higher, and the distance after rounding."""
    own = np.s_[:] if change.place is None else np.s_[:, change.place]
    sizes = np.abs(column[own])
    steps = _STEP * np.minimum(np.maximum(sizes, change.least), change.spread)
    steps = np.maximum(steps, 4 * np.spacing(sizes))
    below, above = column.copy(), column.copy()
    below[own] -= steps
    above[own] += steps
    return below, above, above[own] - below[own]
