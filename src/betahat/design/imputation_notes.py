"""Notes that count what `impute` and `lump` replaced, in training and in new rows."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from betahat.base.errors import counted
from betahat.base.levels import OTHER_LEVEL
from betahat.design.census import by_column
from betahat.design.encoding import Encoding
from betahat.design.expressions import evaluate, unfilled
from betahat.design.missing.complete_cases import either
from betahat.formula import columns_of
from betahat.sources.batch import Batch, is_missing


def training_notes(design: Encoding) -> list[str]:
    """Say, for the summary, what was filled in and pooled."""
    notes = []
    if design.filling and (gaps := +Counter(design.filling.n_filled)):
        exprs = {variable.expr for variable in design.variables}
        marks = design.filling.indicators.values()
        marked = ", marked by is.na()," if exprs.issuperset(marks) else ""
        notes.append(
            f"Filled in {counted(sum(gaps.values()), 'missing value')} ({by_column(gaps)}): "
            f"numbers with the median{marked} and labels with (missing). That is for "
            "prediction: estimates can be biased, and any standard errors treat filled values as "
            "known."
        )
    if pooled := {v.expr.text: v.n_pooled for v in design.variables if v.n_pooled}:
        notes.append(
            f"Pooled {counted(sum(pooled.values()), 'level')} with fewer than "
            f"{design.roles.lump:,} rows as {OTHER_LEVEL} ({by_column(pooled)})."
        )
    return notes


@dataclass(frozen=True, eq=False)
class ImputationCounts:
    """How many values of some rows a design replaces."""

    filled: Counter[str]  # by column, or by a call that has no value, such as cut()
    pooled: Counter[str]  # by factor
    averaged: Counter[str]  # by absorbed factor

    @classmethod
    def of(cls, design: Encoding, batch: Batch) -> "ImputationCounts":
        """Count them in rows that the design can score."""
        raw, filled, pooled = unfilled(batch).columns, Counter[str](), Counter[str]()
        imputed = design.filling.n_filled if design.filling else {}  # instruments may be absent
        gaps = {name: is_missing(raw[name]) for name in imputed if name in raw}
        filled.update({name: int(np.count_nonzero(rows)) for name, rows in gaps.items()})
        marks = design.filling.indicators.values() if design.filling else ()
        for variable in design.variables:
            if variable.fallback is None or variable.expr in marks:
                continue
            column = evaluate(variable.expr, batch, design.state)
            inputs = (gaps[name] for name in columns_of(variable.expr) if name in gaps)
            unknown = (variable.own_codes(column) < 0) & ~either(inputs, len(batch))
            n_blank = int(np.count_nonzero(unknown & is_missing(column)))
            filled[variable.expr.text] += n_blank
            pooled[variable.expr.text] += int(np.count_nonzero(unknown)) - n_blank
        averaged = {
            own.name: int(np.count_nonzero(own.codes(batch) < 0)) for own in design.absorbed
        }
        return cls(+filled, +pooled, +Counter(averaged))

    def merge(self, other: "ImputationCounts") -> "ImputationCounts":
        """Count other rows too."""
        return ImputationCounts(
            self.filled + other.filled, self.pooled + other.pooled, self.averaged + other.averaged
        )

    def notes(self) -> list[str]:
        """Give one note that counts them, or none if there are none."""
        parts = []
        if self.filled:
            values = counted(self.filled.total(), "missing value")
            parts.append(f"Filled in {values} ({by_column(self.filled)}).")
        if self.pooled:
            labels = counted(self.pooled.total(), "rare or unseen label")
            parts.append(
                f"Pooled {labels} ({by_column(self.pooled)}) as {OTHER_LEVEL}, or where the model "
                "has no such level, as the commonest."
            )
        if self.averaged:
            parts.append(f"Gave unknown groups the average effect ({by_column(self.averaged)}).")
        return [" ".join(parts)] if parts else []


def indicator_advice(design: Encoding, columns: Collection[str]) -> str:
    """Say how to fit without those of some troublesome columns that `impute` added, if any."""
    marks = design.filling.indicators.values() if design.filling else ()
    # With several classes, a coefficient's name starts with its class.
    added = [m for m in marks if any(name.endswith(f"{m.text}[True]") for name in columns)]
    if not added:
        return ""
    removal = " ".join(f"- {mark.source}" for mark in added)
    return (
        " impute=True adds is.na() to mark gaps, and a few gaps can then decide a prediction by "
        f"themselves. To fill them in unmarked, end the terms with `{removal}`; or use ridge."
    )
