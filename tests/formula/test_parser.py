"""Reading formulas: what is accepted, how it prints, and how the rest is refused."""

import pickle
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fuzz_examples

from betahat.base.errors import BetahatError, FormulaError, LimitError
from betahat.formula import Call, Name, Number, Text, full_coding, parse, parse_expression, walk

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=fuzz_examples(300))


def shape(expr):
    return [(e.function, len(e.args)) if isinstance(e, Call) else e for e in walk(expr)]


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("I( x ** 2 )", "I(x^2)"),
        ("log(x+1.0)", "log(x + 1)"),
        ("poly(x,2,raw=T)", "poly(x, 2, raw = TRUE)"),
        ("ns(x,knots=c(-1,.5))", "ns(x, knots = c(-1, 0.5))"),
        ("C(g,ref='b')", 'C(g, ref = "b")'),
        ("((a))-(b-c)/d*e", "a - (b - c)/d * e"),
        ("(-a)^2 + -a^-2", "(-a)^2 - a^-2"),
        ("!a>1&&b==True", "!a > 1 & b == TRUE"),
        ("2*x %% 3 %/% -z", "2 * (x%%3)%/%-z"),
        ("C(g,Sum)", "C(g, contr.sum)"),
        ("cut(x,c(-Inf,1:3))", "cut(x, c(-Inf, 1:3))"),
        ("`unit price`", "unit price"),
        ("log(`unit price`)", "log(`unit price`)"),
        ("Sepal.Length+größe+आयु", "Sepal.Length + größe + आयु"),
    ],
)
def test_expressions_print_in_one_form(written, printed):
    assert parse_expression(written).text == printed


def test_chains_are_flat():
    expected = [("+", 3), ("*", 2), Number(2), Name("a"), ("-", 1), Name("b"), Name("c")]
    assert shape(parse_expression("2*a - b + c")) == expected


@pytest.mark.parametrize(
    ("before", "after", "advice"),
    [
        ("", "", "response is missing"),
        ("", "~ x", "response is missing"),
        ("", "1 ~ x", "must name a column"),
        ("y + x", "", "~ is missing"),
        ("y ", "= x", "Write ~"),
        ("y ~ x ", "~ z", "'~' cannot go here"),
        ("y ~ x +", "", "the text ends"),
        ("y ~ (x + z", "", "closing bracket"),
        ("y ~ x", ")", "never opened"),
        ("y ~ ", "`x", "never closed"),
        ("y ~ unit ", "price", "backticks"),
        ("y ~ d", "$x", "backticks"),
        ("y ~ ", "'x'", "backticks, not quotes"),
        ("y ~ ", "2*x", "inside I()"),
        ("y ~ x", "^0.5", "I(x^0.5)"),
        ("y ~ x ", "> 1", "inside I()"),
        ("y ~ I(1 < x ", "< 2)", "with &"),
        ("y ~ I(a", ":b)", "combines terms"),
        ("y ~ log(", ".)", "only as a term"),
        ("y ~ I(x * ", "1e999)", "too large"),
        ("y ~ x:(1 ", "| g)", "added on its own"),
        ("y ~ ", "cbind(s, f)", "only as the whole response"),
        ("y ~ x + (x ", "| log(g))", "Groups are columns"),
        ("y ~ ", "ifelse(x, 1)", "ifelse(test, yes, no)"),
        ("y ~ ", "cut(x)", "needs breaks"),
        ("y ~ ", "cut(x, seq(0, 1e9))", "breaks must be"),
        ("y ~ ", "factor(g, c(1, 1))", "listed twice"),
        ("y ~ I(g ", "%in% h)", "list of values"),
        ("y ~ ", "np.log(x)", "Write log()"),
        ("y ~ ", "sqr(x)", "Did you mean 'sqrt'"),
        ("y ~ ", "__import__('os')", "not a function"),
        ("y ~ ", "log()", "needs a column"),
        ("y ~ ", "exp(x, z)", "too many"),
        ("y ~ ", "poly(x, z)", "degree must be a whole number"),
        ("y ~ ", "poly(x, 1e9)", "from 1 to 100"),
        ("y ~ ", "ns(x, knot=1)", "Did you mean 'knots'"),
        ("y ~ ", "ns(x, df=2, df=3)", "twice"),
        ("y ~ ", "bs(x, df=2)", "at least 3"),
        ("y ~ ", "ns(x, Boundary.knots=c(1, 1))", "two different"),
        ("y ~ log(", "offset(x))", "term of its own"),
    ],
)
def test_an_error_points_at_the_place_and_gives_advice(before, after, advice):
    with pytest.raises(FormulaError, match=re.escape(advice)) as caught:
        parse(before + after)
    assert str(caught.value).split("\n")[1:] == [
        f"    {before}{after}",
        f"    {' ' * len(before)}^",
    ]


def test_an_error_in_a_long_formula_shows_only_its_surroundings():
    with pytest.raises(FormulaError) as caught:
        parse("y ~ " + "x +\n" * 5_000 + "\x1b[31m" + " + x" * 5_000)
    assert len(str(caught.value)) < 400
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize("formula", [None, 3, ["y ~ x"], b"y ~ x"])
def test_a_formula_must_be_text(formula):
    with pytest.raises(FormulaError, match="must be text"):
        parse(formula)


@pytest.mark.parametrize(
    "right",
    [
        "(" * 101 + "x" + ")" * 101,
        "log(" * 5_000 + "x" + ")" * 5_000,
        "-" * 5_000 + "x",
        "I(" + "x^" * 5_000 + "x)",
        "I(" + "a|b&c>d+e*(" * 90 + "x" + ")" * 91,
        "I(" + "(" * 90 + "x" + ")^2*a+b>c&d|e" * 90 + ")",
        "I(" + "x %% " * 5_000 + "x)",
        "x + " * 25_000 + "x",
    ],
    ids=lambda right: right[:12],
)
def test_limits_are_refused(right):
    with pytest.raises(LimitError, match="limit"):
        parse(f"y ~ {right}")


@pytest.mark.parametrize(
    "right",
    [
        "(" * 100 + "x" + ")" * 100,
        "abs(1 - " * 100 + "x" + ")" * 100,
        "log(x, base=" * 100 + "x" + ")" * 100,
        "I(" + "x - x/x + " * 9_000 + "x)",
    ],
    ids=lambda right: right[:12],
)
def test_formulas_at_the_limits_parse_and_pickle(right):
    formula = parse(f"y ~ {right}")
    [[variable]] = formula.expand().terms
    assert shape(pickle.loads(pickle.dumps(variable))) == shape(variable)
    assert pickle.loads(pickle.dumps(formula)).expand() == formula.expand()


WORDS = "x y . 0 1 2 1e9 TRUE 'a' `b` log( I( C( poly( ns( bs( c( offset( df= knots= ref= ( ) ) ,"
WORDS += " cut( ifelse( is.na( seq( quantile( interaction( cbind( levels= Inf sum pi NA"
WORDS += " s( by= k= cyclic= contr.poly"
OPERATORS = ["+", "-", "*", "/", "^", ":", "%in%", "%%", "%/%", "<", "==", "&", "|", "||"]


TWO_ARGUMENTS = ["poly", "bs", "scale", "cut", "C", "pmin", "round", "interaction", "relevel"]
LISTS = st.sampled_from(
    ["c(-Inf, 1)", "c('a', T)", "-1:3", "seq(0, 1, by=.5)", "quantile(x)", "sum", "contr.poly"]
)


def grow(inner):
    return (
        st.tuples(inner, st.sampled_from(OPERATORS), inner).map(" ".join)
        | st.builds(
            "{}({})".format, st.sampled_from(["", "", "-", "!", "I", "log", "C", "s"]), inner
        )
        | st.builds("{}({}, {})".format, st.sampled_from(TWO_ARGUMENTS), inner, inner | LISTS)
        | st.builds("ifelse(is.na({}), {}, {})".format, inner, inner, inner)
        | st.builds("s({}, by={})".format, inner, inner)
        | st.builds("({} %in% {})".format, inner, LISTS)
    )


grammatical = st.recursive(st.sampled_from(["x", "z", "`a b`", "1", "2", "'t'", "TRUE"]), grow)
jumbled = st.lists(st.sampled_from([*WORDS.split(), *OPERATORS, "~", "!"])).map(" ".join)


@seeded
@given(
    st.sampled_from(["", "y ~ ", "y ~ (x | g) + ", "y ~ w | ", "y ~ w | v ~ "]),
    st.text() | jumbled | grammatical,
)
def test_any_text_is_expanded_or_refused(start, rest):
    with suppress(BetahatError):
        terms = parse(start + rest).expand(["a", "b"])
        assert list(map(len, full_coding(terms, lambda _: True))) == list(map(len, terms.terms))


@seeded
@given(grammatical)
def test_source_parses_back_to_the_same_tree(text):
    try:
        expr = parse_expression(text)
    except FormulaError:
        return
    assert shape(parse_expression(expr.source)) == shape(expr)


@seeded
@given(st.text() | st.text("`\\\"'.1aT "))
def test_any_name_or_text_can_be_quoted(text):
    assert parse_expression(Name(text).source) == Name(text)
    assert parse_expression(Text(text).source) == Text(text)
