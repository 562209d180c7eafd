"""The plot of adjusted means draws the table."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh

SEATS = bh.example("carseats").rename({"US": r"$\us{$"})
FIT = bh.ols(r"Sales ~ ShelveLoc * `$\us{$` + Price", SEATS)


@pytest.mark.parametrize(
    "options",
    [{}, {"factors": "ShelveLoc", "by": r"$\us{$"}, {"at": {"Price": [80, 90, 150]}}],
    ids=["overall", "by", "at"],
)
def test_points_and_intervals_are_those_of_the_table(options):
    result = bh.means(FIT, SEATS, **options)
    figure, table = bh.plot.means(result, level=0.9), result.tidy(0.9)
    figure.savefig(io.BytesIO())
    (ax,) = figure.axes
    assert_allclose(np.concatenate([line.get_ydata() for line in ax.lines]), table["estimate"])
    ends = np.concatenate([lines.get_segments() for lines in ax.collections])[..., 1]
    assert_allclose(ends, table.select("conf_low", "conf_high"))


def test_a_fit_is_refused():
    with pytest.raises(bh.BetahatError, match=r"result of bh\.means"):
        bh.plot.means(FIT)
