"""Terms, their order and their coding."""

import math

import pytest
from support import r_answers

from betahat.base.errors import FormulaError, LimitError
from betahat.formula import Name, full_coding, parse

COLUMNS = [f"x{number}" for number in range(40)]


def labels(terms):
    return [":".join(variable.text for variable in term) for term in terms.terms]


def test_random_formulas_have_the_terms_and_coding_of_r():
    levels = {"a": 3, "b": 4, "c": 6}
    for text, expected in r_answers("model_matrix")["random"].items():
        terms = parse(text).expand()
        coding = full_coding(terms, lambda variable: variable.text in levels)
        widths = [
            math.prod(levels.get(v.text, 2) - 1 + full for v, full in zip(*pair, strict=True))
            for pair in zip(terms.terms, coding, strict=True)
        ]
        assert {"terms": labels(terms), "widths": widths} == expected, text


@pytest.mark.parametrize(
    ("right", "intercept"),
    [("x", True), ("0 + x", False), ("x + -1", False), ("x - 0", True), ("0 + x + 1", True)],
)
def test_the_last_word_on_the_intercept_stands(right, intercept):
    assert parse(f"y ~ {right}").expand().intercept is intercept


def test_columns_include_removed_ones_but_not_the_dot():
    formula = parse("log(y) ~ . - id + offset(log(n)) + y")
    assert formula.has_dot
    assert formula.columns == ("y", "id", "n")
    terms = formula.expand(["id", "a", "b c"])
    assert labels(terms) == ["a", "b c", "y"]
    assert [offset.text for offset in terms.offsets] == ["log(n)"]


def test_a_dot_in_backticks_is_a_column():
    assert labels(parse("y ~ `.`").expand(["a"])) == ["."]


def test_a_power_that_does_nothing_is_reported():
    assert parse("y ~ x^2 + (a + b)^2 + (z)**3").expand().powered == (Name("x"), Name("z"))


@pytest.mark.parametrize("right", ["x * offset(z)", "x - offset(z)"])
def test_an_offset_is_only_ever_added(right):
    with pytest.raises(FormulaError, match="An offset cannot"):
        parse(f"y ~ {right}").expand()


def test_ten_thousand_terms_are_allowed():
    names = [f"x{number}" for number in range(10_000)]
    terms = parse("y ~ " + " + ".join(names)).expand()
    assert labels(terms) == names
    assert full_coding(terms, lambda variable: True) == ((False,),) * 10_000
    assert len(parse("y ~ .^99999999999").expand(COLUMNS[:13]).terms) == 2**13 - 1
    with pytest.raises(LimitError, match="10,000 terms"):
        parse("y ~ . + more").expand(names)


def test_a_dot_may_list_the_columns_of_a_wider_table_but_not_cross_them():
    names = [f"x{number}" for number in range(30_000)]
    assert labels(parse("y ~ .").expand(names)) == names
    with pytest.raises(LimitError, match="10,000 terms"):
        parse("y ~ .^2").expand(names)


@pytest.mark.parametrize(
    "right", ["*".join(COLUMNS), "(.)^9", ".:.:.:.", ":".join([f"({'*'.join(COLUMNS[:13])})"] * 9)]
)
def test_an_explosion_of_terms_is_refused(right):
    with pytest.raises(LimitError, match="10,000 terms"):
        parse(f"y ~ {right}").expand(COLUMNS)
