"""Plots of data with no fit: the scatterplot matrix, and a response against its predictors."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import in_batches

import betahat as bh

AUTO = bh.example("auto")


def grid(figure):
    side = round(len(figure.axes) ** 0.5)
    return np.array(figure.axes, object).reshape(side, side)


def correlations(figure):
    cells = grid(figure)[np.triu_indices(len(grid(figure)), 1)]
    return [float(ax.texts[0].get_text().replace("−", "-")) for ax in cells]


def names(figure):
    return [ax.get_xlabel() for ax in grid(figure)[-1]]


def points(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def test_pairs_draws_each_pair_and_its_correlation():
    figure = bh.plot.pairs("~ mpg + log(weight) + year", AUTO)
    columns = np.array([AUTO["mpg"], np.log(AUTO["weight"]), AUTO["year"]])
    assert names(figure) == ["mpg", "log(weight)", "year"]
    assert correlations(figure) == np.corrcoef(columns)[np.triu_indices(3, 1)].round(2).tolist()
    assert_allclose(points(grid(figure)[2, 1]), columns[[1, 2]])


@pytest.mark.parametrize("kind", ["batches", "file", "stream"])
def test_pairs_samples_the_points_but_counts_every_row(kind, tmp_path):
    x, z = np.random.default_rng(0).normal(size=(2, 40_000))
    z[:30] = x[:30] = 50.0  # the sample keeps every extreme row, so its correlation is far higher
    data = pl.DataFrame({"x": x + 1e9, "z": z * 1e100})
    data.write_parquet(tmp_path / "rows.parquet")
    table = data.to_arrow()
    sources = {
        "batches": in_batches(data, 7_000),
        "file": tmp_path / "rows.parquet",
        "stream": pa.RecordBatchReader.from_batches(table.schema, table.to_batches()),
    }
    figure = bh.plot.pairs("~ x + z", sources[kind])
    assert correlations(figure) == [round(np.corrcoef(x, z)[0, 1], 2)]
    assert points(grid(figure)[1, 0]).shape[1] < 5_000
    assert_array_equal(grid(figure)[1, 1].patches[0].get_data().values, np.histogram(z, 20)[0])
    assert "a sample" in figure.get_supxlabel().replace("\n", " ")


def test_pairs_of_every_column_says_which_are_not_numbers():
    figure = bh.plot.pairs("~ . - cylinders - displacement - acceleration - origin", AUTO)
    assert names(figure) == ["mpg", "horsepower", "weight", "year"]
    assert "'name'" in figure.get_supxlabel()


def test_pairs_colours_by_classes_and_draws_a_numeric_response():
    figure = bh.plot.pairs("Species ~ Petal.Length + Petal.Width", "example:iris")
    assert [len(x.get_offsets()) for x in grid(figure)[1, 0].collections] == [50, 50, 50]
    assert grid(figure)[0, 1].get_legend().get_title().get_text() == "Species"
    assert names(bh.plot.pairs("mpg ~ weight", AUTO)) == ["mpg", "weight"]


def test_pairs_takes_gaps_constants_and_dates():
    days = [date(2020, 1, 1) + timedelta(k) for k in range(4)]
    data = pl.DataFrame({"c": [0.1] * 4, "day": days, "x": [1.0, None, 3.0, 4.0]})
    with pytest.warns(bh.BetahatWarning, match="Dropped 1 row"):
        cells = grid(figure := bh.plot.pairs("~ .", data))
    assert [cells[k].texts[0].get_text() for k in [(0, 1), (1, 2)]] == ["constant", "1.00"]
    assert "3 rows" in figure.get_supxlabel()


@pytest.mark.parametrize(
    ("formula", "message"),
    [("~ mpg", "two or more"), ("~ mpg + name", "two or more"), ("~ mpg + wieght", "'weight'")],
)
def test_pairs_refuses_what_it_cannot_draw(formula, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.plot.pairs(formula, AUTO)


@pytest.mark.parametrize("plot", [bh.plot.scatter, bh.plot.distributions])
def test_a_numeric_response_is_drawn_against_each_predictor(plot):
    number, factor = plot("mpg ~ weight + C(origin)", AUTO).axes
    assert number.get_title("left") == "mpg against weight"
    assert_array_equal(points(number), AUTO.select("weight", "mpg").to_numpy().T)
    medians = [ends[0, 1] for ends in factor.collections[1].get_segments()]
    expected = AUTO.group_by("origin").agg(pl.col("mpg").quantile(0.5, "lower")).sort("origin")
    assert_allclose(medians, expected["mpg"])


def test_distributions_takes_a_regression():
    (ax,) = bh.plot.distributions(bh.ols("log(mpg) ~ weight", AUTO), AUTO).axes
    assert_allclose(points(ax)[1], np.log(AUTO["mpg"]))


def test_scatter_colours_a_plane_by_a_numeric_response():
    ax = bh.plot.scatter("mpg ~ weight + year", AUTO, y="year").axes[0]
    assert_array_equal(points(ax), AUTO.select("weight", "year").to_numpy().T)
    assert_array_equal(ax.collections[0].get_array(), AUTO["mpg"])


@pytest.mark.parametrize(
    ("response", "is_classes"),
    [
        ("origin", True),
        ("I(0.5 * (mpg > 20))", True),
        ("C(year)", True),
        ("year", False),
        ("I(origin / 2)", False),
    ],
)
def test_only_a_few_whole_numbers_are_taken_as_classes(response, is_classes):
    ax = bh.plot.scatter(f"{response} ~ weight + horsepower", AUTO).axes[0]
    assert ax.get_title("left").startswith("Classes") == is_classes


def test_densities_refuses_a_measurement():
    with pytest.raises(bh.BetahatError, match="looks like a measurement"):
        bh.plot.densities("mpg ~ weight", AUTO)


def test_a_small_count_is_drawn_against_its_only_predictor():
    cars = bh.example("auto")
    (ax,) = bh.plot.scatter("cylinders ~ weight", cars).axes
    assert_allclose(ax.collections[0].get_offsets(), cars["weight", "cylinders"].to_numpy())
