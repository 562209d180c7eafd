"""Expressions and learned transforms, against R and exact arithmetic."""

import pickle
from contextlib import suppress
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline
from support import r_answers

from betahat.base.errors import BetahatError, DataError, FormulaError
from betahat.design import prepare
from betahat.design.expressions import (
    as_labels,
    evaluate,
    field_of,
    learn,
    require_sensible,
    stateful_calls,
)
from betahat.formula import parse_expression
from betahat.sources.batch import Batch, Field, Labels

R = r_answers("model_matrix")
MIXED = {
    "x": np.array([1.0, 0.0, -2.0, 4.0]),
    "small": np.array([100, 127, -128, 3], dtype=np.int8),
    "day": np.array([19_722.0, 19_723.0, 19_723.5, 19_724.0]),  # 19,723 is 2024-01-01
    "g": Labels(np.array([0, 1, 2, 0]), ["Yes", "yes", "No", "unused"]),
    "h": Labels(np.array([1, 1, 0, 0]), ["No", "Yes"]),
    "flag": Labels(np.array([0, 1, 1, 0]), [True, False]),
    "wide": np.array([[1.0, 10], [2, 30], [3, 20], [6, 40]]),
}
FIELDS = {
    "x": Field("number"),
    "small": Field("number"),
    "day": Field("date"),
    "g": Field("text", declared=("Yes", "yes", "No"), typed=True),
    "h": Field("text"),
    "flag": Field("boolean"),
    "wide": Field("number", width=2),
}


def batch_of(**columns):
    return Batch(columns, range(len(next(iter(columns.values())))))


def learned(text, batch, counts=None, pieces=1):
    """Parse an expression and learn its state, passing questions and answers through pickle."""
    expr, state = parse_expression(text), {}
    splits = np.array_split(np.arange(len(batch)), pieces)
    for call in (call for calls in stateful_calls([expr]) for call in calls):
        learner, summary = learn(call, state), None
        try:
            while True:
                question = pickle.loads(pickle.dumps(learner.send(summary)))
                answers = [
                    question(batch[s], None if counts is None else counts[s]) for s in splits
                ]
                merged = reduce(lambda a, b: a.merge(b) if a and b else a or b, answers)
                summary = pickle.loads(pickle.dumps(merged))
        except StopIteration as done:
            state[call.source] = done.value
    return expr, state


def computed(text, batch, counts=None, pieces=1):
    expr, state = learned(text, batch, counts, pieces)
    return evaluate(expr, batch, state)


def mixed(text):
    field_of(parse_expression(text), FIELDS)
    require_sensible(parse_expression(text), FIELDS)
    return plain(computed(text, batch_of(**MIXED)))


def plain(column):
    if isinstance(column, Labels):
        return [column.labels[code] if code >= 0 else None for code in column.codes]
    return column.tolist()


def r_batch(name):
    return batch_of(x=np.array(R[name]["x"]), z=np.array(R[name]["z"]))


@pytest.mark.parametrize("pieces", [1, 5, 24])
@pytest.mark.parametrize("text", R["transforms"])
def test_transforms_match_r_on_fitted_and_new_rows(text, pieces):
    expr, state = learned(text, r_batch("data"), pieces=pieces)
    width = field_of(expr, {"x": Field("number"), "z": Field("number")}).width
    for rows, answer in [("data", "fitted"), ("fresh", "fresh")]:
        found = evaluate(expr, r_batch(rows), state)
        assert found.shape[1:] == (() if width is None else (width,))
        assert_allclose(np.atleast_2d(found.T), R["transforms"][text][answer], 1e-10, 1e-12)
    assert evaluate(expr, r_batch("data")[:0], state).shape == (0, *found.shape[1:])


LEARNED = ["scale(x)", "x - mean(x)", "poly(x, 4)", "ns(x, 4)", "bs(x, 6)", "ns(center(x)^2, 2)"]


@pytest.mark.parametrize("text", LEARNED)
def test_counts_act_as_repeated_rows(text):
    batch, counts = r_batch("data"), np.random.default_rng(0).integers(0, 4, 24)
    counts[batch.columns["x"].argmax()] = 0
    expr, state = learned(text, batch, counts.astype(float), pieces=12)
    repeated = batch[np.repeat(np.arange(24), counts)]
    assert_allclose(evaluate(expr, repeated, state), computed(text, repeated), atol=1e-12)


@pytest.mark.parametrize("text", LEARNED)
def test_a_large_offset_changes_nothing(text):
    x = np.random.default_rng(0).integers(0, 1_000, 512).astype(float)
    shifted = computed(text, batch_of(x=x + 1.7e9), pieces=7)
    assert_allclose(shifted, computed(text, batch_of(x=x)), atol=1e-9)


def test_high_degree_polynomials_are_orthonormal():
    basis = computed("poly(x, 15)", batch_of(x=np.random.default_rng(0).random(2_000)), pieces=9)
    assert_allclose(basis.T @ basis, np.eye(15), atol=1e-8)


@pytest.mark.parametrize(("df", "degree"), [(6, 1), (9, 3), (100, 3), (14, 10)])
@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_b_splines_match_scipy_at_any_size(df, degree, unit):
    batch = batch_of(x=np.random.default_rng(0).exponential(unit, 500))
    expr, state = learned(f"bs(x, {df}, degree={degree}, intercept=TRUE)", batch)
    knots = np.pad(state[expr.source], degree, mode="edge")
    expected = BSpline.design_matrix(batch.columns["x"], knots, degree).toarray()
    found = evaluate(expr, batch, state)
    assert_allclose(found, expected, atol=1e-11)
    assert not found[expected == 0].any()


def test_knots_that_ties_put_on_the_boundary_move_inside():
    x = np.array([0.0] * 4 + [8, 9, 10, 11, 12])
    assert learned("ns(x, 4)", batch_of(x=x))[1] == {"ns(x, 4)": (0, 1, 8, 10, 12)}


def test_calls_learn_innermost_first_and_once():
    texts = ["poly(scale(x), 2)", "scale(x) + mean(z)", "poly(z, 2, raw=TRUE)"]
    rounds = stateful_calls(map(parse_expression, texts))
    expected = [["scale(x)", "mean(z)"], ["poly(scale(x), 2)"]]
    assert [[call.text for call in calls] for calls in rounds] == expected


def test_whole_powers_are_rounded_once():
    x = np.random.default_rng(0).uniform(-9, -3, 200)
    exact = np.array([[float(Fraction(v) ** power) for power in range(1, 11)] for v in x])
    found = computed("poly(x, 10, raw=TRUE)", batch_of(x=x))
    assert_allclose(found, exact, rtol=2.3e-16)
    assert (found == exact).mean() > 0.99
    assert_array_equal(computed("x^10", batch_of(x=x)), found[:, 9])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("small * small", [10_000, 16_129, 16_384, 9]),
        ("abs(small)", [100, 127, 128, 3]),
        ("flag + (x > 0) + TRUE", [3, 1, 1, 3]),
        ("2^3^2", [512] * 4),
        ("g == 'Yes'", [True, False, False, True]),
        ("g != h", [False, True, False, True]),
        ("flag == FALSE | x >= 4", [False, True, True, True]),
        ("C(small) == 3", [False, False, False, True]),
        ("day >= '2024-01-01'", [False, True, True, True]),
        ("'2024-01-01T12:00' < day", [False, False, False, True]),
        ("lower(g)", ["yes", "yes", "no", "yes"]),
        ("C(x/2)", [0.5, 0, -1, 2]),
        ("center(wide) * x", [[-2, -15], [0, 0], [0, 10], [12, 60]]),
        ("x" + " - x + x" * 5_000, [1, 0, -2, 4]),
        ("abs(0 - " * 100 + "x" + ")" * 100, [1, 0, 2, 4]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_values(text, expected):
    assert mixed(text) == expected


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("log(x)", DataError, r"log\(x\) is infinite in row 2"),
        ("sqrt(x) > 1", DataError, r"sqrt\(x\) is undefined in row 3"),
        ("1/(1/x)", DataError, "1/x is infinite in row 2"),
        ("exp(wide^2)", DataError, "infinite in row 2"),
        ("log(2, x + 2)", DataError, "undefined in row 3"),
        ("scale(log(x))", DataError, "infinite in row 2"),
        ("scale(x * 1e200)", DataError, "overflows"),
        ("scale(x * 0)", DataError, "does not vary"),
        ("ns(x * 0, 3)", DataError, "does not vary"),
        ("ns(x > 3, 2)", DataError, "too many ties"),
        ("bs(x, knots=9)", DataError, "between -2 and 4"),
        ("ns(x, 2, Boundary.knots=c(8, 9))", DataError, "no rows between"),
        ("poly(x, 4)", DataError, "more than 4 distinct values, and its column has 4"),
        ("log(g)", FormulaError, "g holds text"),
        ("lower(x)", FormulaError, "x is not text"),
        ("g < 'b'", FormulaError, "only by == and !="),
        ("x == '1'", FormulaError, "without quotes"),
        ("day > '1/2/2024'", FormulaError, "not a date"),
        ("poly(wide, 2)", FormulaError, "single column"),
        ("wide + poly(x, 3)", FormulaError, "different numbers of columns"),
    ],
)
def test_refusals(text, error, message):
    with pytest.raises(error, match=message):
        mixed(text)


def test_an_infinite_input_is_refused_even_where_the_result_is_finite():
    with pytest.raises(DataError, match="x is infinite in row 2"):
        computed("exp(-x)", batch_of(x=np.array([1, np.inf])))


def test_fields_of_factors():
    assert field_of(parse_expression("C(g)"), FIELDS) == Field("text", ("Yes", "yes", "No"))
    assert field_of(parse_expression("lower(g)"), FIELDS) == Field("text", ("yes", "no"))


@pytest.mark.parametrize(
    ("term", "baseline"),
    [("C(g, ref='c')", "c"), ("I(factor(k, 10))", 10), ("C(flag, ref=True)", True), ("C(g)", "a")],
)
def test_a_chosen_baseline_comes_first(term, baseline):
    with prepare(f"y ~ {term}", R["data"]) as rows:
        assert repr(rows.design.variables[0].levels[0]) == repr(baseline)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([127, -128, 127], np.int8, None),
        ([2**64 - 1, 2**64 - 2], np.uint64, None),
        ([5, 10**12], np.int64, None),
        ([3.0, -0.0, 3.0], np.float64, [3, 0, 3]),
        ([0.5, np.nan, 2.0], np.float64, [0.5, None, 2]),
        ([0.1, 2], np.float32, None),
        ([True, False], bool, None),
        ([], np.float64, None),
    ],
)
def test_numbers_become_labels(values, dtype, expected):
    assert repr(plain(as_labels(np.array(values, dtype)))) == repr(expected or values)


FORMS = [
    *(f"({{}} {operator} {{}})" for operator in ["+", "-", "*", "/", "^", "==", "<", "&"]),
    *(f"{name}({{}})" for name in ["I", "C", "lower", "log", "mean", "scale", "bs", "!", "-"]),
    *["poly({}, 2)", "poly({}, 2, raw=TRUE)", "ns({}, 2)", "log({}, {})"],
]
expressions = st.recursive(
    st.sampled_from([*MIXED, "0", "2", "1e308", "TRUE", "'Yes'", "'2024-01-01'"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(expressions)
def test_any_expression_gives_what_its_field_says_or_is_refused(text):
    with suppress(BetahatError):
        field = field_of(parse_expression(text), FIELDS)
        column = computed(text, batch_of(**MIXED), pieces=2)
        assert len(column) == 4
        assert isinstance(column, Labels) == (field.kind in ("text", "boolean"))
        if not isinstance(column, Labels):
            assert column.shape[1:] == (() if field.width is None else (field.width,))
            assert np.isfinite(column).all()
