"""Results for stdout and messages for stderr, in a shell user's terms."""

import codecs
import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from betahat.base.display import Summary, printable

LENIENT = "betahat.lenient"  # an error handler for streams that cannot encode everything

_flags: ContextVar[Mapping[str, str]] = ContextVar("flags")

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_PYTHON = re.compile(
    rf"""
    (?P<both>bh\.\w+\((?:{_QUOTED}|[^()'"])*\)\ or\ (?=--))  # spelled both ways already
    | (?<!\w){_QUOTED} | `[^`]*` | \w\([^()]*\)              # a user's text, or a call
    | (?<![\w-])(?P<name>\w+)=(?!=)(?P<value>{_QUOTED}|-?\w+(?:\.\d+)?)?
    """,
    re.VERBOSE,
)


@contextmanager
def speaking_of(flags: Mapping[str, str]) -> Iterator[None]:
    """Set the flag that stands for each Python keyword while a command runs."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)


def with_flags(message: str) -> str:
    """Respell the keywords in a message: `firth=True` as `--firth`, `k=9` as `--k 9`."""
    flags = _flags.get({})

    def respell(match: re.Match[str]) -> str:
        flag, value = flags.get(match["name"]), match["value"]
        if match["both"]:
            return ""
        if flag is None:
            return match[0]
        if value == "False":
            return f"--no-{flag[2:]}"
        return flag if value in (None, "True") else f"{flag} {value}"

    return _PYTHON.sub(respell, message)


def say(kind: str, message: str) -> None:
    """Write a message to stderr."""
    if sys.stderr is not None:
        lines = map(printable, with_flags(message).split("\n"))
        print(f"{kind}: " + "\n".join(lines), file=sys.stderr, flush=True)


def show(*summaries: Summary) -> None:
    """Write results to stdout as tables."""
    shown = (replace(each, notes=[*map(with_flags, each.notes)]) for each in summaries)
    print(*shown, sep="\n\n", flush=True)


def show_json(result: object) -> None:
    """Write a result to stdout as strict JSON, in which a number that is not finite is null."""
    print(json.dumps(_strict(result), indent=2, allow_nan=False), flush=True)


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Turn columns of equal length into a list of rows."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _strict(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _nearest_ascii(error: UnicodeError) -> tuple[str, int]:
    """Write ² as 2, and what has no such form as an escape."""
    assert isinstance(error, UnicodeEncodeError)
    plain = unicodedata.normalize("NFKC", error.object[error.start : error.end])
    return plain.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(LENIENT, _nearest_ascii)
