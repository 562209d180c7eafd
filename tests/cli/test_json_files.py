"""The commands read JSON Lines."""

import gzip
import json
from pathlib import Path

import polars as pl
import pytest


def test_a_line_is_fitted_and_scored(shell):
    records = [{"x": x, "y": y, "tags": [x]} for x, y in [(0, 1), (1, 2), (2, 6)]]
    Path("rows.ndjson.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    assert shell("fit 'y ~ x' rows.ndjson.gz --save model.json").status == 0
    assert shell("predict model.json rows.ndjson.gz -o scores.csv").status == 0
    scores = pl.read_csv("scores.csv")
    assert scores["fitted"].to_list() == pytest.approx([0.5, 3, 5.5])
    assert scores["tags"].to_list() == ["[0]", "[1]", "[2]"]
