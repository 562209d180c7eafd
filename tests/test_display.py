"""How numbers are written in a table."""

import numpy as np
import polars as pl
import pytest

from betahat.base.display import Grid, cells_of, frame


def written(values, heading="x"):
    return cells_of(Grid({heading: values}))[0][0][1:]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.00030161, 0.0050405], ["0.0003016", "0.0050405"]),
        ([400.0, 3.0, -0.0], ["400", "3", "0"]),
        ([0.5, 0.25, None, np.nan, -np.inf], ["0.50", "0.25", "", "NaN", "-inf"]),
        ([123456.7, 12.3456], ["123456.70", "12.35"]),
        ([2.5, 1e-17, 3e12], ["2.5", "1.0000e-17", "3.0000e+12"]),
    ],
)
def test_a_column_has_one_number_of_decimals(values, expected):
    assert written(values) == expected


def test_a_p_value_is_never_written_as_zero():
    assert written([0.5123, 0.0123, 3e-9, 0.0], "p_value") == [
        "0.5123",
        "0.0123",
        "3.00e-09",
        "<1e-300",
    ]


def test_every_number_keeps_three_digits_and_the_largest_five():
    rng = np.random.default_rng(0)
    for _ in range(300):
        values = rng.normal(size=4) * 10.0 ** (rng.integers(-8, 9) + rng.integers(-4, 5, 4))
        texts = written(values)
        errors = np.abs(np.array(texts, float) / values - 1)
        assert errors.max() <= 5e-3
        assert np.abs(values).max() < 1e-4 or errors[np.abs(values).argmax()] <= 5e-5
        assert len({len(text.partition(".")[2]) for text in texts if "e" not in text}) <= 1


@pytest.mark.parametrize("n_rows", [0, 1, 3, 1_000])
def test_a_frame_keeps_the_types_of_its_arrays_at_any_length(n_rows):
    floats = np.resize([np.nan, 1.0, -np.inf], n_rows)
    columns = {"double": floats, "single": floats.astype("f4"), "whole": np.arange(n_rows)}
    found, expected = frame(columns), pl.DataFrame(columns)
    assert found.schema == expected.schema
    assert found.equals(expected)
