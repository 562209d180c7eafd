"""Notes that count what `impute` and `lump` replaced, in training and in new rows."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from betahat.base.errors import counted
from betahat.base.levels import MISSING_LEVEL, OTHER_LEVEL, label_text
from betahat.design.census import by_column
from betahat.design.encoding import Encoding
from betahat.design.expressions import evaluate, unfilled
from betahat.design.missing.complete_cases import either
from betahat.design.unseen import is_unusual
from betahat.formula import Call, columns_of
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
    """How many gaps in some rows a design fills."""

    n_rows: int
    filled: Counter[str]  # by column, or by a call that has no value, such as cut()
    averaged: Counter[str]  # by absorbed factor, for a gap or a new combination of known levels

    @classmethod
    def of(cls, design: Encoding, batch: Batch) -> "ImputationCounts":
        """Count them in rows that the design can score."""
        raw, filled, averaged = unfilled(batch).columns, Counter[str](), Counter[str]()
        imputed = design.filling.n_filled if design.filling else {}
        gaps = {name: is_missing(raw[name]) for name in design.inputs if name in imputed}
        filled.update({name: int(np.count_nonzero(rows)) for name, rows in gaps.items()})
        for variable in design.variables:
            if variable.fallback is None or not isinstance(variable.expr, Call):
                continue
            blank = is_missing(evaluate(variable.expr, batch, design.state))
            inputs = (gaps[name] for name in columns_of(variable.expr) if name in gaps)
            filled[variable.expr.text] += int(np.count_nonzero(blank & ~either(inputs, len(batch))))
        for own in design.absorbed:
            if (unknown := own.codes(batch) < 0).any():
                columns = ((key, batch.columns[key.name]) for key in own.keys)
                new = ((key.codes(column) < 0) & ~is_missing(column) for key, column in columns)
                averaged[own.name] = int(np.count_nonzero(unknown & ~either(new, len(batch))))
        return cls(len(batch), +filled, +averaged)

    def merge(self, other: "ImputationCounts") -> "ImputationCounts":
        """Count other rows too."""
        return ImputationCounts(
            self.n_rows + other.n_rows, self.filled + other.filled, self.averaged + other.averaged
        )

    def notes(self, design: Encoding) -> list[str]:
        """Tell of the gaps that are clearly more than the training rows had."""
        shares, notes = design.filling.shares if design.filling else {}, []
        for name, count in self.filled.items():
            if is_unusual(count, self.n_rows, shares.get(name, 0.0)):
                rows = f"{count:,} of {counted(self.n_rows, 'row')}"
                before = f", against {shares[name]:.1%} in training" if name in shares else ""
                notes.append(f"Filled in {name!r} {_filler(design, name)} in {rows}{before}.")
        if self.averaged:
            notes.append(f"Gave unknown groups the average effect ({by_column(self.averaged)}).")
        return notes


def _filler(design: Encoding, name: str) -> str:
    """Say what a column's gaps, or a call's, are scored as."""
    filling, label = design.filling, None
    if filling and name in filling.medians:
        return "with its median"
    if filling:
        label = filling.labels.get(name)
    for variable in design.variables if label in (None, MISSING_LEVEL) else ():
        if variable.expr.text == name and variable.levels and variable.fallback is not None:
            has_own = MISSING_LEVEL in variable.levels
            label = MISSING_LEVEL if has_own else variable.levels[variable.fallback]
    return f"as {label_text(MISSING_LEVEL if label is None else label)!r}"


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
