"""What is said of a model's predictions does not depend on how its factors are coded."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import quietly

import betahat as bh

FORMULAS = [
    "{g} + x",
    "{g} * {h} + x",
    "0 + {g} + {t} + x",
    "{g} * x + {t}",
    "{g} + {g}:{t} + {k}",
]


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 400
    levels = {"g": "abcdef", "h": "pqr", "t": "uv"}
    table = {name: rng.choice(list(own), n) for name, own in levels.items()}
    table |= {"k": rng.integers(4, size=n), "x": rng.normal(3, size=n)}
    y = (table["g"] == "b") + (table["t"] == "u") + table["x"] / 2 + rng.normal(size=n)
    return pl.DataFrame(table | {"y": y, "high": y > 2, "grade": np.digitize(y, [1.5, 2.5])})


def both_codings(model, formula, data, **options):
    for coding in ("C({})", "C({}, sum)"):
        factors = {name: coding.format(name) for name in "ghtk"}
        yield model(formula.format(**factors), data, **options)


@pytest.mark.parametrize("terms", FORMULAS)
@pytest.mark.parametrize(
    ("model", "response"), [(bh.ols, "y"), (bh.logit, "high"), (bh.multinomial, "grade")]
)
def test_means_pairs_and_effects_are_those_of_treatment_contrasts(data, model, response, terms):
    def answers(fit):
        results = [bh.means(fit, data, "g", average=way) for way in ("balanced", "observed")]
        results += [results[0].pairs(), bh.marginal_effects(fit, data, by="h")]
        return np.hstack([[own.estimate, own.std_error] for own in results])

    with quietly():
        plain, summed = map(answers, both_codings(model, f"{response} ~ {terms}", data))
    assert_allclose(summed, plain, rtol=1e-6, atol=1e-8)


def test_the_means_of_one_factor_are_its_sample_means(data):
    found = bh.means(bh.ols("y ~ C(g, sum)", data), data, "g")
    assert_allclose(found.estimate, data.group_by("g").agg(pl.mean("y")).sort("g")["y"])


@pytest.mark.parametrize("terms", FORMULAS)
@pytest.mark.parametrize("standardize", [True, False])
def test_a_penalty_charges_the_same_under_either_coding(data, terms, standardize):
    fits = both_codings(bh.ridge, f"y ~ {terms}", data, penalty=0.2, standardize=standardize)
    plain, summed = (fit.predict(data) for fit in fits)
    assert_allclose(summed, plain, rtol=1e-7)


def test_neighbours_do_not_depend_on_the_coding_of_an_interaction(data):
    plain, summed = (
        fit.predict(data) for fit in both_codings(bh.knn_regression, "y ~ {h} * x", data)
    )
    assert_allclose(summed, plain)
    assert_allclose(bh.knn_regression("y ~ C(h, ref='r') * x", data).predict(data), plain)


@pytest.mark.parametrize("terms", [*FORMULAS, "{t} * x"])
@pytest.mark.parametrize("model", [bh.lda, bh.qda])
@quietly()
def test_shrinkage_singles_out_no_level(data, model, terms):
    fits = list(both_codings(model, f"grade ~ {terms}", data, shrinkage=0.4))
    last = {"g": "C(g, ref='f')", "h": "C(h, ref='r')", "t": "C(t, ref='v')", "k": "C(k, ref=3)"}
    fits.append(model(f"grade ~ {terms.format(**last)}", data, shrinkage=0.4))
    plain, *others = (fit.predict_proba(data) for fit in fits)
    for found in others:
        assert_allclose(found, plain, rtol=1e-8)


def test_shrinkage_of_a_factor_is_that_of_all_its_indicators(data):
    marked = data.to_dummies("h")
    by_hand = bh.lda("grade ~ h_p + h_q + h_r + x", marked, shrinkage=0.4).predict_proba(marked)
    assert_allclose(bh.lda("grade ~ h + x", data, shrinkage=0.4).predict_proba(data), by_hand)


def test_checks_of_class_variances_pass_over_coded_columns(data):
    for fit in both_codings(bh.lda, "grade ~ {g} * {t} + {h} * x", data):
        assert "unequal_variance" not in bh.check(fit, data).kinds


@pytest.mark.parametrize("terms", ["{g} + x", "0 + {g} + {t} + x", "{h} * {t} + x"])
def test_crude_estimates_are_those_of_each_factor_alone(data, terms):
    _, fit = both_codings(bh.ols, f"y ~ {terms}", data)
    found, last = bh.confounding(fit, data), "t" if "{t}" in terms else "g"
    alone = bh.ols(f"y ~ C({last}, sum)", data)
    crude = dict(zip(found.terms, found.crude, strict=True))
    assert_allclose([crude[name] for name in alone.terms[1:]], alone.coef[1:])
