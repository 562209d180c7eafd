"""Write a file so that it holds either all of its new contents or its old ones."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeAlias

from betahat.base.errors import BetahatError

FilePath: TypeAlias = str | os.PathLike[str]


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
