"""How well a model predicts, in words, and what each measure means."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from betahat.assess.cross_validation.cross_validate import CrossValidation
from betahat.assess.evaluation import Evaluation
from betahat.base.display import number
from betahat.base.errors import counted
from betahat.base.levels import label_text
from betahat.formula import columns_of, parse
from betahat.metrics.catalog import METRICS
from betahat.metrics.confusion_matrix import Confusion
from betahat.reports.slider import percent
from betahat.reports.units import amount, logarithm

TRAINING, SUPPLIED, HELD_OUT = "training rows", "supplied rows", "held-out rows"
WHICH_ROWS = {
    TRAINING: "The model was fitted on these same rows, so expect it to do worse on new ones.",
    SUPPLIED: "These are not exactly the training data, but may include some of it. They are a "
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
}
_OTHER_MEASURES = {
    "specificity": ("False positive rate", "the false alarms, as a share of the negative cases."),
    "f1": ("F1", "the harmonic mean of sensitivity and precision. Higher is better."),
    "gini": ("Gini", "twice the AUC, less 1; guessing gives 0."),
    "ks": ("KS", "the most by which sensitivity passes the false alarm rate at any threshold."),
}


class Threshold(NamedTuple):
    """A threshold that someone chose, and a sentence on where it came from."""

    value: float
    origin: str


def definitions(metrics: Collection[str]) -> list[tuple[str, str]]:
    """Define those of some metrics that need it, and say which way is better."""
    ranking = [
        (METRICS[name].short_title, f"{DEFINITIONS[name]}. {_better(name)} is better.")
        for name in metrics
        if name in DEFINITIONS
    ]
    return ranking + [pair for name, pair in _OTHER_MEASURES.items() if name in metrics]


def out_of_fold_rows(result: CrossValidation) -> str:
    """Say which rows a cross-validation scored, and how."""
    if result.n_held_out == result.nobs:
        return f"Each of the {result.nobs:,} rows was predicted by a model fitted without it."
    return (
        f"{result.n_held_out:,} of the {result.nobs:,} rows were scored, each by a model fitted to "
        f"earlier rows. The earliest {result.nobs - result.n_held_out:,} were only trained on."
    )


def verdict(
    result: Evaluation | CrossValidation, threshold: Threshold | None, subject: str = "the model"
) -> list[str]:
    """Say how well a model predicts: for two classes, at any threshold that was chosen."""
    metrics, confusion, roc = result.metrics, result.confusion, result.roc
    if confusion is None:
        return [_of_numbers(result, subject)]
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


def _better(metric: str) -> str:
    return "Higher" if METRICS[metric].higher_is_better else "Lower"


def _two_kinds_of_error(confusion: Confusion) -> str:
    tp, fn, fp, tn = map(round, (confusion.tp, confusion.fn, confusion.fp, confusion.tn))
    assert confusion.positive is not None
    return (
        f"It finds {tp:,} of the {counted(tp + fn, 'case')} of {label_text(confusion.positive)} "
        f"and misses {fn:,}, and raises {counted(fp, 'false alarm')} among the other {fp + tn:,}."
    )


def _of_numbers(result: Evaluation | CrossValidation, subject: str) -> str:
    metrics, response = result.metrics, parse(result.formula).response
    name = columns_of(response)[0] if result.scale_name else response.text
    words = f"On average, {subject} misses {name} by {amount(metrics['mae'])}"
    if not result.scale_name and (logged := logarithm(response)):
        with np.errstate(over="ignore"):
            factor = number(np.power(logged[1], metrics["mae"]), 3)
        words += f", so its predictions of {logged[0]} are typically out by a factor of {factor}"
    words += "."
    if np.isnan(explained := metrics["r_squared"]):
        return words
    if explained <= 0:
        return f"{words} That is no better than always predicting these rows' mean."
    return f"{words} It accounts for {percent(explained)} of the variation in {name}."
