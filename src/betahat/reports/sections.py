"""What a report says about a fit, about its predictions, and about a comparison."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from betahat import plot
from betahat.assess.cross_validation.compare import BASELINE, Comparison
from betahat.assess.cross_validation.cross_validate import CrossValidation
from betahat.assess.evaluation import Evaluation
from betahat.design import Unseen
from betahat.display import Grid, number
from betahat.errors import BetahatError, counted
from betahat.inference.checks import check
from betahat.inference.marginal_effects import marginal_effects
from betahat.levels import label_text
from betahat.metrics.catalog import METRICS
from betahat.metrics.roc_curve import Roc
from betahat.models.fit import as_fit
from betahat.models.linear.links import IDENTITY, LOGIT
from betahat.models.linear.predictor import LinearModel
from betahat.models.linear.single_equation import SingleEquationModel
from betahat.models.model import ClassModel, Model
from betahat.plot.estimates import MOST_TERMS
from betahat.plot.outcomes import has_cutpoints
from betahat.plot.performance import rows_name
from betahat.plot.predictors import Predictor, predictors_of
from betahat.reports.meanings import NOT_ALONE, explanations, meanings, variation
from betahat.reports.page import Section
from betahat.reports.pictures import Gallery
from betahat.reports.slider import Slider, percent

TRAINING = "training rows"

_MOST_MEANINGS = 20
_MOST_PREDICTORS = 4
_MOST_AVERAGED_COEFFICIENTS = 60
_MOST_TABULATED_CLASSES = 20
_WHICH_ROWS = {
    TRAINING: "The model was fitted on these same rows, so expect it to do worse on new ones.",
    "held-out rows": "These rows differ from the training data, but overlap cannot be detected. "
    "They are a fair test only if none was used to fit the model or to choose it.",
    "out-of-fold rows": "Each row was predicted by a model fitted without it.",
}


def what_was_fitted(model: Model) -> Section:
    """Say which model was fitted to which rows."""
    design = model.design
    offsets = " + ".join(expr.text for expr in design.offsets)
    words = (
        f"This model predicts {design.response.expr.text} from "
        f"{counted(len(_predictors(model)), 'predictor')}"
        f"{f', with the offset {offsets}' if offsets else ''}. "
        f"It was fitted on {counted(model.nobs, 'row')}."
    )
    options = ", ".join(f"{k}={v!r}" for k, v in model.options.items() if v is not None)
    facts = [("Model", f"{model.title} ({model.name})"), *model.facts()]
    if options:
        facts.append(("Options", options))
    return Section("What was fitted", paragraphs=[words], facts=facts, notes=model.notes)


def estimates(model: Model, training: object) -> Section:
    """Give the estimates in words and in full. `training` is None without the training data."""
    shown, gallery = model.summary(), Gallery(TRAINING)
    section = Section("Estimates", TRAINING, facts=shown.closing, grids=shown.grids)
    if not isinstance(model, LinearModel):
        words = "This kind of model has no coefficients that can be read one at a time."
        return replace(section, paragraphs=[words])
    points = list(islice(meanings(model), _MOST_MEANINGS + 1))
    grids, notes = list(shown.grids), []
    grids[0] = replace(grids[0], caption=_table_caption(model))
    if len(points) > _MOST_MEANINGS:
        notes.append(f"Only the first {_MOST_MEANINGS} estimates are put into words.")
    if model.aliased.any():
        notes.append("A term with no estimate is folded into the estimates of those it repeats.")
    curved = model.link is not IDENTITY or any(words == NOT_ALONE for _, words in points)
    small = len(model.coef) <= _MOST_AVERAGED_COEFFICIENTS
    if training is not None and points and small and curved:
        try:
            effects = marginal_effects(as_fit(model), training)
        except BetahatError as error:
            notes.append(f"Average effects are left out. {error}")
        else:
            caption = f"Average change in {effects.outcome}, per unit or between levels"
            grids.append(replace(effects.summary().grids[0], caption=caption))
            notes += _new_notes(effects.notes, model)
    if points:
        gallery.add(
            plot.coefficients,
            as_fit(model),
            exponentiate=bool(model.ratio),
            lines=min(len(model.coef), MOST_TERMS),
        )
    return replace(
        section,
        paragraphs=[*(explanations(model) if points else []), *variation(model)],
        points=points[:_MOST_MEANINGS],
        grids=grids,
        pictures=gallery.pictures,
        notes=notes + gallery.refusals,
    )


def shapes(model: Model, data: object, rows: str, unseen: Unseen) -> Section:
    """Draw the model over the data, along its first few predictors."""
    gallery, known = Gallery(rows), _predictors(model)
    fit, first = as_fit(model), known[:_MOST_PREDICTORS]
    for each in first:
        gallery.add(plot.fitted, fit, data, each.name, unseen=unseen)
    if first and isinstance(model, ClassModel) and not model.design.roles.trials:
        if sum(not each.discrete for each in known) == 2:
            gallery.add(plot.regions, fit, data, unseen=unseen)
        if hasattr(fit, "project"):
            gallery.add(plot.projection, fit, data, unseen=unseen)
        names = [each.name for each in first]
        gallery.add_panels(plot.distributions, len(names), fit, data, names, unseen=unseen)
    cut = f"Only the first {len(first)} of {len(known):,} predictors are drawn."
    notes = [cut, *gallery.refusals] if len(first) < len(known) else gallery.refusals
    return Section("The model and the data", rows, pictures=gallery.pictures, notes=notes)


def checks(model: Model, training: object) -> Section:
    """Give the findings of `check`, and the residual plots."""
    if training is None:
        words = "The fit was not checked, as that needs the rows that it was fitted on."
        return Section("Checks", paragraphs=[words])
    gallery = Gallery(TRAINING)
    try:
        found = check(as_fit(model), training)
    except BetahatError as error:
        return Section("Checks", paragraphs=[f"The fit could not be checked. {error}"])
    if isinstance(model, SingleEquationModel):
        gallery.add_panels(plot.diagnostics, 4, as_fit(model), training)
    verdict = counted(len(found.findings), "concern") if found.findings else "nothing of concern"
    looked = ", ".join(kind.replace("_", " ") for kind in found.checked)
    return Section(
        "Checks",
        TRAINING,
        paragraphs=[f"The checks found {verdict}. They looked at: {looked}."],
        points=[(f.kind.replace("_", " ").capitalize(), str(f)) for f in found.findings],
        pictures=gallery.pictures,
        notes=[*_new_notes(found.notes, model), *gallery.refusals],
    )


def performance(judged: Evaluation, gallery: Gallery) -> Section:
    """Say how well a fit predicts some rows, after any pictures already in the `gallery`."""
    shown, rows = judged.summary(), rows_name(judged)
    grids = shown.grids
    if judged.roc:
        gallery.add(plot.precision_recall, judged)
        gallery.add(plot.calibration, judged)
    elif judged.confusion:
        gallery.add(plot.confusion, judged)
        if len(judged.confusion.classes) > _MOST_TABULATED_CLASSES:
            grids = [Grid.of(judged.confusion.by_class())]
    return Section(
        "How well it predicts",
        rows,
        paragraphs=[_verdict(judged), _WHICH_ROWS[rows]],
        facts=[*shown.facts, *shown.closing],
        grids=[] if judged.roc else grids,  # the slider shows that matrix
        pictures=gallery.pictures,
        notes=[*shown.notes, *gallery.refusals],
    )


def ranking(compared: Comparison) -> Section:
    """Say which model did best, and by how much."""
    shown, rows = compared.summary(), rows_name(compared)
    best, gallery = compared.results[compared.best], Gallery(rows)
    words = (
        f"Of {counted(len(compared.results.keys() - {BASELINE}), 'model')}, {compared.best} did "
        f"best ({METRICS[compared.by].title} {number(best.metrics[compared.by], 4)})."
    )
    if close := ", ".join(compared.within_2_se):
        words += f" Chance could explain its lead over {close}."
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
        "name": list(compared.results),
        "model": [repr(each.spec) for each in compared.results.values()],
        "formula": [each.formula for each in compared.results.values()],
    }
    return Section(
        "Which model predicts best",
        rows,
        paragraphs=[words, _verdict(best), f"{_WHICH_ROWS[rows]} {caveat}"],
        facts=shown.facts,
        grids=[*shown.grids, Grid(models, "What was fitted")],
        pictures=gallery.pictures,
        notes=[*shown.notes, *gallery.refusals],
    )


def threshold_choice(roc: Roc, start: float | None, rows: str, model: str) -> Section:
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


def _table_caption(model: LinearModel) -> str:
    heading = "Slopes, then cutpoints" if has_cutpoints(model) else "Coefficients"
    if model.link is IDENTITY:
        return heading
    scale = "as log odds" if model.link is LOGIT else f"on the {model.link.name} scale"
    return f"{heading}, {scale}"


def _new_notes(notes: Sequence[str], model: Model) -> list[str]:
    """Leave out the fit's own notes, which `what_was_fitted` shows."""
    return [note for note in notes if note not in model.notes]


def _predictors(model: Model) -> list[Predictor]:
    return [each for each in predictors_of(model.design) if not each.is_offset]


def _verdict(result: Evaluation | CrossValidation) -> str:
    metrics, confusion = result.metrics, result.confusion
    if confusion is None:
        words = f"Its predictions miss by {number(metrics['mae'], 3)} on average."
        if np.isnan(explained := metrics["r_squared"]):
            return words
        if explained <= 0:
            return f"{words} That is no better than always predicting these rows' mean."
        return f"{words} They account for {percent(explained)} of the variation."
    cut = confusion.threshold
    rule = "Taking the likeliest class" if cut is None else f"At a threshold of {cut:.6g}"
    words = (
        f"{rule}, it is wrong for {percent(metrics['error_rate'])} of cases; always guessing "
        f"the commonest class is wrong for {percent(confusion.null_error_rate)}."
    )
    if result.roc is None or np.isnan(metrics["auc"]):
        return words
    negative, positive = map(label_text, result.roc.classes)
    return (
        f"{words} Given one case of {positive} and one of {negative}, it ranks them rightly "
        f"{percent(metrics['auc'])} of the time (the AUC; guessing gives 50%)."
    )
