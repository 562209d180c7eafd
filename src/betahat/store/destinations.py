"""Refuse, before any work is done, to write where an input would be lost."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from betahat.errors import BetahatError
from betahat.store.atomic import FilePath, path_text

CSV_ENDINGS = (".csv", ".tsv", ".txt")
PARQUET_ENDINGS = (".parquet", ".pq")
OTHER_DATA_ENDINGS = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".gz", ".zip")
DATA_ENDINGS = (*CSV_ENDINGS, *PARQUET_ENDINGS, *OTHER_DATA_ENDINGS)
NEVER_A_PAGE = (".json", *DATA_ENDINGS)


def require_safe(
    flag: str, path: FilePath, *inputs: str, writes: str, never: Collection[str] = DATA_ENDINGS
) -> None:
    """Check the path given to `flag`, which `writes` files that `never` have certain endings."""
    name, path = path_text(path), os.fspath(path)
    if os.path.isfile(name):
        target = os.stat(name)
        if any(os.path.samestat(target, used) for place in inputs for used in _files_of(place)):
            raise BetahatError(
                f"{flag} {path!r} would overwrite a file that this command reads. "
                "Choose another name."
            )
    if path == "-" or os.path.isdir(name) or name.lower().endswith(tuple(never)):
        raise BetahatError(
            f"{flag} writes {writes}, so it cannot be {path!r}. Choose another name."
        )
    if not os.path.isdir(folder := os.path.dirname(name) or "."):
        raise BetahatError(f"{flag} {path!r} cannot be written: there is no folder {folder!r}.")


def _files_of(place: str) -> Iterator[os.stat_result]:
    from betahat.sources.paths import find_files

    name = os.path.expanduser(place)
    # An input that cannot be found is reported by whatever reads it.
    with suppress(OSError, BetahatError):
        if place == "-":
            yield os.fstat(0)
        elif os.path.exists(name) and not os.path.isdir(name):
            yield os.stat(name)  # without opening it, as a pipe can be read only once
        else:
            yield from (os.stat(file.name) for file in find_files([place]))
