"""Write files safely: never where an input would be lost, and never in part."""

import errno
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeAlias

from betahat.base.errors import BetahatError

CSV_ENDINGS = (".csv", ".tsv", ".txt")
PARQUET_ENDINGS = (".parquet", ".pq")
OTHER_DATA_ENDINGS = (
    *(".xlsx", ".xlsm", ".xls", ".ods", ".arrow", ".feather", ".jsonl", ".ndjson"),
    *(".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt"),
    *(".db", ".sqlite", ".duckdb", ".gz", ".bz2", ".xz", ".zip"),
)
DATA_ENDINGS = (*CSV_ENDINGS, *PARQUET_ENDINGS, *OTHER_DATA_ENDINGS)

_MODEL_HEADING = re.compile(rb'"format"\s*:\s*"betahat-model"')
_HEADING_BYTES = 1 << 16

FilePath: TypeAlias = str | os.PathLike[str]


def require_safe(
    flag: str, path: FilePath, *inputs: str, writes: str, never: Collection[str] = DATA_ENDINGS
) -> None:
    """Check the path given to `flag`, which `writes` files that `never` have certain endings."""
    name, path = path_text(path), os.fspath(path)
    if os.path.isfile(name) and _is_read(os.stat(name), inputs):
        raise BetahatError(
            f"{flag} {path!r} would overwrite a file that this command reads. Choose another name."
        )
    if path == "-" or os.path.isdir(name) or name.lower().endswith(tuple(never)):
        raise BetahatError(
            f"{flag} writes {writes}, so it cannot be {path!r}. Choose another name."
        )
    if not os.path.isdir(folder := os.path.dirname(name) or "."):
        raise BetahatError(f"{flag} {path!r} cannot be written: there is no folder {folder!r}.")


def require_safe_page(flag: str, path: FilePath, *inputs: str) -> None:
    """Do as `require_safe` for the path of a report."""
    require_safe(flag, path, *inputs, writes="an HTML page", never=(".json", *DATA_ENDINGS))


def require_model_or_nothing(path: FilePath) -> None:
    """Refuse to save a model in place of a file that holds anything but a model."""
    name = path_text(path)
    if not os.path.isfile(name) or descriptor_named(name) is not None:
        return
    if os.path.getsize(name) and not _holds_a_model(name):
        raise BetahatError(
            f"{name!r} is not a saved model, and saving there would overwrite it. "
            "Choose another name, or delete the file first."
        )


def require_apart_from(data: str, flag: str, path: str) -> None:
    """Refuse to write rows to `path`, or stdout if it is "-", where `data` would take them in."""
    from betahat.sources.files.paths import would_include

    if path == "-":
        with suppress(OSError):
            target = os.fstat(1)
            if stat.S_ISREG(target.st_mode) and _is_read(target, [data]):
                raise BetahatError(
                    f"Standard output goes to a file that is part of {data!r}, which this command "
                    "reads. Send it somewhere else."
                )
    elif would_include(data, path_text(path)):
        raise BetahatError(
            f"{flag} {path!r} would become part of {data!r}, whose rows would then be read twice. "
            "Write to another folder."
        )


def _holds_a_model(name: str) -> bool:
    with suppress(OSError), open(name, "rb") as stream:
        start = stream.read(_HEADING_BYTES)
        # A tool that sorts the keys moves the heading to the end.
        stream.seek(max(os.path.getsize(name) - _HEADING_BYTES, 0))
        return b"{" in start[:64] and bool(_MODEL_HEADING.search(start + stream.read()))
    return False


def _is_read(target: os.stat_result, inputs: Iterable[str]) -> bool:
    return any(os.path.samestat(target, used) for place in inputs for used in _files_of(place))


def _files_of(place: str) -> Iterator[os.stat_result]:
    from betahat.sources.files.paths import find_files

    name = os.path.expanduser(place)
    # An input that cannot be found is reported by whatever reads it.
    with suppress(OSError, BetahatError):
        if place == "-":
            yield os.fstat(0)
        elif os.path.exists(name) and not os.path.isdir(name):
            yield os.stat(name)  # without opening it, as a pipe can be read only once
        else:
            yield from (os.stat(file.name) for file in find_files([place]))


def path_text(path: object) -> str:
    """Return a user's path as text, with any `~` expanded, or refuse what is not a path."""
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        shown = repr(path) if isinstance(path, str) else f"a {type(path).__name__}"
        raise BetahatError(f"Give the path of a file, not {shown}.")
    return os.path.expanduser(text)


def descriptor_named(path: str) -> int | None:
    """Return the open descriptor that a path such as /dev/stdout or /dev/fd/3 stands for."""
    while os.path.exists(path):  # which a loop of links does not
        folder, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None


@contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """Open a draft that takes the place of `path` only if the block ends without an error.

    A link is followed, and an existing file keeps its permissions. A pipe, a device or an open
    descriptor is written to directly.
    """
    name = path_text(path)
    try:
        if (descriptor := descriptor_named(name)) is not None:
            # Opened again by name, a file behind it would lose what it holds.
            with open(descriptor, "wb", closefd=False) as stream:
                yield stream
        elif os.path.exists(name) and not os.path.isfile(name):
            # A pipe or device has no contents to protect, and must not be replaced by a file.
            with open(name, "wb") as stream:
                yield stream
        else:
            with _draft(os.path.realpath(name)) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BetahatError(
            f"{name!r} cannot be written: {error.strerror or error}. Check that its folder exists, "
            "is writable and has room."
        ) from None


@contextmanager
def _draft(target: str) -> Iterator[IO[bytes]]:
    old = os.stat(target) if os.path.exists(target) else None
    if old and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    draft = os.path.join(os.path.dirname(target), f".betahat-{os.urandom(8).hex()}.tmp")
    mode = 0o600 if old else 0o666  # less the umask
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if old:
            _copy_permissions(old, draft)
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _copy_permissions(old: os.stat_result, path: str) -> None:
    # Some file systems have neither groups nor modes.
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, old.st_gid)
    with suppress(OSError):
        os.chmod(path, stat.S_IMODE(old.st_mode))
