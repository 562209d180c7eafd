"""JSON records and JSON Lines give what the same records give in memory."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import pytest
from numpy.testing import assert_allclose
from reading import read, text

import betahat as bh
from betahat.base import tuning
from betahat.base.errors import DataError

RECORDS = [
    {"y": 1, "id": 2**62 + 1, "town": "Zürich", "sold": True, "late": None},
    {"town": "007", "y": 2.5, "id": 2**62 + 2, "sold": False},
    {},
    {"y": None, "id": 3, "town": "NA", "sold": None, "late": 4},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
COLUMNS = {key: [record.get(key) for record in RECORDS] for key in RECORDS[0]}
FORMS = {
    "one line": json.dumps(RECORDS).encode(),
    "indented": json.dumps(RECORDS, indent=2).encode(),
    "wrapped": json.dumps({"count": 4, "data": RECORDS}, indent=2).encode(),
    "columns": json.dumps(COLUMNS).encode(),
    "lines": LINES.encode(),
    "windows": ("\n" + LINES).replace("\n", "\r\n\r\n").rstrip().encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "bzip2": bz2.compress(json.dumps(RECORDS).encode()),
    "xz": lzma.compress(LINES.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_records(form):
    assert read(text(FORMS[form])) == COLUMNS == read(RECORDS)


def test_types_do_not_depend_on_where_blocks_end(monkeypatch):
    monkeypatch.setattr(tuning, "JSON_BLOCK_BYTES", 1)
    assert read(text(LINES)) == COLUMNS
    with pytest.raises(DataError, match=r"a number in record 1 .*, and text in record 3"):
        read(text('{"a": 1}\n{"a": 2}\n{"a": "x"}\n'))


def test_a_folder_may_have_an_empty_file(tmp_path):
    for name, content in {"part1.json": LINES, "part2.json": "", "part3.json": '{"y": 9}'}.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    assert read(tmp_path, ["y"]) == {"y": [*COLUMNS["y"], 9]}


def test_nan_is_missing_among_text_too():
    assert read(text('[{"g": "a", "x": NaN}, {"g": NaN, "x": 1}]')) == {
        "g": ["a", None],
        "x": [None, 1],
    }


def test_what_a_model_cannot_use_is_carried_as_text():
    records = [{"y": y, "odd": odd} for y, odd in [(1, [1, 2]), (2, {"a": None}), (6, "x")]]
    source = text(json.dumps(records))
    scored = bh.ols("y ~ 1", source).augment(source)
    assert scored["odd"].to_list() == ["[1, 2]", '{"a": null}', "x"]
    assert_allclose(scored["fitted"], 3)
    with pytest.raises(DataError, match="'odd' has a list in record 1"):
        bh.ols("y ~ odd", source)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n\n{"a": 2}\n{"a": \n', "not valid JSON .* in line 4,"),
        ('[\n{"a": 1},\n{"a": 2}', "not valid JSON .* in line 3,"),
        ('[{"a": 1}, 2]', "Record 2 of .* is a number"),
        ("[[1, 2], [3, 4]]", "Record 1 of .* is a list"),
        ('{"a": {"0": 1, "1": 2}}', "orient='records'"),
        ("[]", "is empty"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_refusals(content, message):
    with pytest.raises(DataError, match=message):
        read(text(content))


def test_lines_are_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "JSON_BLOCK_BYTES", 1 << 14)
    path = tmp_path / "rows.jsonl"
    path.write_text((json.dumps({"y": 1.5, "text": "x" * 500}) + "\n") * 10_000)
    bh.source(path)  # imports what it needs
    tracemalloc.start()
    try:
        source = bh.source(path)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
    assert read(source, ["y"])["y"] == [1.5] * 10_000
