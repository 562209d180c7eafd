"""Score a model that was fitted on labelled codes, on rows that hold codes or labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from betahat.base.errors import DataError
from betahat.base.levels import Label, Labelled, code_of, label_text, loose_text
from betahat.design.encoding import Encoding
from betahat.formula import Name, columns_of, unwrapped
from betahat.formula.functions.values import as_labels, relabelled, spelled
from betahat.sources.batch import Batch, Field, Labels
from betahat.sources.table import Table


def needed_labels(design: Encoding, name: str) -> tuple[Label, ...]:
    """List the labelled levels of a column that scoring needs: all, if it is more than a factor."""
    if not (declared := design.fields[name].declared):
        return ()
    used = set(design.keys[name].labels) if name in design.keys else set()
    computed = list(design.offsets)
    for variable in (design.response, *design.variables):
        if unwrapped(variable.expr) == Name(name):
            used.update(variable.levels or ())
        else:
            computed.append(variable.expr)
    if any(name in columns_of(expr) for expr in computed):
        return declared
    return tuple(level for level in declared if level in used)


def with_value_labels(table: Table, name: str, fitted: Field) -> Table:
    """Read a column as the labelled codes that a model was `fitted` on, if it was."""
    own, levels = table.fields[name], fitted.declared or fitted.value_labels
    if not levels or own.kind == "date" or own.width is not None:
        return table
    by_name = {str(level): level for level in levels}
    by_code = {loose_text(code_of(level)): level for level in levels}
    # Stata's `encode` numbers each file's labels afresh, and then only the labels can be trusted.
    renumbered = any(
        isinstance(level, Labelled) and code_of(by_name.get(level, level)) != level.code
        for level in own.declared
    )
    relabel = _Relabelling(name, by_name, by_code, renumbered)
    if fitted.kind == "text":
        field = Field("text", tuple(levels), ordered=own.ordered, numbered=True)
        return replace(table.then(relabel, **{name: field}), close=table.close)
    # The option `missing` says which codes are missing, in place of their labels.
    no_answers = () if own.convention and own.convention.missing is not None else fitted.no_answers
    step = partial(_as_numbers, relabel, no_answers)
    field = own if own.kind == "number" else Field("number")
    return replace(table.then(step, **{name: field}), close=table.close)


def _as_numbers(relabel: "_Relabelling", no_answers: Sequence[float], batch: Batch) -> Batch:
    name, column = relabel.name, batch.columns[relabel.name]
    if isinstance(column, Labels):
        coded = as_labels(relabel(batch).columns[name])
        column = spelled(coded)
        if (words := np.isnan(column) & (coded.codes >= 0)).any():
            row = int(words.argmax())
            raise DataError(
                f"The model was fitted with numbers in {name!r}, but {batch.row_name(row)} holds "
                f"{coded.labels[coded.codes[row]]!r}, which is none of their labels. Correct it."
            )
    if no_answers:
        column = np.where(np.isin(column, no_answers), np.nan, column)
    return Batch({**batch.columns, name: column}, batch.rows)


@dataclass(frozen=True, eq=False)
class _Relabelling:
    name: str
    by_name: Mapping[str, Label]
    by_code: Mapping[str, Label]
    renumbered: bool

    def __call__(self, batch: Batch) -> Batch:
        column = relabelled(batch.columns[self.name], self._level)
        return Batch({**batch.columns, self.name: column}, batch.rows)

    def _level(self, label: Label) -> Label:
        if isinstance(label, str) and label in self.by_name:
            return self.by_name[label]
        if isinstance(label, Labelled) and self.renumbered:
            return str(label)
        code = int(label) if isinstance(label, bool) else code_of(label)
        for text in (loose_text(code), loose_text(code, numeric=True)):
            if text in self.by_code:
                return self.by_code[text]
        if isinstance(label, str):
            return label
        name = label_text(code)  # of a new code, which must not pass for a label such as "3"
        return Labelled(f"{name} ({name})" if name in self.by_name else name, code)
