"""Coefficients in words and in the data's units, only where one can be read on its own."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import number, p_text
from betahat.base.errors import counted
from betahat.base.levels import label_text
from betahat.design import Rows
from betahat.design.variables import Variable
from betahat.families.links import IDENTITY, LOG
from betahat.inference.anova.anova import anova
from betahat.plot.outcomes import baseline, has_cutpoints, outcome_name
from betahat.plot.sampling import Sample
from betahat.reports.explanations import RATIOS, has_own_effects
from betahat.reports.steps import Step, Subject, by_level, subjects_of
from betahat.reports.units import amount, logarithm
from betahat.results.fit import as_fit
from betahat.results.linear_model import LinearModel
from betahat.results.model import has_classes
from betahat.results.wald_tests import wald_shares

_MOST_COLUMNS = 8  # of one term, so that a large factor does not crowd out the rest
_RARE_BASELINE = 0.2  # as a share of the average level's rows
_FEW_ROWS = 10
NOT_ALONE = (
    "No one coefficient gives the difference that goes with this, as it depends on the values "
    "compared. Read it from the fitted curves or the average changes."
)
UNTESTED = "It has no standard error or test, so its estimate is left to the table."
TIED = (
    "It is constant, or moves in step with other terms, so the data cannot tell its own effect "
    "from theirs."
)


class Estimate(NamedTuple):
    """What a sentence says, for a plot."""

    label: str
    values: Floats  # the estimate and its bounds, as they are said
    is_ratio: bool
    scale: str


class Meaning(NamedTuple):
    """A sentence on what a fit says of something."""

    name: str
    words: str
    estimate: Estimate | None = None


class Training(NamedTuple):
    """The rows that a model was fitted on."""

    rows: Rows
    sample: Sample


def meanings(model: LinearModel, training: Training | None = None) -> Iterator[Meaning]:
    """Say what the fit says of each predictor, the strongest first."""
    if not has_own_effects(model):
        return
    table = model.tidy_columns()
    by_refits = cache(lambda: _tests_by_refits(model, training))
    for subject in subjects_of(model, training.sample if training else None):
        if model.basis.aliased[subject.columns].all():
            yield Meaning(subject.name, "No estimate: it is constant, or repeats earlier terms.")
        elif subject.is_tied.all():
            yield Meaning(subject.name, TIED)
        elif subject.is_tied.any():
            yield Meaning(
                subject.name, "Part of it repeats other terms, so it cannot be read alone."
            )
        elif not model.has("wald") and not model.centred[:, subject.columns].any():
            continue  # a penalty left it out
        elif subject.factor and (len(subject.columns) > 1 or not subject.steps):
            yield from _of_factor(model, table, subject, training, by_refits)
        elif subject.steps:
            yield from _each_column(model, table, subject)
        else:
            yield Meaning(subject.name, NOT_ALONE)


def _each_column(model: LinearModel, table: dict[str, Any], subject: Subject) -> Iterator[Meaning]:
    for column, step in zip(subject.columns, subject.steps or (), strict=True):
        for place, outcome in zip(model.places([column]), _outcomes(model), strict=True):
            yield _of_coefficient(model, table, place, step, outcome)


def _of_factor(
    model: LinearModel,
    table: dict[str, Any],
    subject: Subject,
    training: Training | None,
    by_refits: Callable[[], dict[str, float]],
) -> Iterator[Meaning]:
    """Test a factor as a whole and give its extremes; then its levels, if few and telling."""
    assert subject.factor is not None
    places, n_levels = model.places(subject.columns), len(subject.factor.levels or ())
    counts = _level_counts(subject.factor, training.rows) if training else None
    p_value = np.nan
    is_estimated = model.has("wald") and np.isfinite(model.coef[places]).all()
    if is_estimated and model.covariance.has_levels_apart and len(places) < n_levels:
        p_value = model.covariance.joint_test(places)[1]
    elif is_estimated:
        contrasts = model.contrasts[places.reshape(len(model.centred), -1)]
        if len(subject.columns) == n_levels:
            contrasts = np.diff(contrasts, axis=1)
        shares = wald_shares(model, np.vstack(list(contrasts)))
        p_value = model.wald.test(shares.sum(), len(shares))[1]
    elif model.has("wald") and len(subject.columns) < n_levels:
        p_value = by_refits().get(subject.name, np.nan)
    # Against a rare baseline every comparison is vague, however much the other levels differ.
    is_vague = counts is not None and counts[0] < _RARE_BASELINE * counts.mean()
    if p_value < 0.05 and not (table["p_value"][places] < 0.05).any():
        is_vague = True
    each_level = bool(subject.steps) and len(subject.columns) <= _MOST_COLUMNS and not is_vague
    joint = f"It has {n_levels:,} levels."
    if not np.isnan(p_value):
        how_much = "more than" if p_value < 0.05 else "no more than"
        joint = (
            f"Taken together, its {n_levels:,} levels differ by {how_much} chance could explain "
            f"(joint test: p {p_text(p_value)})."
        )
    for equation in range(len(model.centred)):
        extremes = _extremes(model, subject, equation, counts)
        words = extremes.words if equation else f"{joint} {extremes.words}"
        yield Meaning(subject.name, words, None if each_level else extremes.estimate)
    if each_level:
        yield from _each_column(model, table, subject)


def _level_counts(factor: Variable, rows: Rows) -> Floats:
    state, size = rows.design.state, len(factor.levels or ())
    counts = rows.reduce(lambda b: np.bincount(factor.values(b.batch, state), b.counts, size))
    return counts.astype(np.float64)


def _tests_by_refits(model: LinearModel, training: Training | None) -> dict[str, float]:
    """Return each term's p-value from likelihood ratios, which separation does not spoil."""
    if training is None or not model.tests_by_deviance:
        return {}
    table = anova(as_fit(model), kind="II", data=training.rows.table)
    return dict(zip(table["term"], table["p_value"], strict=True))


def _extremes(
    model: LinearModel, subject: Subject, equation: int, counts: Floats | None
) -> Meaning:
    """Compare a factor's highest level with its lowest. Chosen so, they have no honest interval."""
    assert subject.factor is not None
    levels = [label_text(level) for level in subject.factor.levels or ()]
    places = model.places(subject.columns).reshape(len(model.centred), -1)[equation]
    coef = by_level(subject.factor, model.coef[places])
    # Levels that separation sends to the same infinity still differ by a finite amount.
    order = np.lexsort((by_level(subject.factor, model.centred[equation, subject.columns]), coef))
    order = order[~np.isnan(coef[order])]
    if not len(order):  # under sum contrasts, one level without an estimate leaves none with one
        return Meaning(subject.name, "The gaps between its levels have no finite estimate.")
    # A level of a few rows is an extreme by chance, and would seem to be what the joint test found.
    among, common = "The", order if counts is None else order[counts[order] >= _FEW_ROWS]
    if len(common) > 1 and (common[[0, -1]] != order[[0, -1]]).any():
        among, order = f"Of those with {_FEW_ROWS} rows or more, the", common
    low, high = order[[0, -1] if model.link.is_increasing else [-1, 0]]
    if low == high:
        return Meaning(subject.name, "No level stands apart from the others.")
    top, bottom = (
        levels[k] + ("" if counts is None else f" ({counted(counts[k], 'row')})")
        for k in (high, low)
    )
    outcome = _outcomes(model)[equation]
    words = f"{among} highest level is {top} and the lowest is {bottom}"
    if not np.isfinite(coef[[high, low]]).all():
        return Meaning(subject.name, f"{words}; the gap in {outcome} has no finite estimate.")
    effect = _effect(model, np.array([coef[high] - coef[low], np.nan, np.nan]), outcome)
    return Meaning(
        subject.name,
        f"{words}: the first, compared with the second, goes with {effect.words}.",
        _estimate(model, places[0], f"{subject.name}: highest vs lowest", effect),
    )


def _outcomes(model: LinearModel) -> list[str]:
    """Name what each equation describes."""
    name = model.design.response.expr.text
    if model.equation_labels:
        against = label_text(baseline(model))
        return [
            f"{name} = {label_text(label)} rather than {against}" for label in model.equation_labels
        ]
    if has_cutpoints(model) or not _is_of_chances(model):
        return [name]
    if model.design.roles.trials or not has_classes(model):
        return [f"a success in {name}"]
    return [f"{name} = {label_text(model.classes[model.event])}"]


def _is_of_chances(model: LinearModel) -> bool:
    """Whether the model's mean is a probability, even where the response holds shares."""
    return bool(model.mean_labels) or (model.has("family") and model.family.means == (0, 1))


def _of_coefficient(
    model: LinearModel, table: dict[str, Any], place: int, step: Step, outcome: str
) -> Meaning:
    name = table["term"][place]
    if not np.isfinite(model.coef[place]):
        return Meaning(
            name,
            f"It helps to predict {outcome} perfectly in some rows (separation), so the data gives "
            "no finite estimate of its size.",
        )
    ends = [table[k][place] if k in table else np.nan for k in ("conf_low", "conf_high")]
    values = np.append(model.coef[place] * step.size, np.sort(np.multiply(ends, step.size)))
    effect = _effect(model, values, outcome)
    estimate = _estimate(model, place, step.label, effect)
    if not model.has("wald"):
        return Meaning(name, f"{step.words} goes with {effect.words}.", estimate)
    if np.isnan(ends).any():
        return Meaning(name, UNTESTED, estimate)
    spans_zero = values[1] <= 0 <= values[2]
    unclear = " The data is also consistent with no difference." if spans_zero else ""
    low, high = effect.figures[1:]
    words = f"{step.words} goes with {effect.words} (95% interval {low} to {high}).{unclear}"
    return Meaning(name, words, estimate)


class _Effect(NamedTuple):
    """An estimate and its bounds as they are said, and the words around the estimate."""

    values: Floats
    after: str
    before: str = ""  # a ratio has none

    @property
    def figures(self) -> list[str]:
        return _signed(self.values) if self.before else _ratios(self.values)

    @property
    def words(self) -> str:
        return f"{self.before}{self.figures[0]} {self.after}"


def _estimate(model: LinearModel, place: int, label: str, effect: _Effect) -> Estimate:
    is_ratio = not effect.before
    scale = effect.after if is_ratio else f"difference {effect.after}"
    if model.equation_labels:
        label += f" → {label_text(model.equation_labels[place // model.design.width])}"
        scale = f"times the odds against {label_text(baseline(model))}"
    return Estimate(label, effect.values, is_ratio, scale[0].upper() + scale[1:])


@np.errstate(over="ignore")
def _effect(model: LinearModel, values: Floats, outcome: str) -> _Effect:
    response, link, difference = model.design.response, model.link, "a difference of "
    if model.ratio:
        quantity = RATIOS[model.ratio][0] if model.ratio in RATIOS else "mean"
        if has_cutpoints(model):
            quantity += " a higher rather than a lower"
        return _Effect(np.exp(values), f"times the {quantity} {outcome}{_per_exposure(model)}")
    if link is not IDENTITY:
        way = "higher" if (values[0] > 0) == link.is_increasing else "lower"
        subject = f"a {way} {'probability' if _is_of_chances(model) else 'mean'} of {outcome}"
        subject = f"{way} classes of {outcome}" if has_cutpoints(model) else subject
        return _Effect(values, f"on the {link.name} scale", f"{subject}: {difference}")
    if _is_of_chances(model):
        points = f"percentage points in the probability of {outcome}"
        return _Effect(100 * values, points, difference)
    if logged := logarithm(response.expr):
        return _Effect(logged[1] ** values, f"times the typical (geometric mean) {logged[0]}")
    if response.levels:
        share = outcome_name(model).removeprefix("Share")
        return _Effect(100 * values, f"percentage points in the share{share}", difference)
    return _Effect(values, f"in {outcome}", difference)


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
