"""Judge one fit on some rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from betahat.assess.balance import Balance, amounts_by_decile, gini
from betahat.assess.deviance import INFINITE_DEVIANCE, own_deviance
from betahat.assess.evaluation_result import Evaluation
from betahat.assess.metric_sums import (
    ClassificationSums,
    MetricSums,
    Observed,
    RegressionSums,
    metrics_of,
    predictions_of,
    sum_metrics,
    without_log_underflows,
)
from betahat.assess.row_groups import ByGroup, group_field, grouping, split_by
from betahat.assess.yardstick import (
    NullLoss,
    Outcomes,
    family_of,
    first_intercept,
    has_exposure,
    null_losses,
    share_explained,
)
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, DataError, counted, listing, warn
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, positive_index
from betahat.base.notes import unsaid
from betahat.design import Block, Encoding, Roles, Unseen, replay
from betahat.design.census import Census
from betahat.design.predict import why_undetermined
from betahat.design.reader import open_for
from betahat.design.replaying import columns_replayed, dropped_notes, unchosen_gaps
from betahat.families.family import Family
from betahat.formula import Expr, columns_of
from betahat.metrics.aucs import ClassAucs
from betahat.metrics.calibration import Calibration, equal_edges
from betahat.metrics.confusion_matrix import Costs
from betahat.metrics.inputs import is_alphabetical_guess
from betahat.results.back_transform import Scale, on_scale
from betahat.results.fit import Fit, model_of
from betahat.results.model import ClassModel, Model, has_classes, with_threshold
from betahat.sources import Source, as_source

OFFSET_CREDITED = "R² credits the model with what its offset alone would predict."
_ALL_ROWS = ()  # stands among the labels of groups


class _Judged(NamedTuple):
    """The metric sums of some rows, which merge element by element."""

    sums: MetricSums | None
    n_unscored: int  # rows that could not be predicted
    nobs: float  # the others, each as often as its count
    totals: Floats | None = None  # see `first_intercept`
    predicted: Floats | None = None  # the weighted sum of the mean, or of each class's probability
    balance: Balance | None = None  # for a mean
    null: NullLoss | None = None


@checks_keywords
def evaluate(
    fit: Fit,
    data: object,
    *,
    threshold: float | None = None,
    cost_fp: float | None = None,
    cost_fn: float | None = None,
    positive: Label | None = None,
    by: str | None = None,
    weights: str | None = None,
    scale: Scale = "response",
    unseen: Unseen = None,
) -> Evaluation:
    """Measure a fit's predictions against the responses in `data`.

    Parameters
    ----------
    fit : Fit
        Any fitted model.
    data : frame, dict, path or source
        Rows with their responses. Those with a missing value are dropped, with a warning. The
        fit's columns of counts and weights are used if they are here.
    threshold : float, optional
        With two classes, a row is positive when its probability exceeds this. The default is the
        fit's own, or else 0.5.
    cost_fp, cost_fn : float, optional
        What a false positive and a false negative cost; one left out is 1. The metric `cost` is
        then the mean for a row, at the threshold.
    positive : label, optional
        The event, of two classes. The default is the fit's own.
    by : str, optional
        A column, or an expression such as ``"year(date)"``, whose groups are also judged apart.
    weights : str, optional
        A column to average the errors with, in place of any that the fit has.
    scale : {"response", "original"}
        After a fit to log(y) and the like, "original" judges its predictions of y itself.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.

    Returns
    -------
    Evaluation
        `metrics`, `tidy()` and `deciles()`; for a classifier also `confusion`, `roc` and
        `calibration`; with `by`, `by_group()` and an evaluation of each in `groups`.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance", "example:default")
    >>> round(bh.evaluate(fit, "example:default").roc.auc, 3)
    0.948
    """
    fitted = model_of(fit, "evaluate")
    model = on_scale(fitted, scale)
    in_units = original_scale_name(model.design.response.expr, is_quantile=bool(model.tau))
    scale_name = None if model is fitted else in_units
    if positive is not None:
        model = _with_positive(model, positive, threshold)
    if threshold is not None:
        model = with_threshold(model, threshold)
    classes, event, is_guess = tuple[Label, ...](), 0, False
    if has_classes(model):
        classes, event = tuple(model.classes), model.event
        named = model.named_positive if positive is None else positive
        is_guess = event == positive_index(classes) and is_alphabetical_guess(classes, named)
    deviance, costs, source = own_deviance(model), Costs(cost_fp, cost_fn), as_source(data)
    costs.require_positive(classes, event, is_guess)
    groups = None if by is None else grouping(by, source)

    family, has_offset = family_of(model), bool(model.design.offsets)

    def members(block: Block) -> Iterator[tuple[Any, Ints | slice]]:
        yield _ALL_ROWS, slice(None)
        yield from () if groups is None else split_by(groups, block.batch)

    def judge(block: Block) -> tuple[_Judged, ByGroup, Counter[str]]:
        if deviance and deviance.family:
            _require_possible(deviance.family, block)
        values = predictions_of(model, block)
        observed = Observed(block.y, block.weights, block.counts, block.trials)

        def judged(rows: Ints | slice) -> _Judged:
            own, unscored = observed.at(rows), np.isnan(values[0, rows])
            sums = sum_metrics(own, values[:, rows], event, deviance, calibrate=True)
            found = _Judged(sums, int(unscored.sum()), own.nobs(~unscored))
            return _with_totals(found, model, block, values, np.arange(len(block))[rows][~unscored])

        each = {label: judged(rows) for label, rows in members(block)}
        return each.pop(_ALL_ROWS), ByGroup(each), _in_known_levels(model.design, block)

    scorer = model.scorer()  # builds what the fit predicts from once, before the threads start
    roles, notes = roles_in(source, model.design, weights)
    names = [*columns_replayed(model.design, roles), *(columns_of(groups) if groups else ())]
    with (
        open_for(model.design, source, list(dict.fromkeys(names))) as table,
        replay(model.design, table, roles=roles, unseen=unseen) as rows,
    ):
        census, labels = rows.census, groups and group_field(groups, table.fields)
        whole, by_group, known = rows.reserve(4 * len(classes)).reduce(judge)
        sums, n_unscored, nulls = whole.sums, whole.n_unscored, {}
        if family and (has_offset or (deviance and not classes)):
            sets: dict[Any, _Judged] = dict(by_group.summaries.items())
            sets[_ALL_ROWS] = whole
            starts = {
                label: first_intercept(family, own.totals, has_exposure(model))
                for label, own in sets.items()
                if own.totals is not None
            }
            nulls = null_losses(model, family, rows, members, starts)
        replaced = scorer.notes_on(rows)
    if sums is None:
        raise DataError(f"No row can be predicted: {why_undetermined(model.design)}")
    warnings = [*_left_out(model.design, census, n_unscored, unseen), *replaced]
    warn(*warnings)
    if sums.deviance == np.inf:
        notes.append(INFINITE_DEVIANCE)
    trained = model.census.same_rows(census)
    if weights is not None or unchosen_gaps(model, source):
        trained = trained or _holds_training_rows(fitted, source)
    if trained:
        notes.append(
            "These are the training rows, so the errors are optimistic. Use other rows, or "
            "cross_validate."
        )
    notes += _random_effects_notes(model.design, known, census.n_rows)

    if has_offset and isinstance(sums, RegressionSums) and not family:
        notes.append(OFFSET_CREDITED)

    def evaluation(own: _Judged, n_dropped: int, *notes: str) -> Evaluation:
        sums = own.sums
        assert sums is not None
        found = Evaluation(
            model=model.name,
            formula=model.formula,
            nobs=int(own.nobs),
            n_dropped=n_dropped,
            on_training_rows=trained,
            metrics={},
            notes=notes,
            deviance_name=deviance.name if deviance else None,
            scale_name=scale_name,
            counts=roles.counts,
            has_trials=bool(roles.trials),
        )
        if has_classes(model) and isinstance(sums, ClassificationSums):
            found = _with_class_metrics(found, model, sums, is_guess, costs)
        else:
            found = replace(found, metrics=metrics_of(sums))
        if family or classes:
            explained = share_explained(sums, own.null, has_offset)
            found = replace(found, metrics=found.metrics | explained, has_offset=has_offset)
        return _with_balance(found, model, own, bool(roles.weights))

    by_group = ByGroup({k: x._replace(null=nulls.get(k)) for k, x in by_group.summaries.items()})
    each = {
        label: evaluation(own, own.n_unscored)
        for label, own in (by_group.in_order(labels) if labels else {}).items()
        if own.sums
    }
    whole = whole._replace(null=nulls.get(_ALL_ROWS))
    # The fit has told how its own file was read, but not which rows are judged here.
    reading = unsaid(rows.notes, set(model.notes) - {rule.note for rule in source.rules})
    found = evaluation(whole, census.n_dropped + n_unscored, *warnings, *notes, *reading)
    return replace(found, by=by, groups=each)


def _with_totals(found: _Judged, model: Model, block: Block, values: Floats, rows: Ints) -> _Judged:
    """Add what sets the predictions of some scored rows beside their responses."""
    if model.tau or not len(rows):  # a quantile is not meant to match the mean
        return found
    y, weights, offset = Outcomes.of(model, block, rows)
    exposure = np.exp(offset) if has_exposure(model) else np.ones(len(y))
    totals = np.array([weights.sum(), weights @ y, weights @ exposure, weights @ offset])
    if has_classes(model):
        probabilities = without_log_underflows(values)[1:].take(np.resize(rows, len(y)), axis=1)
        return found._replace(totals=totals, predicted=probabilities @ weights)
    mean = values[0, rows]
    balance = Balance.of(y, mean, exposure, weights)
    return found._replace(totals=totals, predicted=mean[None] @ weights, balance=balance)


def _with_balance(found: Evaluation, model: Model, own: _Judged, is_weighted: bool) -> Evaluation:
    """Add the mean observed and the mean predicted; for amounts, also by decile and the Gini."""
    if own.totals is None or own.predicted is None:
        return found
    observed, predicted = own.totals[1:2] / own.totals[0], own.predicted / own.totals[0]
    if has_classes(model) and found.confusion:
        observed = found.confusion.matrix.sum(axis=1) / found.confusion.matrix.sum()
        if len(observed) > 2:
            shares = {"observed": observed, "predicted": predicted}
            return replace(found, class_shares={"class": list(model.classes), **shares})
    place = model.event if has_classes(model) else 0
    means = {"mean_observed": float(observed[place]), "mean_predicted": float(predicted[place])}
    if own.balance:
        running, family = own.balance.cumulative(), family_of(model)
        size = "exposure" if has_exposure(model) else "weight" if is_weighted else "n"
        found = replace(found, amounts=amounts_by_decile(running, size))
        if family and family.means[0] == 0:
            means["gini"] = gini(running)
    return replace(found, metrics=found.metrics | means)


def _in_known_levels(design: Encoding, block: Block) -> Counter[str]:
    """Count the rows whose level the fit has seen, for each random factor."""
    pairs = zip(design.groups, block.groups, strict=True)
    codes = {term.grouping.name: own.codes for term, own in pairs if term.kind == "random"}
    return Counter({name: int(np.count_nonzero(own >= 0)) for name, own in codes.items()})


def _random_effects_notes(design: Encoding, known: Counter[str], n_rows: int) -> list[str]:
    """Say how far the figures rest on estimates for the groups."""
    names, notes = dict.fromkeys(term.grouping.name for term in design.random), []
    if seen := [name for name in names if known[name]]:
        notes.append(
            f"Predictions include the random effects of each known level of {listing(seen)}, so "
            "these figures credit what is known of the groups, and not the predictors alone. "
            "cross_validate judges predictions for new groups."
        )
    return notes + [
        f"The level of {name!r} is new in {counted(n_new, 'row')}, and so has no effect there."
        for name in names
        if (n_new := n_rows - known[name])
    ]


def original_scale_name(column: Expr, *, is_quantile: bool) -> str:
    """Say, for a summary, that errors are in a column's own units."""
    how = "" if is_quantile else " by Duan's smearing"
    return f"{column.text} in its own units, with transforms undone{how}"


def roles_in(
    source: Source, design: Encoding, weights: str | None = None
) -> tuple[Roles, list[str]]:
    """Keep the fit's counts and weights if the data has them. Trials are always required."""
    amounts = design.roles.weight_columns()
    kept: dict[str, Any] = {
        role: name for role, name in amounts.items() if role == "trials" or source.find(name)
    }
    if weights is not None:
        kept["weights"] = weights
    absent = [name for role, name in amounts.items() if role not in kept]
    notes = [f"There is no column {name!r} here, so rows count equally." for name in absent]
    if "weights" in kept:
        notes.append(f"Errors are averaged with the weights in {kept['weights']!r}.")
    sampled = design.roles.sampled and weights is None and "weights" in kept
    return replace(Roles.of(kept), sampled=sampled), notes


def _with_positive(model: Model, positive: Label, threshold: float | None) -> ClassModel:
    if not has_classes(model) or len(model.classes) != 2:
        raise BetahatError("positive= is for a response of two classes. Leave it out.")
    event = positive_index(model.classes, positive)
    if event != model.event and model.threshold is not None and threshold is None:
        raise BetahatError(
            f"The fit's threshold is for {model.positive!r}. Give a threshold= for {positive!r}, "
            "or leave positive= out."
        )
    return replace(model, event=event)


def _left_out(design: Encoding, census: Census, n_unscored: int, unseen: Unseen) -> list[str]:
    warnings = dropped_notes(census, unseen)
    if n_unscored:
        warnings.append(f"Left out {counted(n_unscored, 'row')}: {why_undetermined(design)}")
    return warnings


def _require_possible(family: Family, block: Block) -> None:
    words, possible = family.responses
    if (wrong := ~possible(block.y)).any():
        index = int(wrong.argmax())
        raise DataError(
            f"The {family.name} family needs a response that is {words}, but it is "
            f"{block.y[index]:g} in {block.batch.row_name(index)}. Correct it, or drop the row."
        )


def _holds_training_rows(model: Model, source: Source) -> bool:
    """Check again with the fit's own weights, and without any rows that `select` left out."""
    try:
        with model.training_rows(source):
            return True
    except DataError:
        return False


def _with_class_metrics(
    found: Evaluation, model: ClassModel, sums: ClassificationSums, is_guess: bool, costs: Costs
) -> Evaluation:
    # Without a threshold, neighbours break a tied vote by distance.
    cut = 0.5 if model.threshold is None and not model.holds_rows else model.threshold
    classes = tuple(model.classes)
    confusion = sums.confusion(classes, model.event, cut)
    if sums.bins is None:
        aucs = ClassAucs.of(sums.scores, classes)
        metrics = metrics_of(sums, aucs.macro) | {"null_error_rate": confusion.null_error_rate}
        return replace(found, metrics=metrics, confusion=confusion, class_aucs=aucs)
    roc = sums.roc(classes, model.event, is_guess)
    ranks = {"gini": roc.gini if roc else np.nan, "ks": roc.ks if roc else np.nan}
    return replace(
        found,
        metrics=metrics_of(sums, roc.auc if roc else np.nan) | costs.rates(confusion) | ranks,
        confusion=confusion,
        roc=roc,
        calibration=Calibration(sums.bins, equal_edges(), classes[model.event]),
        notes=found.notes if roc else (*found.notes, "Only one class occurs, so there is no AUC."),
    )
