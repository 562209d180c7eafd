"""The rows, folds and deviance that several cross-validated models share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from betahat.assess.candidates import Candidate
from betahat.assess.deviance import CommonDeviance, UnitDeviance
from betahat.base import limits
from betahat.base.errors import BetahatError, require_choice
from betahat.base.levels import Label, positive_index
from betahat.base.notes import SkippedLines
from betahat.design import Encoding, Roles, Rows
from betahat.design.census import usable
from betahat.design.learn.groups import learn_groupings
from betahat.design.learn.opening import complete_rows, opened_for
from betahat.design.subsets import formula_of, without_random, without_terms
from betahat.formula import Expr, parse
from betahat.formula.inverses import inverse_of
from betahat.metrics.catalog import metric_names
from betahat.metrics.inputs import is_alphabetical_guess
from betahat.models import registry, specs
from betahat.models.responses import choose_model, prepared
from betahat.models.rivals import null_spec, takes_many_columns
from betahat.models.specs import Spec
from betahat.resampling.assign_folds import group_sizes
from betahat.resampling.splitting import Folds, Splitting, make_folds
from betahat.results.back_transform import Scale, require_inverse, require_scale
from betahat.sources import Table
from betahat.sources.table import Source


@dataclass(frozen=True, eq=False)
class CvSetup:
    """The rows that every candidate can use. Its design says what the responses are."""

    rows: Rows
    folds: Folds
    candidates: list[Candidate]  # with "auto" resolved to a model
    classifies: bool
    common_deviance: CommonDeviance
    deviance: UnitDeviance | None  # the common one, if it is to be measured
    positive: Label | None  # as the user gave it
    notes: tuple[str, ...]
    scale: Scale = "response"  # "original" only if some response is to be transformed back

    @property
    def design(self) -> Encoding:
        """The design that gives the response, weights and counts for scoring every candidate."""
        return self.rows.design

    @property
    def classes(self) -> tuple[Label, ...]:
        """The response's classes; none if it is a number."""
        return self.design.classes if self.classifies else ()

    @property
    def deviance_name(self) -> str | None:
        """Which deviance is measured, if any is."""
        return self.deviance.name if self.deviance else None

    @property
    def event(self) -> int:
        """The place of the positive class, where there are two."""
        return positive_index(self.classes, self.positive) if len(self.classes) == 2 else 0

    @property
    def positive_is_guess(self) -> bool:
        """Whether only alphabetical order says which of two classes is positive."""
        return is_alphabetical_guess(self.classes, self.positive)

    def metric(self, by: str | None, *, for_classes: str, for_numbers: str) -> str:
        """Check the metric `by`, or return the default for this kind of response."""
        common = self.common_deviance.measure.metric
        if by is None and self.common_deviance.is_default:
            return common
        if by is None:
            return for_classes if self.classes else for_numbers
        require_choice("by", by, [*metric_names(for_classes=self.classifies), common])
        return by

    def rows_for(self, candidate: Candidate, table: Table) -> Rows:
        """Encode `table` with the design that a candidate learns from all the rows."""
        design, roles = self.design, candidate.spec.roles.for_estimates()
        is_narrow = design.width <= limits.COEFFICIENTS
        if is_narrow and (design.formula, design.roles) == (candidate.formula, roles):
            return Rows(design, table, self.rows.census)
        with prepared(candidate.formula, table, roles, classifies=self.classifies) as rows:
            return rows


def null_model(design: Encoding, wanted: Spec, classifies: bool) -> Candidate:
    """Return the model of a design's response that has only an intercept and any offsets."""
    null = null_spec(wanted, len(design.classes) if classifies else 0)
    return Candidate(formula_of(without_random(design), (), intercept=True), null)


def reserved_columns(candidates: Sequence[Candidate], splitting: Splitting) -> list[str]:
    """List the columns that `.` leaves out: weights, clusters, folds and the like."""
    roles = [name for each in candidates for name in each.spec.roles.named().values()]
    tuning = [name for each in candidates for name in Splitting.of(each.spec.options).columns]
    return [*roles, *splitting.columns, *tuning]


def with_inner_folds(candidate: Candidate, splitting: Splitting) -> Candidate:
    """Give a self-tuning model's inner folds the outer groups or time, unless it has its own."""
    spec = candidate.spec
    tuning = registry.entry(spec.model).tuning
    tunes = tuning and tuning.is_chosen(spec.options.get(tuning.name))
    if not (tunes and "groups" in registry.option_names(spec.model)):
        return candidate
    if Splitting.of(spec.options).columns:
        return candidate
    outer = {"groups": splitting.groups, "time": splitting.time}
    return candidate._replace(spec=specs.spec(spec, **{k: x for k, x in outer.items() if x}))


@contextmanager
def open_setup(
    candidates: Sequence[Candidate],
    data: object,
    splitting: Splitting,
    positive: Label | None,
    by: str | None = None,
    scale: Scale | None = "response",
    *,
    wide: bool = False,
) -> Iterator[CvSetup]:
    """Read the data once, keep the rows that all candidates can use, and choose the folds.

    `wide` allows as many columns as a penalised model takes, even if no candidate is one.
    """
    formulas = list(dict.fromkeys(parse(each.formula).text for each in candidates))
    response = _common_response(formulas, scale)
    back_transforms = any(parse(formula).response != response for formula in formulas)
    roles = _shared_roles(candidates)
    reserved = reserved_columns(candidates, splitting)
    grouping = (name for each in candidates for name in each.spec.roles.labels())
    labels = [name for name in (*grouping, splitting.groups, splitting.column) if name]
    of_classes = all(each.has_classes for each in candidates)
    with opened_for(formulas, data, reserved, labels=labels, classes=of_classes) as table:
        notes: tuple[str, ...] = ()
        # What `impute` and `lump` learn is left to each fold.
        shares_design = len(formulas) == 1 and not back_transforms
        shares_design &= not any(c.spec.roles.imputation_options() for c in candidates)
        shares_design &= not parse(formulas[0]).model  # which has no shortcuts to use it
        if not shares_design or set(reserved) != set(roles.named().values()):
            strict = {parse(c.formula).text for c in candidates if not c.spec.roles.impute}
            imputed = set(formulas) - strict
            table, notes, _ = complete_rows(table, formulas, reserved, imputed, roles.counts)
        formula = formulas[0] if shares_design else f"{response.source} ~ 1"
        resolved = _resolve_auto(candidates, table, roles)
        classifies = _classifies(resolved, formula, table, roles)
        asked, splitting = splitting, _grouped_by_cluster(splitting, candidates)
        table, units = (table, None) if asked.columns else _with_sampling_units(table, candidates)
        table, order = _with_row_order(table, splitting, candidates)
        wide |= any(takes_many_columns(each.spec.model) for each in resolved)
        with prepared(formula, table, roles, classifies=classifies, penalized=wide) as rows:
            given = (each.spec.options.get("positive") for each in candidates)
            positive = next((x for x in (positive, *given) if x is not None), None)
            if positive is not None and rows.design.n_classes != 2:
                raise BetahatError("positive= is for a response of two classes. Leave it out.")
            splitting = _grouped_by_random_terms(splitting, formulas, rows)
            resolved = [with_inner_folds(each, splitting) for each in resolved]
            groups, time = units or splitting.groups, order or splitting.time
            folds = make_folds(replace(splitting, groups=groups, time=time), rows)
            rows = _with_class_order(rows, resolved) if classifies else rows
            n_classes = len(rows.design.classes) if classifies else 0
            common = CommonDeviance.of([each.spec for each in resolved], n_classes)
            yield CvSetup(
                rows=rows,
                folds=folds,
                candidates=resolved,
                classifies=classifies,
                common_deviance=common,
                deviance=common.measure if common.is_shown or by == "deviance" else None,
                positive=positive,
                notes=(*notes, *_for_summary(rows.notes, data)),
                scale="original" if back_transforms else "response",
            )


def _for_summary(notes: Sequence[str], data: object) -> list[str]:
    """Leave the lines that an open source skips to a fit's summary, as it serves many calls."""
    is_open = isinstance(data, Source)
    return [SkippedLines(x) if is_open and x.startswith("Skipped") else x for x in notes]


def _common_response(formulas: Sequence[str], scale: Scale | None) -> Expr:
    """Return the response that all are judged on. With no `scale`, undo differing transforms."""
    if scale is not None:
        require_scale(scale)
    responses = [parse(formula).response for formula in formulas]
    if scale == "original":
        responses = [require_inverse(response).column for response in responses]
    elif scale is None and len(set(responses)) > 1:
        responses = [found.column if (found := inverse_of(x)) else x for x in responses]
    for formula, response in zip(formulas, responses, strict=True):
        if response != responses[0]:
            raise BetahatError(
                f"{formula!r} has another response than {parse(formulas[0]).response.text!r}, so "
                "their errors cannot be compared. Give every formula the same left side, or "
                "logarithms or square roots of one column with scale='original'."
            )
    return responses[0]


def _with_class_order(rows: Rows, candidates: Sequence[Candidate]) -> Rows:
    """Order the classes by the `order` option of the first model that has one."""
    for _, spec in candidates:
        if spec.options.get("order") is not None:
            null = specs.refit(null_spec(spec, 0), without_terms(rows)).design
            return rows.with_class_order(null.classes)
    return rows


def _grouped_by_cluster(splitting: Splitting, candidates: Sequence[Candidate]) -> Splitting:
    """Keep clusters whole unless told how to split, since a split cluster leaks into training."""
    clusters = {name for each in candidates for name in each.spec.roles.clusters}
    if splitting.columns or not clusters:
        return splitting
    if len(clusters) > 1:
        raise BetahatError(
            "There is more than one column of clusters. Pass groups= to say what stays together."
        )
    return replace(splitting, groups=clusters.pop())


def _with_sampling_units(table: Table, candidates: Sequence[Candidate]) -> tuple[Table, str | None]:
    """Add a column that numbers a survey's clusters, whose labels each stratum may reuse."""
    roles = next((x.spec.roles for x in candidates if x.spec.roles.strata), None)
    if roles is None or roles.cluster is None:
        return table, None
    columns = roles.cluster_columns(roles.cluster)
    (units,) = learn_groupings(table.where(lambda x: usable(x, columns)), [columns], {})
    table = table.with_numbers(units.name, units.codes)
    return replace(table, hidden=(*table.hidden, units.name)), units.name


def _with_row_order(
    table: Table, splitting: Splitting, candidates: Sequence[Candidate]
) -> tuple[Table, str | None]:
    """Add a time if HAC errors say that the rows are a series, whose neighbours would leak."""
    is_series = any(each.spec.options.get("vcov") == "HAC" for each in candidates)
    if not is_series or splitting.columns or splitting.folds == "loo" or splitting.repeats > 1:
        return table, None
    name = "the order of the rows"
    table = table.with_numbers(name, lambda batch: np.asarray(batch.rows, np.float64))
    return replace(table, hidden=(*table.hidden, name)), name


def _grouped_by_random_terms(
    splitting: Splitting, formulas: Sequence[str], rows: Rows
) -> Splitting:
    """Keep whole the random factor with the fewest levels, which of nested ones is the outermost.

    There are then no more folds than it has levels.
    """
    groupings = [term.columns for formula in formulas for term in parse(formula).random]
    if splitting.columns or not groupings:
        return splitting
    singles = [own[0] for own in groupings if len(own) == 1]
    names = singles or groupings[0]
    sizes = {name: group_sizes(rows.table, name, rows.design) for name in dict.fromkeys(names)}
    n_levels = {name: len(own.keys) if own else math.inf for name, own in sizes.items()}
    # Either column keeps a:b whole. Holding out one of two levels would leave no variance to fit.
    name = max(n_levels, key=n_levels.__getitem__)
    if enough := [own for own in singles if n_levels[own] > 2]:
        name = min(enough, key=n_levels.__getitem__)
    if not isinstance(splitting.folds, str):
        splitting = replace(splitting, folds=int(max(2, min(splitting.folds, n_levels[name]))))
    return replace(splitting, groups=name)


def _shared_roles(candidates: Sequence[Candidate]) -> Roles:
    """Return the roles that all models are scored with. Weights apply only if all share them."""
    first, *others = (each.spec.roles for each in candidates)
    if any((roles.counts, roles.trials) != (first.counts, first.trials) for roles in others):
        raise BetahatError(
            "The models differ in counts or trials, so they describe different rows. Pass those "
            "once, beside the models."
        )
    alike = all(roles.weights == first.weights for roles in others)
    sampled = alike and first.sampled
    return Roles(first.weights if alike else None, first.counts, first.trials, sampled=sampled)


def _resolve_auto(candidates: Sequence[Candidate], table: Table, roles: Roles) -> list[Candidate]:
    """Give each candidate that names no model the one that suits its formula."""

    def chosen(each: Candidate) -> Spec:
        own = replace(roles, impute=each.spec.roles.impute)
        return specs.resolve_auto(each.spec, each.formula, table, own)[0]

    return [x._replace(spec=chosen(x)) if x.spec.model == "auto" else x for x in candidates]


def _classifies(candidates: Sequence[Candidate], formula: str, table: Table, roles: Roles) -> bool:
    """Whether the models predict classes. Where they disagree, the response decides."""
    kinds = {specs.predicts_classes(each.spec, each.formula, table) for each in candidates}
    if len(kinds) == 1:
        return kinds.pop()
    return specs.predicts_classes(Spec(choose_model(formula, table, roles)[0]), formula, table)
