"""The options for reading a file."""

import codecs
from dataclasses import dataclass

from betahat.base.errors import BetahatError, quoted, require_choice, require_count


@dataclass(frozen=True)
class Options:
    """The options of `bh.source`. What is None is worked out from the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    dates: str | None = None
    header: int | None = None
    skip: int | None = None
    footer: int | None = None
    text: tuple[str, ...] = ()
    missing: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and not _can_separate(self.separator):
            raise BetahatError(
                f"separator must be one character, such as ';' or 'tab', not "
                f"{quoted(self.separator)}."
            )
        if self.decimal is not None:
            require_choice("decimal", self.decimal, (".", ","))
        if self.dates is not None:
            require_choice("dates", self.dates, ("dmy", "mdy"))
        for option in ("header", "skip", "footer"):
            if getattr(self, option) is not None:
                require_count(option, getattr(self, option), 0)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except (LookupError, TypeError, ValueError):
                raise BetahatError(
                    f"encoding={quoted(self.encoding)} is not known. "
                    "Try 'utf-8', 'utf-16' or 'cp1252'."
                ) from None


def how_to_set(option: str, value: object) -> str:
    """Spell an option for both Python and the command line."""
    return f"bh.source(path, {option}={value!r}) or --{option} {value!r}"


def _can_separate(mark: object) -> bool:
    one_byte = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
    return one_byte and mark not in tuple('"\r\n\0')
