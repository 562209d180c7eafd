"""Cross-validate several models on the same rows and folds."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from betahat.assess.candidates import Candidate, ModelChoice, named_candidates
from betahat.assess.cross_validation.cross_validate import CrossValidation
from betahat.assess.cross_validation.default_models import default_models
from betahat.assess.cross_validation.fold_metrics import estimate_of, metric_notes, over_repeats
from betahat.assess.cross_validation.out_of_fold import (
    failure_notes,
    merge_across_models,
    run_candidates,
)
from betahat.assess.cross_validation.setup import CvSetup, null_model, open_setup, reserved_columns
from betahat.assess.deviance import CommonDeviance
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, DataError, collecting_warnings, require_choice, warn
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label
from betahat.base.notes import printed
from betahat.base.options import OPTIONS, DataOptions, takes_options
from betahat.design import Roles
from betahat.design.learn.opening import opened_for
from betahat.design.plan import expand
from betahat.formula import parse
from betahat.metrics.arithmetic import ratio
from betahat.metrics.catalog import METRICS
from betahat.metrics.roc_curve import Roc
from betahat.models.rivals import plain_model
from betahat.models.specs import Spec, has_link
from betahat.resampling.seeds import Rng
from betahat.resampling.splitting import Splitting
from betahat.results.back_transform import Scale
from betahat.results.fit import Fit, as_fit
from betahat.results.model import has_classes
from betahat.sources import as_source

if TYPE_CHECKING:
    import polars as pl

BASELINE = "baseline"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Displayed):
    """Several models' errors on the same held-out rows; see `compare`."""

    formula: str
    by: str  # the metric that ranks them
    best: str  # never the null model, nor a separated fit while there is another
    results: Mapping[str, CrossValidation]  # the best first, the null model among them
    differences: Mapping[str, tuple[float, float]]  # from the best, with paired standard errors
    failures: Mapping[str, str]  # why each other model could not be fitted
    reserved: tuple[str, ...]  # the columns that `.` left out
    positive: Label | None  # as the user gave it
    notes: tuple[str, ...]
    passed_over: tuple[str, ...] = ()  # separated fits that would otherwise be the best

    @property
    def best_spec(self) -> Spec:
        """The best model and its options."""
        return self.results[self.best].spec

    @property
    def best_formula(self) -> str:
        """The best model's formula."""
        return self.results[self.best].formula

    @property
    def subject(self) -> str:
        """The formula that all the models share; or else what they predict."""
        fitted = [each.formula for name, each in self.results.items() if name != BASELINE]
        if len(set(fitted)) == 1:
            return fitted[0]
        responses = dict.fromkeys(parse(formula).response.text for formula in fitted)
        return f"{len(set(fitted))} formulas for {' and '.join(responses)}"

    @property
    def rocs(self) -> dict[str, Roc]:
        """For two classes, each model's out-of-fold ROC curve."""
        found = {name: each.roc for name, each in self.results.items() if name != BASELINE}
        return {name: roc for name, roc in found.items() if roc}

    @property
    def within_2_se(self) -> list[str]:
        """The other models whose difference from the best is within two standard errors."""
        gaps = self.differences.items()
        return [name for name, (gap, error) in gaps if name != self.best and abs(gap) <= 2 * error]

    def roc(self, model: str | None = None) -> Roc:
        """Return the out-of-fold ROC curve of `model`, by default the best."""
        if (roc := self._result(model).roc) is None:
            raise DataError(
                "A ROC curve, or a threshold by costs, needs a response of two classes, and "
                f"{self.best_formula!r} has none. Leave out any costs or threshold."
            )
        return roc

    def threshold(
        self,
        model: str | None = None,
        *,
        cost_fp: float | None = None,
        cost_fn: float | None = None,
        sensitivity: float | None = None,
    ) -> float:
        """Choose a threshold from 0 to 1 from out-of-fold predictions; see `Roc.best_threshold`."""
        roc = self.roc(model)
        best = roc.best_threshold(cost_fp=cost_fp, cost_fn=cost_fn, sensitivity=sensitivity)
        if best < 0 and not (roc.negatives.values[0] > 0 and roc.positives.values[0] > 0):
            # No threshold calls a probability of 0 positive, so choose among those from 0 up.
            if sensitivity is not None:
                raise DataError(
                    f"No threshold reaches a sensitivity of {sensitivity}, as this model gives "
                    "some positive rows a probability of 0. Ask for less, or name another model."
                )
            sides = (roc.negatives, roc.positives)
            low, high = (
                replace(s, values=np.where(s.values > 0, s.values, -np.inf)) for s in sides
            )
            bounded = replace(roc, negatives=low, positives=high)
            best = bounded.best_threshold(cost_fp=cost_fp, cost_fn=cost_fn)
        return min(max(best, 0.0), 1.0)

    def refit(
        self,
        data: object,
        model: str | None = None,
        *,
        cost_fp: float | None = None,
        cost_fn: float | None = None,
        sensitivity: float | None = None,
    ) -> Fit:
        """Fit `model`, by default the best, to all of `data`.

        Given costs or a sensitivity, the fit keeps the `threshold` chosen for them.
        """
        result = self._result(model)
        aims = {"cost_fp": cost_fp, "cost_fn": cost_fn, "sensitivity": sensitivity}
        aimed = any(aim is not None for aim in aims.values())
        threshold = self.threshold(model, **aims) if aimed else None
        source = as_source(data)
        reserved = [name for name in self.reserved if source.find(name)]
        candidate = Candidate(result.formula, result.spec)
        labels = set(reserved).difference(result.spec.roles.weight_columns().values())
        with (
            collecting_warnings() as alerts,
            opened_for(
                [result.formula], source, reserved, labels=labels, classes=candidate.has_classes
            ) as table,
        ):
            fit = candidate.fit(table, self.positive, smear=True, is_final=True)
        warn(*(alert for alert in alerts if alert not in self.notes))  # the comparison gave those
        if threshold is None or not has_classes(fit):
            return as_fit(fit)
        return as_fit(fit.with_threshold(threshold, threshold_note(**aims)))

    def tidy(self) -> "pl.DataFrame":
        """Return a Polars frame with a row for each model, the best first.

        After `model` and the metrics come the `std_error` of the metric `by`, its `difference`
        from the best, the paired `difference_std_error`, and the `reason` for any failure.
        """
        import polars as pl

        return frame(self.tidy_columns()).with_columns(pl.col("reason").cast(pl.String))

    def tidy_columns(self) -> dict[str, Any]:
        """Return the columns of `tidy`, without loading Polars."""
        results, blanks = self.results.values(), [None] * len(self.failures)
        columns = {k: [each.metrics[k] for each in results] for k in self._result(None).metrics}
        columns["std_error"] = [each.std_errors[self.by] for each in results]
        for place, heading in enumerate(("difference", "difference_std_error")):
            columns[heading] = [self.differences[name][place] for name in self.results]
        return {
            "model": [*self.results, *self.failures],
            **{heading: [*values, *blanks] for heading, values in columns.items()},
            "reason": [*[None] * len(results), *self.failures.values()],
        }

    @property
    def unfair_metrics(self) -> set[str]:
        """Those that are not shown unless they rank: R² would credit a model with its offset."""
        has_offset = any(each.has_offset for each in self.results.values())
        return {"r_squared"} - {self.by} if has_offset else set()

    def summary(self) -> Summary:
        """Describe the folds, the table and the best model."""
        columns = {k: v[: len(self.results)] for k, v in self.tidy_columns().items()}
        columns["paired SE"] = columns.pop("difference_std_error")
        hidden = {"reason", "std_error", *({"mse"} - {self.by}), *self.unfair_metrics}
        shown = {k: v for k, v in columns.items() if k not in hidden}
        best = self.results[self.best]
        closing = [("Best", f"{self.best}, with {self.by} {number(best.metrics[self.by])}")]
        if self.by == "deviance" and BASELINE in self.results:
            left = ratio(best.metrics[self.by], self.results[BASELINE].metrics[self.by])
            closing.append(
                ("Deviance explained", f"{number(1 - float(left), 4)} of the null model's")
            )
        if close := self.within_2_se:
            closing.append(("Within 2 SE", ", ".join(close)))
        failed = failure_notes(self.failures)
        title = f"Comparison of models: {self.subject}"
        facts = best.facts({name: each.n_unscored for name, each in self.results.items()})
        return Summary(title, facts, [Grid(shown)], closing, printed([*failed, *self.notes]))

    def _result(self, model: str | None) -> CrossValidation:
        if model is not None:
            require_choice("model", model, self.results)
        return self.results[self.best if model is None else model]


@checks_keywords
@takes_options
def compare(
    formula: str,
    data: object,
    models: Iterable[ModelChoice] | Mapping[str, ModelChoice] | None = None,
    *,
    folds: int | str = 10,
    repeats: int = 1,
    groups: str | None = None,
    time: str | None = None,
    by: str | None = None,
    scale: Scale | None = None,
    positive: Label | None = None,
    rng: Rng = 0,
    **options: Unpack[DataOptions],
) -> Comparison:
    """Cross-validate models on the same rows and folds, beside the null model (no predictors).

    The options from `trials` on are given to every model, and each fold learns `impute` and `lump`
    from its own training rows.

    Parameters
    ----------
    formula : str
        Used by each model that does not bring its own.
    data : frame, dict, path or source
        The rows. One that any model lacks a value for is left out for all.
    models : list or dict, optional
        Names, specs, scikit-learn estimators, formulas or (formula, model) pairs; a dict names
        them. By default, the models that suit the response and the shape of the data.
    folds, repeats, groups, time, rng
        As in `cross_validate`.
    by : str, optional
        The metric that ranks the models: by default "deviance" if some are `glm`, `poisson` or
        `ordinal` and all share one deviance; otherwise "brier_score" for classes and "rmse"
        for numbers. A scikit-learn estimator, or a model that fails, does not change it.
    scale : {"response", "original"}, optional
        "original" judges fits to log(y) and the like by their predictions of y. That is the
        default when the formulas' responses are different transforms of one column.
    positive : label, optional
        The event, of two classes.

    Returns
    -------
    Comparison
        With `tidy()`, `best`, `threshold(cost_fn=...)` and `refit(data, cost_fn=...)`.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.compare("mpg ~ weight", "example:auto", ["ols", "mpg ~ weight + year"]).best
    'mpg ~ weight + year'
    """
    splitting = Splitting(folds, repeats, groups, time, rng)
    shared = Roles.of(options).options()
    named = named_candidates(formula, ["auto"] if models is None else models, BASELINE)
    # Options are checked model by model, so that one that lacks them is listed with the reason.
    wanted = [
        c._replace(spec=replace(c.spec, options={**shared, **c.spec.options}))
        for c in named.values()
    ]
    with open_setup(wanted, data, splitting, positive, by, scale, wide=models is None) as setup:
        is_chosen = by is not None
        by = setup.metric(by, for_classes="brier_score", for_numbers="rmse")
        names = [
            candidate.spec.model if name == "auto" else name
            for name, candidate in zip(named, setup.candidates, strict=True)
        ]
        candidates, notes = dict(zip(names, setup.candidates, strict=True)), list(setup.notes)
        if models is None:
            candidates, left_out = default_models(setup, splitting)
            notes += left_out
        candidates[BASELINE] = _baseline(setup)
        found, failures = run_candidates(setup, candidates)
        if failures and setup.deviance and not is_chosen:  # a model that failed has no say
            fitted = [candidates[name].spec for name in found if name != BASELINE]
            common = CommonDeviance.of(fitted, len(setup.classes))
            if common.is_default and common.measure.is_same(setup.deviance):
                by = common.measure.metric
        results = {k: CrossValidation.of(setup, candidates[k], x) for k, x in found.items()}
        suspects = (name for name, result in found.items() if result.some_separated)
        separated = [name for name in suspects if _is_separated(setup, candidates[name])]
    if not results.keys() - {BASELINE}:
        reasons = " ".join(f"{name}: {why}" for name, why in failures.items() if name != BASELINE)
        raise DataError(f"No model could be fitted. {reasons}")
    warnings = merge_across_models({name: result.warnings for name, result in found.items()})
    warn(*warnings)
    remarks = {name: metric_notes(each.repeat_results) for name, each in results.items()}
    notes += [*warnings, *merge_across_models(remarks)]

    sign = -1 if METRICS[by].higher_is_better else 1
    estimates = [estimate_of(each.repeat_results, by)[0] for each in results.values()]
    losses = np.nan_to_num(sign * np.array(estimates), nan=np.inf)
    order = [list(results)[place] for place in np.argsort(losses, kind="stable")]
    models_in_order = [name for name in order if name != BASELINE]
    best = next((name for name in models_in_order if name not in separated), models_in_order[0])
    if order[0] == BASELINE:
        notes.append("No model beats the null model ('baseline'), which has no predictors.")
    if passed_over := models_in_order[: models_in_order.index(best)]:
        order = [name for name in order if name not in passed_over]
        order[order.index(best) + 1 : order.index(best) + 1] = passed_over
        notes.append(
            f"Passed over {', '.join(passed_over)} as the best, despite a better {by}: a separated "
            "fit has infinite estimates, and calls some outcomes impossible."
        )
    return Comparison(
        formula=formula,
        by=by,
        best=best,
        results={name: results[name] for name in order},
        differences={name: paired_difference(results[name], results[best], by) for name in order},
        failures=failures,
        reserved=tuple(reserved_columns(wanted, splitting)),
        positive=setup.positive,
        notes=tuple(notes),
        passed_over=tuple(passed_over),
    )


def threshold_note(
    cost_fp: float | None = None, cost_fn: float | None = None, sensitivity: float | None = None
) -> str:
    """Say how `Comparison.threshold` chooses, given these costs or this sensitivity."""
    if sensitivity is not None:
        aim = f"to find {100 * sensitivity:g}% of the positive cases with the fewest false alarms"
    else:
        missed, alarm = (1 if cost is None else cost for cost in (cost_fn, cost_fp))
        aim = f"for the least cost when a missed case costs {missed:g} and a false alarm {alarm:g}"
    aims = {"cost_fp": cost_fp, "cost_fn": cost_fn, "sensitivity": sensitivity}
    given = ", ".join(f"{name}={value}" for name, value in aims.items() if value is not None)
    return f"The threshold was chosen from out-of-fold predictions, {aim} ({given})."


def _is_separated(setup: CvSetup, candidate: Candidate) -> bool:
    """Whether the fit to all rows, which is the one that would be used, is separated."""
    with collecting_warnings(), suppress(BetahatError):  # the folds gave the same warnings
        return candidate.fit(setup.rows.table, setup.positive).is_separated
    return True  # it could not be fitted, and its folds were separated


def _baseline(setup: CvSetup) -> Candidate:
    """Return the model with no predictors. Under a link, it keeps offsets that all models have."""
    design = replace(setup.design, offsets=())
    amounts = design.roles.weight_columns()
    spec = Spec(plain_model(len(setup.classes)), amounts)
    if tau := setup.common_deviance.measure.tau:
        spec = Spec("quantile", {"tau": tau} | amounts)
    linked = [each.spec for each in setup.candidates if has_link(each.spec)]
    if (
        linked
        and setup.deviance_name
        and setup.common_deviance.is_shown
        and setup.scale == "response"
    ):
        table = setup.rows.table
        first, *others = (expand(parse(c.formula), table, ())[0].offsets for c in setup.candidates)
        if shared := tuple(offset for offset in first if all(offset in own for own in others)):
            columns = {name for name, option in OPTIONS.items() if option.column}
            own = {k: v for k, v in linked[0].options.items() if k not in columns}
            design, spec = replace(design, offsets=shared), Spec(linked[0].model, own | amounts)
    return null_model(design, spec, setup.classifies)


def paired_difference(one: CrossValidation, best: CrossValidation, by: str) -> tuple[float, float]:
    """Return how a metric differs from the best, with a standard error from paired folds."""
    gap = one.metrics[by] - best.metrics[by]
    metric = "mse" if by in ("rmse", "r_squared") else by
    pairs = zip(one.repeat_results, best.repeat_results, strict=True)
    _, error = over_repeats([own.mean(metric, minus=other) for own, other in pairs])
    if by == "r_squared":  # 1 − MSE / variance, and both models have the same variance
        return gap, error * (1 - one.metrics[by]) / (one.metrics["mse"] or np.nan)
    # A difference of roots is the difference of their squares over their sum.
    return gap, error / (one.metrics[by] + best.metrics[by]) if by == "rmse" and error else error
