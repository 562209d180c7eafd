"""Score a run's new rows in a database, and hold the result to `augment`'s."""

import databases
import polars as pl
from invariance import tables
from invariance.routes import collected
from numpy.testing import assert_allclose

import betahat as bh


def require_same_scores(run):
    """Check the first run in SQLite, and the second in DuckDB."""
    dialect = "duckdb" if run.is_second else "sqlite"
    try:
        sql = run.fit.to_sql("rows", dialect, keep="id")
    except bh.BetahatError as refusal:
        is_linear = hasattr(run.fit, "coef")
        assert ("is an array" in str(refusal)) or not (is_linear or run.fit.model == "lda"), refusal
        return
    new = run._tables[1]
    new = tables.untidy(new) if run.changes.untidy else new
    found = getattr(databases, f"in_{dialect}")(sql, new).sort("id")
    expected = collected(run.fit.augment(run.new)).unique("id").sort("id")
    for name in found.columns:
        if name.startswith(("fitted", "prob_")):
            ours, theirs = (own[name].cast(pl.Float64).to_numpy() for own in (found, expected))
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9, err_msg=f"{name} by {dialect}")
