"""Check a SAS transport file, which states neither how many tables it has nor how many rows."""

import re

from betahat.base.errors import DataError
from betahat.sources.files.paths import File

_CARD = 80  # bytes; the file is written in these, and its last is filled out with blanks
_HEADER = re.compile(rb"HEADER RECORD\*{7}(MEMB|OBS)")


def require_one_whole_table(file: File, row_bytes: int) -> None:
    """Refuse a second table, which would be read as rows of the first, and a file cut short."""
    size = n_tables = first_row = 0
    end = b""
    with file.open() as stream:
        while cards := stream.read(_CARD << 16):
            for found in (x for x in _HEADER.finditer(cards) if not x.start() % _CARD):
                n_tables += found[1] == b"MEMB"
                first_row = size + found.start() + _CARD
            size, end = size + len(cards), cards[-_CARD:]
    if n_tables > 1:
        raise DataError(f"{file.name} holds {n_tables} tables. Save each in a file of its own.")
    spare = (size - first_row) % max(row_bytes, 1)
    if size % _CARD or spare >= _CARD or end[_CARD - spare :].strip(b" \0"):
        raise DataError(f"{file.name} ends inside a row, so it was cut short. Copy it again.")
