"""Write a saved model's query for `betahat export`."""

import sys
from collections.abc import Sequence

from betahat.results.fit import Fit
from betahat.store.destinations import replacing


def write_query(
    fit: Fit, table: str, dialect: str, keep: Sequence[str] | None, prefix: str, path: str
) -> None:
    """Write UTF-8 to `path`, or to stdout if it is "-": a terminal's encoding may alter labels."""
    names = (name.strip() for text in keep or () for name in text.split(","))
    kept = None if keep is None else list(dict.fromkeys(filter(None, names)))
    query = f"{fit.to_sql(table, dialect, keep=kept, prefix=prefix)}\n".encode()
    if path == "-":
        sys.stdout.buffer.write(query)
        sys.stdout.buffer.flush()
        return
    with replacing(path) as file:
        file.write(query)
