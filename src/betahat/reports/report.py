"""Put a report together and write it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from html import escape

from betahat import plot
from betahat.assess.cross_validation.compare import Comparison, threshold_note
from betahat.assess.cross_validation.cross_validate import CrossValidation
from betahat.assess.evaluation import evaluate
from betahat.assess.evaluation_result import Evaluation
from betahat.base.display import Displayed, Summary
from betahat.base.errors import BetahatError, DataError, collecting_warnings, require_share
from betahat.base.keywords import checks_keywords
from betahat.design import Unseen
from betahat.design.reader import open_for
from betahat.design.replaying import open_as_learned
from betahat.formula import columns_of
from betahat.plot.performance import rows_name
from betahat.reports import sections
from betahat.reports.page import Section, render
from betahat.reports.performance import (
    HELD_OUT,
    TRAINING,
    Threshold,
    of_comparison,
    of_cross_validation,
    of_evaluation,
)
from betahat.reports.pictures import Gallery
from betahat.reports.units import scale_of
from betahat.results.fit import Fit, as_fit, model_of
from betahat.results.model import Model, has_classes, with_threshold
from betahat.sources import Table, as_source
from betahat.store.destinations import FilePath, replacing, require_safe_page

_GIVEN = "The threshold was given for this report."
_COMPARISON = "Comparison of models"


@dataclass(frozen=True, eq=False, repr=False)
class Report(Displayed):
    """A self-contained page; see `report`. A notebook shows it."""

    title: str
    html: str

    def save(self, path: FilePath) -> None:
        """Write the page, in place of any file there only once it is complete."""
        require_safe_page("report", path)
        with replacing(path) as stream:
            stream.write(self.html.encode())

    def summary(self) -> Summary:
        """Give the title and the size."""
        return Summary(f"Report: {self.title}", [("Size", f"{len(self.html) / 1000:,.0f} kB")])

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox="allow-scripts" title="Report" srcdoc="{escape(self.html)}" '
            'style="width:100%;height:40em;border:0"></iframe>'
        )


@checks_keywords
def report(
    result: Fit | Evaluation | CrossValidation | Comparison,
    data: object = None,
    path: FilePath | None = None,
    *,
    test: object = None,
    threshold: float | None = None,
    cost_fp: float | None = None,
    cost_fn: float | None = None,
    sensitivity: float | None = None,
    title: str | None = None,
    unseen: Unseen = None,
) -> Report:
    """Make one self-contained HTML page about a fit, or about how models were judged.

    Parameters
    ----------
    result : Fit, Evaluation, CrossValidation or Comparison
        What to report on.
    data : frame, dict, path or source, optional
        For a fit, the rows it was fitted on, or else other rows to judge it on. For a comparison,
        the rows to refit the best model on, which adds its estimates and checks. Without data the
        path may come second.
    path : str or path, optional
        Where to write the page.
    test : frame, dict, path or source, optional
        Held-out rows, to judge a fit on as well as `data`.
    threshold : float, optional
        At which two classes are judged, and the slider starts. By default the fit's own, or 0.5.
    cost_fp, cost_fn, sensitivity : float, optional
        For a comparison, choose the threshold for these, as its `threshold` and `refit` do.
    title : str, optional
        The page's heading.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.

    Returns
    -------
    Report
        With `html` and `save(path)`. Its plots show some rows of the data.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.ols("mpg ~ weight", "example:auto")
    >>> bh.report(fit, "example:auto").title
    'Least squares for mpg'
    """
    if path is None and _is_path(data) and str(data).lower().endswith((".html", ".htm")):
        data, path = None, str(data)
    if not isinstance(result, Fit | Evaluation | CrossValidation | Comparison):
        raise BetahatError(
            "report takes a fit, or the result of evaluate, cross_validate or compare, not a "
            f"{type(result).__name__}."
        )
    if path is not None:
        inputs = (str(each) for each in (data, test) if _is_path(each))
        require_safe_page("report", path, *inputs)
    aims = {"cost_fp": cost_fp, "cost_fn": cost_fn, "sensitivity": sensitivity}
    chosen = _given_threshold(result, threshold, {k: v for k, v in aims.items() if v is not None})
    if test is not None and not isinstance(result, Fit):
        raise BetahatError("test= judges a fit. Pass the fit itself, or leave test out.")
    # The page carries the warnings, as the notes of the results that it shows.
    with collecting_warnings():
        if isinstance(result, Fit):
            model = model_of(result, "report")
            heading = f"{model.title} for {model.design.response.expr.text}"
            parts = _of_fit(_with_threshold(model, chosen), data, test, unseen)
        elif isinstance(result, Evaluation):
            heading = f"Evaluation of {result.model}"
            parts = of_evaluation(result, chosen, Gallery(rows_name(result)))
        elif isinstance(result, CrossValidation):
            heading = f"Cross-validation of {result.spec!r}"
            parts = of_cross_validation(result, chosen)
        else:
            heading, parts = _COMPARISON, of_comparison(result, chosen)
            if data is not None:
                source = as_source(data)
                best = model_of(result.refit(source), "report")
                parts += _of_best(_with_threshold(best, chosen), source)
    if threshold is not None and not isinstance(result, Fit) and not any(p.slider for p in parts):
        raise BetahatError("A threshold needs two classes among the rows. Leave it out.")
    heading = heading if title is None else str(title)
    subject = result.subject if isinstance(result, Comparison) else result.formula
    made = Report(heading, render(heading, subject, parts))
    if path is not None:
        made.save(path)
    return made


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _given_threshold(
    result: object, threshold: float | None, aims: dict[str, float]
) -> Threshold | None:
    """Return the threshold that the report's own options give, if any."""
    if not aims:
        if threshold is None:
            return None
        require_share("threshold", threshold, ends=True)
        return Threshold(threshold, _GIVEN)
    if threshold is not None:
        raise BetahatError("Give either a threshold, or costs or a sensitivity to choose one for.")
    if not isinstance(result, Comparison):
        raise BetahatError(
            "Costs and a sensitivity choose a threshold from a comparison's out-of-fold "
            "predictions. Pass the result of compare, or give threshold=."
        )
    return Threshold(result.threshold(None, **aims), threshold_note(**aims))


def _threshold_of(model: Model) -> Threshold | None:
    if not has_classes(model) or model.threshold is None:
        return None
    return Threshold(model.threshold, model.threshold_note or "The threshold is the model's own.")


def _with_threshold(model: Model, threshold: Threshold | None) -> Model:
    if threshold is None:
        return model
    return with_threshold(model, threshold.value, threshold.origin)


@contextmanager
def _read_once(model: Model, data: object) -> Iterator[Table]:
    """Open all the columns that any part of the report needs."""
    design, source = model.design, as_source(data)
    needed = [*columns_of(design.response.expr), *design.inputs]
    others = (*design.with_instruments.inputs, *design.roles.named().values())
    optional = [name for name in others if name not in needed and source.find(name)]
    with open_for(design, source, list(dict.fromkeys([*needed, *optional]))) as table:
        yield table


def _of_fit(model: Model, data: object, test: object, unseen: Unseen) -> list[Section]:
    is_test = data is None
    if is_test:
        data, test = test, None
    if data is None:
        return [sections.what_was_fitted(model), *_details(model, None)]
    judge = partial(evaluate, as_fit(model), scale=scale_of(model), unseen=unseen)
    with ExitStack() as stack:
        table = stack.enter_context(_read_once(model, data))
        judged = judge(table)
        if judged.nobs > model.nobs:
            # `select` drops rows with missing values even in columns that the fit does not use.
            with suppress(DataError):
                table = stack.enter_context(model.training_rows(data)).table
                judged = judge(table)
        training = table if judged.on_training_rows else None
        rows = _rows_name(judged, is_test)
        if test is None:
            judgements = _performance(model, judged, table, rows, unseen)
        else:
            with _read_once(model, test) as others:
                held_out = judge(others)
                judgements = _performance(
                    model, held_out, others, _rows_name(held_out, True), unseen
                )
            judgements.append(_performance(model, judged, table, rows, unseen)[0])
        drawn = sections.fitted_curves(model, table, rows, unseen)
        curves = [drawn] if drawn.gallery.pictures or drawn.gallery.refusals or drawn.notes else []
        return [sections.what_was_fitted(model), *judgements, *_details(model, training, *curves)]


def _details(model: Model, training: object, *curves: Section) -> list[Section]:
    """List the sections that follow those on how well a fit predicts."""
    estimates = [*sections.penalty(model), sections.estimates(model, training)]
    return [*estimates, *sections.groups(model), *curves, sections.checks(model, training)]


def _rows_name(judged: Evaluation, is_test: bool) -> str:
    """Call rows held out only if the user gave them as `test`, since a fit cannot tell."""
    return HELD_OUT if is_test and not judged.on_training_rows else rows_name(judged)


def _performance(
    model: Model, judged: Evaluation, table: Table, rows: str, unseen: Unseen
) -> list[Section]:
    gallery = Gallery(rows)
    if not has_classes(model):
        gallery.add(plot.observed, as_fit(model), table, scale=scale_of(model), unseen=unseen)
    return of_evaluation(judged, _threshold_of(model), gallery)


def comparison_report(
    compared: Comparison, best: Fit, data: object, tested: Evaluation | None = None
) -> Report:
    """Report a comparison whose best model is refitted to `data`, and perhaps `tested` on more."""
    model = model_of(best, "report")
    with collecting_warnings():
        threshold, (fitted, *others) = _threshold_of(model), _of_best(model, data)
        judgement = []
        if tested:
            fitted = replace(fitted, heading="The best model, refitted to the training rows")
            judgement = of_evaluation(tested, threshold, Gallery(HELD_OUT))[:1]  # one slider a page
        parts = [*of_comparison(compared, threshold), fitted, *judgement, *others]
    return Report(_COMPARISON, render(_COMPARISON, compared.subject, parts))


def _of_best(model: Model, data: object) -> list[Section]:
    fitted = replace(
        sections.what_was_fitted(model), heading="The best model, refitted to all rows"
    )
    with open_as_learned(model, as_source(data)) as table:
        curves = sections.fitted_curves(model, table, TRAINING, "error")
        return [fitted, *_details(model, table, curves)]
