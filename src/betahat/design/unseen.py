"""Find the labels of new rows that a fit never saw, and say what becomes of them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from scipy.special import bdtrc

from betahat.base.arrays import Bools
from betahat.base.errors import UnseenLevelError, counted, listing, require_choice
from betahat.base.levels import label_text
from betahat.design.encoding import Encoding
from betahat.design.expressions import as_labels, evaluate
from betahat.design.groups import Key
from betahat.design.missing.complete_cases import either
from betahat.design.variables import POOLED_ARE_UNSEEN, RareLabels, Variable
from betahat.sources.batch import Batch, Column, is_missing

# None refuses a new level, unless `impute`, `lump` or a penalty has given it a prediction.
# A new group of a random term is predicted with no effect, except under "error".
Unseen: TypeAlias = Literal["error", "missing"] | None

_MOST_NAMED, _MOST_COUNTED = 5, 1000  # labels of one factor
# Gaps and new labels are warned of when so many would be this unlikely at twice the training odds.
_UNLIKELY = 0.01


def require_unseen(unseen: object) -> None:
    """Refuse an unknown way to treat unseen levels."""
    if unseen is not None:
        require_choice("unseen", unseen, ("error", "missing"))


def is_unusual(count: int, n_rows: int, training_share: float, n_tries: float = 1) -> bool:
    """Whether `count` of some new rows are clearly more than their share in training.

    A count that is the largest of `n_tries` must be that much less likely.
    """
    doubled = min(2 * training_share / (1 + training_share), 1.0)
    return count > 0 and (count > n_rows or n_tries * bdtrc(count - 1, n_rows, doubled) < _UNLIKELY)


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
    """Mark the complete rows whose levels the design has all seen, or `refuse` any other.

    New groups of random terms are refused too, but not marked.
    """
    found = list(_find(design, batch, response))
    if refuse and found:
        name, column, rows, variable = found[0]
        variable = variable or design.keys[name].variable
        raise variable.unseen_error(column, int(rows.argmax()), batch, variable is design.response)
    if refuse:
        require_known_groups(design, batch, "Correct it, or leave unseen= out")
    return ~either((own.rows for own in found), len(batch))


def require_known_groups(design: Encoding, batch: Batch, way_out: str) -> None:
    """Refuse a new group of a random term. A gap is not one."""
    for grouping in (term.grouping for term in design.random if term.grouping.keys):
        columns = [batch.columns[name] for name in grouping.columns]
        is_new = (grouping.codes(batch) < 0) & ~either(map(is_missing, columns), len(batch))
        if is_new.any():
            row = int(is_new.argmax())
            level = ":".join(_written(key, batch, row) for key in grouping.keys)
            raise UnseenLevelError(
                f"{grouping.name!r} has the unseen level {level!r} in {batch.row_name(row)}. "
                f"{way_out} to predict it with a random effect of zero."
            )


def _written(key: Key, batch: Batch, row: int) -> str:
    alone = as_labels(batch.columns[key.name][row : row + 1])
    label = alone.labels[alone.codes[0]]
    return label_text(key.variable.as_written(label) if key.dated else label)


class _Tally(NamedTuple):
    n_rows: int
    labels: dict[str, int]  # the rows of the commonest, in that order

    @classmethod
    def of(cls, n_rows: int, labels: Mapping[str, int]) -> "_Tally":
        ranked = sorted(labels.items(), key=lambda pair: (-pair[1], pair[0]))
        return cls(n_rows, dict(ranked[:_MOST_COUNTED]))

    def named(self) -> str:
        more = " and more" if len(self.labels) > _MOST_NAMED else ""
        return listing(sorted(list(self.labels)[:_MOST_NAMED])) + more

    def is_foretold(self, n_scored: int, rare: RareLabels | None) -> bool:
        """Whether these labels, together and each alone, are as rare as those that were pooled."""
        if rare is None or is_unusual(self.n_rows, n_scored, rare.share):
            return False
        n_tries = rare.share / rare.largest_share
        return not is_unusual(max(self.labels.values()), n_scored, rare.largest_share, n_tries)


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
            codes, counts = np.unique(new.codes, return_counts=True)
            commonest = np.argsort(-counts, kind="stable")[:_MOST_COUNTED]
            labels = [new.labels[code] for code in codes[commonest].tolist()]
            if variable or design.keys[name].dated:
                labels = list(map((variable or design.keys[name].variable).as_written, labels))
            pairs = zip(map(label_text, labels), counts[commonest].tolist(), strict=True)
            tallies[name] = _Tally.of(len(new.codes), dict(pairs))
        return cls(len(batch), tallies)

    def merge(self, other: "NewLabels") -> "NewLabels":
        """Count other rows too."""
        tallies = dict(self.tallies)
        for name, own in other.tallies.items():
            n_rows, labels = tallies.get(name, _Tally(0, {}))
            tallies[name] = _Tally.of(n_rows + own.n_rows, Counter(labels) + Counter(own.labels))
        return NewLabels(self.n_rows + other.n_rows, tallies)

    @property
    def counts(self) -> dict[str, int]:
        """The number of rows with a new label, by factor."""
        return {name: own.n_rows for name, own in self.tallies.items()}

    def names(self, design: Encoding) -> list[str]:
        """Name them, in a sentence for each factor."""
        pooled = {v.expr.text for v in design.variables if v.has_rare_labels} & {*self.tallies}
        sentences = [
            f"{'Rare or new' if name in pooled else 'New'} in {name!r}: {own.named()}."
            for name, own in self.tallies.items()
        ]
        return [*sentences, POOLED_ARE_UNSEEN] if pooled else sentences

    def notes(self, design: Encoding) -> list[str]:
        """Say how they were scored, unless they are as few as the training rows' rare labels."""
        variables = {variable.expr.text: variable for variable in design.variables}
        notes = []
        for name, own in self.tallies.items():
            variable = variables.get(name)
            if not own.is_foretold(self.n_rows, variable.rare if variable else None):
                kind = "rare or unseen" if variable and variable.has_rare_labels else "unseen"
                notes.append(
                    f"{name!r} has {kind} levels in {own.n_rows:,} of {counted(self.n_rows, 'row')}"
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
