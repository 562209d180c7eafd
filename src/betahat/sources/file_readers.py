"""Which reader suits which file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from betahat.base.errors import DataError
from betahat.sources.files.options import Options
from betahat.sources.files.paths import File, find_files
from betahat.sources.table import Source

# Files are known by their first bytes, since names mislead and standard input has none.
_SIGNATURES = {
    b"PAR1\x15": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"PK\x03\x04": "a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"<stata_dta>": "Stata",
    # Before Stata 13: the version, the byte order, then 1.
    **{bytes([version, order, 1]): "Stata" for version in range(104, 116) for order in (1, 2)},
    b"$FL2": "SPSS",
    b"$FL3": "SPSS",
    bytes(12) + b"\xc2\xea\x81\x60": "SAS",
    b"HEADER RECORD*******LIB": "SAS transport",
}
_PORTABLE = b"ASCII SPSS PORT FILE"  # the second of five titles, each in another encoding
_JSON = re.compile(rb'\s*(?:\{\s*["}]|\[\s*(?:[{[]|\]\s*$))')
_TYPED_BY_PACKAGE = ("Stata", "SPSS", "SPSS portable", "SAS", "SAS transport")


def file_source(places: Sequence[Any], options: Options) -> Source:
    """Open the files at some paths as one table."""
    files = find_files(places)
    formats = {_format(file): file.name for file in reversed(files)}
    # Spark writes an empty file for an empty partition.
    if formats.pop("empty", None) and "JSON" not in formats:
        formats.setdefault("text", next(file.name for file in files if _format(file) == "empty"))
    if len(formats) > 1:
        mixture = " but ".join(f"{name} is {form}" for form, name in formats.items())
        raise DataError(f"{mixture}. Choose files of one format, with a glob such as '*.parquet'.")
    (form,) = formats
    if form in ("Parquet", "Arrow"):
        from betahat.sources.files.parquet import ColumnarSource

        require_no_options(options, form)
        return ColumnarSource(files, form == "Parquet")
    if form == "JSON":
        from betahat.sources.files.json_records import json_source

        require_no_options(replace(options, encoding=None), form)
        return json_source(files, options.encoding)
    if form in _TYPED_BY_PACKAGE:
        from betahat.sources.files.stata_spss_sas import StatFiles

        encoding = options.encoding if form == "SPSS portable" else None
        require_no_options(replace(options, text=(), missing=None, encoding=encoding), form)
        return StatFiles(files, form, options)

    from betahat.sources.csv.cells import text_file
    from betahat.sources.csv.reader import TextSource

    if form == "text":
        if options.sheet is not None:
            raise DataError(f"{files[0].name} is text, which has no sheets. Leave out sheet.")
        keys = dict.fromkeys(key for file in files for key in file.partition)
        notes = [f"Folder names such as {key}=... are not read as columns." for key in keys]
        return TextSource([text_file(file, options) for file in files], notes)

    from betahat.sources.csv.workbook import sheet_file

    sheets = [sheet_file(file, options) for file in files]
    return TextSource([sheet for sheet, _ in sheets], [n for _, notes in sheets for n in notes])


def require_no_options(options: Options, form: str) -> None:
    """Refuse options for data that has its own types."""
    if given := [name for name, value in vars(options).items() if value not in (None, ())]:
        raise DataError(f"{given[0]} is for text files and spreadsheets, not {form}. Leave it out.")


def _format(file: File) -> str:
    with file.open() as stream:
        start = stream.read(64)
    if start[40:].startswith(_PORTABLE):
        return "SPSS portable"
    if form := next((form for magic, form in _SIGNATURES.items() if start.startswith(magic)), None):
        return form
    with file.decompressed() as stream:
        # Without byte order marks and zeros, JSON's punctuation is the same in any Unicode.
        text = stream.read(1024).translate(None, b"\0\xef\xbb\xbf\xfe\xff")
    return "JSON" if _JSON.match(text) else "text" if text.strip() else "empty"
