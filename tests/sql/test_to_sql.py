"""A fit's SQL, run in real databases, gives what `augment` does."""

from datetime import datetime, timedelta
from functools import cache, partial

import databases
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import quietly

import betahat as bh
from betahat.base import limits
from betahat.base.errors import UnseenLevelError

AWKWARD = ["O'Brien", 'say "hi"', "back\\slash\\", "\\'; --", "a\n  b", "%s ? :x $1 {y}", "Ünï /*"]


@pytest.fixture(scope="module")
def postgres():
    if not (programs := databases.postgres_programs()):
        pytest.skip("PostgreSQL is not installed")
    with databases.postgres_server(programs) as database:
        yield database


@pytest.fixture(params=["sqlite", "duckdb", pytest.param("postgres", marks=pytest.mark.slow)])
def dialect(request):
    return request.param


@pytest.fixture
def run(dialect, request):
    if dialect == "postgres":
        return partial(databases.in_postgres, request.getfixturevalue("postgres"))
    return getattr(databases, f"in_{dialect}")


@cache
def rows(seed=0, n=300):
    rng = np.random.default_rng(seed)
    x, g, h = rng.normal(size=n), rng.integers(0, 6, n), rng.integers(0, 3, n)
    eta = 0.5 * x + 0.2 * g - 0.5
    latent = eta + rng.logistic(size=n)
    return pl.DataFrame(
        {
            "id": np.arange(n),
            "x": x * (1 + seed),  # so that new rows lie beyond the knots
            "z": rng.uniform(0.5, 9, n),
            "k": rng.integers(-4, 9, n),
            "tenths": rng.integers(1, 5, n) * 0.1,
            "single": (rng.integers(1, 5, n) / 10).astype(np.float32),
            "long": 2**60 + h,
            "g": np.array(list("abcdef"))[g],
            "h": np.array(["Low", "ÉLEVÉ", "mid"])[h],
            "spelled": (h * 2.5).astype(str),
            "ranked": pl.Series(np.array(list("cab"))[h], dtype=pl.Enum(list("cab"))),
            "flag": rng.random(n) < 0.4,
            "when": [
                datetime(2020, 1, 1) + timedelta(hours=int(t)) for t in rng.integers(0, 3e4, n)
            ],
            "day": [datetime(2020, 1, 1 + int(t)).date() for t in h],
            "y": np.exp(eta + rng.normal(size=n) / 3),
            "count": rng.poisson(np.exp(eta)),
            "event": np.where(latent > 0, "yes", "no"),
            "won": latent > 0,
            "grade": np.digitize(latent, [-1, 0, 1]),
        }
    )


def with_gaps(frame, *names):
    gaps = (pl.when(pl.col("id") % 17 != k).then(pl.col(name)) for k, name in enumerate(names))
    return frame.with_columns(gaps)


def new_rows():
    unseen = pl.when(pl.col("id") % 10 == 9).then(pl.lit("new")).otherwise("g").alias("g")
    return with_gaps(rows(1, 80).with_columns(unseen), "x", "g", "k", "flag", "h", "when", "z")


def check(fit, new, dialect, run):
    if dialect == "sqlite":  # which has no float32
        new = as_typed(new)
    with quietly():
        try:
            expected = fit.augment(new)
        except UnseenLevelError:
            expected = fit.augment(new, unseen="missing")
    found = run(fit.to_sql("rows", dialect=dialect), new).sort("id")
    added = [x for x in expected.columns[new.width :] if x.startswith(("fitted", "pr"))]
    assert found.columns == [*new.columns, *added]
    for name in added:
        if expected[name].dtype.is_float():
            ours, theirs = (own[name].cast(pl.Float64).to_numpy() for own in (found, expected))
            assert np.isfinite(theirs).any()
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-13, err_msg=name)
        else:
            assert found[name].to_list() == expected[name].to_list()


TERMS = [
    "1",
    "0 + g * x + h:z + flag",
    "C(g, sum) * C(h, poly) + C(k) + C(tenths) + C(single)",
    "C(long) + x",
    "C(day) + when",
    "poly(x, 4) * flag + poly(z, 3, raw=TRUE) + scale(k) + center(tenths)",
    "ns(x, 4):h + bs(z, 5) + ns(k, 2):poly(tenths, 2)",
    "log(z) + log(z + 1, 3) + sqrt(z) + exp(x) + I(k/3 - x^2) + I(1/z) + log1p(z) + expm1(x/9)",
    "sin(x) + cos(x) + atan(x) + tanh(x) + asinh(x) + cosh(x) + acos(z/10) + abs(k) + I(-x)",
    "round(k/2) + round(z, 1) + floor(log10(tenths * 10 + 6)) + trunc(x) + sign(k) + I(k %% 3)",
    "I(k %/% 2) + ceiling(z) + pmin(x, z, 1) + pmax(x, k, na.rm=TRUE) + I(x > mean(x))",
    "cut(z, 3) + cut(k, c(-4, 0, 3, Inf), include.lowest=TRUE) + cut(single, c(0, 0.2, 1))",
    'cut(x, c(-Inf, 0, 1), right=FALSE, labels=c("a", "b")) + cut(z, 4, labels=FALSE)',
    'I(g == "a" | x > 1) + I(!flag & k != 2) + I(g %in% c("b", "c")) + I(k %in% c(1, 2))',
    'ifelse(x > 0, log(x), 0) + ifelse(flag, h, "none") + is.na(k) + I(single > 0.2)',
    'factor(g, levels=c("b", "a", "c")) + factor(k, levels=c(1, 2, 3), labels=c("p", "q", "q"))',
    "interaction(h, flag) + as.character(k)",
    "lower(h)",
    "as.numeric(spelled) + as.integer(z)",
    "year(when) + C(quarter(when)) + month(when) + weekday(when) + hour(when)",
    'I(when > "2021-03-01") + I(day %in% c("2020-01-02"))',
    "x + I(2 * x) + I(pmin(abs(x), 4)) + abs(x) + g:C(k)",
    "x + offset(z) | g + h:flag",
]


@pytest.mark.parametrize("terms", TERMS)
def test_terms(terms, dialect, run):
    with quietly():
        fit = bh.ols(f"y ~ {terms}", rows())
    check(fit, new_rows(), dialect, run)


@pytest.mark.parametrize(
    "terms",
    [
        *(x for x in TERMS if "poly)" not in x),  # a trend has no place for (missing)
        "I(flag * z) + ifelse(flag, x, 0)",
        "flag + as.numeric(flag):z + I(!flag | x > 1)",
    ],
)
def test_terms_of_filled_columns(terms, dialect, run):
    with quietly():
        fit = bh.ols(f"y ~ {terms}", gappy(), impute=True)
    check(fit, new_rows(), dialect, run)


def separated():
    chosen = pl.col("g") == "a"
    return rows().with_columns(
        won=pl.col("won") | chosen,
        grade=pl.when(chosen).then(3).otherwise("grade"),
        count=pl.when(chosen).then(0).otherwise("count"),
    )


def gappy():
    return with_gaps(rows(), "x", "g", "k", "flag")


FITS = {
    "logit": lambda: bh.logit("event ~ x + g", rows(), positive="no").with_threshold(0.3),
    "probit": lambda: bh.glm("won ~ x * g", rows(), "binomial", link="probit"),
    "cloglog": lambda: bh.glm("won ~ x + g", rows(), "binomial", link="cloglog"),
    "risk ratios": lambda: bh.glm("won ~ g + flag", rows(), "binomial", link="log"),
    "poisson": lambda: bh.poisson("count ~ x + g + offset(log(z))", rows()),
    "gamma": lambda: bh.glm("y ~ z + g", rows(), "gamma", link="inverse"),
    "log response": lambda: bh.ols("log(y + 1) ~ z + h", rows()),
    "root response": lambda: bh.ols("sqrt(y) ~ x + g", rows()),
    "multinomial": lambda: bh.multinomial("grade ~ x + g", rows()),
    "ordinal": lambda: bh.ordinal("grade ~ x + g", rows(), link="probit"),
    "lda": lambda: bh.lda("h ~ x + g", rows()),
    "ridge": lambda: bh.ridge("y ~ x * g + h + flag", rows(), penalty=0.1),
    "lasso of classes": lambda: bh.lasso("h ~ x + g + k", rows(), penalty=0.01),
    "impute": lambda: bh.logit("won ~ ns(x, 2) + g + C(k) + flag + h + z", gappy(), impute=True),
    "lump": lambda: bh.ols("y ~ x + g + C(k)", rows(), lump=25),
    "impute, absorbed": lambda: bh.ols("y ~ x | g", gappy(), impute=True),
    "mixed": lambda: bh.mixed("y ~ x + (x | g) + (1 | h:flag)", rows()),
    "mixed, logged": lambda: bh.mixed("log10(y) ~ 1 + (x | g) + (1 | h:flag)", rows()),
    "mixed, root": lambda: bh.mixed("I(2 * sqrt(y)) ~ x + (1 | g)", rows()),
    "gam": lambda: bh.gam("y ~ s(x, k=5) + s(z, k=5, cyclic=TRUE) + g", rows()),
    "iv": lambda: bh.iv("y ~ g | x ~ grade", rows()),
    "quantiles": lambda: bh.quantile("y ~ x + g", rows(), tau=[0.25, 0.5]),
    "by group": lambda: bh.logit("won ~ x + h", rows(), by="g"),
    "separated logit": lambda: bh.logit("won ~ x + g", separated()),
    "separated counts": lambda: bh.poisson("count ~ x | g", separated()),
    "separated classes": lambda: bh.multinomial("grade ~ x + g", separated()),
    "separated order": lambda: bh.ordinal("grade ~ x + g", separated()),
}


@cache
def fitted(name):
    with quietly():
        return FITS[name]()


@pytest.mark.parametrize("name", FITS)
def test_models(name, dialect, run):
    check(fitted(name), new_rows(), dialect, run)


@pytest.mark.parametrize("name", ["logit", "probit", "cloglog", "multinomial", "ordinal"])
def test_extreme_rows_stop_no_query(name, dialect, run):
    check(fitted(name), rows(1, 40).with_columns(pl.col("x") ** 9), dialect, run)


def test_undefined_values_give_null_and_no_exposure_gives_zero(dialect, run):
    new = rows(1, 4).with_columns(z=pl.Series([0.0, -1.0, np.nan, 1.0]))
    found = run(fitted("poisson").to_sql("rows", dialect=dialect), new).sort("id")["fitted"]
    assert found.to_list()[:3] == [0, None, None] and found[3] > 0


@pytest.mark.parametrize("name", AWKWARD)
def test_names_and_labels_stay_text(name, dialect, run):
    labels = pl.Series(AWKWARD).gather(np.arange(60) % 7)
    frame = pl.DataFrame({"id": range(60), name: labels, "y": labels.gather(np.arange(60) // 31)})
    fit = bh.ridge("y ~ . - id", frame, penalty=0.1)
    found = run(fit.to_sql([name], dialect=dialect, keep=["id", name], prefix=name), frame, name)
    expected = fit.augment(frame, prefix=name).select(found.columns)
    assert found.sort("id")[:, :3].equals(expected[:, :3])
    assert_allclose(found.sort("id")[:, 3:], expected[:, 3:], rtol=1e-9)


@pytest.mark.slow
def test_backslashes_do_not_depend_on_the_servers_setting(postgres):
    frame = pl.DataFrame({"id": range(14), "g": AWKWARD * 2, "y": np.arange(14.0) ** 2})
    postgres.execute("SET standard_conforming_strings = off")
    try:
        check(bh.ols("y ~ g", frame), frame, "postgres", partial(databases.in_postgres, postgres))
    finally:
        postgres.execute("RESET standard_conforming_strings")


@pytest.mark.parametrize("zone", [None, "Etc/GMT-9"])
def test_times_do_not_depend_on_the_sessions_zone(zone, dialect, run):
    frame = rows().with_columns(pl.col("when").dt.replace_time_zone(zone))
    fit = bh.ols("y ~ hour(when)", frame)
    sql = fit.to_sql("rows", dialect, keep="id")
    setting = {
        "postgres": "SELECT set_config('timezone', 'EST', true)",
        "duckdb": "SET TimeZone='EST'",
    }
    found = run(sql, frame, setting=setting.get(dialect))
    assert_allclose(found.sort("id")["fitted"], fit.predict(frame), rtol=1e-9)


def test_a_time_equals_itself_to_the_millisecond(dialect, run):
    times = [datetime(2024, 1, 1) + n * timedelta(seconds=421.123) for n in range(60)]
    frame = rows().head(60).with_columns(when=pl.Series(times))
    quoted = ", ".join(f'"{time}"' for time in times[::2])
    check(bh.ols(f"y ~ I(when %in% c({quoted}))", frame), frame, dialect, run)


def test_a_files_missing_codes_and_spellings_apply(tmp_path, dialect, run):
    rows().select("id", "y", "k", "g", "event").write_csv(path := tmp_path / "rows.csv")
    with quietly():
        fit = bh.ols("y ~ k + g + event", bh.source(path, missing=["-4", "f"]), impute=True)
    new = {"id": range(3), "k": [-4, 1, 2], "g": [" b ", "f", ""], "event": ["YES", "No", "yes"]}
    check(fit, pl.DataFrame(new), dialect, run)


@pytest.mark.parametrize("words", [("No", "Yes"), ("F", "T")])
@pytest.mark.parametrize(
    "terms", ["g", "lower(g)", 'ifelse(g == "{1}", "yes", "no")', 'I(g %in% c("{0}"))', "x | g"]
)
def test_answers_that_a_database_stores_as_booleans(words, terms, dialect, run):
    if dialect == "sqlite":
        pytest.skip("SQLite has no booleans")
    stored = gappy().with_columns(g="flag")
    written = stored.with_columns(g=pl.col("flag").replace_strict([False, True], words))
    with quietly():
        fit = bh.ols(f"y ~ {terms.format(*words)}", written, impute=True)
        expected = fit.predict(written)
    for table in (stored, written):
        assert_allclose(run(fit.to_sql("rows", dialect), table).sort("id")["fitted"], expected)


@pytest.mark.parametrize("terms", ["kids", "as.numeric(kids)", "x | kids"])
def test_numbers_are_codes_and_text_is_labels_where_they_look_alike(terms, tmp_path, dialect, run):
    pyreadstat = pytest.importorskip("pyreadstat")
    labels, path = {1: "0", 2: "1", 3: "2", 4: "3+"}, tmp_path / "a.dta"
    frame = rows().select("id", "x", "y", kids=pl.col("grade") + 1)
    pyreadstat.write_dta(frame.to_pandas(), path, variable_value_labels={"kids": labels})
    fit, kids = bh.ols(f"y ~ {terms}", path), pl.col("kids")
    for stored in (kids, kids.cast(pl.Float64), kids.replace_strict(labels)):
        found = run(fit.to_sql("rows", dialect), frame.with_columns(stored)).sort("id")
        assert_allclose(found["fitted"], fit.predict(path))
    frame.write_csv(tmp_path / "codes.csv")
    with pytest.raises(bh.BetahatError, match="holds the code 4, but in a text file '1' means"):
        fit.predict(tmp_path / "codes.csv")


def as_typed(frame):
    return frame.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))


@pytest.mark.parametrize("trained_on", [lambda frame: frame, as_typed], ids=["single", "double"])
@pytest.mark.parametrize(
    "terms",
    [
        "x | single",
        "x + (1 | single)",
        "interaction(single, tenths, long)",
        "as.character(single)",
        "ifelse(flag, factor(single), NA)",
        "I(single > 0.2) + I(abs(single) * 2 == 0.6) + I(single %in% c(0.3, 0.2))",
        'I(factor(single) == "0.3") + lower(factor(k))',
    ],
)
def test_a_float32_is_the_number_that_was_typed(terms, trained_on, dialect, run):
    gaps = with_gaps(rows(), "single")
    with quietly():
        fit = bh.fit(f"y ~ {terms}", trained_on(gaps), impute=True)
        assert_allclose(fit.predict(gaps), fit.predict(as_typed(gaps)))
    for table in (gaps, as_typed(gaps)):
        check(fit, table, dialect, run)


@pytest.mark.parametrize(
    "terms",
    [
        "x | single",
        "I(single >= median(single))",
        "I(single <= median(single))",
        "cut(single, quantile(single, c(0, 0.6, 1)), include.lowest=TRUE)",
    ],
)
def test_a_fit_to_float32_scores_the_same_values_in_float64(terms, dialect, run):
    fit = bh.ols(f"y ~ {terms}", rows())
    for table in (as_typed(rows()), rows().cast({"single": pl.Float64})):
        assert_allclose(fit.predict(table), fit.predict(rows()))
        check(fit, table, dialect, run)


@pytest.mark.parametrize("terms", ['I(kids == "1")', "I(kids >= 3)"])
def test_a_condition_on_value_labels_ignores_the_other_rows(terms, tmp_path, dialect, run):
    frame = rows().select("id", "y", kids=pl.col("grade") + 1)
    labels, path = {"kids": {1: "0", 2: "1", 3: "2", 4: "3+"}}, tmp_path / "a.dta"
    frame.to_pandas().to_stata(path, write_index=False, value_labels=labels)
    fit = bh.ols(f"y ~ {terms}", path, impute=True)
    alone = [fit.predict(row)[0] for row in frame[:20].to_dicts()]
    assert_allclose(alone, fit.predict(path)[:20])
    check(fit, with_gaps(frame, "kids"), dialect, run)


def test_a_query_names_no_value_label_that_was_pooled(tmp_path):
    pytest.importorskip("pyreadstat")
    frame = rows().select("id", "y", g=pl.when(pl.col("id") > 1).then("g").otherwise(pl.lit("Ada")))
    frame.to_pandas().astype({"g": "category"}).to_stata(tmp_path / "a.dta", write_index=False)
    fit = bh.ols("y ~ g", tmp_path / "a.dta", lump=5)
    assert "Ada" not in fit.to_sql("rows")
    check(fit, frame, "sqlite", databases.in_sqlite)


def test_text_among_numbers_in_sqlite_is_not_zero():
    new = pl.DataFrame({"x": ["1.5", "NA", ""]})
    fit = bh.ols("y ~ x", rows())
    found = databases.in_sqlite(fit.to_sql("rows", dialect="sqlite"), new)["fitted"]
    assert found.to_list() == [pytest.approx(fit.predict({"x": [1.5]})[0]), None, None]


def test_a_column_that_is_not_there_is_an_error(dialect, run):
    with pytest.raises(Exception, match=r"(?i)column"):
        run(fitted("logit").to_sql("rows", dialect=dialect), rows().drop("g"))


def test_a_lasso_reads_only_the_columns_that_it_uses():
    sql = bh.lasso("y ~ x + z", rows(), penalty=0.2).to_sql("rows")
    assert '"x"' in sql and '"z"' not in sql


@pytest.mark.slow
def test_a_wide_model(dialect, run):
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(30, 900))).with_row_index("id")
    check(bh.ridge("column_0 ~ . - id", frame, penalty=1.0), frame, dialect, run)


def test_an_inexact_remainder_is_refused_by_name(dialect, run):
    fit = bh.ols("y ~ I(k %% 0.1) + I(k %/% z) + I(x %% -0.3)", rows())
    if dialect != "postgres":
        check(fit, new_rows(), dialect, run)
        return
    with pytest.raises(bh.BetahatError, match=r"'I\(k%%0.1\)' cannot be written for postgres"):
        fit.to_sql("rows")


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("scale(poly(x, 2))", {}, r"'scale\(poly\(x, 2\)\)' cannot be written"),
        ('I(factor(day) == "2020-01-02")', {}, "Compare the dates themselves"),
        ('I(C(day) %in% c("2020-01-02"))', {}, "Compare the dates themselves"),
        ("as.numeric(ranked)", {}, "keeps no list"),
        ("I(long %% 2)", {}, "every digit of 'long'"),
        ("x", {"dialect": "oracle"}, "duckdb"),
        ("x", {"table": "a..b"}, "table must be"),
        ("x", {"table": "a\0"}, "cannot hold"),
        ("x", {"prefix": "p" * 60}, "63 bytes"),
        ("x", {"keep": ["fitted"]}, "already has 'fitted'"),
        ("x", {"keep": ["X"], "dialect": "sqlite"}, "cannot tell"),
    ],
)
def test_refusals(terms, options, message):
    with quietly(), pytest.raises(bh.BetahatError, match=message):
        bh.ols(f"y ~ {terms}", rows()).to_sql(**{"table": "rows", **options})


def test_other_models_and_huge_ones_are_refused(monkeypatch):
    with pytest.raises(bh.BetahatError, match="needs a linear model"):
        bh.qda("h ~ x", rows()).to_sql("rows")
    monkeypatch.setattr(limits, "SQL_COEFFICIENTS", 5)
    with pytest.raises(bh.BetahatError, match="past the limit"):
        fitted("mixed").to_sql("rows")


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_no_exposure_gives_a_probability_of_zero(link, dialect, run):
    train = pl.DataFrame({"y": [0, 1, 0, 1, 1], "e": [1.0, 1.0, 2.0, 2.0, 3.0]})
    fit = bh.glm("y ~ offset(log(e))", train, "binomial", link=link)
    new = pl.DataFrame({"id": [0, 1], "e": [0.0, 2.0]})
    found = run(fit.to_sql("rows", dialect=dialect), new).sort("id")["fitted"]
    assert_allclose(found, [0, fit.predict(new)[1]])
