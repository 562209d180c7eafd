"""From a formula and data to an encoding and the rows that it can use."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from betahat.base import limits, tuning
from betahat.base.errors import BetahatError, listing, warn
from betahat.base.levels import Label
from betahat.base.notes import Background
from betahat.design.block import Block
from betahat.design.encoding import Encoding
from betahat.design.expressions import State, stateful_calls
from betahat.design.groups import GroupTerm
from betahat.design.imputation_notes import training_notes
from betahat.design.layout import Term
from betahat.design.learn.centres import Centres, learn_sample, thinned
from betahat.design.learn.first_pass import EarlyPass
from betahat.design.learn.groups import learn_groupings, learn_key
from betahat.design.learn.imputation import learn_filling
from betahat.design.learn.levels import learn_call, learn_levels, with_fallback
from betahat.design.learn.profile_sample import by_exposure, learn_rows, sampling_of
from betahat.design.learn.references import with_named_references
from betahat.design.learn.refusals import level_limit, require_usable
from betahat.design.learn.sample_design import learn_sample_design, with_mean_weight_of_one
from betahat.design.learn.survey import Survey, learn_calls, learn_rule, run_learners, survey
from betahat.design.missing.complete_cases import Completeness
from betahat.design.missing.filling import Filling
from betahat.design.plan import Plan, plan_of, request_of
from betahat.design.profile_sample import ProfileSample
from betahat.design.reader import open_to_learn, uses_of
from betahat.design.roles import NO_ROLES, Roles, refuse_pair
from betahat.design.rows import Rows
from betahat.design.sample_design import SampleDesign
from betahat.design.subsets import instruments_apart
from betahat.design.variables import Variable
from betahat.formula import Expr, Name, columns_of, parse
from betahat.sources import as_source
from betahat.sources.batch import Batch, concatenate
from betahat.sources.table import LocalRows, Table

# Names of learners, which no expression is spelled as.
_FIRST_PASS, _KEY, _SAMPLE, _PROFILED = " first pass", " key ", " sample", " profiled"


@contextmanager
def prepare(
    formula: str,
    data: object,
    roles: Roles = NO_ROLES,
    *,
    response: Literal["number", "classes"] = "number",
    whole_counts: bool = True,
    first_pass: Callable[[Block], object] | None = None,
    most: int = limits.COEFFICIENTS,
    absorbs: bool = False,
    reml: bool = False,
    instrumented: bool = False,
) -> Iterator[Rows]:
    """Open the data, learn the encoding, and give the usable rows until the block is left.

    `first_pass` is a function that the model will give to `Rows.reduce`; see `EarlyPass`. Fixed
    effects are refused, unless the caller says that it `absorbs` them, and so are coefficients
    past the `most` that it takes. Random terms and smooths are refused, unless it fits by `reml`,
    and instruments unless it is `instrumented`.
    """
    parsed = parse(formula)
    if not absorbs:
        parsed.require_no_effects("This")
    if not (instrumented if parsed.first_stage else reml):
        parsed.require_suits("This")
    parsed.require_no_instruments()
    if not roles.paired:
        refuse_pair(parsed.response)
    source, classifies = as_source(data), response == "classes" and not roles.paired
    request = request_of(parsed, source, roles, classifies, whole_counts, most)
    with open_to_learn(source, request.columns, request.valued) as table:
        plan, filling = plan_of(request, table.fields), None
        drawn = learn_sample_design(table, roles) if roles.is_survey else None
        if roles.impute:
            table, filling = _imputed(plan, table)
        learn = partial(_learn, plan, filling, drawn)
        # The top rows would not have every group, nor give the mean of the weights.
        first_pass = None if request.groups or roles.sampled else first_pass
        start = EarlyPass.of(table, learn, first_pass) if first_pass else None
        rows = with_mean_weight_of_one(learn(start.table if start else table, first_pass, start))
        with rows.limit_blas_threads():
            yield rows


def levels_of(
    rows: Rows, name: str, *, limit: float = np.inf, refusal: BetahatError | None = None
) -> tuple[Label, ...]:
    """List a column's labels in one pass; see `learn_levels`."""
    learner = learn_levels(Name(name), {}, rows.table.fields[name], limit, refusal)
    return tuple(run_learners(rows.table, rows.design.roles, {name: learner})[name])


def recentred(rows: Rows) -> Rows:
    """Choose centres for some of the rows that an encoding was learned from."""
    design = replace(rows.design, centre=np.empty(0))
    step = max(1, rows.census.n_rows // tuning.CENTRE_SAMPLE_ROWS)
    sample = concatenate(rows.reduce_batches(lambda batch: [batch[np.arange(0, len(batch), step)]]))
    return replace(rows, design=replace(design, centre=_centred(design, sample)[0].values))


def _imputed(plan: Plan, table: Table) -> tuple[Table, Filling]:
    """Learn what fills the predictors' gaps, and fill them."""
    request = plan.request
    response = request.formula.response
    rule = learn_rule(
        Completeness.of([response], plan.state, request.reserved), table, request.roles
    )
    filling = learn_filling(table, request.inputs, rule, request.roles)
    return filling.table(table, [*columns_of(response), *request.reserved]), filling


def _learn(
    plan: Plan,
    filling: Filling | None,
    drawn: SampleDesign | None,
    table: Table,
    first_pass: Callable[[Block], object] | None = None,
    start: EarlyPass | None = None,
) -> Rows:
    rule = learn_rule(plan.rule, table, plan.request.roles)
    learned = _survey(plan, rule, table, start)
    found, request = learned.survey, plan.request
    design = with_named_references(_encoding(plan, learned, filling), found.table)
    if rule.computed:
        own = design.completeness(request.roles).computed
        design = replace(design, unchosen=tuple(call for call in rule.computed if call not in own))
    sample = found.learned[_SAMPLE]
    require_usable(design, request, found, sample)
    notes, (centres, block) = _notes(design, found), _centred(design, sample)
    totals = learned.levels[request.formula.response].values() if request.classifies else ()
    census = found.census.of_training(tuple(totals), learned.profiled)
    design = replace(design, centre=centres.values, sample=drawn)
    if n_endogenous := request.terms.n_endogenous:
        design = instruments_apart(design, len(plan.instruments), n_endogenous)
    rows = Rows(design, found.table, census, notes, unfiltered=table)
    if first_pass and block and len(block) == census.n_rows:  # the sample is all the rows
        return rows.with_summary(first_pass, first_pass(block))
    return start.give(rows, found.learned[_FIRST_PASS], centres) if start else rows


class _Learned(NamedTuple):
    survey: Survey
    state: State
    levels: Mapping[Expr, Mapping[Label, float]]  # of each factor, with their counts
    profiled: ProfileSample


def _survey(plan: Plan, rule: Completeness, table: Table, start: EarlyPass | None) -> _Learned:
    """Take the census, and learn transforms, levels and the keys of groups in the same pass.

    What one transform learns may be needed to learn the next, or a factor's levels. Those wait.
    """
    request, fields = plan.request, table.fields
    roles, response = request.roles, request.formula.response
    state = {**plan.state, **rule.state}

    def levels_learner(expr: Expr) -> Generator[Any, Any, dict[Label, float]]:
        return learn_levels(
            expr,
            state,
            plan.results[expr],
            *level_limit(expr, request),
            fields,
            impute=roles.impute and expr != response,
        )

    levels: dict[Any, Any] = {expr: levels_learner(expr) for expr in plan.factors}
    profiled, n_profiled, exposure = sampling_of(plan)
    exposed: list[Expr] = []
    if exposure and not (isinstance(table.store, LocalRows) and table.store.n_rows <= n_profiled):
        exposed = [expr for expr in plan.factors if expr != response]
        levels |= {(_PROFILED, x): by_exposure(levels_learner(x), exposure, state) for x in exposed}
    first, *later = stateful_calls(plan.calls, known=state) or [[]]
    levels_wait = bool(first and stateful_calls(plan.factors, known=state))
    learners: dict[Any, Any] = {_KEY + n: learn_key(n, fields[n]) for n in request.group_columns}
    learners |= {call.source: learn_call(call, state, fields) for call in first}
    learners[_SAMPLE], learners[_PROFILED] = learn_sample(), learn_rows(profiled, n_profiled)
    if not levels_wait:
        learners |= levels
    if start:
        learners[_FIRST_PASS] = start.learner()
    size = start.guess.block_rows if start else None
    found = survey(
        table, request.columns, plan.checked, roles, learners, request.whole_counts, size, rule
    )
    found.census.require_squares()
    # The learners of levels hold this dict, so it is updated in place.
    state |= {call.source: found.learned[call.source] for call in first}
    state |= learn_calls(later, state, found.table, roles)
    totals = run_learners(found.table, roles, levels) if levels_wait else found.learned
    counts = {expr: totals[expr] for expr in plan.factors}
    exposures = {expr: totals[_PROFILED, expr] for expr in exposed}
    sample = ProfileSample(found.learned[_PROFILED], counts, exposure, exposures)
    return _Learned(found, state, counts, sample)


def _encoding(plan: Plan, learned: _Learned, filling: Filling | None) -> Encoding:
    """Complete a plan with what was learned, all but the centres. Instruments are terms so far."""
    request, response = plan.request, plan.request.formula.response
    roles = request.roles
    variables = dict(plan.variables)
    for expr, totals in learned.levels.items():
        if expr == response or not (roles.impute or roles.lump):
            variables[expr] = variables[expr].with_levels(tuple(totals))
        else:
            least = roles.lump if plan.results[expr].kind == "text" else None
            variables[expr] = with_fallback(variables[expr], totals, least)
    predictors, terms = {expr: variables[expr] for expr in request.predictors}, list(plan.terms)
    n_exogenous = len(terms) - request.terms.n_endogenous
    terms, last = terms[:n_exogenous], (*plan.instruments, *terms[n_exogenous:])
    # `impute` adds a column to mark each number's gaps, unless the formula has or removes it.
    for mark in filling.indicators.values() if filling else ():
        if mark not in request.terms.removed:
            predictors.setdefault(mark, Variable(mark, (False, True)))
            alone = (list(predictors).index(mark),)
            if all(term.variables != alone for term in (*terms, *last)):
                terms.append(Term(alone, (False,)))
    return Encoding(
        formula=request.formula.text,
        response=variables[response],
        n_classes=len(learned.levels[response]) if request.classifies else 0,
        variables=tuple(predictors.values()),
        terms=(*terms, *last),
        intercept=plan.intercept,
        offsets=request.terms.offsets,
        roles=roles,
        state=learned.state,
        fields=plan.fields,
        ranges=learned.survey.census.ranges,
        centre=np.empty(0),
        groups=_group_terms(plan, learned.survey) if request.groups else (),
        filling=filling,
    )


def _group_terms(plan: Plan, found: Survey) -> tuple[GroupTerm, ...]:
    groups = plan.request.groups
    keys = {name: found.learned[_KEY + name] for name in plan.request.group_columns}
    distinct = list(dict.fromkeys(group.columns for group in groups))
    groupings = dict(zip(distinct, learn_groupings(found.table, distinct, keys), strict=True))
    return tuple(
        GroupTerm(group.kind, groupings[group.columns], slopes, group.slopes.intercept)
        for group, slopes in zip(groups, plan.slopes, strict=True)
    )


def _centred(design: Encoding, sample: Batch) -> tuple[Centres, Block | None]:
    """Find centres, if a constant or fixed effects can take up the shift, and centre the sample."""
    layout = design.layout
    if not (layout.unit or design.absorbed):
        return Centres(np.empty(0), np.empty(0)), None
    block = design.encode(thinned(sample, len(layout.places)))
    centres = Centres.of(block.dense)
    centres.values[0] = centres.values[layout.places < len(layout.unit)] = 0.0
    np.subtract(block.dense, centres.values[:, None], out=block.dense)
    return centres, block


def _notes(design: Encoding, found: Survey) -> tuple[str, ...]:
    alerts: list[str] = [*map(Background, found.table.notes)]
    census = found.census
    if census.n_dropped:
        response = design.response.expr
        required = {response.text, *columns_of(response), *design.roles.named().values()}
        imputable = () if design.filling else set(census.missing) - {*required, *design.keys}
        alerts += warn(census.dropped_note(imputable), kind="dropped_rows")
    if constant := [v.expr.text for v in design.variables if len(v.levels or ()) == 1]:
        alerts += warn(
            f"Only one level of {listing(constant)} occurs, so it explains nothing.",
            kind="single_level",
        )
    alerts += training_notes(design)
    dated = [name for name, field in design.fields.items() if field.kind == "date"]
    if dates := [name for name in dated if not uses_of(design)[name].as_labels]:
        alerts.append(Background(f"Dates count as days since 1970-01-01: {listing(dates)}."))
    if durations := [name for name in design.fields if found.table.fields[name].duration]:
        alerts.append(Background(f"Durations count as days: {listing(durations)}."))
    return tuple(alerts)
