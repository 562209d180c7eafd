"""The parts of a page, and how they become HTML."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from betahat.base.display import Grid, printable
from betahat.reports.pictures import Picture
from betahat.reports.slider import Slider
from betahat.reports.tables import tables_of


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
    pictures: Sequence[Picture] = ()
    notes: Sequence[str] = ()


def render(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    """Write the page. Its policy lets only its own style and script run, and nothing load."""
    template, style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "slider.js")
    )
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.filters["tables"] = tables_of
    return environment.from_string(template).render(
        title=title,
        subtitle=subtitle,
        sections=sections,
        version=version("betahat"),
        style=Markup(style),
        script=Markup(script),
        style_hash=_digest(style),
        script_hash=_digest(script),
    )


def _visible(value: object) -> object:
    """Spell out characters that would hide or reorder the text around a name."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _digest(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
