"""Errors and warnings, the phrases that they share, and checks of option values."""

import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from numbers import Integral, Real
from types import FrameType

_MOST_QUOTED = 120  # characters


class BetahatError(ValueError):
    """The base of every error that betahat raises. Its message names the cause and the remedy."""


class FormulaError(BetahatError):
    """The formula cannot be read, or does not suit the data."""


class DataError(BetahatError):
    """The data cannot be read, or cannot support what was asked."""


class UnseenLevelError(DataError):
    """New rows hold a level that the model was not fitted on."""


class LimitError(BetahatError):
    """The job is past a stated limit."""


class ConvergenceError(BetahatError):
    """An iterative fit did not converge."""


class BetahatWarning(UserWarning):
    """Something about a result that its reader should know."""


class Alert(str):
    """A collected warning. Those of one `kind` differ only in their details."""

    kind: str


_collected: ContextVar[list[Alert] | None] = ContextVar("collected", default=None)


@contextmanager
def collecting_warnings() -> Iterator[list[Alert]]:
    """Gather this thread's warnings in a list instead of issuing them, as for inner fits."""
    messages: list[Alert] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def warn(*messages: str, kind: str | None = None) -> list[str]:
    """Issue a `BetahatWarning` for each message, pointing at the caller's own line.

    Across many fits, warnings of one `kind` are counted together. Without it, only identical
    ones are. The messages are returned, for a result's notes: `notes += warn(...)`.
    """
    if not messages:
        return []
    if (collected := _collected.get()) is not None:
        for message in messages:
            collected.append(alert := Alert(message))
            alert.kind = kind or getattr(message, "kind", message)
        return list(messages)
    frame: FrameType | None = sys._getframe()
    depth = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("betahat.", "contextlib")):
        frame, depth = frame.f_back, depth + 1
    for message in messages:
        warnings.warn(message, BetahatWarning, stacklevel=depth)
    return list(messages)


def quoted(value: object) -> str:
    """Write a user's value into a message: as typed if that is short, and else by its type."""
    if isinstance(value, str):
        return repr(value[:_MOST_QUOTED] + "..." if len(value) > _MOST_QUOTED else value)
    text, kind = repr(value), type(value).__name__
    if len(text) <= _MOST_QUOTED and "\n" not in text:
        return text
    return f"<{kind}>"


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote and join names, cutting a long list short."""
    every = list(names)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(map(quoted, every[:most])) + rest


def counted(count: float, noun: str) -> str:
    """Write a count with its noun: '1 row', '2,000 rows'."""
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,.15g} {noun}{'' if count == 1 else plural}"


def counts_remark(total: float | None) -> str:
    """Follow a number of dropped rows with the sum of their counts, if they have counts."""
    return "" if total is None else f" Their counts add up to {total:,.15g}."


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" if `name` is a likely typo of just one known name, else nothing.

    A merely similar name, as mean is to median, would send the user to something else.
    """
    typed = _letters(name)
    allowed = 0 if len(typed) < 3 else 1 if len(typed) < 7 else 2
    distances = {other: _edit_distance(typed, _letters(other), allowed) for other in known}
    fewest = min([allowed, *distances.values()])
    nearest = [candidate for candidate, count in distances.items() if count == fewest]
    return f" Did you mean {nearest[0]!r}?" if len(nearest) == 1 else ""


def _letters(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).casefold()


def _edit_distance(typed: str, meant: str, allowed: int) -> int:
    """Compute the Damerau-Levenshtein distance, giving up at `allowed` + 1."""
    start = sum(takewhile(bool, map(str.__eq__, typed, meant)))
    typed, meant = typed[start:], meant[start:]
    if typed == meant:
        return 0
    if not allowed or abs(len(typed) - len(meant)) > allowed:
        return allowed + 1
    edits = [(typed[1:], meant), (typed, meant[1:]), (typed[1:], meant[1:])]
    if typed[:2] == meant[1::-1]:
        edits.append((typed[2:], meant[2:]))
    return 1 + min(_edit_distance(*pair, allowed - 1) for pair in edits)


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Refuse an option whose value is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise BetahatError(
            f"{option}={quoted(value)} is not known. Choose from {listing(choices, 20)}."
            + suggestion(str(value), choices)
        )


def require_column_name(option: str, value: object) -> None:
    """Refuse an option that should name a column, as when it is given the column's values."""
    if not isinstance(value, str):
        raise DataError(
            f"{option}= takes the name of a column, not {type(value).__name__!r}. Put the values "
            "in the data, and give their name."
        )


def require_flag(option: str, value: object) -> None:
    """Refuse an option that is not True or False, since text such as "no" would count as true."""
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise BetahatError(f"{option} must be True or False, not {quoted(value)}.")


def require_share(option: str, value: object, *, ends: bool = False) -> None:
    """Refuse an option that is not a number between 0 and 1, exclusive unless `ends`."""
    if not isinstance(value, Real) or not (0 < float(value) < 1 or (ends and value in (0, 1))):
        raise BetahatError(f"{option} must be a number between 0 and 1, not {quoted(value)}.")


def require_count(option: str, value: object, least: int = 1, most: int = 10**15) -> None:
    """Refuse an option that is not a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BetahatError(
            f"{option} must be a whole number of {least} or more, not {quoted(value)}."
        )
    if int(value) > most:
        raise LimitError(f"{option} is past the limit of {most:,}. Use fewer.")
