"""What follows from a formula, a model's options and the columns' types, before any row is read.

A plan is cached, so a loop of small fits works all this out once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from betahat.base import tuning
from betahat.base.errors import DataError, FormulaError
from betahat.base.levels import are_labelled
from betahat.design.block import GroupKind
from betahat.design.census import Checked
from betahat.design.expressions import State, field_of, remembered, require_sensible, stateful_calls
from betahat.design.layout import Term
from betahat.design.missing.complete_cases import Completeness
from betahat.design.reader import as_response, columns_valued
from betahat.design.roles import NO_ROLES, Roles
from betahat.design.variables import Variable, exact_labels
from betahat.formula import (
    CONSTANTS,
    Call,
    Expr,
    Formula,
    Name,
    Terms,
    columns_of,
    full_coding,
    is_smooth,
    with_constants,
)
from betahat.sources.batch import Field
from betahat.sources.table import Source

_FACTOR_KINDS = ("text", "boolean")


class PlannedGroup(NamedTuple):
    """A group term whose levels are not yet known; see `GroupTerm`."""

    kind: GroupKind
    columns: tuple[str, ...]
    slopes: Terms = Terms(True, ())  # what varies by group, as the right side of a formula


@dataclass(frozen=True, eq=False)
class Request:
    """A formula expanded on a source's columns, and how a model takes its rows."""

    formula: Formula
    terms: Terms
    dotted: tuple[str, ...]  # the columns that only `.` brought in
    groups: tuple[PlannedGroup, ...]
    roles: Roles
    classifies: bool  # so the response is encoded as class codes
    whole_counts: bool
    most: int  # coefficients

    @cached_property
    def predictors(self) -> list[Expr]:
        """The distinct variables of the terms, then of any instruments or random slopes."""
        slopes = (term for group in self.groups for term in group.slopes.terms)
        terms = (*self.terms.terms, *self.terms.instruments, *slopes)
        return list(dict.fromkeys(expr for term in terms for expr in term))

    @cached_property
    def inputs(self) -> list[Expr]:
        """The predictors and offsets."""
        return [*self.predictors, *self.terms.offsets]

    @cached_property
    def group_columns(self) -> list[str]:
        """The distinct columns of the group terms."""
        return list(dict.fromkeys(name for group in self.groups for name in group.columns))

    @cached_property
    def reserved(self) -> list[str]:
        """The columns that group or weigh rows, in which a gap always leaves a row out."""
        return [*self.group_columns, *self.roles.named().values()]

    @cached_property
    def columns(self) -> list[str]:
        """All the columns to read."""
        names = _columns([self.formula.response, *self.inputs])
        return list(dict.fromkeys([*names, *self.reserved]))

    @cached_property
    def valued(self) -> set[str]:
        """Those of the columns that are used as more than labels."""
        exprs = [*as_response(self.formula.response, self.classifies), *self.inputs]
        return columns_valued(exprs) | {*self.roles.weight_columns().values()}


_cached_request = lru_cache(maxsize=64)(Request)


def request_of(
    formula: Formula,
    source: Source,
    roles: Roles,
    classifies: bool,
    whole_counts: bool,
    most: int,
) -> Request:
    """Expand a formula on a source. Its fixed effects are the first of the group terms."""
    terms, dotted = expand(formula, source, list(roles.named().values()))
    groups = (
        *(PlannedGroup("fixed", columns) for columns in formula.absorbed),
        *(PlannedGroup("random", *term) for term in terms.random),
    )
    if roles.by:
        if formula.absorbed:
            raise FormulaError(
                "by= cannot be combined with fixed effects after a |. Write the factors as terms, "
                "as in C(firm), or fit one group at a time with where=."
            )
        groups = (*groups, PlannedGroup("by", roles.by))
    return _cached_request(formula, terms, dotted, groups, roles, classifies, whole_counts, most)


@dataclass(frozen=True, eq=False)
class Plan:
    """A request that suits the types of its columns: an `Encoding`, less what only rows can say."""

    request: Request
    fields: Mapping[str, Field]  # of the columns read, as a model keeps them
    results: Mapping[Expr, Field]  # what the response and each predictor give
    variables: Mapping[Expr, Variable]  # of the same expressions, with no levels yet
    factors: tuple[Expr, ...]  # those of them that will have levels
    terms: tuple[Term, ...]
    instruments: tuple[Term, ...]
    slopes: tuple[tuple[Term, ...], ...]  # of each group term
    intercept: bool
    state: State  # what calls know with no rows, such as declared levels
    calls: tuple[Call, ...]  # the expressions that are more than a column, and so may learn
    rule: Completeness  # what a row must have
    checked: Checked


def plan_of(request: Request, fields: Mapping[str, Field]) -> Plan:
    """Plan a fit to columns of these types, or refuse."""
    schema = tuple(fields[name] for name in request.columns)
    labels = [label for field in schema for label in (*field.declared, *field.value_labels)]
    if len(labels) > tuning.CACHED_LEVELS:
        return _plan.__wrapped__(request, schema, ())
    return _plan(request, schema, exact_labels(labels))


@lru_cache(maxsize=64)
def _plan(request: Request, schema: tuple[Field, ...], _labels: tuple[object, ...]) -> Plan:
    fields = dict(zip(request.columns, schema, strict=True))
    response, terms = request.formula.response, request.terms
    results = {expr: field_of(expr, fields) for expr in (response, *request.predictors)}
    _require_suitable(request, results, fields)
    factors = dict.fromkeys(x for x in request.predictors if results[x].kind in _FACTOR_KINDS)
    exprs = [response, *request.inputs]
    # Under `impute`, a factor has a level for its gaps.
    needed = [x for x in exprs if not (request.roles.impute and x in factors and x != response)]
    if has_classes := request.classifies or results[response].kind in _FACTOR_KINDS:
        factors[response] = None
    if request.formula.smoothed:
        terms = _with_constant_slopes(terms, results)
    places = {expr: place for place, expr in enumerate(request.predictors)}

    def coded(side: Terms) -> tuple[Term, ...]:
        pairs = zip(side.terms, full_coding(side, factors.__contains__), strict=True)
        return tuple(Term(tuple(places[expr] for expr in term), full) for term, full in pairs)

    # Fixed effects hold a constant, so factors lose their baselines as they do beside one.
    absorbs = any(group.kind == "fixed" for group in request.groups)
    beside = replace(terms, intercept=terms.intercept or absorbs)
    exogenous = terms.terms[: -terms.n_endogenous]  # none are needed without instruments
    first_stage = coded(replace(beside, terms=exogenous + terms.instruments))
    return Plan(
        request=request,
        fields={name: _as_saved(field) for name, field in fields.items()},
        results=results,
        variables={
            expr: Variable(expr, None, own.width, own.single, own.sparse and isinstance(expr, Name))
            for expr, own in results.items()
        },
        factors=tuple(factors),
        terms=coded(beside),
        instruments=first_stage[len(exogenous) :],
        slopes=tuple(coded(group.slopes) for group in request.groups),
        intercept=terms.intercept and not absorbs,
        state=remembered(exprs, fields),
        calls=tuple(expr for expr in exprs if isinstance(expr, Call)),
        rule=Completeness.of(needed, remembered(needed, fields), request.reserved),
        checked=Checked(
            columns_of(response), _columns(request.inputs), has_classes, request.group_columns
        ),
    )


def _with_constant_slopes(terms: Terms, results: Mapping[Expr, Field]) -> Terms:
    """Add the term z beside s(x, by=z) if z is a number, since the smooth itself sums to zero."""
    added = []
    for smooth, by in (term for term in terms.terms if len(term) > 1 and is_smooth(term[0])):
        if results[by].width is not None:
            raise FormulaError(f"{smooth.text} varies by one column, and {by.text} has several.")
        if results[by].kind not in _FACTOR_KINDS:
            added.append((by,))
    return replace(terms, terms=tuple(sorted(dict.fromkeys([*terms.terms, *added]), key=len)))


def _require_suitable(
    request: Request, results: Mapping[Expr, Field], fields: Mapping[str, Field]
) -> None:
    """Refuse a response, power, offset or amount whose column is of the wrong kind."""
    response, terms, roles = request.formula.response, request.terms, request.roles
    for expr in (*results, *terms.offsets):
        require_sensible(expr, fields)
    if results[response].width is not None:
        raise FormulaError(f"The response {response.text!r} is a matrix. Fit one column at a time.")
    # The trials are worked out from each row alone, with nothing that was learned.
    if roles.paired and (stateful_calls([response]) or remembered([response], fields)):
        raise FormulaError(
            f"{response.text} must count each row's successes and failures from that row "
            "alone, with no summary of a column or numbering of its levels. Add columns for them."
        )
    for expr in (*terms.powered, *(x for term in terms.random for x in term.effects.powered)):
        if expr in results and results[expr].kind not in _FACTOR_KINDS:
            base = (expr.args[0] if is_smooth(expr) else expr).source
            raise FormulaError(
                f"In a formula, ^ crosses terms, so {expr.source}^2 is just {expr.source}. For a "
                f"power, write I({base}^2) or poly({base}, 2)."
            )
    columns = roles.weight_columns().items()
    amounts = {f"{roles.keyword(role)}={name!r}": fields[name] for role, name in columns}
    offsets = {f"offset({expr.text})": field_of(expr, fields) for expr in terms.offsets}
    for name, field in (amounts | offsets).items():
        if field.kind in _FACTOR_KINDS or field.width is not None:
            raise DataError(f"{name} must be one column of numbers. Convert it, or name another.")


def _as_saved(field: Field) -> Field:
    levels = field.declared if are_labelled(field.declared) else ()  # for new rows that hold codes
    return Field(
        field.kind,
        levels,
        single=field.single,
        width=field.width,
        typed=field.typed,
        convention=field.convention,
        value_labels=field.value_labels,
        no_answers=field.no_answers,
    )


def expand(
    formula: Formula, source: Source, reserved: Sequence[str]
) -> tuple[Terms, tuple[str, ...]]:
    """Expand a formula on a source's columns; also return those that only `.` brought in."""
    spelled = {source.resolve(name): name for name in formula.columns}
    unavailable, dot = list(map(source.resolve, reserved)), []
    if formula.has_dot:
        smoothed = [expr.name for expr in formula.smoothed if isinstance(expr, Name)]
        placed = (*columns_of(formula.response), *formula.group_columns, *smoothed)
        taken = {*map(source.resolve, (*placed, *formula.first_stage_columns)), *unavailable}
        dot = [name for name in source.names if name not in taken and name not in source.hidden]
    terms = formula.expand([spelled.get(name, name) for name in dot])
    if constants := [name for name in CONSTANTS if name in formula.text and not source.find(name)]:
        terms = _with_constants(terms, constants)
    return terms, tuple(name for name in dot if name not in spelled)


def _with_constants(terms: Terms, names: Sequence[str]) -> Terms:
    filled = partial(with_constants, names=names)
    return replace(
        terms,
        terms=tuple(tuple(map(filled, term)) for term in terms.terms),
        instruments=tuple(tuple(map(filled, term)) for term in terms.instruments),
        offsets=tuple(map(filled, terms.offsets)),
        random=tuple(x._replace(effects=_with_constants(x.effects, names)) for x in terms.random),
    )


def inputs_of(terms: Terms) -> list[Expr]:
    """List the variables of terms and instruments, the offsets, and those of random slopes."""
    slopes = (expr for term in terms.random for expr in inputs_of(term.effects))
    variables = (expr for term in (*terms.terms, *terms.instruments) for expr in term)
    return [*variables, *terms.offsets, *slopes]


def columns_read(formula: Formula, terms: Terms, roles: Roles = NO_ROLES) -> list[str]:
    """List the columns that a fit of a formula reads."""
    names = _columns([formula.response, *inputs_of(terms)])
    return list(dict.fromkeys([*names, *formula.group_columns, *roles.named().values()]))


def _columns(exprs: Sequence[Expr]) -> list[str]:
    return list(dict.fromkeys(name for expr in exprs for name in columns_of(expr)))
