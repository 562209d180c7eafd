"""Look for what commonly goes wrong with a fit, and say so in plain words."""

from typing import cast

import numpy as np

from betahat.base.display import number
from betahat.base.errors import DataError, counted, listing
from betahat.base.keywords import checks_keywords
from betahat.base.levels import label_text
from betahat.design import Rows
from betahat.design.block import total
from betahat.design.replaying import open_as_learned, unchosen_gaps
from betahat.inference.checks.class_checks import class_curvature, ordinal_checks
from betahat.inference.checks.dropped_rows import dropped_rows
from betahat.inference.checks.findings import Checks, Finding
from betahat.inference.checks.levene import SharedCovariance, class_variances
from betahat.inference.checks.mixed_checks import mixed_checks
from betahat.inference.checks.penalized_checks import penalized_checks
from betahat.inference.checks.residual_checks import residual_checks
from betahat.inference.term_groups import inputs_of, related_terms
from betahat.inference.vif import log_inflation
from betahat.results.fit import Fit, model_of
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Model, has_classes
from betahat.results.overdispersion import other_caveats
from betahat.solvers.basis import aliasing_cause
from betahat.sources import as_source

_LARGE_INFLATION = 10
_EVENTS_A_COEFFICIENT = 10


@checks_keywords
def check(fit: Fit, data: object) -> Checks:
    """Look for curvature, unequal variance, overdispersion, outliers and other faults in a fit.

    A pattern is reported only if it is both unlikely by chance and large enough to matter. Any
    model can be checked; the result's `checked` lists the kinds that were looked for, and it says
    nothing of any others.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    data : frame, dict, path or source
        The data it was fitted on, with any rows that it dropped.

    Returns
    -------
    Checks
        Its `findings` each have a `kind`, `columns` or `rows`, a `message` and `advice`.

    Examples
    --------
    >>> import betahat as bh
    >>> found = bh.check(bh.ols("mpg ~ horsepower", "example:auto"), "example:auto")
    >>> found.findings[0].kind, found.findings[0].columns
    ('curvature', ('horsepower',))
    """
    model = model_of(fit, "check")
    notes: list[str] = []
    with open_as_learned(model, as_source(data)) as table, model.training_rows(table) as rows:
        found = _model_checks(model, rows, notes)
        selected = bool(unchosen_gaps(model, table))
        if not selected and model.census.n_dropped > rows.census.n_dropped:
            notes.append("The rows that the fit dropped are not in this data, so go unchecked.")
        else:
            try:
                census = (model if selected else rows).census
                found["dropped_rows"] = dropped_rows(model.design, census, table)
            except DataError as error:
                notes.append(f"The dropped rows could not be checked: {error}")
    findings = tuple(finding for own in found.values() for finding in own)
    return Checks(model.formula, findings, tuple(found), (*notes, *other_caveats(model)))


def _model_checks(model: Model, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Test what the model assumes, adding to `notes` what was passed over."""
    if not has_coefficients(model):
        pooled = cast("SharedCovariance", model)
        return class_variances(pooled, rows) if model.has("discriminants") else {}
    if model.has("penalty"):
        return penalized_checks(model, rows, notes)
    if not model.has("wald"):
        return {}
    found: dict[str, list[Finding]] = {}
    if model.design.instruments:
        robust = ", and vcov='HC1' or cluster= allows for unequal variances"
        notes.append(
            "With instruments, the residuals go unchecked. The summary tests the instruments"
            f"{robust if model.wald.is_classical else ''}."
        )
    elif model.design.conditional:
        notes.append(
            "A conditional logit's residuals go unchecked. To test a number for curvature, add "
            "ns(x, 3) in its place and compare the two fits with anova."
        )
    elif model.effects:
        notes.append(
            "With absorbed fixed effects, the residuals go unchecked, but plot.diagnostics draws "
            "them. In a panel, cluster= allows for serial correlation within units."
        )
    elif model.has("random"):
        found = mixed_checks(model, rows, notes)
    elif model.has("influence"):
        found = residual_checks(model, rows, notes)
    elif model.equation_labels:
        found = class_curvature(model, rows, notes)
    elif model.mean_labels:
        found = ordinal_checks(model, rows, notes)
    found["collinearity"] = _collinearity(model)
    if model.has("mle"):
        if has_classes(model):
            found["few_events"] = _few_events(model, rows)
        found["separation"] = _separation(model)
    return found


def _collinearity(model: LinearModel) -> list[Finding]:
    design, findings = model.design, []
    if aliased := [design.names[column] for column in np.flatnonzero(model.basis.aliased)]:
        message = f"No estimate for {listing(aliased)}: {aliasing_cause(design)}."
        advice = "Drop them, or the terms that they repeat."
        findings.append(Finding("collinearity", message, advice, tuple(aliased)))
    if design.instruments:  # projected columns resemble the controls, which must still stay
        return findings
    large = {
        name: factor
        for name, factor in _inflation_by_part(model).items()
        if _LARGE_INFLATION <= factor < np.inf
    }
    if large:
        names, worst = list(large), max(large.values())
        message = (
            f"Other terms nearly repeat {listing(names)}, which makes standard errors up to "
            f"{number(worst**0.5, 2)} times as large (variance inflation {number(worst, 3)})."
        )
        advice = "Predictions do not suffer. To read the coefficients, drop or combine such terms."
        findings.append(Finding("collinearity", message, advice, tuple(names)))
    return findings


def _inflation_by_part(model: LinearModel) -> dict[str, float]:
    """Give the variance inflation, per coefficient, of each term or column of a 2-D array."""
    design, constant = model.design, model.design.layout.constant
    parts: dict[str, range] = {}
    # Powers and interactions resemble their own parts, which does no harm.
    for item in (group[0] for group in related_terms(design) if len(group) == 1):
        if any(design.fields[name].width for name in inputs_of(design, item)):
            parts |= {design.names[column]: range(column, column + 1) for column in item.columns}
        elif item.columns != constant:
            parts[item.name] = item.columns
    sizes = [len(model.places(columns)) for columns in parts.values()]
    factors = np.exp(log_inflation(model, list(parts.values()), constant) / sizes)
    return dict(zip(parts, factors.tolist(), strict=True))


def _few_events(model: LinearModel, rows: Rows) -> list[Finding]:
    design = model.design
    name = design.response.expr.text
    if design.roles.trials:
        successes, trials = rows.reduce(
            lambda block: tuple(total(np.asarray(v), block.counts) for v in (block.y, block.trials))
        )
        totals = {"successes": successes, "failures": trials - successes}
    elif model.mean_labels and not model.equation_labels:
        # Ordered classes share their slopes, so the most even split of them is what counts.
        below = np.cumsum(model.census.class_totals)
        cut = int(np.abs(below - model.nobs / 2)[:-1].argmin())
        label = label_text(design.classes[cut])
        totals = {f"{name} <= {label}": below[cut], f"{name} > {label}": model.nobs - below[cut]}
    else:
        labels = (f"{name} = {label_text(label)}" for label in design.classes)
        totals = dict(zip(labels, model.census.class_totals, strict=True))
    rarest = min(totals, key=totals.__getitem__)
    size = model.basis.rank - bool(design.layout.unit)
    if totals[rarest] >= _EVENTS_A_COEFFICIENT * size:
        return []
    message = (
        f"The rarest outcome ({rarest}) has {counted(totals[rarest], 'event')} for "
        f"{counted(size, 'coefficient')}. With under {_EVENTS_A_COEFFICIENT} for each, estimates "
        "tend to be too large."
    )
    advice = "Use fewer terms."
    if model.equation_labels:
        advice = "Use fewer terms, or merge classes."
    elif model.mle.firth:
        advice = "Use fewer terms; Firth's penalty already removes most of the bias."
    elif model.has_option("firth") and model.wald.is_classical:
        advice = "Use fewer terms, or firth=True."
    return [Finding("few_events", message, advice, (name,))]


def _separation(model: LinearModel) -> list[Finding]:
    if not (names := model.coefficients.separated_terms):
        return []
    message = f"Some rows are predicted perfectly, leaving no finite estimate for {listing(names)}."
    or_firth = ", or use firth=True" if model.has_option("firth") and not model.effects else ""
    advice = f"Merge levels or drop terms{or_firth}."
    return [Finding("separation", message, advice, tuple(names))]
