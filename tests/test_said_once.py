"""Along the tutorial's path, each call says each thing once, and what matters comes first."""

from pathlib import Path

import pytest
from support import quietly

import betahat as bh
from betahat.base.errors import collecting_warnings

CARS = Path(__file__).parents[1] / "docs/data/cars.csv"
FORMULA = "mpg ~ weight + horsepower"
MODELS = [FORMULA, "mpg ~ log(weight) + horsepower"]
DROPPED = "291 used, 3 dropped for missing values (horsepower: 3)"


@pytest.fixture
def train():
    return bh.split(CARS, test=0.25)[0]


@pytest.mark.parametrize(
    "call",
    [bh.ols, bh.cross_validate, lambda formula, data: bh.compare(formula, data, MODELS)],
)
def test_dropped_rows_get_one_warning_and_one_mention(call, train):
    with collecting_warnings() as alerts:
        result = call(FORMULA, train)
    [warning] = alerts
    assert warning.startswith("Dropped 3 rows")
    assert warning in result.notes
    assert DROPPED in str(result)
    assert str(result).lower().count("dropped") == 1


def test_a_refit_does_not_repeat_its_comparisons_warning(train):
    with quietly():
        compared = bh.compare(FORMULA, train, MODELS)
    assert DROPPED in str(compared.refit(train))
    with pytest.warns(bh.BetahatWarning, match="Dropped 4 rows"):
        compared.refit(CARS)


def test_how_a_file_was_read_belongs_to_the_first_summary(tmp_path):
    train, test = bh.split(CARS, test=0.25)
    (other := tmp_path / "other.csv").write_text(CARS.read_text().replace("Fuel", "Petrol"))
    with quietly():
        fit = bh.ols(FORMULA, train)
        first = [fit, bh.compare(FORMULA, CARS, MODELS), bh.evaluate(fit, other)]
        later = [bh.compare(FORMULA, train, MODELS), bh.evaluate(fit, test), bh.drift(fit, test)]
        assert "Used the training rows" in str(bh.evaluate(fit, train))
    assert all("above the header" in str(result) for result in first)
    assert not any("Skipped" in str(result) for result in later)


def test_notes_on_the_estimates_come_before_those_on_the_file(train, tmp_path):
    with quietly():
        fit = bh.ols(f"{FORMULA} + I(2 * weight)", train)
    assert "I(2 * weight)" in fit.notes[0]
    bh.save(fit, tmp_path / "fit.json")
    assert str(bh.load(tmp_path / "fit.json")) == str(fit)
