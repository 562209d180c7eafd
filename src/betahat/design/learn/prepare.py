"""From a formula and data to a frozen design and the rows it can use."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from betahat.base.errors import BetahatError, listing, warn
from betahat.base.levels import Label, are_labelled
from betahat.design.block import Block
from betahat.design.census import Checked, Roles
from betahat.design.encoding import Encoding
from betahat.design.expressions import State, field_of, remembered, stateful_calls
from betahat.design.groups import GroupTerm, learn_groupings, learn_key
from betahat.design.layout import MAX_COEFFICIENTS, Term, place_terms
from betahat.design.learn.centres import Centres
from betahat.design.learn.expansion import NO_ROLES, columns_read, expand, expressions_of, valued_by
from betahat.design.learn.first_pass import HeadStart
from betahat.design.learn.levels import learn_call, learn_levels, with_fallback
from betahat.design.learn.references import with_named_references
from betahat.design.learn.refusals import (
    FACTOR_KINDS,
    refuse_rounded_ids,
    refuse_text_dates,
    require_distinct_names,
    require_levels,
    require_suitable,
    too_many_classes,
    too_many_labels,
    too_many_levels,
)
from betahat.design.learn.survey import Survey, survey, teach
from betahat.design.missing.complete_cases import Completeness, Restricted
from betahat.design.missing.impute import Filling, learn_filling
from betahat.design.missing.notes import training_notes
from betahat.design.rows import Rows
from betahat.design.trials import refuse_pair
from betahat.design.uses import open_to_learn, uses_of
from betahat.design.variables import Variable
from betahat.formula import (
    Call,
    Expr,
    Formula,
    Name,
    Terms,
    columns_of,
    full_coding,
    parse,
)
from betahat.sources import as_source
from betahat.sources.batch import Batch, Field
from betahat.sources.table import Table

_FIRST_PASS = " first pass"  # no variable is spelled so
_KEY = " key "


@contextmanager
def prepare(
    formula: str,
    data: object,
    roles: Roles = NO_ROLES,
    *,
    response: Literal["number", "classes"] = "number",
    whole_counts: bool = True,
    first_pass: Callable[[Block], object] | None = None,
    most: int = MAX_COEFFICIENTS,
    absorbs: bool = False,
) -> Iterator[Rows]:
    """Open the data, learn the design, and give the usable rows until the block is left.

    `first_pass` is a function that the model will give to `Rows.reduce`; see `head_start`. Fixed
    effects are refused, unless the caller says that it `absorbs` them, and so are coefficients
    past the `most` that it takes.
    """
    parsed = parse(formula)
    if not absorbs:
        parsed.require_no_effects("This")
    if parsed.absorbed:
        parsed.require_no_instruments()
        first_pass = None
    if roles.paired:
        response = "number"
    else:
        refuse_pair(parsed.response)
    source = as_source(data)
    terms, dotted = expand(parsed, source, list(roles.named().values()))
    names = columns_read(parsed, terms, roles)
    learn_from = partial(_learn, parsed, terms, dotted, names, roles, response, whole_counts, most)
    valued = valued_by(parsed, terms, response == "classes") | {*roles.amounts().values()}
    with open_to_learn(source, names, valued) as table:
        filling = None
        if roles.impute:
            table, filling = _imputed(parsed, terms, table, roles)
        learn_from = partial(learn_from, filling)
        start = HeadStart.of(table, learn_from, first_pass) if first_pass else None
        rows = learn_from(start.table if start else table, start)
        with rows.limit_blas_threads():
            yield rows


def completeness_of(
    formulas: Sequence[Formula],
    table: Table,
    roles: Roles,
    reserved: Sequence[str] = (),
    imputed: Collection[str] = (),
) -> Completeness:
    """Say what a row must have for all of some formulas, and for the `reserved` columns.

    Predictors may be missing if `roles` imputes, or their formula's text is among `imputed`.
    """
    columns = [*roles.named().values(), *reserved]
    exprs: list[Expr] = []
    for each in formulas:
        if roles.impute or each.text in imputed:
            exprs += [each.response, *map(Name, each.absorbed_columns)]
        else:
            exprs += expressions_of(each, expand(each, table, columns)[0])
    for expr in exprs:
        field_of(expr, table.fields)
    return _learn_completeness(exprs, columns, table, roles)


def _learn_completeness(
    exprs: Sequence[Expr], columns: Sequence[str], table: Table, roles: Roles
) -> Completeness:
    """Learn whatever decides which rows are usable, as quantiles do when they are breaks."""
    rule = Completeness.of(exprs, remembered(exprs, table.fields), columns)
    if isinstance(table, Restricted):
        rule = rule.also(table.rule)
    if not (rounds := stateful_calls(rule.computed, known=rule.state)):
        return rule
    plain = rule.before_learning()
    table = survey(table, plain.required, Checked(), roles, {}, False, rule=plain).table
    return replace(rule, state=_learn_in_turn(rounds, rule.state, table, roles))


def _imputed(formula: Formula, terms: Terms, table: Table, roles: Roles) -> tuple[Table, Filling]:
    """Learn what fills the predictors' gaps, and fill them."""
    exprs = [*(expr for term in terms.terms for expr in term), *terms.offsets]
    for expr in exprs:
        field_of(expr, table.fields)
    require_suitable(
        formula,
        terms,
        {formula.response: field_of(formula.response, table.fields)},
        table.fields,
        roles,
    )
    rule = completeness_of([formula], table, roles)
    filling = learn_filling(table, exprs, rule, roles)
    required = [*columns_of(formula.response), *formula.absorbed_columns, *roles.named().values()]
    return filling.table(table, required), filling


def _learn_in_turn(
    rounds: Sequence[Sequence[Call]], state: State, table: Table, roles: Roles
) -> State:
    for calls in rounds:
        learners = {call.source: learn_call(call, state, table.fields) for call in calls}
        state = {**state, **teach(table, roles, learners)}
    return state


def levels_of(
    rows: Rows,
    name: str,
    *,
    limit: float = np.inf,
    refusal: BetahatError | None = None,
) -> tuple[Label, ...]:
    """List a column's labels in one pass; see `learn_levels`."""
    learner = learn_levels(Name(name), {}, rows.table.fields[name], limit, refusal)
    return tuple(teach(rows.table, rows.design.roles, {name: learner})[name])


def _learn(
    formula: Formula,
    terms: Terms,
    dotted: Sequence[str],
    names: Sequence[str],
    roles: Roles,
    response: str,
    whole_counts: bool,
    most: int,
    filling: Filling | None,
    table: Table,
    start: HeadStart | None = None,
) -> Rows:
    exprs = list(dict.fromkeys(expr for term in terms.terms for expr in term))
    kinds = {expr: field_of(expr, table.fields) for expr in [formula.response, *exprs]}
    require_suitable(formula, terms, kinds, table.fields, roles)
    factors = {
        expr: too_many_levels(expr, most) for expr in exprs if kinds[expr].kind in FACTOR_KINDS
    }
    if roles.lump:
        factors = {expr: too_many_labels(expr) for expr in factors}
    if response == "classes" or kinds[formula.response].kind in FACTOR_KINDS:
        factors[formula.response] = too_many_classes(formula.response, response)

    # What a transform learns may be needed to learn the next, and levels come last of all.
    every = [*kinds, *terms.offsets]
    ids = formula.absorbed_columns
    # Under `impute`, a factor has a level for its gaps.
    needed = [x for x in every if not (filling and x in factors and x != formula.response)]
    rule = _learn_completeness(needed, [*ids, *roles.named().values()], table, roles)
    state = {**remembered(every, table.fields), **rule.state}
    levels = {
        expr.source: learn_levels(
            expr, state, kinds[expr], *limit, table.fields, expr not in needed
        )
        for expr, limit in factors.items()
    }
    calls = stateful_calls(every, known=state)
    first = {
        call.source: learn_call(call, state, table.fields) for call in (calls[0] if calls else ())
    }
    late = bool(calls and stateful_calls(factors, known=state))
    of_ids = {_KEY + name: learn_key(name, table.fields[name]) for name in ids}
    learners, size = of_ids | (first if late else first | levels), None
    if start:
        learners, size = learners | {_FIRST_PASS: start.learner()}, start.guess.block_rows
    inputs = {name for expr in (*exprs, *terms.offsets) for name in columns_of(expr)}
    tied = formula.response in factors
    checked = Checked(columns_of(formula.response), list(inputs), tied, formula.absorbed_columns)
    found = survey(table, names, checked, roles, learners, whole_counts, size, rule)
    found.census.require_squares()
    state |= {key: found.learned[key] for key in first}
    state |= _learn_in_turn(calls[1:], state, found.table, roles)
    learned = teach(found.table, roles, levels) if late else found.learned

    def frozen(expr: Expr) -> Variable:
        sparse = isinstance(expr, Name) and kinds[expr].sparse
        variable = Variable(expr, None, kinds[expr].width, kinds[expr].single, sparse)
        if expr not in factors:
            return variable
        if expr == formula.response or not roles.stand_ins():
            return replace(variable, levels=tuple(learned[expr.source]))
        least = roles.lump if kinds[expr].kind == "text" else None
        return with_fallback(variable, learned[expr.source], least)

    places = {expr: place for place, expr in enumerate(exprs)}
    # Fixed effects hold a constant, so factors lose their baselines as they do beside one.
    coding = full_coding(replace(terms, intercept=True) if ids else terms, factors.__contains__)
    keys = {name: found.learned[_KEY + name] for name in ids}
    totals = tuple(learned[formula.response.source].values()) if response == "classes" else ()
    groupings = learn_groupings(found.table, formula.absorbed, keys)
    design = Encoding(
        formula=formula.text,
        response=frozen(formula.response),
        n_classes=len(totals),
        variables=tuple(map(frozen, exprs)),
        terms=tuple(
            Term(tuple(places[expr] for expr in term), full)
            for term, full in zip(terms.terms, coding, strict=True)
        ),
        intercept=terms.intercept and not ids,
        offsets=terms.offsets,
        roles=roles,
        state=state,
        fields={name: _as_saved(table.fields[name]) for name in names},
        ranges=found.census.ranges,
        centre=np.empty(0),
        groups=tuple(GroupTerm("fixed", grouping) for grouping in groupings),
        filling=filling,
    )
    design = with_named_references(_with_indicators(design, terms.removed), found.table)
    own = design.completeness(roles).computed
    design = replace(design, unchosen=tuple(call for call in rule.computed if call not in own))
    place_terms(design.variables, design.terms, design.intercept, most)
    require_levels(design, dotted, found.census.nobs)
    require_distinct_names(design)
    if table.remote:
        refuse_text_dates(design, table)
    sample = found.sample.rows()
    refuse_rounded_ids(design, sample)
    notes, centres = _notes(design, found), _centres(design, sample)
    census = replace(found.census, class_totals=totals)
    rows = Rows(replace(design, centre=centres.values), found.table, census, notes)
    return start.give(rows, found.learned[_FIRST_PASS], centres) if start else rows


def _with_indicators(design: Encoding, removed: Collection[Expr]) -> Encoding:
    """End with a column that marks each number's gaps, unless the formula has or removes it."""
    if not design.filling:
        return design
    variables, terms = list(design.variables), list(design.terms)
    places = {variable.expr: place for place, variable in enumerate(variables)}
    present = {term.variables for term in terms}
    for mark in design.filling.indicators.values():
        if mark in removed:
            continue
        if mark not in places:
            places[mark] = len(variables)
            variables.append(Variable(mark, (False, True)))
        if (places[mark],) not in present:
            terms.append(Term((places[mark],), (False,)))
    return replace(design, variables=tuple(variables), terms=tuple(terms))


def _as_saved(field: Field) -> Field:
    levels = field.declared if are_labelled(field.declared) else ()  # for new rows that hold codes
    return Field(
        field.kind,
        levels,
        width=field.width,
        convention=field.convention,
        value_labels=field.value_labels,
        no_answers=field.no_answers,
    )


def _centres(design: Encoding, sample: Batch) -> Centres:
    """Centre a block's stored columns, if a constant or fixed effects can take up the shift."""
    layout = design.layout
    if not (layout.unit or design.absorbed):
        return Centres(np.empty(0), np.empty(0))
    centres = Centres.of(design.encode(sample).dense)
    centres.values[0] = centres.values[layout.places < len(layout.unit)] = 0.0
    return centres


def _notes(design: Encoding, found: Survey) -> tuple[str, ...]:
    alerts = list(found.table.notes)
    if found.census.n_dropped:
        response = design.response.expr
        required = {response.text, *columns_of(response), *design.roles.named().values()}
        imputable = () if design.filling else set(found.census.missing) - {*required, *design.keys}
        alerts += warn(found.census.dropped_note(imputable))
    if constant := [v.expr.text for v in design.variables if len(v.levels or ()) == 1]:
        alerts += warn(f"Only one level of {listing(constant)} occurs, so it explains nothing.")
    alerts += training_notes(design)
    uses = uses_of(design) if any(f.kind == "date" for f in design.fields.values()) else {}
    if dates := [n for n in uses if design.fields[n].kind == "date" and not uses[n].as_labels]:
        alerts.append(f"Dates count as days since 1970-01-01: {listing(dates)}.")
    if durations := [name for name in design.fields if found.table.fields[name].duration]:
        alerts.append(f"Durations count as days: {listing(durations)}.")
    return tuple(alerts)
