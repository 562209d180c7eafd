"""lme4's terms mean what they do there, and reach only the models that fit them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import quietly

import betahat as bh
from betahat.design import Scorer, prepare
from betahat.design.subsets import formula_of
from betahat.formula import parse

RNG = np.random.default_rng(0)
DATA = {
    **{name: RNG.normal(size=60) for name in ("y", "x", "z")},
    "a": RNG.choice(list("pqr"), 60),
    "b": RNG.integers(0, 4, 60),
}


def design_of(formula):
    with prepare(formula, DATA, reml=True) as rows:
        return rows.design


@pytest.mark.parametrize(
    ("terms", "meaning"),
    [
        ("(1 | a)", "1 + (1 | a)"),
        ("(1 | a) - 1", "0 + (1 | a)"),
        ("(x - 1 | a) + z", "z + (0 + x | a)"),
        ("(1 | a/b)", "1 + (1 | a) + (1 | a:b)"),
        ("(x + z || C(b))", "1 + (1 | b) + (0 + x | b) + (0 + z | b)"),
        ("((1 | a:b) + (0 + x | b:a)) + (1 | a:b)", "1 + (1 | a:b) + (0 + x | a:b)"),
        ("(a * x | b)", "1 + (1 + a + x + a:x | b)"),
        ("(sin(pi * x) | b)", "1 + (1 + sin(pi() * x) | b)"),
        (". + s(x) + (1 | b)", "z + a + s(x) + (1 | b)"),
        ("(x > 0 | z > 0) + (1 | b)", "I(x > 0 | z > 0) + (1 | b)"),
    ],
)
def test_terms_multiply_out_and_are_written_back(terms, meaning):
    for formula in (f"y ~ {terms}", f"y ~ {meaning}"):
        design = design_of(formula)
        assert formula_of(design, design.terms, design.intercept) == f"y ~ {meaning}"


def test_a_factor_keeps_its_baseline_only_with_no_intercept():
    for effects, first in (("a", "Intercept"), ("0 + a", "a[p]")):
        design = design_of(f"y ~ ({effects} | b)")
        assert design.effect_names(design.random[0]) == [first, "a[q]", "a[r]"]


@pytest.mark.parametrize("unseen", [None, "missing"])
def test_a_new_level_is_scored_with_no_code(unseen):
    scorer = Scorer(design_of("y ~ (1 | a)"), lambda x: 1.0 * x.groups[0].codes[None], 1, unseen)
    assert_array_equal(scorer.run({"a": ["r", "new"]}), [[2, -1]])


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(0 | a)", "no effects"),
        ("(. | a)", "Name the columns"),
        ("(y | a)", "response cannot"),
        ("(s(x) | a)", "by=g"),
        ("(1 | 1)", "Groups are columns"),
        ("(1 | a | b)", "one bar"),
        ("x - (1 | a)", "added on its own"),
        ("(1 | a) + (x | a)", "intercept is in two random terms of a"),
        ("(1 | a) | b", "fixed effects"),
    ],
)
def test_a_random_term_that_means_nothing_is_refused(terms, message):
    with pytest.raises(bh.BetahatError, match=message):
        parse(f"y ~ {terms}")


@pytest.mark.parametrize(("terms", "advice"), [("(1 | a)", "Use mixed"), ("s(x)", "Use gam")])
@pytest.mark.parametrize("model", ["ols", "glm", "lasso", "knn_regression", "robust"])
def test_other_models_refuse_by_naming_the_right_one(model, terms, advice):
    for verb in (bh.fit, bh.cross_validate):
        with pytest.raises(bh.BetahatError, match=advice):
            verb(f"y ~ z + {terms}", DATA, model)


def test_fit_chooses_the_model_from_the_formula_and_the_family_from_the_response():
    with quietly():
        chosen = bh.fit("y > 0 ~ x + (1 | b)", DATA)
        assert_array_equal(chosen.coef, bh.mixed("y > 0 ~ x + (1 | b)", DATA, "binomial").coef)
        assert bh.fit("b ~ x + (1 | a)", DATA, family="poisson").model == "mixed"
        assert bh.fit("y ~ s(x) + (1 | a)", DATA).model == "gam"
    with pytest.raises(bh.BetahatError, match="more classes"):
        bh.fit("a ~ (1 | b)", DATA)
    with pytest.raises(bh.BetahatError, match="Use gam"):
        bh.mixed("y ~ s(x) + (1 | b)", DATA)
