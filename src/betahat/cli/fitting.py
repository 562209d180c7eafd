"""The commands that fit models to data."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

import betahat as bh
from betahat.base.display import number
from betahat.base.errors import warn
from betahat.base.notes import SkippedLines
from betahat.base.options import AllOptions, DataOptions
from betahat.cli import output
from betahat.cli.flags import (
    AimFlags,
    DataArgument,
    ExponentiateFlag,
    FamilyFlags,
    FileFlags,
    FormulaArgument,
    JsonFlag,
    ModelFlags,
    ReportFlag,
    ScaleFlag,
    StudyFlags,
    TestFlag,
    ThresholdFlag,
    given,
)
from betahat.cli.saved_models import adjusted
from betahat.cli.values import model_list
from betahat.store.destinations import require_model_or_nothing, require_safe, require_safe_page

if TYPE_CHECKING:
    from betahat.results.back_transform import Scale

_SHOWN_RATES = ("sensitivity", "specificity", "precision", "cost")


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
    exponentiate: ExponentiateFlag = False,
    as_json: JsonFlag = False,
    family: FamilyFlags,
    shared: AllOptions,
    options: ModelFlags,
    reading: FileFlags,
) -> None:
    """Fit a model and print its summary."""
    from betahat.cli.holdout import for_new_levels, hold_out, require_one_fit, without_split_options
    from betahat.models.specs import spec_for

    _require_destinations(data, save, report)
    chosen = {**family.options(), **shared, **options.options()}
    if test is not None:
        require_one_fit(chosen)
    own = chosen if test is None else without_split_options(formula, model, chosen)
    wanted = spec_for(formula, model, own)
    source, held = hold_out(reading.source(data), test, chosen)
    fitted = adjusted(bh.fit(formula, source, wanted), threshold)
    summary, ratios = output.as_ratios(fitted) if exponentiate else (fitted.summary(), {})
    findings = bh.check(fitted, source) if check else None
    unseen = None if held is None else for_new_levels(fitted)
    judged = None if held is None else bh.evaluate(fitted, held, unseen=unseen)
    if report is not None:  # first, so that a refused report leaves any saved model as it was
        bh.report(fitted, source, report, test=held, unseen=unseen)
    if save is not None:
        bh.save(fitted, save)
    if not as_json:
        output.show(summary, *(each.summary() for each in (findings, judged) if each is not None))
        return
    result = output.fit_as_json(fitted) | ratios
    if findings is not None:
        result["check"] = findings.tidy().to_dicts()
    if judged is not None:
        result["test"] = output.evaluation_as_json(judged)
    output.show_json(result)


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
    scale: ScaleFlag = None,
    test: TestFlag = None,
    aims: AimFlags,
    study: StudyFlags,
    shared: DataOptions,
    reading: FileFlags,
) -> None:
    """Cross-validate several models on the same folds."""
    from betahat.cli.holdout import for_new_levels, hold_out
    from betahat.metrics.confusion_matrix import Costs

    _require_destinations(data, save, report)
    entries = _candidates(formula, models or [], family)
    source, held = hold_out(reading.source(data), test, {**study.options(), **shared})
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
    if report is not None:
        from betahat.reports.report import comparison_report

        comparison_report(compared, best, source, judged).save(report)
    if save is not None:
        bh.save(best, save)
        if best._model.holds_rows:  # which only the fit's own summary would say
            warn(f"{save!r} holds the training rows, so share it only as you would the data.")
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


def _require_destinations(data: str, save: str | None, report: str | None) -> None:
    if save is not None:
        require_safe("--save", save, data, writes="a JSON file")
        require_model_or_nothing(save)
    if report is None:
        return
    require_safe_page("--report", report, data)
    if save and len({os.path.realpath(os.path.expanduser(path)) for path in (report, save)}) == 1:
        raise bh.BetahatError(f"--report and --save both name {report!r}. Choose another name.")
