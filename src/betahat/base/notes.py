"""Kinds of note, by which a result puts what matters first and says each thing once."""

import re
from collections.abc import Collection, Iterable


class Background(str):
    """A note on how the rows were read or chosen, which comes after those on the result."""


class Unprinted(Background):
    """One that `notes` keeps and a summary leaves out, since it is said elsewhere."""


class SkippedLines(Unprinted):
    """What a source that serves many calls skipped in its file, which a fit's summary tells."""


class DroppedRows(Unprinted):
    """The warning of rows with missing values. A summary has its `fact` in the line on rows."""

    fact: str


def in_order(notes: Iterable[str]) -> tuple[str, ...]:
    """Move the background to the end."""
    return tuple(sorted(notes, key=lambda note: isinstance(note, Background)))


def printed(notes: Iterable[str]) -> list[str]:
    """List the notes that go under a summary's tables."""
    return [note for note in in_order(notes) if not isinstance(note, Unprinted)]


def dropped_fact(notes: Iterable[str]) -> str:
    """Return what a summary's line on rows adds for the dropped ones, if there are any."""
    return "".join(f", {note.fact}" for note in notes if isinstance(note, DroppedRows))


def unsaid(notes: Iterable[str], said: Collection[str]) -> list[str]:
    """Leave out what the reader also said of the training file, whatever it counted there."""

    def without_counts(note: str) -> str:
        return re.sub(r"^Skipped [\d,]+ (empty row)s?", r"\1", note)

    settled = set(map(without_counts, said))
    return [note for note in notes if without_counts(note) not in settled]
