"""From linear predictors to the columns that `augment` gives new rows."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.errors import BetahatError, LimitError, quoted, require_choice
from betahat.design import Encoding
from betahat.families.links import INVERSE
from betahat.formula.functions.record import InverseStep
from betahat.results.augment import require_prefix
from betahat.results.back_transform import InOriginalUnits, in_original_units, original_columns
from betahat.results.grouped import GroupedModel
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import ClassModel, Columns, Model, has_classes
from betahat.results.sql import predictors
from betahat.results.sql.arithmetic import EXP, FAR, extreme, inverse_link
from betahat.results.sql.expressions import Translator
from betahat.results.sql.predictors import DesignSql, naming
from betahat.results.sql.query import DIALECTS, Query, Sql


def to_sql(
    model: Model,
    table: str | Sequence[str],
    dialect: str,
    keep: str | Sequence[str] | None = None,
    prefix: str = "",
) -> str:
    """Write a model's predictions as one SELECT; see `Fit.to_sql`."""
    require_choice("dialect", dialect, DIALECTS)
    parts = _names("table", table.split(".") if isinstance(table, str) else table)
    if not 1 <= len(parts) <= 3 or not all(parts):
        raise BetahatError(
            f"table must be a name such as 'loans' or 'risk.loans', not {quoted(table)}. For a "
            "name that holds a dot, give a list of its parts."
        )
    require_prefix(prefix)
    kept = None if keep is None else _names("keep", [keep] if isinstance(keep, str) else keep)
    query = Query(dialect)
    with naming(f"This {model.name} fit", query):
        values = _results(query, model)
    predictions, *others = model.row_columns()
    groups = [predictions, *original_columns(model)]
    if any(own.names == ["fitted"] and own.needs == "inputs" for own in others):
        groups.append(Columns(["fitted"], predictions.compute))
        values.append(values[1 + cast(int, cast(LinearModel, model.predictor).success)].copy())
    names = [prefix + name for group in groups for name in group.names]
    if taken := set(names) & set(model.design.inputs if kept is None else kept):
        raise BetahatError(
            f"The table already has {min(taken)!r}, which the query would add. Pass prefix=, or "
            "leave it out with keep=."
        )
    return query.select(parts, dict(zip(names, values, strict=True)), kept)


def _names(option: str, names: object) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
        raise BetahatError(f"{option} must be a name or a list of names, not {quoted(names)}.")
    return list(names)


def _terms(query: Query, model: Model, reading: Encoding | None = None) -> DesignSql:
    design = model.design
    translator = Translator(query, reading or design, design.state)
    return DesignSql(design, translator, has_coefficients(model) and model.skips_zeros)


def _results(query: Query, model: Model) -> list[Sql]:
    members = getattr(model, "members", [model])  # one for each of several quantiles
    predictor = members[0].predictor
    if not (predictor.has("coefficients") or predictor.has("discriminants")):
        raise BetahatError(
            f"to_sql needs a linear model, but was given one from {model.name}. Use one such as "
            "ols, logit or lda, or score a file with betahat predict."
        )
    _require_small(model, len(members))
    if has_classes(predictor):
        probabilities = [query.step(x, "probability") for x in _probabilities(query, model)]
        return [_decision(query, predictor, probabilities), *probabilities]
    fitted = [_mean(query, own.predictor, _eta(query, own)) for own in members]
    original = in_original_units(model)
    return [*fitted, _in_original_units(query, original, fitted[0])] if original else fitted


def _require_small(model: Model, n_members: int) -> None:
    design = model.design
    n_equations = len(getattr(model, "centred", [0])) * n_members
    size = design.width * n_equations * len(design.by or [0])
    size += sum(len(term.grouping) for term in design.groups)
    if size > limits.SQL_COEFFICIENTS:
        raise LimitError(
            f"This fit has {size:,} coefficients and effects, which is past the limit of "
            f"{limits.SQL_COEFFICIENTS:,} for one query. Score it with predict."
        )


def _eta(query: Query, model: Model) -> Sql:
    if not isinstance(model, GroupedModel):
        return predictors.eta(_terms(query, model), cast(LinearModel, model))
    etas: list[Any] = [np.nan] * len(model.grouping)
    shared = _terms(query, model)
    for group in model.fitted.tolist():
        member = model.member(group)
        own = _terms(query, member, model.design)
        if member.design.state is model.design.state:
            own = DesignSql(member.design, shared.translator)
        etas[group] = predictors.eta(own, member)
    return query.step(shared.by_group(model.grouping, etas), "link")


def _clipped(query: Query, value: Sql, low: float, high: float) -> Sql:
    for sign, end in (("<", low), (">", high)):
        if np.isfinite(end):
            value = query.sql(f"CASE WHEN x {sign} b THEN b ELSE x END", x=value, b=float(end))
    return value


def _mean(query: Query, model: LinearModel, eta: Sql) -> Sql:
    family = model.parts.family
    if family and model.link is INVERSE and family.means[0] == 0:
        eta = _clipped(query, eta, 0.0, np.inf)
    mean = inverse_link(query, model.link.name, eta)
    if family and family.is_restricted:
        mean = _clipped(query, mean, *family.means)
    return query.as_float(mean)


def _in_original_units(query: Query, model: InOriginalUnits, fitted: Sql) -> Sql:
    """Do as `InOriginalUnits.mean_of`."""

    def undo(steps: Sequence[InverseStep], value: Sql) -> Sql:
        for curve, rate, shift in steps:
            value = query.sql("x * rate", x=value, rate=float(rate))
            if curve == "exp":
                value = query.sql(EXP, x=value)
            elif curve == "square":
                value = query.sql("x * x", x=_clipped(query, value, 0.0, np.inf))
            value = query.sql("x + shift", x=value, shift=float(shift))
        return value

    if model.inverse.is_linear or model.tau:
        return undo(model.inverse.steps, fitted)
    before, curved, after = model.inverse.split()
    assert model.transformed.smearing is not None
    shift, variance = model.transformed.smearing
    is_square, rate = curved.curve == "square", model.inverse.rate

    def with_spread(value: Sql) -> Sql:
        if (mixed := model.linear_mixed) is None:
            return value
        spread = predictors.new_level_variance(_terms(query, mixed), mixed)
        return query.sql("x + b * y", x=value, b=rate**2 if is_square else rate / 2, y=spread)

    shifted = query.sql("x + shift", x=fitted, shift=shift)
    if is_square:
        square = query.sql("x * x + variance", x=undo(before, shifted), variance=variance)
        return undo(after, with_spread(square))
    return undo(model.inverse.steps, with_spread(shifted))


def _probabilities(query: Query, model: Model) -> list[Sql]:
    """Give each class's probability, in the order of the classes."""
    predictor: Any = model.predictor
    if predictor.has("discriminants"):
        found = _softmax(query, _discriminants(query, predictor))
    elif predictor.equation_labels:
        found = _softmax(query, _log_odds(query, predictor))
    elif predictor.mean_labels:
        found = _between_cutpoints(query, predictor)
    else:
        eta, link = _eta(query, model), predictor.link.name
        found = [inverse_link(query, link, eta, complement=k != predictor.success) for k in (0, 1)]
        if predictor.family.is_restricted:
            found = [_clipped(query, x, 0.0, 1.0) for x in found]
    return [query.as_float(x) for x in found]


def _discriminants(query: Query, model: Any) -> list[Sql]:
    terms = _terms(query, model)
    if np.abs(model.centroids).max(initial=0) <= tolerances.LDA_FAR_MEAN:
        scores = list(map(terms.dot, model.equations))
    else:
        projected = [query.step(terms.dot(own), "discriminant") for own in model.projections]
        scores = [
            query.total(
                query.sql("-POWER(x - m, 2) / 2", x=x, m=m)
                for x, m in zip(projected, centroid, strict=True)
            )
            for centroid in model.centroids
        ]
    priors = (np.log(prior) if prior else -FAR for prior in model.priors)
    pairs = zip(scores, priors, strict=True)
    return [terms.determined(model.basis, query.total(pair)) for pair in pairs]


def _log_odds(query: Query, model: LinearModel) -> list[Sql]:
    terms, labels = _terms(query, model), model.equation_labels

    def by_class(values: list[Sql]) -> list[Sql]:
        baseline = query.number(0.0)
        return [values[labels.index(x)] if x in labels else baseline for x in model.mean_labels]

    scores = by_class(predictors.linear(terms, model))
    if model.limit is None:
        return scores
    speeds = by_class(predictors.separation_scores(terms, model.limit))
    fastest = query.step(extreme(query, speeds, ">"))
    template = "x - CASE WHEN s < most - tolerance THEN far ELSE 0 END"
    return [
        query.sql(template, x=x, s=s, most=fastest, tolerance=model.limit.tolerance, far=FAR)
        for x, s in zip(scores, speeds, strict=True)
    ]


def _softmax(query: Query, scores: list[Sql]) -> list[Sql]:
    scores = [query.step(score, "score") for score in scores]
    most = query.step(extreme(query, scores, ">"), "highest")
    odds = [query.step(query.sql(EXP, x=query.sql("x - m", x=x, m=most)), "odds") for x in scores]
    total = query.step(query.total(x.copy() for x in odds), "total odds")
    return [query.sql("x / total", x=x, total=total) for x in odds]


def _between_cutpoints(query: Query, model: LinearModel) -> list[Sql]:
    terms, link = _terms(query, model), model.link.name
    (eta,), cuts = predictors.linear(terms, model), [0.0, *model.working[model.basis.rank :]]
    distances = [query.sql("cut - x", cut=cut, x=eta) for cut in cuts]
    if limit := model.limit:
        (speed,) = predictors.separation_scores(terms, limit)
        for k, drift in enumerate(limit.cuts(model.design.width)):
            own = query.sql("drift - x", drift=drift, x=speed)
            distances[k] = predictors.to_limit(query, distances[k], own, limit.tolerance)
    distances = [query.step(x, "to cutpoint") for x in distances]
    below = [query.step(inverse_link(query, link, x), "at most") for x in distances]
    above = [query.step(inverse_link(query, link, x, complement=True), "over") for x in distances]
    # Subtracting within the nearer tail keeps the digits of small probabilities.
    template = "CASE WHEN b0 > 0.5 THEN a0 - a1 ELSE b1 - b0 END"
    inner = (
        query.sql(template, b0=below[k], b1=below[k + 1], a0=above[k], a1=above[k + 1])
        for k in range(len(cuts) - 1)
    )
    return [below[0], *inner, above[-1]]


def _decision(query: Query, model: ClassModel, probabilities: list[Sql]) -> Sql:
    """Choose a class, as `ClassModel.decide` does."""
    labels, tie = list(map(query.label, model.classes)), tolerances.TIED_PROBABILITIES
    if len(labels) > 2:
        most = query.step(extreme(query, probabilities, ">"), "highest")
        tests = (query.sql("p >= most - tie", p=p, most=most, tie=tie) for p in probabilities)
        return query.case(zip(tests, labels, strict=True))
    untied = "CASE WHEN ABS(p - 0.5) < tie THEN 0.5 ELSE p END"
    return query.sql(
        "CASE WHEN p > threshold THEN positive WHEN p <= threshold THEN negative END",
        p=query.sql(untied, p=probabilities[model.event], tie=tie),
        threshold=0.5 if model.threshold is None else model.threshold,
        positive=labels[model.event],
        negative=labels[1 - model.event],
    )
