"""See a source's cells as plain Python values."""

import io

import betahat as bh
from betahat.sources import Labels, as_source


def values(column):
    if isinstance(column, Labels):
        return [column.labels[code] if code >= 0 else None for code in column.codes]
    return [None if value != value else value for value in column.tolist()]


def read(data, names=None):
    """Return the columns as lists, with None for missing."""
    source = as_source(data)
    with source.open(names or source.names) as table:
        batches = [load() for load in table.store.loaders]
    assert [row for batch in batches for row in batch.rows] == list(range(table.store.n_rows))
    return {name: [v for b in batches for v in values(b.columns[name])] for name in table.fields}


def text(content, **options):
    """Make a source of a file's text or bytes."""
    return bh.source(
        io.BytesIO(content.encode() if isinstance(content, str) else content), **options
    )


def notes(source):
    with source.open(source.names) as table:
        return " ".join(table.notes)
