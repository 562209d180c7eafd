"""Look for what commonly goes wrong with a fit, and say so in plain words."""

import numpy as np

from betahat.design import Rows
from betahat.design.block import total
from betahat.design.scoring import open_as_learned, unchosen_gaps
from betahat.display import number
from betahat.errors import BetahatError, DataError, counted, listing
from betahat.inference.class_checks import SharedCovariance, class_curvature, class_variances
from betahat.inference.dropped_rows import dropped_rows
from betahat.inference.findings import Checks, Finding
from betahat.inference.inflation import log_inflation
from betahat.inference.residual_checks import residual_checks
from betahat.inference.residual_terms import Checkable
from betahat.inference.term_groups import inputs_of, related_terms
from betahat.levels import label_text
from betahat.models.linear.coefficients import CoefficientFit, separated_terms
from betahat.models.model import Fit
from betahat.models.solvers.maximum_likelihood import LikelihoodFit
from betahat.sources import as_source

_LARGE_INFLATION = 10
_EVENTS_A_COEFFICIENT = 10


def check(fit: Fit, data: object) -> Checks:
    """Look for curvature, unequal variance, outliers and other faults in a fit.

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
    if not isinstance(fit, Fit):
        raise BetahatError(f"check needs a fit, as from ols, not a {type(fit).__name__}.")
    design, notes = fit.design, list[str]()
    with open_as_learned(design, as_source(data)) as table, fit.training_rows(table) as rows:
        found: dict[str, list[Finding]] = {}
        if isinstance(fit, Checkable):
            found = residual_checks(fit, rows, notes)
        elif isinstance(fit, LikelihoodFit):
            found = class_curvature(fit, rows, notes)
        elif isinstance(fit, SharedCovariance):
            found = class_variances(fit, rows)
        if isinstance(fit, CoefficientFit):
            found["collinearity"] = _collinearity(fit)
        if isinstance(fit, LikelihoodFit):
            found["few_events"] = _few_events(fit, rows)
            found["separation"] = _separation(fit)
        selected = bool(unchosen_gaps(design, table))
        if not selected and design.census.n_dropped > rows.design.census.n_dropped:
            notes.append("The rows that the fit dropped are not in this data, so go unchecked.")
        else:
            try:
                found["dropped_rows"] = dropped_rows(design if selected else rows.design, table)
            except DataError as error:
                notes.append(f"The dropped rows could not be checked: {error}")
    findings = tuple(finding for own in found.values() for finding in own)
    return Checks(fit.formula, findings, tuple(found), (*notes, *fit.caveats))


def _collinearity(fit: CoefficientFit) -> list[Finding]:
    design, findings = fit.design, []
    if aliased := [design.names[column] for column in np.flatnonzero(fit.basis.aliased)]:
        message = f"No estimate for {listing(aliased)}: constant, or collinear with earlier terms."
        advice = "Drop them, or the terms that they repeat."
        findings.append(Finding("collinearity", message, advice, tuple(aliased)))
    large = {
        name: factor
        for name, factor in _inflation_by_part(fit).items()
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


def _inflation_by_part(fit: CoefficientFit) -> dict[str, float]:
    """Give the variance inflation, per coefficient, of each term or column of a 2-D array."""
    design, constant = fit.design, fit.design.layout.constant
    parts: dict[str, range] = {}
    # Powers and interactions resemble their own parts, which does no harm.
    for item in (group[0] for group in related_terms(design) if len(group) == 1):
        if any(design.fields[name].width for name in inputs_of(design, item)):
            parts |= {design.names[column]: range(column, column + 1) for column in item.columns}
        elif item.columns != constant:
            parts[item.name] = item.columns
    sizes = [len(fit.places(columns)) for columns in parts.values()]
    factors = np.exp(log_inflation(fit, list(parts.values()), constant) / sizes)
    return dict(zip(parts, factors.tolist(), strict=True))


def _few_events(fit: LikelihoodFit, rows: Rows) -> list[Finding]:
    design = fit.design
    name = design.response.expr.text
    if design.roles.trials:
        successes, trials = rows.reduce(
            lambda block: tuple(total(np.asarray(v), block.counts) for v in (block.y, block.trials))
        )
        totals = {"successes": successes, "failures": trials - successes}
    else:
        labels = (f"{name} = {label_text(label)}" for label in fit.classes)
        totals = dict(zip(labels, design.class_totals, strict=True))
    rarest = min(totals, key=totals.__getitem__)
    size = fit.basis.rank - bool(design.layout.unit)
    if totals[rarest] >= _EVENTS_A_COEFFICIENT * size:
        return []
    message = (
        f"The rarest outcome ({rarest}) has {counted(totals[rarest], 'event')} for "
        f"{counted(size, 'coefficient')}. With under {_EVENTS_A_COEFFICIENT} for each, estimates "
        "tend to be too large."
    )
    advice = "Use fewer terms" + (
        ", or merge classes."
        if fit.model != "logit"
        else "; Firth's penalty already removes most of the bias."
        if fit.options["firth"]
        else ", or firth=True."
    )
    return [Finding("few_events", message, advice, (name,))]


def _separation(fit: LikelihoodFit) -> list[Finding]:
    if not fit.limit:
        return []
    names = separated_terms(fit)
    message = f"Some rows are predicted perfectly, leaving no finite estimate for {listing(names)}."
    advice = "Merge levels or drop terms" + (
        ", or use firth=True." if fit.model == "logit" else "."
    )
    return [Finding("separation", message, advice, tuple(names))]
