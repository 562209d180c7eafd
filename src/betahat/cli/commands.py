"""The commands. Each reaches the library through `bh`, which imports only what is used."""

import os
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, cast

from typer import Exit, Option, Typer

import betahat as bh
from betahat.base.display import Grid, Summary, number
from betahat.base.notes import SkippedLines
from betahat.base.options import AllOptions, DataOptions
from betahat.cli import output
from betahat.cli.flags import (
    AimFlags,
    DataArgument,
    FamilyFlags,
    FileFlags,
    FormulaArgument,
    JsonFlag,
    ModelArgument,
    ModelFlags,
    PositiveFlag,
    ReportFlag,
    StudyFlags,
    TestFlag,
    ThresholdFlag,
    UnseenFlag,
    given,
    grouped,
)
from betahat.cli.values import model_list
from betahat.store.destinations import (
    DATA_ENDINGS,
    NEVER_A_PAGE,
    OTHER_DATA_ENDINGS,
    require_apart_from,
    require_model_or_nothing,
    require_safe,
)

if TYPE_CHECKING:
    from betahat.design import Unseen
    from betahat.results.back_transform import Scale
    from betahat.results.fit import Fit
    from betahat.results.reasons import Direction

_SHOWN_RATES = ("sensitivity", "specificity", "precision", "cost")
_ExponentiateFlag: TypeAlias = Annotated[
    bool, Option("--exponentiate", help="Give odds, rate or risk ratios, as the link allows.")
]
_PopulationFlag: TypeAlias = Annotated[
    bool, Option("--population", help="Put a mixed model's random effects at zero.")
]
_KeepFlag: TypeAlias = Annotated[
    list[str] | None,
    Option(metavar="COLUMNS", help="Copy only these, such as id,date. Repeatable."),
]
_ScaleFlag: TypeAlias = Annotated[
    str | None,
    Option(metavar="response|original", help="original judges a fit to log(y) by y itself."),
]

# Plain help, so that Rich is never loaded and nothing is read as its markup.
app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _examples(*lines: str) -> str:
    # \b keeps a paragraph from being rewrapped.
    return "\b\nExamples:\n" + "\n".join(f"  betahat {line}" for line in lines)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"betahat {bh.__version__}", flush=True)
        raise Exit


@app.callback(
    epilog=_examples(
        'fit "default ~ balance + income + student" example:default --save model.json',
        "evaluate model.json example:default --threshold 0.2",
        "predict model.json example:default -o scored.csv",
        'compare "Direction ~ Lag1 + Lag2" example:smarket',
    )
)
def betahat(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Linear regression and classification with R's answers, on data of any size."""


@app.command(
    epilog=_examples(
        'fit "mpg ~ poly(horsepower, 2) + year" example:auto --vcov HC3 --check',
        'fit "default ~ balance + student" example:default --threshold 0.2 --save model.json',
        'fit "mpg ~ weight + year" example:auto --family gamma --exponentiate',
        'fit "ShelveLoc ~ Sales + Price" example:carseats --order Bad,Medium,Good',
        'fit "Sales ~ ." example:carseats --model lasso --rule 1se --unpenalized Price',
        'fit "Species ~ ." example:iris --model knn --k 9 --json',
    )
)
@grouped
def fit(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    model: Annotated[
        str,
        Option(
            "--model",
            "-m",
            metavar="NAME",
            help="ols, robust, quantile, iv, glm, poisson, logit, multinomial, ordinal, mixed, "
            "gam, ridge, lasso, elastic_net, lda, qda, naive_bayes, knn or knn_regression. auto "
            "goes by the formula and the response.",
        ),
    ] = "auto",
    save: Annotated[str | None, Option(metavar="FILE", help="Save the model as JSON.")] = None,
    report: ReportFlag = None,
    threshold: ThresholdFlag = None,
    test: TestFlag = None,
    check: Annotated[bool, Option("--check", help="Look for problems with the fit.")] = False,
    exponentiate: _ExponentiateFlag = False,
    as_json: JsonFlag = False,
    family: FamilyFlags,
    shared: AllOptions,
    options: ModelFlags,
    reading: FileFlags,
) -> None:
    """Fit a model and print its summary."""
    from betahat.cli.holdout import for_new_levels, hold_out, require_one_fit, without_split_options
    from betahat.models.specs import spec_for

    _require_model_file(save, data)
    _require_page(report, data, save=save)
    chosen = {**family.options(), **shared, **options.options()}
    if test is not None:
        require_one_fit(chosen)
    own = chosen if test is None else without_split_options(formula, model, chosen)
    wanted = spec_for(formula, model, own)
    source, held = hold_out(bh.source(data, **given(reading)), test, chosen)
    fitted = _with_threshold(bh.fit(formula, source, wanted), threshold)
    summary, ratios = output.as_ratios(fitted) if exponentiate else (fitted.summary(), {})
    findings = bh.check(fitted, source) if check else None
    unseen = None if held is None else for_new_levels(fitted)
    judged = None if held is None else bh.evaluate(fitted, held, unseen=unseen)
    if save is not None:
        bh.save(fitted, save)
    if report is not None:
        bh.report(fitted, source, report, test=held, unseen=unseen)
    if not as_json:
        output.show(summary, *(each.summary() for each in (findings, judged) if each is not None))
        return
    result = output.fit_as_json(fitted) | ratios
    if findings is not None:
        result["check"] = findings.tidy().to_dicts()
    if judged is not None:
        result["test"] = output.evaluation_as_json(judged)
    output.show_json(result)


@app.command(epilog=_examples("show model.json --exponentiate"))
def show(
    model: ModelArgument,
    *,
    exponentiate: _ExponentiateFlag = False,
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


@app.command(
    epilog=_examples(
        "predict model.json example:default -o scored.parquet",
        "predict model.json example:default --threshold 0.2 --unseen missing",
        "predict model.json example:default --keep student,balance --strict",
    )
)
@grouped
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
        bool, Option("--strict", help="Fail on any warning about the rows, and write nothing.")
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
    fitted = as_fit(fitted._model.predictor)
    if population:
        fitted = as_fit(linear_model_of(fitted, "--population", "random").population)
    fitted = _with_threshold(fitted, threshold)
    source = bh.source(data, **given(reading))
    why = None
    if reasons is not None:
        linear = linear_model_of(fitted, "--reasons", absorbed=True)
        why = Reasons.of(linear, reasons, cast("Direction", direction))
    write_predictions(
        fitted._model, source, path, cast("Unseen", unseen), keep=keep, strict=strict, reasons=why
    )


@app.command(epilog=_examples("export model.json --table loans --dialect duckdb -o score.sql"))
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
    from betahat.cli.export import write_query
    from betahat.results.fit import as_fit
    from betahat.results.linear_fits import linear_model_of

    if path != "-":
        require_safe("--output", path, model, writes="SQL", never=(".json", *DATA_ENDINGS))
    fitted = bh.load(model)
    if population:
        fitted = as_fit(linear_model_of(fitted, "--population", "random").population)
    write_query(_with_threshold(fitted, threshold), table, dialect, keep, prefix, path)


@app.command(epilog=_examples("evaluate model.json example:default --threshold 0.2 --json"))
@grouped
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    *,
    threshold: ThresholdFlag = None,
    cost_fp: Annotated[float | None, Option(metavar="COST", help="Of a false positive.")] = None,
    cost_fn: Annotated[float | None, Option(metavar="COST", help="Of a false negative.")] = None,
    positive: PositiveFlag = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also judge each group.")] = None,
    scale: _ScaleFlag = "response",
    unseen: UnseenFlag = None,
    report: ReportFlag = None,
    as_json: JsonFlag = False,
    reading: FileFlags,
) -> None:
    """Judge a saved model on rows whose responses are known."""
    _require_page(report, model, data)
    fitted = _with_threshold(bh.load(model), threshold)
    source = bh.source(data, **given(reading))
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


@app.command(
    epilog=_examples(
        'compare "Direction ~ Lag1 + Lag2" example:smarket --models "logit, qda, knn(k=9)"',
        'compare "mpg ~ weight" example:auto --family gamma -m glm -m "mpg ~ log(weight)"',
        'compare "default ~ ." example:default --cost-fp 1 --cost-fn 10 --save best.json',
    )
)
@grouped
def compare(
    formula: FormulaArgument,
    data: DataArgument,
    *,
    models: Annotated[
        list[str] | None,
        Option(
            "--models",
            "--model",
            "-m",
            metavar="LIST",
            help='Such as "logit, knn(k=9)", or another formula. Repeatable. By default, the '
            "models that suit the response.",
        ),
    ] = None,
    save: Annotated[
        str | None,
        Option(metavar="FILE", help="Save the best, refitted to all rows, with any threshold."),
    ] = None,
    report: ReportFlag = None,
    as_json: JsonFlag = False,
    family: FamilyFlags,
    scale: _ScaleFlag = None,
    test: TestFlag = None,
    aims: AimFlags,
    study: StudyFlags,
    shared: DataOptions,
    reading: FileFlags,
) -> None:
    """Cross-validate several models on the same folds."""
    from betahat.cli.holdout import for_new_levels, hold_out
    from betahat.metrics.confusion_matrix import Costs

    _require_model_file(save, data)
    _require_page(report, data, save=save)
    entries = _candidates(formula, models or [], family)
    source, held = hold_out(bh.source(data, **given(reading)), test, {**study.options(), **shared})
    compared = bh.compare(
        formula, source, entries, scale=cast("Scale", scale), **study.options(), **shared
    )
    threshold = compared.threshold(**given(aims)) if given(aims) else None
    rates = {}
    if threshold is not None:
        rates = Costs(aims.cost_fp, aims.cost_fn).rates(compared.roc().confusion(threshold))
    judged = None
    if save is not None or report is not None or held is not None:
        best = compared.refit(source, **given(aims))
    if held is not None:
        units: Scale = "original" if compared.results[compared.best].scale_name else "response"
        judged = bh.evaluate(
            best,
            held,
            cost_fp=aims.cost_fp,
            cost_fn=aims.cost_fn,
            positive=study.positive,
            scale=units,
            unseen=for_new_levels(best),
        )
    if save is not None:
        bh.save(best, save)
    if report is not None:
        from betahat.reports.report import comparison_report

        comparison_report(compared, best, source, judged).save(report)
    if not as_json:
        summary = compared.summary()
        # No fit's summary comes before this one to say how the file was read.
        skipped = [note for note in compared.notes if isinstance(note, SkippedLines)]
        chosen = [] if threshold is None else [("Threshold", number(threshold))]
        if rates:
            shown = (f"{k} {number(x, 4)}" for k, x in rates.items() if k in _SHOWN_RATES)
            chosen.append(("At that threshold", ", ".join(shown) + " (out of fold)"))
        output.show(
            replace(summary, closing=[*summary.closing, *chosen], notes=[*summary.notes, *skipped]),
            *([] if judged is None else [judged.summary()]),
        )
        return
    result = {
        "model": compared.best,
        "formula": compared.best_formula,
        "by": compared.by,
        "threshold": threshold,
        **({"at_threshold": rates} if rates else {}),
        **({"scale": "original"} if compared.results[compared.best].scale_name else {}),
        "glance": compared.results[compared.best].metrics,
        **output.tidy_and_notes(compared),
        **({} if judged is None else {"test": output.evaluation_as_json(judged)}),
    }
    output.show_json(result)


@app.command(epilog=_examples("drift model.json example:default --strict"))
@grouped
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
    from betahat.base.errors import DataError, listing

    fitted = bh.load(model)
    found = bh.drift(fitted, bh.source(data, **given(reading)))
    if as_json:
        bins = output.rows_of(found.bin_columns())
        result = {"nobs": found.nobs, "drifted": found.drifted, "bins": bins}
        result |= {"tidy": output.rows_of(found.tidy_columns()), "notes": found.notes}
        output.show_json(output.model_fields(fitted) | result)
    else:
        output.show(found.summary())
    if strict and found.drifted:
        raise DataError(f"There is drift in {listing(found.drifted)}. Check the data, or refit.")


@app.command(
    epilog=_examples("describe example:carseats", 'describe example:auto --where "year > 79"')
)
@grouped
def describe(data: DataArgument, *, as_json: JsonFlag = False, reading: FileFlags) -> None:
    """Show how data is read: each column's type, gaps, and range or levels."""
    from betahat.cli.describe import Description

    found = Description.of(bh.source(data, **given(reading)))
    if as_json:
        output.show_json(found.as_json())
    else:
        output.show(found.summary())


@app.command()
def examples(as_json: JsonFlag = False) -> None:
    """List the bundled data sets."""
    from betahat.sources.examples import EXAMPLES, PREFIX

    rows = [asdict(entry) | {"name": PREFIX + entry.name} for entry in EXAMPLES]
    if as_json:
        output.show_json({"examples": rows})
        return
    table = Grid({heading: [row[heading] for row in rows] for heading in rows[0]})
    attempt = ("Try", 'betahat fit "{formula}" {name}'.format(**rows[0]))
    output.show(Summary("Bundled data", grids=[table], closing=[attempt]))


def _candidates(
    formula: str, models: list[str], family: FamilyFlags
) -> dict[str, Any] | list[Any] | None:
    """Read `--models`, giving each model the family flags that it takes and does not set."""
    from betahat.models.registry import option_names
    from betahat.models.specs import named_model

    entries, options = [entry for text in models for entry in model_list(text)], family.options()
    if not options:
        return entries or None
    named, unused = dict[str, Any](), set(options)
    for entry in entries or [bh.spec()]:
        own = bh.spec() if isinstance(entry, str) else entry
        model = named_model(entry if isinstance(entry, str) else formula, own.model, options)
        taken = options.keys() & ([] if model == "auto" else option_names(model))
        unused -= taken
        shared = {k: x for k, x in options.items() if k in taken}
        wanted = bh.spec(replace(own, model=model, options={**shared, **own.options}))
        if isinstance(entry, str):
            named[entry] = (entry, wanted)
        else:
            named[repr(wanted)] = wanted
    if unused:
        raise bh.BetahatError(
            f"--{min(unused)} applies to none of these models. Name one that takes it in "
            "--models, or leave it out."
        )
    return named


def _require_model_file(save: str | None, data: str) -> None:
    if save is not None:
        require_safe("--save", save, data, writes="a JSON file")
        require_model_or_nothing(save)


def _require_page(report: str | None, *inputs: str, save: str | None = None) -> None:
    if report is None:
        return
    require_safe("--report", report, *inputs, writes="an HTML page", never=NEVER_A_PAGE)
    if save and len({os.path.realpath(os.path.expanduser(path)) for path in (report, save)}) == 1:
        raise bh.BetahatError(f"--report and --save both name {report!r}. Choose another name.")


def _with_threshold(fitted: "Fit", threshold: float | None) -> "Fit":
    from betahat.results.fit import as_fit
    from betahat.results.model import with_threshold

    return fitted if threshold is None else as_fit(with_threshold(fitted._model, threshold))
