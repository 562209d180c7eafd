"""The sections of a report on how well a model predicts, and which of several predicts best."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat import plot
from betahat.assess.cross_validation.compare import BASELINE, Comparison
from betahat.assess.cross_validation.cross_validate import CrossValidation
from betahat.assess.evaluation_result import MEASURES, Evaluation
from betahat.base.display import Grid, number
from betahat.base.errors import counted
from betahat.base.levels import label_text
from betahat.formula import columns_of, parse
from betahat.metrics.catalog import METRICS
from betahat.metrics.confusion_matrix import Confusion
from betahat.metrics.roc_curve import Roc
from betahat.plot.performance import rare_calibration, rows_name
from betahat.reports.names import with_scale
from betahat.reports.page import Section
from betahat.reports.pictures import Gallery
from betahat.reports.slider import Slider
from betahat.reports.units import amount, logarithm, percent

TRAINING, _SUPPLIED, HELD_OUT = "training rows", "supplied rows", "held-out rows"
_WHICH_ROWS = {
    TRAINING: "The model was fitted on these same rows, so expect it to do worse on new ones.",
    _SUPPLIED: "These are not exactly the training data, but may include some of it. They are a "
    "fair test only if none was used to fit the model or to choose it.",
    HELD_OUT: "These were given as test rows. They are a fair test if none was used to fit the "
    "model or to choose it.",
}
DEFINITIONS = {
    "mse": "the mean squared miss",
    "rmse": "the size of a typical miss, with large ones counting for more",
    "mae": "the average miss, whether over or under",
    "r_squared": "the share of the variation that the predictions account for; predicting the "
    "mean gives 0",
    "error_rate": "the share of cases put in the wrong class",
    "auc": "how often a case of a class is ranked above a case of another; guessing gives 0.5",
    "log_loss": "the mean of −log(the probability given to the true class), which punishes "
    "confident mistakes",
    "brier_score": "the mean squared gap between the predicted probabilities and what happened",
    "deviance": "how far the predictions are from perfect ones, in the model's own likelihood",
    "pinball": "the average miss, counting tau for each unit too low and 1 − tau for each too high",
}
_OTHER_MEASURES = {
    "specificity": ("False positive rate", "the false alarms, as a share of the negative cases."),
    "f1": ("F1", "the harmonic mean of sensitivity and precision. Higher is better."),
    "gini": ("Gini", "how well rows are ranked; guessing gives 0. For classes, 2 AUC − 1."),
    **MEASURES,
    "ks": ("KS", "the most by which sensitivity passes the false alarm rate at any threshold."),
}

_MOST_TABULATED_CLASSES = 20
_PAIRED = (
    "the gap, give or take two standard errors of the two models' differences on the same folds. "
    "Chance could explain a gap whose interval includes 0."
)


class Threshold(NamedTuple):
    """A threshold that someone chose, and a sentence on where it came from."""

    value: float
    origin: str


def of_evaluation(
    judged: Evaluation, threshold: Threshold | None, gallery: Gallery, caveat: str = ""
) -> list[Section]:
    """Say how well a fit predicts some rows, after any pictures already in the `gallery`."""
    notes = []
    if threshold and judged.roc and judged.confusion:
        has_more = judged.group_grids() or "cost" in judged.metrics
        if has_more and threshold.value != judged.confusion.threshold:
            notes.append("Any cost, or table of groups, is at the evaluation's own threshold.")
        judged = replace(judged, confusion=judged.roc.confusion(threshold.value))
    shown, rows = judged.summary(), gallery.rows
    grids = shown.grids
    if judged.roc:
        gallery.add(plot.precision_recall, judged.roc)
        gallery.add(plot.calibration, rare_calibration(judged.roc) or judged.calibration)
        gallery.add(plot.gains, judged.roc)
    elif judged.confusion:
        gallery.add(plot.confusion, judged.confusion)
        if len(judged.confusion.classes) > _MOST_TABULATED_CLASSES:
            grids = [Grid.of(judged.confusion.by_class()), *judged.group_grids()]
    elif judged.amounts and judged.lead == "deviance_explained":
        gallery.add(plot.calibration, judged)
    response = parse(judged.formula).response
    facts = with_scale([*shown.facts, *shown.closing], response, original=bool(judged.scale_name))
    section = Section(
        "How well it predicts",
        rows,
        paragraphs=[
            *_in_words(judged, threshold),
            *filter(None, [" ".join(judged.verdict())]),
            caveat or _WHICH_ROWS[rows],
        ],
        facts=facts,
        grids=grids[1:] if judged.roc else grids,  # the slider shows that matrix
        definitions=_definitions(
            [x for x in judged.metrics if x != "r_squared" or not judged.has_offset]
        ),
        gallery=gallery,
        notes=[*notes, *shown.notes],
    )
    if not (judged.roc and judged.confusion):
        return [section]
    return [section, _threshold_choice(judged.roc, judged.confusion.threshold, rows, judged.model)]


def of_cross_validation(result: CrossValidation, threshold: Threshold | None) -> list[Section]:
    """Judge the out-of-fold predictions, then give the means over the folds."""
    shown, rows = result.summary(), rows_name(result)
    return [
        *of_evaluation(result.as_evaluation(), threshold, Gallery(rows), _out_of_fold_rows(result)),
        Section("Over the folds", rows, facts=shown.facts, grids=shown.grids, notes=shown.notes),
    ]


def of_comparison(compared: Comparison, threshold: Threshold | None) -> list[Section]:
    """Rank the models, and offer a threshold for the best."""
    parts = [_ranking(compared, threshold)]
    if roc := compared.results[compared.best].roc:
        start = threshold.value if threshold else None
        parts.append(_threshold_choice(roc, start, rows_name(compared), compared.best))
    return parts


def _threshold_choice(roc: Roc, start: float | None, rows: str, model: str) -> Section:
    """Offer the slider. With no threshold of its own, a fit starts at 0.5."""
    words = (
        f"A lower threshold makes {model} find more cases of {label_text(roc.positive)}, and raise "
        "more false alarms. Move the slider to see the trade; each stop counts every row."
    )
    is_tied = 0.5 in roc.negatives.values or 0.5 in roc.positives.values
    ties = "Given no threshold, knn settles a tied vote by distance. Here a tie is not above 0.5."
    return Section(
        "Choosing a threshold",
        rows,
        paragraphs=[words],
        slider=Slider.of(roc, 0.5 if start is None else start),
        notes=[ties] if start is None and is_tied else [],
    )


def _definitions(metrics: Collection[str]) -> list[tuple[str, str]]:
    """Define those of some metrics that need it, and say which way is better."""
    found = []
    for name in (name for name in metrics if name in DEFINITIONS):
        better = "Higher" if METRICS[name].higher_is_better else "Lower"
        found.append((METRICS[name].short_title, f"{DEFINITIONS[name]}. {better} is better."))
    return found + [pair for name, pair in _OTHER_MEASURES.items() if name in metrics]


def _out_of_fold_rows(result: CrossValidation) -> str:
    """Say which rows a cross-validation scored, and how."""
    if result.n_held_out == result.nobs:
        return f"Each of the {result.nobs:,} rows was predicted by a model fitted without it."
    return (
        f"{result.n_held_out:,} of the {result.nobs:,} rows were scored, each by a model fitted to "
        f"earlier rows. The earliest {result.nobs - result.n_held_out:,} were only trained on."
    )


def _in_words(
    result: Evaluation | CrossValidation, threshold: Threshold | None, subject: str = "the model"
) -> list[str]:
    """Say how well a model predicts: for two classes, at any threshold that was chosen."""
    metrics, confusion, roc = result.metrics, result.confusion, result.roc
    if confusion is None:
        return [words] if (words := _of_numbers(result, subject)) else []
    if threshold and roc:
        confusion = roc.confusion(threshold.value)
    cut = confusion.threshold
    rule = "Taking the likeliest class" if cut is None else f"At a threshold of {cut:.6g}"
    words = (
        f"{rule}, {subject} is wrong for {percent(confusion.error_rate)} of cases; always guessing "
        f"the commonest class is wrong for {percent(confusion.null_error_rate)}."
    )
    if roc is None:
        return [words]
    paragraphs = [f"{words} {_two_kinds_of_error(confusion)}"]
    if threshold:
        paragraphs.append(threshold.origin)
    if not np.isnan(metrics["auc"]):
        negative, positive = map(label_text, roc.classes)
        paragraphs.append(
            f"Given one case of {positive} and one of {negative}, it ranks them rightly "
            f"{percent(metrics['auc'])} of the time (the AUC; guessing gives 50%)."
        )
    return paragraphs


def _two_kinds_of_error(confusion: Confusion) -> str:
    cells = (confusion.tp, confusion.fn, confusion.fp, confusion.tn)
    tp, fn, fp, tn = whole = tuple(map(round, cells))
    start = "It" if whole == cells else "Counting by weight, it"
    assert confusion.positive is not None
    return (
        f"{start} finds {tp:,} of the {counted(tp + fn, 'case')} of "
        f"{label_text(confusion.positive)} and misses {fn:,}, and raises "
        f"{counted(fp, 'false alarm')} among the other {fp + tn:,}."
    )


def _of_numbers(result: Evaluation | CrossValidation, subject: str) -> str:
    metrics, response = result.metrics, parse(result.formula).response
    name = columns_of(response)[0] if result.scale_name else response.text
    if "pinball" in metrics:  # a high or low quantile is meant to miss
        loss = amount(metrics["pinball"])
        return f"As a quantile of {name}, {subject} has a pinball loss of {loss}."
    if isinstance(result, Evaluation) and result.lead == "deviance_explained":
        return ""  # its verdict says more than the size of a miss does
    words = f"On average, {subject} misses {name} by {amount(metrics['mae'])}"
    if not result.scale_name and (logged := logarithm(response)):
        with np.errstate(over="ignore"):
            factor = number(np.power(logged[1], metrics["mae"]), 3)
        words += f", so its predictions of {logged[0]} are typically out by a factor of {factor}"
    words += "."
    # R² would credit an offset, and is small even for a good model of rare counts.
    is_unfair = result.deviance_name not in (None, "Gaussian") or result.has_offset
    if is_unfair or np.isnan(explained := metrics["r_squared"]):
        return words
    if explained <= 0:
        return f"{words} That is no better than always predicting these rows' mean."
    return f"{words} It accounts for {percent(explained)} of the variation in {name}."


def _ranking(compared: Comparison, threshold: Threshold | None) -> Section:
    """Say whether any model beats guessing, which did best, and by how much."""
    shown, rows = compared.summary(), rows_name(compared)
    best, gallery = compared.results[compared.best], Gallery(rows)
    caveat = "The best of several looks a little better here than it will on new rows."
    if best.confusion and len(best.repeat_results) > 1:
        caveat += " Curves and counts are from the first repeat."
    gallery.add(plot.comparison, compared, lines=len(compared.results) + len(compared.failures) + 3)
    if best.roc:
        gallery.add(plot.roc, compared)
        gallery.add(plot.precision_recall, compared)
    elif best.confusion:
        gallery.add(plot.confusion, compared)
    models = {
        "Name": list(compared.results),
        "Model": [repr(each.spec) for each in compared.results.values()],
        "Formula": [each.formula for each in compared.results.values()],
    }
    measures = [name for name in best.metrics if name != "mse" or name == compared.by]
    measures = [name for name in measures if name not in compared.unfair_metrics]
    return Section(
        "Which model predicts best",
        rows,
        paragraphs=[
            f"{_against_guessing(compared)} {_against_the_next(compared)}".strip(),
            *_in_words(best, threshold, compared.best),
            f"{_out_of_fold_rows(best)} {caveat}",
        ],
        facts=shown.facts,
        grids=[_measures(compared, measures), _gaps(compared), Grid(models, "What was fitted")],
        definitions=[
            ("Baseline", "the null model, which guesses without the predictors."),
            *_definitions(measures),
            ("Paired interval", _PAIRED),
        ],
        gallery=gallery,
        notes=shown.notes,
    )


def _gap(compared: Comparison, name: str) -> tuple[float, float, float]:
    """Return how far a model is behind the best, and the ends of the paired interval."""
    gap, error = compared.differences[name]
    gap *= -1 if METRICS[compared.by].higher_is_better else 1
    return gap, gap - 2 * error, gap + 2 * error


def _against_guessing(compared: Comparison) -> str:
    best, title = compared.best, METRICS[compared.by].short_title
    own = number(compared.results[best].metrics[compared.by], 4)
    among = f"Of {counted(len(compared.results.keys() - {BASELINE}), 'model')}"
    if compared.passed_over:
        among += f", and leaving aside the separated {', '.join(compared.passed_over)}"
    if BASELINE not in compared.results:
        return f"{among}, {best} did best ({title} {own})."
    guessing = number(compared.results[BASELINE].metrics[compared.by], 4)
    scores = f"{title} {own}, against {guessing} for guessing without the predictors"
    gap, low, _ = _gap(compared, BASELINE)
    if not gap > 0:
        return f"No model beats guessing. {among}, {best} came closest ({scores})."
    if low <= 0:
        return (
            f"No model beats guessing by more than chance could explain. {among}, {best} scored "
            f"best ({scores})."
        )
    return f"{among}, {best} did best ({scores}). {_lead(compared, BASELINE, 'guessing')}"


def _against_the_next(compared: Comparison) -> str:
    others = (BASELINE, compared.best, *compared.passed_over)
    rivals = [name for name in compared.results if name not in others]
    if not rivals:
        return ""
    words = _lead(compared, rivals[0], f"the next model, {rivals[0]},")
    if close := [name for name in rivals[1:] if name in compared.within_2_se]:
        words += f" Chance could explain its lead over {', '.join(close)}."
    return words


def _lead(compared: Comparison, name: str, called: str) -> str:
    gap, low, high = _gap(compared, name)
    if gap == 0:
        return f"It ties with {called.removesuffix(',')}."
    words = f"It leads {called} by {amount(gap)}"
    if np.isfinite(gap) and not METRICS[compared.by].higher_is_better:
        words += f", or {number(100 * gap / compared.results[name].metrics[compared.by], 2)}%"
    if not np.isfinite(low):
        return f"{words}; whether chance could explain that cannot be told from this measure."
    chance = "more than chance could explain" if low > 0 else "which chance could explain"
    return f"{words}, {chance} (paired interval {amount(low)} to {amount(high)})."


def _measures(compared: Comparison, names: list[str]) -> Grid:
    results, titles = compared.results, {name: METRICS[name].short_title for name in names}
    if "error_rate" in titles:
        titles["error_rate"] += ", likeliest class"
    columns = {
        titles[name]: [each.metrics.get(name) for each in results.values()]
        for name in sorted(names, key=lambda name: name != compared.by)
    }
    return Grid({"Model": list(results), **columns}, f"Ranked by {titles[compared.by]}")


def _gaps(compared: Comparison) -> Grid:
    names = [name for name in compared.results if name != compared.best]
    gaps, lows, highs = np.reshape([_gap(compared, name) for name in names], (-1, 3)).T
    chance = np.where(np.isnan(lows), "unknown", np.where(lows * highs <= 0, "yes", "no"))
    columns = {
        "Model": names,
        "Gap": gaps,
        "Paired interval from": lows,
        "to": highs,
        "Could be chance": chance.tolist(),
    }
    return Grid(columns, f"How far each is behind {compared.best}")
