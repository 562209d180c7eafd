"""The textbook's tables and NIST's certified values."""

import json

import numpy as np
import polars as pl
import pytest
from support import HERE, quietly, reference_file, textbook

import betahat as bh

NIST = json.loads((HERE / "figures" / "nist.json").read_text())
COLUMNS = {"t": "statistic", "z": "statistic", "ci95_low": "conf_low", "ci95_high": "conf_high"}
GLANCE = {"n": "nobs", "rss": "deviance", "residual_sd": "sigma", "f": "statistic"}
GLANCE["f_p_value"] = "p_value"
SAME_NAME = (
    "r_squared",
    "adj_r_squared",
    "df_residual",
    "deviance",
    "null_deviance",
    "log_likelihood",
    "aic",
)
TABLES = [
    (group, name)
    for group, entries in textbook().items()
    for name, entry in entries.items()
    if isinstance(entry, dict) and "coefficients" in entry
]


def book_data(group, name):
    if group in ("advertising", "admissions"):
        return pl.read_csv(reference_file(f"{group}.csv"))
    data = bh.example(group)
    if name.endswith("thousands"):
        return data.with_columns(pl.col("income") / 1000)
    if name.endswith("train"):
        return data.filter(pl.col("Year") < 2005)
    return data[1000:] if group == "caravan" else data


@pytest.mark.parametrize(("group", "name"), TABLES)
def test_textbook_table(group, name):
    entry = textbook()[group][name]
    with quietly():
        fit = bh.fit(entry["formula"], book_data(group, name), name.split("_")[0])
    rows = {row["term"].replace("factor(rank)", "rank"): row for row in fit.tidy().to_dicts()}
    for term, figures in entry["coefficients"].items():
        found = {key: rows[term][COLUMNS.get(key, key)] for key in figures}
        assert found == pytest.approx(figures, rel=1e-6, abs=1e-300), term
    glance = fit.glance().row(0, named=True)
    shared = {key: glance[GLANCE.get(key, key)] for key in entry.keys() & {*GLANCE, *SAME_NAME}}
    assert shared
    assert shared == pytest.approx({key: entry[key] for key in shared}, rel=1e-6)
    endless = [term for term, row in rows.items() if not np.isfinite(row["estimate"])]
    assert endless == entry.get("terms_without_finite_estimate", [])


def test_separated_caravan_fit_predicts_as_the_lab_does():
    caravan, entry = bh.example("caravan"), textbook()["caravan"]["logit"]
    with pytest.warns(bh.BetahatWarning, match="Separation: 103 rows"):
        fit = bh.logit("Purchase ~ .", caravan[1000:])
    for threshold in (0.5, 0.25):
        with pytest.warns(bh.BetahatWarning, match="exactly 0"):
            predicted = fit.predict(caravan[:1000], threshold)
        table = bh.confusion(caravan["Purchase"][:1000], predicted)
        expected = entry[f"confusion_{threshold}"]
        assert (table.tp, table.fp) == (expected["tp"], expected["fp"])


def digits(found, certified):
    certified = np.array(certified, float)
    errors = np.abs(found - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(errors.max(), 1e-16))


@pytest.mark.parametrize("name", NIST)
def test_nist_certified_digits(name):
    certified = NIST[name]
    with quietly():
        fit = bh.ols(certified["formula"], pl.read_csv(reference_file(f"nist/{name}.csv")))
    assert digits(fit.coef, certified["estimate"]) >= (7 if name == "Filip" else 13)
    assert digits(fit.std_error, certified["std_error"]) >= (7 if name == "Filip" else 12)
    assert digits(fit.glance()["r_squared"][0], certified["r_squared"]) >= 10
