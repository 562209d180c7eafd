"""Coefficients in words and in the data's units."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import number, p_text
from betahat.base.errors import counted
from betahat.base.levels import label_text
from betahat.families.links import IDENTITY, LOG
from betahat.inference.anova.anova import anova
from betahat.plot.outcomes import baseline, has_cutpoints, outcome_name
from betahat.reports.effect_sizes import Effect, Increment, by_level, effects_of
from betahat.reports.explanations import (
    RATIOS,
    has_own_effects,
)
from betahat.reports.few_rows import FEW_ROWS, TOO_FEW_TO_RANK, TrainingRows, caution
from betahat.reports.names import shown_levels
from betahat.reports.units import amount, logarithm
from betahat.results.fit import as_fit
from betahat.results.linear_model import LinearModel
from betahat.results.model import has_classes
from betahat.results.nested_fits import tests_by_deviance
from betahat.results.summaries import marks_gaps_in
from betahat.results.wald_tests import wald_shares

_MOST_COLUMNS = 8  # of one term, so that a large factor does not crowd out the rest
_RARE_BASELINE = 0.2  # as a share of the average level's rows
NOT_ALONE = (
    "No one coefficient gives the difference that goes with this, as it depends on the values "
    "compared. Read it from the fitted curves or the average changes."
)
UNTESTED = "It has no standard error or test, so its estimate is left to the table."
EMPTY = (
    "Its 95% interval (Anderson-Rubin) is empty: no one effect suits all the instruments, so some "
    "may be invalid. Its estimate is in the table, and should not be relied on."
)
NO_DIFFERENCE = "The data is also consistent with no difference."
GAP = (
    "That interval (Anderson-Rubin) has a gap in the middle: the data rules out no difference, but "
    "leaves the direction open."
)
TIED = (
    "It is constant, or moves in step with other terms, so the data cannot tell its own effect "
    "from theirs."
)


class PlottedEstimate(NamedTuple):
    """What a sentence says, for a plot."""

    label: str
    values: Floats  # the estimate and its bounds, on the sentence's scale
    is_ratio: bool
    scale: str


class Meaning(NamedTuple):
    """A sentence about one term or coefficient."""

    name: str
    words: str
    estimate: PlottedEstimate | None = None


def meanings(model: LinearModel, training: TrainingRows | None = None) -> Iterator[Meaning]:
    """Describe each predictor's effect, the largest first."""
    if not has_own_effects(model):
        return
    table = model.tidy_columns()
    by_refits = cache(lambda: _tests_by_refits(model, training))
    for effect in effects_of(model, training.sample if training else None):
        if model.basis.aliased[effect.columns].all():
            yield Meaning(effect.name, "No estimate: it is constant, or repeats earlier terms.")
        elif effect.is_aliased.all():
            yield Meaning(effect.name, TIED)
        elif effect.is_aliased.any():
            yield Meaning(
                effect.name, "Part of it repeats other terms, so it cannot be read alone."
            )
        elif not model.has("wald") and not model.centred[:, effect.columns].any():
            continue  # a penalty left it out
        elif effect.factor and (len(effect.columns) > 1 or not effect.increments):
            yield from _of_factor(model, table, effect, training, by_refits)
        elif effect.increments:
            yield from _each_column(model, table, effect, training)
        else:
            yield Meaning(effect.name, NOT_ALONE)


def _each_column(
    model: LinearModel, table: dict[str, Any], effect: Effect, training: TrainingRows | None
) -> Iterator[Meaning]:
    columns, increments, factor = effect.columns, effect.increments or [], effect.factor
    order, behind = [0], [(np.inf, "")] * len(columns)
    if factor and (levels := factor.levels):
        order = [levels.index(level) - 1 for level in shown_levels(factor) if level != levels[0]]
        if training:
            counts = training.level_counts(factor)
            which = [f"at {label_text(level)}" for level in levels]
            if column := marks_gaps_in(factor):
                which = [f"where {column} is known", f"where {column} is missing"]
            first, *others = zip(counts.tolist(), which, strict=True)
            behind = [min(first, other) for other in others]
    elif training:
        behind = [(training.rows_behind(columns[0]), "where it is not at its usual value")]
    for k in order:
        n_rows, increment = behind[k][0], increments[k]
        if n_rows < FEW_ROWS:
            increment = increment._replace(label=f"{increment.label} ({counted(n_rows, 'row')})")
        for place, outcome in zip(model.places([columns[k]]), _outcomes(model), strict=True):
            said = _of_coefficient(model, table, place, increment, outcome)
            yield said._replace(words=said.words + caution(*behind[k])) if said.estimate else said


def _of_factor(
    model: LinearModel,
    table: dict[str, Any],
    effect: Effect,
    training: TrainingRows | None,
    by_refits: Callable[[], dict[str, float]],
) -> Iterator[Meaning]:
    """Test a factor as a whole and give its extreme levels; then each level, if there are few."""
    assert effect.factor is not None
    places, n_levels = model.places(effect.columns), len(effect.factor.levels or ())
    counts = training.level_counts(effect.factor) if training else None
    p_value = np.nan
    is_estimated = model.has("wald") and np.isfinite(model.coef[places]).all()
    if is_estimated and model.covariance.has_levels_apart and len(places) < n_levels:
        p_value = model.covariance.joint_test(places)[1]
    elif is_estimated:
        contrasts = model.contrasts[places.reshape(len(model.centred), -1)]
        if len(effect.columns) == n_levels:
            contrasts = np.diff(contrasts, axis=1)
        contrasts = np.vstack(list(contrasts))
        shares = wald_shares(model, contrasts)
        p_value = model.wald.for_test(contrasts).test(shares.sum(), len(shares))[1]
    elif model.has("wald") and len(effect.columns) < n_levels:
        p_value = by_refits().get(effect.name, np.nan)
    # Against a rare baseline every comparison is imprecise, however much the other levels differ.
    is_imprecise = counts is not None and counts[0] < _RARE_BASELINE * counts.mean()
    if p_value < 0.05 and not (table["p_value"][places] < 0.05).any():
        is_imprecise = True
    each_level = (
        bool(effect.increments) and len(effect.columns) <= _MOST_COLUMNS and not is_imprecise
    )
    joint = f"It has {n_levels:,} levels."
    if not np.isnan(p_value):
        how_much = "more than" if p_value < 0.05 else "no more than"
        joint = (
            f"Taken together, its {n_levels:,} levels differ by {how_much} chance could explain "
            f"(joint test: p {p_text(p_value)})."
        )
    for equation in range(len(model.centred)):
        extremes = _extremes(model, effect, equation, counts)
        words = extremes.words if equation else f"{joint} {extremes.words}"
        yield Meaning(effect.name, words, None if each_level else extremes.estimate)
    if each_level:
        yield from _each_column(model, table, effect, training)


def _tests_by_refits(model: LinearModel, training: TrainingRows | None) -> dict[str, float]:
    """Return each term's p-value from likelihood ratios, which separation does not spoil."""
    if training is None or not tests_by_deviance(model):
        return {}
    table = anova(as_fit(model), kind="II", data=training.rows.table)
    return dict(zip(table["term"], table["p_value"], strict=True))


def _extremes(model: LinearModel, effect: Effect, equation: int, counts: Floats | None) -> Meaning:
    """Compare a factor's highest level with its lowest. No interval is valid for such a choice."""
    assert effect.factor is not None
    levels = [label_text(level) for level in effect.factor.levels or ()]
    places = model.places(effect.columns).reshape(len(model.centred), -1)[equation]
    coef = by_level(effect.factor, model.coef[places])
    # Levels that separation sends to the same infinity still differ by a finite amount.
    order = np.lexsort((by_level(effect.factor, model.centred[equation, effect.columns]), coef))
    order = order[~np.isnan(coef[order])]
    if not len(order):  # under sum contrasts, one level without an estimate leaves none with one
        return Meaning(effect.name, "The gaps between its levels have no finite estimate.")
    order = order if model.link.is_increasing else order[::-1]
    # A level of a few rows is an extreme by chance, and would seem to be what the joint test found.
    among, common = "The", order if counts is None else order[counts[order] >= TOO_FEW_TO_RANK]
    least, most = low, high = order[[0, -1]]
    if len(common) > 1 and (common[[0, -1]] != order[[0, -1]]).any():
        among, (low, high) = f"Of those with {TOO_FEW_TO_RANK} rows or more, the", common[[0, -1]]
    if low == high:
        return Meaning(effect.name, "No level stands apart from the others.")

    def sized(k: int) -> str:
        return levels[k] + ("" if counts is None else f" ({counted(counts[k], 'row')})")

    outcome, label = _outcomes(model)[equation], f"{effect.name}: {levels[high]} vs {levels[low]}"
    words = f"{among} highest level is {sized(high)} and the lowest is {sized(low)}"
    passed_over = "".join(
        f" {sized(k)} is {way} still, as a plot will show, but has too few rows to rank."
        for k, named, way in [(most, high, "higher"), (least, low, "lower")]
        if k != named
    )
    if not np.isfinite(coef[[high, low]]).all():
        gap = f"the gap in {outcome} has no finite estimate"
        return Meaning(effect.name, f"{words}; {gap}.{passed_over}")
    phrase = _phrase(model, np.array([coef[high] - coef[low], np.nan, np.nan]), outcome)
    words += f": the first, compared with the second, goes with {phrase.words}."
    if counts is not None:
        rarer = min(high, low, key=counts.__getitem__)
        words += caution(counts[rarer], f"at {levels[rarer]}")
    return Meaning(effect.name, words + passed_over, _estimate(model, places[0], label, phrase))


def _outcomes(model: LinearModel) -> list[str]:
    """Name what each equation describes."""
    name = model.design.response.expr.text
    if model.equation_labels:
        against = label_text(baseline(model))
        return [
            f"{name} = {label_text(label)} rather than {against}" for label in model.equation_labels
        ]
    if has_cutpoints(model) or not _models_probability(model):
        return [name]
    if model.design.roles.trials or not has_classes(model):
        return [f"a success in {name}"]
    return [f"{name} = {label_text(model.classes[model.event])}"]


def _models_probability(model: LinearModel) -> bool:
    """Whether the model's mean is a probability, even where the response holds shares."""
    return bool(model.mean_labels) or (model.has("family") and model.family.means == (0, 1))


def _of_coefficient(
    model: LinearModel, table: dict[str, Any], place: int, increment: Increment, outcome: str
) -> Meaning:
    name = table["term"][place]
    if not np.isfinite(model.coef[place]):
        return Meaning(
            name,
            f"It helps to predict {outcome} perfectly in some rows (separation), so the data gives "
            "no finite estimate of its size.",
        )
    ends = [table[k][place] if k in table else np.nan for k in ("conf_low", "conf_high")]
    values = np.append(
        model.coef[place] * increment.size, np.sort(np.multiply(ends, increment.size))
    )
    phrase = _phrase(model, values, outcome)
    estimate = _estimate(model, place, increment.label, phrase)
    if not model.has("wald"):
        return Meaning(name, f"{increment.words} goes with {phrase.words}.", estimate)
    if np.isnan(ends).any():
        if model.design.instruments and not np.isnan(table["p_value"][place]):
            return Meaning(name, EMPTY)
        return Meaning(name, UNTESTED, estimate)
    unclear = ""
    if values[1] <= 0 <= values[2]:
        has_gap = model.design.instruments and table["p_value"][place] < 0.05
        unclear = f" {GAP if has_gap else NO_DIFFERENCE}"
    low, high = phrase.figures[1:]
    words = f"{increment.words} goes with {phrase.words} (95% interval {low} to {high}).{unclear}"
    return Meaning(name, words, estimate)


class _Phrase(NamedTuple):
    """An estimate and its bounds, and the words that go around the estimate."""

    values: Floats
    after: str
    before: str = ""  # a ratio has none

    @property
    def figures(self) -> list[str]:
        return _signed(self.values) if self.before else _ratios(self.values)

    @property
    def words(self) -> str:
        return f"{self.before}{self.figures[0]} {self.after}"


def _estimate(model: LinearModel, place: int, label: str, phrase: _Phrase) -> PlottedEstimate:
    is_ratio = not phrase.before
    unit = phrase.after.replace("percentage points in", "in percentage points of", 1)
    scale = phrase.after if is_ratio else f"difference {unit}"
    if model.equation_labels:
        label += f" → {label_text(model.equation_labels[place // model.design.width])}"
        scale = f"times the odds against {label_text(baseline(model))}"
    return PlottedEstimate(label, phrase.values, is_ratio, scale[0].upper() + scale[1:])


@np.errstate(over="ignore")
def _phrase(model: LinearModel, values: Floats, outcome: str) -> _Phrase:
    response, link, difference = model.design.response, model.link, "a difference of "
    if model.ratio:
        quantity = RATIOS[model.ratio][0] if model.ratio in RATIOS else "mean"
        if has_cutpoints(model):
            quantity += " a higher rather than a lower"
        return _Phrase(np.exp(values), f"times the {quantity} {outcome}{_per_exposure(model)}")
    if link is not IDENTITY:
        way = "higher" if (values[0] > 0) == link.is_increasing else "lower"
        direction = (
            f"a {way} {'probability' if _models_probability(model) else 'mean'} of {outcome}"
        )
        direction = f"{way} classes of {outcome}" if has_cutpoints(model) else direction
        return _Phrase(values, f"on the {link.name} scale", f"{direction}: {difference}")
    if _models_probability(model):
        points = f"percentage points in the probability of {outcome}"
        return _Phrase(100 * values, points, difference)
    if logged := logarithm(response.expr):
        centre = f"{model.tau:g} quantile of" if model.tau else "typical (geometric mean)"
        return _Phrase(logged[1] ** values, f"times the {centre} {logged[0]}")
    if response.levels:
        share = outcome_name(model).removeprefix("Share")
        return _Phrase(100 * values, f"percentage points in the share{share}", difference)
    quantile = f"the {model.tau:g} quantile of " if model.tau else ""
    return _Phrase(values, f"in {quantile}{outcome}", difference)


def _per_exposure(model: LinearModel) -> str:
    """Name the exposure that a mean is proportional to, if the only offset is its natural log."""
    logs = [logarithm(expr) for expr in model.design.offsets]
    if model.link is LOG and len(logs) == 1 and logs[0] and logs[0][1] == math.e:
        return f" per unit of {logs[0][0]}"
    return ""


def _signed(values: Floats) -> list[str]:
    return [("−" if x < 0 else "+") + amount(abs(x)).removeprefix("+") for x in values]


def _ratios(values: Any) -> list[str]:
    """Write ratios with enough digits to tell them from 1."""
    gap = np.nanmax(np.abs(values - 1))
    digits = min(9, 2 - math.floor(math.log10(gap))) if 0 < gap < 0.1 else 3
    return [number(value, digits) for value in values]
