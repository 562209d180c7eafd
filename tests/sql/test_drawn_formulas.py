"""Draw a formula, a model and options: every way of scoring new rows must give the same."""

import random
import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import cache

import databases
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import fuzz_examples, quietly

import betahat as bh
from betahat.base.errors import UnseenLevelError
from betahat.formula.functions import FUNCTIONS

KIDS = {1: "0", 2: "1", 3: "2", 4: "3+"}  # value labels, in a Stata file
# Each <kind> stands for one of its forms. The first list of a kind needs no further call.
COLUMNS = {
    "number": ["x", "z", "k", "weight", "single", "tenths", "flag", "as.numeric(kids)"],
    "spread": ["x", "z", "k", "weight", "when"],
    "stepped": ["x", "z", "k", "weight", "single", "tenths"],
    "test": ["flag", "is.na(<column>)", '(answer == "Yes")', "(kids >= 2)", '(g != "a")'],
    "text": ["g", "h", "answer", "ranked", "spelled"],
    "code": [
        "k",
        "single",
        "tenths",
        "flag",
        "day",
        "kids",
        "serial",
        "g",
        "h",
        "answer",
        "ranked",
    ],
    "column": ["x", "k", "single", "flag", "g", "answer", "day", "kids", "ranked"],
    "date": ["when", "day"],
    "compares": ["==", "!=", "<", "<=", ">", ">="],
    "constant": ["0.2", "0.3", "1", "2"],
}
CALLS = {
    "number": [
        *(f"{f}(<number>)" for f in ("sin", "cos", "atan", "tanh", "asinh", "abs", "center")),
        *(f"{f}(abs(<number>) + 2)" for f in ("log", "log2", "log10", "log1p", "sqrt", "acosh")),
        *(f"{f}(sin(<number>) / 2)" for f in ("exp", "expm1", "tan", "sinh", "cosh")),
        *(f"{f}(sin(<number>) / 2)" for f in ("asin", "acos", "atanh")),
        *(f"{f}(<stepped>)" for f in ("floor", "ceiling", "trunc", "sign", "round", "as.integer")),
        *(f"(<number> - {f}(<number>))" for f in ("mean", "median", "sd", "var", "min", "max")),
        *(f"{f}(<date>)" for f in ("year", "quarter", "month", "weekday", "hour")),
        *("(<number> + <number>)", "(<number> * <number>)", "(<number> / (2 + <test>))"),
        *("(<number>^2)", "(-<number> * pi)", "(k %% 3)", "(k %/% 2)", "log(z, 3)", "round(z, 1)"),
        *("pmin(<number>, <number>)", "pmax(<number>, <number>, na.rm=TRUE)", "scale(<number>)"),
        *("ifelse(<test>, <number>, <number>)", "ifelse(<test>, NA, <number>)", "(<test> * z)"),
        *("as.numeric(spelled)", "as.double(<test>)", "(when - day)", "cut(z, 3, labels=FALSE)"),
    ],
    "test": [
        *("(<stepped> <compares> <constant>)", "(<stepped> <compares> <stepped>)"),
        *("(<stepped> <compares> median(<stepped>))", "(z > quantile(z, 0.3))"),
        *("(<test> & <test>)", "(<test> | <test>)", "(!<test>)", "(<test> == TRUE)"),
        *("(<stepped> %in% c(0.2, 1, 2))", '(<text> %in% c("a", "Yes", "mid", "2.5"))'),
        *('(<date> <compares> "2020-01-02")', "(<text> == <text>)", "(when > day)"),
        *("is.na(<number>)", "ifelse(<test>, <test>, FALSE)", '(kids == "1")'),
        *('(factor(<code>) != "2")', '(C(<code>) %in% c("0.3", "TRUE"))'),
        *("(<stepped> * 2 <compares> 0.6)", "(abs(<stepped>) <compares> <constant>)"),
    ],
    "text": [
        *("lower(<text>)", "as.character(<code>)", "interaction(<code>, <code>)"),
        *('ifelse(<test>, <text>, "none")', "ifelse(<test>, <text>, NA)", "cut(<spread>, 3)"),
        *("cut(<stepped>, c(-Inf, 0.2, 1, Inf))", "cut(<stepped>, c(0.1, 0.3, 5), right=FALSE)"),
        *("cut(z, quantile(z), include.lowest=TRUE)", 'factor(g, levels=c("b", "a", "c"))'),
        *('factor(k, levels=c(1, 2, 3), labels=c("p", "q", "q"))', "as.factor(<code>)"),
        *("factor(<code>)", "cut(<stepped>, c(-9, median(<stepped>), 20))"),
    ],
    "variable": [
        *("I(<number>)", "I(<number>)", "I(<test>)", "<text>", "<text>", "<column>", "<date>"),
        *("C(<code>)", "C(<code>, sum)", "C(<code>, poly)", "relevel(<text>, 2)"),
        *("poly(<spread>, 2)", "poly(<number>, 2, raw=TRUE)", "ns(<spread>, 2)", "bs(<spread>, 4)"),
    ],
    "term": ["<variable>"] * 4 + ["<variable> * <variable>", "<variable>:<variable>"],
    "offset": ["offset(log(z))", "offset(sin(<number>))"],
}
# A function, its formula around the terms, and its own options.
MODELS = [
    ("ols", "y ~ {}", {}),
    ("ols", "log(y) ~ 0 + {} + <offset>", {}),
    ("ols", "y ~ {} | <code>", {}),
    ("ols", "y ~ {} | <code> + <code>:<code>", {}),
    ("ols", "y ~ {}", {"by": "<code>"}),
    ("logit", "won ~ {}", {}),
    ("poisson", "count ~ {} + <offset>", {}),
    ("poisson", "count ~ {} | <code>", {}),
    ("glm", "cbind(count, 3) ~ {}", {"family": "binomial", "link": "probit"}),
    ("ridge", "y ~ {}", {"penalty": 0.1}),
    ("lasso", "won ~ {}", {"penalty": 0.02}),
    ("multinomial", "grade ~ {}", {}),
    ("ordinal", "grade ~ {}", {}),
    ("lda", "grade ~ {}", {}),
    ("quantile", "y ~ {}", {}),
    ("iv", "y ~ {} | price ~ tax", {}),
    ("mixed", "y ~ {} + (1 | <code>)", {}),
    ("gam", "y ~ {} + s(<spread>, k=4)", {}),
]


def expanded(form, rng, depth=0):
    def choice(match):
        kind = match[1]
        is_column = kind not in CALLS or (kind in COLUMNS and rng.random() < depth / 6)
        return expanded(rng.choice((COLUMNS if is_column else CALLS)[kind]), rng, depth + 1)

    return re.sub(r"<([a-z]+)>", choice, form)


@cache
def table(n, gaps, new=False):
    """Make rows, with gaps in every input or none. New ones have some new labels."""
    rng = np.random.default_rng([n, gaps])

    def among(*values, rare=()):
        weights = np.array([1.0] * len(values) + [0.05 + 0.2 * new] * len(rare))
        return np.array([*values, *rare])[rng.choice(len(weights), n, p=weights / weights.sum())]

    inputs = {
        "x": rng.normal(size=n),
        "z": rng.uniform(0.5, 9, n),
        "weight": rng.normal(1, 1, n).astype(np.float32),
        "k": among(-2, 0, 1, 2, 3, rare=[7, 5 + new]),
        "tenths": among(1, 2, 3, rare=[4 + new]) * 0.1,
        "single": among(0.1, 0.2, 0.3, rare=[1 + new]).astype(np.float32),
        "serial": 2**60 + among(0, 1, 2, rare=[3 + new]),
        "kids": among(*KIDS),
        "flag": among(False, True, False),
        "answer": among("No", "Yes"),
        "g": among("a", "b", "c", rare=["d", "ef"[new]]),
        "h": among("Low", "ÉLEVÉ", "mid", "a"),
        "spelled": among("0", "2.5", "5"),
        "ranked": pl.Series(among(*"cab"), dtype=pl.Enum(list("cab"))),
        "when": [datetime(2020, 1, 1) + timedelta(hours=int(t)) for t in rng.integers(0, 3e4, n)],
        "day": [date(2020, 1, int(t)) for t in among(1, 2, 3, rare=[20 + new])],
    }
    eta, tax = inputs["x"] / 2 + inputs["flag"] / 2, rng.normal(size=n)
    others = {
        "id": np.arange(n),
        "times": 1 + np.arange(n) % 3,
        "tax": tax,
        "price": tax + rng.normal(size=n),
        "y": np.exp(eta + rng.normal(size=n) / 3),
        "count": rng.poisson(np.exp(eta)),
        "won": eta + rng.logistic(size=n) > 0,
        "grade": np.digitize(eta + rng.logistic(size=n), [-0.5, 1]),
    }
    blanked = (pl.when(pl.Series(rng.random(n) > gaps / 100)).then(name) for name in inputs)
    return pl.DataFrame(inputs | others).with_columns(blanked)


def stored(frame, kind, stem):
    path = stem.with_suffix(f".{kind}")
    if kind == "csv":
        frame.write_csv(path)
    elif kind == "dta":
        plain = frame.with_columns(
            pl.col(pl.Boolean).cast(pl.Int8), pl.col("serial").cast(pl.String)
        )
        plain = plain.with_columns(pl.col(pl.Enum, pl.String).cast(pl.String).fill_null(""))
        days = {"when": "tc", "day": "td"}
        plain.to_pandas().to_stata(
            path, write_index=False, convert_dates=days, value_labels={"kids": KIDS}, version=118
        )
    return frame if kind == "frame" else path


def drawn(seed):
    rng = random.Random(seed)
    model, around, own = rng.choice(MODELS)
    formula = expanded(around.format(" + ".join(["<term>"] * rng.randint(1, 2))), rng)
    options = {name: expanded(x, rng) if name == "by" else x for name, x in own.items()}
    options |= rng.choice([{}, {"impute": True}]) | rng.choice([{}, {}, {"lump": 12}])
    options |= rng.choice([{}, {}, {}, {"counts": "times"}])
    kind = rng.choice(["frame", "frame", "csv", "dta"])
    return model, formula, options, kind, rng.choice([0, 5, 15]), rng.choice([None, "missing"])


def scores(frame):
    own = pl.selectors.starts_with("fitted", "prob_")
    found = frame.select(own.cast(pl.Float64)).to_numpy()
    return np.where(np.isinf(found), np.nan, found)  # a query gives NULL for infinity


def check_draw(seed, folder):
    """Hold every way of scoring to `augment`. Return whether the draw could be fitted."""
    model, formula, options, kind, gaps, unseen = drawn(seed)
    training, new = stored(table(300, gaps), kind, folder / "training"), table(60, 10, new=True)
    if kind == "dta":  # which has no booleans
        new = new.with_columns(pl.col(pl.Boolean).cast(pl.Int8))
    try:
        fit = getattr(bh, model)(formula, training, **options)
    except bh.BetahatError:
        return False
    try:
        fit.predict(new)
        default = None
    except UnseenLevelError:
        default = unseen = "missing"  # which is what a query does
    expected = fit.predict(new, unseen=unseen)

    def same(found, wanted, route, tolerance=1e-9):
        found, wanted = (np.asarray(x, np.float64) for x in (found, wanted))
        assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=route)

    bh.save(fit, folder / "fit.json")
    loaded = bh.load(folder / "fit.json")
    same(loaded.predict(new, unseen=unseen), expected, "loaded")
    # Records and SQLite have no float32.
    widened = new.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))
    as_widened = fit.predict(widened, unseen=unseen)
    same(as_widened, expected, "float64", 1e-3)
    alone = [loaded.predict(row, unseen=unseen)[0] for row in widened[:12].to_dicts()]
    same(np.array(alone, np.float64), as_widened[:12], "one record")
    written = new.with_columns(pl.col("kids").replace_strict(KIDS)) if kind == "dta" else new
    same(loaded.predict(stored(written, "csv", folder / "new"), unseen=unseen), as_widened, "CSV")
    parts = None
    with suppress(bh.BetahatError, AttributeError):  # for several equations, or infinite estimates
        parts = fit.contributions(new, unseen=unseen).to_numpy().sum(axis=1)
    if parts is not None:
        same(parts, fit.predict(new, scale="link", unseen=unseen), "contributions", 1e-7)
    for dialect, rows, own in (("duckdb", new, fit), ("sqlite", widened, loaded)):
        try:
            query = own.to_sql("rows", dialect, keep="id")
        except bh.BetahatError as refusal:
            assert "cannot be written" in str(refusal), refusal
            continue
        found = getattr(databases, f"in_{dialect}")(query, rows).sort("id")
        same(scores(found), scores(fit.augment(rows, unseen=default)), dialect, 1e-5)
    moved = bh.drift(loaded, training).tidy()
    # A column that a penalty has removed is not read, so its gaps no longer leave rows out.
    most = 0.1 if "penalty" in options else 0.02
    assert (moved := moved.filter(pl.col("psi").fill_nan(0) > most)).is_empty(), moved.rows()
    return True


@pytest.mark.parametrize("run", range(fuzz_examples(100) // 10))
def test_every_way_of_scoring_agrees(run, tmp_path):
    with quietly():
        assert sum(check_draw(seed, tmp_path) for seed in range(10 * run, 10 * run + 10)) >= 5


def test_every_function_can_be_drawn():
    forms = [*COLUMNS.values(), *CALLS.values(), [formula for _, formula, _ in MODELS]]
    written = " ".join(form for own in forms for form in own)
    words = re.findall(r"[A-Za-z][\w.]*|%\w*/?%|[=!<>]=|\S", written)
    assert FUNCTIONS.keys() <= set(words)
