"""A polynomial or spline that is predicted far outside its data is warned of."""

import warnings

import numpy as np
import pytest

import betahat as bh
from betahat.base import tuning
from betahat.base.errors import collecting_warnings

CURVES = [
    "poly(horsepower, 5)",
    "poly(horsepower, 2, raw=TRUE)",
    "bs(horsepower, df=5)",
    "ns(horsepower, 4):year",
    "s(horsepower)",
    "horsepower + I(horsepower^2)",
    "I((horsepower / 100)^3)",
    "I(horsepower * horsepower)",
    "poly(scale(horsepower), 3)",
]


def said(call, *arguments):
    with collecting_warnings() as alerts:
        call(*arguments)
    return [alert for alert in alerts if alert.kind == "extrapolation"]


def cars(*horsepower):
    return {"horsepower": list(horsepower), "year": [76] * len(horsepower)}


@pytest.mark.parametrize("term", CURVES)
def test_a_curve_warns_far_outside_its_data_and_not_near_it(term, tmp_path):
    bh.save(fit := bh.fit(f"mpg ~ {term}", "example:auto"), tmp_path / "fit.json")
    for own in (fit, bh.load(tmp_path / "fit.json")):
        for verb in (own.predict, own.predict_interval, own.augment):
            assert said(verb, cars(46, 230, 260)) == []
            for rows in (cars(400), cars(100, 400, None, 120)):
                [message] = said(verb, rows)
                assert "In 1 row" in message
                assert "horsepower" in message


@pytest.mark.parametrize("term", ["horsepower", "poly(horsepower, 1)", "I(horsepower^0.5)"])
def test_other_terms_do_not(term):
    assert said(bh.ols(f"mpg ~ {term}", "example:auto").predict, cars(400)) == []


def test_distance_is_measured_along_the_curves_own_axis():
    fit = bh.ols("mpg ~ poly(log(horsepower), 3)", "example:auto")
    assert said(fit.predict, cars(400)) == []
    assert len(said(fit.predict, cars(10))) == 1


def test_a_column_in_other_units_is_warned_of_once():
    assert len(said(bh.ols("mpg ~ poly(horsepower, 2)", "example:auto").predict, cars(9e3))) == 1


def test_a_trend_in_dates_is_warned_of():
    days = np.datetime64("2020-01-01") + np.arange(100)
    fit = bh.ols("y ~ poly(day, 3)", {"day": days, "y": np.sin(np.arange(100))})
    assert said(fit.predict, {"day": days[-1:] + 10}) == []
    assert len(said(fit.predict, {"day": days[-1:] + 90})) == 1


def n_warned(draw, n, runs):
    """Count the runs in which as many new rows, drawn as the training rows were, get a warning."""
    found = 0
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        x, new = getattr(rng, draw)(size=(2, n))
        fit = bh.ols("y ~ poly(x, 3)", {"x": x, "y": rng.normal(size=n)})
        found += bool(said(fit.predict, {"x": new}))
    return found


def test_rows_like_the_training_rows_are_seldom_warned_of():
    assert n_warned("normal", 50, 50) == n_warned("exponential", 200, 50) == 0
    assert n_warned("lognormal", 200, 100) <= 6


def test_cross_validation_does_not_warn_of_its_own_rows():
    x = np.append(np.arange(50.0), 1000)
    data = {"x": x, "y": np.sin(x)}
    assert said(lambda: bh.cross_validate("y ~ poly(x, 2)", data, predictions=True)) == []
    assert said(bh.compare, "y ~ poly(x, 2)", data, ["ols", "ridge", "y ~ ns(x, 3)"]) == []


if __name__ == "__main__":
    for draw in ("uniform", "normal", "exponential", "lognormal"):
        print(draw, [n_warned(draw, n, 200) for n in (30, 100, 1_000)], "of 200")


@pytest.mark.parametrize("curve", ["poly(x, 2)", "x + I(x^2)", "poly(log(x), 2)"])
@pytest.mark.parametrize("vcov", ["classical", "HAC"])  # stacked, and each alone
def test_a_groups_curve_is_judged_by_its_own_range(curve, vcov, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "GLANCE_ROWS", 20)  # so that a group's range spans batches
    rng = np.random.default_rng(0)
    x = np.concatenate([np.linspace(low, 2 * low, 30) for low in (1, 10, 100)])
    data = {"x": x, "g": np.repeat(["a", "b", "c"], 30), "y": rng.normal(size=90)}
    fitted = bh.ols(f"y ~ {curve}", data, by="g", vcov=vcov)
    bh.save(fitted, tmp_path / "fits.json")
    for fits in (fitted, bh.load(tmp_path / "fits.json")):
        with warnings.catch_warnings(action="error"):
            fits.predict(data)
            fits.predict({"x": [2.1, 21], "g": ["a", "b"]})
        with pytest.warns(bh.BetahatWarning, match="In 2 rows, .* the row's own group"):
            fits.predict({"x": [150, 150, 150], "g": ["a", "b", "c"]})
        for group, low in [("a", 1), ("b", 10)]:
            with pytest.warns(bh.BetahatWarning, match=f"x: {low} to {2 * low}"):
                fits[group].predict({"x": [150]})


@pytest.mark.parametrize("vcov", ["classical", "HAC"])
def test_an_imputed_value_does_not_widen_a_groups_range(vcov, tmp_path):
    x = np.concatenate([np.linspace(low, 2 * low, 30) for low in (1, 10, 100, 1000, 5, 500)])
    x[[3, 4, 35, 36]] = np.nan  # which are filled with over 100
    data = {"x": x, "g": np.repeat([*"abcdef"], 30), "y": np.random.default_rng(0).normal(size=180)}
    with warnings.catch_warnings(action="ignore"):
        fitted = bh.ols("y ~ poly(x, 2)", data, by="g", vcov=vcov, impute=True)
    bh.save(fitted, tmp_path / "fits.json")

    def is_warned(fit, x, group):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit.predict({"x": [x], "g": [group]})
        return any("outside" in str(own.message) for own in caught)

    for fits in (fitted, bh.load(tmp_path / "fits.json")):
        for group, inside in [("a", 1.5), ("b", 15)]:
            for fit in (fits, fits[group]):
                assert is_warned(fit, 80, group)
                assert not is_warned(fit, inside, group)
                assert not is_warned(fit, np.nan, group)  # it has an estimate for a gap
        assert not is_warned(fits, 1.5, "new")  # which is not predicted
        assert is_warned(fits, np.nan, "e")  # which has none
