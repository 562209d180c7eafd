"""Predict each fold from the others: by refitting, or by a shortcut that gives the same."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat import engine
from betahat.assess.candidates import Candidate
from betahat.assess.cross_validation.fold_metrics import (
    FoldResult,
    FoldScorer,
    RepeatResult,
    count_unscored,
)
from betahat.assess.cross_validation.setup import CvSetup, null_model
from betahat.assess.deviance import own_deviance
from betahat.assess.metric_sums import predictions_of
from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import (
    Alert,
    BetahatError,
    DataError,
    LimitError,
    collecting_warnings,
    counted,
)
from betahat.base.progress import track
from betahat.design import Block, Rows
from betahat.design.subsets import has_fixed_span
from betahat.formula import parse
from betahat.models import registry, specs
from betahat.resampling.assign_folds import folds_of
from betahat.resampling.interfaces import FoldSolver, Partition
from betahat.results.back_transform import on_scale
from betahat.results.model import Model, has_classes
from betahat.sources import Batch, Table

# Predicts a block from one fit, at each of several values of a tuning parameter.
Predict: TypeAlias = Callable[[Model, Block], Sequence[Floats]]

# Leaving one out keeps the errors of at most this many rows, for the standard errors.
_MOST_ROW_ERRORS = 1_000_000


def _predict_once(fit: Model, block: Block) -> list[Floats]:
    return [predictions_of(fit, block)]


@dataclass(frozen=True, eq=False)
class CvTask:
    """One candidate to cross-validate on a setup's folds."""

    setup: CvSetup
    candidate: Candidate
    keep: bool = False  # whether to keep the predictions
    by_own_deviance: bool = False  # use each fit's deviance in place of the setup's
    predict: Predict = _predict_once
    n_settings: int = 1
    threshold: float | None = None  # above which a row is called positive
    # Given a fold's training rows and a seed, returns a fit to a sample of them, and that sample.
    train: Callable[[Table, int], tuple[Model, Table]] | None = None


class CvResult(NamedTuple):
    """A candidate's results in each repeat, and the warnings of its fits."""

    repeat_results: Sequence[RepeatResult]
    warnings: list[str]
    some_separated: bool  # whether the fit to some fold's training rows was separated


# Kinds of warning about the coefficients' standard errors, which cross-validation does not use.
_ABOUT_ERRORS = frozenset(
    {"no_density", "borrowed_density", "tied_quantile", "extreme_quantile"}
    | {"few_clusters", "matched_clusters", "untestable", "cancelled_scores", "full_leverage"}
    | {"zero_variance", "zero_joint_variance", "no_design_df", "sampling_units"}
)


class _FitLog(NamedTuple):
    """What the fits have reported so far."""

    by_fit: list[list[Alert]]  # each refit's warnings
    by_all: list[Alert]  # of the one fit to all rows that a shortcut uses
    separated: set[int]  # the folds whose fits were separated


def run(task: CvTask) -> list[CvResult]:
    """Hold out every fold of every repeat, giving a result for each of the task's settings."""
    setup, (formula, spec) = task.setup, task.candidate
    parse(formula).require_suits(spec.model)
    if specs.predicts_classes(spec, formula, setup.rows.table) != setup.classifies:
        kinds = ("numbers", "classes") if setup.classes else ("classes", "numbers")
        raise DataError(
            f"{spec.model} predicts {kinds[0]}, and the other models predict {kinds[1]}."
        )
    log = _FitLog([], [], set())
    repeats = range(len(setup.folds.assigners))
    steps = track(repeats, len(repeats), "Repeats") if len(repeats) > 1 else repeats
    by_repeat = [_run_repeat(task, repeat, log) for repeat in steps]
    by_setting = list(zip(*by_repeat, strict=True))
    if any(one.pooled.n_unscored == one.pooled.nobs for one in by_setting[0]):
        raise DataError(f"No held-out row could be predicted: {_why_unpredictable(setup)}")
    n_fits = len(setup.folds.held) * len(repeats)
    warnings = [*log.by_all, *merge_across_fits(log.by_fit, n_fits)]
    if n_unscored := count_unscored(by_setting[0]):
        warnings.append(
            f"Judged {counted(n_unscored, 'held-out row')} by the model with no predictors: a fold "
            "could not predict them, for a level unseen in its training rows, a dependency among "
            "their columns, or separation."
        )
    return [CvResult(each, warnings, bool(log.separated)) for each in by_setting]


def _why_unpredictable(setup: CvSetup) -> str:
    if (name := setup.folds.groups) is None:
        return (
            "each has a level that its training rows lack, or breaks a dependency among their "
            "columns. Drop the terms that identify folds or rows."
        )
    return (
        f"cluster= or groups= holds out each {name!r} whole, so no fit has an estimate for a "
        "held-out row's fixed effect or level. To judge predictions for other rows of the same "
        f"{name!r}, leave that option out. To judge them for a new {name!r}, drop it from the "
        "formula, with any factor nested in it."
    )


def run_candidates(
    setup: CvSetup, candidates: Mapping[str, Candidate]
) -> tuple[dict[str, CvResult], dict[str, str]]:
    """Cross-validate each candidate. Return the results, and the reason for each failure."""
    found, failures = {}, {}
    for name, candidate in track(candidates.items(), len(candidates), "Trying models"):
        try:
            specs.spec(candidate.spec)  # refuses an option that this model lacks
            (found[name],) = run(CvTask(setup, candidate))
        except BetahatError as error:
            failures[name] = str(error)
    return found, failures


def score_fit(
    task: CvTask, fit: Model, table: Table, fold_scorer: FoldScorer, null: Model | None = None
) -> tuple[FoldResult, ...] | None:
    """Score a fit's predictions of `table` for each setting; None if it has no rows.

    The model `null` predicts the rows that the fit cannot.
    """
    classes, predict, n_settings = task.setup.classes, task.predict, task.n_settings
    fit, null = on_scale(fit, task.setup.scale), null and on_scale(null, task.setup.scale)
    own = fit.classes if has_classes(fit) else []
    places = np.array([classes.index(label) for label in own], np.intp)
    widen = partial(_with_all_classes, places=places, n_classes=len(classes))
    # The response may learn from the training rows too, as in scale(y).
    responses = replace(fold_scorer.design, state=fit.design.state)
    size = n_settings * (1 + len(own))
    scorer = (
        fit.scorer()
        .forgiving()
        ._replace(
            compute=lambda block: np.vstack(predict(fit, block)),
            size=size,
            idle=frozenset(),  # other penalties may use what this one does not
        )
    )
    null_scorer = null and null.scorer()._replace(
        compute=partial(predictions_of, null), size=1 + len(own)
    )

    def score(batch: Batch) -> tuple[FoldResult, ...]:
        observed, rows = fold_scorer.observed(batch, responses), np.arange(len(batch))
        each = np.split(scorer.score(batch)[0], n_settings)
        fallback = widen(null_scorer.score(batch)[0]) if null_scorer else None
        return tuple(fold_scorer.score(batch, rows, observed, widen(x), fallback) for x in each)

    return engine.reduce(table, score, scorer.batch_rows())


def _with_all_classes(values: Floats, places: Ints, n_classes: int) -> Floats:
    """Give the classes that a fold never saw a probability of zero."""
    if len(places) == n_classes and (np.diff(places) > 0).all():
        return values
    wide = np.zeros((1 + n_classes, values.shape[1]))
    lost = np.isnan(values[0])
    wide[0] = places[np.where(lost, 0, values[0]).astype(np.intp)]
    wide[1 + places] = values[1:]
    wide[:, lost] = np.nan
    return wide


def _run_repeat(task: CvTask, repeat: int, log: _FitLog) -> list[RepeatResult]:
    setup, candidate, folds = task.setup, task.candidate, task.setup.folds
    assigned = folds.assigned(setup.rows.table, repeat)
    fold_scorer = FoldScorer(setup.design, setup.event, setup.deviance, task.keep, task.threshold)

    def refit(wanted: Sequence[int]) -> Iterator[tuple[int, Sequence[FoldResult]]]:
        if len(wanted) > limits.RESAMPLED_FITS:
            raise LimitError(
                f"Leaving one out would refit {candidate.spec.model} {len(wanted):,} times, past "
                f"the limit of {limits.RESAMPLED_FITS:,}. Use folds=10."
            )
        for fold in track(wanted, len(wanted), f"Refitting {candidate.spec.model}"):
            with collecting_warnings() as messages:
                held = _refit(task, assigned, fold, folds.seeds[repeat], fold_scorer, log)
            log.by_fit.append([own for own in messages if own.kind not in _ABOUT_ERRORS])
            if held:
                yield fold, held

    found: dict[int, Sequence[FoldResult]] = {}
    entry, spec = registry.entry(candidate.spec.model), candidate.spec_for(setup.positive)
    has_shortcuts = not task.train and specs.allows_shortcuts(spec)
    has_shortcuts &= not parse(candidate.formula).absorbed
    # Smearing needs each fold's own residuals.
    has_shortcuts &= parse(candidate.formula).response == setup.design.response.expr
    has_shortcuts &= folds.is_partition
    if has_shortcuts and folds.kind != "loo" and entry.solve_folds:
        with collecting_warnings():  # a fold that would warn is refitted, and warns then
            rows = setup.rows_for(candidate, assigned)
            found = _solve_together(entry.solve_folds, spec, rows, folds.partition, fold_scorer)
    elif has_shortcuts and folds.kind == "loo" and entry.leave_one_out and not setup.deviance:
        with collecting_warnings():
            rows = setup.rows_for(candidate, assigned)
        if has_fixed_span(rows.design):
            with collecting_warnings() as messages:
                errors_of = partial(entry.leave_one_out, specs.refit(spec, rows))
            log.by_all.extend(messages)
            return [_leave_one_out(errors_of, rows, fold_scorer, refit)]
    found |= refit([fold for fold in folds.held if fold not in found] if found else folds.held)
    by_fold = [found.get(fold, [None] * task.n_settings) for fold in folds.held]
    return [RepeatResult.of(each, folds.kind == "loo") for each in zip(*by_fold, strict=True)]


def _refit(
    task: CvTask, assigned: Table, fold: int, seed: int, fold_scorer: FoldScorer, log: _FitLog
) -> tuple[FoldResult, ...] | None:
    setup = task.setup
    training = setup.folds.training(assigned, fold, setup.design.roles.counts)
    smear = setup.scale == "original"
    try:
        if task.train:
            fit, training = task.train(training, seed)
        else:
            fit = task.candidate.fit(training, setup.positive, smear=smear)
        if has_classes(fit) != setup.classifies:
            raise DataError("Only two values of the response are left. Give trials=, or more rows.")
        if fit.is_separated:
            log.separated.add(fold)
        if task.by_own_deviance:
            fold_scorer = fold_scorer._replace(deviance=own_deviance(on_scale(fit, setup.scale)))
        held_out = assigned.where(lambda batch: folds_of(batch) == fold)
        held = score_fit(task, fit, held_out, fold_scorer)
        if held and held[0].n_unscored:
            # Leaving such rows out would flatter the model, as they are often the hardest.
            with collecting_warnings():
                null = null_model(fit.design, task.candidate.spec, setup.classifies).fit(
                    training, setup.positive, smear=smear
                )
            held = score_fit(task, fit, held_out, fold_scorer, null)
        return held
    except BetahatError as error:
        folds = setup.folds
        which = f" (of {folds.description})" if folds.kind == "forward" else ""
        raise type(error)(f"With fold {folds.name(fold)!r}{which} held out: {error}") from None


def _solve_together(
    solve: FoldSolver, spec: specs.Spec, rows: Rows, folds: Partition, fold_scorer: FoldScorer
) -> dict[int, Sequence[FoldResult]]:
    """Solve the folds together, then score all that were solved in one pass."""
    fits = solve(rows, folds, partial(specs.refit, spec))
    if fits is None or not fits.centred:
        return {}

    def score(block: Block) -> dict[int, Any]:
        batch, observed = block.batch, fold_scorer.observed(block.batch)
        values = predictions_of(fits.model, fits.as_offsets(block, folds))
        solved = ((fold, own) for fold, own in folds.split(block) if fold in fits.centred)
        return {k: (fold_scorer.score(batch, own, observed, values[:, own]),) for k, own in solved}

    return rows.reserve(folds.size).reduce(score)


def _leave_one_out(
    errors_of: Callable[[Block], Floats],
    rows: Rows,
    fold_scorer: FoldScorer,
    refit: Callable[[Sequence[int]], Iterator[tuple[int, Sequence[FoldResult]]]],
) -> RepeatResult:
    """Leave out each row by a shortcut, and by refitting where that gives NaN."""
    census = rows.census
    stride = -(-census.n_rows // _MOST_ROW_ERRORS)

    def score(block: Block) -> tuple[FoldResult, list[Floats], list[int]]:
        errors, places = errors_of(block), folds_of(block.batch)
        safe = ~np.isnan(errors)
        own, observed = np.flatnonzero(safe), fold_scorer.observed(block.batch)
        errors = errors[own]
        held = fold_scorer.score(block.batch, own, observed, (block.y[own] - errors)[None])
        total = observed.row_weights.total
        weights = np.ones(len(own)) if total is None else total[own]
        sample = np.array([places[own], errors, weights])[:, places[own] % stride == 0]
        return held, [sample], places[~safe].tolist()

    pooled, samples, to_refit = rows.reduce(score)
    for fold, (held,) in refit(to_refit):
        pooled, alone = engine.merge(pooled, held), RepeatResult.of([held], is_leave_one_out=True)
        if held.sums and fold % stride == 0:
            samples.append(np.array([[fold], alone.by_fold["mae"], alone.fold_weights]))
    places, found, found_weights = np.hstack(samples)
    errors, weights = np.zeros((2, -(-census.n_rows // stride)))
    slots = places.astype(np.intp) // stride
    errors[slots], weights[slots] = found, found_weights
    errors[weights == 0] = np.nan
    by_fold = {"mse": errors**2, "mae": np.abs(errors)}
    return RepeatResult(pooled, by_fold, weights, is_leave_one_out=True)


def merge_across_fits(warned: Sequence[Sequence[Alert]], n_fits: int) -> list[str]:
    """Give one example of each kind of warning, and count the fits."""
    kinds: dict[str, list[str]] = {}
    for messages in warned:
        for kind, message in {m.kind: m for m in messages}.items():
            kinds.setdefault(kind, []).append(message)
    return [
        f"In {len(found):,} of {n_fits:,} fits{', for example' if len(set(found)) > 1 else ''}: "
        + found[0]
        for found in kinds.values()
    ]


def merge_across_models(warned: Mapping[str, Sequence[str]]) -> list[str]:
    """Give each warning once, naming the models that it concerns unless it concerns all."""
    concerned: dict[str, list[str]] = {}
    for name, messages in warned.items():
        for message in messages:
            concerned.setdefault(message, []).append(name)
    return [
        message if len(names) == len(warned) else f"{', '.join(names)}: {message}"
        for message, names in concerned.items()
    ]


def failure_notes(failures: Mapping[str, str]) -> list[str]:
    """Say why each model could not be fitted."""
    return [f"{name} could not be fitted. {why}" for name, why in failures.items()]
