"""Tables of fits side by side show each fit's own figures, and keep names as text."""

import re

import numpy as np
import polars as pl
import pytest
from support import HERE, quietly

import betahat as bh

pytest.importorskip("maketables")

PANEL = pl.read_csv(HERE / "data" / "panel.csv")


def cells(table, row):
    return table.df.droplevel(0).loc[row].tolist()


def assert_shows(cell, expected):
    shown = re.findall(r"-?\d+\.?(\d*)", cell)
    values = [float(text) for text in re.findall(r"-?\d+\.?\d*", cell)]
    np.testing.assert_allclose(values, expected, rtol=0, atol=0.51 * 10.0 ** -len(shown[0]))


FITS = {
    "absorbed": lambda: bh.ols("y ~ x | firm", PANEL, cluster="state"),
    "robust": lambda: bh.robust("y ~ x", PANEL),
    "mixed": lambda: bh.mixed("y ~ x + (1 | firm)", PANEL),
    "gam": lambda: bh.gam("y ~ x + s(z)", PANEL),
    "multinomial": lambda: bh.multinomial("g ~ x", PANEL),
    "ordinal": lambda: bh.ordinal("pmin(k, 3) ~ x", PANEL),
    "by": lambda: bh.poisson("k ~ x", PANEL, by="g"),
    "iv": lambda: bh.iv("y ~ z | firm | x ~ k", PANEL),
    "quantile": lambda: bh.quantile("y ~ x", PANEL),
    "quantiles": lambda: bh.quantile("y ~ x", PANEL, tau=[0.25, 0.75]),
    "survey": lambda: bh.poisson("b ~ x", PANEL, sampling_weights="w", strata="g"),
}


@pytest.mark.parametrize("name", FITS)
def test_cells_are_those_of_tidy(name):
    with quietly():
        fit = FITS[name]()
    rows = fit.tidy(0.9).filter(term="x")
    for options, columns in [
        ({}, ["conf_low", "conf_high"]),
        ({"std_errors": True}, ["std_error"]),
    ]:
        table = bh.table(fit, level=0.9, **options)
        for cell, row in zip(cells(table, "x"), rows["estimate", *columns].rows(), strict=True):
            assert_shows(cell, row)
    assert "s(z)[" not in str(table)


def test_each_quantile_and_group_is_named():
    with quietly():
        table = bh.table([FITS[name]() for name in ("quantile", "quantiles", "by")])
    named = ["tau = 0.5", "tau = 0.25", "tau = 0.75", "g = a", "g = b", "g = c"]
    assert [column[1] for column in table.df.columns] == named


def test_weak_instruments_show_their_unbounded_set():
    with quietly():
        table = bh.table(bh.iv("y ~ 1 | x ~ z", PANEL))
    assert cells(table, "x")[0].endswith("[-∞, ∞]")
    assert float(cells(table, "First-stage F")[0]) < 10
    assert "Anderson and Rubin" in table.notes


def test_ratios_are_shown_only_where_the_link_gives_them():
    odds, line = bh.logit("b ~ x + g", PANEL), bh.ols("b ~ x", PANEL)
    table = bh.table({"Logit": odds, "Linear": line}, exponentiate=True)
    assert [column[2] for column in table.df.columns] == ["Odds ratio", "Coefficient"]
    ends = ("estimate", "conf_low", "conf_high")
    assert_shows(cells(table, "x")[0], np.exp([odds["x"][end] for end in ends]))
    assert_shows(cells(table, "x")[1], [line["x"][end] for end in ends])
    assert cells(table, "Intercept")[0] == cells(table, "g = b")[1] == ""
    assert "(1) Baselines: g = a." in table.notes


@pytest.mark.parametrize("unit", [1e-12, 1e-2, 1e5, 1e12])
def test_no_unit_rounds_an_interval_away(unit):
    data = PANEL.with_columns(pl.col("x") * unit)
    for exponentiate in (False, True) if 1e-6 < unit < 1e6 else (False,):
        (cell,) = cells(bh.table(bh.poisson("k ~ x", data), exponentiate=exponentiate), "x")
        estimate, low, high = map(float, re.split(r"\n\[|, ", cell[:-1]))
        assert low < estimate < high


def test_terms_labels_stars_and_statistics():
    fit = bh.ols("y ~ x * C(g, ref='b') + z", PANEL)
    terms, labels = ['x:C(g, ref = "b")', "x"], {"x": "Dose", "g": "Arm", "y": "Gain"}
    table = bh.table(fit, terms, labels=labels, stars=[0.01, 0.05], statistics="aic")
    names = ["Dose × Arm = a", "Dose × Arm = c", "Dose", "AIC"]
    assert table.df.index.get_level_values(1).tolist() == names
    assert [cells(table, name)[0].count("*") for name in names] == [0, 0, 2, 0]
    assert table.df.columns[0][0] == "Gain"
    assert "* p < 0.05, ** p < 0.01" in table.notes


def test_what_has_no_estimate_or_no_error_says_so():
    with quietly():
        fits = [
            bh.logit("b ~ x + I(2 * x) + I(b * z)", PANEL),
            bh.lasso("y ~ x", PANEL, penalty=0.1),
        ]
    table = bh.table(fits, exponentiate=True)
    assert cells(table, "I(2 * x)")[0] == cells(table, "I(b * z)")[0] == "no estimate"
    assert "[" not in cells(table, "x")[1]


def test_names_stay_text():
    name = r"<b>\input{a}_50%&"
    data = PANEL.with_columns(pl.col("g").replace({"b": f"b{name}"}))
    table = bh.table({name: bh.ols("y ~ g", data)}, caption=name)
    assert table.make("tex").count(r"$<$b$>$\textbackslash{}input\{a\}\_50\%\&") == 3
    assert r"\\[" not in table.make("tex")
    assert "<b>" not in table.make("html")
    assert any(name in cell.text for row in table.make("docx").tables[0].rows for cell in row.cells)
    assert str(table).count(name) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exponentiate": True}, "no ratio"),
        ({"exponentiate": True, "std_errors": True}, "not symmetric"),
        ({"terms": "xx"}, "no coefficient|No fit has"),
        ({"terms": bh.ols("mpg ~ year", "example:auto")}, "in a list"),
        ({"statistics": "r2"}, "No fit has the statistic"),
        ({"stars": True}, "stars"),
        ({"fits": []}, "nothing to show"),
        ({"fits": "y ~ x"}, "needs a fitted model"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.table(**{"fits": bh.ols("y ~ x", PANEL)} | options)


def test_a_restricted_likelihood_is_marked_beside_others():
    formula = "y ~ x + (1 | firm)"
    fits = [bh.ols("y ~ x", PANEL), bh.mixed(formula, PANEL), bh.mixed(formula, PANEL, method="ML")]
    assert "\n(2) The likelihood is REML's" in str(bh.table(fits, statistics="aic"))
    assert "REML" not in str(bh.table(fits))


def test_a_label_also_names_the_baseline_of_a_filled_column():
    x = np.arange(60.0)
    data = {"y": np.sin(x), "x": np.where(x % 3, x, np.nan)}
    shown = str(bh.table([bh.ols("y ~ x", data, impute=True)], labels={"x": "Age"}))
    assert "Baselines: Age is known." in shown


def test_a_gam_has_its_r_squared():
    auto = bh.example("auto")
    fit = bh.gam("mpg ~ s(weight) + year", auto)
    expected = 1 - np.var(auto["mpg"].to_numpy() - fit.predict(auto)) / auto["mpg"].var(ddof=0)
    assert re.search(rf"R² +{expected:.3f}", str(bh.table([fit])))
