"""Work done on the shapes of cells gives what it would on each cell."""

import datetime as dt
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from betahat.sources.csv.spellings import Shapes, read_dates, read_numbers, trimmed


def test_groups_are_those_that_python_finds_in_each_cell():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("0123789-é:"), rng.integers(7))) for _ in range(3000)]
    pattern = r"^é?(?P<first>[0-9]*)(?:-(?P<second>[0-9]+))?(?P<never>x)?:?$"
    found, cells = Shapes.of(pa.array(texts)[5:]).matching(pattern)
    expected = [re.match(pattern, text) for text in texts[5:]]
    assert found.tolist() == list(map(bool, expected))
    for name, group in cells.groups(pattern).items():
        assert [group.labels[code] for code in group.codes] == [
            match[name] or "" for match in expected if match
        ]


def test_dressed_numbers_keep_every_digit():
    rng = np.random.default_rng(1)
    forms = {"${:,}": 1, "({:,} kr.)": -1, "{} %": Decimal("0.01"), "−€{}": -1, "EUR {:,}-": -1}
    sizes = [Decimal(int(rng.integers(10 ** rng.integers(1, 18)))) / 100 for _ in range(500)]
    texts = [form.format(size) for size in sizes for form in forms]
    expected = [float(size * scale) for size in sizes for scale in forms.values()]
    values = read_numbers(trimmed(pa.array(["a1", *texts])), ".")
    assert np.isnan(values[0])
    assert values[1:].tolist() == expected


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M:%S", "%A, %B %d, %Y %I:%M:%S %p"])
def test_dates_are_read_to_the_second(form):
    seconds = np.random.default_rng(2).integers(2e9, size=2000).tolist()
    texts = [dt.datetime.fromtimestamp(second, dt.UTC).strftime(form) for second in seconds]
    days = read_dates(trimmed(pa.array(["soon", *texts]))).day_first
    assert np.rint(days[1:] * 86_400).tolist() == seconds
