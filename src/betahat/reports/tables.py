"""Tables laid out for a page: a row keeps its name on a narrow screen, and paper cuts nothing."""

from typing import NamedTuple

from betahat.base.display import Grid, cells_of

_MOST_ROWS = 5_000
_MOST_NAME_COLUMNS = 3
_PAPER = 88  # how many characters fit beside the names, in portrait
_WRAPPED = 20  # the width that a column of words can be wrapped to


class Table(NamedTuple):
    """Rows of text under a row of headings. The first cell of each names it."""

    caption: str
    rows: list[tuple[str, ...]]
    is_words: list[bool]  # for each column after the first
    cut: str


def tables_of(grid: Grid) -> list[Table]:
    """Lay out a grid, as several tables with the same names if it is too wide for paper."""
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
        width = 2 + (min(width, _WRAPPED) if is_words[place] else width)
        if parts[-1] and used + width > _PAPER:
            parts.append([])
            used = 0
        parts[-1].append(place)
        used += width
    return [
        Table(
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
