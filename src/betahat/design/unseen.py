"""Find the labels of new rows that a fit never saw, and say what becomes of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from scipy.special import bdtrc

from betahat.base.arrays import Bools
from betahat.base.errors import counted, listing, require_choice
from betahat.base.levels import label_text
from betahat.design.encoding import Encoding
from betahat.design.expressions import as_labels, evaluate
from betahat.design.missing.complete_cases import either
from betahat.design.variables import Variable
from betahat.sources.batch import Batch, Column, is_missing

# None refuses a new level, unless `impute`, `lump` or a penalty has given it a prediction.
Unseen: TypeAlias = Literal["error", "missing"] | None

_MOST_NAMED = 5
# Gaps and new labels are warned of when so many would be this unlikely at twice the training odds.
_UNLIKELY = 0.01


def require_unseen(unseen: object) -> None:
    """Refuse an unknown way to treat unseen levels."""
    if unseen is not None:
        require_choice("unseen", unseen, ("error", "missing"))


def is_unusual(count: int, n_rows: int, training_share: float) -> bool:
    """Whether `count` of some new rows are clearly more than their share in training."""
    doubled = min(2 * training_share / (1 + training_share), 1.0)
    return count > 0 and (count > n_rows or bdtrc(count - 1, n_rows, doubled) < _UNLIKELY)


def stands_in(design: Encoding) -> bool:
    """Whether by default some unseen levels get a prediction, and not a refusal."""
    return design.scores_all or any(variable.takes_unseen for variable in design.variables)


class _Found(NamedTuple):
    """The rows of a batch in which one factor, or one column of groups, has a new label."""

    name: str
    column: Column
    rows: Bools
    variable: Variable | None  # None for a column of groups


def _find(design: Encoding, batch: Batch, response: bool = False) -> Iterator[_Found]:
    for variable in (*design.variables, design.response) if response else design.variables:
        if variable.levels is not None:
            column = evaluate(variable.expr, batch, design.state)
            if (rows := variable.is_unseen(column)).any():
                yield _Found(variable.expr.text, column, rows, variable)
    for name, key in design.strict_keys.items():
        column = batch.columns[name]
        if (rows := key.codes(column) < 0).any() and (rows := rows & ~is_missing(column)).any():
            yield _Found(name, column, rows, None)


def known_levels(
    design: Encoding, batch: Batch, response: bool = False, *, refuse: bool = False
) -> Bools:
    """Mark the complete rows whose levels the design has all seen, or `refuse` any other."""
    found = list(_find(design, batch, response))
    if refuse and found:
        name, column, rows, variable = found[0]
        variable = variable or design.keys[name].variable
        raise variable.unseen_error(column, int(rows.argmax()), batch)
    return ~either((own.rows for own in found), len(batch))


class _Tally(NamedTuple):
    n_rows: int
    labels: tuple[str, ...]  # the first few in alphabetical order, and one more if there is one

    def named(self) -> str:
        more = " and more" if len(self.labels) > _MOST_NAMED else ""
        return listing(self.labels[:_MOST_NAMED]) + more


@dataclass(frozen=True, eq=False)
class NewLabels:
    """The unseen labels of some rows, by factor."""

    n_rows: int
    tallies: dict[str, _Tally]

    @classmethod
    def of(cls, design: Encoding, batch: Batch) -> "NewLabels":
        """Count them in complete rows."""
        tallies = {}
        for name, column, rows, variable in _find(design, batch) if len(batch) else ():
            new = as_labels(column[rows])
            labels = [new.labels[code] for code in np.unique(new.codes).tolist()]
            if variable or design.keys[name].dated:
                labels = list(map((variable or design.keys[name].variable).as_written, labels))
            texts = sorted(map(label_text, labels))[: _MOST_NAMED + 1]
            tallies[name] = _Tally(len(new.codes), tuple(texts))
        return cls(len(batch), tallies)

    def merge(self, other: "NewLabels") -> "NewLabels":
        """Count other rows too."""
        tallies = dict(self.tallies)
        for name, own in other.tallies.items():
            n_rows, labels = tallies.get(name, (0, ()))
            first = sorted({*labels, *own.labels})[: _MOST_NAMED + 1]
            tallies[name] = _Tally(n_rows + own.n_rows, tuple(first))
        return NewLabels(self.n_rows + other.n_rows, tallies)

    @property
    def counts(self) -> dict[str, int]:
        """The number of rows with a new label, by factor."""
        return {name: own.n_rows for name, own in self.tallies.items()}

    def names(self) -> list[str]:
        """Name them, in a sentence for each factor."""
        return [f"New in {name!r}: {own.named()}." for name, own in self.tallies.items()]

    def notes(self, design: Encoding) -> list[str]:
        """Say how they were scored, but for the few that a long tail of rare labels foretold."""
        variables = {variable.expr.text: variable for variable in design.variables}
        notes = []
        for name, own in self.tallies.items():
            variable = variables.get(name)
            expected = variable.rare.new_share if variable and variable.rare else 0.0
            if is_unusual(own.n_rows, self.n_rows, expected):
                notes.append(
                    f"{name!r} has unseen levels in {own.n_rows:,} of {counted(self.n_rows, 'row')}"
                    f": {own.named()}. {_fate(design, name, variable)}"
                )
        return notes


def _fate(design: Encoding, name: str, variable: Variable | None) -> str:
    if design.by and name in design.by.columns:
        return "They have no fit."
    if variable is None or not variable.levels:
        return "They were given the average effect."
    if variable.fallback is None:
        return "They were given no effect."
    why = "with the rare levels" if variable.n_pooled else "the commonest level"
    return f"They were scored as {label_text(variable.levels[variable.fallback])!r}, {why}."
