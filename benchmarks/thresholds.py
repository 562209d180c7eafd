"""Time a call just under and just over each size that chooses a route, and on awkward shapes.

Less data must never take over twice as long. Times are the least CPU time of three tries. Run
`python -m benchmarks thresholds`, or name a part of a setting, as in `python -m benchmarks KNN_`.
"""

# ruff: noqa: E501  The table has a case to a line.
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

import betahat as bh
from benchmarks.data import make
from benchmarks.files import scratch
from benchmarks.harness import Run, duration, workload
from betahat.base import limits, tolerances, tuning


def table(n_rows: int, n_columns: int = 3, n_classes: int = 3, **levels: int) -> pl.DataFrame:
    """Make a matrix `X`, its first column `x`, factors, and a response of each kind."""
    made = make(n_rows, n_columns)
    x = np.column_stack(list(made.columns.values()))
    codes = {name: made.rng.permutation(n_rows) % size for name, size in levels.items()}
    signal = sum((np.sin(own) / 2 for own in codes.values()), made.signal)
    y, noise = signal + made.rng.standard_normal(n_rows), made.rng.logistic(size=n_rows)
    responses = {"y": y, "event": signal > noise, "k": made.classes(n_classes)}
    factors = {name: pl.Series(own).cast(pl.String) for name, own in codes.items()}
    return pl.DataFrame({"X": x, "x": x[:, 0], **responses, **factors})


def call(function: str, formula: str, data: Any, **options: Any) -> Run:
    return lambda: getattr(bh, function)(formula, data, **options)


def predicting(model: str, formula: str, data: pl.DataFrame) -> Run:
    return lambda: bh.fit(formula, data, model).predict(data)


def on_fit(verb: str, model: str, formula: str, data: pl.DataFrame) -> Run:
    return partial(getattr(bh, verb), bh.fit(formula, data, model), data=data)


def stored(kind: str, data: pl.DataFrame) -> Any:
    path = scratch() / f"{len(data)}.{kind}"
    getattr(data.drop("X", strict=False), f"write_{kind}")(path)
    return path


def columns(n_rows: int, n_columns: int) -> pl.DataFrame:
    made = make(n_rows, n_columns)
    return made.polars(made.number() + np.sin(made.scores[:2]).sum(axis=0))


def collinear(n_rows: int) -> pl.DataFrame:
    return table(n_rows, 1).with_columns(x=2000 + pl.int_range(n_rows) % 30)


def chain(n_links: int) -> Run:
    links = np.arange(2 * n_links)
    names = {"g": links // 2 + 100, "h": (links + 1) // 2 + 100}
    data = table(100_000, g=100, h=100)
    ends = data[: len(links)].with_columns(pl.Series(k, x.astype(str)) for k, x in names.items())
    return call("ols", "y ~ X | g + h", pl.concat([data, ends]))


def chain_of_outcomes(n_links: int) -> Run:
    links, rng = np.arange(2 * n_links).repeat(2), np.random.default_rng(0)
    g, h, y = rng.integers([[100], [100], [2]], size=(3, 100_000))
    data = {"g": np.append(g, links // 2 + 100), "h": np.append(h, (links + 1) // 2 + 100)}
    data |= {"y": np.append(y, links % 2), "x": rng.normal(size=len(g) + len(links))}
    return call("logit", "y ~ x | g + h", pl.DataFrame(data))


T, SMALL = tuning, tolerances.SMALL_DATA_VALUES
FIVE_SMOOTHS = "y ~ " + " + ".join(f"s(x{j})" for j in range(5))
# By setting and use: the size at which the route changes, and the call on data of a given size.
CASES: dict[str, tuple[float, Callable[[int], Run]]] = {
    "SMALL_DATA_VALUES, ols": (SMALL / 4, lambda n: call("ols", "y ~ X", table(n))),
    "SMALL_DATA_VALUES, collinear": (SMALL / 3, lambda n: call("ols", "y ~ x + I(x^2)", collinear(n))),
    "SMALL_DATA_VALUES, absorbed": (SMALL / 4, lambda n: call("ols", "y ~ X | g + h", table(n, g=2_000, h=300))),
    "SMALL_DATA_VALUES, robust": (SMALL / 4, lambda n: call("robust", "y ~ X", table(n))),
    "SMALL_DATA_VALUES, mixed": (SMALL / 4, lambda n: call("mixed", "y ~ X + (1 | g) + (1 | h)", table(n, g=2_000, h=150))),
    "SMALL_DATA_VALUES, mixed logit": (SMALL / 4, lambda n: call("mixed", "event ~ X + (1 | g)", table(n, g=1_500), family="binomial")),
    "SMALL_DATA_VALUES, gam": (SMALL / 10, lambda n: call("gam", "y ~ s(x)", table(n))),
    "SMALL_DATA_VALUES, gam logit": (SMALL / 10, lambda n: call("gam", "event ~ s(x)", table(n), family="binomial")),
    "SMALL_DATA_VALUES, five smooths": (SMALL / 46, lambda n: call("gam", FIVE_SMOOTHS, columns(n, 5))),
    "SMALL_DATA_VALUES, random slopes": (SMALL / 2, lambda n: call("mixed", "y ~ x + (x | g)", table(n, g=2_000))),
    "SMALL_DATA_VALUES, Tukey's psi": (SMALL / 4, lambda n: call("robust", "y ~ X", table(n), psi="bisquare")),
    "RESTARTED_EFFECTS": (limits.RESTARTED_EFFECTS, lambda n: call("mixed", "y ~ X + (1 | g) + (1 | h)", table(30_000, g=n - 150, h=150))),
    "RESTARTED_EFFECTS, random slopes": (limits.RESTARTED_EFFECTS / 2, lambda n: call("mixed", "y ~ x + (x | g)", table(60_000, g=n))),
    "BOUNDARY_START_LEVELS": (limits.BOUNDARY_START_LEVELS, lambda n: call("mixed", "y ~ x + (x | g)", table(30_000, g=n))),
    "LARGE_FIT_ROWS, logit": (tolerances.LARGE_FIT_ROWS, lambda n: call("logit", "event ~ X", table(n))),
    "LARGE_FIT_ROWS, gam logit": (tolerances.LARGE_FIT_ROWS, lambda n: call("gam", "event ~ s(x)", table(n), family="binomial")),
    "KNOT_VALUES": (tolerances.KNOT_VALUES, lambda n: call("gam", "y ~ s(x)", table(n, 1))),
    "BATCH_ROWS": (T.BATCH_ROWS, lambda n: call("ols", "y ~ X", table(n))),
    "BLOCK_ROWS": (T.BLOCK_ROWS, lambda n: call("logit", "event ~ X", table(n, 10))),
    "KEPT_BLOCKS": (T.KEPT_BLOCKS * T.BLOCK_ROWS, lambda n: call("logit", "event ~ X", table(n, 10))),
    "NARROW_VALUES_A_ROW": (T.NARROW_VALUES_A_ROW - 2, lambda n: call("ols", "y ~ X", table(300_000, n))),
    "BLAS_THREADED_WIDTH": (T.BLAS_THREADED_WIDTH, lambda n: call("ols", "y ~ X", table(2_500, n))),
    "WRITTEN_INDICATORS": (T.WRITTEN_INDICATORS + 1, lambda n: call("logit", "event ~ X + g + h", table(100_000, g=n, h=n))),
    "DENSE_CROSSTAB_CELLS": (T.DENSE_CROSSTAB_CELLS / 300, lambda n: call("ols", "y ~ g + h", table(50_000, g=n, h=300))),
    "SPARSE_PRODUCT_VALUES": (T.SPARSE_PRODUCT_VALUES / 12, lambda n: call("ols", "y ~ X + g", table(n, 10, g=50))),
    "UNWRITTEN_GRAM_LEVELS": (T.UNWRITTEN_GRAM_LEVELS, lambda n: call("ols", "y ~ X + g", table(20_000, g=n))),
    "HEAD_START_ROWS": (T.HEAD_START_ROWS, lambda n: call("ols", "y ~ x + g", stored("parquet", table(n, g=9)))),
    "CACHED_LEVELS": (T.CACHED_LEVELS, lambda n: call("ols", "y ~ X + g", table(5_000, g=n))),
    "CHECKSUM_CACHED_LABELS": (T.CHECKSUM_CACHED_LABELS, lambda n: call("ols", "y ~ X | g", table(50_000, g=n))),
    "CENTRE_SAMPLE_ROWS": (T.CENTRE_SAMPLE_ROWS, lambda n: call("ols", "y ~ X", table(n))),
    "IMPUTATION_SAMPLE": (T.IMPUTATION_SAMPLE, lambda n: call("ols", "y ~ X", table(n), impute=True)),
    "SCANNED_KNOTS": (T.SCANNED_KNOTS, lambda n: call("ols", f"y ~ bs(x, df={n})", table(30_000))),
    "COUNTED_RANGE": (T.COUNTED_RANGE, lambda n: call("ols", "y ~ C(k)", table(100_000).with_columns(pl.col("k") * (n // 2)))),
    "GROUP_TABLE_ENTRIES": (T.GROUP_TABLE_ENTRIES, lambda n: call("ols", "y ~ X | g", table(20_000).with_columns(g=pl.int_range(20_000) % 500 * (n // 499)))),
    "GROUPS_A_PENDING_ROW": (60_000 / T.GROUPS_A_PENDING_ROW, lambda n: call("ols", "y ~ X", table(60_000, g=n), cluster="g")),
    "RANKING_THREADED_ROWS": (T.RANKING_THREADED_ROWS, lambda n: partial(bh.roc, *table(n).select("event", "y"))),
    "ELIMINATED_LEVELS, ols": (T.ELIMINATED_LEVELS, lambda n: call("ols", "y ~ X + g", table(5_000, g=n))),
    "ELIMINATED_LEVELS, select": (T.ELIMINATED_LEVELS, lambda n: call("select", "y ~ X + g + h", table(5_000, g=n, h=5))),
    "SOFTMAX_PAIRED_CLASSES": (T.SOFTMAX_PAIRED_CLASSES, lambda n: call("multinomial", "k ~ X", table(20_000, 10, n))),
    "SOFTMAX_WIDE_PRODUCT_COLUMNS": (T.SOFTMAX_WIDE_PRODUCT_COLUMNS - 1, lambda n: call("multinomial", "k ~ X", table(5_000, n, 8))),
    "DEAR_HESSIAN_PRODUCTS": (T.DEAR_HESSIAN_PRODUCTS / 41**2, lambda n: call("logit", "event ~ X", table(n, 40))),
    "START_FEWEST_ROWS": (4 * T.START_FEWEST_ROWS, lambda n: call("logit", "event ~ X", table(n, 30))),
    "CACHED_BLOCK_VALUES": (T.CACHED_BLOCK_VALUES / 23, lambda n: call("mixed", "event ~ X + (1 | g)", table(n, 10, g=1_000), family="binomial")),
    "ROBUST_START_ROWS": (4 * T.ROBUST_START_ROWS, lambda n: call("robust", "y ~ X", table(n, 10))),
    "QUANTILE_START_MULTIPLE": (2 * T.QUANTILE_START_MULTIPLE * T.QUANTILE_NEAR_ROWS, lambda n: call("quantile", "y ~ X", table(n, 15))),
    "QUANTILE_SPARSE_COLUMNS": (T.QUANTILE_SPARSE_COLUMNS - 2, lambda n: call("quantile", "y ~ x + g", table(10_000, g=n))),
    "SINGLETON_PASSES": (T.SINGLETON_PASSES, chain),
    "ABSORB_DENSE_CELLS_A_ROW": (T.ABSORB_DENSE_CELLS_A_ROW * 500, lambda n: call("ols", "y ~ X | g + h", table(100_000, g=n, h=200))),
    "INDICATOR_SUM_CLASSES": (T.INDICATOR_SUM_CLASSES, lambda n: call("lda", "k ~ X", table(100_000, 10, n))),
    "KNN_TREE_COLUMNS": (T.KNN_TREE_COLUMNS, lambda n: predicting("knn", "k ~ X", table(10_000, n))),
    "KNN_TREE_COLUMNS, few rows": (T.KNN_TREE_COLUMNS + 0.5, lambda n: predicting("knn", "k ~ X", table(3_000, n))),
    "KNN_INDICATORS": (T.KNN_INDICATORS, lambda n: predicting("knn", "k ~ X + g", table(5_000, 10, g=n))),
    "KNN_DENSE_VOTE_CLASSES": (T.KNN_DENSE_VOTE_CLASSES, lambda n: predicting("knn", "k ~ X", table(10_000, 3, n))),
    "FOLD_SHORTCUT_FOLDS": (T.FOLD_SHORTCUT_FOLDS, lambda n: call("cross_validate", "y ~ X", table(3_000), folds=n)),
    "FOLD_SHORTCUT_VALUES": ((T.FOLD_SHORTCUT_VALUES / 10) ** 0.5, lambda n: call("cross_validate", "y ~ X", table(2_000, n))),
    "STACKED_COEFFICIENTS": (T.STACKED_COEFFICIENTS - 1, lambda n: call("ridge", "event ~ X", table(60, n))),
    "STACKED_COEFFICIENTS, as many rows": (T.STACKED_COEFFICIENTS, lambda n: call("ridge", "event ~ X", table(n, 39))),
    "STACKED_COEFFICIENTS, as many rows, lasso": (T.STACKED_COEFFICIENTS, lambda n: call("lasso", "event ~ X", table(n, 39))),
    "KERNEL_COEFFICIENTS": (T.KERNEL_COEFFICIENTS, lambda n: call("ridge", "event ~ X", table(60, n))),
    "KERNEL_COEFFICIENTS, as many rows": (T.KERNEL_COEFFICIENTS, lambda n: call("ridge", "event ~ X", table(n, 200))),
    "SUBMODEL_PARAMETERS": (T.SUBMODEL_PARAMETERS, lambda n: on_fit("anova", "logit", "event ~ X + h + g", table(40_000, g=n - 6, h=3))),
    "EFFECT_STACKED_VALUES": (T.EFFECT_STACKED_VALUES / 60, lambda n: on_fit("marginal_effects", "ols", "y ~ X + g", table(n, g=12))),
    "STACKED_COLUMNS": (T.STACKED_COLUMNS - 1, lambda n: call("ols", "y ~ X", table(20_000, n, g=100), by="g")),
    "UNCHAINED_EFFECTS": (T.UNCHAINED_EFFECTS, lambda n: call("mixed", "y ~ X + (1 | g) + (1 | h)", table(30_000, g=2_000, h=n))),
    "CROSSED_PAIRS": (T.CROSSED_PAIRS / 100**2, lambda n: call("mixed", "y ~ X + (1 | g) + (1 | h)", table(120 * n, g=n, h=300))),
    "FRAME_PART_VALUES": (T.FRAME_PART_VALUES / 12, lambda n: call("ols", "y ~ .", columns(n, 11).to_arrow())),
    "PYTHON_CODED_TEXTS": (T.PYTHON_CODED_TEXTS, lambda n: call("ols", "y ~ x + g", table(n, g=4).to_arrow())),
    "SPOOL_MEMORY_BYTES": (T.SPOOL_MEMORY_BYTES / 8 / 21, lambda n: call("ols", "y ~ .", stored("parquet", columns(n, 20)))),
    "CSV_CHUNK_BYTES": (T.CSV_CHUNK_BYTES / 45, lambda n: call("ols", "y ~ x", stored("csv", table(n)))),
}  # fmt: skip


def cpu_time(run: Run) -> float:
    times = []
    for _ in range(3):
        start, n_calls = time.process_time(), 0
        # Other threads' time is counted only every few milliseconds, so a short call is repeated.
        while (spent := time.process_time() - start) < 0.1:
            run()
            n_calls += 1
        times.append(spent / n_calls)
    return min(times)


def both_sides(name: str) -> list[str]:
    at, run_of = CASES[name]
    sizes = int(0.97 * at), int(1.03 * at) + 1
    less, more = (cpu_time(run_of(size)) for size in sizes)
    verdict = f"{less / more:.2f}x{', a cliff' if less > 2 * more else ''}"
    cells = [name, f"{sizes[0]:,}", duration(less), f"{sizes[1]:,}", duration(more), verdict]
    return [f"| {' | '.join(cells)} |"]


def with_many_levels(verb: Callable[[Any, pl.DataFrame], object]) -> Run:
    data = table(40_000, g=4_000)
    return lambda: verb(bh.ols("y ~ X + g", data), data)


# Calls with no peer, and the seconds that each may take. Those on 4,000 levels include a fit.
BOUNDED: dict[str, tuple[float, Callable[[], Run]]] = {
    "Default compare on Default": (0.7, lambda: call("compare", "default ~ .", bh.example("default"))),
    "A chain of 40,000 singletons": (1, lambda: chain(20_000)),
    "A logit's chain of 20,000 levels with one outcome": (1, lambda: chain_of_outcomes(10_000)),
    "4,000 levels: tidy": (1, lambda: with_many_levels(lambda fit, _: fit.tidy())),
    "4,000 levels: test": (3, lambda: with_many_levels(lambda fit, _: fit.test("g"))),
    "4,000 levels: marginal_effects": (3, lambda: with_many_levels(bh.marginal_effects)),
    "4,000 levels: select": (3, lambda: call("select", "y ~ X + g", table(40_000, g=4_000))),
}  # fmt: skip


def within_bound(name: str) -> list[str]:
    bound, setup = BOUNDED[name]
    seconds = cpu_time(setup())
    return [f"| {name} | {duration(seconds)} | {duration(bound)}{', missed' * (seconds > bound)} |"]


for name in CASES:
    workload("thresholds", name)(partial(both_sides, name))
for name in BOUNDED:
    workload("cliffs", name)(partial(within_bound, name))
