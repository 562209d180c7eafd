"""Any bytes are read or refused, and a table from a known writer is never misread."""

import csv
import datetime as dt
import io
import re
from unittest.mock import patch

import pyarrow as pa
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reading import notes, read, text
from support import fuzz_examples

import betahat as bh
from betahat.base import tuning

SEEDED = settings(
    max_examples=fuzz_examples(150),
    derandomize=True,
    deadline=None,
    database=None,
)
PIECES = [
    *',,,;\t|"\n\n\n\r .-+%$€()e:/#\0\xa0é٣²',
    *("1", "23", "456", "0", "1e999", "9" * 20, "a", "b", "NA", "inf", "Total", "true", "sep="),
    *("2024-01-31", "1/2/24", " 25:61", "Jan", "USD", "kr.", "a,b\n", "1,2\n", '""'),
]
PLAIN_TABLE = re.compile(r"a,b\n(?:[0-9]{1,2},[0-9]{1,2}\n){1,5}")
WORDS = ["red", "None", "O'Neil, East", 'a "b"', "two\n\nlines", "x;y", "p|q", "Zürich", "Total"]
CELLS = [
    st.integers(-(10**12), 10**12),
    st.floats(allow_nan=False, allow_infinity=False),
    st.integers(-(10**7), 10**7).map(lambda n: n / 1000),
    st.dates(dt.date(1900, 1, 1), dt.date(2100, 1, 1)),
    st.booleans(),
    st.sampled_from(WORDS),
]


@SEEDED
@given(
    st.binary()
    | st.lists(st.sampled_from(PIECES), max_size=40).map("".join)
    | st.from_regex(PLAIN_TABLE, fullmatch=True)
)
def test_any_content_is_read_consistently_or_refused(content):
    try:
        source = text(content)
        n_rows = pa.Table.from_batches(source.originals()).num_rows
        for name in source.names:
            assert len(read(source, [name])[name]) == n_rows
    except bh.BetahatError:
        assert not (isinstance(content, str) and PLAIN_TABLE.fullmatch(content))


@SEEDED
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=1, max_size=6))
@example(["1,2\n-"])
def test_any_cells_are_typed_or_else_read_as_text(cells):
    out = io.StringIO()
    csv.writer(out).writerows([("id", "x"), *enumerate(cells)])
    ids = list(range(len(cells)))
    # The options settle every doubt, so that a refusal here is a fault.
    options = {"separator": ",", "encoding": "utf-8", "header": 1, "footer": 0, "text": "x"}
    assert read(text(out.getvalue(), **options))["id"] == ids
    try:
        assert read(text(out.getvalue(), separator=","))["id"] == ids
    except bh.BetahatError:
        assert not all(re.fullmatch(r"[0-9]{0,9}", cell) for cell in cells)


@st.composite
def tables(draw):
    kinds = draw(st.lists(st.sampled_from(CELLS), min_size=2, max_size=4))
    row = st.tuples(*(kind | st.none() for kind in kinds))
    rows = draw(st.lists(row.filter(lambda r: set(r) != {None}), min_size=1, max_size=12))
    return rows * draw(st.sampled_from([1, 30]))


@SEEDED
@given(
    rows=tables(),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|."]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    missing=st.sampled_from(["", "NA"]),
)
@example([(1e-07, 1.001, None)], ";.", csv.QUOTE_MINIMAL, "\n", "utf-8", "")
@example([("red", 1), ("red", 2), ("Total", 3)], ",.", csv.QUOTE_MINIMAL, "\n", "utf-8", "")
def test_a_written_table_is_never_misread(rows, marks, quoting, ending, encoding, missing):
    def spelled(value):
        if isinstance(value, float):
            return repr(value).replace(".", marks[1])
        return missing if value is None else value

    def meant(value):
        return (value - dt.date(1970, 1, 1)).days if isinstance(value, dt.date) else value

    names, out = list("abcd"[: len(rows[0])]), io.StringIO()
    writer = csv.writer(out, delimiter=marks[0], quoting=quoting, lineterminator=ending)
    writer.writerows([names, *(map(spelled, row) for row in rows)])
    content = out.getvalue().encode(encoding)
    with patch.multiple(
        tuning, CSV_CHUNK_BYTES=512, CSV_PARSED_BYTES=99, CSV_PARSED_COLUMN_BYTES=1
    ):
        try:
            found = read(text(content))
            if "Total" in rows[-1] and "Skipped 1 line below the table" in notes(text(content)):
                # A last row that looks like a total is left out by design, and reported.
                assert len(found["a"]) == len(rows) - 1
                found = read(text(content, footer=0))
        except bh.BetahatError:
            # Whatever is refused as doubtful, the options must settle.
            found = read(text(content, separator=marks[0], decimal=marks[1], footer=0))
    columns = (list(map(meant, column)) for column in zip(*rows, strict=True))
    assert found == dict(zip(names, columns, strict=True))
