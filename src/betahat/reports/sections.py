"""The sections of a report that describe a fit: its estimates, curves and checks."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np

from betahat import plot
from betahat.base.display import number
from betahat.base.errors import BetahatError, counted, listing
from betahat.design import Unseen
from betahat.design.subsets import without_random
from betahat.families.links import IDENTITY, LOGIT
from betahat.formula import columns_of
from betahat.inference.checks import check
from betahat.inference.checks.findings import Checks
from betahat.inference.effects.marginal_effects import marginal_effects
from betahat.models.penalized.records import has_penalty
from betahat.plot.estimates import changes
from betahat.plot.group_effects import MOST_NAMED_LEVELS
from betahat.plot.outcomes import has_cutpoints
from betahat.plot.predictors import Predictor, predictors_of
from betahat.plot.sampling import rows_of, take_sample
from betahat.reports.effect_sizes import by_importance
from betahat.reports.explanations import dispersion_in_words, explanations
from betahat.reports.few_rows import TrainingRows
from betahat.reports.meanings import NOT_ALONE, Meaning, meanings
from betahat.reports.names import gap_names, readable, with_known, with_scale
from betahat.reports.page import Section
from betahat.reports.performance import TRAINING
from betahat.reports.pictures import Gallery
from betahat.reports.units import scale_of
from betahat.results.fit import as_fit
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Model, has_classes
from betahat.results.summaries import coefficient_grid

_DEFAULT_VCOV = ("vcov", "classical")
_MOST_MEANINGS = 20
_MOST_RANDOM_EFFECTS = 8
_MOST_PREDICTORS = 4
_MOST_HELD = 2_000
_MOST_AVERAGED_COEFFICIENTS = 60


def what_was_fitted(model: Model) -> Section:
    """Say which model was fitted to which rows."""
    design = model.design
    offsets = " + ".join(expr.text for expr in design.offsets)
    aim = f"the {model.tau:g} quantile of " if model.tau else ""
    words = (
        f"This model predicts {aim}{design.response.expr.text} from "
        f"{counted(len(_predictors(model)), 'predictor')}"
        f"{f', with the offset {offsets}' if offsets else ''}"
        f"{', and fixed effects' if design.absorbed else ''}"
        f"{', and random effects' if design.random else ''}. "
        f"It was fitted on {counted(model.nobs, 'row')}."
    )
    # vcov= stays at its default when clusters or a survey's design choose the errors.
    stated = {k: v for k, v in model.options.items() if v is not None and (k, v) != _DEFAULT_VCOV}
    options = ", ".join(f"{k}={v!r}" for k, v in stated.items())
    facts = [("Model", f"{model.title} ({model.name})")]
    facts += [(name, with_known(value, design, {})) for name, value in model.facts()]
    if options:
        facts.append(("Options", options))
    return Section("What was fitted", paragraphs=[words], facts=facts, notes=model.notes)


def estimates(model: Model, training: object) -> Section:
    """Give the estimates in words and in full. `training` is None without the training data."""
    shown, gallery = model.summary(), Gallery(TRAINING)
    facts = with_scale(shown.closing, model.design.response.expr)
    section = Section("Estimates", TRAINING, facts=facts, grids=shown.grids)
    if not has_coefficients(model):
        words = "This kind of model has no coefficients that can be read one at a time."
        return replace(section, paragraphs=[words])
    points = _first_meanings(model, training)
    grids, notes = list(shown.grids), []
    if model.has("wald"):  # in full, since a summary leaves out the levels of large factors
        table = coefficient_grid(model.tidy_columns(), model.covariance)
        grids = [replace(table, caption=_table_caption(model))]
        if model.design.instruments:  # whose first stage comes last
            grids.append(shown.grids[-1])
        if model.has("smooths"):  # whose table comes last, or before that of random effects
            grids.append(shown.grids[-1 - model.has("random")])
    elif has_penalty(model):
        grids = model.nonzero_grids(len(model.coef))
    if len(points) > _MOST_MEANINGS:
        notes.append(f"Only the {_MOST_MEANINGS} strongest are put into words.")
    if model.aliased.any():
        notes.append("A term with no estimate is folded into the estimates of those it repeats.")
    curved = model.link is not IDENTITY or any(each.words == NOT_ALONE for each in points)
    small = len(model.coef) <= _MOST_AVERAGED_COEFFICIENTS
    if training is not None and model.has("wald") and points and small and curved:
        try:
            effects = marginal_effects(as_fit(model), training)
        except BetahatError as error:
            notes.append(f"Average effects are left out. {error}")
        else:
            caption = f"Average change in {effects.outcome}, per unit or between levels"
            if random := dict(effects.summary().facts).get("Random effects"):
                caption += f". Random effects: {random}"
            grids.append(replace(effects.summary().grids[0], caption=caption))
            notes += effects.notes
    if drawn := [each.estimate for each in points[:_MOST_MEANINGS] if each.estimate]:
        labels, values = [each.label for each in drawn], np.array([each.values for each in drawn])
        scale, is_ratio = drawn[0].scale, drawn[0].is_ratio
        gallery.add(changes, labels, values.T, scale, is_ratio, lines=len(drawn))
    gaps = gap_names(model.design)
    return replace(
        section,
        paragraphs=[
            *(explanations(model, training is not None) if points or not model.has("wald") else []),
            *dispersion_in_words(model),
        ],
        points=[(gaps.get(x.name, x.name), x.words) for x in points[:_MOST_MEANINGS]],
        grids=[readable(grid, model.design, keep_order=has_penalty(model)) for grid in grids],
        gallery=gallery,
        notes=notes,
    )


def groups(model: Model) -> list[Section]:
    """Say how much the levels of random factors differ, and draw their effects."""
    if not (has_coefficients(model) and model.has("random")):
        return []
    design, gallery = model.design, Gallery(TRAINING)
    scale = "" if model.link is IDENTITY else f", on the {model.link.name} scale"
    words = (
        "Each level has effects of its own, which are departures from the coefficients"
        f"{scale}. About two levels in three lie within one std_dev of zero. The estimates "
        "for single levels are shrunk towards zero, the more so the fewer rows they have, and two "
        "levels whose intervals overlap may be in either order."
    )
    sizes: Counter[str] = Counter()
    for term in design.random:
        sizes[term.grouping.name] += len(design.effect_names(term))
    left, notes = _MOST_RANDOM_EFFECTS, []
    for name, size in sizes.items():
        if size > left:
            notes.append(f"The effects of {name!r} are not drawn; plot.random_effects has them.")
            continue
        n_levels = next(len(own.grouping) for own in design.random if own.grouping.name == name)
        lines = n_levels if n_levels <= MOST_NAMED_LEVELS else 0
        gallery.add_panels(plot.random_effects, size, as_fit(model), name, lines=lines)
        left -= size
    grids = [model.random.grid(design)]
    return [Section("The groups", TRAINING, [words], grids=grids, gallery=gallery, notes=notes)]


def penalty(model: Model) -> list[Section]:
    """Say what the penalty is and how it was chosen, if the model has one."""
    if not has_penalty(model):
        return []
    found, gallery = model.statistics(), Gallery("out-of-fold rows")
    words = [
        f"The penalty is {number(model.penalty, 4)}, which leaves {found['n_nonzero']:,} of "
        f"{counted(len(model.slopes), 'slope')} not zero."
        + " A larger one gives a simpler model."
        * bool(found["n_nonzero"])
    ]
    if model.curve is None:
        words.append("It was not chosen by cross-validation, so another may predict better.")
        return [Section("The penalty", paragraphs=words)]
    words.append(
        f"Cross-validation chose it by the {model.error_name} of out-of-fold rows: "
        f"{model.how_chosen}. That error is a little optimistic, since the same folds chose it."
    )
    gallery.add(plot.tuning, as_fit(model))
    gallery.add(plot.path, as_fit(model), rows=TRAINING)
    return [Section("The penalty", paragraphs=words, gallery=gallery)]


def fitted_curves(model: Model, data: object, rows: str, unseen: Unseen) -> Section:
    """Draw the model over the data, along its few strongest predictors."""
    gallery, known, fit = Gallery(rows), _predictors(model), as_fit(model)
    if len(known) > _MOST_HELD:
        too_many = f"No curves are drawn for a model of over {_MOST_HELD:,} predictors."
        return Section("The model and the data", rows, notes=[too_many])
    with rows_of(model, data, unseen) as opened:
        ranked, aliased = by_importance(model, known, take_sample(opened, lambda block: [block.y]))
        first = ranked[:_MOST_PREDICTORS]
        n_levels = [len(each.levels(opened)) if each.discrete else 0 for each in first]
    for each, count in zip(first, n_levels, strict=True):
        gallery.add(
            plot.fitted, fit, data, each.name, columns=count, scale=scale_of(model), unseen=unseen
        )
    # Partial residuals are net of any random effects, which can hide a curve's fit in those plots.
    if shaped := [each.name for each in first if model.has("random") or _is_smoothed(model, each)]:
        gallery.add_panels(plot.terms, len(shaped), fit, data, shaped, unseen=unseen)
    if first and has_classes(model) and not model.design.roles.trials:
        if sum(not each.discrete for each in known) == 2:
            gallery.add(plot.regions, fit, data, unseen=unseen)
        if model.has("discriminants"):
            gallery.add(plot.projection, fit, data, unseen=unseen)
        names = [each.name for each in first]
        gallery.add_panels(plot.distributions, len(names), fit, data, names, unseen=unseen)
    notes = []
    if len(first) + len(aliased) < len(known):
        notes.append(_how_many_drawn(len(first), len(known)))
    if aliased:
        notes.append(f"There is no curve for {listing(aliased)}: constant, or tied to other terms.")
    return Section("The model and the data", rows, gallery=gallery, notes=notes)


def _how_many_drawn(n_drawn: int, n_predictors: int) -> str:
    if not n_drawn:
        return "No curves are drawn, since no predictor moves the predictions."
    if n_drawn == 1:
        return f"Only the strongest of {n_predictors:,} predictors is drawn."
    return f"Only the {n_drawn} strongest of {n_predictors:,} predictors are drawn."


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
    lacks_leverages = model.design.conditional or model.design.instruments or model.tau
    if has_coefficients(model) and not (model.mean_labels or lacks_leverages):
        gallery.add_panels(plot.diagnostics, 4, as_fit(model), training)
    return Section(
        "Checks",
        TRAINING,
        paragraphs=[_what_was_checked(found)],
        points=[(f.kind.replace("_", " ").capitalize(), str(f)) for f in found.findings],
        gallery=gallery,
        notes=found.notes,
    )


def _what_was_checked(found: Checks) -> str:
    """Say what was found, and never let a check that was not made pass for a clean one."""
    looked = ", ".join(kind.replace("_", " ") for kind in found.checked)
    concerns = counted(len(found.findings), "concern") if found.findings else "no concern"
    if not found.looked_at_model:
        rows = f" Only dropped rows were looked at, which raised {concerns}." if looked else ""
        return f"The model itself was not checked, so it may or may not suit the data.{rows}"
    words = f"The checks found {concerns} in what they looked at: {looked}."
    if "curvature" not in found.checked:
        words += " They did not test whether the model's shape suits the data."
    return words


def _first_meanings(model: LinearModel, training: object) -> list[Meaning]:
    """Return the sentences to show, and one more if there is any, to tell that some were cut."""
    if training is None:
        return list(islice(meanings(model), _MOST_MEANINGS + 1))
    with model.training_rows(training) as rows:
        seen = TrainingRows(rows, take_sample(rows, lambda block: [block.y]))
        return list(islice(meanings(model, seen), _MOST_MEANINGS + 1))


def _table_caption(model: LinearModel) -> str:
    heading = "Slopes, then cutpoints" if has_cutpoints(model) else "Coefficients"
    if model.link is IDENTITY:
        return heading
    scale = "as log odds" if model.link is LOGIT else f"on the {model.link.name} scale"
    return f"{heading}, {scale}"


def _is_smoothed(model: Model, predictor: Predictor) -> bool:
    return any(predictor.column in columns_of(own.covariate) for own in model.design.smooths)


def _predictors(model: Model) -> list[Predictor]:
    return [each for each in predictors_of(without_random(model.design)) if not each.is_offset]
