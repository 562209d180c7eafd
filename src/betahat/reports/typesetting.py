"""A table of the maketables package that also prints as text, and keeps names as text in LaTeX."""

import re
from collections.abc import Sequence
from copy import copy
from itertools import zip_longest
from textwrap import fill
from typing import Any, Self

from betahat.base.display import printable
from betahat.base.errors import BetahatError

try:
    import maketables
    import pandas as pd
except ImportError:
    raise BetahatError('table needs the tables extra: pip install "betahat[tables]".') from None

_TEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[*"}  # which a line break would take as its own options
    | {char: f"${char}$" for char in "<>|"}
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "∞": r"$\infty$"}
)


class Table(maketables.MTable):  # type: ignore[misc]
    """Fits side by side; see `table`."""

    @classmethod
    def of(
        cls,
        rows: Sequence[tuple[str, str, Sequence[str]]],
        headings: Sequence[Sequence[str]],
        notes: str,
        caption: str | None,
    ) -> Self:
        """Make one from each row's section, name and cells, and from lines of headings."""
        if not rows:
            raise BetahatError("The table has no rows. Name some terms or statistics.")
        index = pd.MultiIndex.from_tuples([row[:2] for row in rows])
        columns = pd.MultiIndex.from_arrays([line for line in headings if any(line)])
        cells = pd.DataFrame([row[2] for row in rows], index, columns)
        return cls(cells, notes=notes, caption=caption, rgroup_display=False)

    def _output_tex(self, *args: Any, **options: Any) -> str:
        # Every way to LaTeX comes through here, and maketables escapes nothing on it.
        escaped = copy(self)
        escaped.df = self.df.map(_tex_cell).rename(index=_tex, columns=_tex)
        escaped.notes, escaped.caption = _tex(self.notes), self.caption and _tex(self.caption)
        return str(maketables.MTable._output_tex(escaped, *args, **options))

    def __repr__(self) -> str:
        lines: list[Sequence[str]] = [["", *line] for line in zip(*self.df.columns, strict=True)]
        for _, section in self.df.groupby(level=0, sort=False):
            lines.append([])
            for (_, name), *cells in section.itertuples():
                lines += zip_longest([name], *(cell.split("\n") for cell in cells), fillvalue="")
        lines = [list(map(printable, line)) for line in lines]
        first, *widths = (max(map(len, own)) for own in zip(*filter(None, lines), strict=True))
        text = [
            "  ".join([line[0].ljust(first), *map(str.center, line[1:], widths)]).rstrip()
            if line
            else "-" * (first + sum(widths) + 2 * len(widths))
            for line in lines
        ]
        notes = (fill(printable(note), 100) for note in self.notes.split("\n"))
        return "\n".join([printable(self.caption or ""), *text, "", *notes]).strip("\n")


def _tex(text: object) -> str:
    return str(text).translate(_TEX)


def _tex_cell(text: object) -> str:
    return re.sub(r"(?<!\w)-(?=[\d$])", "$-$", _tex(text))
