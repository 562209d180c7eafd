"""Training and held-out error, along a model's flexibility or the number of its training rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.assess.candidates import (
    Candidate,
    candidate_of,
    distinct_values,
    in_braces,
    varied_setting,
    with_setting,
)
from betahat.assess.cross_validation.cross_validate import row_facts
from betahat.assess.cross_validation.fold_metrics import FoldScorer, count_unscored, estimate_of
from betahat.assess.cross_validation.out_of_fold import (
    CvResult,
    CvTask,
    failure_notes,
    merge_across_models,
    run,
    run_candidates,
    score_fit,
)
from betahat.assess.cross_validation.setup import CvSetup, open_setup
from betahat.assess.evaluation_result import measure_facts
from betahat.assess.metric_sums import metrics_of
from betahat.base.arrays import Floats
from betahat.base.display import Displayed, Grid, Summary, frame
from betahat.base.errors import BetahatError, DataError, collecting_warnings, warn
from betahat.base.keywords import checks_keywords
from betahat.base.notes import dropped_fact, printed
from betahat.base.progress import track
from betahat.design import Block
from betahat.design.roles import amount
from betahat.metrics.catalog import METRICS
from betahat.models import registry
from betahat.models.specs import Spec
from betahat.resampling.interfaces import TuningPath
from betahat.resampling.seeds import Rng, uniforms
from betahat.resampling.splitting import Splitting
from betahat.results.model import Model
from betahat.sources import Batch, Table

if TYPE_CHECKING:
    import polars as pl

_FAILED = [np.nan] * 3


@dataclass(frozen=True, eq=False, repr=False)
class Curve(Displayed):
    """A metric on training and on held-out rows, at each value of a parameter; NaN if it failed."""

    formula: str
    spec: Spec
    parameter: str
    values: tuple[Any, ...]
    by: str  # the metric
    training: Floats
    held_out: Floats
    std_error: Floats  # of `held_out`
    folds: str  # in words
    row_facts: Sequence[tuple[str, str]]  # how many rows were scored, and how many not predicted
    notes: tuple[str, ...]

    def tidy(self) -> "pl.DataFrame":
        """Return a Polars frame of the parameter, `training`, `held_out` and `std_error`."""
        return frame(self.tidy_columns())

    def tidy_columns(self) -> dict[str, Any]:
        """Return the columns of `tidy`, without loading Polars."""
        errors = {name: getattr(self, name) for name in ("training", "held_out", "std_error")}
        return {self.parameter: list(self.values), **errors}

    def summary(self) -> Summary:
        """Describe the folds and the table."""
        title = f"Error along {self.parameter}, for {self.spec!r}: {self.formula}"
        metric = "auc: mean over folds, not pooled" if self.by == "auc" else self.by
        facts = [("Metric", metric), *self.row_facts, ("Folds", self.folds)]
        return Summary(title, facts, [Grid(self.tidy_columns())], (), printed(self.notes))


@dataclass(frozen=True, eq=False, repr=False)
class Flexibility(Curve):
    """A curve along a model's flexibility; see `flexibility`."""

    best: Any  # the value that does best on held-out rows; of equals, the simplest
    one_se: Any  # the simplest value within one standard error of that

    def summary(self) -> Summary:
        """Describe the table and the two choices."""
        choices = {"Best": self.best, "Simplest within 1 SE": self.one_se}
        closing = [(name, f"{self.parameter} = {value}") for name, value in choices.items()]
        return replace(super().summary(), closing=closing)


@checks_keywords
def flexibility(
    formula: str,
    data: object,
    model: str | Spec = "auto",
    *,
    folds: int | str = 10,
    repeats: int = 1,
    groups: str | None = None,
    time: str | None = None,
    by: str | None = None,
    rng: Rng = 0,
    **settings: Any,
) -> Flexibility:
    """Cross-validate a model at each value of one setting, on the same folds.

    Parameters
    ----------
    formula, data, model, folds, repeats, groups, time, rng
        As in `cross_validate`.
    by : str, optional
        The metric: by default "deviance" for `glm`, `poisson` and `ordinal`; otherwise
        "error_rate" for classes and "mse" for numbers.
    **settings
        One list of values: for an option of the model, as in ``k=[1, 5, 25]``, or for a name that
        the formula has in braces, as in ``"y ~ poly(x, {degree})"``. The rest are fixed options.

    Returns
    -------
    Flexibility
        With `tidy()`, `best` and `one_se`. Training error is that of the fit to all rows.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.flexibility("mpg ~ poly(horsepower, {degree})", "example:auto", degree=[1, 2, 3]).one_se
    2
    """
    splitting = Splitting(folds, repeats, groups, time, rng)
    parameter, values = varied_setting(settings)
    options = {name: value for name, value in settings.items() if name != parameter}
    in_formula = in_braces(formula, parameter)
    if not in_formula and (parameter == "degree" or model == "auto"):
        raise BetahatError(
            f"Say what {parameter} belongs to: name a model that has that option, or write "
            f"{{{parameter}}} in the formula, as in 'y ~ poly(x, {{degree}})'."
        )
    variants = (with_setting(formula, parameter, value) for value in values)
    wanted = [candidate_of(text, model, options | own) for text, own in variants]
    with open_setup(wanted, data, splitting, options.get("positive"), by) as setup:
        by, spec = _metric(setup, by), setup.candidates[0].spec
        tuning = registry.entry(spec.model).tuning
        if in_formula or (tuning and tuning.name != parameter):
            tuning = None
        if tuning and tuning.path:
            errors, results = _along_path(setup, tuning.path, values, by)
            failures: dict[str, str] = {}
        else:
            names = [f"{parameter}={value}" for value in values]
            candidates = dict(zip(names, setup.candidates, strict=True))
            results, failures = run_candidates(setup, candidates)
            errors = [
                _errors(CvTask(setup, each), [results[name]], by)[0] if name in results else _FAILED
                for name, each in candidates.items()
            ]
    spec = replace(
        spec,
        options={k: v for k, v in spec.options.items() if k != parameter},
        search=spec.search and {k: v for k, v in spec.search.items() if k != parameter},
    )
    curve = _curve(
        setup, Candidate(formula, spec), parameter, values, by, errors, results, failures
    )

    order = list(range(len(values)))  # the simplest first
    if all(isinstance(value, Real) for value in values):
        falling = tuning is not None and tuning.larger_is_simpler
        order.sort(key=values.__getitem__, reverse=falling)
    losses = -curve.held_out if METRICS[by].higher_is_better else curve.held_out
    order = [place for place in order if not np.isnan(losses[place])] or order
    best = min(order, key=losses.__getitem__)
    near = (place for place in order if losses[place] <= losses[best] + curve.std_error[best])
    return Flexibility(**vars(curve), best=values[best], one_se=values[next(near, best)])


@checks_keywords
def learning_curve(
    formula: str,
    data: object,
    model: str | Spec = "auto",
    *,
    sizes: Iterable[float] = (0.1, 0.2, 0.4, 0.6, 0.8, 1.0),
    folds: int | str = 10,
    repeats: int = 1,
    groups: str | None = None,
    time: str | None = None,
    by: str | None = None,
    rng: Rng = 0,
    **options: Any,
) -> Curve:
    """Cross-validate a model on growing shares of each fold's training rows.

    Parameters
    ----------
    formula, data, model, folds, repeats, groups, time, rng, **options
        As in `cross_validate`.
    sizes : list of float
        Each training row's chance of being used, above 0 and up to 1. The samples are nested.
    by : str, optional
        The metric: by default "deviance" for `glm`, `poisson` and `ordinal`; otherwise
        "error_rate" for classes and "mse" for numbers.

    Returns
    -------
    Curve
        Along `rows`, the mean number that were trained on.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.learning_curve("mpg ~ weight", "example:auto", sizes=[0.5, 1]).values[-1]
    353
    """
    splitting = Splitting(folds, repeats, groups, time, rng)
    shares = distinct_values("sizes", sizes)
    if not all(isinstance(share, Real) and 0 < float(share) <= 1 for share in shares):
        raise BetahatError("sizes are shares of the training rows, above 0 and up to 1.")
    wanted = candidate_of(formula, model, options)
    n_rows, errors, results, failures = [], [], {}, {}
    with open_setup([wanted], data, splitting, options.get("positive"), by) as setup:
        by, task = _metric(setup, by), CvTask(setup, setup.candidates[0])
        for share in track(shares, len(shares), "Training sizes"):
            name, trained = f"size {share:g}", list[tuple[float, float]]()
            try:
                (result,) = run(replace(task, train=partial(_train_on, task, share, by, trained)))
            except BetahatError as error:
                failures[name] = str(error)
                continue
            nobs, training = np.mean(trained, axis=0).tolist()
            n_rows.append(round(nobs))
            errors.append([training, *estimate_of(result.repeat_results, by)])
            results[name] = result
    return _curve(setup, task.candidate, "rows", tuple(n_rows), by, errors, results, failures)


def _curve(
    setup: CvSetup,
    candidate: Candidate,
    parameter: str,
    values: tuple[Any, ...],
    by: str,
    errors: Sequence[Sequence[float]],
    results: Mapping[str, CvResult],
    failures: Mapping[str, str],
) -> Curve:
    """Assemble a curve from each value's `_errors`, and issue the warnings of its fits."""
    failed = failure_notes(failures)
    if not results:
        raise DataError(failed[-1])
    warnings = warn(*failed, *merge_across_models({k: x.warnings for k, x in results.items()}))
    n_unscored = {name: count_unscored(x.repeat_results) for name, x in results.items()}
    n_held_out = next(iter(results.values())).repeat_results[0].pooled.nobs
    facts = row_facts(setup.rows.census.nobs, n_held_out, n_unscored, dropped_fact(setup.notes))
    facts += measure_facts(None, setup.deviance_name)
    training, held_out, std_error = np.array(errors).T
    folds, notes = setup.folds.description, (*setup.notes, *warnings)
    return Curve(
        *candidate, parameter, values, by, training, held_out, std_error, folds, facts, notes
    )


def _metric(setup: CvSetup, by: str | None) -> str:
    return setup.metric(by, for_classes="error_rate", for_numbers="mse")


def _training_errors(task: CvTask, fit: Model, table: Table, by: str) -> list[float]:
    setup = task.setup
    held = score_fit(task, fit, table, FoldScorer(setup.design, setup.event, setup.deviance))
    return [metrics_of(each.sums)[by] if each.sums else np.nan for each in held or ()]


def _errors(task: CvTask, results: Sequence[CvResult], by: str) -> list[list[float]]:
    """Return each setting's training error, held-out error and standard error."""
    table = task.setup.rows.table
    with collecting_warnings():  # the fits to the folds gave the same warnings
        fit = task.candidate.fit(table, task.setup.positive)
    pairs = zip(_training_errors(task, fit, table, by), results, strict=True)
    return [[training, *estimate_of(result.repeat_results, by)] for training, result in pairs]


def _along_path(
    setup: CvSetup, path: TuningPath, values: Sequence[Any], by: str
) -> tuple[list[list[float]], dict[str, CvResult]]:
    """Fit each fold once, and predict from that fit at every value."""
    candidate = setup.candidates[values.index(path.value_to_fit(values))]
    task = CvTask(setup, candidate, predict=partial(_at_each, path, values), n_settings=len(values))
    results = run(task)
    return _errors(task, results, by), {"": results[0]}


def _at_each(path: TuningPath, values: Sequence[Any], model: Model, block: Block) -> list[Floats]:
    return list(path.predict(model, block, values))


def _train_on(
    task: CvTask, share: float, by: str, trained: list[tuple[float, float]], table: Table, seed: int
) -> tuple[Model, Table]:
    """Fit a share of a fold's training rows, and add their number and error to `trained`."""
    counts = task.setup.design.roles.counts

    def thin(batch: Batch) -> Batch:
        copies = amount(batch, counts)
        draws = uniforms(batch.row_numbers(), seed)
        kept = np.floor((share if copies is None else share * copies) + draws)
        columns = {**batch.columns, counts: kept} if counts else batch.columns
        return Batch(columns, batch.rows)[kept > 0]

    sample = table.then(thin)
    fit = task.candidate.fit(sample, task.setup.positive)
    trained.append((fit.nobs, _training_errors(task, fit, sample, by)[0]))
    return fit, sample
