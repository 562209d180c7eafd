"""Factor labels: their order, their text, and which of two is the positive class."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self, TypeAlias

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import DataError, listing, quoted, suggestion

Label: TypeAlias = str | int | float | bool
Code: TypeAlias = str | int | float

FEW_LEVELS = 12  # more values than this are seldom meant as categories
MISSING_LEVEL, OTHER_LEVEL = "(missing)", "(other)"  # what `impute` and `lump` add
ANSWERS = frozenset({"yes", "no", "true", "false"})  # matched in any letter case

# Characters that word processors and web pages put in, and that a reader cannot tell apart.
_LOOKALIKES = str.maketrans("\u2018’“”–—\u2011", "''\"\"---", "\u200b\ufeff\xad\0")
_EVENTS = {
    frozenset(pair): pair[1]
    for pair in [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y")]
}


class Labelled(str):
    """A level of a Stata or SPSS file: a code, shown by its value label."""

    code: Code

    def __new__(cls, name: str, code: Code) -> Self:
        level = super().__new__(cls, name)
        level.code = code
        return level

    def __reduce__(self) -> tuple[object, ...]:
        return Labelled, (str(self), self.code)

    @property
    def value_label(self) -> str:
        """The label alone, without the code that is appended where two codes share a label."""
        return self.removesuffix(f" ({label_text(self.code)})")


def are_labelled(labels: Sequence[Label]) -> bool:
    """Whether some labels stand for codes."""
    return any(isinstance(label, Labelled) for label in labels)


def code_of(label: Label) -> Label:
    """Give the code that a value label stands for, and any other label as it is."""
    return label.code if isinstance(label, Labelled) else label


def to_15_digits(label: Label) -> Label:
    """Round a fraction as R does to name a level, so that 0.1 + 0.2 is 0.3."""
    if isinstance(label, float) and not label.is_integer():
        label = float(f"{label:.15g}")
        return int(label) if label.is_integer() else label
    return label


def label_text(label: Label) -> str:
    """Write a label so that 2, 2.0 and "2" give the same text, by which labels are matched."""
    if isinstance(label, float) and label.is_integer() and abs(label) < 1e21:
        return str(int(label))
    return str(label)


def date_text(days: float) -> str:
    """Write days since 1970 as an ISO date, with the time unless it is midnight."""
    whole, part = divmod(days, 1)
    moment = np.datetime64(int(whole), "D") + np.timedelta64(round(part * 86_400e6), "us")
    return str(np.datetime_as_string(moment, unit="auto"))


def loose_text(label: Label, *, numeric: bool = False) -> str:
    """As `label_text`, but also equate yes with YES and, if `numeric`, "1.0" with 1."""
    if numeric and isinstance(label, str):
        with suppress(ValueError):
            label = int(label) if label.isdecimal() else float(label)
    text = label_text(to_15_digits(label))
    return text.lower() if text.lower() in ANSWERS else text


def spelling_key(text: str) -> str:
    """Give one key to words that differ only in spacing or typography, or as yes and YES do."""
    plain = " ".join(text.translate(_LOOKALIKES).split())
    return plain.lower() if plain.lower() in ANSWERS else plain


def order_labels(labels: Iterable[Label], declared: Sequence[Label] = ()) -> tuple[Label, ...]:
    """Put distinct labels in their declared order; else numbers by size, text ignoring case."""
    present = set(labels)
    first = [label for label in declared if label in present]
    rest = present.difference(first)
    try:
        sizes = {label: float(label) for label in rest}
        if not any(map(math.isnan, sizes.values())):
            return (*first, *sorted(rest, key=lambda label: (sizes[label], str(label))))
    except ValueError:
        pass
    return (*first, *sorted(rest, key=lambda label: _alphabetical(str(label))))


def _alphabetical(text: str) -> tuple[str, str]:
    # As in a dictionary, and in R: accents sort beside their letters, lower case first.
    plain = text
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return plain.casefold(), text.swapcase()


def label_index(label: Label, labels: Sequence[Label]) -> int:
    """Find a label in `labels` by name or code, taking 1 and "1" as equal. Return -1 if absent."""
    if label in labels:
        return labels.index(label)
    if label in (codes := list(map(code_of, labels))):
        return codes.index(label)
    texts = [label_text(known) for known in labels]
    return texts.index(label_text(label)) if label_text(label) in texts else -1


def find_label(label: Label, labels: Sequence[Label], option: str) -> int:
    """Return the index in `labels` of the one a user named through `option`, or refuse."""
    if getattr(label, "ndim", 0):
        raise DataError(f"{option} must be one of the labels {listing(labels)}, not an array.")
    if (index := label_index(label, labels)) >= 0:
        return index
    wanted, texts = label_text(label), [label_text(known) for known in labels]
    if not isinstance(label, str):  # ref=0.5 finds "0.50"
        texts = [loose_text(known, numeric=True) for known in labels]
    folded = [text.casefold() for text in texts]
    if folded.count(wanted.casefold()) == 1:
        return folded.index(wanted.casefold())
    raise DataError(
        f"{option}={quoted(label)} is not among the labels {listing(labels)}."
        + suggestion(wanted, texts)
    )


def positive_index(classes: Sequence[Label], positive: Label | None = None) -> int:
    """Find the positive class: `positive` if given, else 1, True or yes, else the last."""
    if positive is not None:
        return find_label(positive, classes, "positive")
    texts = [label_text(label).casefold() for label in classes]
    event = _EVENTS.get(frozenset(texts))
    return len(classes) - 1 if event is None else texts.index(event)


def label_array(labels: Sequence[Label]) -> Array:
    """Hold labels in an array of their own type; text is held as Python strings."""
    return np.array(labels, dtype=object if any(isinstance(x, str) for x in labels) else None)
