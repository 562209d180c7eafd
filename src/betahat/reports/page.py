"""The parts of a page, and how they become HTML."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from betahat.base.display import Grid, cells_of, printable
from betahat.reports.pictures import Gallery
from betahat.reports.slider import Slider

_MOST_ROWS = 5_000
_MOST_NAME_COLUMNS = 3
_PAPER_WIDTH = 88  # how many characters fit beside the names, in portrait
_WRAPPED_WIDTH = 20  # the width that a column of words can be wrapped to


@dataclass(frozen=True)
class Section:
    """A heading and what comes under it, in this order. All text is plain."""

    heading: str
    rows: str = ""  # which rows its figures are from
    paragraphs: Sequence[str] = ()
    points: Sequence[tuple[str, str]] = ()  # each with its subject
    facts: Sequence[tuple[str, str]] = ()
    grids: Sequence[Grid] = ()
    definitions: Sequence[tuple[str, str]] = ()
    slider: Slider | None = None
    gallery: Gallery = field(default_factory=lambda: Gallery(""))
    notes: Sequence[str] = ()


def render(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    """Write the page. Its security policy allows only its own style and script, and no requests."""
    template, style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.filters["tables"] = _tables_of
    return environment.from_string(template).render(
        title=title,
        subtitle=subtitle,
        sections=list(_each_note_once(sections)),
        version=version("betahat"),
        style=Markup(style),
        script=Markup(script),
        style_hash=_digest(style),
        script_hash=_digest(script),
    )


def _each_note_once(sections: Sequence[Section]) -> Iterator[Section]:
    """Keep a note where it first appears. Every result repeats those on how its file was read."""
    seen: set[str] = set()
    for section in sections:
        # A fit's note on filled or dropped values is an evaluation's, followed by advice.
        new = [note for note in section.notes if not {note, note.removesuffix(".")} & seen]
        seen.update(new, (re.split(r"(?<=\))[.:] ", note)[0] for note in new))
        yield replace(section, notes=[*dict.fromkeys(new), *section.gallery.refusals])


def _visible(value: object) -> object:
    """Spell out characters that would hide or reorder the text around a name."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _digest(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


class PageTable(NamedTuple):
    """Rows of text under a row of headings. Each row's first cell is its name."""

    caption: str
    rows: list[tuple[str, ...]]
    is_words: list[bool]  # for each column after the first
    cut: str


def _tables_of(grid: Grid) -> list[PageTable]:
    """Lay out a grid. One too wide to print is split into tables that repeat the rows' names."""
    columns, is_words, cut = cells_of(grid, _MOST_ROWS)
    if not columns:
        return []
    n_names = _n_name_columns(columns, is_words)
    names = [" · ".join(filter(None, row)) for row in zip(*columns[:n_names], strict=True)]
    parts: list[list[int]] = [[]]
    used = 0
    for place in range(n_names, len(columns)):
        heading, *cells = columns[place]
        width = max(map(len, [*heading.split(), *cells]), default=0)
        width = 2 + (min(width, _WRAPPED_WIDTH) if is_words[place] else width)
        if parts[-1] and used + width > _PAPER_WIDTH:
            parts.append([])
            used = 0
        parts[-1].append(place)
        used += width
    return [
        PageTable(
            grid.caption if part is parts[0] else f"{grid.caption or 'The table'}, continued",
            list(zip(names, *(columns[place] for place in part), strict=True)),
            [is_words[place] for place in part],
            cut,
        )
        for part in parts
    ]


def _n_name_columns(columns: list[list[str]], is_words: list[bool]) -> int:
    """Count the leading columns that it takes to tell the rows apart, such as class and term."""
    count = 1
    while count < min(_MOST_NAME_COLUMNS, len(columns)) and is_words[count]:
        if len(set(zip(*columns[:count], strict=True))) == len(columns[0]):
            break
        count += 1
    return count
