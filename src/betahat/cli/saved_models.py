"""The commands that use a saved model."""

from typing import TYPE_CHECKING, Annotated, TypeAlias, cast

from typer import Option

import betahat as bh
from betahat.base.display import Grid, Summary
from betahat.base.errors import DataError, listing
from betahat.cli import output
from betahat.cli.flags import (
    DataArgument,
    ExponentiateFlag,
    FileFlags,
    JsonFlag,
    ModelArgument,
    PositiveFlag,
    ReportFlag,
    ScaleFlag,
    ThresholdFlag,
    UnseenFlag,
)
from betahat.store.destinations import (
    DATA_ENDINGS,
    OTHER_DATA_ENDINGS,
    require_apart_from,
    require_safe,
    require_safe_page,
)

if TYPE_CHECKING:
    from betahat.design import Unseen
    from betahat.results.back_transform import Scale
    from betahat.results.fit import Fit
    from betahat.results.reasons import Direction

_PopulationFlag: TypeAlias = Annotated[
    bool, Option("--population", help="Put a mixed model's random effects at zero.")
]
_KeepFlag: TypeAlias = Annotated[
    list[str] | None,
    Option(metavar="COLUMNS", help="Copy only these, such as id,date. Repeatable."),
]


def show(
    model: ModelArgument,
    *,
    exponentiate: ExponentiateFlag = False,
    rating: Annotated[
        bool, Option("--rating-table", help="Give the effect of each level and value instead.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a saved model's summary."""
    from betahat.results.linear_fits import linear_model_of
    from betahat.results.rating_table import rating_table

    fitted = bh.load(model)
    if rating:
        table = rating_table(linear_model_of(fitted, "--rating-table", absorbed=True), None)
        if as_json:
            output.show_json(output.model_fields(fitted) | {"rating_table": table.to_dicts()})
        else:
            output.show(Summary(f"Rating table: {fitted.formula}", grids=[Grid.of(table)]))
        return
    summary, ratios = output.as_ratios(fitted) if exponentiate else (fitted.summary(), {})
    if as_json:
        output.show_json(output.fit_as_json(fitted) | ratios)
    else:
        output.show(summary)


def predict(
    model: ModelArgument,
    data: DataArgument,
    *,
    path: Annotated[
        str,
        Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet file; - is stdout."
        ),
    ] = "-",
    threshold: ThresholdFlag = None,
    population: _PopulationFlag = False,
    unseen: UnseenFlag = None,
    keep: _KeepFlag = None,
    reasons: Annotated[
        int | None, Option(metavar="N", help="Add the N inputs that raise each score most.")
    ] = None,
    direction: Annotated[
        str, Option(metavar="up|down", help="down gives the reasons that lower it.")
    ] = "up",
    strict: Annotated[
        bool, Option("--strict", help="Fail on any warning or new group, and write nothing.")
    ] = False,
    reading: FileFlags,
) -> None:
    """Copy every row, adding a saved model's predictions."""
    from betahat.cli.predictions import write_predictions
    from betahat.results.fit import as_fit
    from betahat.results.linear_fits import linear_model_of
    from betahat.results.reasons import Reasons

    if path != "-":
        never = (".json", *OTHER_DATA_ENDINGS)
        require_safe("--output", path, model, data, writes="CSV, TSV or Parquet", never=never)
    require_apart_from(data, "--output", path)
    fitted = bh.load(model)
    if reasons is not None:
        linear_model_of(fitted, "--reasons", absorbed=True)
    fitted = adjusted(as_fit(fitted._model.predictor), threshold, population)
    source = reading.source(data)
    why = None
    if reasons is not None:
        linear = linear_model_of(fitted, "--reasons", absorbed=True)
        why = Reasons.of(linear, reasons, cast("Direction", direction))
    write_predictions(
        fitted._model, source, path, cast("Unseen", unseen), keep=keep, strict=strict, reasons=why
    )


def export(
    model: ModelArgument,
    *,
    table: Annotated[
        str, Option(metavar="NAME", help="The table or view to score, such as risk.loans.")
    ] = "data",
    dialect: Annotated[
        str, Option(metavar="postgres|duckdb|sqlite", help="The database that will run it.")
    ] = "postgres",
    path: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="A .sql file; - is stdout.")
    ] = "-",
    keep: _KeepFlag = None,
    prefix: Annotated[str, Option(metavar="TEXT", help="Put before each new name.")] = "",
    threshold: ThresholdFlag = None,
    population: _PopulationFlag = False,
) -> None:
    """Write a saved model as one SQL SELECT."""
    if path != "-":
        require_safe("--output", path, model, writes="SQL", never=(".json", *DATA_ENDINGS))
    fitted = adjusted(bh.load(model), threshold, population)
    names = (name.strip() for text in keep or () for name in text.split(","))
    kept = None if keep is None else list(dict.fromkeys(filter(None, names)))
    query = fitted.to_sql(table, dialect, keep=kept, prefix=prefix)
    with output.opened(path) as stream:  # as UTF-8, since a terminal's encoding may alter labels
        stream.write(f"{query}\n".encode())
        stream.flush()


def evaluate(
    model: ModelArgument,
    data: DataArgument,
    *,
    threshold: ThresholdFlag = None,
    cost_fp: Annotated[float | None, Option(metavar="COST", help="Of a false positive.")] = None,
    cost_fn: Annotated[float | None, Option(metavar="COST", help="Of a false negative.")] = None,
    positive: PositiveFlag = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also judge each group.")] = None,
    scale: ScaleFlag = "response",
    unseen: UnseenFlag = None,
    report: ReportFlag = None,
    as_json: JsonFlag = False,
    reading: FileFlags,
) -> None:
    """Judge a saved model on rows whose responses are known."""
    if report is not None:
        require_safe_page("--report", report, model, data)
    fitted = adjusted(bh.load(model), threshold)
    source = reading.source(data)
    judged = bh.evaluate(
        fitted,
        source,
        threshold=threshold,
        cost_fp=cost_fp,
        cost_fn=cost_fn,
        positive=positive,
        by=by,
        scale=cast("Scale", scale),
        unseen=cast("Unseen", unseen),
    )
    event = {}
    if judged.confusion is not None and judged.confusion.positive is not None:
        event = {"positive": judged.confusion.positive}
    asked = (positive, by, cost_fp, cost_fn, judged.scale_name)
    if report is not None and any(option is not None for option in asked):
        bh.report(judged, report)  # a report on the fit would judge it without these options
    elif report is not None:
        bh.report(fitted, source, report, unseen=cast("Unseen", unseen))
    if not as_json:
        output.show(judged.summary())
        return
    output.show_json({**output.model_fields(fitted), **event, **output.evaluation_as_json(judged)})


def drift(
    model: ModelArgument,
    data: DataArgument,
    *,
    strict: Annotated[
        bool, Option("--strict", help="Fail if an input or the score has drifted.")
    ] = False,
    as_json: JsonFlag = False,
    reading: FileFlags,
) -> None:
    """Compare new rows with a saved model's training rows."""
    fitted = bh.load(model)
    found = bh.drift(fitted, reading.source(data))
    if as_json:
        bins = output.rows_of(found.bin_columns())
        result = {"nobs": found.nobs, "drifted": found.drifted, "bins": bins}
        result |= {"tidy": output.rows_of(found.tidy_columns()), "notes": found.notes}
        output.show_json(output.model_fields(fitted) | result)
    else:
        output.show(found.summary())
    if strict and found.drifted:
        raise DataError(f"There is drift in {listing(found.drifted)}. Check the data, or refit.")


def adjusted(fitted: "Fit", threshold: float | None, population: bool = False) -> "Fit":
    """Apply `--population` and `--threshold` to a fit."""
    from betahat.results.fit import as_fit
    from betahat.results.linear_fits import linear_model_of
    from betahat.results.model import with_threshold

    if population:
        fitted = as_fit(linear_model_of(fitted, "--population", "random").population)
    return fitted if threshold is None else as_fit(with_threshold(fitted._model, threshold))
