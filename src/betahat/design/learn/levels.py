"""Learn the levels of a factor or the classes of a response."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, DataError, LimitError
from betahat.base.levels import (
    MISSING_LEVEL,
    OTHER_LEVEL,
    Label,
    date_text,
    order_labels,
    to_15_digits,
)
from betahat.design.expressions import State, as_labels, evaluate, field_of, learn, with_state
from betahat.design.missing.filling import with_label
from betahat.design.variables import RareLabels, Variable
from betahat.engine.quantiles import Learner
from betahat.formula import Call, Expr, bind, unwrapped, wrappers
from betahat.sources.batch import Batch, Field

_MOST_NUMBERED = 10_000  # levels, each of which is looked up for every batch


@dataclass(frozen=True, eq=False)
class LabelCounts:
    """How often each label occurs. Merging raises `refusal` past `limit` labels."""

    labels: Sequence[Label]
    totals: Floats
    limit: float
    refusal: BetahatError | None

    def __post_init__(self) -> None:
        if self.refusal and np.count_nonzero(self.totals) > self.limit:
            raise self.refusal

    def present(self) -> dict[Label, float]:
        """Return the totals of the labels that occur."""
        places = np.flatnonzero(self.totals)
        labels = [self.labels[place] for place in places.tolist()]
        return dict(zip(labels, self.totals[places].tolist(), strict=True))

    def merge(self, other: "LabelCounts") -> "LabelCounts":
        """Add the totals of other rows, by label."""
        if self.labels is other.labels or self.labels == other.labels:
            return LabelCounts(self.labels, self.totals + other.totals, self.limit, self.refusal)
        totals = self.present()
        for label, total in other.present().items():
            totals[label] = totals.get(label, 0.0) + total
        return LabelCounts(list(totals), np.array(list(totals.values())), self.limit, self.refusal)


def learn_levels(
    expr: Expr,
    state: State,
    field: Field,
    limit: float,
    refusal: BetahatError | None,
    fields: Mapping[str, Field] | None = None,
    impute: bool = False,
) -> Generator[Any, Any, dict[Label, float]]:
    """Learn the labels that occur, in order, with their totals; raise `refusal` past `limit`.

    `fields` describes the columns, for an expression that crosses factors. With `impute`, a gap is
    the level (missing), which comes last.
    """
    kinds = {part: field_of(part, fields or {}) for part in _crossed(expr)} | {expr: field}

    def count(batch: Batch, counts: Floats | None) -> tuple[LabelCounts, ...]:
        tallies = []
        for part in kinds:
            column = as_labels(evaluate(part, batch, state))
            if impute and part == expr:
                column = with_label(column, MISSING_LEVEL)
            codes, size = column.codes, len(column.labels)
            if codes.min(initial=0) < 0:  # a column may keep its gaps, as in is.na(g)
                codes = np.where(codes < 0, np.intp(size), codes)
            totals = np.bincount(codes, counts, size)[:size]
            tallies.append(
                LabelCounts(column.labels, np.asarray(totals, np.float64), limit, refusal)
            )
        return tuple(tallies)

    found: dict[Expr, dict[Label, float]] = {}
    for (part, kind), tally in zip(kinds.items(), (yield count), strict=True):
        found[part] = _in_order(part, kind, tally.present(), state, found, impute)
    return found[expr]


def learn_call(expr: Call, state: State, fields: Mapping[str, Field]) -> Learner[tuple[float, ...]]:
    """Learn what a call needs: from its operand's numbers, or from its levels."""
    call = bind(expr)
    if call.learning and call.learning.learn:
        return (yield from learn(expr, state))
    (factor,) = call.operands
    assert isinstance(factor, Call) and call.function.remembers
    field = field_of(factor, fields)
    refusal = LimitError(
        f"{factor.text} has more than {_MOST_NUMBERED:,} levels, too many to number. Merge some."
    )
    found = yield from learn_levels(factor, state, field, _MOST_NUMBERED, refusal, fields)
    # As in R, factor() drops the levels that do not occur, unless it lists them.
    drops_unused = factor.function == "factor" and bind(factor).settings["levels"] is None
    if drops_unused or not field.declared:
        field = replace(field, declared=tuple(level for level in found if level != MISSING_LEVEL))
    return call.function.remembers(replace(field, numbered=False))  # places, even of codes


def with_fallback(variable: Variable, totals: Mapping[Label, float], least: int | None) -> Variable:
    """Give a factor its levels, pooling those under `least` rows, and one for new labels."""
    variable = replace(variable, rare=RareLabels.of(totals, least or 0))
    return with_levels(variable, *_pooled(variable.expr, totals, least or 0))


def with_levels(variable: Variable, totals: Mapping[Label, float], n_pooled: int) -> Variable:
    """Give a factor these levels. Other labels go to any pooled one, or else the commonest."""
    levels, n_pooled = tuple(totals), n_pooled if OTHER_LEVEL in totals else 0
    fallback = OTHER_LEVEL if n_pooled else max(levels, key=totals.__getitem__)
    return replace(variable, levels=levels, fallback=levels.index(fallback), n_pooled=n_pooled)


def _pooled(
    expr: Expr, totals: Mapping[Label, float], least: int
) -> tuple[dict[Label, float], int]:
    """Merge the levels with fewer than `least` rows as (other), and count them."""
    rare = {level: total for level, total in totals.items() if total < least}
    if not rare:
        return dict(totals), 0
    kept = {level: total for level, total in totals.items() if level not in rare}
    other = {OTHER_LEVEL: sum(rare.values()) + kept.pop(OTHER_LEVEL, 0.0)}
    has_ref = any(call.settings.get("ref") is not None for call in wrappers(expr))
    # A baseline that the user chose stays the baseline, among the others.
    return other | kept if has_ref and next(iter(totals)) in rare else kept | other, len(rare)


def _crossed(expr: Expr) -> Iterator[Expr]:
    """Yield the factors that an expression crosses, each after those that it crosses in turn."""
    if isinstance(core := unwrapped(expr), Call) and bind(core).function.crosses:
        for operand in bind(core).operands:
            yield from _crossed(operand)
            yield operand


def _in_order(
    expr: Expr,
    field: Field,
    totals: dict[Label, float],
    state: State,
    crossed: Mapping[Expr, Mapping[Label, float]],
    impute: bool,
) -> dict[Label, float]:
    n_missing = totals.pop(MISSING_LEVEL, 0.0) if impute else 0.0
    levels = list(order_labels(totals, field.declared))
    dated = field.kind == "date" or field.dated
    if dated or (isinstance(expr, Call) and float in map(type, levels)):
        named: dict[Label, float] = defaultdict(float)
        for level in levels:
            named[date_text(float(level)) if dated else to_15_digits(level)] += totals[level]
        totals, levels = named, list(named)
    if field.typed:
        require_one_spelling(expr, levels)
    if n_missing:
        totals[MISSING_LEVEL] = n_missing
        levels.append(MISSING_LEVEL)
    for part in (unwrapped(expr), *(call.expr for call in reversed(wrappers(expr)))):
        if isinstance(part, Call) and (call := with_state(part, state)).function.order:
            orders = [list(crossed[x]) for x in call.operands if call.function.crosses]
            levels = call.function.order(call, levels, orders)
    return {level: totals[level] for level in levels}


def require_one_spelling(expr: Expr, levels: Sequence[Label]) -> None:
    """Refuse typed levels that differ only in letter case."""
    spellings: dict[str, Label] = {}
    for level in levels:
        if (other := spellings.setdefault(str(level).casefold(), level)) != level:
            raise DataError(
                f"{expr.text!r} has both {other!r} and {level!r}, which differ only in letter "
                f"case. Write lower({expr.source}) to merge them, or C({expr.source}) to keep "
                "them apart."
            )
