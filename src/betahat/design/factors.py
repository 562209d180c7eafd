"""Learn the levels of a factor or the classes of a response."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Floats
from betahat.design.expressions import State, as_labels, evaluate, with_state
from betahat.errors import BetahatError, DataError
from betahat.formula import Call, Expr, unwrapped, wrappers
from betahat.levels import Label, date_text, order_labels
from betahat.sources.batch import Batch, Field


@dataclass(frozen=True, eq=False)
class Tally:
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

    def merge(self, other: "Tally") -> "Tally":
        """Add the totals of other rows, by label."""
        if self.labels is other.labels or self.labels == other.labels:
            return Tally(self.labels, self.totals + other.totals, self.limit, self.refusal)
        totals = self.present()
        for label, total in other.present().items():
            totals[label] = totals.get(label, 0.0) + total
        return Tally(list(totals), np.array(list(totals.values())), self.limit, self.refusal)


def learn_levels(
    expr: Expr, state: State, field: Field, limit: float, refusal: BetahatError | None
) -> Generator[Any, Any, dict[Label, float]]:
    """Learn the labels that occur, in order, with their totals; raise `refusal` past `limit`."""

    def count(batch: Batch, counts: Floats | None) -> Tally:
        column = as_labels(evaluate(expr, batch, state))
        totals = np.bincount(column.codes, counts, len(column.labels))
        return Tally(column.labels, np.asarray(totals, np.float64), limit, refusal)

    totals = (yield count).present()
    levels = list(order_labels(totals, field.declared))
    if field.kind == "date" or field.dated:
        named: dict[Label, float] = defaultdict(float)
        for level in levels:
            named[date_text(float(level))] += totals[level]
        totals, levels = named, list(named)
    if field.typed:
        _require_one_spelling(expr, levels)
    for part in (unwrapped(expr), *(call.expr for call in reversed(wrappers(expr)))):
        if isinstance(part, Call) and (call := with_state(part, state)).function.order:
            levels = call.function.order(call, levels, [])
    return {level: totals[level] for level in levels}


def _require_one_spelling(expr: Expr, levels: Sequence[Label]) -> None:
    spellings: dict[str, Label] = {}
    for level in levels:
        if (other := spellings.setdefault(str(level).casefold(), level)) != level:
            raise DataError(
                f"{expr.text!r} has both {other!r} and {level!r}, which differ only in letter "
                f"case. Write lower({expr.source}) to merge them, or C({expr.source}) to keep "
                "them apart."
            )
